"""The one table of what each chip has and how kernels are launched on it. No other module tests for a chip."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from paceline.device.tiles import Tile, Tiles, Tiling

Backend = Literal["triton", "sdpa", "reference"]
KIB = 1024
_INDEX_TILE = Tile(0, 64, 4, 1)


class LinkFault(NamedTuple):
    """A reported failure of collectives between several GPUs of one kind."""

    rocm: str  # the release, or its leading numbers
    symptom: str
    remedy: str
    cured_by: str | None = None  # a variable which, set to 1, avoids it


class Products(NamedTuple):
    """Triton's matrix products on a chip where they beat the vendor's BLAS for more than one token."""

    tilings: tuple[Tiling, ...]  # from small to large; each has a compute unit to itself
    crowded: Mapping[int, Tiling]  # by tokens, for products with more tiles than there are compute units
    most_tokens: int  # beyond this the BLAS takes all that it can
    always_faster_tokens: int  # up to here it takes nothing
    activated_tokens: int  # up to here a folded activation makes up for crowding
    blas_depth: int  # from this many inputs on, it beats the tiles that have at least `blas_tile_sums` sums
    blas_tile_sums: int
    split_depth: int  # from this many inputs on, a product with few outputs takes a crowded tiling, and is split


class DeltaTiles(NamedTuple):
    """Of the gated delta net's kernels. A size that a kernel does not use is 0."""

    recur: Tile  # rows of a head's matrix
    convolve: Tile  # tokens
    solve: Tile
    scan: Tile  # rows of a head's matrix, by the tokens of a chunk


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str
    target: Literal["hip", "cuda", "cpu"]
    wave_size: int
    shared_bytes: int
    matrix_instruction: str | None
    dtype: torch.dtype  # what "auto" means; bfloat16 yields to a float16 checkpoint
    fp8: torch.dtype | None = None  # the format that the hardware multiplies
    pairs_bfloat16: bool = False  # one instruction computes two such numbers, as on every chip it does two of float16
    slow_bfloat16_casts: bool = False  # Triton rounds to it in software
    doubles_operands: bool = False  # both halves of a wave hold all that a matrix instruction multiplies
    async_products: bool = False  # a large matrix instruction goes on reading its registers after it is issued
    slow_fp8_casts: bool = False  # Triton converts that format in software, at several times the cost of our shifts
    prefill: Backend = "triton"
    decode: Backend = "triton"
    reason: str
    dense_prefill: bool = False  # long chunks of prompts go to cuDNN
    dependent_launch: bool = False
    inline_ptx: bool = False
    # Attention's tiles go by the bytes of one head's vector: 256 is head size 128 in 16 bits.
    prefill_tiles: Tiles
    fp8_prefill_tiles: Tiles = field(default_factory=dict)  # in their place, over an 8-bit cache
    shared_tiles: Tiles = field(default_factory=dict)  # in their place, over a prefix that decoding rows share
    decode_tiles: Tiles
    few_rows_decode_tiles: Tiles = field(default_factory=dict)  # in their place, when all programs run at once
    decode_programs_per_unit: int = 4  # contexts are cut to supply each compute unit with about this many
    latent_tiles: Tiles  # by the pairs of a token and a head that can share their keys
    expanded_tiles: Tiles  # for latent attention over expanded keys, by the bytes of a head's value
    widest_head: int = 256  # of a wider one, each warp takes a slice
    index_tile: Tile = _INDEX_TILE  # its columns are the keys that the sparse indexer scores at once
    # One token times a matrix, by the number of inputs.
    vector_tiles: Tiles
    narrow_vector_tiles: Tiles  # for weights of under 16 bits
    product_tiles: Tiles  # several tokens times a matrix, by their number, on a chip without `products`
    most_plain_tokens: int = 1  # on such a chip, the BLAS takes a matrix of 16 or 32 bits with more than these
    products: Products | None = None
    busy_warps: int = 16  # a product is split by its inputs until each compute unit has about this many
    # By how many tokens are multiplied at once.
    expert_tiles: Tiles
    packed_tiles: Tiles  # likewise, for matrices and experts whose weights are packed into words
    packed_expert_tiles: Tiles = field(default_factory=dict)  # in their place, for the experts of several tokens
    most_packed_tokens: int = 256  # with more, such a matrix is widened for the BLAS
    most_packed_pairs: float = math.inf  # with more tokens for each expert, they are widened too
    delta_tiles: DeltaTiles
    blas: str | None = None  # as `torch.backends.cuda.preferred_blas_library` names it; None leaves it to torch
    environment: Mapping[str, str] = field(default_factory=dict)
    pcie_only: bool = False  # its cards have no direct links to each other
    link_faults: tuple[LinkFault, ...] = ()

    def num_slices(self, head_width: int, tile: Tile) -> int:
        return min(tile.num_warps, head_width // 16) if head_width > self.widest_head else 1


def _vector_tiles(wave_size: int, narrow: bool) -> Tiles:
    few, many = 128 // wave_size, 256 // wave_size
    shallow = {1024: Tile(8, 1024, few, 1), 3072: Tile(4, 2048, few, 1)}
    if narrow:
        return shallow | {8192: Tile(8, 2048, many, 1), 16384: Tile(4, 2048, many, 1)}
    deep = {8192: Tile(4, 1024, few, 1), 16384: Tile(4, 4096, many, 1), 32768: Tile(2, 2048, few, 1)}
    return shallow | {4096: Tile(4, 2048, many, 1)} | deep


# Each tiling fills its compute unit's shared memory with tiles on their way.
_HOPPER_PRODUCTS = Products(
    tilings=(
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
    ),
    crowded={
        16: Tiling(16, Tile(64, 128, 4, 5)),
        32: Tiling(32, Tile(64, 128, 4, 4)),
        64: Tiling(64, Tile(128, 128, 4, 4), tall=False),
        128: Tiling(128, Tile(128, 64, 8, 5)),
        256: Tiling(256, Tile(128, 64, 8, 4)),
    },
    most_tokens=256,
    always_faster_tokens=64,
    activated_tokens=128,
    blas_depth=2048,
    blas_tile_sums=64 * 64,
    split_depth=4096,
)

_CDNA2 = Chip(
    name="gfx90a",
    target="hip",
    wave_size=64,
    shared_bytes=64 * KIB,
    matrix_instruction="mfma",
    dtype=torch.bfloat16,
    slow_bfloat16_casts=True,
    reason="MFMA runs the paged kernels",
    # Chosen to need at most 256 registers with Triton 3.7, which leaves room for a second wave on each SIMD.
    prefill_tiles={
        128: Tile(128, 64, 4, 1),
        256: Tile(128, 32, 4, 1),
        512: Tile(64, 16, 4, 1),
        1024: Tile(32, 16, 4, 1),
    },
    decode_tiles={256: Tile(16, 64, 4, 1), 512: Tile(16, 32, 4, 1), 1024: Tile(16, 16, 4, 1)},
    latent_tiles={16: Tile(16, 32, 4, 1), 32: Tile(32, 16, 4, 1)},
    expanded_tiles={256: Tile(128, 32, 4, 1), 512: Tile(64, 16, 4, 1), 1024: Tile(16, 16, 4, 1)},
    vector_tiles=_vector_tiles(64, narrow=False),
    narrow_vector_tiles=_vector_tiles(64, narrow=True),
    product_tiles={16: Tile(64, 128, 4, 2), 64: Tile(128, 64, 4, 2), 128: Tile(128, 64, 8, 2)},
    expert_tiles={16: Tile(64, 128, 4, 2), 64: Tile(128, 64, 4, 2), 128: Tile(128, 64, 8, 2)},
    packed_tiles={16: Tile(32, 256, 2, 2), 64: Tile(64, 128, 4, 2), 128: Tile(128, 64, 8, 2)},
    delta_tiles=DeltaTiles(Tile(32, 0, 4, 1), Tile(32, 0, 4, 1), Tile(0, 0, 4, 1), Tile(64, 32, 4, 1)),
    environment={"HIP_FORCE_DEV_KERNARG": "1"},
)
_CDNA3 = replace(
    _CDNA2,
    name="gfx942",
    fp8=torch.float8_e4m3fnuz,
    blas="hipblaslt",
    environment={**_CDNA2.environment, "HSA_NO_SCRATCH_RECLAIM": "1"},
)
_CDNA4 = replace(_CDNA3, name="gfx950", shared_bytes=160 * KIB, fp8=torch.float8_e4m3fn, slow_bfloat16_casts=False)
_RDNA3 = Chip(
    name="gfx1100",
    target="hip",
    wave_size=32,
    shared_bytes=64 * KIB,
    matrix_instruction="wmma",
    dtype=torch.bfloat16,
    slow_bfloat16_casts=True,
    reason="WMMA runs the paged kernels",
    pcie_only=True,
    doubles_operands=True,
    # Its WMMA holds each operand twice, so wide heads fit into 256 registers only when spread over many warps.
    prefill_tiles={128: Tile(64, 32, 4, 1), 256: Tile(64, 16, 8, 1), 1024: Tile(16, 16, 16, 1)},
    fp8_prefill_tiles={
        128: Tile(64, 32, 4, 1),
        256: Tile(64, 16, 8, 1),
        512: Tile(16, 16, 8, 1),
        1024: Tile(16, 16, 16, 1),
    },
    decode_tiles={128: Tile(16, 64, 4, 1), 256: Tile(16, 32, 4, 1), 1024: Tile(16, 16, 16, 1)},
    latent_tiles={16: Tile(16, 16, 16, 1)},
    expanded_tiles={256: Tile(64, 16, 8, 1), 1024: Tile(16, 16, 16, 2)},
    vector_tiles=_vector_tiles(32, narrow=False),
    narrow_vector_tiles=_vector_tiles(32, narrow=True),
    product_tiles={16: Tile(64, 64, 4, 2), 64: Tile(64, 32, 4, 2)},
    expert_tiles={16: Tile(64, 64, 4, 2), 64: Tile(64, 32, 4, 2)},
    packed_tiles={16: Tile(64, 128, 4, 2), 64: Tile(64, 64, 8, 2)},
    delta_tiles=DeltaTiles(Tile(32, 0, 4, 1), Tile(16, 0, 4, 1), Tile(0, 0, 4, 1), Tile(16, 16, 8, 1)),
)
_RDNA4 = replace(
    _RDNA3,
    name="gfx1200",
    doubles_operands=False,
    fp8_prefill_tiles={},
    fp8=torch.float8_e4m3fn,
    slow_fp8_casts=True,
    latent_tiles={16: Tile(16, 16, 8, 1)},
    expanded_tiles={256: Tile(64, 32, 4, 1), 512: Tile(64, 16, 8, 1), 1024: Tile(16, 16, 8, 1)},
    prefill_tiles={256: Tile(64, 32, 4, 1), 512: Tile(64, 16, 8, 1), 1024: Tile(16, 16, 8, 1)},
    decode_tiles={256: Tile(16, 64, 4, 1), 512: Tile(16, 32, 4, 1), 1024: Tile(16, 16, 8, 1)},
)
_RDNA2 = replace(
    _RDNA3,
    name="gfx1030",
    matrix_instruction=None,
    doubles_operands=False,
    dtype=torch.float16,
    product_tiles={16: Tile(32, 32, 4, 1), 64: Tile(64, 16, 8, 1)},
    expert_tiles={16: Tile(32, 32, 4, 1), 64: Tile(64, 16, 8, 1)},
    packed_tiles={2: Tile(64, 128, 4, 1), 16: Tile(64, 32, 4, 1)},
    most_packed_tokens=32,
    index_tile=Tile(0, 16, 8, 1),
    latent_tiles={4: Tile(4, 16, 16, 1)},
    expanded_tiles={1024: Tile(32, 16, 16, 1)},
    decode_tiles={256: Tile(4, 32, 4, 1), 1024: Tile(4, 16, 8, 1)},  # with no matrix instructions, rows need no padding
    shared_tiles={256: Tile(32, 16, 8, 1), 1024: Tile(16, 16, 16, 1)},
    prefill="sdpa",
    reason="with no matrix instructions, prefill is left to rocBLAS",
)
_AMPERE = Chip(
    name="sm80",
    target="cuda",
    wave_size=32,
    shared_bytes=99 * KIB,  # of the smaller chips that share this entry; the A100 has 163
    matrix_instruction="mma",
    dtype=torch.bfloat16,
    reason="tensor cores run the paged kernels",
    pairs_bfloat16=True,
    inline_ptx=True,
    widest_head=512,
    prefill_tiles={256: Tile(64, 64, 4, 2), 512: Tile(64, 32, 8, 2), 1024: Tile(16, 16, 4, 1)},
    decode_tiles={256: Tile(16, 32, 2, 3), 512: Tile(16, 32, 4, 2), 1024: Tile(16, 16, 4, 1)},
    latent_tiles={16: Tile(16, 32, 4, 2)},  # 32 rows of float32 overfill the shared memory
    expanded_tiles={256: Tile(64, 64, 4, 2), 512: Tile(64, 32, 8, 2), 1024: Tile(16, 16, 4, 1)},
    vector_tiles=_vector_tiles(32, narrow=False),
    narrow_vector_tiles=_vector_tiles(32, narrow=True),
    product_tiles={16: Tile(32, 256, 2, 4), 64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3)},
    expert_tiles={16: Tile(32, 256, 2, 4), 64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3)},
    packed_tiles={16: Tile(32, 512, 4, 3), 64: Tile(64, 128, 4, 3), 128: Tile(128, 64, 8, 3)},
    delta_tiles=DeltaTiles(Tile(32, 0, 4, 1), Tile(16, 0, 4, 1), Tile(0, 0, 4, 1), Tile(64, 32, 4, 2)),
)
_HOPPER = replace(
    _AMPERE,
    name="sm90",
    shared_bytes=227 * KIB,
    fp8=torch.float8_e4m3fn,
    reason="tensor cores run the paged kernels, and cuDNN is faster on long prompts",
    async_products=True,
    dense_prefill=True,
    dependent_launch=True,
    prefill_tiles={
        128: Tile(64, 64, 4, 2),
        256: Tile(64, 64, 4, 5),  # the pages' numbers take about half of the stages
        512: Tile(128, 64, 8, 2),
        1024: Tile(64, 32, 8, 2),
        2048: Tile(16, 16, 4, 1),
    },
    decode_tiles={128: Tile(16, 128, 4, 3), 256: Tile(16, 64, 2, 5), 512: Tile(16, 32, 4, 3), 1024: Tile(16, 32, 4, 2)},
    few_rows_decode_tiles={256: Tile(16, 128, 4, 2), 512: Tile(16, 64, 4, 2), 1024: Tile(16, 32, 8, 3)},
    latent_tiles={16: Tile(16, 32, 4, 3), 32: Tile(32, 32, 4, 2), 64: Tile(64, 32, 8, 3)},
    expanded_tiles={256: Tile(128, 64, 8, 3), 512: Tile(128, 64, 8, 2), 1024: Tile(16, 16, 4, 1)},
    decode_programs_per_unit=2,
    products=_HOPPER_PRODUCTS,
    expert_tiles={16: Tile(32, 256, 2, 4), 64: Tile(128, 64, 4, 4), 128: Tile(256, 64, 8, 4)},
    packed_tiles={
        8: Tile(32, 1024, 4, 3),
        32: Tile(64, 128, 4, 5),
        64: Tile(128, 128, 8, 4),
        128: Tile(128, 128, 8, 3),
    },
    packed_expert_tiles={
        8: Tile(64, 128, 4, 4),
        32: Tile(64, 128, 4, 5),
        64: Tile(128, 64, 4, 4),
        128: Tile(128, 64, 4, 4),  # two fit a compute unit, so that one multiplies while the other decodes
    },
    most_packed_pairs=512,
    delta_tiles=DeltaTiles(Tile(16, 0, 2, 1), Tile(8, 0, 1, 1), Tile(0, 0, 4, 1), Tile(64, 64, 4, 2)),
)
CPU = Chip(
    name="cpu",
    target="cpu",
    wave_size=1,
    shared_bytes=0,
    matrix_instruction=None,
    dtype=torch.float32,
    prefill="sdpa",
    decode="sdpa",
    reason="Triton compiles no CPU code",
    # For Triton's interpreter, whose cost is per operation rather than per element.
    prefill_tiles={1024: Tile(32, 32, 1, 1)},
    decode_tiles={1024: Tile(16, 32, 1, 1)},
    latent_tiles={16: Tile(16, 64, 1, 1), 128: Tile(128, 64, 1, 1)},
    expanded_tiles={1024: Tile(32, 32, 1, 1)},
    vector_tiles={1024: Tile(128, 1024, 1, 1)},
    narrow_vector_tiles={1024: Tile(128, 1024, 1, 1)},
    product_tiles={16: Tile(128, 128, 1, 1), 64: Tile(128, 128, 1, 1)},
    expert_tiles={16: Tile(128, 128, 1, 1), 64: Tile(128, 128, 1, 1)},
    packed_tiles={4: Tile(16, 256, 2, 1), 16: Tile(128, 256, 1, 1), 64: Tile(128, 64, 1, 1)},
    packed_expert_tiles={16: Tile(128, 256, 1, 1), 64: Tile(128, 64, 1, 1)},
    most_packed_tokens=128,
    delta_tiles=DeltaTiles(Tile(128, 0, 1, 1), Tile(32, 0, 1, 1), Tile(0, 0, 1, 1), Tile(128, 32, 1, 1)),
)

CHIPS = {
    entry.name: entry
    for entry in (
        _CDNA2,
        _CDNA3,
        _CDNA4,
        replace(_RDNA3, link_faults=(LinkFault("7.2.1", "collectives fail", "use another release of ROCm"),)),
        replace(_RDNA3, name="gfx1101"),
        replace(_RDNA3, name="gfx1151"),
        _RDNA4,
        replace(
            _RDNA4,
            name="gfx1201",
            link_faults=(
                LinkFault("7.2", "the first collective deadlocks", "use ROCm 7.1.1, which was reported to work"),
                LinkFault("10.0", "the host hangs", "set NCCL_P2P_DISABLE=1", cured_by="NCCL_P2P_DISABLE"),
            ),
        ),
        _RDNA2,
        _AMPERE,
        _HOPPER,
        CPU,
    )
}
# The safe entry of each family, by the longest matching start of a chip's name.
_FAMILIES = {"gfx9": _CDNA2, "gfx11": _RDNA3, "gfx12": _RDNA3, "gfx": _RDNA2, "sm": _AMPERE}


def lookup(reported: str) -> Chip:
    """`reported` is a `gcnArchName`, with or without its feature flags, or "sm" and a compute capability."""
    name = reported.split(":")[0]
    if name in CHIPS:
        return CHIPS[name]
    family = _FAMILIES[max((start for start in _FAMILIES if name.startswith(start)), key=len, default="gfx")]
    return replace(family, name=name)


def torch_build() -> tuple[str, str | None]:
    """The target that torch was built for, and the release of ROCm or CUDA that it was built with."""
    if torch.version.hip:  # of HIP's version, only the first two numbers are ROCm's
        return "hip", getattr(torch.version, "rocm", None) or ".".join(torch.version.hip.split(".")[:2])
    return ("cuda", torch.version.cuda) if torch.version.cuda else ("cpu", None)


def collective_library() -> str:
    """The name to show for it. torch calls both "nccl"."""
    return "RCCL" if torch.version.hip else "NCCL"


def detect(device: torch.device) -> Chip:
    if device.type == "cpu":
        return CPU
    properties = torch.cuda.get_device_properties(device)
    # On ROCm the capability number misleads: gfx90a reads as 9.0, like Hopper.
    return lookup(properties.gcnArchName if torch.version.hip else f"sm{properties.major}{properties.minor}")
