"""What the kernels work on, besides the slot tables: a layer's parts, and the buffers that last one step."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.batch import Batch, Partition
from paceline.worker.tables import Tables


class Norm(NamedTuple):
    """With a bias it is a LayerNorm, and without one an RMSNorm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


class Linear(NamedTuple):
    """If `gated`, the activated first half of the outputs multiplies the second half."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    activation: str | None = None
    gated: bool = False
    scales: Tensor | None = None  # of fp8 weights: float32 [outputs, groups], each for an equal run of its row
    fp8_inputs: bool = False  # several tokens are each scaled into the weights' format, for the hardware to multiply

    @property
    def num_outputs(self) -> int:
        return len(self.weight) // (1 + self.gated)


class Experts(NamedTuple):
    """Gated MLPs, of which each token uses the few that the router scores highest."""

    router: Linear
    up: Tensor  # [experts, 2 * intermediate, hidden]: gates, then their partners
    down: Tensor  # [experts, hidden, intermediate]
    activation: str
    per_token: int
    renormalize: bool  # the chosen experts' shares sum to 1, rather than those of all
    up_scales: Tensor | None = None  # as in `Linear`, for each expert. Their inputs stay in 16 bits.
    down_scales: Tensor | None = None


def scale_group(weight: Tensor, scales: Tensor | None) -> int:
    """How many inputs share a scale, a power of two; 0 if a row has one scale or none."""
    return 0 if scales is None or scales.shape[-1] == 1 else weight.shape[-1] // scales.shape[-1]


class Scratch:
    """int32 buffers at fixed addresses, which `prepare` fills from the tables at the start of each step.

    A sample is a position whose next token is drawn: sample `row * tokens_per_row + j` follows the row's j-th draft.
    """

    def __init__(self, tables: Tables, partition: Partition, max_tokens: int, max_samples: int) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=tables.tokens.device)

        self.partition = partition
        self.row_drafts = zeros(tables.max_rows)
        self.row_counts = zeros(tables.max_rows)  # tokens computed, drafts included; 0 for an inert row
        self.row_layout = zeros(8, tables.max_rows)  # passes from one of Triton's two kernels to the other
        self.sample_tokens = zeros(max_samples)  # index of the token in the step
        self.sample_slots = zeros(max_samples)  # -1 if nothing is to be drawn
        self.sample_positions = zeros(max_samples)
        self.sampled = zeros(max_samples)
        self._results = zeros(3 * max_samples)
        self.batch = Batch(
            block_table=tables.block_table,
            token_ids=zeros(max_tokens),
            token_slots=zeros(max_tokens),
            positions=zeros(max_tokens),
            locations=zeros(max_tokens),
            spans=zeros(partition.max_spans(max_samples), 8),
            merges=zeros(partition.max_merges(max_samples), 4),
            tiles=zeros(max_tokens // partition.tile_tokens + tables.max_rows, 4),
            num_tiles=zeros(1),
        )

    def results(self, num_rows: int, tokens_per_row: int) -> Tensor:
        """For each row: its new tokens, padded with NO_TOKEN, then its slot's status, then its number of drafts."""
        return self._results[: num_rows * (tokens_per_row + 2)].view(num_rows, -1)
