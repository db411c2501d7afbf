"""The two ends of a step in torch: from slot tables to a batch, and from drawn tokens back to the tables."""

import torch

from paceline.attention.batch import Shape
from paceline.config import SpeculativeConfig
from paceline.protocol import EXHAUSTED, NO_TOKEN, RUNNING, STOPPED
from paceline.worker.kernels.operands import Scratch
from paceline.worker.tables import Field, Tables


def draft(tables: Tables, scratch: Scratch, num_rows: int, config: SpeculativeConfig) -> None:
    """Writes after each live row's tokens what followed the longest, then latest, earlier match of its ending."""
    for row, (slot, limit) in enumerate(torch.stack([tables.row_slots, tables.row_limits], 1)[:num_rows].tolist()):
        length, status = tables.records[slot, [Field.LENGTH, Field.STATUS]].tolist()
        count = min(config.num_speculative_tokens, limit - length) if status == RUNNING else 0
        tokens, scratch.row_drafts[row] = tables.tokens[slot], 0
        for size in range(min(config.prompt_lookup_max, length - 1), config.prompt_lookup_min - 1, -1):
            starts = (tokens[: length - 1].unfold(0, size, 1) == tokens[length - size : length]).all(1).nonzero()
            if count > 0 and len(starts):
                following = tokens[int(starts[-1]) + size : length]
                tokens[length : length + count] = following.repeat(count)[:count]
                scratch.row_drafts[row] = count
                break


def prepare(tables: Tables, scratch: Scratch, shape: Shape, block_size: int) -> None:
    """Fills the per-token and per-sample buffers. The torch backends need no work lists."""
    batch, width, num_tokens = scratch.batch, shape.tokens_per_row, shape.num_tokens
    slots, limits = tables.row_slots, tables.row_limits
    records = tables.records[slots]
    computed, length = records[:, Field.COMPUTED], records[:, Field.LENGTH]
    live = (records[:, Field.STATUS] == RUNNING) & (computed < limits)
    drafts = scratch.row_drafts.mul_(live & (width > 1))
    counts = scratch.row_counts.copy_(((length + drafts).minimum(limits) - computed) * live)
    widths = counts.clamp(min=width)  # an inert row keeps its place, which the host counts on
    ends = widths.cumsum(0)
    starts = ends - widths

    indices = torch.arange(num_tokens, device=slots.device)
    rows = torch.searchsorted(ends, indices, right=True).clamp(max=len(slots) - 1)
    active = indices - starts[rows] < counts[rows]
    positions = (computed[rows] + indices - starts[rows]) * active
    locations = tables.block_table[slots[rows], positions // block_size] * block_size + positions % block_size
    batch.token_slots[:num_tokens] = slots[rows]
    batch.token_ids[:num_tokens] = tables.tokens[slots[rows], positions] * active
    batch.positions[:num_tokens] = positions
    batch.locations[:num_tokens] = torch.where(active, locations, -1)

    samples = torch.arange(len(scratch.sampled), device=slots.device)
    rows, nth = (samples // width).clamp(max=len(slots) - 1), samples % width
    drawn = (live & (limits >= length))[rows] & (nth <= drafts[rows]) & (samples < len(slots) * width)
    scratch.sample_slots.copy_(torch.where(drawn, slots[rows], -1))
    scratch.sample_tokens.copy_(((starts + counts - drafts - 1)[rows] + nth) * drawn)
    scratch.sample_positions.copy_((length[rows] - 1 + nth) * drawn)


def advance(tables: Tables, scratch: Scratch, num_rows: int, tokens_per_row: int) -> None:
    """Appends each row's drawn token, and the next for as long as they confirm its drafts."""
    slots, counts, drafts = tables.row_slots[:num_rows], scratch.row_counts[:num_rows], scratch.row_drafts[:num_rows]
    results, before = scratch.results(num_rows, tokens_per_row), tables.records[slots]
    records = before.clone()
    computed, length, status = (records[:, field] for field in (Field.COMPUTED, Field.LENGTH, Field.STATUS))
    computed += counts - drafts
    going = (counts > 0) & (computed == length)
    stop_ids = tables.stop_ids[slots]
    is_stop_id = torch.arange(stop_ids.shape[1], device=slots.device) < records[:, Field.NUM_STOP_IDS, None]
    for nth, token in enumerate(scratch.sampled[: num_rows * tokens_per_row].view(num_rows, -1).unbind(1)):
        results[:, nth] = torch.where(going, token, NO_TOKEN)
        # Unused rows all name slot 0, so every write is the sum of differences, which are zero for them.
        cell = (slots, length.clamp(max=tables.tokens.shape[1] - 1))
        drafted = tables.tokens[cell]
        tables.tokens.index_put_(cell, (token - drafted) * going, accumulate=True)
        tables.seen.index_put_((slots, token), 2 * records[:, Field.PENALIZED] * going, accumulate=True)
        length += going
        status.masked_fill_(going & (length == records[:, Field.MAX_LENGTH]), EXHAUSTED)
        status.masked_fill_(going & ((stop_ids == token[:, None]) & is_stop_id).any(1), STOPPED)
        going = going & (status == RUNNING) & (nth < drafts) & (drafted == token)
        computed += going
    tables.records.index_add_(0, slots, records - before)
    results[:, -2], results[:, -1] = status, drafts
