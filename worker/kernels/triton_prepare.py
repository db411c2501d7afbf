"""From slot tables to a step's batch: one program lays out the rows, then many fill the tokens and work lists."""

from typing import Any

import triton
import triton.language as tl

from paceline.attention.batch import Shape
from paceline.attention.launcher import Launcher
from paceline.attention.triton_sync import await_inputs
from paceline.worker.kernels.operands import Scratch
from paceline.worker.kernels.triton_fields import COMPUTED, LENGTH, RECORD, RUNNING, STATUS
from paceline.worker.tables import Tables

# The lines of `Scratch.row_layout`. An end is a running total over the rows up to and including this one.
_TOKEN_ENDS = tl.constexpr(0)
_SPAN_ENDS = tl.constexpr(1)
_MERGE_ENDS = tl.constexpr(2)
_TILE_ENDS = tl.constexpr(3)
_POSITIONS = tl.constexpr(4)
_SPLITS = tl.constexpr(5)  # spans for each of the row's tokens
_DRAWS = tl.constexpr(6)


def prepare(launch: Launcher, tables: Tables, scratch: Scratch, shape: Shape, block_size: int) -> None:
    batch, partition = scratch.batch, scratch.partition
    constants: dict[str, Any] = {
        "ROWS": tables.max_rows,
        "SPAN_UNIT": partition.span_unit,
        "TILE_TOKENS": partition.tile_tokens,
    }
    rows = (tables.row_slots, scratch.row_drafts, scratch.row_counts, scratch.row_layout)
    launch(
        _lay_out_rows,
        (1,),
        *(*rows, tables.row_limits, tables.row_dense, tables.records, batch.num_tiles),
        *(shape.tokens_per_row, partition.num_spans),
        **constants,
        num_warps=8 if tables.max_rows > 1024 else 4,
    )
    # There are never more tiles than tokens, nor more merges than spans.
    sizes = (shape.num_tokens, partition.max_spans(shape.num_decode_tokens), len(scratch.sampled))
    items = max(2, min(32, 4096 // tables.max_rows))
    launch(
        _fill_batch,
        (triton.cdiv(max(sizes), items), 4),
        *(*rows, tables.tokens, tables.block_table),
        *(batch.token_ids, batch.token_slots, batch.positions, batch.locations, batch.spans, batch.merges, batch.tiles),
        *(scratch.sample_tokens, scratch.sample_slots, scratch.sample_positions),
        *(shape.tokens_per_row, *sizes, len(batch.merges), tables.tokens.stride(0), tables.block_table.stride(0)),
        BLOCK=block_size,
        ITEMS=items,
        **constants,
    )


@triton.jit(do_not_specialize=["width", "target_spans"])
def _lay_out_rows(
    slots_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    dense_ptr: tl.tensor,
    records_ptr: tl.tensor,
    num_tiles_ptr: tl.tensor,
    width: int,  # tokens of a decoding row
    target_spans: int,
    ROWS: tl.constexpr,
    SPAN_UNIT: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    rows = tl.arange(0, ROWS)
    records, limits = records_ptr + tl.load(slots_ptr + rows) * RECORD, tl.load(limits_ptr + rows)
    computed, length = tl.load(records + COMPUTED), tl.load(records + LENGTH)
    live = (tl.load(records + STATUS) == RUNNING) & (computed < limits)
    drafts = tl.load(drafts_ptr + rows, mask=live & (width > 1), other=0)
    counts = tl.where(live, tl.minimum(length + drafts, limits) - computed, 0)
    decodes = live & (counts <= width)

    # Cut every context into spans of about one size, so that a long row cannot hold up the short ones.
    contexts = tl.where(decodes, computed + counts, 0)
    span_size = tl.maximum(tl.sum(contexts * counts) // target_spans + 1, SPAN_UNIT)
    splits = tl.where(decodes, tl.maximum((contexts + span_size // 2) // span_size, 1), 0)
    tiles = tl.where(decodes | (tl.load(dense_ptr + rows) != 0), 0, tl.cdiv(counts, TILE_TOKENS))

    tl.store(drafts_ptr + rows, drafts)
    tl.store(counts_ptr + rows, counts)
    tl.store(num_tiles_ptr, tl.sum(tiles))
    tl.store(layout_ptr + _TOKEN_ENDS * ROWS + rows, tl.cumsum(tl.maximum(counts, width)))
    tl.store(layout_ptr + _SPAN_ENDS * ROWS + rows, tl.cumsum(splits * counts))
    tl.store(layout_ptr + _MERGE_ENDS * ROWS + rows, tl.cumsum(tl.where(splits > 1, counts, 0)))
    tl.store(layout_ptr + _TILE_ENDS * ROWS + rows, tl.cumsum(tiles))
    tl.store(layout_ptr + _POSITIONS * ROWS + rows, computed)
    tl.store(layout_ptr + _SPLITS * ROWS + rows, splits)
    tl.store(layout_ptr + _DRAWS * ROWS + rows, tl.where(live & (limits >= length), drafts + 1, 0))


@triton.jit
def _start(ends_ptr: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(ends_ptr + rows - 1, mask=rows > 0, other=0)


@triton.jit
def _locate(ends_ptr: tl.tensor, items: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each item's row, its index within the row, and whether it exists."""
    rows = tl.sum((tl.load(ends_ptr + tl.arange(0, ROWS))[None, :] <= items[:, None]).to(tl.int32), 1)
    clamped = tl.minimum(rows, ROWS - 1)
    return clamped, items - _start(ends_ptr, clamped), rows < ROWS


@triton.jit(
    do_not_specialize=["width", "num_tokens", "num_spans", "num_samples", "num_merges", "tokens_stride", "table_stride"]
)
def _fill_batch(
    slots_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    token_slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    locations_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    sample_tokens_ptr: tl.tensor,
    sample_slots_ptr: tl.tensor,
    sample_positions_ptr: tl.tensor,
    width: int,
    num_tokens: int,
    num_spans: int,
    num_samples: int,
    num_merges: int,
    tokens_stride: int,
    table_stride: int,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN_UNIT: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid's second axis picks the list, by its line in the layout; the samples go with the tokens."""
    await_inputs(PDL)
    items, line = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS), tl.program_id(1)
    rows, nth, exists = _locate(layout_ptr + line * ROWS, items, ROWS)
    slots, counts = tl.load(slots_ptr + rows), tl.load(counts_ptr + rows)
    starts, computed = _start(layout_ptr + _TOKEN_ENDS * ROWS, rows), tl.load(layout_ptr + _POSITIONS * ROWS + rows)
    splits = tl.maximum(tl.load(layout_ptr + _SPLITS * ROWS + rows), 1)

    if line == _TOKEN_ENDS:
        active, stored = exists & (nth < counts), items < num_tokens
        positions = tl.where(active, computed + nth, 0)
        blocks = tl.load(table_ptr + slots * table_stride + positions // BLOCK)
        ids = tl.load(tokens_ptr + slots.to(tl.int64) * tokens_stride + positions, mask=active, other=0)
        tl.store(token_ids_ptr + items, ids, mask=stored)
        tl.store(token_slots_ptr + items, slots, mask=stored)
        tl.store(positions_ptr + items, positions, mask=stored)
        tl.store(locations_ptr + items, tl.where(active, blocks * BLOCK + positions % BLOCK, -1), mask=stored)

        owners, stored = tl.minimum(items // width, ROWS - 1), items < num_samples
        drawn = (items % width < tl.load(layout_ptr + _DRAWS * ROWS + owners)) & (items < ROWS * width)
        offsets = tl.load(counts_ptr + owners) - tl.load(drafts_ptr + owners) - 1 + items % width
        tokens = _start(layout_ptr + _TOKEN_ENDS * ROWS, owners) + offsets
        positions = tl.load(layout_ptr + _POSITIONS * ROWS + owners) + offsets
        tl.store(sample_slots_ptr + items, tl.where(drawn, tl.load(slots_ptr + owners), -1), mask=stored)
        tl.store(sample_tokens_ptr + items, tl.where(drawn, tokens, 0), mask=stored)
        tl.store(sample_positions_ptr + items, tl.where(drawn, positions, 0), mask=stored)
    elif line == _SPAN_ENDS:
        positions, units = computed + nth // splits, tl.cdiv(computed + counts, SPAN_UNIT)
        begins = units * (nth % splits) // splits * SPAN_UNIT
        ends = tl.minimum(units * (nth % splits + 1) // splits * SPAN_UNIT, positions + 1)
        entries, stored = spans_ptr + items * 8, items < num_spans
        tl.store(entries, starts + nth // splits, mask=stored)
        tl.store(entries + 1, slots, mask=stored)
        tl.store(entries + 2, begins, mask=stored)
        tl.store(entries + 3, tl.where(exists, ends, 0), mask=stored)
        tl.store(entries + 4, (splits == 1).to(tl.int32), mask=stored)
        tl.store(entries + 5, positions, mask=stored)
    elif line == _MERGE_ENDS:
        entries, stored = merges_ptr + items * 4, items < num_merges
        tl.store(entries, starts + nth, mask=stored)
        tl.store(entries + 1, _start(layout_ptr + _SPAN_ENDS * ROWS, rows) + nth * splits, mask=stored)
        tl.store(entries + 2, tl.where(exists, splits, 0), mask=stored)
    else:
        offsets = (tl.cdiv(counts, TILE_TOKENS) - 1 - nth) * TILE_TOKENS  # a row's longest tile goes first
        entries = tiles_ptr + items * 4
        tl.store(entries, starts + offsets, mask=exists)
        tl.store(entries + 1, slots, mask=exists)
        tl.store(entries + 2, computed + offsets, mask=exists)
        tl.store(entries + 3, tl.minimum(counts - offsets, TILE_TOKENS), mask=exists)
