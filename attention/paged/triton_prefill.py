"""Paged causal prefill: one program for each tile of queries and head."""

import triton
import triton.language as tl

from paceline.attention.paged.layout import Heads, Operands, PagedCache
from paceline.attention.paged.triton_softmax import attend_range, context_of, empty_sums, loop_settings, normalized
from paceline.attention.paged.triton_work_lists import TILE_LENGTH, TILE_POSITION, TILE_SLOT, TILE_TOKEN, TILE_WIDTH
from paceline.attention.paged.work_lists import WorkLists
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile
from paceline.device.triton_sync import await_inputs


def prefill(launch: Launcher, tile: Tile, window: int, lists: WorkLists, operands: Operands, num_tiles: int) -> None:
    """`num_tiles` is an estimate: programs loop over any excess."""
    heads, queries, cache, out, sinks = operands
    launch(
        _prefill_tiles,
        (heads.num_queries, num_tiles),
        *(queries, heads, cache._replace(vectors=launch.readable(cache.vectors)), sinks, lists, out),
        cache.table.stride(0),
        WINDOW=window,
        ROWS=tile.rows,
        **loop_settings(launch.chip, heads, tile),
    )


@triton.jit(do_not_specialize=["table_stride"])
def _prefill_tiles(
    queries_ptr: tl.tensor,
    heads: Heads,
    cache: PagedCache,
    sinks_ptr: tl.tensor,
    lists: WorkLists,
    out_ptr: tl.tensor,
    table_stride: int,
    QUERY_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SLICES: tl.constexpr,
    SLOW_CASTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    OUT_STRIDE: tl.constexpr = heads.num_queries * heads.size
    num_tiles = tl.load(lists.num_tiles)
    await_inputs(PDL)
    head = tl.program_id(0)
    kv_head = head // (heads.num_queries // heads.num_kv)
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    for index in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        entry = lists.tiles + index * TILE_WIDTH
        token, slot = tl.load(entry + TILE_TOKEN).to(tl.int64), tl.load(entry + TILE_SLOT)
        position, length = tl.load(entry + TILE_POSITION), tl.load(entry + TILE_LENGTH)
        filled = (rows < length) & (dims < heads.size)
        first_query = queries_ptr + token * QUERY_STRIDE + head * heads.size
        queries = tl.load(first_query + rows * QUERY_STRIDE + dims, mask=filled, other=0.0)
        context, sums = context_of(cache, heads, slot * table_stride, kv_head), empty_sums(ROWS, WIDTH)
        if WINDOW > 0:
            edge = tl.maximum(position + 1 - WINDOW, 0)
        else:
            edge = position // TILE * TILE
            sums = attend_range(queries, None, sums, cache, heads, context, 0, edge, TILE, False, SLICES, SLOW_CASTS)
        own, end = position + rows, position + length
        sums = attend_range(
            queries, own, sums, cache, heads, context, edge, end, TILE, True, SLICES, SLOW_CASTS, WINDOW
        )
        attended = normalized(sums, None)[0] if sinks_ptr is None else normalized(sums, tl.load(sinks_ptr + head))[0]
        first_out = out_ptr + token * OUT_STRIDE + head * heads.size
        tl.store(first_out + rows * OUT_STRIDE + dims, attended, mask=filled)
