"""A linear layer on the GPU: chooses between Triton's fused products and the vendor's BLAS, and chooses the tiles.

The choice depends only on the architecture and the sizes, so every rank makes it alike, and warm-up meets every case.
"""

from torch import Tensor

from paceline.attention.architectures import Tile
from paceline.attention.launcher import Launcher
from paceline.worker.kernels import torch_layers
from paceline.worker.kernels.operands import Linear, Norm
from paceline.worker.kernels.triton_pointwise import activate, normalize, quantize
from paceline.worker.kernels.triton_products import matrix_product, vector_product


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
    tile_tokens, tile = choice
    if num_tokens == 1:
        vector_product(launch, tile, inputs, layer, norm, out, accumulate)
    else:
        matrix_product(
            launch,
            tile,
            tile_tokens,
            inputs,
            input_scales,
            layer,
            out,
            accumulate,
            tile_tokens < 64 or (tile_tokens == 64 and tile.rows == 64 and tile.num_stages == 5),
        )
    return out


def choose_tile(launch: Launcher, num_tokens: int, layer: Linear, input_bytes: int) -> tuple[int, Tile] | None:
    """How many tokens a program takes, and its tile of the weights; None for the vendor's BLAS, which takes no fp8."""
    architecture, quantized = launch.architecture, layer.scales is not None
    if num_tokens > architecture.fused_linear_rows and not quantized:
        return None
    if num_tokens == 1:
        return 1, _vector_tile(launch, layer)
    if architecture.fused_linear_rows > 1:
        choice = _measured_tile(launch, 1 << (num_tokens - 1).bit_length(), len(layer.weight), quantized)
    else:
        tiles = architecture.expert_tiles
        tile_tokens = min((tokens for tokens in tiles if tokens >= num_tokens), default=max(tiles))
        choice = tile_tokens, tiles[tile_tokens]
    # The depths are for 16 bits. Keeping them in bytes keeps a tile's shared memory.
    itemsize = 1 if layer.fp8_inputs else input_bytes
    return choice and (choice[0], choice[1]._replace(columns=max(16, choice[1].columns * 2 // itemsize)))


def _vector_tile(launch: Launcher, layer: Linear) -> Tile:
    height, depth = layer.weight.shape
    if layer.scales is not None:
        return Tile(4, 2048, 8, 1) if depth >= 2048 else Tile(4, 1024, 4, 1)
    if depth < 2048:
        return Tile(4, 512, 4, 1)
    if height <= 16 * launch.num_compute_units:
        return Tile(2, 2048, 4, 1)
    return Tile(2, 2048, 8, 1) if height > depth else Tile(4, 2048, 8 if depth <= 4096 else 4, 1)


def _measured_tile(launch: Launcher, num_tokens: int, height: int, quantized: bool) -> tuple[int, Tile] | None:
    """Tiles shrink until every compute unit has one."""
    rows_per_unit = height / launch.num_compute_units
    if num_tokens > 64:
        work = rows_per_unit * num_tokens
        return (128, Tile(128, 64, 8, 5)) if work > 8192 else (64, Tile(64, 128, 4, 4))
    tokens = 16 if num_tokens <= 16 else 32 if num_tokens <= 32 else 64
    if rows_per_unit > 32 or (tokens == 64 and quantized):
        return tokens, Tile(64, 128, 4, 5)
    if tokens == 64:
        return None
    return tokens, Tile(32, 256, 4, 5) if rows_per_unit > 16 else Tile(16, 512, 4, 3)
