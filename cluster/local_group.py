"""A group of one worker in the driver's own process, which saves Ray's start-up."""

import time

from paceline.config import EngineConfig
from paceline.protocol import Plan, StepResult
from paceline.worker.collectives import Collectives
from paceline.worker.devices import open_device
from paceline.worker.runner import Runner


class LocalGroup:
    def __init__(self, config: EngineConfig) -> None:
        self._runner = Runner(config, Collectives(open_device(config.device)))
        self.info = self._runner.info

    def submit(self, plan: Plan) -> None:
        self._runner.submit(plan)

    def receive(self, timeout_s: float) -> list[StepResult]:
        deadline = time.monotonic() + timeout_s
        while not (results := self._runner.poll()) and time.monotonic() < deadline:
            time.sleep(0)
        return results

    def close(self) -> None:
        self._runner.close()
