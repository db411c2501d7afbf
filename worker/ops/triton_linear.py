"""A linear layer on the GPU: chooses between Triton's fused products and the vendor's BLAS, and among the chip's tiles.

The choice depends only on the chip and the sizes, so every rank makes it alike, and warm-up meets every case.
"""

from torch import Tensor

from paceline.device.chips import Products
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tiles, Tiling, ceil_div, limit_for, power_of_2, tile_for
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.linear import Linear, multiply
from paceline.worker.ops.norm import Norm
from paceline.worker.ops.triton_epilogue import activate
from paceline.worker.ops.triton_norm import normalize, quantize
from paceline.worker.ops.triton_products import Inputs, matrix_product, vector_product
from paceline.worker.ops.triton_widen import widened

_MOST_SPLITS = 16
_LONG_RUN = 1024  # inputs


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
    if num_tokens == 1 and not layer.matrix.packed:
        return Tiling(1, tile_for(chip.narrow_vector_tiles if format.narrow else chip.vector_tiles, depth))
    choice, num_tokens, may_split = None, power_of_2(num_tokens), layer.epilogue == Epilogue()
    if layer.matrix.packed:
        if num_tokens <= chip.most_packed_tokens:
            # Always tall: a matrix instruction's left operand can stay in the registers in which it was decoded.
            choice = _tiling_by_tokens(chip.packed_tiles, num_tokens)._replace(tall=True)
    elif (products := chip.products) is not None:
        choice = _shaped_tiling(launch, products, num_tokens, depth, layer)
        # So low a tile spends its time on reading the inputs, of which a split reads only its own.
        if may_split := may_split and choice is not None and choice.tile.rows <= 16 and depth >= products.split_depth:
            choice = products.crowded[min(max(num_tokens, min(products.crowded)), products.always_faster_tokens)]
    elif format.narrow or num_tokens <= chip.most_plain_tokens:
        choice = _tiling_by_tokens(chip.product_tiles, num_tokens)
    if choice is None:
        return None
    # The depths are for 16 bits. Keeping them in bytes keeps a tile's shared memory.
    itemsize = (format.input_dtype or inputs.dtype).itemsize
    choice = choice._replace(tile=choice.tile._replace(columns=max(16, choice.tile.columns * 2 // itemsize)))
    return _split(launch, choice, num_tokens, layer.matrix.height, depth) if may_split else choice


def _split(launch: Launcher, tiling: Tiling, num_tokens: int, height: int, depth: int) -> Tiling:
    """Short runs are worth it to give every compute unit a program, and long ones also to keep it busy."""
    num_programs = ceil_div(height, tiling.tile.rows) * ceil_div(num_tokens, tiling.tokens)
    num_rounds, units = ceil_div(depth, tiling.tile.columns), launch.num_compute_units
    to_fill = min(units // num_programs, num_rounds // 2)
    to_busy = units * launch.chip.busy_warps // (num_programs * tiling.tile.num_warps)
    to_busy = min(to_busy, num_rounds // 4, depth // _LONG_RUN)
    rounds_each = ceil_div(num_rounds, min(max(1, to_fill, to_busy), _MOST_SPLITS))
    return tiling._replace(splits=ceil_div(num_rounds, rounds_each))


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
