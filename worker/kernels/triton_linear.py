"""A linear layer on the GPU: chooses between Triton's fused products and the vendor's BLAS, and chooses the tiles.

The choice depends only on the architecture and the sizes, so every rank makes it alike, and warm-up meets every case.
"""

from torch import Tensor
from triton import cdiv, next_power_of_2

from paceline.attention.architectures import Tile
from paceline.attention.launcher import Launcher
from paceline.worker.kernels import torch_layers
from paceline.worker.kernels.operands import Linear, Norm, scale_group
from paceline.worker.kernels.triton_pointwise import activate, normalize, quantize
from paceline.worker.kernels.triton_products import Tiling, matrix_product, vector_product

# From small to large. Each has a compute unit to itself, and fills its shared memory with tiles on their way.
_TILINGS = (
    Tiling(8, Tile(16, 512, 4, 6)),
    Tiling(16, Tile(16, 512, 4, 6)),
    Tiling(32, Tile(16, 256, 4, 8)),
    Tiling(16, Tile(64, 128, 4, 8)),
    Tiling(64, Tile(32, 128, 4, 8), tall=False),
    Tiling(32, Tile(64, 128, 4, 5)),
    Tiling(16, Tile(128, 64, 4, 5)),
    Tiling(64, Tile(64, 64, 4, 8), tall=False),
    Tiling(64, Tile(128, 64, 4, 8), tall=False),
    Tiling(128, Tile(128, 64, 8, 6)),
    Tiling(256, Tile(128, 64, 8, 4)),
)
# By tokens, for products with more tiles than there are compute units.
_CROWDED_TILINGS = {
    16: Tiling(16, Tile(64, 128, 4, 5)),
    32: Tiling(32, Tile(64, 128, 4, 4)),
    64: Tiling(64, Tile(128, 128, 4, 4), tall=False),
    128: Tiling(128, Tile(128, 64, 8, 3)),
    256: _TILINGS[-1],
}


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
        choice = _shaped_tile(launch, next_power_of_2(num_tokens), layer)
    else:
        tiles = architecture.expert_tiles
        tile_tokens = min((tokens for tokens in tiles if tokens >= num_tokens), default=max(tiles))
        choice = Tiling(tile_tokens, tiles[tile_tokens], tall=tile_tokens < 64)
    # The depths are for 16 bits. Keeping them in bytes keeps a tile's shared memory.
    itemsize = 1 if layer.fp8_inputs else input_bytes
    return choice and choice._replace(tile=choice.tile._replace(columns=max(16, choice.tile.columns * 2 // itemsize)))


def _vector_tile(launch: Launcher, layer: Linear) -> Tile:
    depth, quantized = layer.weight.shape[1], layer.scales is not None
    if depth <= 1024:
        rows, columns, threads = 8, 1024, 128
    elif depth <= 3072:
        rows, columns, threads = 4, 2048, 128
    elif depth <= 8192:
        rows, columns, threads = 8 if quantized else 4, 2048, 256
    else:
        rows, columns, threads = 4, 2048 if quantized else 4096, 256
    return Tile(rows, columns, threads // max(32, launch.architecture.wave_size), 1)


def _shaped_tile(launch: Launcher, num_tokens: int, layer: Linear) -> Tiling | None:
    """The smallest tile of which no compute unit gets two. `num_tokens` is a power of two."""
    (height, depth), quantized = layer.weight.shape, layer.scales is not None
    # Scales by blocks need a second set of sums, for which the largest tile leaves no registers.
    most_tokens = min(max(16, num_tokens), 128 if scale_group(layer.weight, layer.scales) else 256)
    fitting = [
        each
        for each in _TILINGS
        if each.tokens <= most_tokens
        and (each.tile.rows > 16 or not quantized)
        and cdiv(num_tokens, each.tokens) * cdiv(height, each.tile.rows) <= launch.num_compute_units
    ]
    if not quantized and _blas_is_faster(num_tokens, layer, fitting):
        return None
    choice = fitting[0] if fitting else _CROWDED_TILINGS[most_tokens]
    columns = min(choice.tile.columns, max(64, next_power_of_2(depth + 1) // 8))  # at least four rounds, to overlap
    return choice._replace(tile=choice.tile._replace(columns=columns))


def _blas_is_faster(num_tokens: int, layer: Linear, fitting: list[Tiling]) -> bool:
    """It is better at sheer arithmetic, which a folded activation makes up for only at first."""
    if num_tokens <= 64:
        return False
    if layer.weight.itemsize > 2:  # float32 has no matrix instructions of its precision
        return True
    if layer.activation is not None:
        return not fitting and num_tokens > 128
    return not fitting or (layer.weight.shape[1] >= 2048 and fitting[0].tokens * fitting[0].tile.rows >= 64 * 64)
