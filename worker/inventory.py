"""Finds all that a model took from its checkpoint, by looking into its parts, so that no part has to list it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from paceline.worker import layers
from paceline.worker.formats.matrix import Matrix
from paceline.worker.layers.predictor import Predictor
from paceline.worker.model import Model
from paceline.worker.ops.linear import Corrections


class Inventory:
    """Take it before the model gets its cache, which would count as weights."""

    def __init__(self, model: Model | Predictor) -> None:
        pieces = [model.embedding, *model.sublayers, model.head] if isinstance(model, Model) else [model]
        self._pieces = [dict(_leaves(piece, ())) for piece in pieces]

    @property
    def tensors(self) -> list[Tensor]:
        """Each once, though several parts may share one."""
        leaves = (leaf for piece in self._pieces for leaf in piece.values())
        return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())

    @property
    def num_bytes(self) -> int:
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in self.tensors})

    def first_misfit(self, other: "Inventory") -> int | None:
        """The first piece that a copy of `other`'s values would not make equal to it. The embedding is piece 0."""
        sources: dict[int, Tensor] = {}
        for index, (own, new) in enumerate(zip(self._pieces, other._pieces, strict=True)):
            if _outline(own) != _outline(new):
                return index
            shared = (
                sources.setdefault(id(own[at]), leaf) is leaf for at, leaf in new.items() if isinstance(leaf, Tensor)
            )
            if not all(shared):
                return index
        return None

    def unlike_sublayers(self) -> list[int]:
        """Those that differ from all before them, in more than their values."""
        firsts = {frozenset(_outline(piece).items()): index for index, piece in [*enumerate(self._pieces[1:-1])][::-1]}
        return sorted(firsts.values())

    def copy_from(self, other: "Inventory") -> None:
        """No tensor moves, so graphs stay valid."""
        pairs = {
            id(own[at]): (own[at], leaf)
            for own, new in zip(self._pieces, other._pieces, strict=True)
            for at, leaf in new.items()
            if isinstance(leaf, Tensor)
        }
        for target, source in pairs.values():
            _unrepeated(target).copy_(_unrepeated(source))


def _leaves(value: Any, at: tuple[str | int, ...]) -> Iterator[tuple[Any, Any]]:
    """Tensors, and the constants that a graph holds by value. Adapters are no part of the checkpoint."""
    if isinstance(value, Tensor | int | float):
        yield at, value
    elif type(value).__module__.startswith(f"{layers.__name__}."):
        for name, each in vars(value).items():
            yield from _leaves(each, (*at, name))
    elif isinstance(value, list | tuple) and not isinstance(value, Corrections):
        if isinstance(value, Matrix):
            yield at, value.format
        for index, each in enumerate(value):
            yield from _leaves(each, (*at, index))


def _outline(piece: dict[Any, Any]) -> dict[Any, Any]:
    return {
        at: (leaf.dtype, _unrepeated(leaf).shape) if isinstance(leaf, Tensor) else leaf for at, leaf in piece.items()
    }


def _unrepeated(tensor: Tensor) -> Tensor:
    """An expanded tensor has one line in memory for many, and cannot be written as it is."""
    return tensor[tuple(slice(None) if stride else slice(0, 1) for stride in tensor.stride())]
