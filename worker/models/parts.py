"""Reads a model's parts from wherever its spec says they are stored, and puts them on the device."""

import torch
from torch import Tensor

from paceline.worker.kernels.operands import Norm
from paceline.worker.models.rope import head_order
from paceline.worker.models.spec import Mixture, ModelSpec
from paceline.worker.tensors import Tensors

_TURNING = ("query", "key", "query_norm", "key_norm")
# The layout that transformers 5 keeps in memory, and can save: a layer's experts in two tensors, in every family.
_STACKED_ROUTER = "layers.{layer}.mlp.gate.weight"
_STACKED_UP = "layers.{layer}.mlp.experts.gate_up_proj"
_STACKED_DOWN = "layers.{layer}.mlp.experts.down_proj"


class PartReader:
    """Sizes are those of a whole part, and ranges select from it. Queries and keys come in the kernels' order."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, dtype: torch.dtype, device: torch.device) -> None:
        self._spec = spec
        self._tensors = tensors
        self._dtype = dtype
        self._device = device
        self._head_order = head_order(spec)

    def matrix(
        self,
        part: str,
        layer: int,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
        expert: int = 0,
    ) -> Tensor:
        source = self._spec.sources[part]
        name, shape = f"{source.name.format(layer=layer, expert=expert)}.weight", (source.total or height, width)
        cut = (
            _slice(range(height) if rows is None else rows, source.offset),
            _slice(range(width) if columns is None else columns),
        )
        if source.transposed:
            return self._reorder(part, self._place(self._tensors.read(name, shape[::-1], cut[::-1]).T))
        return self._reorder(part, self._place(self._tensors.read(name, shape, cut)))

    def vector(
        self, part: str, layer: int, kind: str, size: int, rows: range, dtype: torch.dtype | None = None
    ) -> Tensor:
        source = self._spec.sources[part]
        name, shape = f"{source.name.format(layer=layer)}.{kind}", (source.total or size,)
        return self._reorder(part, self._place(self._tensors.read(name, shape, (_slice(rows, source.offset),)), dtype))

    def norm(self, part: str, layer: int, size: int) -> Norm | None:
        spec = self._spec
        if part not in spec.sources:
            return None
        # In 16 bits, adding the offset would round away most of a small weight.
        weight = self.vector(part, layer, "weight", size, range(size), torch.float32 if spec.norm_offset else None)
        bias = self.vector(part, layer, "bias", size, range(size)) if spec.layer_norm else None
        return Norm(weight + spec.norm_offset, spec.norm_eps, bias)

    def experts(self, mixture: Mixture, layer: int, inner: range) -> tuple[Tensor, Tensor, Tensor]:
        """The router, and the `inner` part of the experts' two matrices, as `Experts` holds them."""
        if _STACKED_UP.format(layer=layer) in self._tensors:
            return self._stacked_experts(mixture, layer, inner)
        count, size, hidden = mixture.num_experts, mixture.intermediate_size, self._spec.hidden_size
        up, down = self.empty(count, 2, len(inner), hidden), self.empty(count, hidden, len(inner))
        for expert in range(count):
            up[expert, 0] = self.matrix("expert_gate", layer, size, hidden, rows=inner, expert=expert)
            up[expert, 1] = self.matrix("expert_up", layer, size, hidden, rows=inner, expert=expert)
            down[expert] = self.matrix("expert_down", layer, hidden, size, columns=inner, expert=expert)
        return self.matrix("router", layer, count, hidden), up.flatten(1, 2), down

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _stacked_experts(self, mixture: Mixture, layer: int, inner: range) -> tuple[Tensor, Tensor, Tensor]:
        count, size, hidden = mixture.num_experts, mixture.intermediate_size, self._spec.hidden_size
        read, whole = self._tensors.read, slice(None)
        up = self.empty(count, 2, len(inner), hidden)
        for half in range(2):
            cut = (whole, _slice(inner, half * size), whole)
            up[:, half] = read(_STACKED_UP.format(layer=layer), (count, 2 * size, hidden), cut)
        down = read(_STACKED_DOWN.format(layer=layer), (count, hidden, size), (whole, whole, _slice(inner)))
        router = read(_STACKED_ROUTER.format(layer=layer), (count, hidden), (whole, whole))
        return self._place(router), up.flatten(1, 2), self._place(down)

    def _reorder(self, part: str, rows: Tensor) -> Tensor:
        if self._head_order is None or part not in _TURNING:
            return rows
        return rows.unflatten(0, (-1, self._spec.head_size))[:, self._head_order].flatten(0, 1)

    def _place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Always a copy: a view would keep the file mapped, and change with it."""
        return torch.empty(tensor.shape, dtype=dtype or self._dtype, device=self._device).copy_(tensor)


def _slice(indices: range, offset: int = 0) -> slice:
    return slice(offset + indices.start, offset + indices.stop)
