"""A layer's operations in torch. Activations are [tokens, features] and contiguous."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paceline.attention.batch import Batch, Heads
from paceline.worker import fp8
from paceline.worker.kernels.operands import Linear, Norm

_FEW_ROWS = 128  # up to here the CPU's BLAS is faster with the weights on the left, where it does not repack them
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def normalize(inputs: Tensor, norm: Norm) -> Tensor:
    wide, weight = inputs.float(), norm.weight.float()
    if norm.bias is None:
        return functional.rms_norm(wide, weight.shape, weight, norm.eps).to(inputs.dtype)
    return functional.layer_norm(wide, weight.shape, weight, norm.bias.float(), norm.eps).to(inputs.dtype)


def linear(
    inputs: Tensor, layer: Linear, norm: Norm | None = None, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """activation(norm(inputs) @ weight.T + bias). A layer with no activation may be written or added to `out`."""
    dtype = inputs.dtype
    if norm is not None:
        inputs = normalize(inputs, norm)
    if layer.fp8_inputs and len(inputs) > 1:
        inputs = fp8.dequantize(*fp8.quantize(inputs, layer.weight.dtype), dtype)
    if layer.scales is not None:
        layer = layer._replace(weight=fp8.dequantize(layer.weight, layer.scales, dtype))
    product = multiply(inputs, layer, out, accumulate)
    if layer.activation is None:
        return product
    if not layer.gated:
        return _ACTIVATIONS[layer.activation](product)
    gate, up = product.chunk(2, dim=1)
    return _ACTIVATIONS[layer.activation](gate) * up


def multiply(inputs: Tensor, layer: Linear, out: Tensor | None, accumulate: bool) -> Tensor:
    """The product alone, through the vendor's BLAS."""
    if inputs.is_cpu and 1 < len(inputs) <= _FEW_ROWS:
        product = (layer.weight @ inputs.T).T
        product = product if layer.bias is None else product + layer.bias
        return product.contiguous() if out is None else out.add_(product) if accumulate else out.copy_(product)
    if out is not None and accumulate:
        out.addmm_(inputs, layer.weight.T)
        return out if layer.bias is None else out.add_(layer.bias)
    if layer.bias is None:
        return torch.mm(inputs, layer.weight.T, out=out)
    return torch.addmm(layer.bias, inputs, layer.weight.T, out=out)


def rotate_and_store(
    qkv: Tensor,
    heads: Heads,
    query_norm: Norm | None,
    key_norm: Norm | None,
    rotations: Tensor | None,
    batch: Batch,
    cache: Tensor,
) -> None:
    """Normalises and rotates queries and keys in place, and writes keys and values to the cache."""
    vectors = qkv.unflatten(1, (-1, heads.size))
    queries, keys, values = vectors.split([heads.num_queries, heads.num_kv, heads.num_kv], dim=1)
    for part, norm in ((queries, query_norm), (keys, key_norm)):
        if norm is not None:
            part.copy_(normalize(part, norm))
    if rotations is not None:
        turning = vectors[:, : -heads.num_kv]
        cos, sin = rotations.index_select(0, batch.positions[: len(qkv)])[:, None].chunk(2, dim=2)
        low, high = turning.chunk(2, dim=2)
        turning.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))
    locations, block_size = batch.locations[: len(qkv)], cache.shape[3]
    blocks, offsets = locations // block_size, locations % block_size
    cache[0][blocks, :, offsets] = fp8.narrow(keys, cache.dtype)
    cache[1][blocks, :, offsets] = fp8.narrow(values, cache.dtype)
