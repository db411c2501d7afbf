"""Matrix products with their neighbours folded in: scales, bias, activation, gate and residual.

An RMSNorm also folds into a product of one row, since its scale can be applied afterwards. With more rows that would
take the inputs through registers on their way to the matrix instructions, which costs more than a kernel of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile, Tiling, ceil_div
from paceline.device.triton_slices import add_products, empty_products, sliced, summed
from paceline.device.triton_sync import await_inputs, prefetch
from paceline.worker.formats.matrix import Weights
from paceline.worker.formats.triton_weights import add_unpacked, decoded, group_scales, row_scales, unpacked
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.linear import Linear
from paceline.worker.ops.norm import Norm
from paceline.worker.ops.triton_epilogue import finished, weight_rows
from paceline.worker.ops.triton_norm import OptionalNorm
from paceline.worker.ops.triton_parts import sum_parts

_CACHED_TILES = tl.constexpr(8)  # of inputs: programs that run together share this many, and so find them in L2


class Inputs(NamedTuple):
    data: Tensor
    scales: Tensor | None = None  # one for each token, with inputs in fp8


class _Outputs(NamedTuple):
    data: Tensor
    bias: Tensor | None
    accumulate: bool


def vector_product(
    launch: Launcher, tile: Tile, inputs: Tensor, layer: Linear, norm: Norm | None, out: Tensor, accumulate: bool
) -> None:
    launch(
        _vector_product,
        (ceil_div(layer.matrix.height, tile.rows),),
        *(
            inputs,
            OptionalNorm(*norm or ()),
            layer.matrix.weights(launch),
            layer.epilogue,
            _Outputs(out, layer.bias, accumulate),
        ),
        OUTPUTS=layer.num_outputs,
        INPUTS=inputs.shape[1],
        HEIGHT=tile.rows,
        DEPTH=tile.columns,
        tile=tile,
    )


def matrix_product(
    launch: Launcher, tiling: Tiling, inputs: Inputs, layer: Linear, out: Tensor, accumulate: bool
) -> None:
    """A product with an activation cannot be split."""
    (tile_tokens, tile, tall, splits), (num_tokens, num_inputs) = tiling, inputs.data.shape
    weights, outputs = layer.matrix.weights(launch), _Outputs(out, layer.bias, accumulate)
    depth = min(tile.columns, weights.group or tile.columns)
    if splits > 1:
        outputs = _Outputs(out.new_empty((splits, *out.shape), dtype=torch.float32), None, False)
    launch(
        _matrix_product,
        (ceil_div(layer.matrix.height, tile.rows) * ceil_div(num_tokens, tile_tokens), splits),
        *(inputs, weights, layer.epilogue, outputs, num_tokens, layer.num_outputs, num_inputs),
        SPAN=ceil_div(num_inputs, splits * depth) * depth if splits > 1 else 0,
        TOKENS=tile_tokens,
        HEIGHT=tile.rows,
        DEPTH=depth,
        EVEN=num_inputs % depth == 0,
        TALL=tall,
        SLICES=min(tile.slices, depth // 16) if tall and not weights.group else 1,
        tile=tile,
    )
    if splits > 1:
        sum_parts(launch, outputs.data, layer.bias, out, accumulate)


@triton.jit
def _output_cells(
    band: tl.tensor, num_tokens: tl.tensor, num_outputs: tl.tensor, TOKENS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets from the tile's first token, and which of them exist."""
    tokens, columns = tl.arange(0, TOKENS)[:, None], band * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tokens * num_outputs + columns, (tokens < num_tokens) & (columns < num_outputs)


@triton.jit
def _vector_product(
    inputs_ptr: tl.tensor,
    norm: OptionalNorm,
    weights: Weights,
    epilogue: Epilogue,
    outputs: _Outputs,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row, by multiplying and summing. Weights are loaded a tile ahead, the first before the inputs exist."""
    # A thread takes runs of 8 weights, also in fp8, as it does inputs, or each tile would change hands.
    band, columns = tl.program_id(0), tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]
    rows = weight_rows(band, OUTPUTS, epilogue, HEIGHT).to(tl.int64)
    weight_ptr = weights.data + rows[:, None] * INPUTS
    upcoming = tl.load(weight_ptr + columns, mask=columns < INPUTS, other=0.0, eviction_policy="evict_first")
    scales = row_scales(weights, rows)
    await_inputs(PDL)
    cells, stored = _output_cells(band, 1, OUTPUTS, 1, HEIGHT // 2 if epilogue.gated else HEIGHT)
    residual = tl.load(outputs.data + cells, stored) if outputs.accumulate else 0.0
    sums, squares = tl.zeros([HEIGHT, DEPTH // 8], tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for start in tl.static_range(0, INPUTS, DEPTH):  # a loop would unpack the upcoming tile, and so wait for it
        tile, here, ahead = decoded(weights, upcoming, tl.float32), start + columns, start + DEPTH + columns
        if start + DEPTH < INPUTS:
            upcoming = tl.load(weight_ptr + ahead, mask=ahead < INPUTS, other=0.0, eviction_policy="evict_first")
        x = tl.load(inputs_ptr + here, mask=here < INPUTS, other=0.0).to(tl.float32)
        if norm.weight is not None:
            squares += x * x
            x *= tl.load(norm.weight + here, mask=here < INPUTS, other=0.0).to(tl.float32)
        terms = tl.sum(tl.reshape(tile * x, [HEIGHT, DEPTH // 8, 8]), 2)
        if weights.group > 0:
            runs = start + tl.arange(0, DEPTH // 8)[None, :] * 8
            terms *= tl.load(group_scales(weights, rows[:, None], runs, INPUTS), runs < INPUTS, 0.0)
        sums += terms
    product = tl.sum(sums, 1)[None, :] * scales
    if norm.weight is not None:
        product *= tl.rsqrt(tl.sum(squares) / INPUTS + norm.eps)
    tl.store(outputs.data + cells, finished(product, outputs.bias, rows, epilogue) + residual, stored)


@triton.jit(do_not_specialize=["num_tokens"])
def _matrix_product(
    inputs: Inputs,
    weights: Weights,
    epilogue: Epilogue,
    outputs: _Outputs,
    num_tokens: int,
    num_outputs: int,
    num_inputs: int,
    SPAN: tl.constexpr,  # the inputs of each split, if there are several
    TOKENS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    TALL: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    num_bands = tl.cdiv(2 * num_outputs if epilogue.gated else num_outputs, HEIGHT)
    first_tile = tl.program_id(0) // (_CACHED_TILES * num_bands) * _CACHED_TILES
    nth = tl.program_id(0) % (_CACHED_TILES * num_bands)
    num_tiles = tl.minimum(tl.cdiv(num_tokens, TOKENS) - first_tile, _CACHED_TILES)
    band, first_token = nth // num_tiles, (first_tile + nth % num_tiles) * TOKENS
    out_ptr, begin, end = outputs.data + first_token.to(tl.int64) * num_outputs, 0, num_inputs
    if SPAN > 0:
        out_ptr += tl.program_id(1) * num_tokens * num_outputs
        begin, end = tl.program_id(1) * SPAN, tl.minimum((tl.program_id(1) + 1) * SPAN, num_inputs)
    num_tokens -= first_token
    tokens, columns = tl.arange(0, TOKENS), tl.arange(0, DEPTH)[None, :]
    rows = weight_rows(band, num_outputs, epilogue, HEIGHT).to(tl.int64)
    weight_cells = weights.data + rows[:, None] * num_inputs + columns
    input_cells = inputs.data + first_token.to(tl.int64) * num_inputs + (tokens[:, None] * num_inputs + columns)
    first_words = weights.data + rows * (num_inputs // weights.per_word) + begin // weights.per_word
    prefetch(first_words, DEPTH // weights.per_word, PDL)
    if weights.steps is not None:
        prefetch(weights.steps + rows * (weights.width // weights.run) + begin // weights.run, 64, PDL)
    await_inputs(PDL)
    EARLY: tl.constexpr = TOKENS * HEIGHT <= 2048  # a small tile has the registers to hold its residual meanwhile
    cells, stored = _output_cells(band, num_tokens, num_outputs, TOKENS, HEIGHT // 2 if epilogue.gated else HEIGHT)
    residual = tl.load(out_ptr + cells, stored) if outputs.accumulate and EARLY else 0.0
    sums = empty_products(HEIGHT if TALL else TOKENS, TOKENS if TALL else HEIGHT, SLICES)
    for start in range(begin, end, DEPTH):
        present = tl.full([1, DEPTH], 1, tl.int1) if EVEN else start + columns < num_inputs
        x = tl.load(input_cells + start, mask=present & (tokens < num_tokens)[:, None], other=0.0)
        if weights.steps is not None:
            sums = add_unpacked(weights, unpacked(weights, rows, start, DEPTH, x.dtype), x, sums)
        else:
            tile = tl.load(weight_cells + start, present, 0.0, eviction_policy="evict_first" if TALL else "")
            tile = decoded(weights, tile, x.dtype)
            left, right = (tile, x) if TALL else (x, tile)
            if weights.group > 0:
                scales = tl.load(group_scales(weights, rows, start, num_inputs))
                sums += add_products(left, right, None) * tl.expand_dims(scales, 1 if TALL else 0)
            else:
                sums = add_products(sliced(left, SLICES), sliced(right, SLICES), sums)
    product = tl.trans(summed(sums)) if TALL else summed(sums)
    if inputs.scales is not None:
        product *= tl.load(inputs.scales + first_token + tokens, mask=tokens < num_tokens)[:, None]
    product *= row_scales(weights, rows)
    if outputs.accumulate and not EARLY:
        residual = tl.load(out_ptr + cells, stored)
    tl.store(out_ptr + cells, finished(product, outputs.bias, rows, epilogue) + residual, stored)
