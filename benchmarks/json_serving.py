"""Times streamed replies under a JSON schema, and free ones, against a running server with OpenAI's API.

python benchmarks/json_serving.py http://127.0.0.1:8000
"""

import argparse
import asyncio
import json
import random
import time
from typing import Any

import aiohttp

ROW = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 0, "maximum": 999},
        "kind": {"enum": ["red", "green", "blue"]},
        "ok": {"type": "boolean"},
    },
    "required": ["id", "kind", "ok"],
    "additionalProperties": False,
}
# So many rows that no reply ends early.
SCHEMA = {
    "type": "object",
    "properties": {"rows": {"type": "array", "items": ROW, "minItems": 200}},
    "required": ["rows"],
}
CONSTRAINED = {"response_format": {"type": "json_schema", "json_schema": {"name": "rows", "schema": SCHEMA}}}
WORKLOADS = {"plain64": (64, {"ignore_eos": True}), "json1": (1, CONSTRAINED), "json64": (64, CONSTRAINED)}
NUM_IN, NUM_OUT = 200, 256


async def count_tokens(session: aiohttp.ClientSession, fields: dict[str, Any]) -> int:
    body = {"prompt": random.choices(range(100, 10000), k=NUM_IN), "temperature": 0.7, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post("/v1/completions", json=body) as reply:
        chunks = [line async for line in reply.content if line.startswith(b"data: {")]
    return json.loads(chunks[-1].removeprefix(b"data: "))["usage"]["completion_tokens"]


async def measure(url: str) -> None:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        async with session.get("/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        for name, (count, fields) in WORKLOADS.items():
            for max_tokens in (8, NUM_OUT):  # the first round compiles the grammar
                start, request = time.perf_counter(), {"model": model, "max_tokens": max_tokens, **fields}
                made = sum(await asyncio.gather(*(count_tokens(session, request) for _ in range(count))))
            print(json.dumps({"workload": name, "tokens_per_s": round(made / (time.perf_counter() - start))}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    asyncio.run(measure(parser.parse_args().url))
