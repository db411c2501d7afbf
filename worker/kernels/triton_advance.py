"""From drawn tokens back to the slot tables: one program for each row."""

import triton
import triton.language as tl

from paceline.attention.launcher import Launcher
from paceline.attention.triton_sync import await_inputs
from paceline.worker.kernels.operands import Scratch
from paceline.worker.kernels.triton_fields import (
    COMPUTED,
    EXHAUSTED,
    LENGTH,
    MAX_LENGTH,
    MAX_STOP_IDS,
    NO_TOKEN,
    NUM_STOP_IDS,
    PENALIZED,
    RECORD,
    RUNNING,
    STATUS,
    STOPPED,
)
from paceline.worker.tables import Tables


def advance(launch: Launcher, tables: Tables, scratch: Scratch, num_rows: int, tokens_per_row: int) -> None:
    launch(
        _advance,
        (num_rows,),
        *(tables.row_slots, scratch.row_counts, scratch.row_drafts, scratch.sampled),
        *(tables.records, tables.stop_ids, tables.tokens, tables.seen, scratch.results(num_rows, tokens_per_row)),
        *(tokens_per_row, tables.tokens.stride(0), tables.seen.stride(0)),
        num_warps=1,  # it reads scalars that it then overwrites, which is safe only in lockstep
        num_stages=1,
    )


@triton.jit(do_not_specialize=["width", "tokens_stride", "seen_stride"])
def _advance(
    slots_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    sampled_ptr: tl.tensor,
    records_ptr: tl.tensor,
    stop_ids_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    results_ptr: tl.tensor,
    width: int,
    tokens_stride: int,
    seen_stride: int,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot, count, drafts = tl.load(slots_ptr + row).to(tl.int64), tl.load(counts_ptr + row), tl.load(drafts_ptr + row)
    record, results = records_ptr + slot * RECORD, results_ptr + row * (width + 2)
    computed, length = tl.load(record + COMPUTED) + count - drafts, tl.load(record + LENGTH)
    status, max_length, penalized = tl.load(record + STATUS), tl.load(record + MAX_LENGTH), tl.load(record + PENALIZED)
    indices = tl.arange(0, MAX_STOP_IDS)
    stop_ids = tl.load(stop_ids_ptr + slot * MAX_STOP_IDS + indices, indices < tl.load(record + NUM_STOP_IDS), -1)
    await_inputs(PDL)

    going = (count > 0) & (computed == length)
    for nth in range(width):
        token = tl.load(sampled_ptr + row * width + nth)
        tl.store(results + nth, tl.where(going, token, NO_TOKEN))
        if going:
            cell, seen = tokens_ptr + slot * tokens_stride + length, seen_ptr + slot * seen_stride + token
            drafted = tl.load(cell)
            tl.store(cell, token)
            if penalized != 0:
                tl.store(seen, tl.load(seen) + 2)
            length += 1
            status = tl.where(length == max_length, EXHAUSTED, status)
            status = tl.where(tl.max((stop_ids == token).to(tl.int32)) > 0, STOPPED, status)
            going = (status == RUNNING) & (nth < drafts) & (drafted == token)
            computed += going.to(tl.int32)
    if count > 0:
        tl.store(record + COMPUTED, computed)
        tl.store(record + LENGTH, length)
        tl.store(record + STATUS, status)
    tl.store(results + width, status)
    tl.store(results + width + 1, drafts)
