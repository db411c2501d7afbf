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
from paceline.worker.step.drafters.drafter import Drafter, Follow, Workspace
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

    def begin_plan(self, plan: Plan, follow: Follow) -> None:
        for admission in plan.admissions:
            self._admitted_lengths[admission.slot], self._missed_steps[admission.slot] = len(admission.tokens), 0
        if plan.num_draft_tokens and len(behind := plan.slots[self._missed_steps[plan.slots] > 0]):
            self._catch_up(behind, follow)

    def propose(self, shape: Shape) -> None:
        """The first pass takes two tokens: if all drafts were accepted, it has never read the last of them."""
        chain = self._chain
        chain.begin(shape)
        chain.draw(self._forward(chain.tail(shape, -2, 0))[1::2].clone(), 0)
        for nth in range(1, shape.tokens_per_row - 1):
            chain.draw(self._forward(chain.tail(shape, nth - 1, nth)), nth)

    def end_step(self, plan: Plan, shape: Shape, follow: Follow) -> None:
        if plan.num_draft_tokens:
            return
        reading = plan.positions < self._admitted_lengths[plan.slots]
        self._missed_steps[plan.slots[~reading]] += 1
        if reading.any():
            self._read(plan.slots[reading], plan.positions[reading], (plan.positions + plan.counts)[reading], follow)

    def follow(self, shape: Shape) -> None:
        """Of the tokens that `_read` has laid out."""
        self._forward(self._chain.prepare(shape))

    def _forward(self, batch: Batch) -> torch.Tensor:
        hidden = self._hidden[: batch.shape.num_tokens]
        batch.tokens.ids.clamp_(max=self._model.spec.vocab_size - 1)  # the model may have more padding
        self._model.forward(batch, hidden)
        return hidden

    def _catch_up(self, slots: np.ndarray, follow: Follow) -> None:
        """It waits for the device, which alone knows how many drafts were accepted before."""
        ends = self._space.tables.slots.records.cpu().numpy()[slots, Field.COMPUTED]
        self._read(slots, np.maximum(ends - self._missed_steps[slots] - 1, 0), ends, follow)
        self._missed_steps[slots] = 0

    def _read(self, slots: np.ndarray, positions: np.ndarray, ends: np.ndarray, follow: Follow) -> None:
        """Each slot's tokens from its position up to its end, in as few passes as hold them."""
        shadow, device = self._chain.shadow, self._hidden.device
        records = np.zeros(shadow.slots.records.shape, np.int32)
        records[slots, Field.STATUS], records[slots, Field.LENGTH] = RUNNING, ends
        while (left := ends - positions).any():
            counts = np.clip(len(self._hidden) - (left.cumsum() - left), 0, left)
            order = np.concatenate([np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)])
            records[slots, Field.COMPUTED], limits = positions, positions + counts
            shadow.set_rows(upload(shadow.lay_out(slots[order], limits[order]), device))
            shadow.slots.records.copy_(upload(records, device))
            follow(shape_of(positions[order], counts[order], limits[order]))
            positions = limits
