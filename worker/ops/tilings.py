"""Chooses between Triton's fused products and the vendor's BLAS, and among the chip's tiles.

The choice depends only on the chip and the sizes, so every rank makes it alike, and warm-up meets every case.
"""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from paceline.device.chips import Products
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tiles, Tiling, ceil_div, limit_for, power_of_2, tile_for
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.linear import Linear

_MOST_SPLITS = 16
_LONG_RUN = 1024  # inputs


class _Product(NamedTuple):
    """All that the choice depends on."""

    num_tokens: int  # a power of two
    height: int
    depth: int
    itemsize: int  # of the operands as they are multiplied
    narrow: bool
    packed: bool
    has_groups: bool  # of scales, which need a second set of sums
    epilogue: Epilogue

    def num_programs(self, tiling: Tiling) -> int:
        return ceil_div(self.height, tiling.tile.rows) * ceil_div(self.num_tokens, tiling.tokens)


def choose_tiling(launch: Launcher, inputs: Tensor, layer: Linear) -> Tiling | None:
    """None stands for the vendor's BLAS."""
    matrix, format, (num_tokens, depth) = layer.matrix, layer.matrix.format, inputs.shape
    sizes = power_of_2(num_tokens), matrix.height, depth, (format.input_dtype or inputs.dtype).itemsize
    has_groups = matrix.scales is not None and matrix.scales.shape[1] > 1
    return _choose(launch, _Product(*sizes, format.narrow, matrix.packed, has_groups, layer.epilogue))


@lru_cache(maxsize=4096)
def _choose(launch: Launcher, product: _Product) -> Tiling | None:
    chip = launch.chip
    if product.packed:
        if product.num_tokens > chip.most_packed_tokens:
            return None
        # Always tall: a matrix instruction's left operand can stay in the registers in which it was decoded.
        tiling = _by_tokens(chip.packed_tiles, product.num_tokens)._replace(tall=True)
        return _split(launch, product, _in_bytes(product, tiling))
    if product.num_tokens == 1:
        return Tiling(1, tile_for(chip.narrow_vector_tiles if product.narrow else chip.vector_tiles, product.depth))
    if chip.products is not None:
        return _by_shape(launch, chip.products, product)
    if product.narrow or product.num_tokens <= chip.most_plain_tokens:
        return _split(launch, product, _in_bytes(product, _by_tokens(chip.product_tiles, product.num_tokens)))
    return None


def _by_tokens(tiles: Tiles, num_tokens: int) -> Tiling:
    tile_tokens = limit_for(tiles, num_tokens)
    return Tiling(tile_tokens, tiles[tile_tokens], tall=tile_tokens < 64)


def _by_shape(launch: Launcher, products: Products, product: _Product) -> Tiling | None:
    """The smallest tile of which no compute unit gets two."""
    if product.num_tokens > products.most_tokens and not product.narrow:
        return None
    sizes = sorted(products.crowded)
    most_tokens = min(max(sizes[0], product.num_tokens), sizes[-2] if product.has_groups else sizes[-1])
    fitting = [
        each
        for each in products.tilings
        if each.tokens <= most_tokens
        and (each.tile.rows > 16 or not product.narrow)
        and product.num_programs(each) <= launch.num_compute_units
    ]
    if not product.narrow and _blas_is_faster(products, product, fitting, launch.num_compute_units):
        return None
    tiling = fitting[0] if fitting else products.crowded[most_tokens]
    # So low a tile spends its time on reading the inputs, of which a split reads only its own.
    if tiling.tile.rows <= 16 and product.depth >= products.split_depth and product.epilogue == Epilogue():
        tiling = products.crowded[min(most_tokens, products.always_faster_tokens)]
        return _split(launch, product, _in_bytes(product, tiling))
    columns = min(tiling.tile.columns, max(64, power_of_2(product.depth + 1) // 8))  # four rounds or more, to overlap
    return _in_bytes(product, tiling._replace(tile=tiling.tile._replace(columns=columns)))


def _blas_is_faster(products: Products, product: _Product, fitting: list[Tiling], num_units: int) -> bool:
    """It is better at sheer arithmetic, which a folded activation makes up for only at first."""
    if product.num_tokens <= products.always_faster_tokens:
        return False
    if product.itemsize > 2:  # float32 has no matrix instructions of its precision
        return True
    if product.epilogue.activation is not None:
        in_last_round = product.num_programs(products.crowded[products.activated_tokens]) % num_units
        ends_idle = 0 < in_last_round < num_units / 4  # most units would wait for a few tiles
        return not fitting and (product.num_tokens > products.activated_tokens or ends_idle)
    if not fitting:
        return True
    return product.depth >= products.blas_depth and fitting[0].tokens * fitting[0].tile.rows >= products.blas_tile_sums


def _in_bytes(product: _Product, tiling: Tiling) -> Tiling:
    """The table's depths are for 16 bits. Keeping them in bytes keeps a tile's shared memory."""
    return tiling._replace(tile=tiling.tile._replace(columns=max(16, tiling.tile.columns * 2 // product.itemsize)))


def _split(launch: Launcher, product: _Product, tiling: Tiling) -> Tiling:
    """Short runs are worth it to give every compute unit a program, and long ones also to keep it busy."""
    if product.epilogue != Epilogue():
        return tiling
    num_programs, units = product.num_programs(tiling), launch.num_compute_units
    num_rounds = ceil_div(product.depth, tiling.tile.columns)
    to_fill = min(units // num_programs, num_rounds // 2)
    to_busy = units * launch.chip.busy_warps // (num_programs * tiling.tile.num_warps)
    to_busy = min(to_busy, num_rounds // 4, product.depth // _LONG_RUN)
    rounds_each = ceil_div(num_rounds, min(max(1, to_fill, to_busy), _MOST_SPLITS))
    return tiling._replace(splits=ceil_div(num_rounds, rounds_each))
