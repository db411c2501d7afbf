"""Matrix products of a few rows, which are bound by reading the weights, with their neighbours folded in.

An RMSNorm folds into a product of one row, since its scale can be applied afterwards. With more rows that would take
the inputs through registers on their way to the matrix instructions, which costs more than a kernel of its own.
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
    """A tile of the weights, or None for the vendor's BLAS. Tiles shrink until every compute unit has one."""
    if num_rows > launch.architecture.fused_linear_rows:
        return None
    height, depth = layer.weight.shape
    if num_rows == 1:
        if depth < 2048:
            return Tile(4, 512, 4, 1)
        if height <= 16 * launch.num_compute_units:
            return Tile(2, 2048, 4, 1)
        return Tile(2, 2048, 8, 1) if height > depth else Tile(4, 2048, 8 if depth <= 4096 else 4, 1)
    columns, rows_per_unit = 256 // layer.weight.itemsize, height / launch.num_compute_units
    if rows_per_unit > 32:
        return Tile(64, columns, 4, 3 if num_rows > 32 and rows_per_unit > 128 else 5)
    if num_rows > 32:
        return None
    return Tile(32, 2 * columns, 4, 5) if rows_per_unit > 16 else Tile(16, 4 * columns, 4, 3)


def fused_product(
    launch: Launcher, tile: Tile, inputs: Tensor, layer: Linear, norm: Norm | None, out: Tensor, accumulate: bool
) -> None:
    grid = (triton.cdiv(len(layer.weight), tile.rows),)
    operands = (inputs, layer.weight, layer.bias, out)
    constants = {
        "OUTPUTS": layer.num_outputs,
        "INPUTS": inputs.shape[1],
        "ACTIVATION": layer.activation,
        "GATED": layer.gated,
        "ACCUMULATE": accumulate,
        "HEIGHT": tile.rows,
        "DEPTH": tile.columns,
    }
    if len(inputs) == 1:
        eps = norm.eps if norm else 0.0
        launch(_vector_product, grid, *operands, norm and norm.weight, EPS=eps, tile=tile, **constants)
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
    out_ptr: tl.tensor,
    norm_ptr: tl.tensor,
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
    PDL: tl.constexpr,
) -> None:
    """Several rows, through matrix instructions, with the weights as their tall operand."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    weight_ptr += _weight_rows(OUTPUTS, GATED, HEIGHT).to(tl.int64)[:, None] * INPUTS
    await_inputs(PDL)
    sums = tl.zeros([HEIGHT, ROWS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        here = start + columns
        present = tl.full([1, DEPTH], 1, tl.int1) if INPUTS % DEPTH == 0 else here < INPUTS
        weights = tl.load(weight_ptr + here, mask=present, other=0.0, eviction_policy="evict_first")
        x = tl.load(inputs_ptr + rows * INPUTS + here, mask=present & (rows < num_rows), other=0.0)
        sums = tl.dot(weights, tl.trans(x), sums, input_precision="ieee")
    _finish(tl.trans(sums), bias_ptr, out_ptr, num_rows, ROWS, OUTPUTS, ACTIVATION, GATED, ACCUMULATE, HEIGHT)
