"""Times one request at a time with and without prompt-lookup speculation. It needs real weights: random ones loop."""

import json
import statistics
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
    "question": "Why is the sky blue?",
    "story": "Write a short story about a lighthouse keeper.",
    "advice": "What should I think about before I adopt a dog?",
}


def tokens_per_s(llm: LLM, question: str) -> float:
    """The median of five replies in a row, each of which also pays for the empty steps after the one before."""
    rates = []
    for _ in range(5):
        start, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=256)
        (result,) = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
        rates.append(len(result.outputs[0].token_ids) / (time.perf_counter() - start))
    return statistics.median(rates)


def load(**settings: object) -> LLM:
    return LLM(MODEL, max_num_seqs=8, max_model_len=2048, enable_prefix_caching=False, **settings)


def compare(plain: LLM, speculative: LLM) -> None:
    for task, question in TASKS.items():
        before = speculative.stats()
        rates = [tokens_per_s(llm, question) for llm in (plain, speculative)]
        drafted, accepted = (
            speculative.stats()[key] - before[key] for key in ("draft_tokens", "accepted_draft_tokens")
        )
        report = {"task": task, "plain": round(rates[0]), "speculative": round(rates[1])}
        print(json.dumps(report | {"acceptance": round(accepted / max(drafted, 1), 2)}), flush=True)


if __name__ == "__main__":
    compare(load(), load(speculative_config={"method": "ngram", "num_speculative_tokens": 4}))
