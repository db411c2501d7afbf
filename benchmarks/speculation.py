"""Times one request at a time with and without drafts. It needs real weights: random ones loop."""

import argparse
import json
import time

from paceline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = '''def load_scores(path):
    """Reads one name and one score from each line of a file."""
    scores = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            name, separator, value = line.strip().partition(",")
            if not separator:
                raise ValueError(f"line {number} has no comma")
            scores[name] = scores.get(name, 0) + int(value)
    return sorted(scores.items(), key=lambda pair: pair[1], reverse=True)
'''
PROSE = (
    "The harbour was built in 1820 to shelter the herring fleet, and for a century the town lived by it. When the "
    "shoals moved north, the boats were sold and the sheds stood empty. A ferry now leaves twice a day for the "
    "islands, and in summer the quay is crowded with walkers who have come to see the cliffs and the seabirds."
)
TASKS = {
    "copy prose": f"Repeat this text word for word:\n\n{PROSE}",
    "edit code": f"Rename the function to read_scores, and change nothing else:\n\n{CODE}",
    "copy code": f"Repeat this code exactly:\n\n{CODE}",  # SmolLM2 goes on to explain it
    "write code": "Write a Python function that merges two sorted lists.",
    "question": "Why is the sky blue?",
    "story": "Write a short story about a lighthouse keeper.",
    "advice": "What should I think about before I adopt a dog?",
}


def measure(llm: LLM, question: str, params: SamplingParams, num_runs: int) -> dict[str, float]:
    """Over several replies in a row. A median would hide the few in which drafts are tried again, and lose."""
    before, start = llm.stats(), time.perf_counter()
    for _ in range(num_runs):
        llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    counts = {name: value - before[name] for name, value in llm.stats().items()}
    return {
        "tokens_per_s": round(counts["generated_tokens"] / seconds, 1),
        "steps_a_token": round(1 - counts["accepted_draft_tokens"] / counts["generated_tokens"], 2),
        "acceptance": round(counts["accepted_draft_tokens"] / max(counts["draft_tokens"], 1), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--speculative-config", type=json.loads, default={"method": "ngram"})
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    settings = {"max_num_seqs": 8, "max_model_len": 2048, "enable_prefix_caching": False}
    engines = [
        LLM(arguments.model, speculative_config=each, **settings) for each in (None, arguments.speculative_config)
    ]
    params = SamplingParams(temperature=arguments.temperature, seed=0, max_tokens=arguments.max_tokens)
    for llm in engines:
        measure(llm, "Hello.", params, 1)  # the first call compiles the chat template
    for task in arguments.tasks:
        plain, drafting = (measure(llm, TASKS[task], params, arguments.runs) for llm in engines)
        print(json.dumps({"task": task, "plain_tokens_per_s": plain["tokens_per_s"]} | drafting), flush=True)


if __name__ == "__main__":
    main()
