"""What the driver needs from a tensor-parallel group of workers, and the choice of where it runs."""

from typing import Protocol

from paceline.config import EngineConfig
from paceline.protocol import EngineInfo, Plan, StepResult


class Group(Protocol):
    info: EngineInfo

    def submit(self, plan: Plan) -> None:
        """Queues a plan on every rank, without waiting for it."""

    def receive(self, timeout_s: float) -> list[StepResult]:
        """The steps that have finished, in order. Waits about `timeout_s` at most for the first."""

    def close(self) -> None:
        """Gives back the devices. Safe to call twice."""


def start_group(config: EngineConfig) -> Group:
    from paceline.cluster.local_group import LocalGroup

    return LocalGroup(config)
