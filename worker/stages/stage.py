"""One of several pipeline stages. It runs each step as a few micro-batches, so that all stages have work at once.

    stage 0    a1  b1  a2  b2  a3        a and b are the micro-batches, and the numbers their steps
    stage 1        a1  b1  a2  b2

Every stage has all the tables. The last one draws the tokens and sends them to the others, which advance their tables
only when they next need one of those slots. So a stage goes on into the next step, or plan, without waiting.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.protocol import Plan, StepResult
from paceline.worker.collectives import Collectives
from paceline.worker.stages.micro_batches import Cutter, MicroBatch, join
from paceline.worker.step.graphs import Graphs
from paceline.worker.step.masks import MaskInbox, Stall
from paceline.worker.step.passes import Pass, Readout, later_steps
from paceline.worker.step.stepper import Stepper
from paceline.worker.step.tables import upload


class Readouts(NamedTuple):
    """Of a step's micro-batches."""

    plan: Plan
    batches: list[MicroBatch]
    parts: list[Readout]

    def read(self, step: int, duration_s: float, compiles_after_warmup: int) -> StepResult:
        results = [each.read(step, duration_s, compiles_after_warmup) for each in self.parts]
        return join(self.plan, self.batches, results)


class _Turn(NamedTuple):
    """A micro-batch that is ready to run."""

    batch: MicroBatch
    run: Pass
    rows: Tensor  # the tables' rows, then whether each row draws


class _Awaited(NamedTuple):
    """A micro-batch that has left this stage, and whose tokens the tables do not have yet."""

    slots: set[int]
    rows: Tensor  # the slots, the counts and the drafts, which later micro-batches overwrite in the scratch buffers
    drawn: Tensor  # [rows, tokens of a row]
    arrival: dist.Work


class Stage:
    def __init__(self, stepper: Stepper, graphs: Graphs, masks: MaskInbox, collectives: Collectives) -> None:
        assert collectives.links
        self._links = collectives.links
        self._collectives = collectives
        self._stepper = stepper
        self._graphs = graphs
        self._masks = masks
        self._cutter = Cutter(len(stepper.tables.slots.records), collectives.num_stages)
        self._awaited: deque[_Awaited] = deque()

    def begin(self, plan: Plan) -> Iterator[Readouts | Stall | None]:
        """Applies the plan. Each item launches a step, or stalls. Only the last stage has results."""
        self._settle({admission.slot for admission in plan.admissions})  # or their last owners' tokens would come later
        self._stepper.apply(plan)
        self._cutter.admit(plan)
        return self._steps(plan)

    def _steps(self, plan: Plan) -> Iterator[Readouts | Stall | None]:
        turns = self._cut(plan)
        for step in range(plan.num_steps):
            if step == 1:
                turns = self._cut(plan := later_steps(plan))
            parts: list[Readout] = []
            for turn in turns:
                self._forward(turn)
                if self._stepper.model.head is None:
                    self._hand_on(turn)
                else:
                    yield from () if parts else self._masks.apply(plan)
                    parts.append(self._finish(turn))
            yield Readouts(plan, [turn.batch for turn in turns], parts) if parts else None

    def _cut(self, plan: Plan) -> list[_Turn]:
        stepper, turns = self._stepper, []
        for batch in self._cutter.cut(plan):
            rows = stepper.tables.lay_out(batch.plan.slots, batch.plan.limits, batch.plan.prefixes)
            rows = np.vstack([rows, np.pad(batch.draws, (0, rows.shape[1] - len(batch.draws)))])
            turns.append(_Turn(batch, Pass(batch.plan, stepper, self._graphs), upload(rows, stepper.hidden.device)))
        return turns

    def _forward(self, turn: _Turn) -> None:
        stepper = self._stepper
        self._settle(set(turn.batch.plan.slots.tolist()))
        stepper.tables.set_rows(turn.rows[:-1])
        if stepper.model.embedding is None:
            self._receive(stepper.hidden[: turn.run.shape.num_tokens])
        turn.run.forward()

    def _finish(self, turn: _Turn) -> Readout:
        readout = turn.run.finish()
        if turn.batch.draws.any():
            self._links.send_tokens(self._drawn(turn))
        return readout

    def _drawn(self, turn: _Turn) -> Tensor:
        width = turn.run.shape.tokens_per_row
        return self._stepper.scratch.samples.drawn[: len(turn.batch.rows) * width].view(-1, width)

    def _own_columns(self, hidden: Tensor) -> Tensor:
        """All ranks of a stage have the same values, and the link to the next stage is the slow one."""
        rank, size = self._collectives.rank, self._collectives.size
        return hidden if hidden.shape[1] % size else hidden.chunk(size, 1)[rank]

    def _receive(self, hidden: Tensor) -> None:
        if (shape := self._own_columns(hidden).shape) == hidden.shape:
            self._links.receive_hidden(hidden)
        else:
            self._links.receive_hidden(columns := hidden.new_empty(shape))
            self._collectives.gather_columns(columns, hidden)

    def _hand_on(self, turn: _Turn) -> None:
        """Rows that draw nothing advance at once, so that the next piece of a prompt can follow right behind."""
        self._links.send_hidden(self._own_columns(self._stepper.hidden[: turn.run.shape.num_tokens]))
        scratch, draws, drawn = self._stepper.scratch, turn.batch.draws, torch.zeros_like(self._drawn(turn))
        rows = torch.stack([scratch.rows.slots, scratch.rows.counts, scratch.row_drafts])
        if not draws.all():
            early = rows.clone()
            rows[1] *= turn.rows[-1]
            early[1] -= rows[1]
            self._advance(early, drawn)
        if draws.any():
            slots = set(turn.batch.plan.slots[draws].tolist())
            self._awaited.append(_Awaited(slots, rows, drawn, self._links.expect_tokens(drawn)))

    def _settle(self, slots: set[int]) -> None:
        """Brings the tables up to date for these slots. Tokens come in order, so earlier ones cost no more waiting."""
        while any(not slots.isdisjoint(each.slots) for each in self._awaited):
            _, rows, drawn, arrival = self._awaited.popleft()
            arrival.wait()
            self._advance(rows, drawn)

    def _advance(self, rows: Tensor, drawn: Tensor) -> None:
        scratch = self._stepper.scratch
        for buffer, values in zip((scratch.rows.slots, scratch.rows.counts, scratch.row_drafts), rows, strict=True):
            buffer.copy_(values)
        scratch.samples.drawn[: drawn.numel()] = drawn.ravel()  # last: the kernel reads the others before its inputs
        self._graphs.finish(*drawn.shape)
