"""Reads parts of a checkpoint's tensors. Files are mapped, so a rank touches only the bytes of its own shard."""

import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.checkpoint.files import weight_files
from paceline.checkpoint.names import buffer_key, short_name
from paceline.config import EngineConfig


class Cut(NamedTuple):
    """A part of the tensor `name`, which must have `shape` as a whole. With neither, all of it, in any shape."""

    name: str
    shape: tuple[int, ...] = ()
    part: tuple[slice, ...] = ()
    transposed: bool = False  # it is stored with the last two dimensions swapped


class Tensors(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def dtype_of(self, name: str) -> torch.dtype: ...

    @abstractmethod
    def read(self, cut: Cut) -> Tensor: ...

    def holds(self, name: str, dtype: torch.dtype) -> bool:
        return name in self and self.dtype_of(name) == dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise ValueError(f"the checkpoint has no tensor {name}")

    @property
    def unread(self) -> set[str]:
        """The tensors that might change the results, but were never asked for."""
        return set()

    def leave(self, modules: Iterable[str]) -> None:  # noqa: B027 (only files have tensors that go unread)
        """Their tensors do not count as `unread`: another rank reads those modules, and answers for them."""

    def buffers(self) -> dict[str, Tensor]:
        """Copies, by `buffer_key`."""
        return {}


class FileTensors(Tensors):
    def __init__(self, paths: list[Path], default_buffers: dict[str, Tensor] | None = None) -> None:
        self._default_buffers = default_buffers or {}
        self._tensors: dict[str, Any] = {}
        for path in paths:
            try:
                self._tensors |= {short_name(name): tensor for name, tensor in _open(path).items()}
            except (SafetensorError, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
                cause = str(error).strip().partition("\n")[0]
                raise OSError(f"{path} is truncated, damaged or holds more than weights: {cause}") from None
        self._unread = set(self._tensors)
        self._left: set[str] = set()

    @property
    def unread(self) -> set[str]:
        names = (name for name in self._unread if self._left.isdisjoint(_owners(name)))
        # GPTQ's writers give every module a bias, if only of zeros.
        return {name for name in names if not name.endswith(".bias") or self._tensors[name][...].any()}

    def leave(self, modules: Iterable[str]) -> None:
        self._left.update(modules)

    def buffers(self) -> dict[str, Tensor]:
        own = {key: tensor[...].clone() for name, tensor in self._tensors.items() if (key := buffer_key(name))}
        return self._default_buffers | own

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype_of(self, name: str) -> torch.dtype:
        tensor = self._find(name)
        return tensor[(slice(0, 1),) * len(_shape_of(tensor)) or ...].dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        return _shape_of(self._find(name))

    def read(self, cut: Cut) -> Tensor:
        tensor = self._find(cut.name)
        self._unread.discard(cut.name)
        shape, part = (_swapped(cut.shape), _swapped(cut.part)) if cut.transposed else (cut.shape, cut.part)
        if shape and (found := _shape_of(tensor)) != shape:
            raise ValueError(f"the checkpoint's {cut.name} has shape {found}, but its config.json implies {shape}")
        values = tensor[part or ...]
        return values.mT if cut.transposed else values

    def _find(self, name: str) -> Any:
        if name in self._tensors:
            return self._tensors[name]
        if (key := buffer_key(name)) in self._default_buffers:
            return self._default_buffers[key]
        raise ValueError(f"the checkpoint has no tensor {name}")


class RandomTensors(Tensors):
    """Small uniform weights, for timing a model without its checkpoint. It has whatever is read, and nothing else."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def dtype_of(self, name: str) -> torch.dtype:
        return self._dtype

    def read(self, cut: Cut) -> Tensor:
        size = [len(range(whole)[part]) for whole, part in zip(cut.shape, cut.part, strict=True)]
        values = torch.empty(size, dtype=self._dtype, device=self._device)
        if cut.name.endswith("bias"):  # a router's would outweigh its scores, and send all tokens to the same experts
            return values.zero_()
        if cut.shape == (1,):  # a factor on a whole layer: small ones would soon leave the routers nothing but zeros
            return values.fill_(1)
        return values.uniform_(-1e-3, 1e-3, generator=self._generator)


class EmptyTensors(Tensors):
    """Shapes alone, for building a model that has no memory behind it."""

    def __contains__(self, name: str) -> bool:
        return False

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float16

    def read(self, cut: Cut) -> Tensor:
        return torch.empty(cut.shape, dtype=torch.float16, device="meta")[cut.part]


def open_tensors(config: EngineConfig, dtype: torch.dtype, device: torch.device) -> Tensors:
    if device.type == "meta":
        return EmptyTensors()
    return RandomTensors(dtype, device) if config.load_format == "dummy" else FileTensors(weight_files(config))


def place(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Always a copy: a view would keep the file mapped, and change with it."""
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def _open(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        file = safe_open(path, "pt")
        return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _owners(name: str) -> tuple[str, ...]:
    """What a tensor may belong to: its module, or stacked experts, as `down_proj_scales` does to `down_proj`."""
    module, _, last = name.rpartition(".")
    words = last.split("_")
    return module, *(f"{module}.{'_'.join(words[: count + 1])}" for count in range(len(words)))


def _shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())


def _swapped(dimensions: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*dimensions[:-2], dimensions[-1], dimensions[-2])
