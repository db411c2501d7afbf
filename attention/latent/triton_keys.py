"""How kernels find keys in a `KeyCache`, and move vectors whose size need not be a power of two."""

import triton
import triton.language as tl

from paceline.attention.latent.layout import KeyCache
from paceline.device.triton_fp8 import widen


@triton.jit
def locate_keys(cache: KeyCache, blocks_ptr: tl.tensor, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    pages = tl.load(blocks_ptr + (positions.to(tl.uint32) // cache.block_size).to(tl.int32), mask=present, other=0)
    return cache.vectors + (pages.to(tl.int64) * cache.page_stride + (positions & (cache.block_size - 1)) * cache.size)


@triton.jit
def load_vectors(
    starts: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[starts, WIDTH], with zeros for what is absent: stale memory may hold NaN, which no weight would cancel."""
    dims = tl.arange(0, WIDTH)[None, :]
    loaded = present[:, None] if SIZE == WIDTH else present[:, None] & (dims < SIZE)
    return widen(tl.load(starts[:, None] + dims, loaded, 0.0), dtype)


@triton.jit
def store_vectors(
    out_ptr: tl.tensor, pairs: tl.tensor, used: tl.tensor, vectors: tl.tensor, SIZE: tl.constexpr
) -> None:
    dims = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(out_ptr + pairs[:, None] * SIZE + dims, vectors, used[:, None] & (dims < SIZE))
