"""What the worker asks of a mixer's core, the half that has no weights. Layers of one kind share one."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paceline.attention.batch import Batch


class Capacity(NamedTuple):
    """The largest step that buffers must hold, and where they live."""

    max_tokens: int
    max_decode_tokens: int  # also a bound on the rows
    device: torch.device


class TokenCache(NamedTuple):
    """A layer's need for memory that grows with the context."""

    bytes_per_token: int
    window: int = 0  # only so many of the latest tokens are read; 0 is all


class StateCache(NamedTuple):
    """A layer's need for a fixed amount of memory for each request. No vector is split between pages."""

    num_vectors: int
    vector_bytes: int


CacheNeed = TokenCache | StateCache


class LayerMemory(NamedTuple):
    """A layer's part of the cache. The last page is spare: torch forms send the writes of inert tokens there."""

    pages: Tensor  # uint8 [pages + 1, bytes]; the stride is a multiple of what the layer asked for
    # int32. For tokens, [slots, blocks]: the page of each block. For a state, [pages, slots]: its pages in turn.
    table: Tensor  # entries that no row needs may be stale


class Core(Protocol):
    description: str  # the backends, and why they were chosen
    shares_prefixes: bool  # whether it gains from `Shape.shares_prefixes`

    @property
    def cache(self) -> CacheNeed: ...

    def can_capture(self, has_prefills: bool) -> bool: ...

    def begin_step(self, batch: Batch) -> None:
        """Works out once what all its layers need."""
