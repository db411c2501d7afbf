"""Chooses the chunks of prompts that attend in the expanded form, and lays their contexts end to end.

Expanding a key costs as much as absorbing a query, and each pair of a query and a key then takes a third to a half of
the arithmetic. So it pays for a chunk that is no shorter than what precedes it, or has a few hundred tokens.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.attention.batch import Batch, Prefill
from paceline.attention.latent.layout import KeyCache, LatentHeads
from paceline.device.tiles import ceil_div


class Contexts(NamedTuple):
    """Each takes whole blocks. A key's place in this line is its context's offset plus its position."""

    prefills: tuple[Prefill, ...]
    offsets: tuple[int, ...]  # of each context, and of the line's end
    # The same, as the device has worked it out.
    counts: Tensor  # as in `Rows`, with 0 for the other rows
    offsets_by_token: Tensor
    blocks: tuple[Tensor, Tensor]  # for each block of the line, its slot and its index there

    @classmethod
    def of(cls, heads: LatentHeads, batch: Batch, block_size: int) -> "Contexts | None":
        """A graph has none, since it knows no lengths."""
        rows, shape = batch.rows, batch.shape
        if not (prefills := tuple(each for each in shape.prefills if _pays(heads, each.position, each.length))):
            return None
        sizes = (ceil_div(each.position + each.length, block_size) * block_size for each in prefills)
        offsets = tuple(accumulate(sizes, initial=0))

        chosen = _pays(heads, rows.positions, rows.counts) & (rows.starts >= shape.num_decode_tokens)
        num_blocks = (rows.positions + rows.counts + block_size - 1) // block_size * chosen
        firsts = num_blocks.cumsum(0, dtype=torch.int32) - num_blocks
        owners = _owners(firsts, offsets[-1] // block_size)
        indices = torch.arange(len(owners), device=owners.device) - firsts[owners]
        used = indices < num_blocks[owners]  # in a warm-up none is, since its rows are inert
        by_token = firsts[_owners(rows.starts, shape.num_tokens)] * block_size
        return cls(prefills, offsets, rows.counts * chosen, by_token, (rows.slots[owners] * used, indices * used))

    def copy(self, cache: KeyCache, places: range, dtype: torch.dtype) -> Tensor:
        """[places, key_size]. What follows a context in its last block is stale."""
        part = slice(places.start // cache.block_size, places.stop // cache.block_size)
        pages = cache.table[self.blocks[0][part], self.blocks[1][part]]
        return cache.vectors[pages].flatten(0, 1).to(dtype)


def _pays(heads: LatentHeads, position: Any, length: Any) -> Any:
    """Of numbers or of tensors. The expanded form sees every key, so there must be nothing to select."""
    expanded_size = heads.resting_size + heads.value_size
    break_even = heads.latent_size * expanded_size // max(1, 2 * heads.latent_size - expanded_size)
    pays = (length >= position) | (length >= break_even)
    return pays & (position + length <= heads.num_selected) if heads.num_selected else pays


def _owners(starts: Tensor, count: int) -> Tensor:
    """The row of each of the first `count` items, given the first item of each row."""
    return torch.searchsorted(starts, torch.arange(count, dtype=starts.dtype, device=starts.device), right=True) - 1
