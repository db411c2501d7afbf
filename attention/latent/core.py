"""The core of latent attention. Every rank holds the whole cache, since all heads read all of it."""

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import Capacity, TokenCache
from paceline.attention.latent.attend import Work, attend
from paceline.attention.latent.layout import KeyCache, LatentHeads, Queries
from paceline.attention.paged.work_lists import Partition, WorkLists
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div, tile_for

_SPAN_UNIT = 64
_TILE_TOKENS = 64


class LatentCore:
    """`index_size` is that of the indexer's keys, for layers that cache those too."""

    shares_prefixes = False  # a token's heads already fill a tile

    def __init__(
        self, launch: Launcher, heads: LatentHeads, index_size: int, cache_dtype: torch.dtype, capacity: Capacity
    ) -> None:
        self.heads = heads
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
        self._work = Work(partition, WorkLists.allocate(partition, capacity))

    def can_capture(self, has_prefills: bool) -> bool:
        return self.launch.runs_triton

    def begin_step(self, batch: Batch) -> None:
        if self.launch.runs_triton:
            from paceline.attention.paged.triton_work_lists import list_work

            list_work(self.launch, self._work.partition, batch.rows, batch.shape, self._work.lists, False)

    def __call__(self, queries: Queries, cache: KeyCache, batch: Batch, selected: Tensor | None) -> Tensor:
        return attend(self.launch, self.heads, queries, cache, batch, self._work, selected)
