"""Times a workload whose requests take turns among random LoRA adapters, which change every matrix of every layer.

python benchmarks/adapters.py llama-3.1-8b --adapters 4 --rank 16
"""

import argparse
import json
import statistics
import tempfile
from itertools import cycle, islice
from pathlib import Path

import safetensors.torch
import torch
from offline import SHAPES, Workload, add_engine_arguments, load, tokens_per_s, workload_named

import paceline


def save_adapter(shape: str, folder: Path, rank: int) -> None:
    config = json.loads((SHAPES / shape / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    modules = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    factors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight": torch.rand(size).sub_(0.5).div_(500)
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in modules.items()
        for factor, size in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    rounded = {name: factor.bfloat16() for name, factor in factors.items()}
    safetensors.torch.save_file(rounded, folder / "adapter_model.safetensors")


def measure(llm: paceline.LLM, folders: list[Path], workload: Workload) -> list[int]:
    adapters = [paceline.LoRARequest(folder.name, number, folder) for number, folder in enumerate(folders, 1)]
    chosen = list(islice(cycle(adapters), workload.num_requests))
    tokens_per_s(paceline, llm, workload._replace(output_tokens=(1, 1)), lora_request=chosen)  # which loads them
    return [round(tokens_per_s(paceline, llm, workload, lora_request=chosen)) for _ in range(workload.repeats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_engine_arguments(parser)
    parser.add_argument("--workload", default="batch32")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    workload = workload_named(arguments.workload)
    settings = ["enable_lora=true", f"max_loras={arguments.adapters}", f"max_lora_rank={arguments.rank}"]
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(number)) for number in range(arguments.adapters)]
        for folder in folders:
            save_adapter(arguments.shape, folder, arguments.rank)
        runs = measure(load(paceline, arguments.shape, [*settings, *arguments.set]), folders, workload)
    print(json.dumps({"workload": arguments.workload, "tokens_per_s": statistics.median(runs), "runs": runs}))


if __name__ == "__main__":
    main()
