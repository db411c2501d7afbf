"""The driver's loop: keeps a group of workers supplied with plans, and commits what comes back."""

import logging

from paceline.cluster.group import start_group
from paceline.config import EngineConfig
from paceline.protocol import Output, Request
from paceline.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Driver:
    """Not thread-safe. `offline` promises that no request arrives while others run, which allows longer windows."""

    def __init__(self, config: EngineConfig, offline: bool) -> None:
        self._group = start_group(config)
        self.info = self._group.info
        self._scheduler = Scheduler(config, self.info, offline)
        self._compiles_after_warmup = 0
        logger.info("%s", self.info.description)

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do or results to collect."""
        return self._scheduler.busy

    def add(self, request: Request) -> None:
        self._scheduler.add(self._scheduler.new_state(request))

    def abort(self, request_id: int) -> None:
        """No further output names the request. Does nothing if it has already finished."""
        self._scheduler.abort(request_id)

    def step(self, timeout_s: float) -> list[Output]:
        """Sends what can be planned, then waits up to about `timeout_s` for results. Returns at once when idle."""
        while (plan := self._scheduler.plan()) is not None:
            self._group.submit(plan)
        results = self._group.receive(timeout_s) if self._scheduler.awaits_results else []
        if results:
            self._compiles_after_warmup = results[-1].compiles_after_warmup
        return [self._scheduler.commit(result) for result in results]

    def stats(self) -> dict[str, int]:
        return {**self._scheduler.stats(), "compiles_after_warmup": self._compiles_after_warmup}

    def close(self) -> None:
        self._group.close()
