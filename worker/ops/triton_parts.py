"""Ends a product that was split by its inputs: sums the parts in a fixed order, and adds the bias and the residual."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div
from paceline.device.triton_sync import await_inputs

_CHUNK = 512


def sum_parts(launch: Launcher, parts: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    """`parts` is float32 [parts, tokens, outputs]."""
    num_parts, num_tokens, size = parts.shape
    launch(
        _sum_parts,
        (num_tokens, ceil_div(size, _CHUNK)),
        *(parts, bias, out),
        PARTS=num_parts,
        SIZE=size,
        ACCUMULATE=accumulate,
        CHUNK=_CHUNK,
    )


@triton.jit
def _sum_parts(
    parts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    cells, present = tl.program_id(0) * SIZE + columns, columns < SIZE
    total = tl.zeros([CHUNK], tl.float32) if bias_ptr is None else tl.load(bias_ptr + columns, present).to(tl.float32)
    await_inputs(PDL)
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + part * tl.num_programs(0) * SIZE + cells, present)
    if ACCUMULATE:
        total += tl.load(out_ptr + cells, present).to(tl.float32)
    tl.store(out_ptr + cells, total, present)
