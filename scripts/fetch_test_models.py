"""Puts the checkpoints of the demo and the tests into the Hugging Face cache. Once they are there, it stays offline."""

from huggingface_hub import snapshot_download, try_to_load_from_cache

_COMMON = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]
_FILES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [*_COMMON, "special_tokens_map.json"],
    "openai-community/gpt2": _COMMON,
}

for model, names in _FILES.items():
    if not all(isinstance(try_to_load_from_cache(model, name), str) for name in names):
        print(f"Fetching {model}", flush=True)
        snapshot_download(model, allow_patterns=names)
