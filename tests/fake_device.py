"""A device that checks all the KV which it reads through its block tables, and whose next token is a hash of it.

It reads exactly what each cache group's layers would, so any wrong page, stale entry, lost table update or block
released too early raises `WrongCache`.
"""

import zlib
from collections import defaultdict, deque
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from paceline.cache_groups import FullGroup, StateGroup
from paceline.protocol import EXHAUSTED, NO_TOKEN, RUNNING, STOPPED, StepResult, TokenLogprobs
from paceline.worker.stages.micro_batches import Cutter, join
from paceline.worker.step.passes import later_steps

VOCAB_SIZE = 24
ONE_GROUP = (FullGroup(),)


def choose(entry, noise_key, mask=None):
    allowed = [token for token in range(VOCAB_SIZE) if mask is None or int.from_bytes(mask, "little") >> token & 1]
    return allowed[zlib.crc32(f"{entry} {noise_key}".encode()) % len(allowed)]


def entries_of(tokens):
    return list(accumulate(tokens, lambda entry, token: zlib.crc32(bytes([token]), entry), initial=0))[1:]


def pooled(tokens, first):
    """The sum of the hidden states from a position on. Each is its entry's four bytes, which add up exactly."""
    return np.array(entries_of(tokens)[first:], np.uint32).view(np.uint8).reshape(-1, 4).sum(0, np.float32).tobytes()


def seen_by(group, end):
    """The positions that a group's layers read for the token before `end`."""
    return range(max(end - getattr(group, "window", end), 0), end)


def alone(state, guide=None):
    """What a request yields with no scheduler and no cache."""
    tokens = list(state.request.prompt)
    while True:
        tokens.append(choose(entries_of(tokens)[-1], state.noise_key, guide and guide.mask()))
        if guide:
            guide.accept(tokens[-1])
        if tokens[-1] in state.request.stop_ids or len(tokens) == state.max_length:
            return tokens[len(state.request.prompt) :]


class WrongCache(AssertionError):
    pass


class FakeDevice:
    def __init__(self, block_size, rng, groups=ONE_GROUP):
        self.groups, self.block_size, self.rng = groups, block_size, rng
        self.pages, self.tables, self.slots, self.masks = defaultdict(dict), defaultdict(dict), {}, {}
        self.recurrent = [number for number, group in enumerate(groups) if isinstance(group, StateGroup)]
        self.paged = [number for number in range(len(groups)) if number not in self.recurrent]
        self.results, self.queued, self.arrived_masks = deque(), deque(), deque()

    def submit(self, plan, free_pages=()):
        """`free_pages` lose their contents before it runs, even if nothing overwrites them."""
        self.queued.append((plan, free_pages))
        self._run_what_can()

    def give_masks(self, masks):
        self.arrived_masks.append(masks.masks)
        self._run_what_can()

    def _run_what_can(self):
        while self.queued and (self.arrived_masks or not self.queued[0][0].masked_slots):
            plan, free_pages = self.queued.popleft()
            for page in free_pages:
                self.pages.pop(page, None)
            self._run(plan, self.arrived_masks.popleft() if plan.masked_slots else [])

    def _run(self, plan, masks):
        for admission in plan.admissions:
            self.tables[admission.slot] = {}
            self.masks.pop(admission.slot, None)
            self.slots[admission.slot] = SimpleNamespace(
                tokens=admission.tokens.tolist(), computed=admission.computed, status=RUNNING, admission=admission
            )
        for number, (group, updates) in enumerate(zip(self.groups, plan.block_updates, strict=True)):
            blocks = updates.pages.reshape(-1, group.pages_per_block).tolist()
            for slot, index, pages in zip(updates.slots, updates.indices, blocks, strict=True):
                self.tables[slot][number, index] = pages
            for copy in updates.copies:
                self.pages.update(zip(copy.targets, [dict(self.pages[page]) for page in copy.sources], strict=True))
        self.masks.update(zip(plan.masked_slots, masks, strict=True))
        self.results += self._steps(plan)

    def _steps(self, plan):
        return [self._step(each, step) for step, each in enumerate([plan] + [later_steps(plan)] * (plan.num_steps - 1))]

    def _step(self, plan, step):
        tokens = np.full((len(plan.slots), 1 + plan.num_draft_tokens), NO_TOKEN, np.int32)
        rows = list(enumerate(zip(plan.slots, plan.limits, strict=True)))
        # As in a layer, every row writes before any reads: rows of one step may share blocks.
        written = [self._write(slot, limit, plan.counts[row]) for row, (slot, limit) in rows]
        for slot, positions in zip(plan.slots, written, strict=True):
            self._read(slot, positions)
        if plan.prefixes:
            self._read_prefixes(plan)
        for row, (slot, limit) in rows:
            new = self._sample(slot, limit, plan.num_draft_tokens)
            tokens[row, : len(new)] = new
        statuses = np.array([self.slots[slot].status for slot in plan.slots], np.int32)
        scores = [self._score(plan.slots[each.row], each) for each in plan.scorings]
        duration_s = self.rng.uniform(0.001, 0.002)
        sums = b"".join(self._pool(plan, each, written[each.row]) for each in plan.poolings)
        return StepResult(plan.id, step, tokens.ravel(), statuses, duration_s, prompt_logprobs=scores, pooled=sums)

    def _cells(self, slot, number, position):
        """Each page that holds the position for one group, with what tells that page's layers from all others."""
        pages = self.tables[slot].get((number, position // self.block_size))
        if pages is None:
            raise WrongCache(f"slot {slot} has no block for position {position} in group {number}")
        return [(self.pages[page], position % self.block_size, (number, lane)) for lane, page in enumerate(pages)]

    def _store(self, slot, position, entry):
        for number in self.paged:
            for page, offset, layers in self._cells(slot, number, position):
                page[offset] = layers, entry

    def _write(self, slot, limit, expected_count):
        state = self.slots[slot]
        if state.status != RUNNING or state.computed >= limit:
            return range(0)
        positions, entries = range(state.computed, min(len(state.tokens), limit)), entries_of(state.tokens)
        assert len(positions) == expected_count
        for position in positions:
            self._store(slot, position, entries[position])
        for page, offset, layers in (cell for number in self.recurrent for cell in self._cells(slot, number, 0)):
            if positions.start and page.get(offset) != (layers, entries[positions.start - 1]):
                raise WrongCache(f"slot {slot} has the state {page.get(offset)} at position {positions.start}")
            page[offset] = layers, entries[positions.stop - 1]
        state.computed = positions.stop
        return positions

    def _read(self, slot, positions):
        entries = entries_of(self.slots[slot].tokens)
        for number in self.paged if positions else ():
            for position in range(seen_by(self.groups[number], positions.start + 1).start, positions.stop):
                for page, offset, layers in self._cells(slot, number, position):
                    if page.get(offset) != (layers, entries[position]):
                        raise WrongCache(f"slot {slot} read {page.get(offset)} at position {position} of {layers}")

    def _read_prefixes(self, plan):
        """Any row of a run may stand in for the others, also one that has ended."""
        ids, lengths = plan.prefixes.ids, plan.prefixes.lengths
        assert ((ids > 0) == (lengths > 0)).all()
        for rows in (np.flatnonzero(ids == each) for each in set(ids) - {0}):
            (length,), states = set(lengths[rows]), [self.slots[slot] for slot in plan.slots[rows]]
            assert rows[-1] - rows[0] == len(rows) - 1 and (plan.counts[rows] == 1).all()
            assert len({tuple(state.tokens[:length]) for state in states}) == 1
            assert all(length <= len(state.admission.tokens) <= state.computed for state in states)
            for slot in plan.slots[rows] if all(isinstance(each, FullGroup) for each in self.groups) else ():
                self._read(slot, range(length))

    def _sample(self, slot, limit, num_draft_tokens):
        state, new = self.slots[slot], []
        num_drafts = max(0, min(num_draft_tokens, limit - state.computed)) if state.status == RUNNING else 0
        for position in range(state.computed, state.computed + num_drafts):
            self._store(slot, position, "a rejected draft")
        num_accepted = self.rng.randint(0, num_drafts)
        while state.status == RUNNING and state.computed == len(state.tokens):
            new.append(choose(entries_of(state.tokens)[-1], state.admission.noise_key, self.masks.get(slot)))
            state.tokens.append(new[-1])
            if new[-1] in state.admission.stop_ids:
                state.status = STOPPED
            elif len(state.tokens) == state.admission.max_length:
                state.status = EXHAUSTED
            elif len(new) <= num_accepted:
                self._read(slot, self._write(slot, limit, 1))
        return new

    def _pool(self, plan, pooling, written):
        end = pooling.position + pooling.num_tokens
        assert pooling.position in written and end - 1 in written
        return pooled(self.slots[plan.slots[pooling.row]].tokens[:end], pooling.position)

    def _score(self, slot, scoring):
        entries = entries_of(self.slots[slot].tokens)[scoring.position - 1 :][: scoring.count]
        return [TokenLogprobs(0.0, value, [], []) for value in entries]


class FakeStages(FakeDevice):
    """Runs each step as micro-batches, one after another, as a stage does."""

    def __init__(self, block_size, rng, groups, num_slots, num_stages):
        super().__init__(block_size, rng, groups)
        self.cutter = Cutter(num_slots, num_stages)

    def _steps(self, plan):
        self.cutter.admit(plan)
        return super()._steps(plan)

    def _step(self, plan, step):
        batches = self.cutter.cut(plan)
        results = [FakeDevice._step(self, batch.plan, step) for batch in batches]
        for batch, result in zip(batches, results, strict=True):
            assert list(batch.plan.counts > 1) == sorted(batch.plan.counts > 1)
            assert (result.tokens.reshape(len(batch.rows), -1)[~batch.draws] == NO_TOKEN).all()
        return join(plan, batches, results)
