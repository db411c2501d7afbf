"""Matrices in fp8: those that a checkpoint stores so, with their scales, and those quantised as they load."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.worker import fp8
from paceline.worker.tensors import Tensors

_SMALLEST_GROUP = 32  # the depth of one matrix instruction in 8 bits


class Precision(NamedTuple):
    dtype: torch.dtype  # of activations, and of the weights that are not in fp8
    fp8_format: torch.dtype = fp8.STANDARD
    quantize: bool = False  # layers' matrices go into fp8 as they load
    fp8_inputs: bool = False


class Matrix(NamedTuple):
    weight: Tensor
    scales: Tensor | None = None  # as in `Linear`

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self.weight if self.scales is None else fp8.dequantize(self.weight, self.scales, dtype)


def read_block_shape(settings: dict[str, Any] | None) -> tuple[int, int] | None:
    """From a `quantization_config`: the rows and columns that share a scale, if it says. Refuses all but fp8."""
    if not settings:
        return None
    method = settings.get("quant_method")
    if method == "fp8" and settings.get("fmt", "e4m3") == "e4m3":
        block = settings.get("weight_block_size")
    elif method == "compressed-tensors":
        block = _compressed_block_shape(settings)
    else:
        raise ValueError(f"the checkpoint's quantisation, {method}, is not supported: only fp8 (e4m3) is")
    return (block[0], block[1]) if block else None


def _compressed_block_shape(settings: dict[str, Any]) -> list[int] | None:
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    kinds = {f"{scheme.get('type')}{scheme.get('num_bits')}" for scheme in schemes} - {"float8"}
    kinds |= {name for name in ("transform_config", "sparsity_config") if settings.get(name)}
    if kinds:
        raise ValueError(f"compressed-tensors with {', '.join(sorted(kinds))} is not supported: only fp8 is")
    blocks = (
        scheme.get("block_structure") or (scheme.get("group_size") and [1, scheme["group_size"]]) for scheme in schemes
    )
    return next((block for block in blocks if block), None)


def read_stored(
    tensors: Tensors,
    name: str,
    values: Tensor,
    shape: tuple[int, int],
    cut: tuple[slice, slice],
    block: tuple[int, int] | None,
    dtype: torch.dtype,
) -> Matrix:
    """Joins `values`, the part `cut` of the fp8 matrix `name`, with its scales, in the format `dtype`."""
    # Despite its name, the second is a multiplier too.
    scale_name = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in tensors), None)
    if scale_name is None:
        raise ValueError(f"the checkpoint's {name} is in fp8, but has no scale")
    stored = tensors.read(scale_name, (), ())
    grid = stored.float().reshape(len(stored) if stored.ndim else 1, -1)
    sizes = [_block_size(*each) for each in zip(shape, grid.shape, block or (0, 0), strict=True)]
    if not all(sizes):
        raise ValueError(
            f"the checkpoint's {scale_name} has shape {tuple(stored.shape)}, which does not tile a matrix of {shape}"
        )
    rows, columns = cut
    width = columns.stop - columns.start
    group = width if grid.shape[1] == 1 else math.gcd(sizes[1], columns.start, width)
    scales = grid[torch.arange(rows.start, rows.stop) // sizes[0]][
        :, torch.arange(columns.start, columns.stop, group) // sizes[1]
    ]
    scales = scales.to(values.device)
    if group == width or (group >= _SMALLEST_GROUP and group & (group - 1) == 0):
        return Matrix(*fp8.reinterpret(values, scales, dtype))
    return Matrix(*fp8.quantize(fp8.dequantize(values, scales, torch.float32), dtype))  # no kernel takes such groups


def _block_size(size: int, num_scales: int, declared: int) -> int:
    """How many of `size` rows or columns share a scale; 0 if the numbers do not fit."""
    if num_scales in (1, size):
        return size // num_scales
    return declared if declared and -(-size // declared) == num_scales else 0


def stack(matrices: list[Matrix], dtype: torch.dtype) -> Matrix:
    """Their rows, one after another. If they are not all scaled alike, the result is in `dtype`."""
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    if len(scales) < len(matrices) or len({each.shape[1] for each in scales}) > 1:
        return Matrix(torch.cat([matrix.widened(dtype) for matrix in matrices]))
    return Matrix(torch.cat([matrix.weight for matrix in matrices]), torch.cat(scales))
