"""How every product kernel reads a matrix, whatever its format."""

import triton
import triton.language as tl

from paceline.device.triton_slices import add_products, sliced
from paceline.worker.formats.matrix import Weights

_OWN_COLUMNS = tl.constexpr(16)  # with more, threads would read their inputs from the same bank


@triton.jit
def decoded(weights: Weights, tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A tile of `weights.data` as numbers, still without their scales."""
    return tile.to(dtype) if weights.decode is None else weights.decode(tile, dtype)


@triton.jit
def group_scales(weights: Weights, rows: tl.tensor, column: tl.tensor, num_inputs: tl.tensor) -> tl.tensor:
    """Pointers to the scales of `column` in `rows`. Only for a matrix that has groups."""
    return weights.scales + rows * (num_inputs // weights.group) + column // weights.group


@triton.jit
def row_scales(weights: Weights, rows: tl.tensor) -> tl.tensor:
    """The factors, [1, rows], that are left to apply to finished sums."""
    return tl.load(weights.scales + rows)[None, :] if weights.scales is not None and weights.group == 0 else 1.0


@triton.jit
def unpacked(
    weights: Weights, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH] of a packed matrix from the column `start`, still without the rows' scales. Past its end are 0."""
    RUN: tl.constexpr = min(weights.run, DEPTH)
    WHOLE: tl.constexpr = weights.width % DEPTH == 0
    WORDS: tl.constexpr = weights.width // weights.per_word
    RUNS: tl.constexpr = weights.width // weights.run
    cells = start // weights.per_word + tl.arange(0, DEPTH // weights.per_word)[None, :]
    runs = start // weights.run + tl.arange(0, DEPTH // RUN)[None, :]
    words = _load(weights.data + rows[:, None] * WORDS + cells, None if WHOLE else cells < WORDS)
    if weights.doubles_operands and dtype != tl.float16:
        # This sum changes nothing, but Triton then decodes each weight once, and hands it on through shared memory.
        words = tl.sum(tl.join(words, words * 0), 2)
    places, present = rows[:, None] * RUNS + runs, None if WHOLE else runs < RUNS
    zeros = None if weights.zeros is None else _load(weights.zeros + places, present)
    return weights.decode(weights, words, _load(weights.steps + places, present), zeros, dtype)


@triton.jit
def add_unpacked(weights: Weights, tile: tl.tensor, inputs: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`add_products` of an `unpacked` tile and its inputs, in as many slices as `sums` has."""
    if len(sums.shape) > 2:
        SLICES: tl.constexpr = sums.shape[0]
        tile, inputs = sliced(_dealt(weights, tile, SLICES), SLICES), sliced(_dealt(weights, inputs, SLICES), SLICES)
    sums = add_products(tile, inputs, sums)
    if weights.async_products and len(sums.shape) == 2 and inputs.shape[0] >= 16:
        # Triton would let the product run on into the loop's next round. ptxas before 13.3 then decodes the next tile
        # into registers that the product has yet to read.
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    return sums


@triton.jit
def _dealt(weights: Weights, vectors: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """Reorders the columns, which changes no product if both operands do it, and costs no instruction.

    A matrix instruction deals a row out to four threads, a few columns each in turn. Each would then read every word,
    and all rows from the same bank of shared memory. In this order a thread's columns are whole neighbouring words.
    """
    ROWS: tl.constexpr = vectors.shape[0]
    DEPTH: tl.constexpr = vectors.shape[1]
    # Triton deals more columns at a time if the weights are made from bytes.
    steps: tl.tensor = weights.steps
    TURN: tl.constexpr = 8 if weights.zeros is not None or steps.dtype.element_ty == tl.uint8 else 4
    if DEPTH // SLICES >= 4 * _OWN_COLUMNS:
        vectors = tl.reshape(
            vectors, [ROWS, DEPTH // (4 * _OWN_COLUMNS), 4, _OWN_COLUMNS // (2 * TURN), TURN // 2, 2, 2]
        )
        vectors = tl.reshape(tl.permute(vectors, 0, 1, 3, 5, 2, 4, 6), [ROWS, DEPTH])
    return vectors


@triton.jit
def _load(cells: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(cells) if present is None else tl.load(cells, present, 0)
