"""From the slot tables to a step's rows, tokens and samples."""

import torch

from paceline.attention.batch import INERT, Shape
from paceline.device.operation import Operation
from paceline.protocol import RUNNING
from paceline.worker.step.scratch import Scratch
from paceline.worker.step.tables import Field, Tables


@Operation
def prepare(tables: Tables, scratch: Scratch, shape: Shape) -> None:
    (slots, limits, *_), width, num_tokens = tables.rows, shape.tokens_per_row, shape.num_tokens
    records = tables.slots.records[slots]
    computed, length = scratch.rows.positions.copy_(records[:, Field.COMPUTED]), records[:, Field.LENGTH]
    live = (records[:, Field.STATUS] == RUNNING) & (computed < limits)
    drafts = scratch.row_drafts.mul_(live & (width > 1))
    counts = scratch.rows.counts.copy_(((length + drafts).minimum(limits) - computed) * live)
    scratch.rows.accepted.copy_(records[:, Field.ACCEPTED])
    widths = counts.clamp(min=width)  # an inert row keeps its place, which the host counts on
    starts = scratch.rows.starts.copy_(widths.cumsum(0) - widths)

    indices = torch.arange(num_tokens, dtype=starts.dtype, device=slots.device)
    rows = torch.searchsorted(starts, indices, right=True) - 1
    active = indices - starts[rows] < counts[rows]
    positions = (computed[rows] + indices - starts[rows]) * active
    scratch.tokens.ids[:num_tokens] = tables.slots.tokens[slots[rows], positions] * active
    scratch.tokens.slots[:num_tokens] = torch.where(active, slots[rows], INERT)
    scratch.tokens.positions[:num_tokens] = positions

    samples = torch.arange(len(scratch.samples.slots), device=slots.device)
    rows, nth = (samples // width).clamp(max=len(slots) - 1), samples % width
    drawn = (live & (limits >= length))[rows] & (nth <= drafts[rows]) & (samples < len(slots) * width)
    scratch.samples.tokens.copy_(((starts + counts - drafts - 1)[rows] + nth) * drawn)
    scratch.samples.slots.copy_(torch.where(drawn, slots[rows], INERT))
    scratch.samples.positions.copy_((length[rows] - 1 + nth) * drawn)
