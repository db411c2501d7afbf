"""A linear layer on the GPU: chooses between Triton's fused products and the vendor's BLAS, and chooses the tiles.

The choice depends only on the architecture and the sizes, so every rank makes it alike, and warm-up meets every case.
"""

from torch import Tensor

from paceline.attention.architectures import Tile
from paceline.attention.launcher import Launcher
from paceline.worker.kernels import torch_layers
from paceline.worker.kernels.operands import Linear, Norm
from paceline.worker.kernels.triton_pointwise import activate, normalize, quantize
from paceline.worker.kernels.triton_products import Tiling, matrix_product, vector_product


def linear(
    launch: Launcher,
    inputs: Tensor,
    layer: Linear,
    norm: Norm | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    num_tokens, dtype = len(inputs), inputs.dtype
    choice = choose_tile(launch, num_tokens, layer, inputs.itemsize)
    input_scales = None
    if layer.fp8_inputs and num_tokens > 1:
        inputs, input_scales = quantize(launch, inputs, norm, layer.weight.dtype)
    elif norm is not None and (choice is None or norm.bias is not None or num_tokens > 1):
        inputs, norm = normalize(launch, inputs, norm), None
    if choice is None:
        product = torch_layers.multiply(inputs, layer, out, accumulate)
        return product if layer.activation is None else activate(launch, product, layer)
    out = inputs.new_empty((num_tokens, layer.num_outputs), dtype=dtype) if out is None else out
    if num_tokens == 1:
        vector_product(launch, choice.tile, inputs, layer, norm, out, accumulate)
    else:
        matrix_product(launch, choice, inputs, input_scales, layer, out, accumulate)
    return out


def choose_tile(launch: Launcher, num_tokens: int, layer: Linear, input_bytes: int) -> Tiling | None:
    """None stands for the vendor's BLAS, which is never given fp8."""
    architecture, quantized = launch.architecture, layer.scales is not None
    if num_tokens > architecture.fused_linear_rows and not quantized:
        return None
    if num_tokens == 1:
        return Tiling(1, _vector_tile(launch, layer))
    if architecture.fused_linear_rows > 1:
        choice = _shaped_tile(launch, 1 << (num_tokens - 1).bit_length(), len(layer.weight), quantized)
    else:
        tiles = architecture.expert_tiles
        tile_tokens = min((tokens for tokens in tiles if tokens >= num_tokens), default=max(tiles))
        choice = Tiling(tile_tokens, tiles[tile_tokens], tall=tile_tokens < 64)
    # The depths are for 16 bits. Keeping them in bytes keeps a tile's shared memory.
    itemsize = 1 if layer.fp8_inputs else input_bytes
    return choice and choice._replace(tile=choice.tile._replace(columns=max(16, choice.tile.columns * 2 // itemsize)))


def _vector_tile(launch: Launcher, layer: Linear) -> Tile:
    height, depth = layer.weight.shape
    if layer.scales is not None:
        return Tile(4, 2048, 8, 1) if depth >= 2048 else Tile(4, 1024, 4, 1)
    if depth < 2048:
        return Tile(4, 512, 4, 1)
    if height <= 16 * launch.num_compute_units:
        return Tile(2, 2048, 4, 1)
    return Tile(2, 2048, 8, 1) if height > depth else Tile(4, 2048, 8 if depth <= 4096 else 4, 1)


def _shaped_tile(launch: Launcher, num_tokens: int, height: int, quantized: bool) -> Tiling | None:
    """Tiles shrink until every compute unit has one. `num_tokens` is a power of two."""
    rows_per_unit = height / launch.num_compute_units
    if num_tokens > 64:
        large = rows_per_unit * num_tokens > 8192
        return Tiling(128, Tile(128, 64, 8, 5), tall=False) if large else Tiling(64, Tile(64, 128, 4, 4), tall=False)
    tokens = max(16, num_tokens)
    if rows_per_unit > 32 or (tokens == 64 and quantized):
        return Tiling(tokens, Tile(64, 128, 4, 5))
    if tokens == 64:
        return None
    return Tiling(tokens, Tile(32, 256, 4, 5) if rows_per_unit > 16 else Tile(16, 512, 4, 3))
