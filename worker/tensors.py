"""Reads parts of a checkpoint's tensors. Files are mapped, so a rank touches only the bytes of its own shard."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.worker import fp8

# Present or not, by the class that saved the checkpoint.
_BASE_PREFIXES = re.compile(r"^((model|transformer|language_model)\.)+")


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        """A part of the tensor `name`, which must have `shape` as a whole. With neither, all of it, in any shape."""


class FileTensors:
    def __init__(self, paths: list[Path]) -> None:
        self._tensors: dict[str, Any] = {}
        for path in paths:
            try:
                self._tensors |= {_BASE_PREFIXES.sub("", name): tensor for name, tensor in _open(path).items()}
            except (SafetensorError, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
                cause = str(error).strip().partition("\n")[0]
                raise OSError(f"{path} is truncated, damaged or holds more than weights: {cause}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ValueError(f"the checkpoint has no tensor {name}")
        found = tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())
        if shape and found != shape:
            raise ValueError(f"the checkpoint's {name} has shape {found}, but its config.json implies {shape}")
        values = tensor[part or ...]
        scalable = values.dtype == fp8.STANDARD and values.ndim == 2
        if not (scalable or (values.dtype.is_floating_point and values.dtype.itemsize >= 2)):
            raise ValueError(f"the checkpoint's {name} is quantised ({values.dtype}), which is not supported")
        return values


class RandomTensors:
    """Small uniform weights, for timing a model without its checkpoint."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        size = [len(range(whole)[cut]) for whole, cut in zip(shape, part, strict=True)]
        return torch.empty(size, dtype=self._dtype, device=self._device).uniform_(
            -1e-3, 1e-3, generator=self._generator
        )


def _open(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        file = safe_open(path, "pt")
        return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
