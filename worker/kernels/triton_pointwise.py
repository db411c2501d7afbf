"""Norms, quantisation and activations as kernels of their own, for products too large to have them folded in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.launcher import Launcher
from paceline.attention.triton_sync import await_inputs
from paceline.worker import fp8
from paceline.worker.kernels.operands import Linear, Norm

_SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)


def normalize(launch: Launcher, inputs: Tensor, norm: Norm) -> Tensor:
    out = torch.empty_like(inputs)
    _launch_rescale(launch, inputs, norm, out, None)
    return out


def quantize(launch: Launcher, inputs: Tensor, norm: Norm | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The normalised inputs in fp8, and a scale for each token."""
    out, scales = torch.empty_like(inputs, dtype=dtype), inputs.new_empty((len(inputs), 1), dtype=torch.float32)
    _launch_rescale(launch, inputs, norm, out, scales)
    return out, scales


def _launch_rescale(launch: Launcher, inputs: Tensor, norm: Norm | None, out: Tensor, scales: Tensor | None) -> None:
    width = triton.next_power_of_2(inputs.shape[1])
    launch(
        _normalize,
        (len(inputs),),
        *(inputs, norm and norm.weight, norm and norm.bias, out, scales),
        EPS=norm.eps if norm else 0.0,
        LARGEST=fp8.LARGEST.get(out.dtype, 0.0),
        SIZE=inputs.shape[1],
        WIDTH=width,
        num_warps=16 if width > 8192 else max(1, min(8, width // 512)),
    )


def activate(launch: Launcher, product: Tensor, layer: Linear) -> Tensor:
    out, chunk = product.new_empty((len(product), layer.num_outputs)), 1024
    launch(
        _activate,
        (len(product) * triton.cdiv(layer.num_outputs, chunk),),
        *(product, out),
        ACTIVATION=layer.activation,
        GATED=layer.gated,
        SIZE=layer.num_outputs,
        CHUNK=chunk,
    )
    return out


@triton.jit
def activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _normalize(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    EPS: tl.constexpr,
    LARGEST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    cells, present = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + columns, mask=present, other=0.0).to(tl.float32)
    await_inputs(PDL)
    x = tl.load(inputs_ptr + cells, mask=present, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(present, x - tl.sum(x) / SIZE, 0.0)
    if weight_ptr is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / SIZE + EPS) * weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, mask=present, other=0.0).to(tl.float32)
    if scales_ptr is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / LARGEST, _SMALLEST_SCALE)
        tl.store(scales_ptr + tl.program_id(0), scale)
        x *= 1 / scale
    tl.store(out_ptr + cells, x, mask=present)


@triton.jit
def _activate(
    product_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    chunks: tl.constexpr = (SIZE + CHUNK - 1) // CHUNK
    row, columns = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    cells, present = product_ptr + row * (2 * SIZE if GATED else SIZE) + columns, columns < SIZE
    x = activation(tl.load(cells, mask=present, other=0.0).to(tl.float32), ACTIVATION)
    if GATED:
        x *= tl.load(cells + SIZE, mask=present, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * SIZE + columns, x, mask=present)
