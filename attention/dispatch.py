"""Chooses the backends for an architecture, and sends each part of a step to its own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from paceline.attention import dense_prefill, torch_backends
from paceline.attention.architectures import Backend, tile_for
from paceline.attention.batch import Batch, Heads, Partition, Prefill, Shape
from paceline.attention.launcher import Launcher

_Phase = Callable[[Tensor, Tensor, Batch, Shape, int, Tensor], None]
_FORMULAS = {"sdpa": torch_backends.sdpa, "reference": torch_backends.reference}
_MIN_SPAN_TOKENS = 64


class Attention:
    """Owns the buffer `qkv`, [tokens, qkv_width], which the model fills and rotates before each call.

    `forced` overrides the architecture's backends. `plain` says that every layer attends to its whole context.
    """

    def __init__(
        self,
        launch: Launcher,
        forced: Backend | None,
        heads: Heads,
        max_tokens: int,
        plain: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        architecture = launch.architecture
        self.heads = heads
        self.decode_backend = forced or architecture.decode
        self.prefill_backend = forced or architecture.prefill
        reason = "set by attention_backend" if forced else architecture.reason
        self.description = f"{self.decode_backend} decode and {self.prefill_backend} prefill ({reason})"
        self.partition = Partition(
            num_spans=max(2, launch.num_compute_units * architecture.decode_programs_per_unit // heads.num_kv),
            span_unit=max(_MIN_SPAN_TOKENS, tile_for(architecture.decode_tiles, heads.size, dtype).columns),
            tile_tokens=tile_for(architecture.prefill_tiles, heads.size, dtype).rows,
        )
        dense = architecture.dense_prefill and not forced and plain and not heads.softcap and dtype.itemsize == 2
        self._dense_lengths = dense_prefill.planned_lengths(max_tokens) if dense else []
        self._padding = max(self._dense_lengths, default=0) // 4
        self.qkv = torch.zeros(max_tokens + self._padding, heads.qkv_width, dtype=dtype, device=device)
        self._decode, self._prefill = self._bind_decode(launch), self._bind_prefill(launch)

    def can_capture(self, has_prefills: bool) -> bool:
        return self.decode_backend == "triton" and (self.prefill_backend == "triton" or not has_prefills)

    def describe_prefill(self, start: int, count: int, position: int) -> Prefill:
        dense = position == 0 and dense_prefill.padded_length(count, self._dense_lengths) is not None
        return Prefill(start, count, position, dense)

    def warm_up(self) -> None:
        for length in self._dense_lengths:
            dense_prefill.attend(self.heads, self.qkv[:length])

    def begin_step(self, shape: Shape) -> None:
        if any(row.dense for row in shape.prefills):  # it reads past the step's end, where padding leaves garbage
            self.qkv[shape.num_tokens : shape.num_tokens + self._padding].zero_()

    def __call__(self, cache: Tensor, batch: Batch, shape: Shape, window: int) -> Tensor:
        """Returns [tokens, heads * head_size]. The rows of inert tokens are undefined. A window of 0 is none."""
        heads = self.heads
        queries = self.qkv[: shape.num_tokens, : heads.num_queries * heads.size].unflatten(1, (-1, heads.size))
        if len(shape.prefills) == 1 and shape.prefills[0].dense and not shape.num_decode_tokens:
            return self._dense(shape.prefills[0]).flatten(1).contiguous()
        out = queries.new_empty(queries.shape)
        if shape.num_decode_tokens:
            self._decode(queries, cache, batch, shape, window, out)
        if shape.has_prefills:
            self._prefill(queries, cache, batch, shape, window, out)
        for row in shape.prefills:
            if row.dense:
                out[row.start : row.start + row.count] = self._dense(row)
        return out.flatten(1)

    def _dense(self, row: Prefill) -> Tensor:
        length = dense_prefill.padded_length(row.count, self._dense_lengths) or row.count
        return dense_prefill.attend(self.heads, self.qkv[row.start : row.start + length])[: row.count]

    def _bind_decode(self, launch: Launcher) -> _Phase:
        if self.decode_backend != "triton":
            return partial(torch_backends.decode, _FORMULAS[self.decode_backend], self.heads)
        from paceline.attention import triton_decode

        return partial(triton_decode.decode, launch, self.partition, self.heads)

    def _bind_prefill(self, launch: Launcher) -> _Phase:
        if self.prefill_backend != "triton":
            return partial(torch_backends.prefill, _FORMULAS[self.prefill_backend], self.heads)
        from paceline.attention import triton_prefill

        return partial(triton_prefill.prefill, launch, self.heads)
