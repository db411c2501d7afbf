"""The only stage of a model that is not cut."""

from collections.abc import Iterator

from paceline.protocol import Plan
from paceline.worker.step.graphs import Graphs
from paceline.worker.step.masks import MaskInbox, Stall
from paceline.worker.step.passes import Pass, Readout, later_steps
from paceline.worker.step.stepper import Stepper


class Whole:
    def __init__(self, stepper: Stepper, graphs: Graphs, masks: MaskInbox) -> None:
        self._masks = masks
        self._stepper = stepper
        self._graphs = graphs

    def begin(self, plan: Plan) -> Iterator[Readout | Stall]:
        """Applies the plan. Each item launches a step, or stalls."""
        self._stepper.apply(plan)
        self._stepper.drafter.begin_plan(plan, self._graphs.follow)
        return self._steps(plan)

    def _steps(self, plan: Plan) -> Iterator[Readout | Stall]:
        current = Pass(plan, self._stepper, self._graphs)
        for step in range(plan.num_steps):
            if step == 1:
                current = Pass(later_steps(plan), self._stepper, self._graphs)
            current.forward()
            yield from self._masks.apply(plan)
            yield current.finish()
