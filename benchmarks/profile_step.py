"""Prints where the GPU spends one step of a workload, kernel by kernel.

python benchmarks/profile_step.py qwen3-0.6b batch32
"""

import argparse
from collections import Counter

import torch
from offline import Workload, add_engine_arguments, load, requests, workload_named

import paceline

_NUM_STEPS = 48


def profile(llm: paceline.LLM, workload: Workload) -> None:
    """Covers steps in which every request decodes, or the whole run where each reply is a single token."""
    stream = llm.stream(*requests(paceline, workload))
    if workload.output_tokens[1] > 1:
        started: set[str] = set()
        while len(started) < workload.num_requests:
            started.add(next(stream).request_id)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        num_tokens = 0
        for item in stream:
            num_tokens += len(item.outputs[0].token_ids)
            if num_tokens >= _NUM_STEPS * workload.num_requests:
                break
    on_device = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events = sorted(on_device, key=lambda event: event.time_range.end)

    # Under dependent launch kernels overlap, so each is charged only for the time after its predecessor's end.
    micros, calls, clock = Counter[str](), Counter[str](), events[0].time_range.start
    for event in events:
        micros["(idle)"] += max(0, event.time_range.start - clock)
        micros[event.name] += event.time_range.end - max(clock, event.time_range.start)
        calls[event.name] += 1
        clock = event.time_range.end
    num_steps = calls["_advance"]
    print(f"{micros.total() / num_steps:9.1f} us a step, over {num_steps} steps")
    for name, total in micros.most_common():
        each = f"{calls[name] / num_steps:6.1f} x {total / calls[name]:7.1f} us" if calls[name] else ""
        print(f"{total / num_steps:9.1f} us  {each:20}  {name[:60]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_engine_arguments(parser)
    parser.add_argument("workload")
    arguments = parser.parse_args()
    workload = workload_named(arguments.workload)
    profile(load(paceline, arguments.shape, ['distributed_executor_backend="uni"', *arguments.set]), workload)


if __name__ == "__main__":
    main()
