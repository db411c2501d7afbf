"""The buffers that last one step. They are int32, at fixed addresses, and `prepare` fills them from the tables."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.batch import Rows, Tokens
from paceline.attention.core import Capacity
from paceline.worker.step.tables import Tables


class Samples(NamedTuple):
    """A sample is a position whose next token is drawn. Sample `row * tokens_per_row + j` follows the j-th draft."""

    tokens: Tensor  # index of the token in the step
    slots: Tensor  # -1 if nothing is to be drawn
    positions: Tensor
    drawn: Tensor  # the sampler's result


class Scratch:
    def __init__(self, tables: Tables, capacity: Capacity) -> None:
        def zeros(size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=capacity.device)

        num_rows = len(tables.rows.slots)
        planned = tables.rows
        derived = {name: zeros(num_rows) for name in ("starts", "positions", "counts", "accepted")}
        self.rows = Rows(planned.slots, prefix_ids=planned.prefix_ids, prefix_lengths=planned.prefix_lengths, **derived)
        self.row_drafts = zeros(num_rows)
        self.tokens = Tokens._make(zeros(capacity.max_tokens) for _ in Tokens._fields)
        self.samples = Samples._make(zeros(capacity.max_decode_tokens) for _ in Samples._fields)
        self._results = zeros(3 * capacity.max_decode_tokens)

    def results(self, num_rows: int, tokens_per_row: int) -> Tensor:
        """For each row: its new tokens, padded with NO_TOKEN, then its slot's status, then its number of drafts."""
        return self._results[: num_rows * (tokens_per_row + 2)].view(num_rows, -1)
