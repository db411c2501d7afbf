"""One pass of a plan's rows through a rank's layers, and the way of its results to the host."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs
from torch import Tensor

from paceline.protocol import NO_TOKEN, Plan, StepResult
from paceline.worker.step.graphs import Graphs
from paceline.worker.step.logprobs import Scores, score_prompt, score_samples
from paceline.worker.step.pooling import sum_states
from paceline.worker.step.shapes import shape_of
from paceline.worker.step.stepper import Stepper
from paceline.worker.step.tables import upload


class Readout(NamedTuple):
    """Results on their way to the host."""

    plan: Plan
    table: Tensor
    scored_samples: np.ndarray
    sample_scores: list[Scores]
    prompt_scores: list[list[Scores]]
    pooled: Tensor | None

    def read(self, step: int, duration_s: float, compiles_after_warmup: int) -> StepResult:
        """Only once the device has finished the step."""
        table = self.table.numpy()
        tokens = table[:, :-2].flatten()
        scores = (score for chunk in self.sample_scores for score in chunk.unpack())
        pairs = zip(self.scored_samples.tolist(), scores, strict=True)
        return StepResult(
            plan_id=self.plan.id,
            step=step,
            tokens=tokens,
            statuses=table[:, -2].copy(),
            duration_s=duration_s,
            num_drafted=int(table[:, -1].sum()),
            logprobs={sample: score for sample, score in pairs if tokens[sample] != NO_TOKEN},
            prompt_logprobs=[[score for chunk in each for score in chunk.unpack()] for each in self.prompt_scores],
            compiles_after_warmup=compiles_after_warmup,
            pooled=b"" if self.pooled is None else self.pooled.numpy().tobytes(),
        )


class Pass:
    """A plan's first step, for which the tables hold its rows. One in which all rows decode can be run many times."""

    def __init__(self, plan: Plan, stepper: Stepper, graphs: Graphs) -> None:
        self._plan = plan
        self._stepper = stepper
        self._graphs = graphs
        self._starts = np.cumsum(plan.counts) - plan.counts
        shape = shape_of(plan.positions, plan.counts, plan.limits, 1 + plan.num_draft_tokens)
        self.shape = replace(shape, shares_prefixes=True) if plan.prefixes and stepper.shares_prefixes else shape
        width = self.shape.tokens_per_row
        self._scored = (np.array(plan.logprob_rows, np.int64)[:, None] * width + np.arange(width)).ravel()
        self._scored_on_device = upload(self._scored, stepper.hidden.device) if len(self._scored) else None

    def forward(self) -> None:
        plan = self._plan
        only_samples = self.shape.has_prefills and not (plan.scorings or plan.poolings)
        self._graphs.forward(self.shape, len(plan.slots) if only_samples else None)

    def finish(self) -> Readout:
        """On a rank that has the head."""
        plan, stepper, size = self._plan, self._stepper, (len(self._plan.slots), self.shape.tokens_per_row)
        self._graphs.finish(*size)
        table = stepper.scratch.results(*size).to("cpu", non_blocking=True, copy=True)
        sample_scores = []
        if self._scored_on_device is not None:
            sample_scores = score_samples(stepper, stepper.deal(*size), self._scored_on_device, plan.num_top_logprobs)
        prompt_scores = []
        for scoring in plan.scorings:
            first_token = int(self._starts[scoring.row] + scoring.position - 1 - plan.positions[scoring.row])
            prompt_scores.append(score_prompt(stepper, scoring, int(plan.slots[scoring.row]), first_token))
        pooled = sum_states(stepper, plan, self._starts) if plan.poolings else None
        stepper.drafter.end_step(plan, self.shape, self._graphs.follow)
        return Readout(plan, table, self._scored, sample_scores, prompt_scores, pooled)


def later_steps(plan: Plan) -> Plan:
    """A plan whose first step is like those that follow this one's: every row decodes."""
    counts, positions = np.ones_like(plan.counts), plan.positions + plan.counts
    return structs.replace(plan, counts=counts, positions=positions, scorings=[], poolings=[])
