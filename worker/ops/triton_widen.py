"""Widens a packed matrix for a plain product. With many tokens, that is cheaper than decoding it for each tile."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div
from paceline.device.triton_sync import await_inputs
from paceline.worker.formats.matrix import Matrix, Weights
from paceline.worker.formats.triton_weights import row_scales, unpacked

_HEIGHT, _DEPTH = 8, 256


def widened(launch: Launcher, matrix: Matrix, inputs: Tensor) -> Tensor:
    """In the type of `inputs`."""
    out = inputs.new_empty((matrix.height, inputs.shape[1]))
    grid = (ceil_div(matrix.height, _HEIGHT) * ceil_div(inputs.shape[1], _DEPTH),)
    launch(_widen, grid, matrix.weights(launch), out, matrix.height, HEIGHT=_HEIGHT, DEPTH=_DEPTH)
    return out


@triton.jit
def _widen(
    weights: Weights, out_ptr: tl.tensor, height: int, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    ACROSS: tl.constexpr = (weights.width + DEPTH - 1) // DEPTH  # neighbouring programs write neighbouring memory
    rows = tl.minimum(tl.program_id(0) // ACROSS * HEIGHT + tl.arange(0, HEIGHT), height - 1).to(tl.int64)
    start = tl.program_id(0) % ACROSS * DEPTH
    if weights.scales is None:
        tile = unpacked(weights, rows, start, DEPTH, out_ptr.dtype.element_ty)
    else:
        tile = unpacked(weights, rows, start, DEPTH, tl.float32) * tl.trans(row_scales(weights, rows))
    columns = start + tl.arange(0, DEPTH)[None, :]
    tl.store(out_ptr + rows[:, None] * weights.width + columns, tile, columns < weights.width)
