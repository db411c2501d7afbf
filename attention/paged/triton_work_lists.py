"""Builds attention's work lists from the step's rows."""

import triton
import triton.language as tl

from paceline.attention.batch import Rows, Shape
from paceline.attention.paged.work_lists import Partition, WorkLists
from paceline.attention.triton_rows import find_rows
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div
from paceline.device.triton_sync import await_inputs

# The columns of the lists. An unused span has the end 0, and an unused merge has no spans.
SPAN_TOKEN, SPAN_SLOT, SPAN_BEGIN, SPAN_END, SPAN_IS_WHOLE, SPAN_IS_FIRST = map(tl.constexpr, range(6))
MERGE_TOKEN, MERGE_FIRST_SPAN, MERGE_NUM_SPANS = map(tl.constexpr, range(3))
TILE_TOKEN, TILE_SLOT, TILE_POSITION, TILE_LENGTH = map(tl.constexpr, range(4))
SPAN_WIDTH, MERGE_WIDTH, TILE_WIDTH = tl.constexpr(8), tl.constexpr(4), tl.constexpr(4)


def list_work(
    launch: Launcher, partition: Partition, rows: Rows, shape: Shape, lists: WorkLists, skips_prefixes: bool
) -> None:
    """With `skips_prefixes`, the spans leave out what rows share."""
    num_spans = partition.max_spans(shape.num_decode_tokens)  # there are never more merges than spans
    num_tiles = min(len(lists.tiles), shape.num_tokens) if shape.has_prefills else 0
    items = max(2, min(32, 4096 // len(rows.slots)))
    launch(
        _list_work,
        (ceil_div(max(num_spans, num_tiles), items), 3 if shape.has_prefills else 2),
        *(rows, partition, lists, shape.tokens_per_row, num_spans, len(lists.merges), int(skips_prefixes)),
        ROWS=len(rows.slots),
        ITEMS=items,
    )


@triton.jit
def _seen(context: tl.tensor, partition: Partition) -> tl.tensor:
    return tl.minimum(context, partition.window) if partition.window > 0 else context


@triton.jit
def _num_splits(context: tl.tensor, span_size: tl.tensor) -> tl.tensor:
    return tl.maximum((context + span_size // 2) // span_size, 1)


@triton.jit(do_not_specialize=["width", "num_spans", "num_merges", "skips_prefixes"])
def _list_work(
    rows: Rows,
    partition: Partition,
    lists: WorkLists,
    width: int,  # tokens of a decoding row
    num_spans: int,
    num_merges: int,
    skips_prefixes: int,
    ROWS: tl.constexpr,
    ITEMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid's second axis picks the list. Every program sizes all rows, to find the rows of its own items."""
    await_inputs(PDL)
    items, every_row = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS), tl.arange(0, ROWS)
    all_counts = tl.load(rows.counts + every_row)
    decoded = tl.where(all_counts <= width, all_counts, 0)
    # Cut every context into spans of about one size, so that a long row cannot hold up the short ones.
    all_skipped = tl.load(rows.prefix_lengths + every_row) * skips_prefixes
    all_contexts = _seen(tl.load(rows.positions + every_row) + all_counts, partition) - all_skipped
    span_size = tl.maximum(tl.sum(all_contexts * decoded) // partition.num_spans + 1, partition.span_unit)
    all_spans = _num_splits(all_contexts, span_size) * decoded
    if tl.program_id(1) == 0:
        sizes = all_spans
    elif tl.program_id(1) == 1:
        sizes = tl.where((all_spans > decoded) | (all_skipped > 0), decoded, 0)
    else:
        sizes = tl.cdiv(all_counts - decoded, partition.tile_tokens)

    row, nth, exists = find_rows(sizes, items)
    slot, start, count = tl.load(rows.slots + row), tl.load(rows.starts + row), tl.load(rows.counts + row)
    position, skipped = tl.load(rows.positions + row), tl.load(rows.prefix_lengths + row) * skips_prefixes
    context = _seen(position + count, partition) - skipped
    splits = _num_splits(context, span_size)
    if tl.program_id(1) == 0:
        end, units = position + nth // splits + 1, tl.cdiv(context, partition.span_unit)
        first = end - _seen(end, partition) + skipped
        end = tl.minimum(first + units * (nth % splits + 1) // splits * partition.span_unit, end)
        spans, stored = lists.spans + items * SPAN_WIDTH, items < num_spans
        tl.store(spans + SPAN_TOKEN, start + nth // splits, stored)
        tl.store(spans + SPAN_SLOT, slot, stored)
        tl.store(spans + SPAN_BEGIN, first + units * (nth % splits) // splits * partition.span_unit, stored)
        tl.store(spans + SPAN_END, tl.where(exists, end, 0), stored)
        tl.store(spans + SPAN_IS_WHOLE, ((splits == 1) & (skipped == 0)).to(tl.int32), stored)
        tl.store(spans + SPAN_IS_FIRST, (nth % splits == 0).to(tl.int32), stored)
    elif tl.program_id(1) == 1:
        earlier_spans = tl.sum(tl.where(every_row[None, :] < row[:, None], all_spans[None, :], 0), 1)
        merges, stored = lists.merges + items * MERGE_WIDTH, items < num_merges
        tl.store(merges + MERGE_TOKEN, start + nth, stored)
        tl.store(merges + MERGE_FIRST_SPAN, earlier_spans + nth * splits, stored)
        tl.store(merges + MERGE_NUM_SPANS, tl.where(exists, splits, 0), stored)
    else:
        offset = (tl.cdiv(count, partition.tile_tokens) - 1 - nth) * partition.tile_tokens  # the longest goes first
        tiles = lists.tiles + items * TILE_WIDTH
        tl.store(tiles + TILE_TOKEN, start + offset, exists)
        tl.store(tiles + TILE_SLOT, slot, exists)
        tl.store(tiles + TILE_POSITION, position + offset, exists)
        tl.store(tiles + TILE_LENGTH, tl.minimum(count - offset, partition.tile_tokens), exists)
        tl.store(lists.num_tiles, tl.sum(sizes), tl.program_id(0) == 0)
