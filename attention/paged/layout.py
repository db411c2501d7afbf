"""A rank's attention heads, and how their keys and values lie in the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.core import LayerMemory


class Heads(NamedTuple):
    num_queries: int
    num_kv: int
    size: int
    scale: float
    softcap: float = 0.0
    gated: bool = False  # a token's projections then have a gate for each query after the values

    @property
    def qkv_width(self) -> int:
        return ((1 + self.gated) * self.num_queries + 2 * self.num_kv) * self.size


class PagedCache(NamedTuple):
    """One layer's. Token p of slot s is at `[table[s, p // block_size], :, :, p % block_size]`."""

    vectors: Tensor  # [pages + 1, 2, kv_heads, block_size, head_size]: keys, then values
    table: Tensor
    block_size: int
    page_stride: int

    @classmethod
    def over(cls, memory: LayerMemory, heads: Heads, block_size: int, dtype: torch.dtype) -> "PagedCache":
        shape = torch.Size((2, heads.num_kv, block_size, heads.size))
        vectors = memory.pages.view(dtype)[:, : shape.numel()].unflatten(1, shape)
        return cls(vectors, memory.table, block_size, vectors.stride(0))


class Operands(NamedTuple):
    """What every backend works on."""

    heads: Heads
    queries: Tensor  # [tokens, heads, head_size], a view of the fused queries, keys and values
    cache: PagedCache
    out: Tensor  # of the queries' shape, and contiguous
    sinks: Tensor | None  # float32, for each head: a score that takes part in the softmax but has no value


class Part(NamedTuple):
    """What a chunk's queries get from a part of their context."""

    attended: Tensor  # [tokens, heads, head_size]
    log_masses: Tensor  # float32 [heads, tokens]: the natural logarithm of the weights' sum
