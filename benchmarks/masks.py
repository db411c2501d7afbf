"""Times one token's mask on the host, at a vocabulary of 150,000: all of Mistral's Tekken, from mistral-common."""

import json
import random
import statistics
import tempfile
import threading
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from json_serving import ROW

from paceline import StructuredOutputsParams
from paceline.config import EngineConfig
from paceline.grammar.guide import GrammarGuide, Vocabulary
from paceline.grammar.lark import lark_of
from paceline.pretrained import load_tokenizer, token_table
from paceline.protocol import EngineInfo

VOCAB_SIZE, NUM_TOKENS = 150_000, 400
ITEMS: dict[str, dict[str, Any]] = {
    "numbers and enums": ROW,
    "free strings": {"type": "string"},
    "strings with maxLength": {"type": "string", "maxLength": 40},
    "strings with a pattern": {"type": "string", "pattern": "^[A-Za-z ]+$"},
}


def vocabulary() -> Vocabulary:
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text())
    tekken["config"]["default_vocab_size"] = VOCAB_SIZE
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tekken.json").write_text(json.dumps(tekken))
        Path(folder, "config.json").write_text('{"model_type": "mistral"}')
        table = token_table(load_tokenizer(EngineConfig(model=folder)))
    assert table and table.num_tokens == VOCAB_SIZE
    return Vocabulary(table, EngineInfo(VOCAB_SIZE, [], NUM_TOKENS, 1, ""))


def mask_us(words: Vocabulary, items: dict[str, Any]) -> int:
    """The mean over a reply in which every allowed token is as likely as any other."""
    schema = StructuredOutputsParams(json={"type": "array", "items": items, "minItems": NUM_TOKENS})
    guide, draw, times = GrammarGuide(words, lark_of(schema, threading.Event()), []), random.Random(0), []
    for _ in range(NUM_TOKENS):
        token = draw.choice(np.unpackbits(np.frombuffer(guide.mask(), np.uint8), bitorder="little").nonzero()[0])
        start_s = time.thread_time()
        if problem := guide.accept(int(token)):
            raise SystemExit(problem)
        times.append(time.thread_time() - start_s)
    return round(1e6 * statistics.mean(times))


if __name__ == "__main__":
    words = vocabulary()
    print(json.dumps({name: mask_us(words, items) for name, items in ITEMS.items()}))
