"""A matrix product with its neighbours. Activations are [tokens, features] and contiguous."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.device import fp8
from paceline.device.launcher import Launcher
from paceline.device.operation import Operation
from paceline.worker.formats.matrix import Matrix
from paceline.worker.formats.plain import plain
from paceline.worker.ops.epilogue import Epilogue, activate
from paceline.worker.ops.norm import Norm, normalize

_FEW_ROWS = 64  # up to here some CPUs multiply faster with the weights on the left, where they are not repacked


class Corrections(NamedTuple):
    """The low-rank factors of all adapters, side by side. Every token goes through them all, and keeps its own."""

    down: Tensor  # [places * modules * rank, inputs]
    up: Tensor  # [outputs, places * modules * rank], times the adapter's scale; a row has zeros for other modules
    unused: Tensor  # bool [tokens, places], for the present step; all layers share it
    origins: Tensor  # [outputs, 2]: each row's module, and its row there


class Linear(NamedTuple):
    matrix: Matrix  # [outputs, inputs]
    bias: Tensor | None = None
    epilogue: Epilogue = Epilogue()
    corrections: Corrections | None = None

    @property
    def num_outputs(self) -> int:
        return self.matrix.height // (1 + self.epilogue.gated)

    def reordered(self, rows: Tensor) -> "Linear":
        """It takes this one's place, and so its corrections."""
        if self.corrections:
            self.corrections.origins.copy_(self.corrections.origins[rows])
        return self._replace(matrix=self.matrix.rows(rows), bias=None if self.bias is None else self.bias[rows])


def linear(
    launch: Launcher,
    inputs: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """epilogue(norm(inputs) @ matrix.T + bias + corrections). With no epilogue, it may be written or added to `out`."""
    if layer.corrections is None:
        return fused_linear(launch, inputs, layer, norm, out, accumulate)
    down, up, unused, _ = layer.corrections
    inputs = inputs if norm is None else normalize(launch, inputs, norm)
    narrow = fused_linear(launch, inputs, Linear(plain(down)))
    narrow.view(len(inputs), unused.shape[1], -1).masked_fill_(unused[: len(inputs), :, None], 0)
    out = fused_linear(launch, narrow, Linear(plain(up)), None, out, accumulate)
    # The long product comes second, since its arithmetic hides the reading of `out`.
    out = fused_linear(launch, inputs, Linear(layer.matrix, layer.bias), None, out, True)
    return activate(launch, out, layer.epilogue)


@Operation
def fused_linear(
    inputs: Tensor, layer: Linear, norm: Norm | None = None, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """`linear` without the corrections."""
    dtype, input_dtype = inputs.dtype, layer.matrix.format.input_dtype
    if norm is not None:
        inputs = normalize.torch_form(inputs, norm)
    if input_dtype and len(inputs) > 1:
        inputs = fp8.dequantize(*fp8.quantize(inputs, input_dtype), dtype)
    product = multiply(layer.matrix.arranged(inputs), layer.matrix.widened(dtype), layer.bias, out, accumulate)
    return activate.torch_form(product, layer.epilogue)


def multiply(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """The product alone, through the vendor's BLAS. `out` may be of a wider type."""
    if out is not None and out.dtype != inputs.dtype:
        inputs, weight, bias = inputs.to(out.dtype), weight.to(out.dtype), None if bias is None else bias.to(out.dtype)
    if inputs.is_cpu and 1 < len(inputs) <= _FEW_ROWS:
        product = (weight @ inputs.T).T
        product = product if bias is None else product + bias
        return product.contiguous() if out is None else out.add_(product) if accumulate else out.copy_(product)
    if out is not None and accumulate:
        out.addmm_(inputs, weight.T)
        return out if bias is None else out.add_(bias)
    if bias is None:
        return torch.mm(inputs, weight.T, out=out)
    return torch.addmm(bias, inputs, weight.T, out=out)
