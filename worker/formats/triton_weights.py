"""How every product kernel reads a matrix, whatever its format."""

import triton
import triton.language as tl

from paceline.worker.formats.matrix import Weights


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
def _load(cells: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(cells) if present is None else tl.load(cells, present, 0)
