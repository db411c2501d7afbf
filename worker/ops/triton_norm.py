"""Norms, and the scaling of tokens into fp8, as a kernel of their own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.device import fp8
from paceline.device.launcher import Launcher
from paceline.device.tiles import power_of_2
from paceline.device.triton_sync import await_inputs
from paceline.worker.ops.norm import Norm

_SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)


class OptionalNorm(NamedTuple):
    """A `Norm` as kernels take it, which may be none at all. Triton 3.6 cannot compare a group with None."""

    weight: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None


def normalize(
    launch: Launcher, inputs: Tensor, norm: Norm, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    out = torch.empty_like(inputs) if out is None else out
    _rescale(launch, inputs, norm, out, None, accumulate)
    return out


def quantize(launch: Launcher, inputs: Tensor, norm: Norm | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The normalised inputs in fp8, and a scale for each token."""
    out, scales = torch.empty_like(inputs, dtype=dtype), inputs.new_empty((len(inputs), 1), dtype=torch.float32)
    _rescale(launch, inputs, norm, out, scales, False)
    return out, scales


def _rescale(
    launch: Launcher, inputs: Tensor, norm: Norm | None, out: Tensor, scales: Tensor | None, accumulate: bool
) -> None:
    width = power_of_2(inputs.shape[1])
    launch(
        _normalize,
        (len(inputs),),
        *(inputs, OptionalNorm(*norm or ()), out, scales),
        ACCUMULATE=accumulate,
        LARGEST=fp8.LARGEST.get(out.dtype, 0.0),
        SIZE=inputs.shape[1],
        WIDTH=width,
        num_warps=16 if width > 8192 else max(1, min(8, width // 512)),
    )


@triton.jit
def _normalize(
    inputs_ptr: tl.tensor,
    norm: OptionalNorm,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ACCUMULATE: tl.constexpr,
    LARGEST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    cells, present = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    if norm.weight is not None:
        weight = tl.load(norm.weight + columns, mask=present, other=0.0).to(tl.float32)
    await_inputs(PDL)
    x = tl.load(inputs_ptr + cells, mask=present, other=0.0).to(tl.float32)
    residual = tl.load(out_ptr + cells, mask=present) if ACCUMULATE else None
    if norm.weight is not None:
        if norm.bias is not None:
            x = tl.where(present, x - tl.sum(x) / SIZE, 0.0)
        x = x * tl.rsqrt(tl.sum(x * x) / SIZE + norm.eps) * weight
        if norm.bias is not None:
            x += tl.load(norm.bias + columns, mask=present, other=0.0).to(tl.float32)
    if scales_ptr is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / LARGEST, _SMALLEST_SCALE)
        tl.store(scales_ptr + tl.program_id(0), scale)
        x *= 1 / scale
    tl.store(out_ptr + cells, x + residual if ACCUMULATE else x, mask=present)
