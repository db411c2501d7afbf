"""Matrix products of a few rows, which are bound by reading the weights, with their neighbours folded in.

An RMSNorm folds in because its scale is one number a row, which can be applied after the product.
"""

import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.architectures import Tile
from paceline.attention.launcher import Launcher
from paceline.attention.triton_sync import await_inputs
from paceline.worker.kernels import torch_layers
from paceline.worker.kernels.operands import Linear, Norm
from paceline.worker.kernels.triton_pointwise import activate, activation, normalize


def linear(
    launch: Launcher,
    inputs: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    tile = choose_tile(launch, len(inputs), layer)
    if norm is not None and (tile is None or norm.bias is not None or len(inputs) > 1):
        inputs, norm = normalize(launch, inputs, norm), None
    if tile is None:
        product = torch_layers.multiply(inputs, layer, out, accumulate)
        return product if layer.activation is None else activate(launch, product, layer)
    out = inputs.new_empty((len(inputs), layer.num_outputs)) if out is None else out
    fused_product(launch, tile, inputs, layer, norm, out, accumulate)
    return out


def choose_tile(launch: Launcher, num_rows: int, layer: Linear) -> Tile | None:
    """A tile of the weights, or None for the vendor's BLAS."""
    if num_rows > launch.architecture.fused_linear_rows:
        return None
    num_outputs, num_inputs = layer.weight.shape
    if num_rows == 1:
        return Tile(4, min(1024, triton.next_power_of_2(num_inputs)), 4, 1)
    return Tile(32 if num_outputs >= 4096 else 16, 512 // layer.weight.itemsize, 4, 4)


def fused_product(
    launch: Launcher, tile: Tile, inputs: Tensor, layer: Linear, norm: Norm | None, out: Tensor, accumulate: bool
) -> None:
    grid = (triton.cdiv(len(layer.weight), tile.rows),)
    constants = {
        "OUTPUTS": layer.num_outputs,
        "INPUTS": inputs.shape[1],
        "ACTIVATION": layer.activation,
        "GATED": layer.gated,
        "ACCUMULATE": accumulate,
        "HEIGHT": tile.rows,
        "DEPTH": tile.columns,
        "EPS": norm.eps if norm else 0.0,
    }
    operands = (inputs, layer.weight, layer.bias, norm and norm.weight, out)
    if len(inputs) == 1:
        launch(_vector_product, grid, *operands, tile=tile, **constants)
    else:
        rows = max(16, triton.next_power_of_2(len(inputs)))
        launch(_matrix_product, grid, *operands, len(inputs), ROWS=rows, tile=tile, **constants)


@triton.jit
def _weight_rows(OUTPUTS: tl.constexpr, GATED: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tensor:
    """This program's rows of the weights; if gated, each gate is followed by its partner. None is out of range."""
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    return rows % 2 * OUTPUTS + rows // 2 % OUTPUTS if GATED else rows % OUTPUTS


@triton.jit
def _finish(
    product: tl.tensor,  # [ROWS, HEIGHT]
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    if bias_ptr is not None:
        product += tl.load(bias_ptr + _weight_rows(OUTPUTS, GATED, HEIGHT)).to(tl.float32)[None, :]
    WIDTH: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    if GATED:
        gate, up = tl.split(tl.reshape(product, [ROWS, WIDTH, 2]))
        result = activation(gate, ACTIVATION) * up
    else:
        result = activation(product, ACTIVATION)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    cells, present = out_ptr + rows * OUTPUTS + columns, (rows < num_rows) & (columns < OUTPUTS)
    if ACCUMULATE:
        result += tl.load(cells, mask=present, other=0.0).to(tl.float32)
    tl.store(cells, result, mask=present)


@triton.jit
def _vector_product(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row, by multiplying and summing. Weights are loaded a tile ahead, the first before the inputs exist."""
    columns = tl.arange(0, DEPTH)[None, :]
    weight_ptr += _weight_rows(OUTPUTS, GATED, HEIGHT).to(tl.int64)[:, None] * INPUTS
    upcoming = tl.load(weight_ptr + columns, mask=columns < INPUTS, other=0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    sums, squares = tl.zeros([HEIGHT, DEPTH], tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        weights, here, ahead = upcoming, start + columns, start + DEPTH + columns
        upcoming = tl.load(weight_ptr + ahead, mask=ahead < INPUTS, other=0.0, eviction_policy="evict_first")
        x = tl.load(inputs_ptr + here, mask=here < INPUTS, other=0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += x * x
            x *= tl.load(norm_ptr + here, mask=here < INPUTS, other=0.0).to(tl.float32)
        sums += weights.to(tl.float32) * x
    product = tl.sum(sums, 1)[None, :]
    if norm_ptr is not None:
        product *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    _finish(product, bias_ptr, out_ptr, 1, 1, OUTPUTS, ACTIVATION, GATED, ACCUMULATE, HEIGHT)


@triton.jit(do_not_specialize=["num_rows"])
def _matrix_product(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Several rows, through matrix instructions, with the weights as their tall operand."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    weight_ptr += _weight_rows(OUTPUTS, GATED, HEIGHT).to(tl.int64)[:, None] * INPUTS
    if PDL:
        lines = tl.minimum(tl.arange(0, 16)[None, :] * 64, INPUTS - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [weight_ptr + lines], tl.int32, False, 1)
    await_inputs(PDL)
    sums, squares = tl.zeros([HEIGHT, ROWS], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        here = start + columns
        present = tl.full([1, DEPTH], 1, tl.int1) if INPUTS % DEPTH == 0 else here < INPUTS
        weights = tl.load(weight_ptr + here, mask=present, other=0.0, eviction_policy="evict_first")
        x = tl.load(inputs_ptr + rows * INPUTS + here, mask=present & (rows < num_rows), other=0.0)
        if norm_ptr is not None:
            wide = x.to(tl.float32)
            squares += wide * wide
            x = (wide * tl.load(norm_ptr + here, mask=present, other=0.0).to(tl.float32)).to(x.dtype)
        sums = tl.dot(weights, tl.trans(x), sums, input_precision="ieee")
    product = tl.trans(sums)
    if norm_ptr is not None:
        product *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + EPS)[:, None]
    _finish(product, bias_ptr, out_ptr, num_rows, ROWS, OUTPUTS, ACTIVATION, GATED, ACCUMULATE, HEIGHT)
