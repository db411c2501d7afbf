"""Admits runs, and spreads their prompts over the data-parallel groups."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.cluster.router import Router
from paceline.errors import EngineError, RequestError
from paceline.frontend.generation import Generation
from paceline.frontend.run import Run
from paceline.server.delivery import Delivery
from paceline.server.group import Group
from paceline.server.metrics import Metrics, Stats
from paceline.server.request_log import note_delivery
from paceline.service.config import ServerConfig


class Dispatcher:
    """Belongs to the event loop. It refuses all work before `open` and from `drain` on."""

    def __init__(self, config: ServerConfig) -> None:
        self.metrics = Metrics(self.stats, config.model_names[0], config.export_vllm_metrics)
        self.draining = False
        self._capacity = config.data_parallel_size * config.num_slots + config.max_queue_length
        self._num_groups = config.data_parallel_size
        self._groups: list[Group] = []
        self._deliveries: dict[Run, Delivery] = {}
        self._closed_because: str | None = "the model is still loading"
        self._emptied = asyncio.Event()

    @property
    def unready_because(self) -> str | None:
        rebuilding = not any(group.ready for group in self._groups)
        return self._closed_because or ("the workers are being replaced" if rebuilding else None)

    def stats(self) -> Stats:
        return [group.stats for group in self._groups] or [{}] * self._num_groups

    def open(self, groups: list[Group], router: Router) -> None:
        self._groups = groups
        self._router = router
        self._closed_because = None

    def check_room(self, num_samples: int) -> None:
        """A request that comes while workers are replaced is let in, and waits with the others. Any thread may ask."""
        if self._closed_because:
            raise RequestError(self._closed_because, status=503)
        if num_samples > self._capacity:
            raise RequestError(
                f"the request asks for {num_samples} samples (prompts times n), "
                f"but the batch and the queue (max_queue_length) hold {self._capacity}",
                "n",
            )
        if sum(len(group.tracker) for group in self._groups) + num_samples > self._capacity:
            raise RequestError("the queue is full (max_queue_length); try again later", status=429, code="queue_full")

    @contextmanager
    def running(self, delivery: Delivery) -> Iterator[None]:
        """Starts the run, and aborts what is left of it however the block ends."""
        run = delivery.run
        self.check_room(sum(len(generation.requests) for generation in run.generations))
        self._deliveries[run] = delivery
        note_delivery(delivery)
        try:
            self._start(run)
            yield
        finally:
            self._abort(run)
            delivery.close()
            del self._deliveries[run]
            if not self._deliveries:
                self._emptied.set()

    async def follow(self, index: int) -> None:
        """Until the group has failed for good. Then it raises EngineError, after `give_up`."""
        try:
            await self._groups[index].follow(lambda: self._router.forget(index))
        except EngineError as error:
            self.give_up(error, [self._groups[index]])
            raise

    def give_up(self, error: EngineError, groups: list[Group]) -> None:
        """Fails the runs of these groups, and admits no more to any."""
        self._closed_because = f"the engine has failed: {error}"
        for run in {run for group in groups for run in group.tracker.unfinished().values()}:
            self._fail(run, EngineError(self._closed_because))

    async def drain(self) -> None:
        """Waits for the open runs. If cancelled, it fails those that are left."""
        self.draining = True
        self._closed_because = self._closed_because or "the server is shutting down"
        try:
            while self._deliveries:
                self._emptied.clear()
                await self._emptied.wait()
        finally:
            for run in self._deliveries:
                self._fail(run, RequestError("the server shut down before the request was finished", status=503))

    def _start(self, run: Run) -> None:
        candidates = [index for index, group in enumerate(self._groups) if group.ready] or range(len(self._groups))
        loads = {index: len(self._groups[index].tracker) for index in candidates}
        portions: dict[int, list[Generation]] = {}
        for generation in run.generations:
            chosen = self._router.choose(generation.requests[0], loads)
            loads[chosen] += len(generation.requests)
            portions.setdefault(chosen, []).append(generation)
        for index, generations in portions.items():
            self._groups[index].tracker.start(run, generations)

    def _abort(self, run: Run) -> None:
        for group in self._groups:
            group.tracker.abort(run.generations)

    def _fail(self, run: Run, error: Exception) -> None:
        """Frees the run's slots now, even if its handler is stuck behind a slow reader."""
        self._abort(run)
        self._deliveries[run].fail(error)
