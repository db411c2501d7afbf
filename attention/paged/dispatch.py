"""The core of paged attention: sends each part of a step to the backend that the chip's settings name."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.batch import Batch, Prefill, Shape
from paceline.attention.core import Capacity, TokenCache
from paceline.attention.paged import torch_backends
from paceline.attention.paged.dense_prefill import DensePrefill, suits
from paceline.attention.paged.layout import Heads, Operands, PagedCache
from paceline.attention.paged.work_lists import Partition, SharedLists, WorkLists
from paceline.device.chips import Backend
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div
from paceline.device.tuning import AttentionChoice

_MIN_SPAN_TOKENS = 64
_SPARE_TILES = 4  # a graph does not know how many prompts end in a partial tile


class Kind(NamedTuple):
    """Layers that are equal in this share a core."""

    heads: Heads
    window: int  # 0 is none
    dtype: torch.dtype
    cache_dtype: torch.dtype
    has_sinks: bool = False

    @property
    def head_bytes(self) -> int:
        return self.heads.size * self.dtype.itemsize


class PagedAttention:
    """`forced` overrides the choice's backends."""

    def __init__(
        self, launch: Launcher, kind: Kind, capacity: Capacity, choice: AttentionChoice, forced: Backend | None = None
    ) -> None:
        heads, settings = kind.heads, choice.settings
        self.kind = kind
        self.cache = TokenCache(2 * heads.num_kv * heads.size * kind.cache_dtype.itemsize, kind.window)
        self._launch = launch
        self._choice = choice
        self._device = capacity.device
        self._decode_backend = forced or settings.decode
        self._prefill_backend = forced or settings.prefill
        reason = "set by attention_backend" if forced else choice.reason
        self.description = f"{self._decode_backend} decode and {self._prefill_backend} prefill ({reason})"
        self._partition = Partition(
            num_spans=max(2, launch.num_compute_units * settings.decode_programs_per_unit // heads.num_kv),
            span_unit=max(_MIN_SPAN_TOKENS, settings.decode_tile.columns),
            tile_tokens=settings.prefill_tile.rows,
            window=kind.window,
        )
        self.lists = WorkLists.allocate(self._partition, capacity)
        self._shared_partition = self._partition._replace(
            span_unit=max(_MIN_SPAN_TOKENS, choice.shared_tile.columns),
            tile_tokens=choice.shared_tile.rows // (heads.num_queries // heads.num_kv),
        )
        self._shared_lists = SharedLists.allocate(self._shared_partition, capacity)
        self.shares_prefixes = (
            self._decode_backend == "triton" and not kind.window and self._shared_partition.tile_tokens > 1
        )
        plain = not (kind.window or heads.softcap or kind.has_sinks) and suits(heads, kind.dtype)
        dense = launch.chip.dense_prefill and plain and not forced
        self._dense_prefill = DensePrefill(launch, settings.prefill_tile, heads, capacity.max_tokens if dense else 0)
        self._dense: dict[Prefill, int] = {}  # the step's chunks that go to cuDNN, and the length each is read as
        self._paged: list[Prefill] = []

    def can_capture(self, has_prefills: bool) -> bool:
        return self._decode_backend == "triton" and (self._prefill_backend == "triton" or not has_prefills)

    def warm_up(self, cache: PagedCache, max_model_len: int) -> None:
        self._dense_prefill.warm_up(cache, self.kind.dtype, max_model_len)

    def begin_step(self, batch: Batch) -> None:
        padded_length = self._dense_prefill.padded_length
        self._dense = {row: length for row in batch.shape.prefills if (length := padded_length(row))}
        self._paged = [row for row in batch.shape.prefills if row not in self._dense]
        if "triton" not in (self._decode_backend, self._prefill_backend):
            return
        from paceline.attention.paged.triton_shared import list_shared
        from paceline.attention.paged.triton_work_lists import list_work

        rows = batch.rows
        if shares := self._shares(batch.shape):
            list_shared(self._launch, self._shared_partition, rows, batch.shape, self._shared_lists)
        if self._dense:
            rows = rows._replace(counts=rows.counts.clone())
            for prefill in self._dense:
                rows.counts[prefill.row].zero_()
        list_work(self._launch, self._partition, rows, batch.shape, self.lists, shares)

    def new_qkv(self, shape: Shape) -> Tensor:
        """For the step's queries, keys and values. It is longer where a dense prompt is read past the step's end."""
        length = max([shape.num_tokens, *(row.start + padded for row, padded in self._dense.items())])
        qkv = torch.empty(length, self.kind.heads.qkv_width, dtype=self.kind.dtype, device=self._device)
        if length > shape.num_tokens:
            qkv[shape.num_tokens :].zero_()
        return qkv

    def __call__(self, qkv: Tensor, cache: PagedCache, batch: Batch, sinks: Tensor | None = None) -> Tensor:
        """Returns [tokens, heads * head_size]. The rows of inert tokens are undefined."""
        heads, shape, dense = self.kind.heads, batch.shape, self._dense
        attended = {
            row: self._dense_prefill.attend(
                qkv[row.start : row.start + padded], row, cache, batch.rows.slots[row.row, None]
            )
            for row, padded in dense.items()
        }
        if dense and shape.prefills[0].length == shape.num_tokens:
            return attended[shape.prefills[0]].flatten(1).contiguous()
        queries = qkv[: shape.num_tokens, : heads.num_queries * heads.size].unflatten(1, (-1, heads.size))
        operands = Operands(heads, queries, cache, queries.new_empty(queries.shape), sinks)
        if shape.num_decode_tokens:
            self._decode(operands, batch)
        if shape.has_prefills:
            self._prefill(operands, batch)
        for row, result in attended.items():
            operands.out[row.start : row.start + row.length] = result
        return operands.out.flatten(1)

    def _shares(self, shape: Shape) -> bool:
        return self.shares_prefixes and shape.shares_prefixes

    def _decode(self, operands: Operands, batch: Batch) -> None:
        if self._decode_backend != "triton":
            torch_backends.decode(self._decode_backend, self.kind.window, operands, batch)
            return
        from paceline.attention.paged.triton_decode import decode
        from paceline.attention.paged.triton_shared import attend_shared

        launch, num_tokens, choice, shared = self._launch, batch.shape.num_decode_tokens, self._choice, None
        if self._shares(batch.shape):
            shared = attend_shared(
                launch, choice.shared_tile, self._shared_partition, self._shared_lists, operands, num_tokens
            )
        tile = choice.few_rows_decode_tile if num_tokens <= self._partition.num_spans else choice.settings.decode_tile
        decode(launch, tile, self._partition, self.lists, operands, num_tokens, shared)

    def _prefill(self, operands: Operands, batch: Batch) -> None:
        if self._prefill_backend != "triton":
            torch_backends.prefill(self._prefill_backend, self.kind.window, operands, batch.tokens, self._paged)
            return
        from paceline.attention.paged.triton_prefill import prefill

        tile = self._choice.settings.prefill_tile
        if batch.shape.prefills:
            num_tiles = sum([ceil_div(row.length, tile.rows) for row in self._paged])
        else:
            num_tiles = ceil_div(batch.shape.num_tokens, tile.rows) + _SPARE_TILES
        if num_tiles:
            prefill(self._launch, tile, self.kind.window, self.lists, operands, num_tiles)
