"""A linear layer on the GPU: chooses between Triton's fused products and the vendor's BLAS, and among the chip's tiles.

The choice depends only on the chip and the sizes, so every rank makes it alike, and warm-up meets every case.
"""

from torch import Tensor

from paceline.device.chips import Products
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tiles, Tiling, ceil_div, limit_for, power_of_2, tile_for
from paceline.worker.ops.linear import Linear, multiply
from paceline.worker.ops.norm import Norm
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


def choose_tiling(launch: Launcher, inputs: Tensor, layer: Linear) -> Tiling | None:
    """None stands for the vendor's BLAS."""
    chip, format, (num_tokens, depth) = launch.chip, layer.matrix.format, inputs.shape
    if layer.matrix.packed:
        choice = _packed_tiling(launch, num_tokens, layer) if num_tokens <= chip.most_packed_tokens else None
    elif num_tokens == 1:
        return Tiling(1, tile_for(chip.narrow_vector_tiles if format.narrow else chip.vector_tiles, depth))
    elif chip.products is not None:
        choice = _shaped_tiling(launch, chip.products, power_of_2(num_tokens), depth, layer)
    elif format.narrow or num_tokens <= chip.most_plain_tokens:
        choice = _tiling_by_tokens(chip.product_tiles, num_tokens)
    else:
        choice = None
    # The depths are for 16 bits. Keeping them in bytes keeps a tile's shared memory.
    itemsize = (format.input_dtype or inputs.dtype).itemsize
    return choice and choice._replace(tile=choice.tile._replace(columns=max(16, choice.tile.columns * 2 // itemsize)))


def _packed_tiling(launch: Launcher, num_tokens: int, layer: Linear) -> Tiling:
    """Always tall: a matrix instruction's left operand can stay in the registers in which it was decoded."""
    tokens, tile, *_ = _tiling_by_tokens(launch.chip.packed_tiles, num_tokens)
    num_programs = ceil_div(layer.matrix.height, tile.rows) * ceil_div(power_of_2(num_tokens), tokens)
    if num_programs < launch.num_compute_units and num_tokens <= max(launch.chip.short_packed_tiles, default=0):
        tokens, tile, *_ = _tiling_by_tokens(launch.chip.short_packed_tiles, num_tokens)
    return Tiling(tokens, tile, tall=True)


def _tiling_by_tokens(tiles: Tiles, num_tokens: int) -> Tiling:
    tile_tokens = limit_for(tiles, num_tokens)
    return Tiling(tile_tokens, tiles[tile_tokens], tall=tile_tokens < 64)


def _shaped_tiling(launch: Launcher, products: Products, num_tokens: int, depth: int, layer: Linear) -> Tiling | None:
    """The smallest tile of which no compute unit gets two. `num_tokens` is a power of two."""
    narrow, sizes = layer.matrix.format.narrow, sorted(products.crowded)
    if num_tokens > products.most_tokens and not narrow:
        return None
    # Scales by groups need a second set of sums, for which the largest tile leaves no registers.
    most_tokens = min(max(sizes[0], num_tokens), sizes[-2] if layer.matrix.weights(launch).group else sizes[-1])
    fitting = [
        each
        for each in products.tilings
        if each.tokens <= most_tokens
        and (each.tile.rows > 16 or not narrow)
        and ceil_div(num_tokens, each.tokens) * ceil_div(layer.matrix.height, each.tile.rows)
        <= launch.num_compute_units
    ]
    if not narrow and _blas_is_faster(products, num_tokens, layer, fitting):
        return None
    choice = fitting[0] if fitting else products.crowded[most_tokens]
    columns = min(choice.tile.columns, max(64, power_of_2(depth + 1) // 8))  # at least four rounds, to overlap
    return choice._replace(tile=choice.tile._replace(columns=columns))


def _blas_is_faster(products: Products, num_tokens: int, layer: Linear, fitting: list[Tiling]) -> bool:
    """It is better at sheer arithmetic, which a folded activation makes up for only at first."""
    weight = layer.matrix.data
    if num_tokens <= products.always_faster_tokens:
        return False
    if weight.itemsize > 2:  # float32 has no matrix instructions of its precision
        return True
    if layer.epilogue.activation is not None:
        return not fitting and num_tokens > products.activated_tokens
    if not fitting:
        return True
    return (
        weight.shape[1] >= products.blas_depth and fitting[0].tokens * fitting[0].tile.rows >= products.blas_tile_sums
    )
