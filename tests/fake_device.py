"""A device whose next token is a hash of the KV that it reads through its block table.

Any wrong block, stale entry or lost table update therefore changes the output.
"""

import zlib
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np

from paceline.protocol import EXHAUSTED, NO_TOKEN, RUNNING, STOPPED, StepResult, TokenLogprobs

VOCAB_SIZE = 24


def choose(entries, noise_key, mask=None):
    allowed = [token for token in range(VOCAB_SIZE) if mask is None or int.from_bytes(mask, "little") >> token & 1]
    return allowed[zlib.crc32(f"{entries} {noise_key}".encode()) % len(allowed)]


def entries_of(tokens):
    return [zlib.crc32(bytes(tokens[: end + 1])) for end in range(len(tokens))]


def alone(state, guide=None):
    """What a request yields with no scheduler and no cache."""
    tokens = list(state.request.prompt)
    while True:
        tokens.append(choose(entries_of(tokens), state.noise_key, guide and guide.mask()))
        if guide:
            guide.accept(tokens[-1])
        if tokens[-1] in state.request.stop_ids or len(tokens) == state.max_length:
            return tokens[len(state.request.prompt) :]


class FakeDevice:
    def __init__(self, block_size, rng):
        self.block_size, self.rng = block_size, rng
        self.cache, self.tables, self.slots, self.masks = {}, defaultdict(dict), {}, {}
        self.results = deque()

    def submit(self, plan):
        for admission in plan.admissions:
            self.tables[admission.slot] = {}
            self.masks.pop(admission.slot, None)
            self.slots[admission.slot] = SimpleNamespace(
                tokens=admission.tokens.tolist(), computed=admission.computed, status=RUNNING, admission=admission
            )
        for slot, index, block in zip(plan.block_slots, plan.block_indices, plan.block_ids, strict=True):
            self.tables[slot][index] = block
        self.masks.update(plan.masks)
        for step in range(plan.num_steps):
            tokens = np.full((len(plan.slots), 1 + plan.num_draft_tokens), NO_TOKEN, np.int32)
            for row, (slot, limit) in enumerate(zip(plan.slots, plan.limits, strict=True)):
                self._compute(slot, limit, plan.counts[row] if step == 0 else 1)
            for row, (slot, limit) in enumerate(zip(plan.slots, plan.limits, strict=True)):
                new = self._sample(slot, limit, plan.num_draft_tokens)
                tokens[row, : len(new)] = new
            statuses = np.array([self.slots[slot].status for slot in plan.slots], np.int32)
            scores = [self._score(plan.slots[each.row], each) for each in plan.scorings if step == 0]
            duration_s = self.rng.uniform(0.001, 0.002)
            self.results.append(StepResult(plan.id, step, tokens.ravel(), statuses, duration_s, prompt_logprobs=scores))

    def _cell(self, slot, position):
        return self.tables[slot][position // self.block_size], position % self.block_size

    def _read(self, slot, end):
        return [self.cache[self._cell(slot, position)] for position in range(end)]

    def _compute(self, slot, limit, expected_count):
        state = self.slots[slot]
        if state.status == RUNNING and state.computed < limit:
            end = min(len(state.tokens), limit)
            assert end - state.computed == expected_count
            entries = entries_of(state.tokens)
            for position in range(state.computed, end):
                self.cache[self._cell(slot, position)] = entries[position]
            state.computed = end

    def _sample(self, slot, limit, num_draft_tokens):
        state, new = self.slots[slot], []
        num_drafts = max(0, min(num_draft_tokens, limit - state.computed)) if state.status == RUNNING else 0
        for position in range(state.computed, state.computed + num_drafts):
            self.cache[self._cell(slot, position)] = "a rejected draft"
        num_accepted = self.rng.randint(0, num_drafts)
        while state.status == RUNNING and state.computed == len(state.tokens):
            new.append(choose(self._read(slot, state.computed), state.admission.noise_key, self.masks.get(slot)))
            state.tokens.append(new[-1])
            if new[-1] in state.admission.stop_ids:
                state.status = STOPPED
            elif len(state.tokens) == state.admission.max_length:
                state.status = EXHAUSTED
            elif len(new) <= num_accepted:
                self._compute(slot, limit, 1)
        return new

    def _score(self, slot, scoring):
        entries = self._read(slot, scoring.position + scoring.count - 1)[scoring.position - 1 :]
        return [TokenLogprobs(0.0, value, [], []) for value in entries]
