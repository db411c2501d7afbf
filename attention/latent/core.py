"""The core of latent attention. Every rank holds the whole cache, since all heads read all of it.

A head's matrix makes its keys and values of the latent vectors. In the expanded form it does just that. In the absorbed
form, its part for keys goes onto the query and that for values onto the result, so the cache is read as it is.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import Capacity, TokenCache
from paceline.attention.latent.attend import Work, attend
from paceline.attention.latent.contexts import Contexts
from paceline.attention.latent.expanded import Expanded, Seen, attend_piece
from paceline.attention.latent.layout import HeadQueries, KeyCache, LatentHeads, Queries
from paceline.attention.paged.work_lists import Partition, WorkLists
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div, tile_for

_SPAN_UNIT = 64
_TILE_TOKENS = 64


class Kind(NamedTuple):
    """Layers that are equal in this share a core."""

    heads: LatentHeads
    index_size: int  # of the indexer's keys, for layers that cache those too
    dtype: torch.dtype
    cache_dtype: torch.dtype
    block_size: int


class LatentCore:
    shares_prefixes = False  # a token's heads already fill a tile

    def __init__(self, launch: Launcher, kind: Kind, capacity: Capacity) -> None:
        heads, index_size, dtype, cache_dtype, block_size = self.kind = kind
        self.launch = launch
        self.cache = TokenCache((heads.key_size + index_size) * cache_dtype.itemsize)
        self.description = f"{'triton' if launch.runs_triton else 'torch'} for latent attention"
        programs_per_span = ceil_div(heads.num_queries, tile_for(launch.chip.latent_tiles, heads.num_queries).rows)
        # A selection is cut up like a window of its length, and differs from token to token.
        partition = Partition(
            num_spans=max(2, launch.num_compute_units * launch.chip.decode_programs_per_unit // programs_per_span),
            span_unit=_SPAN_UNIT,
            tile_tokens=1 if heads.num_selected else _TILE_TOKENS,
            window=heads.num_selected,
        )
        self._absorbed_work = Work(partition, WorkLists.allocate(partition, capacity))
        tile = tile_for(launch.chip.expanded_tiles, heads.value_size * dtype.itemsize)
        partition = partition._replace(tile_tokens=tile.rows)
        self._expanded_work = Work(partition, WorkLists.allocate(partition, capacity))
        # A piece takes the memory of the longest step's absorbed queries and results, so neither form needs more.
        num_places = capacity.max_tokens * 2 * heads.latent_size // (heads.resting_size + heads.value_size)
        self._piece_size = ceil_div(num_places, block_size) * block_size

    def can_capture(self, has_prefills: bool) -> bool:
        return self.launch.runs_triton

    def begin_step(self, batch: Batch) -> None:
        self._contexts = contexts = Contexts.of(self.kind.heads, batch, self.kind.block_size)
        self._absorbed = _without(batch, contexts) if contexts else batch
        self._list(self._absorbed_work, self._absorbed)
        if contexts:
            self._list(self._expanded_work, batch._replace(rows=batch.rows._replace(counts=contexts.counts)))

    def __call__(self, queries: HeadQueries, up: Tensor, cache: KeyCache, selected: Tensor | None) -> Tensor:
        """`up` is [heads, resting_size + value_size, latent_size]. Returns [tokens, heads, value_size]."""
        out = up.new_empty((*queries.turned.shape[:2], self.kind.heads.value_size))
        if count := self._absorbed.shape.num_tokens:
            self._absorb(HeadQueries(*(each[:count] for each in queries)), up, cache, selected, out[:count])
        if self._contexts:
            self._expand(self._contexts, queries, up, cache, out)
        return out

    def _list(self, work: Work, batch: Batch) -> None:
        if self.launch.runs_triton:
            from paceline.attention.paged.triton_work_lists import list_work

            list_work(self.launch, work.partition, batch.rows, batch.shape, work.lists, False)

    def _absorb(self, queries: HeadQueries, up: Tensor, cache: KeyCache, selected: Tensor | None, out: Tensor) -> None:
        heads = self.kind.heads
        keys_up, values_up = up.tensor_split([heads.resting_size], 1)
        absorbed = Queries(out.new_empty((*out.shape[:2], heads.latent_size)), queries.turned)
        torch.bmm(queries.resting.transpose(0, 1), keys_up, out=absorbed.latent.transpose(0, 1))
        mixed = attend(self.launch, heads, absorbed, cache, self._absorbed, self._absorbed_work, selected)
        torch.bmm(mixed.transpose(0, 1), values_up.mT, out=out.transpose(0, 1))

    def _expand(self, contexts: Contexts, queries: HeadQueries, up: Tensor, cache: KeyCache, out: Tensor) -> None:
        heads, lists, end = self.kind.heads, self._expanded_work.lists, contexts.offsets[-1]
        by_head = up.new_empty((self._piece_size, *up.shape[:2]))
        seen = Seen(out, out.new_empty(out.shape[:2], dtype=torch.float32))
        for start in range(0, end, self._piece_size):
            keys = contexts.copy(cache, places := range(start, min(start + self._piece_size, end)), up.dtype)
            torch.mm(keys[:, : heads.latent_size], up.flatten(0, 1).T, out=by_head[: len(keys)].flatten(1))
            attend_piece(self.launch, heads, queries, Expanded(by_head, keys), places, contexts, lists, seen)


def _without(batch: Batch, contexts: Contexts) -> Batch:
    """The other rows, in a step that ends with the last of them."""
    shape, num_tokens = batch.shape, batch.shape.num_tokens
    for row in reversed(contexts.prefills):
        num_tokens = row.start if row.start + row.length == num_tokens else num_tokens
    expanded, rows = set(contexts.prefills), batch.rows._replace(counts=batch.rows.counts - contexts.counts)
    prefills = tuple(row for row in shape.prefills if row not in expanded)
    return Batch(rows, batch.tokens, replace(shape, num_tokens=num_tokens, prefills=prefills))
