"""A rank's heads of latent attention, and how the vectors that they share lie in the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.core import LayerMemory


class LatentHeads(NamedTuple):
    """A token's cached key is its latent vector followed by a part that RoPE turns."""

    num_queries: int
    latent_size: int
    rope_size: int
    # What a head makes of the latent vector: the part of its key that does not turn, and its value.
    resting_size: int
    value_size: int
    scale: float
    num_selected: int = 0  # a token sees only so many, which an indexer chooses; 0 is all

    @property
    def key_size(self) -> int:
        return self.latent_size + self.rope_size


class KeyCache(NamedTuple):
    """One vector for each token. That of token p in slot s is `vectors[table[s, p // block_size], p % block_size]`."""

    vectors: Tensor  # [pages + 1, block_size, size]
    table: Tensor
    block_size: int
    size: int
    page_stride: int

    @classmethod
    def over(cls, memory: LayerMemory, sizes: list[int], block_size: int, dtype: torch.dtype) -> list["KeyCache"]:
        """Several, one after another in each page."""
        parts = memory.pages.view(dtype)[:, : block_size * sum(sizes)].split([block_size * size for size in sizes], 1)
        return [
            cls(part.unflatten(1, (block_size, size)), memory.table, block_size, size, part.stride(0))
            for part, size in zip(parts, sizes, strict=True)
        ]


class HeadQueries(NamedTuple):
    """[tokens, heads, ...], to match the two parts of a head's own key."""

    resting: Tensor  # a view
    turned: Tensor


class Queries(NamedTuple):
    """[tokens, heads, ...] and contiguous, to match the two parts of a cached key."""

    latent: Tensor
    turned: Tensor


class IndexQueries(NamedTuple):
    """A token's score for a key is the weighted sum, over these heads, of the products that are positive."""

    vectors: Tensor  # [tokens, heads, size], contiguous
    weights: Tensor  # [tokens, heads], a view
    weight_stride: int
