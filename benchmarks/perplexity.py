"""Prints a model's perplexity with and without fp8. The text is Python's language reference, from `pydoc`."""

import argparse
import json
import math
import statistics
from pydoc_data.topics import topics

from paceline import LLM, SamplingParams

VARIANTS = [{}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}]
WINDOW, NUM_WINDOWS = 1024, 32


def perplexity(model: str, settings: dict[str, str]) -> float:
    with LLM(model, max_model_len=WINDOW, max_num_seqs=4, max_num_batched_tokens=WINDOW, **settings) as llm:
        ids = llm.get_tokenizer().encode("\n".join(topics.values()), verbose=False)
        prompts = [{"prompt_token_ids": ids[index * WINDOW : (index + 1) * WINDOW]} for index in range(NUM_WINDOWS)]
        results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    entries = (entry for result in results for entry in result.prompt_logprobs or () if entry)
    return math.exp(-statistics.fmean(value.logprob for entry in entries for value in entry.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    for settings in VARIANTS:
        print(json.dumps(settings | {"perplexity": round(perplexity(model, settings), 3)}), flush=True)


if __name__ == "__main__":
    main()
