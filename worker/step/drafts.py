"""Prompt-lookup drafts."""

import torch

from paceline.config import SpeculativeConfig
from paceline.device.operation import Operation
from paceline.protocol import RUNNING
from paceline.worker.step.scratch import Scratch
from paceline.worker.step.tables import Field, Tables


@Operation
def draft(tables: Tables, scratch: Scratch, num_rows: int, config: SpeculativeConfig) -> None:
    """Writes after each live row's tokens what followed the longest, then latest, earlier match of its ending."""
    for row, (slot, limit, *_) in enumerate(torch.stack(tables.rows, 1)[:num_rows].tolist()):
        length, status = tables.slots.records[slot, [Field.LENGTH, Field.STATUS]].tolist()
        count = min(config.num_speculative_tokens, limit - length) if status == RUNNING else 0
        tokens, scratch.row_drafts[row] = tables.slots.tokens[slot], 0
        for size in range(min(config.prompt_lookup_max, length - 1), config.prompt_lookup_min - 1, -1):
            starts = (tokens[: length - 1].unfold(0, size, 1) == tokens[length - size : length]).all(1).nonzero()
            if count > 0 and len(starts):
                following = tokens[int(starts[-1]) + size : length]
                tokens[length : length + count] = following.repeat(count)[:count]
                scratch.row_drafts[row] = count
                break
