"""Split-KV decode: one program for each span of a context and KV head, then a merge in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.architectures import tile_for
from paceline.attention.batch import Batch, Heads, Partition, Shape
from paceline.attention.launcher import Launcher
from paceline.attention.triton_softmax import NO_SCORE, attend_range, head_constants, locate
from paceline.attention.triton_sync import await_inputs, prefetch

_PREFETCHED_TOKENS = tl.constexpr(64)


def decode(
    launch: Launcher,
    partition: Partition,
    heads: Heads,
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    shape: Shape,
    window: int,
    out: Tensor,
) -> None:
    """`queries` is [tokens, heads, head_size], a view of the fused QKV; `out` has that shape and is contiguous."""
    architecture = launch.architecture
    few_rows = shape.num_decode_tokens <= partition.num_spans
    tiles = (few_rows and architecture.few_rows_decode_tiles) or architecture.decode_tiles
    tile = tile_for(tiles, heads.size, queries.dtype)
    constants = head_constants(heads, cache.shape[3], window)
    num_spans = partition.max_spans(shape.num_decode_tokens)
    partials = queries.new_empty((num_spans, heads.num_queries, heads.size), dtype=torch.float32)
    log_masses = queries.new_empty((num_spans, heads.num_queries), dtype=torch.float32)
    launch(
        _decode_spans,
        (num_spans * heads.num_kv,),
        *(queries, *launch.readable(cache), batch.block_table, batch.spans, out, partials, log_masses),
        batch.block_table.stride(0),
        ROWS=max(tile.rows, triton.next_power_of_2(heads.num_queries // heads.num_kv)),
        TILE=tile.columns,
        tile=tile,
        **constants,
    )
    launch(
        _merge_spans,
        (partition.max_merges(shape.num_decode_tokens), heads.num_queries),
        *(batch.merges, partials, log_masses, out),
        HEADS=heads.num_queries,
        SIZE=heads.size,
        WIDTH=constants["WIDTH"],
        CHUNK=32,
        num_warps=4,
    )


@triton.jit(do_not_specialize=["table_stride"])
def _decode_spans(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_masses_ptr: tl.tensor,
    table_stride: int,
    ROWS: tl.constexpr,  # a KV head's queries, padded so that matrix instructions apply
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
    span, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    entry = spans_ptr + span * 8
    token, slot, begin, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    whole, position = tl.load(entry + 4), tl.load(entry + 5)
    if WINDOW > 0:
        begin = tl.maximum(begin, tl.maximum(position + 1 - WINDOW, 0) // TILE * TILE)
    keys_ptr, values_ptr = keys_ptr + kv_head * BLOCK * SIZE, values_ptr + kv_head * BLOCK * SIZE
    table_ptr += slot * table_stride
    if PDL and end > 0:
        positions = tl.minimum(begin + tl.arange(0, _PREFETCHED_TOKENS), end - 1)
        vectors = locate(table_ptr, positions, True, KV_HEADS, SIZE, BLOCK)
        prefetch(keys_ptr + vectors, WIDTH, PDL)
        prefetch(values_ptr + vectors, WIDTH, PDL)
    await_inputs(PDL)
    if end == 0:
        return

    rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    heads = kv_head * (HEADS // KV_HEADS) + rows
    used = rows < HEADS // KV_HEADS
    cells, filled = heads[:, None] * SIZE + dims, used[:, None] & (dims < SIZE)
    queries = tl.load(qkv_ptr + token * ((HEADS + 2 * KV_HEADS) * SIZE) + cells, mask=filled, other=0.0)
    total, peak = tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], NO_SCORE, tl.float32)
    total, peak, mass = attend_range(
        queries, position, total, peak, tl.zeros([ROWS], tl.float32), keys_ptr, values_ptr, table_ptr,
        begin, end, True, TILE, KV_HEADS, SIZE, WIDTH, BLOCK, SCALE, SOFTCAP, WINDOW,
    )  # fmt: skip
    mass = tl.maximum(mass, 1e-30)  # a span can lie wholly outside the window
    attended = total / mass[:, None]
    if whole != 0:
        tl.store(out_ptr + token * (HEADS * SIZE) + cells, attended, mask=filled)
    else:
        tl.store(partials_ptr + span * (HEADS * SIZE) + cells, attended, mask=filled)
        tl.store(log_masses_ptr + span * HEADS + heads, peak + tl.log2(mass), mask=used)


@triton.jit
def _merge_spans(
    merges_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_masses_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    entry, head = merges_ptr + tl.program_id(0) * 4, tl.program_id(1)
    token, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    await_inputs(PDL)
    if count == 0:
        return
    dims = tl.arange(0, WIDTH)
    total, peak, mass = tl.zeros([WIDTH], tl.float32), tl.full([], NO_SCORE, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, count, CHUNK):
        spans = start + tl.arange(0, CHUNK)
        cells, present = (first + spans) * HEADS + head, spans < count
        log_masses = tl.load(log_masses_ptr + cells, mask=present, other=-float("inf"))
        loaded = present[:, None] & (dims < SIZE)[None, :]
        partials = tl.load(partials_ptr + cells[:, None] * SIZE + dims[None, :], mask=loaded, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_masses))
        weights, decay = tl.exp2(log_masses - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(partials * weights[:, None], 0)
        peak, mass = new_peak, mass * decay + tl.sum(weights)
    tl.store(out_ptr + (token * HEADS + head) * SIZE + dims, total / mass, mask=dims < SIZE)
