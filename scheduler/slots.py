"""The host's view of the device's slots, one array a field, so that a whole batch moves in a few NumPy calls.

    0 ......... length - 1 ......... planned ......... num_blocks * block_size
      confirmed KV           in flight         allocated

While a prompt is being read, `planned` is below `length - 1` instead.
"""

import numpy as np

from paceline.protocol import Admission
from paceline.scheduler.blocks import BlockPool, extend_digests
from paceline.scheduler.requests import RequestState

VACANT = -1


class Slots:
    """Owns the running requests and their blocks, and records the table updates that the next plan must carry."""

    def __init__(self, num_slots: int, max_model_len: int, pool: BlockPool, block_size: int, caching: bool) -> None:
        self.pool = pool
        self.states: dict[int, RequestState] = {}
        self.slot_of: dict[int, int] = {}
        self.request_ids = np.full(num_slots, VACANT, np.int64)
        self.tenancies = np.zeros(num_slots, np.int64)  # grows at each release, so stale results can be told apart
        self.length = np.zeros(num_slots, np.int64)
        self.admitted_length = np.zeros(num_slots, np.int32)
        self.max_length = np.zeros(num_slots, np.int32)
        self.planned = np.zeros(num_slots, np.int32)
        self.guided = np.zeros(num_slots, bool)
        self.num_top_logprobs = np.full(num_slots, -1, np.int32)
        self.tokens = np.zeros((num_slots, max_model_len + 1), np.int32)
        self._block_size = block_size
        self._caching = caching
        self._vacant = list(reversed(range(num_slots)))
        self._blocks = np.zeros((num_slots, self.blocks_for(max_model_len)), np.int32)
        self._num_blocks = np.zeros(num_slots, np.int32)
        self._num_sent = np.zeros(num_slots, np.int32)
        self._num_published = [0] * num_slots

    @property
    def has_vacancy(self) -> bool:
        return bool(self._vacant)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def find_prefix(self, state: RequestState) -> list[int]:
        """Cached blocks that `state` can start from. One token is always left, for its logits."""
        if not self._caching:
            return []
        extend_digests(state.digests, state.tokens, self._block_size, state.request.cache_salt)
        reusable = state.num_scored if state.scores_prompt else len(state.tokens) - 1
        return self.pool.find(state.digests[: reusable // self._block_size])

    def admit(self, state: RequestState, prefix: list[int]) -> Admission:
        """Takes the blocks of the whole prompt at once, so that a prefill never has to be evicted for its own sake."""
        slot, request, length = self._vacant.pop(), state.request, len(state.tokens)
        self.pool.hold(prefix)
        blocks = prefix + self.pool.allocate(self.blocks_for(length) - len(prefix))
        self._blocks[slot, : len(blocks)] = blocks
        self._num_blocks[slot], self._num_sent[slot], self._num_published[slot] = len(blocks), 0, len(prefix)
        self.states[slot], self.slot_of[request.id], self.request_ids[slot] = state, slot, request.id
        self.tokens[slot, :length] = state.tokens
        self.length[slot] = self.admitted_length[slot] = length
        self.max_length[slot] = state.max_length
        self.planned[slot] = computed = len(prefix) * self._block_size
        self.guided[slot] = masked = state.guide is not None
        self.num_top_logprobs[slot] = -1 if request.params.logprobs is None else request.params.logprobs
        return Admission(
            slot=slot,
            tokens=state.tokens,
            num_prompt_tokens=len(request.prompt),
            computed=computed,
            max_length=state.max_length,
            noise_key=state.noise_key,
            stop_ids=request.stop_ids,
            params=request.params,
            masked=masked,
        )

    def append(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Confirms one more token for each of these slots, which all differ."""
        lengths = self.length[slots]
        self.tokens.ravel()[slots * self.tokens.shape[1] + lengths] = tokens
        self.length[slots] = lengths + 1

    def release(self, slot: int) -> RequestState:
        """Safe with plans in flight: the next owner's writes come later on the device's one stream."""
        self.publish(slot, min(self.planned[slot], self.length[slot] - 1))
        self.pool.release(self._blocks[slot, : self._num_blocks[slot]].tolist())
        state = self.states.pop(slot)
        state.tokens = self.tokens[slot, : self.length[slot]].copy()
        del self.slot_of[state.request.id]
        self.request_ids[slot] = VACANT
        self.tenancies[slot] += 1
        self._num_blocks[slot] = self._num_sent[slot] = 0
        self._vacant.append(slot)
        return state

    def publish(self, slot: int, num_tokens: int) -> None:
        """Offers the full blocks among a slot's first tokens to later requests."""
        first, last = self._num_published[slot], int(num_tokens) // self._block_size
        if self._caching and last > first:
            state = self.states[slot]
            extend_digests(state.digests, self.tokens[slot, :num_tokens], self._block_size, state.request.cache_salt)
            self.pool.publish(self._blocks[slot, first:last].tolist(), state.digests[first:last])
            self._num_published[slot] = last

    def shortfall(self, slots: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """The blocks that each slot lacks to compute up to its limit."""
        return np.maximum(-(-limits // self._block_size) - self._num_blocks[slots], 0)

    def grow(self, slots: np.ndarray, counts: np.ndarray) -> None:
        if total := int(counts.sum()):
            self._blocks[_cells(slots, self._num_blocks[slots], counts)] = self.pool.allocate(total)
            self._num_blocks[slots] += counts

    def take_block_updates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Slots, indices and ids of the block table's entries that the device has not seen."""
        slots = np.flatnonzero(self._num_blocks > self._num_sent)
        cells = _cells(slots, self._num_sent[slots], self._num_blocks[slots] - self._num_sent[slots])
        self._num_sent[slots] = self._num_blocks[slots]
        return *cells, self._blocks[cells]


def _cells(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices of `counts[i]` cells in row `rows[i]` from column `starts[i]`, for every i."""
    columns = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.repeat(rows, counts), columns + np.arange(len(columns))
