"""A linear layer on the GPU: one of Triton's fused products, or the vendor's BLAS between kernels."""

from torch import Tensor

from paceline.device.launcher import Launcher
from paceline.worker.ops.linear import Linear, multiply
from paceline.worker.ops.norm import Norm
from paceline.worker.ops.tilings import choose_tiling
from paceline.worker.ops.triton_epilogue import activate
from paceline.worker.ops.triton_norm import normalize, quantize
from paceline.worker.ops.triton_products import Inputs, matrix_product, vector_product
from paceline.worker.ops.triton_widen import widened


def fused_linear(
    launch: Launcher,
    inputs: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    matrix, num_tokens, dtype = layer.matrix, len(inputs), inputs.dtype
    choice, scales, as_vector = choose_tiling(launch, inputs, layer), None, num_tokens == 1 and not matrix.packed
    if matrix.format.input_dtype and not as_vector:
        inputs, scales = quantize(launch, inputs, norm, matrix.format.input_dtype)
    elif norm is not None and (norm.bias is not None or not as_vector):
        inputs, norm = normalize(launch, inputs, norm), None
    inputs = matrix.arranged(inputs)
    if choice is None:
        weight = widened(launch, matrix, inputs) if matrix.packed else matrix.data
        return activate(launch, multiply(inputs, weight, layer.bias, out, accumulate), layer.epilogue)
    out = inputs.new_empty((num_tokens, layer.num_outputs), dtype=dtype) if out is None else out
    if as_vector:
        vector_product(launch, choice.tile, inputs, layer, norm, out, accumulate)
    else:
        matrix_product(launch, choice, Inputs(inputs, scales), layer, out, accumulate)
    return out
