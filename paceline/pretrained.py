"""Loads the checkpoint's tokenizer, for the front end and for the driver's grammars."""

from pathlib import Path
from typing import Any

from paceline.config import EngineConfig

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


def load_tokenizer(config: EngineConfig) -> Any:
    from transformers import AutoTokenizer

    source = config.tokenizer or config.model
    # Given only a config, transformers builds an empty tokenizer instead of failing.
    if Path(source).is_dir() and not any(Path(source, name).exists() for name in _TOKENIZER_FILES):
        raise FileNotFoundError(f"{source} holds no tokenizer: set `tokenizer`, or `skip_tokenizer_init`")
    return AutoTokenizer.from_pretrained(
        source,
        revision=None if config.tokenizer else config.revision,
        cache_dir=config.download_dir,
        trust_remote_code=config.trust_remote_code,
    )
