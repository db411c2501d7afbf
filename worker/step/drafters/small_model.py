"""Drafts from a smaller language model.

It reads every prompt, but costs too much to follow steps that do not draft. It catches up on those, all at once, when
drafting resumes.
"""

import numpy as np
import torch

from paceline.attention.batch import Batch, Shape
from paceline.protocol import RUNNING, Plan
from paceline.worker.model import Model
from paceline.worker.step.drafters.chain import Chain
from paceline.worker.step.drafters.drafter import Drafter, Workspace
from paceline.worker.step.shapes import shape_of
from paceline.worker.step.tables import Field, upload


class SmallModel(Drafter):
    has_cache = True

    def __init__(self, space: Workspace, model: Model) -> None:
        assert model.head
        self._space = space
        self._model = model
        device, num_slots = space.hidden.device, space.config.num_slots
        shared_ids = torch.arange(min(model.spec.vocab_size, space.tables.vocab_size), device=device)
        self._chain = Chain(space, model.head, None if model.spec.vocab_size == space.tables.vocab_size else shared_ids)
        self._hidden = space.hidden.new_zeros(len(space.hidden), model.spec.hidden_size)
        self._admitted_lengths = np.zeros(num_slots, np.int32)
        self._missed_steps = np.zeros(num_slots, np.int32)

    def begin_plan(self, plan: Plan) -> None:
        for admission in plan.admissions:
            self._admitted_lengths[admission.slot], self._missed_steps[admission.slot] = len(admission.tokens), 0
        if plan.num_draft_tokens and len(behind := plan.slots[self._missed_steps[plan.slots] > 0]):
            self._catch_up(behind)

    def propose(self, shape: Shape) -> None:
        """The first pass takes two tokens: if all drafts were accepted, it has never read the last of them."""
        chain = self._chain
        chain.begin(shape)
        chain.draw(self._forward(chain.tail(shape, -2, 0))[1::2].clone(), 0)
        for nth in range(1, shape.tokens_per_row - 1):
            chain.draw(self._forward(chain.tail(shape, nth - 1, nth)), nth)

    def note_step(self, plan: Plan) -> bool:
        if plan.num_draft_tokens:
            return False
        reading = plan.positions < self._admitted_lengths[plan.slots]
        self._missed_steps[plan.slots[~reading]] += 1
        return bool(reading.any())

    def follow(self, shape: Shape) -> None:
        self._forward(Batch(self._space.scratch.rows, self._space.scratch.tokens, shape))

    def _forward(self, batch: Batch) -> torch.Tensor:
        ids, hidden = self._chain.scratch.tokens.ids, self._hidden[: batch.shape.num_tokens]
        torch.clamp(batch.tokens.ids, max=self._model.spec.vocab_size - 1, out=ids)  # the model may have more padding
        self._model.forward(batch._replace(tokens=batch.tokens._replace(ids=ids)), hidden)
        return hidden

    def _catch_up(self, slots: np.ndarray) -> None:
        """It waits for the device, which alone knows how many drafts were accepted before."""
        shadow, device = self._chain.shadow, self._hidden.device
        records = self._space.tables.slots.records.cpu().numpy().copy()
        ends = records[slots, Field.COMPUTED]
        positions = np.maximum(ends - self._missed_steps[slots] - 1, 0)
        records[slots, Field.STATUS], self._missed_steps[slots] = RUNNING, 0
        while (left := ends - positions).any():
            counts = np.clip(len(self._hidden) - (left.cumsum() - left), 0, left)
            order = np.concatenate([np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)])
            rows = shadow.lay_out(slots[order], limits := (positions + counts)[order])
            records[slots, Field.COMPUTED] = positions
            shadow.set_rows(upload(rows, device))
            shadow.slots.records.copy_(upload(records, device))
            self._forward(self._chain.prepare(shape_of(positions[order], counts[order], limits)))
            positions += counts
