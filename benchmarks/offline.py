"""Times Paceline or vLLM on fixed offline workloads, with random weights. Prints one JSON line for each.

python benchmarks/offline.py paceline llama-3.1-8b --only latency,mixed --set num_scheduler_steps=1
"""

import argparse
import importlib
import json
import random
import statistics
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

SHAPES = Path(__file__).with_name("shapes")


class Workload(NamedTuple):
    num_requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    sampling: dict[str, float]
    repeats: int
    first_prompt_tokens: int = 0  # if set, in place of the range
    shared_tokens: int = 0  # every prompt begins with them, before its own


GREEDY = {"temperature": 0.0}
NUCLEUS = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
WORKLOADS = {
    "latency": Workload(1, (1024, 1024), (256, 256), GREEDY, 5),
    "batch32": Workload(32, (1024, 1024), (256, 256), GREEDY, 3),
    "mixed": Workload(256, (100, 1024), (100, 1024), {"temperature": 0.6}, 2),
    "sampled": Workload(256, (32, 32), (256, 256), NUCLEUS, 3),
    "prefill": Workload(8, (8000, 8000), (1, 1), GREEDY, 3),
}
# These run only when named. The last four need --set max_model_len=32768.
OTHERS = {
    "even": Workload(256, (500, 500), (256, 256), {"temperature": 0.6}, 1),
    "n16": Workload(8, (1000, 1000), (200, 200), {"temperature": 1.0, "n": 16}, 2),
    "shared2k": Workload(128, (30, 90), (200, 200), GREEDY, 2, shared_tokens=2000),
    "shared16k": Workload(64, (100, 300), (128, 128), GREEDY, 1, shared_tokens=16000),
    "long30k": Workload(2, (30000, 30000), (1, 1), GREEDY, 2),
    "outlier": Workload(32, (256, 256), (256, 256), GREEDY, 2, first_prompt_tokens=30000),
    "longdecode": Workload(16, (16000, 16000), (256, 256), GREEDY, 1),
}


def workload_named(name: str) -> Workload:
    """Also makes "batch12" and the like: batch32 with another number of requests."""
    if name in OTHERS:
        return OTHERS[name]
    if name not in WORKLOADS and name.removeprefix("batch").isdecimal():
        return WORKLOADS["batch32"]._replace(num_requests=int(name.removeprefix("batch")))
    if name not in WORKLOADS:
        raise SystemExit(f"unknown workload {name!r}; there are {', '.join(WORKLOADS | OTHERS)} and batchN")
    return WORKLOADS[name]


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", choices=sorted(path.name for path in SHAPES.iterdir()))
    parser.add_argument("--set", action="append", default=[], metavar="NAME=JSON", help="an argument of LLM")


def load(engine: ModuleType, shape: str, assignments: list[str]) -> Any:
    settings = {"dtype": "bfloat16", "max_model_len": 8192, "max_num_seqs": 256}
    settings |= {name: json.loads(value) for name, _, value in (each.partition("=") for each in assignments)}
    settings |= {"model": str(SHAPES / shape), "load_format": "dummy", "skip_tokenizer_init": True}
    if engine.__name__ == "paceline":
        return engine.LLM(**settings)
    llm = engine.LLM(**settings, worker_extension_cls="vllm_routing.EvenRouting")
    llm.collective_rpc("even_out_routing")
    return llm


def requests(engine: ModuleType, workload: Workload) -> tuple[list[dict[str, list[int]]], list[Any]]:
    """The lengths are always the same, and the tokens never, so that no earlier run helps."""
    lengths, prompts, params = random.Random(0), [], []
    shared = random.choices(range(10, 10000), k=workload.shared_tokens)
    for _ in range(workload.num_requests):
        num_in, num_out = lengths.randint(*workload.prompt_tokens), lengths.randint(*workload.output_tokens)
        num_in = num_in if prompts else workload.first_prompt_tokens or num_in
        prompts.append({"prompt_token_ids": shared + random.choices(range(10, 10000), k=num_in)})
        params.append(engine.SamplingParams(max_tokens=num_out, ignore_eos=True, detokenize=False, **workload.sampling))
    return prompts, params


def tokens_per_s(engine: ModuleType, llm: Any, workload: Workload, **options: Any) -> float:
    """Output tokens; prompt tokens where each reply is a single token."""
    prompts, params = requests(engine, workload)
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False, **options)
    seconds = time.perf_counter() - start
    counts = [len(output.token_ids) for result in results for output in result.outputs]
    if counts != [each.max_tokens for each in params for _ in range(each.n)]:
        raise SystemExit("a reply has the wrong number of tokens")
    return (sum(counts) if max(counts) > 1 else sum(len(each["prompt_token_ids"]) for each in prompts)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=["paceline", "vllm"])
    add_engine_arguments(parser)
    parser.add_argument("--only", default=",".join(WORKLOADS), help="workloads, separated by commas")
    parser.add_argument("--repeats", type=int, help="timed runs of each workload; the median is reported")
    arguments = parser.parse_args()
    workloads = {name: workload_named(name) for name in arguments.only.split(",")}
    label = {"engine": arguments.engine, "shape": arguments.shape, "settings": arguments.set}

    start = time.perf_counter()
    engine = importlib.import_module(arguments.engine)
    llm = load(engine, arguments.shape, arguments.set)
    print(json.dumps(label | {"workload": "start", "seconds": round(time.perf_counter() - start, 1)}), flush=True)
    for name, workload in workloads.items():
        tokens_per_s(engine, llm, workload._replace(output_tokens=(min(16, workload.output_tokens[0]),) * 2))
        runs = [round(tokens_per_s(engine, llm, workload)) for _ in range(arguments.repeats or workload.repeats)]
        print(json.dumps(label | {"workload": name, "tokens_per_s": statistics.median(runs), "runs": runs}), flush=True)


if __name__ == "__main__":
    main()
