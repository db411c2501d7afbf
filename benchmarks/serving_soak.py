"""Keeps many streams open against `paceline serve` while clients leave at random and workers are killed.

    python benchmarks/serving_soak.py -- HuggingFaceTB/SmolLM2-135M-Instruct --device cpu

What follows `--` goes to `paceline serve`. Each stream must equal, token for token, the reply that its request got
before any fault. It prints JSON, and exits non-zero if a stream was wrong, a block leaked or memory grew.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from paceline import AsyncClient, ClientError, EngineError, SamplingParams

NUM_CASES = 32
LEAVING_SHARE = 0.3
MAX_GROWTH = 0.05
PHASE_TIMEOUT_S = 1800


class Soak:
    def __init__(self, server: psutil.Popen, url: str, client: AsyncClient) -> None:
        self.server, self.url, self.client = server, url, client
        self.rng = random.Random(0)
        self.counts = Counter(completed=0, disconnected=0, wrong=0, failed=0)
        self.ready_statuses: list[int] = []
        self.stopping = False
        shared = self.rng.choices(range(100, 10000), k=32)
        self.prompts = [
            {"prompt_token_ids": shared + self.rng.choices(range(100, 10000), k=self.rng.randint(1, 32))}
            for _ in range(NUM_CASES)
        ]
        # The penalty keeps replies from looping, so that a lost or repeated token shows.
        self.params = [
            SamplingParams(temperature=0, presence_penalty=2, ignore_eos=True, max_tokens=self.rng.randint(8, 48))
            for _ in range(NUM_CASES)
        ]

    async def run(self, num_streams: int, num_kills: int, requests_per_phase: int) -> dict[str, Any]:
        await self.until(lambda: self.metric("ready") > 0)
        expected = [result.outputs[0].token_ids for result in await self.client.generate(self.prompts, self.params)]
        users = [asyncio.create_task(self.user(expected)) for _ in range(num_streams)]
        memory_mib, recoveries_s = [], []
        for phase in range(num_kills + 1):
            goal = self.counts.total() + requests_per_phase
            await self.until(lambda goal=goal: self.counts.total() >= goal)
            memory_mib.append(self.memory_mib())
            if phase < num_kills:
                recoveries_s.append(await self.kill_a_worker())
        self.stopping = True
        await asyncio.gather(*users)
        await self.until(lambda: self.metric("requests_running") + self.metric("requests_waiting") == 0)
        return {
            **self.counts,
            "restarts": self.metric("restarts_total"),
            "recoveries_s": recoveries_s,
            "ready_statuses_in_recovery": self.ready_statuses,
            "kv_cache_usage_at_end": self.metric("kv_cache_usage_ratio"),
            "front_end_and_driver_mib": [*memory_mib, self.memory_mib()],
        }

    async def user(self, expected: list[list[int]]) -> None:
        while not self.stopping:
            case, tokens = self.rng.randrange(NUM_CASES), []
            patience = self.rng.randrange(len(expected[case])) if self.rng.random() < LEAVING_SHARE else None
            try:
                async with aclosing(self.client.stream(self.prompts[case], self.params[case])) as stream:
                    async for item in stream:
                        tokens += item.outputs[0].token_ids
                        if patience is not None and len(tokens) > patience:
                            break
            except (ClientError, EngineError) as error:
                print(f"a stream failed: {error}", file=sys.stderr)
                self.counts["failed"] += 1
                return
            right = tokens == expected[case][: None if patience is None else len(tokens)]
            self.counts["wrong" if not right else "completed" if patience is None else "disconnected"] += 1

    async def kill_a_worker(self) -> float:
        """Returns the seconds until every group can serve again."""
        restarts, ready = self.metric("restarts_total"), self.metric("ready")
        workers = [each for each in self.server.children(recursive=True) if each.name().startswith("ray::Rank")]
        self.rng.choice(workers).kill()
        killed_s = time.monotonic()
        await self.until(lambda: self.metric("restarts_total") > restarts)
        self.ready_statuses.append(httpx.get(f"{self.url}/ready").status_code)
        await self.until(lambda: self.metric("ready") == ready)
        return round(time.monotonic() - killed_s, 1)

    async def until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(PHASE_TIMEOUT_S):
            while not await asyncio.to_thread(condition):
                if self.server.poll() is not None or self.counts["failed"]:
                    raise SystemExit(f"the soak broke off: {dict(self.counts)}")
                await asyncio.sleep(0.2)

    def metric(self, name: str) -> float:
        """The sum over the groups."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=60).text)
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == f"paceline_{name}"
        )

    def memory_mib(self) -> int:
        return sum(each.memory_info().rss for each in [self.server, *self.server.children()]) >> 20


async def soak(server: psutil.Popen, port: int, arguments: argparse.Namespace) -> dict[str, Any]:
    while server.poll() is None:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            break
        await asyncio.sleep(0.1)
    else:
        raise SystemExit("the server did not start")
    url = f"http://127.0.0.1:{port}"
    async with AsyncClient(url) as client:
        return await Soak(server, url, client).run(arguments.streams, arguments.kills, arguments.requests_per_phase)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--requests-per-phase", type=int, default=512, help="before, between and after the kills")
    parser.add_argument("serve", nargs="+", metavar="-- MODEL [FLAG ...]")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--port={port}", "--distributed-executor-backend=ray", f"--max-restarts={arguments.kills}"]
    environment = os.environ | {"RAY_ADDRESS": "local"}  # a cluster of its own, so that it kills only its own workers
    command = [sys.executable, "-m", "paceline", "serve", *flags, *arguments.serve]
    with psutil.Popen(command, env=environment, stdout=sys.stderr, stdin=subprocess.DEVNULL) as server:
        try:
            report = asyncio.run(soak(server, port, arguments))
        finally:
            with suppress(psutil.NoSuchProcess):
                server.terminate()
    print(json.dumps(report, indent=2))
    first_mib, *_, last_mib = report["front_end_and_driver_mib"]
    if (
        report["wrong"]
        or report["failed"]
        or report["kv_cache_usage_at_end"]
        or last_mib > first_mib * (1 + MAX_GROWTH)
    ):
        sys.exit("the soak failed")


if __name__ == "__main__":
    main()
