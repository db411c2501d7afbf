"""The memory of some tensors, from when it is freed until it is back, with their values or with zeros."""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

_STAGED_BYTES = 2**26


class Vacancy:
    def __init__(self, tensors: list[Tensor], kept: Sequence[Tensor] = ()) -> None:
        self._storages = {storage: storage.nbytes() for storage in _storages_of(tensors)}
        self._values = {each: _copy(each, UntypedStorage(each.nbytes())) for each in _storages_of(kept)}
        self.free()

    def keep_only(self, kept: Sequence[Tensor]) -> None:
        self._values = {each: self._values[each] for each in _storages_of(kept)}

    def free(self) -> None:
        for storage in self._storages:
            storage.resize_(0)

    def allocate(self) -> None:
        for storage, size in self._storages.items():
            storage.resize_(size)

    def fill(self) -> None:
        for storage in self._storages:
            if storage in self._values:
                _copy(self._values[storage], storage)
            else:
                storage.fill_(0)  # type: ignore[attr-defined]


def _storages_of(tensors: Sequence[Tensor]) -> list[UntypedStorage]:
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))


def _copy(source: UntypedStorage, target: UntypedStorage) -> UntypedStorage:
    """Through a pinned buffer, which torch fills and empties on all cores. A GPU's driver would use one."""
    staged = torch.empty(_STAGED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=source.device != target.device)
    ends = (torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in (source, target))
    for piece, place in zip(*(each.split(_STAGED_BYTES) for each in ends), strict=True):
        place.copy_(staged[: len(piece)].copy_(piece))
    return target
