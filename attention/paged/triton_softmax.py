"""The loop that decode and prefill share: an online softmax over a range of a paged context."""

import math
from typing import Any

import triton
import triton.language as tl

from paceline.attention.paged.layout import Heads, PagedCache
from paceline.device.chips import Chip
from paceline.device.tiles import Tile, power_of_2
from paceline.device.triton_bfloat16 import narrowed
from paceline.device.triton_fp8 import widen
from paceline.device.triton_slices import mixed, products, rejoined, sliced

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # a finite starting maximum, so that a wholly masked tile gives 0 rather than NaN


def loop_settings(chip: Chip, heads: Heads, tile: Tile) -> dict[str, Any]:
    """What every kernel around `attend_range` is launched with."""
    width = max(16, power_of_2(heads.size))
    sizes = {"QUERY_STRIDE": heads.qkv_width, "WIDTH": width, "TILE": tile.columns}
    return sizes | {"SLICES": chip.num_slices(width, tile), "SLOW_CASTS": chip.slow_bfloat16_casts, "tile": tile}


@triton.jit
def context_of(cache: PagedCache, heads: Heads, table_offset: tl.tensor, kv_head: tl.tensor) -> tuple[tl.tensor, ...]:
    """A slot's blocks, and where a KV head's keys and its values begin in page 0."""
    keys_ptr = cache.vectors + kv_head * (cache.block_size * heads.size)
    return cache.table + table_offset, keys_ptr, keys_ptr + heads.num_kv * cache.block_size * heads.size


@triton.jit
def locate(
    cache: PagedCache, heads: Heads, blocks_ptr: tl.tensor, positions: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """Where a KV head's vectors begin, from its place in page 0."""
    # Unsigned, it divides in one instruction, not four.
    pages = tl.load(blocks_ptr + (positions.to(tl.uint32) // cache.block_size).to(tl.int32), mask=present, other=0)
    return pages.to(tl.int64) * cache.page_stride + (positions & (cache.block_size - 1)) * heads.size


@triton.jit
def empty_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each query: the weighted values so far, the highest score so far in base 2, and the weights so far."""
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def weighed(scores: tl.tensor, scale: tl.constexpr, peak: tl.tensor, mass: tl.tensor) -> tuple[tl.tensor, ...]:
    """One round's weights, the factor by which the earlier ones shrink, and the new peak and mass."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
    weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def normalized(sums: tl.tuple, sinks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The attended values, and the logarithm in base 2 of their weights' sum. `sinks` may be None."""
    total, peak, mass = sums
    scale = 1.0
    if sinks is not None:
        top = tl.maximum(peak, sinks * LOG2_E)
        scale = tl.exp2(peak - top)
        peak, mass = top, mass * scale + tl.exp2(sinks * LOG2_E - top)
    mass = tl.maximum(mass, 1e-30)  # a range can be empty: a row's spans are cut for its last draft
    return total * (scale / mass)[:, None], peak + tl.log2(mass)


@triton.jit
def attend_range(
    queries: tl.tensor,  # [rows, padded head size]
    query_positions: tl.tensor,  # [rows, 1]; None if every query sees the whole range
    sums: tl.tuple,  # as from `empty_sums`
    cache: PagedCache,
    heads: Heads,
    context: tl.tuple,  # as from `context_of`
    begin: tl.tensor,  # nothing before it is read, so those blocks may have been released
    end: tl.tensor,
    TILE: tl.constexpr,
    RAGGED: tl.constexpr,  # the range need not be a whole number of tiles
    SLICES: tl.constexpr,
    SLOW_CASTS: tl.constexpr,  # as the chip's to bfloat16
    WINDOW: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    WIDTH: tl.constexpr = queries.shape[1]
    total, peak, mass = sums
    blocks_ptr, keys_ptr, values_ptr = context
    dims = tl.arange(0, WIDTH)[None, :]
    if keys_ptr.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        # fp8 widens to float16 in one step, and to bfloat16 in three.
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    queries, total = sliced(queries, SLICES), sliced(total, SLICES)
    for start in range(begin, end, TILE):
        positions = start + tl.arange(0, TILE)
        present = positions < end if RAGGED else tl.full([TILE], 1, tl.int1)
        cells = locate(cache, heads, blocks_ptr, positions, present)[:, None] + dims
        # Values are masked too: stale memory may hold NaN, and a weight of zero would not cancel it.
        loaded = present[:, None] if heads.size == WIDTH else present[:, None] & (dims < heads.size)
        keys = widen(tl.load(keys_ptr + cells, mask=loaded, other=0.0), queries.dtype)
        scores = products(queries, sliced(keys, SLICES))
        if heads.softcap > 0:
            scores = (2 * tl.sigmoid(scores * (2 * heads.scale / heads.softcap)) - 1) * (heads.softcap / heads.scale)
        if query_positions is not None:
            visible = present[None, :] & (positions[None, :] <= query_positions)
            if WINDOW > 0:
                visible &= positions[None, :] > query_positions - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        elif RAGGED:
            scores = tl.where(present[None, :], scores, -float("inf"))
        weights, decay, peak, mass = weighed(scores, heads.scale, peak, mass)
        values = widen(tl.load(values_ptr + cells, mask=loaded, other=0.0), queries.dtype)
        weights = narrowed(weights, queries.dtype) if SLOW_CASTS else weights.to(queries.dtype)
        total = mixed(weights, sliced(values, SLICES), total * decay[:, None])
    return rejoined(total), peak, mass
