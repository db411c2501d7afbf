"""A step's metadata: the one layout that every backend reads. The device derives it anew from the slots each step.

The KV cache of a layer is [2, blocks + 1, kv_heads, block_size, head_size], keys then values. A token's location is
block * block_size + offset. An inert token has location -1, which torch's indexing sends to the spare last block.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """One rank's attention heads."""

    num_queries: int
    num_kv: int
    size: int
    scale: float
    softcap: float = 0.0

    @property
    def qkv_width(self) -> int:
        return (self.num_queries + 2 * self.num_kv) * self.size


@dataclass(frozen=True)
class Prefill:
    """A row that computes several tokens. It is never inert, so the host knows all of this exactly."""

    start: int  # index of its first token in the step
    count: int
    position: int
    dense: bool = False  # left out of the tile list, for the dense backend


@dataclass(frozen=True)
class Shape:
    """What the host knows of a step. Decoding tokens come first."""

    num_tokens: int
    num_decode_tokens: int  # in a graph, an upper bound
    has_prefills: bool = False
    tokens_per_row: int = 1  # of a decoding row: one and its drafts
    # These two are empty in a graph, which only backends that read the work lists can be part of.
    decode_contexts: tuple[int, ...] = ()  # an upper bound for each decoding token
    prefills: tuple[Prefill, ...] = ()


class Partition(NamedTuple):
    """How attention wants its work cut."""

    num_spans: int  # about this many spans over all contexts, for each KV head
    span_unit: int  # spans begin at multiples of it
    tile_tokens: int

    def max_spans(self, num_decode_tokens: int) -> int:
        return self.num_spans + num_decode_tokens

    def max_merges(self, num_decode_tokens: int) -> int:
        return min(self.num_spans, num_decode_tokens)


@dataclass(frozen=True)
class Batch:
    """int32 buffers at fixed addresses. An unused span has end 0, and an unused merge has no spans."""

    block_table: Tensor  # [slots, blocks]
    token_ids: Tensor  # [tokens]
    token_slots: Tensor
    positions: Tensor
    locations: Tensor
    spans: Tensor  # [spans, 8]: token, slot, begin, end, whether it is its token's only span, the token's position
    merges: Tensor  # [merges, 4]: token, first span, number of spans
    tiles: Tensor  # [tiles, 4]: first token, slot, first position, number of tokens
    num_tiles: Tensor  # [1]
