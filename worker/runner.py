"""Runs plans on one rank, in order and on one stream. Only a command waits for the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from paceline.config import EngineConfig
from paceline.protocol import Command, Masks, Outcome, Plan, StepResult
from paceline.worker import startup
from paceline.worker.collectives import Collectives
from paceline.worker.stages.stage import Readouts, Stage
from paceline.worker.stages.whole import Whole
from paceline.worker.step.masks import MaskInbox, Stall
from paceline.worker.step.passes import Readout

_LAUNCH_SLICE_S = 0.001  # then finished steps are reported, before more are launched


class _Mark:
    """A point in the device's work. On the CPU, work is over when its call returns."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._time_s = time.perf_counter()
        self._event = stream.record_event(torch.cuda.Event(enable_timing=True)) if stream else None

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def seconds_since(self, earlier: "_Mark") -> float:
        if self._event is None or earlier._event is None:
            return self._time_s - earlier._time_s
        return earlier._event.elapsed_time(self._event) / 1000


class _Launched(NamedTuple):
    """A step whose results are on their way to the host."""

    step: int
    ends_plan: bool
    readout: Readout | Readouts | None  # stages before the last have none
    start: _Mark
    end: _Mark


class Runner:
    def __init__(self, config: EngineConfig, collectives: Collectives) -> None:
        self._device = collectives.device
        self._stream = None if self._device.type == "cpu" else torch.cuda.Stream(self._device)
        self._plans: deque[Iterator[_Launched | Stall]] = deque()
        self._launched: deque[_Launched] = deque()
        with self._on_stream():
            stepper, graphs, self._residence, self._launcher, self.info = startup.start(config, collectives)
            self._follow_stream()
        self._stepper, self._graphs, self._masks = stepper, graphs, MaskInbox(stepper.tables)
        parts = stepper, graphs, self._masks
        self._stage = Stage(*parts, collectives) if collectives.links else Whole(*parts)
        self._stalled = False
        self._num_warm_variants = self._launcher.num_variants

    @property
    def busy(self) -> bool:
        """Whether `poll` has anything to do before the driver's next message."""
        return bool((self._plans and not self._stalled) or self._launched)

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def submit(self, plan: Plan) -> None:
        self._plans.append(self._launch(plan))

    def give_masks(self, masks: Masks) -> None:
        """Only for the ranks of the last stage."""
        self._masks.put(masks)
        self._stalled = False

    def poll(self) -> list[StepResult]:
        """Launches some of what is queued, and returns the steps that have finished."""
        if self._plans and not self._stalled:
            deadline = time.perf_counter() + _LAUNCH_SLICE_S
            with self._on_stream():
                while self._plans:
                    if isinstance(step := next(self._plans[0]), Stall):
                        self._stalled = True
                        break
                    self._launched.append(step)
                    if step.ends_plan:
                        self._plans.popleft()
                    if time.perf_counter() > deadline:
                        break
        results = []
        while self._launched and self._launched[0].end.reached():
            index, _, readout, start, end = self._launched.popleft()
            if readout:
                num_compiles = self._launcher.num_variants - self._num_warm_variants
                results.append(readout.read(index, end.seconds_since(start), num_compiles))
        return results

    def obey(self, command: Command) -> Outcome:
        """Only while it is not `busy`."""
        with self._on_stream():
            outcome = self._residence.obey(command)
            self._follow_stream()
        return outcome

    def close(self) -> None:
        """Frees the device's memory. The runner is of no use afterwards."""
        if not hasattr(self, "_stage"):
            return
        self._plans.clear()
        self._launched.clear()
        if self._stream:
            self._stream.synchronize()
        del self._stage, self._stepper, self._masks, self._graphs, self._residence
        if self._stream:
            torch.cuda.empty_cache()

    def _on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _follow_stream(self) -> None:
        """A failed capture leaves another one current."""
        if self._stream:
            self._stream = torch.cuda.current_stream(self._device)

    def _launch(self, plan: Plan) -> Iterator[_Launched | Stall]:
        start = _Mark(self._stream)  # the first step's time includes a drafter's catching up
        steps = self._stage.begin(plan)
        for step in range(plan.num_steps):
            while isinstance(readout := next(steps), Stall):
                yield readout
            yield _Launched(step, step == plan.num_steps - 1, readout, start, end := _Mark(self._stream))
            start = end if self._stream else _Mark(None)
