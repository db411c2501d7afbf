"""Times a full batch on one rank and on pipeline stages. Every rank has one thread and random weights.

The one rank runs in this process. With RAY_ADDRESS set, the stages run on that cluster.
"""

import argparse
import json
import os
import random
import statistics
import time

import torch

from paceline import LLM, SamplingParams

# name: (requests, prompt tokens, output tokens)
WORKLOADS = {"batch": (256, 8, 16), "prompt": (1, 2000, 1)}


def tokens_per_s(llm: LLM, count: int, num_prompt: int, num_output: int) -> float:
    prompts = [{"prompt_token_ids": random.choices(range(1000), k=num_prompt)} for _ in range(count)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=num_output, ignore_eos=True), use_tqdm=False)
    return count * (num_prompt + num_output) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--partition", type=int, nargs="+", help="the layers of each stage")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # which ranks on Ray take over
    torch.set_num_threads(1)
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    settings |= {"max_model_len": 2048, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 1024}
    settings |= {"device": arguments.device}
    split = {"pipeline_parallel_size": arguments.stages, "pipeline_layer_partition": arguments.partition}
    with (
        LLM(arguments.model, **settings, distributed_executor_backend="uni") as alone,
        LLM(arguments.model, **settings, **split) as staged,
    ):
        for name in arguments.only:  # the two take turns, so that a change in the machine's speed meets both
            runs = [[tokens_per_s(llm, *WORKLOADS[name]) for llm in (alone, staged)] for _ in range(arguments.runs)]
            one_rank, stages = (round(statistics.median(each), 1) for each in zip(*runs, strict=True))
            ratios = [round(second / first, 2) for first, second in runs]
            print(json.dumps({"workload": name, "one_rank": one_rank, "stages": stages, "ratios": ratios}), flush=True)


if __name__ == "__main__":
    main()
