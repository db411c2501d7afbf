"""The core of the gated delta net, and of Mamba-2, which is the same rule without its correction."""

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import Capacity
from paceline.attention.recurrent.delta import Chunks, delta_rule, list_chunks
from paceline.attention.recurrent.layout import DeltaHeads, DeltaInputs, DeltaWeights, States
from paceline.device.launcher import Launcher


class DeltaCore:
    shares_prefixes = False  # it reads no context

    def __init__(self, launch: Launcher, heads: DeltaHeads, capacity: Capacity) -> None:
        self.heads = heads
        self.cache = heads.need
        rule = "a gated delta net" if heads.corrects else "Mamba-2"
        self.description = f"{rule} in {'triton' if launch.runs_triton else 'torch'}"
        self._launch = launch
        size = launch.chip.delta_tiles.scan.columns
        entries = torch.zeros(
            capacity.max_tokens // size + capacity.max_decode_tokens, 2, dtype=torch.int32, device=capacity.device
        )
        self._chunks = Chunks(size, entries, entries.new_zeros(3))

    def can_capture(self, has_prefills: bool) -> bool:
        return True

    def begin_step(self, batch: Batch) -> None:
        if batch.shape.has_prefills:
            list_chunks(self._launch, batch, self._chunks)

    def __call__(self, weights: DeltaWeights, inputs: DeltaInputs, states: States, batch: Batch) -> Tensor:
        return delta_rule(self._launch, self.heads, weights, inputs, states, batch, self._chunks)
