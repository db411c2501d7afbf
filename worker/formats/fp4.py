"""Floats of 4 bits (e2m1) in groups. A weight is its code's value, times its group's step, times its row's scale."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline.device import fp8
from paceline.device.launcher import Launcher
from paceline.worker.formats.matrix import Matrix, Weights
from paceline.worker.formats.packing import Shard, equal_groups, pack, unpack

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the lower three bits; the fourth is the sign


@dataclass(frozen=True)
class Fp4:
    """Steps are kept as bytes, of the type `step_dtype`."""

    group: int
    step_dtype: torch.dtype
    narrow = True
    input_dtype = None

    def pack(self, shard: Shard) -> Matrix:
        return pack(self, shard, bits=4, nothing=0)

    def quantize(self, values: Tensor) -> Matrix:
        """To the nearest code, for weights that are only timed or checked."""
        width, scales = values.shape[1], None
        grouped = functional.pad(values.float(), (0, -width % self.group)).unflatten(1, (-1, self.group))
        wanted = (grouped.abs().amax(2) / _SIZES[-1]).clamp(min=fp8.SMALLEST_SCALE)
        if self.step_dtype == fp8.STANDARD:
            steps, scales = fp8.quantize(wanted, fp8.STANDARD)
            grouped /= scales[:, :, None]
        else:
            steps = wanted.log2().ceil().exp2().to(self.step_dtype)
        sizes = grouped.new_tensor(_SIZES)
        codes = torch.bucketize(grouped.abs() / steps.float()[:, :, None], (sizes[1:] + sizes[:-1]) / 2, out_int32=True)
        codes = (codes.to(torch.uint8) | (grouped < 0).to(torch.uint8) << 3).flatten(1)[:, :width]
        shard = Shard(codes, steps.view(torch.uint8), None, equal_groups(width, self.group), slice(0, width))
        return self.pack(shard)._replace(scales=scales)

    def widen(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        assert matrix.steps is not None
        steps = matrix.steps.view(self.step_dtype).float()
        steps = steps if matrix.scales is None else steps * matrix.scales
        codes = unpack(matrix.data, 4, paired=True).unflatten(1, (steps.shape[1], -1))
        values = steps.new_tensor([*_SIZES, *(-size for size in _SIZES)])[codes.int()]
        return values.mul_(steps[:, :, None]).flatten(1).to(dtype)

    def weights(self, matrix: Matrix, launch: Launcher) -> Weights:
        from paceline.worker.formats.triton_codes import mxfp4, nvfp4

        return matrix.packed_weights(launch.chip, nvfp4 if self.step_dtype == fp8.STANDARD else mxfp4, 8)


MXFP4 = Fp4(32, torch.float8_e8m0fnu)  # steps are powers of two, and rows have no scale
NVFP4 = Fp4(16, fp8.STANDARD)
