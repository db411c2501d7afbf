"""Paged causal prefill. A program's rows are pairs of a token and one of a KV head's queries.

So a few tokens behind a long context, as in the next turn of a chat, read it once rather than once for each head.
"""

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
    """A tile has up to ROWS tokens, and so GROUP programs for each KV head. Spare ones get empty ranges."""
    GROUP: tl.constexpr = heads.num_queries // heads.num_kv
    OUT_STRIDE: tl.constexpr = heads.num_queries * heads.size
    num_tiles = tl.load(lists.num_tiles)
    await_inputs(PDL)
    kv_head, first_pair = tl.program_id(0) // GROUP, tl.program_id(0) % GROUP * ROWS
    pairs, dims = first_pair + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    nth, head = (pairs // GROUP)[:, None], kv_head * GROUP + pairs % GROUP
    for index in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        entry = lists.tiles + index * TILE_WIDTH
        token, slot = tl.load(entry + TILE_TOKEN).to(tl.int64), tl.load(entry + TILE_SLOT)
        position, length = tl.load(entry + TILE_POSITION), tl.load(entry + TILE_LENGTH)
        filled, is_needed = (nth < length) & (dims < heads.size), first_pair < length * GROUP
        first = tl.where(is_needed, position + first_pair // GROUP, 0)
        end = tl.where(is_needed, position + tl.minimum(length, tl.cdiv(first_pair + ROWS, GROUP)), 0)
        cells = nth * QUERY_STRIDE + head[:, None] * heads.size + dims
        queries = tl.load(queries_ptr + token * QUERY_STRIDE + cells, mask=filled, other=0.0)
        context, sums = context_of(cache, heads, slot * table_stride, kv_head), empty_sums(ROWS, WIDTH)
        if WINDOW > 0:
            edge = tl.maximum(first + 1 - WINDOW, 0)
        else:
            edge = first // TILE * TILE
            sums = attend_range(queries, None, sums, cache, heads, context, 0, edge, TILE, False, SLICES, SLOW_CASTS)
        sums = attend_range(
            queries, position + nth, sums, cache, heads, context, edge, end, TILE, True, SLICES, SLOW_CASTS, WINDOW
        )
        attended = normalized(sums, None)[0] if sinks_ptr is None else normalized(sums, tl.load(sinks_ptr + head))[0]
        cells = nth * OUT_STRIDE + head[:, None] * heads.size + dims
        tl.store(out_ptr + token * OUT_STRIDE + cells, attended, mask=filled)
