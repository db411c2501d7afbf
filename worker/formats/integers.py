"""Integers of 4 or 8 bits in groups. A weight is (code - zero) * step, and without zeros the middle code is 0."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline.device.launcher import Launcher
from paceline.worker.formats.matrix import Matrix, Weights
from paceline.worker.formats.packing import Shard, equal_groups, pack, unpack


@dataclass(frozen=True)
class Integers:
    """Steps keep the type in which they were stored, and weights are rounded to it, as their writers do."""

    bits: int
    narrow = True
    input_dtype = None

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def pack(self, shard: Shard) -> Matrix:
        return pack(self, shard, self.bits, self.middle)

    def quantize(self, values: Tensor, group: int) -> Matrix:
        """To the nearest code, for weights that are only timed or checked."""
        width = values.shape[1]
        grouped = functional.pad(values, (0, -width % group)).unflatten(1, (-1, group))
        steps = (grouped.abs().amax(2) / (self.middle - 1)).clamp(min=torch.finfo(values.dtype).tiny)
        codes = (grouped / steps[:, :, None]).round().clamp(-self.middle, self.middle - 1) + self.middle
        codes = codes.to(torch.uint8).flatten(1)[:, :width]
        return self.pack(Shard(codes, steps, None, equal_groups(width, group), slice(0, width)))

    def widen(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        assert matrix.steps is not None
        codes = unpack(matrix.data, self.bits, paired=True).unflatten(1, (matrix.steps.shape[1], -1)).float()
        codes -= self.middle if matrix.zeros is None else matrix.zeros[:, :, None]
        return codes.mul_(matrix.steps[:, :, None]).flatten(1).to(matrix.steps.dtype).to(dtype)

    def weights(self, matrix: Matrix, launch: Launcher) -> Weights:
        from paceline.worker.formats.triton_codes import integers

        return matrix.packed_weights(launch.chip, integers, 32 // self.bits)
