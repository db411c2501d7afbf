"""Paged causal prefill: one program for each tile of queries and head."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.architectures import tile_for
from paceline.attention.batch import Batch, Heads, Shape
from paceline.attention.launcher import Launcher
from paceline.attention.triton_softmax import NO_SCORE, attend_range, head_constants
from paceline.attention.triton_sync import await_inputs

_SPARE_TILES = 4  # a graph does not know how many prompts end in a partial tile; programs loop over any excess


def prefill(
    launch: Launcher, heads: Heads, queries: Tensor, cache: Tensor, batch: Batch, shape: Shape, window: int, out: Tensor
) -> None:
    """`queries` is [tokens, heads, head_size], a view of the fused QKV; `out` has that shape and is contiguous."""
    tile = tile_for(launch.architecture.prefill_tiles, heads.size, queries.dtype)
    if cache.itemsize == 1:
        tile = tile._replace(num_stages=launch.architecture.fp8_prefill_stages or tile.num_stages)
    if shape.prefills:
        num_tiles = sum(triton.cdiv(row.count, tile.rows) for row in shape.prefills if not row.dense)
    else:
        num_tiles = triton.cdiv(shape.num_tokens, tile.rows) + _SPARE_TILES
    if num_tiles:
        launch(
            _prefill_tiles,
            (heads.num_queries, num_tiles),
            *(queries, *launch.readable(cache), batch.block_table, batch.tiles, batch.num_tiles, out),
            batch.block_table.stride(0),
            ROWS=tile.rows,
            TILE=tile.columns,
            tile=tile,
            **head_constants(heads, cache.shape[3], window),
        )


@triton.jit(do_not_specialize=["table_stride"])
def _prefill_tiles(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    num_tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_stride: int,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    num_tiles = tl.load(num_tiles_ptr)
    await_inputs(PDL)
    head = tl.program_id(0)
    head_offset = head // (HEADS // KV_HEADS) * BLOCK * SIZE
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    for index in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        entry = tiles_ptr + index * 4
        token, slot, position, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        filled = (rows < count) & (dims < SIZE)
        stride: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
        queries_ptr = qkv_ptr + token.to(tl.int64) * stride + head * SIZE
        queries = tl.load(queries_ptr + rows * stride + dims, mask=filled, other=0.0)
        total, mass = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32)
        peak = tl.full([ROWS], NO_SCORE, tl.float32)
        blocks_ptr = table_ptr + slot * table_stride
        if WINDOW > 0:
            edge = tl.maximum(position + 1 - WINDOW, 0) // TILE * TILE
        else:
            edge = position // TILE * TILE
            total, peak, mass = attend_range(
                queries, position + rows, total, peak, mass, keys_ptr + head_offset, values_ptr + head_offset,
                blocks_ptr, 0, edge, False, TILE, KV_HEADS, SIZE, WIDTH, BLOCK, SCALE, SOFTCAP, WINDOW,
            )  # fmt: skip
        total, peak, mass = attend_range(
            queries, position + rows, total, peak, mass, keys_ptr + head_offset, values_ptr + head_offset,
            blocks_ptr, edge, position + count, True, TILE, KV_HEADS, SIZE, WIDTH, BLOCK, SCALE, SOFTCAP, WINDOW,
        )  # fmt: skip
        attended = total / tl.maximum(mass, 1e-30)[:, None]
        attended_ptr = out_ptr + token.to(tl.int64) * (HEADS * SIZE) + head * SIZE
        tl.store(attended_ptr + rows * (HEADS * SIZE) + dims, attended, mask=filled)
