"""Products whose vectors are cut into slices. These become the batch, so each warp holds one slice of every operand.

That serves where one warp's registers cannot hold whole vectors, and where a tile has too few rows to go round the
warps. With one slice, these are the plain products.
"""

import triton
import triton.language as tl


@triton.jit
def sliced(vectors: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """From [n, width] to [slices, n, width / slices]."""
    if SLICES > 1:
        vectors = tl.permute(tl.reshape(vectors, [vectors.shape[0], SLICES, vectors.shape[1] // SLICES]), 1, 0, 2)
    return vectors


@triton.jit
def rejoined(vectors: tl.tensor) -> tl.tensor:
    if len(vectors.shape) > 2:
        vectors = tl.reshape(tl.permute(vectors, 1, 0, 2), [vectors.shape[1], vectors.shape[0] * vectors.shape[2]])
    return vectors


@triton.jit
def empty_products(LEFT: tl.constexpr, RIGHT: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    return tl.zeros([SLICES, LEFT, RIGHT] if SLICES > 1 else [LEFT, RIGHT], tl.float32)


@triton.jit
def add_products(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Of each vector of `left` with each of `right`, slice by slice. `sums` may be None."""
    right = tl.permute(right, 0, 2, 1) if len(right.shape) > 2 else tl.trans(right)
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def summed(sums: tl.tensor) -> tl.tensor:
    """Over the slices."""
    return tl.sum(sums, 0) if len(sums.shape) > 2 else sums


@triton.jit
def products(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """[queries, keys], of sliced operands."""
    return summed(add_products(queries, keys, None))


@triton.jit
def mixed(weights: tl.tensor, values: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`weights` @ `values` + `total`, of which the last two are sliced."""
    if len(values.shape) > 2:
        weights = tl.broadcast_to(weights[None, :, :], [values.shape[0], weights.shape[0], weights.shape[1]])
    return tl.dot(weights, values, total, input_precision="ieee")
