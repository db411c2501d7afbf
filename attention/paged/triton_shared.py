"""Reads a prefix once for the decoding rows that share it: their queries form one tall tile.

Such rows are neighbours in the plan, and so are their tokens in the step. Each run of them is cut into tiles of tokens,
and its prefix into spans. The decode kernel reads the rest of each context, and the merge joins both.
"""

import triton
import triton.language as tl

from paceline.attention.batch import Rows, Shape
from paceline.attention.paged.layout import Heads, Operands, PagedCache
from paceline.attention.paged.triton_merge import PIECE_COUNT, PIECE_FIRST, PIECE_WIDTH, Partials
from paceline.attention.paged.triton_softmax import attend_range, context_of, empty_sums, loop_settings, normalized
from paceline.attention.paged.work_lists import Partition, SharedLists
from paceline.attention.triton_rows import find_rows
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile, ceil_div
from paceline.device.triton_sync import await_inputs

# The columns of `SharedLists.spans`. A span's results for its n-th token are the partial FIRST_PARTIAL + n * SPLITS.
TOKEN, NUM_TOKENS, SLOT, BEGIN, END, FIRST_PARTIAL, SPLITS = map(tl.constexpr, range(7))
SPAN_WIDTH = tl.constexpr(8)


def list_shared(launch: Launcher, partition: Partition, rows: Rows, shape: Shape, lists: SharedLists) -> None:
    items, num_tokens = max(2, min(32, 4096 // len(rows.slots))), shape.num_decode_tokens
    launch(
        _list_shared,
        (ceil_div(partition.max_spans(num_tokens), items),),
        *(rows, partition, lists, shape.tokens_per_row, num_tokens),
        ROWS=len(rows.slots),
        ITEMS=items,
    )


def attend_shared(
    launch: Launcher, tile: Tile, partition: Partition, lists: SharedLists, operands: Operands, num_tokens: int
) -> Partials:
    heads, queries, cache, out, _ = operands
    partials = Partials.allocate(partition.num_spans * partition.tile_tokens + num_tokens, out)
    launch(
        _shared_spans,
        (heads.num_kv, 2 * partition.num_spans),
        *(queries, heads, cache._replace(vectors=launch.readable(cache.vectors)), lists, partials),
        cache.table.stride(0),
        ROWS=tile.rows,
        **loop_settings(launch.chip, heads, tile),
    )
    return partials._replace(pieces=lists.pieces)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit(do_not_specialize=["width", "num_tokens"])
def _list_shared(
    rows: Rows,
    partition: Partition,
    lists: SharedLists,
    width: int,  # tokens of a decoding row
    num_tokens: int,
    ROWS: tl.constexpr,
    ITEMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Every program sizes all runs, each of which is booked on its last row. An item is a span, and also a token."""
    await_inputs(PDL)
    items, every_row = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS), tl.arange(0, ROWS)
    ids, lengths = tl.load(rows.prefix_ids + every_row), tl.load(rows.prefix_lengths + every_row)
    opens = ids != tl.load(rows.prefix_ids + every_row - 1, every_row > 0, 0)
    closes = (ids > 0) & (ids != tl.load(rows.prefix_ids + every_row + 1, every_row < ROWS - 1, 0))
    first_rows = tl.associative_scan(tl.where(opens, every_row, 0), 0, _larger)
    run_tokens = tl.where(closes, (every_row + 1 - first_rows) * width, 0)
    run_tiles = tl.cdiv(run_tokens, partition.tile_tokens)
    span_size = tl.maximum(tl.cdiv(tl.sum(run_tiles * lengths), partition.num_spans), partition.span_unit)
    run_splits = tl.maximum(lengths // span_size, 1)
    run_partials = run_tokens * run_splits
    tl.store(lists.num_spans, tl.sum(run_tiles * run_splits), tl.program_id(0) == 0)

    row, nth, exists = find_rows(run_tiles * run_splits, items)
    first_token, first_partial, length, splits = _run_of(row, rows, width, first_rows, run_partials, span_size)
    offset, split = nth // splits * partition.tile_tokens, nth % splits
    spans, units = lists.spans + items * SPAN_WIDTH, tl.cdiv(length, partition.span_unit)
    tl.store(spans + TOKEN, first_token + offset, exists)
    tl.store(spans + NUM_TOKENS, tl.minimum((row + 1) * width - first_token - offset, partition.tile_tokens), exists)
    tl.store(spans + SLOT, tl.load(rows.slots + row), exists)
    tl.store(spans + BEGIN, units * split // splits * partition.span_unit, exists)
    tl.store(spans + END, tl.minimum(units * (split + 1) // splits * partition.span_unit, length), exists)
    tl.store(spans + FIRST_PARTIAL, first_partial + offset * splits + split, exists)
    tl.store(spans + SPLITS, splits, exists)

    row = tl.minimum(items // width, ROWS - 1)
    first_token, first_partial, length, splits = _run_of(row, rows, width, first_rows, run_partials, span_size)
    pieces = lists.pieces + items * PIECE_WIDTH
    tl.store(pieces + PIECE_FIRST, first_partial + (items - first_token) * splits, items < num_tokens)
    tl.store(pieces + PIECE_COUNT, tl.where(length > 0, splits, 0), items < num_tokens)


@triton.jit
def _run_of(
    row: tl.tensor, rows: Rows, width: tl.tensor, first_rows: tl.tensor, run_partials: tl.tensor, span_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the run that each row is in: its first token, its first partial, its prefix's length, and the spans in it."""
    every_row, length = tl.arange(0, first_rows.shape[0])[None, :], tl.load(rows.prefix_lengths + row)
    first_row = tl.sum(tl.where(every_row == row[:, None], first_rows[None, :], 0), 1)
    first_partial = tl.sum(tl.where(every_row < row[:, None], run_partials[None, :], 0), 1)
    return first_row * width, first_partial, length, tl.maximum(length // span_size, 1)


@triton.jit(do_not_specialize=["table_stride"])
def _shared_spans(
    queries_ptr: tl.tensor,
    heads: Heads,
    cache: PagedCache,
    lists: SharedLists,
    partials: Partials,
    table_stride: int,
    QUERY_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,  # pairs of a token and one of a KV head's queries
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SLICES: tl.constexpr,
    SLOW_CASTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Programs loop over any excess of spans."""
    GROUP: tl.constexpr = heads.num_queries // heads.num_kv
    num_spans = tl.load(lists.num_spans)
    await_inputs(PDL)
    kv_head, rows, dims = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    nth, own = rows // GROUP, kv_head * GROUP + rows % GROUP
    for span in range(tl.program_id(1), num_spans, tl.num_programs(1)):
        entry = lists.spans + span * SPAN_WIDTH
        used = nth < tl.load(entry + NUM_TOKENS)
        filled = used[:, None] & (dims < heads.size)
        starts = (tl.load(entry + TOKEN) + nth) * QUERY_STRIDE + own * heads.size
        queries = tl.load(queries_ptr + starts[:, None] + dims, mask=filled, other=0.0)
        context = context_of(cache, heads, tl.load(entry + SLOT) * table_stride, kv_head)
        begin, end, sums = tl.load(entry + BEGIN), tl.load(entry + END), empty_sums(ROWS, WIDTH)
        sums = attend_range(queries, None, sums, cache, heads, context, begin, end, TILE, True, SLICES, SLOW_CASTS)
        attended, log_masses = normalized(sums, None)
        cells = (tl.load(entry + FIRST_PARTIAL) + nth * tl.load(entry + SPLITS)) * heads.num_queries + own
        tl.store(partials.attended + cells[:, None] * heads.size + dims, attended, mask=filled)
        tl.store(partials.log_masses + cells, log_masses, mask=used)
