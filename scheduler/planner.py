"""Builds plans: continuous batching with chunked prefill, prefix reuse and preemption."""

import numpy as np

from paceline.config import EngineConfig
from paceline.protocol import Admission, Plan, PromptScoring
from paceline.scheduler.requests import WaitingQueue
from paceline.scheduler.slots import VACANT, Slots
from paceline.scheduler.windows import Windows

# A step this large already uses the device well, so a prompt that would fit the next step whole is not cut to fill it.
WELL_FILLED_TOKENS = 2048


class Planner:
    """Moves requests between the queue and the slots, and advances `Slots.planned`."""

    def __init__(
        self, config: EngineConfig, max_model_len: int, slots: Slots, waiting: WaitingQueue, windows: Windows
    ) -> None:
        self.num_preemptions = 0
        self._slots = slots
        self._waiting = waiting
        self._windows = windows
        self._budget = config.token_budget(max_model_len)
        self._block_size = config.block_size
        self._chunking = config.enable_chunked_prefill

    def plan(self, plan_id: int, drained: bool, offline: bool) -> Plan | None:
        """Returns None when nothing can run until a result comes in. Preempts only when `drained`."""
        table = self._slots
        decoding = self._reserve_decodes(drained)
        if decoding is None:
            return None
        chunks, admissions, more_to_read = self._choose_chunks(self._budget - len(decoding))
        if not chunks and not len(decoding):
            return None

        slots = np.concatenate([decoding, np.fromiter(chunks, np.int64)])
        counts = np.concatenate([np.ones(len(decoding), np.int32), np.fromiter(chunks.values(), np.int32)])
        # Long contexts go first, so that the short ones fill the end of each attention kernel.
        order = np.lexsort((-table.planned[slots] - counts, counts > 1))
        slots, counts = slots[order], counts[order]
        positions = table.planned[slots]

        num_draft_tokens = 0 if chunks else self._windows.num_draft_tokens(len(slots))
        open_to_arrivals = not offline and table.has_vacancy
        num_steps = 1 if more_to_read else self._windows.num_steps(len(slots), open_to_arrivals, num_draft_tokens > 0)
        limits, num_steps, num_draft_tokens = self._reserve_window(slots, counts, num_steps, num_draft_tokens)
        self._windows.record_plan(num_steps, num_draft_tokens > 0)
        table.planned[slots] = limits

        num_top = table.num_top_logprobs[slots]
        sampling = limits >= table.length[slots]
        guides = {slot: table.states[slot].guide for slot in slots[table.guided[slots] & sampling].tolist()}
        block_slots, block_indices, block_ids = table.take_block_updates()
        return Plan(
            id=plan_id,
            admissions=admissions,
            block_slots=block_slots,
            block_indices=block_indices,
            block_ids=block_ids,
            slots=slots.astype(np.int32),
            positions=positions,
            counts=counts,
            limits=limits,
            num_steps=num_steps,
            num_draft_tokens=num_draft_tokens,
            logprob_rows=np.flatnonzero((num_top >= 0) & sampling).tolist(),
            num_top_logprobs=max(int(num_top.max()), 0),
            scorings=self._scorings(slots, positions, chunks),
            masks={slot: guide.mask() for slot, guide in guides.items() if guide is not None},
        )

    def _reserve_decodes(self, drained: bool) -> np.ndarray | None:
        """The slots past their prompt that can take a step, each with a block for it."""
        table = self._slots
        while True:
            ready = (table.request_ids != VACANT) & (table.planned >= table.admitted_length)
            ready &= table.planned < table.max_length - 1
            ready &= ~table.guided | (table.planned < table.length)  # a mask needs the last token confirmed
            slots = np.flatnonzero(ready)
            shortfall = table.shortfall(slots, table.planned[slots] + 1)
            if shortfall.sum() <= table.pool.num_free:
                table.grow(slots, shortfall)
                return slots
            if not drained:
                return None
            self._waiting.push(table.release(max(table.states, key=lambda slot: table.states[slot].order)))
            self.num_preemptions += 1

    def _choose_chunks(self, room: int) -> tuple[dict[int, int], list[Admission], bool]:
        """Spends `room` tokens on prompts. Returns counts by slot, admissions, and whether room ran out."""
        table = self._slots
        chunks: dict[int, int] = {}
        admissions: list[Admission] = []
        reading = np.flatnonzero((table.request_ids != VACANT) & (table.planned < table.admitted_length)).tolist()
        while True:
            if reading:
                slot = reading.pop()
                unread = int(table.admitted_length[slot] - table.planned[slot])
                if not (count := min(unread, room)):
                    return chunks, admissions, True
            else:
                state = self._waiting.first() if table.has_vacancy else None
                if state is None:
                    return chunks, admissions, False
                prefix = table.find_prefix(state)
                needed = table.blocks_for(len(state.tokens)) - len(prefix) + table.pool.count_unheld(prefix)
                if needed + len(table.states) > table.pool.num_free:  # leave each running request a block to grow
                    return chunks, admissions, False
                unread = len(state.tokens) - len(prefix) * self._block_size
                if not (count := self._first_chunk(unread, room)):
                    return chunks, admissions, True
                self._waiting.remove(state.request.id)
                admissions.append(table.admit(state, prefix))
                slot = admissions[-1].slot
            chunks[slot] = count
            room -= count
            table.publish(slot, table.planned[slot] + count)
            if count < unread:
                return chunks, admissions, True

    def _first_chunk(self, unread: int, room: int) -> int:
        if unread <= room:
            return unread
        well_filled = self._budget - room >= max(WELL_FILLED_TOKENS, self._budget // 2)
        return 0 if not self._chunking or (well_filled and unread <= self._budget) else room

    def _reserve_window(
        self, slots: np.ndarray, counts: np.ndarray, num_steps: int, num_draft_tokens: int
    ) -> tuple[np.ndarray, int, int]:
        """Allocates for the longest window that is of use and fits. Returns its limits, steps and draft size."""
        table = self._slots
        first_limits = table.planned[slots] + counts
        last_limits = np.where(table.guided[slots], first_limits, table.max_length[slots] - 1)
        num_steps = min(num_steps, int((last_limits - first_limits).max()) + 1)
        while True:
            limits = np.minimum(first_limits + num_steps * (1 + num_draft_tokens) - 1, last_limits)
            shortfall = table.shortfall(slots, limits)
            if shortfall.sum() <= table.pool.num_free:
                table.grow(slots, shortfall)
                return limits, num_steps, num_draft_tokens
            if num_draft_tokens:
                num_draft_tokens = 0
            else:
                num_steps //= 2  # one step always fits: its blocks are already held

    def _scorings(self, slots: np.ndarray, positions: np.ndarray, chunks: dict[int, int]) -> list[PromptScoring]:
        scorings = []
        for slot, count in chunks.items():
            state = self._slots.states[slot]
            if state.scores_prompt:
                row = int(np.flatnonzero(slots == slot)[0])
                first = max(int(positions[row]), state.num_scored) + 1
                end = min(int(positions[row]) + count + 1, len(state.request.prompt))
                if end > first:
                    scorings.append(PromptScoring(row, first, end - first, state.request.params.prompt_logprobs or 0))
        return scorings
