"""Reads a model's parts from wherever its spec says they are stored, and puts them on the device."""

import torch
from torch import Tensor

from paceline.worker import fp8
from paceline.worker.kernels.operands import Norm
from paceline.worker.models.quantization import Matrix, Precision, read_stored, stack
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

    def __init__(self, spec: ModelSpec, tensors: Tensors, precision: Precision, device: torch.device) -> None:
        self._spec = spec
        self._tensors = tensors
        self._precision = precision
        self._dtype = precision.dtype
        self._device = device
        self._head_order = head_order(spec)

    def matrix(self, part: str, layer: int, height: int, width: int, rows: range | None = None) -> Tensor:
        """Of a part that is never in fp8 on the device."""
        return self._stored(part, layer, height, width, rows, None, 0).widened(self._dtype)

    def scaled_matrix(
        self,
        part: str,
        layer: int,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
        expert: int = 0,
    ) -> Matrix:
        return self._quantized(self._stored(part, layer, height, width, rows, columns, expert))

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

    def experts(self, mixture: Mixture, layer: int, inner: range) -> tuple[Tensor, Matrix, Matrix]:
        """The router, and the `inner` part of the experts' two matrices, with one expert's rows after another's."""
        if _STACKED_UP.format(layer=layer) in self._tensors:
            return self._stacked_experts(mixture, layer, inner)
        count, size, hidden = mixture.num_experts, mixture.intermediate_size, self._spec.hidden_size
        ups = [
            self.scaled_matrix(part, layer, size, hidden, rows=inner, expert=expert)
            for expert in range(count)
            for part in ("expert_gate", "expert_up")
        ]
        downs = [
            self.scaled_matrix("expert_down", layer, hidden, size, columns=inner, expert=expert)
            for expert in range(count)
        ]
        return self.matrix("router", layer, count, hidden), stack(ups, self._dtype), stack(downs, self._dtype)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _stacked_experts(self, mixture: Mixture, layer: int, inner: range) -> tuple[Tensor, Matrix, Matrix]:
        count, size, hidden = mixture.num_experts, mixture.intermediate_size, self._spec.hidden_size
        read, whole = self._tensors.read, slice(None)
        up = self.empty(count, 2, len(inner), hidden)
        for half in range(2):
            cut = (whole, _slice(inner, half * size), whole)
            up[:, half] = read(_STACKED_UP.format(layer=layer), (count, 2 * size, hidden), cut)
        down = read(_STACKED_DOWN.format(layer=layer), (count, hidden, size), (whole, whole, _slice(inner)))
        router = read(_STACKED_ROUTER.format(layer=layer), (count, hidden), (whole, whole))
        matrices = Matrix(up.flatten(0, 2)), Matrix(self._place(down).flatten(0, 1))
        return self._place(router), self._quantized(matrices[0]), self._quantized(matrices[1])

    def _stored(
        self, part: str, layer: int, height: int, width: int, rows: range | None, columns: range | None, expert: int
    ) -> Matrix:
        source = self._spec.sources[part]
        name, shape = f"{source.name.format(layer=layer, expert=expert)}.weight", (source.total or height, width)
        cut = (
            _slice(range(height) if rows is None else rows, source.offset),
            _slice(range(width) if columns is None else columns),
        )
        read = self._tensors.read
        values = read(name, shape[::-1], cut[::-1]).T if source.transposed else read(name, shape, cut)
        if values.dtype != fp8.STANDARD:
            return Matrix(self._reorder(part, self._place(values)))
        if source.transposed:
            raise ValueError(f"the checkpoint's {name} is in fp8 and transposed, which is not supported")
        values, block = self._place(values, values.dtype), self._spec.fp8_block
        stored = read_stored(self._tensors, name, values, shape, cut, block, self._precision.fp8_format)
        return Matrix(*(self._reorder(part, each) for each in stored if each is not None))

    def _quantized(self, matrix: Matrix) -> Matrix:
        if matrix.scales is not None or not self._precision.quantize:
            return matrix
        return Matrix(*fp8.quantize(matrix.weight, self._precision.fp8_format))

    def _reorder(self, part: str, rows: Tensor) -> Tensor:
        if self._head_order is None or part not in _TURNING:
            return rows
        return rows.unflatten(0, (-1, self._spec.head_size))[:, self._head_order].flatten(0, 1)

    def _place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Always a copy: a view would keep the file mapped, and change with it."""
        return torch.empty(tensor.shape, dtype=dtype or self._dtype, device=self._device).copy_(tensor)


def _slice(indices: range, offset: int = 0) -> slice:
    return slice(offset + indices.start, offset + indices.stop)
