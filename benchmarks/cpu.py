"""Times 16 prompts on the CPU in float32, through Paceline and through transformers' batched `generate`."""

import json
import statistics
import time
from collections.abc import Callable

import torch
import transformers

from paceline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a small dog", "how compilers allocate registers", "the history of bread in Europe"]
PROMPTS = [
    f"{form} {topic}." for form in ("Describe", "Write a poem on", "List facts about", "Explain") for topic in TOPICS
]
NUM_TOKENS = 64


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    llm = LLM(MODEL, device="cpu", enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True)
    engines: dict[str, Callable[[], object]] = {
        "paceline": lambda: llm.generate(PROMPTS, params, use_tqdm=False),
        "transformers": lambda: model.generate(**batch, min_new_tokens=NUM_TOKENS, max_new_tokens=NUM_TOKENS),
    }
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(3):
        for name, generate in engines.items():
            start = time.perf_counter()
            generate()
            rates[name].append(len(PROMPTS) * NUM_TOKENS / (time.perf_counter() - start))
    print(json.dumps({f"{name}_tokens_per_s": round(statistics.median(runs), 1) for name, runs in rates.items()}))


if __name__ == "__main__":
    main()
