"""Times sleeping and waking, and reads what the GPU holds meanwhile. It needs the GPU to itself.

python benchmarks/sleeping.py llama-3.1-8b
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
from offline import WORKLOADS, add_engine_arguments, load, tokens_per_s

import paceline


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return round(time.perf_counter() - start, 2)


def held_gb() -> float:
    """By all processes, with their contexts."""
    free, total = torch.cuda.mem_get_info()
    return round((total - free) / 1e9, 2)


def measure(llm: paceline.LLM, num_rounds: int) -> None:
    for _ in range(num_rounds):
        report = {"awake_gb": held_gb(), "sleep_s": seconds(llm.sleep), "asleep_gb": held_gb()}
        report["wake_s"] = seconds(llm.wake_up)
        print(json.dumps(report | {"latency": round(tokens_per_s(paceline, llm, WORKLOADS["latency"]))}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_engine_arguments(parser)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    measure(load(paceline, arguments.shape, arguments.set), arguments.rounds)


if __name__ == "__main__":
    main()
