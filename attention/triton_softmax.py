"""The loop that decode and prefill share: an online softmax over a range of a paged context."""

import math

import triton
import triton.language as tl

from paceline.attention.batch import Heads
from paceline.attention.triton_fp8 import widen

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # a finite starting maximum, so that a wholly masked tile gives 0 rather than NaN


def head_constants(heads: Heads, block_size: int, window: int) -> dict[str, int | float]:
    return {
        "HEADS": heads.num_queries,
        "KV_HEADS": heads.num_kv,
        "SIZE": heads.size,
        "WIDTH": max(16, triton.next_power_of_2(heads.size)),
        "BLOCK": block_size,
        "SCALE": heads.scale,
        "SOFTCAP": heads.softcap,
        "WINDOW": window,
    }


@triton.jit
def locate(
    blocks_ptr: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where a KV head's vectors begin, from its place in block 0."""
    indices = (positions.to(tl.uint32) // BLOCK).to(tl.int32)  # unsigned, it divides in one instruction, not four
    blocks = tl.load(blocks_ptr + indices, mask=present, other=0)
    return blocks.to(tl.int64) * (KV_HEADS * BLOCK * SIZE) + (positions & (BLOCK - 1)) * SIZE


@triton.jit
def attend_range(
    queries: tl.tensor,  # [rows, WIDTH]
    query_positions: tl.tensor,  # [rows, 1], or a scalar
    total: tl.tensor,  # [rows, WIDTH]: the weighted values so far
    peak: tl.tensor,  # [rows]: the highest score so far, in base 2
    mass: tl.tensor,  # [rows]: the weights so far
    keys_ptr: tl.tensor,  # at this KV head in block 0
    values_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,  # off only for whole tiles that every query sees
    TILE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dims = tl.arange(0, WIDTH)[None, :]
    if keys_ptr.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        # fp8 widens to float16 in one step, and to bfloat16 in three.
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    for start in range(begin, end, TILE):
        positions = start + tl.arange(0, TILE)
        present = positions < end if MASKED else tl.full([TILE], 1, tl.int1)
        cells = locate(blocks_ptr, positions, present, KV_HEADS, SIZE, BLOCK)[:, None] + dims
        # Values are masked too: stale memory may hold NaN, and a weight of zero would not cancel it.
        loaded = present[:, None] if SIZE == WIDTH else present[:, None] & (dims < SIZE)
        keys = widen(tl.load(keys_ptr + cells, mask=loaded, other=0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP / SCALE)
        if MASKED:
            visible = present[None, :] & (positions[None, :] <= query_positions)
            if WINDOW > 0:
                visible &= positions[None, :] > query_positions - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        values = widen(tl.load(values_ptr + cells, mask=loaded, other=0.0), queries.dtype)
        total = tl.dot(weights.to(queries.dtype), values, total * decay[:, None], input_precision="ieee")
    return total, peak, mass
