"""Builds plans: continuous batching with chunked prefill, prefix reuse and preemption."""

from functools import partial

import numpy as np

from paceline.config import EngineConfig
from paceline.protocol import Admission, Plan
from paceline.scheduler.cache.cache import Cache
from paceline.scheduler.cache.policy import Prefix
from paceline.scheduler.pacing import Pacer
from paceline.scheduler.readouts import Chunk, poolings, scorings
from paceline.scheduler.requests import RequestState, WaitingQueue
from paceline.scheduler.sharing import PrefixFinder
from paceline.scheduler.slots import VACANT, Slots

# A step this large already uses the device well, so no long prompt is cut to fill it: whole chunks are read faster.
WELL_FILLED_TOKENS = 2048
# A shorter prompt gains nothing by being whole, and gaps in the steps would add up to more steps.
LONG_PROMPT_TOKENS = 2048
# Beside other requests, a prompt waits for memory rather than be read in smaller chunks than this.
SMALLEST_CHUNK = 256


class Planner:
    """Moves requests between the queue and the slots, and advances `Slots.planned`."""

    def __init__(
        self, config: EngineConfig, max_model_len: int, slots: Slots, cache: Cache, waiting: WaitingQueue, pacer: Pacer
    ) -> None:
        self.num_preemptions = 0
        self._slots = slots
        self._cache = cache
        self._waiting = waiting
        self._pacer = pacer
        self._prefixes = PrefixFinder(slots, config.block_size)
        self._budget = config.token_budget(max_model_len)
        self._block_size = config.block_size
        self._chunking = config.enable_chunked_prefill

    def plan(self, plan_id: int, drained: bool, offline: bool) -> Plan | None:
        """Returns None when nothing can run until a result comes in. Preempts only when `drained`."""
        table = self._slots
        running = np.flatnonzero(table.request_ids != VACANT)
        # Rejected drafts make `planned` an upper bound, so only confirmed tokens are sure to be behind a row.
        self._cache.advance(running, np.minimum(table.planned[running], table.length[running] - 1))
        ready = self._reserve_one_token(drained)
        if ready is None:
            return None
        in_prompt = table.planned[ready] < table.admitted_length[ready]
        decoding = ready[~in_prompt]
        chunks, admissions, more_to_read = self._choose_chunks(ready[in_prompt], self._budget - len(decoding))
        if not chunks and not len(decoding):
            return None

        slots = np.concatenate([decoding, np.fromiter(chunks, np.int64)])
        counts = np.concatenate([np.ones(len(decoding), np.int32), np.fromiter(chunks.values(), np.int32)])
        # Long contexts go first, so that the short ones fill the end of each attention kernel.
        prefixes = self._prefixes.find(decoding)
        order = np.lexsort((-table.planned[slots] - counts, *([prefixes.ids[slots]] if prefixes else []), counts > 1))
        slots, counts = slots[order], counts[order]
        positions = table.planned[slots]

        num_draft_tokens = 0 if chunks else self._pacer.num_draft_tokens(len(slots))
        open_to_arrivals = not offline and table.has_vacancy
        # A mask needs the token before it confirmed, so a constrained row can be only one step ahead of the driver.
        masked = table.guided[slots] & (positions + counts >= table.length[slots])
        # Rows that end their prompts here share a prefix only from the next plan on.
        is_short = more_to_read or masked.any() or (chunks and self._prefixes.find(np.sort(slots)))
        num_steps = 1 if is_short else self._pacer.num_steps(len(slots), open_to_arrivals, num_draft_tokens > 0)
        limits, num_steps, num_draft_tokens = self._reserve_steps(slots, counts, num_steps, num_draft_tokens)
        self._pacer.record_plan(num_steps, num_draft_tokens > 0)
        table.planned[slots] = limits

        num_top = table.num_top_logprobs[slots]
        sampling = limits >= table.length[slots]
        rows = np.flatnonzero(np.isin(slots, list(chunks))).tolist() if chunks else []
        reading = [Chunk(row, int(positions[row]), int(counts[row]), table.states[slots[row]]) for row in rows]
        return Plan(
            id=plan_id,
            admissions=admissions,
            block_updates=self._cache.take_updates(),
            slots=slots.astype(np.int32),
            positions=positions,
            counts=counts,
            limits=limits,
            num_steps=num_steps,
            num_draft_tokens=num_draft_tokens,
            logprob_rows=np.flatnonzero((num_top >= 0) & sampling).tolist(),
            num_top_logprobs=max(int(num_top.max()), 0),
            scorings=scorings(reading),
            poolings=poolings(reading),
            masked_slots=slots[masked].tolist(),
            prefixes=prefixes and prefixes.of(slots),
        )

    def _reserve_one_token(self, drained: bool) -> np.ndarray | None:
        """The slots that can take a step, each with room in the cache for its next token."""
        table = self._slots
        while True:
            slots = np.flatnonzero((table.request_ids != VACANT) & (table.planned < table.max_length - 1))
            if self._cache.reserve(slots, table.planned[slots] + 1):
                return slots
            if not drained:
                return None
            self._waiting.push(table.release(max(table.states, key=lambda slot: table.states[slot].order)))
            self.num_preemptions += 1

    def _choose_chunks(self, reading: np.ndarray, room: int) -> tuple[dict[int, int], list[Admission], bool]:
        """Spends `room` tokens on prompts. Returns counts by slot, admissions, and whether more is left to read."""
        table, more_to_read = self._slots, False
        unfinished = sorted(reading.tolist(), key=lambda slot: table.planned[slot] - table.admitted_length[slot])
        chunks: dict[int, int] = {}
        admissions: list[Admission] = []
        while True:
            if unfinished:
                slot = unfinished.pop()  # the one nearest to its end
                count = self._next_chunk(slot, room)
            else:
                state = self._waiting.first()
                if state is None or not table.can_admit(state):
                    return chunks, admissions, more_to_read
                prefix = self._cache.find_prefix(state)
                if (first := self._first_chunk(state, prefix, room)) is None:
                    return chunks, admissions, more_to_read
                if count := first:
                    admissions.append(self._admit(state, prefix, count))
                    slot = admissions[-1].slot
            if not count:
                return chunks, admissions, True
            start, length = int(table.planned[slot]), int(table.admitted_length[slot])
            pause = self._cache.next_pause(slot, length)
            end = min(start + count, pause)
            chunks[slot] = end - start
            room -= end - start
            table.publish(slot, end)
            if end < pause:
                return chunks, admissions, True
            more_to_read |= end < length

    def _first_chunk(self, state: RequestState, prefix: Prefix, room: int) -> int | None:
        """How much of a waiting prompt to read now: 0 if the step has no room, and None if the cache says to wait."""
        length, num_running = len(state.tokens), len(self._slots.states)
        unread = length - prefix.num_blocks * self._block_size
        fits = partial(self._cache.can_admit, prefix, length, spare_blocks=num_running)  # for each to grow by one
        least = min(unread, SMALLEST_CHUNK if num_running else 1) if self._chunking else unread
        if not fits(least) or self._cache.is_coming(prefix, length):
            return None
        well_filled = self._budget - room >= max(WELL_FILLED_TOKENS, self._budget // 2)
        if unread > room and (not self._chunking or (well_filled and unread >= LONG_PROMPT_TOKENS)):
            return 0
        count = min(unread, room)
        while count > least and not fits(count):
            count = max(count // 2, least)
        return count

    def _next_chunk(self, slot: int, room: int) -> int:
        slots = np.array([slot])
        count = min(int(self._slots.admitted_length[slot] - self._slots.planned[slot]), room)
        while not self._cache.reserve(slots, self._slots.planned[slots] + count):
            count //= 2  # one token always fits: its room is already reserved
        return count

    def _admit(self, state: RequestState, prefix: Prefix, count: int) -> Admission:
        self._waiting.remove(state.request.id)
        admission = self._slots.admit(state, computed=prefix.num_blocks * self._block_size)
        self._cache.admit(admission.slot, prefix, len(state.tokens), count)
        return admission

    def _reserve_steps(
        self, slots: np.ndarray, counts: np.ndarray, num_steps: int, num_draft_tokens: int
    ) -> tuple[np.ndarray, int, int]:
        """Allocates for as many steps as are of use and fit. Returns the limits, the steps and the draft size."""
        table = self._slots
        first_limits = table.planned[slots] + counts
        last_limits = np.where(table.guided[slots], first_limits, table.max_length[slots] - 1)  # they take no drafts
        num_steps = min(num_steps, int((last_limits - first_limits).max()) + 1)
        while True:
            limits = np.minimum(first_limits + num_steps * (1 + num_draft_tokens) - 1, last_limits)
            if self._cache.reserve(slots, limits):
                return limits, num_steps, num_draft_tokens
            if num_draft_tokens:
                num_draft_tokens = 0
            else:
                num_steps //= 2  # one step always fits: its blocks are already held
