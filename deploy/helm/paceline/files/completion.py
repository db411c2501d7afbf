"""`helm test`: waits until the service is ready, then asks it for a completion. The pod's deadline ends the wait."""

import json
import os
import time
from typing import Any
from urllib.request import Request, urlopen


def call(path: str, body: Any = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("PACELINE_API_KEY", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(os.environ["PACELINE_URL"] + path, data, headers), timeout=60) as response:
        return response.read()


while True:
    try:
        call("/ready")
        break
    except OSError as error:
        print(f"not ready: {error}", flush=True)
        time.sleep(2)

model = json.loads(call("/v1/models"))["data"][0]["id"]
request = {"model": model, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
print(json.loads(call("/v1/completions", request))["choices"][0]["text"])
