"""Matrix products with their neighbours folded in: bias, activation, gate, residual and fp8 scales.

An RMSNorm also folds into a product of one row, since its scale can be applied afterwards. With more rows that would
take the inputs through registers on their way to the matrix instructions, which costs more than a kernel of its own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.architectures import Tile
from paceline.attention.launcher import Launcher
from paceline.attention.triton_fp8 import widen
from paceline.attention.triton_sync import await_inputs, prefetch
from paceline.worker.kernels.operands import Linear, Norm, scale_group
from paceline.worker.kernels.triton_pointwise import activation

_CACHED_TILES = tl.constexpr(8)  # of inputs: programs that run together share this many, and so find them in L2


class Tiling(NamedTuple):
    tokens: int  # that one program takes
    tile: Tile  # of the weights
    tall: bool = True  # the weights are the left operand, of which matrix instructions want many rows


def vector_product(
    launch: Launcher, tile: Tile, inputs: Tensor, layer: Linear, norm: Norm | None, out: Tensor, accumulate: bool
) -> None:
    launch(
        _vector_product,
        (triton.cdiv(len(layer.weight), tile.rows),),
        *(inputs, launch.readable(layer.weight), layer.scales, layer.bias, out, norm and norm.weight),
        OUTPUTS=layer.num_outputs,
        INPUTS=inputs.shape[1],
        EPS=norm.eps if norm else 0.0,
        DEPTH=tile.columns,
        **_constants(tile, layer, accumulate),
    )


def matrix_product(
    launch: Launcher,
    tiling: Tiling,
    inputs: Tensor,
    input_scales: Tensor | None,
    layer: Linear,
    out: Tensor,
    accumulate: bool,
) -> None:
    """`input_scales`, one a token, come with inputs in fp8."""
    tile_tokens, tile, tall = tiling
    constants = _constants(tile, layer, accumulate)
    depth = min(tile.columns, constants["GROUP"] or tile.columns)
    launch(
        _matrix_product,
        (triton.cdiv(len(layer.weight), tile.rows) * triton.cdiv(len(inputs), tile_tokens),),
        *(inputs, launch.readable(layer.weight), layer.scales, layer.bias, out, input_scales),
        *(len(inputs), layer.num_outputs, inputs.shape[1]),
        TOKENS=tile_tokens,
        DEPTH=depth,
        EVEN=inputs.shape[1] % depth == 0,
        TALL=tall,
        **constants,
    )


def _constants(tile: Tile, layer: Linear, accumulate: bool) -> dict[str, Any]:
    return {
        "ACTIVATION": layer.activation,
        "GATED": layer.gated,
        "ACCUMULATE": accumulate,
        "HEIGHT": tile.rows,
        "GROUP": scale_group(layer.weight, layer.scales),
        "tile": tile,
    }


@triton.jit
def _weight_rows(band: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tensor:
    """A band's rows of the weights; if gated, each gate is followed by its partner. None is out of range."""
    rows = band * HEIGHT + tl.arange(0, HEIGHT)
    return rows % 2 * outputs + rows // 2 % outputs if GATED else rows % outputs


@triton.jit
def _output_cells(
    band: tl.tensor, num_tokens: tl.tensor, outputs: tl.tensor, TOKENS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets from the tile's first token, and which of them exist."""
    tokens, columns = tl.arange(0, TOKENS)[:, None], band * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tokens * outputs + columns, (tokens < num_tokens) & (columns < outputs)


@triton.jit
def _activated(
    product: tl.tensor, bias_ptr: tl.tensor, rows: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """`product` is [tokens, rows]."""
    if bias_ptr is not None:
        product += tl.load(bias_ptr + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(product, [product.shape[0], product.shape[1] // 2, 2]))
        result = activation(gate, ACTIVATION) * up
    else:
        result = activation(product, ACTIVATION)
    return result


@triton.jit
def _vector_product(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row, by multiplying and summing. Weights are loaded a tile ahead, the first before the inputs exist."""
    # A thread takes runs of 8 weights, also in fp8, as it does inputs, or each tile would change hands.
    band, columns = tl.program_id(0), tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]
    rows = _weight_rows(band, OUTPUTS, GATED, HEIGHT).to(tl.int64)
    weight_ptr += rows[:, None] * INPUTS
    upcoming = tl.load(weight_ptr + columns, mask=columns < INPUTS, other=0.0, eviction_policy="evict_first")
    row_scales = tl.load(scales_ptr + rows) if scales_ptr is not None and GROUP == 0 else 1.0
    await_inputs(PDL)
    cells, stored = _output_cells(band, 1, OUTPUTS, 1, HEIGHT // 2 if GATED else HEIGHT)
    residual = tl.load(out_ptr + cells, stored) if ACCUMULATE else 0.0
    sums, squares = tl.zeros([HEIGHT, DEPTH // 8], tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for start in tl.static_range(0, INPUTS, DEPTH):  # a loop would unpack the upcoming tile, and so wait for it
        weights, here, ahead = widen(upcoming, tl.float32), start + columns, start + DEPTH + columns
        if start + DEPTH < INPUTS:
            upcoming = tl.load(weight_ptr + ahead, mask=ahead < INPUTS, other=0.0, eviction_policy="evict_first")
        x = tl.load(inputs_ptr + here, mask=here < INPUTS, other=0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += x * x
            x *= tl.load(norm_ptr + here, mask=here < INPUTS, other=0.0).to(tl.float32)
        terms = tl.sum(tl.reshape(weights * x, [HEIGHT, DEPTH // 8, 8]), 2)
        if GROUP > 0:
            runs = start + tl.arange(0, DEPTH // 8)[None, :] * 8
            terms *= tl.load(scales_ptr + rows[:, None] * (INPUTS // GROUP) + runs // GROUP, runs < INPUTS, 0.0)
        sums += terms
    product = (tl.sum(sums, 1) * row_scales)[None, :]
    if norm_ptr is not None:
        product *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    tl.store(out_ptr + cells, _activated(product, bias_ptr, rows, ACTIVATION, GATED) + residual, stored)


@triton.jit(do_not_specialize=["num_tokens"])
def _matrix_product(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    input_scales_ptr: tl.tensor,
    num_tokens: int,
    outputs: int,
    inputs: int,
    TOKENS: tl.constexpr,
    EVEN: tl.constexpr,
    TALL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    num_bands = tl.cdiv(2 * outputs if GATED else outputs, HEIGHT)
    first_tile, nth = (
        tl.program_id(0) // (_CACHED_TILES * num_bands) * _CACHED_TILES,
        tl.program_id(0) % (_CACHED_TILES * num_bands),
    )
    num_tiles = tl.minimum(tl.cdiv(num_tokens, TOKENS) - first_tile, _CACHED_TILES)
    band, first_token = nth // num_tiles, (first_tile + nth % num_tiles) * TOKENS
    num_tokens -= first_token
    tokens, columns = tl.arange(0, TOKENS), tl.arange(0, DEPTH)[None, :]
    rows = _weight_rows(band, outputs, GATED, HEIGHT).to(tl.int64)
    weight_cells = weight_ptr + rows[:, None] * inputs + columns
    input_cells = inputs_ptr + first_token.to(tl.int64) * inputs + (tokens[:, None] * inputs + columns)
    out_ptr += first_token.to(tl.int64) * outputs
    prefetch(weight_ptr + rows * inputs, DEPTH, PDL)
    await_inputs(PDL)
    EARLY: tl.constexpr = TOKENS * HEIGHT <= 2048  # a small tile has the registers to hold its residual meanwhile
    cells, stored = _output_cells(band, num_tokens, outputs, TOKENS, HEIGHT // 2 if GATED else HEIGHT)
    residual = tl.load(out_ptr + cells, stored) if ACCUMULATE and EARLY else 0.0
    sums = tl.zeros([HEIGHT, TOKENS] if TALL else [TOKENS, HEIGHT], tl.float32)
    for start in range(0, inputs, DEPTH):
        present = tl.full([1, DEPTH], 1, tl.int1) if EVEN else start + columns < inputs
        x = tl.load(input_cells + start, mask=present & (tokens < num_tokens)[:, None], other=0.0)
        weights = tl.load(weight_cells + start, present, 0.0, eviction_policy="evict_first" if TALL else "")
        left, right = (widen(weights, x.dtype), x) if TALL else (x, widen(weights, x.dtype))
        if GROUP > 0:
            scales = tl.load(scales_ptr + rows * (inputs // GROUP) + start // GROUP)
            sums += tl.dot(left, tl.trans(right), input_precision="ieee") * tl.expand_dims(scales, 1 if TALL else 0)
        else:
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    product = tl.trans(sums) if TALL else sums
    if input_scales_ptr is not None:
        product *= tl.load(input_scales_ptr + first_token + tokens, mask=tokens < num_tokens)[:, None]
    if scales_ptr is not None and GROUP == 0:
        product *= tl.load(scales_ptr + rows)[None, :]
    if ACCUMULATE and not EARLY:
        residual = tl.load(out_ptr + cells, stored)
    tl.store(out_ptr + cells, _activated(product, bias_ptr, rows, ACTIVATION, GATED) + residual, stored)
