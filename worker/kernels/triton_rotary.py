"""QK-norm, RoPE and the KV store in one kernel: one program for each token and group of heads."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.batch import Batch, Heads
from paceline.attention.launcher import Launcher
from paceline.attention.triton_fp8 import narrow
from paceline.attention.triton_sync import await_inputs
from paceline.worker import fp8
from paceline.worker.kernels.operands import Norm

_GROUP = 16


def rotate_and_store(
    launch: Launcher,
    qkv: Tensor,
    heads: Heads,
    query_norm: Norm | None,
    key_norm: Norm | None,
    rotations: Tensor | None,
    batch: Batch,
    cache: Tensor,
) -> None:
    launch(
        _rotate_and_store,
        (len(qkv) * triton.cdiv(heads.num_queries + 2 * heads.num_kv, _GROUP),),
        *(qkv, query_norm and query_norm.weight, key_norm and key_norm.weight, rotations),
        *(batch.positions, batch.locations, *launch.readable(cache)),
        EPS=query_norm.eps if query_norm else 0.0,
        LARGEST=fp8.LARGEST.get(cache.dtype, 0.0),
        HEADS=heads.num_queries,
        KV_HEADS=heads.num_kv,
        HALF=heads.size // 2,
        WIDTH=triton.next_power_of_2(heads.size // 2),
        BLOCK=cache.shape[3],
        GROUP=_GROUP,
    )


@triton.jit
def _norm_weights(query_ptr: tl.tensor, key_ptr: tl.tensor, is_query: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query_ptr, mask=present), tl.load(key_ptr, mask=present)).to(tl.float32)


@triton.jit
def _rotate_and_store(
    qkv_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    rotations_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    locations_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    EPS: tl.constexpr,
    LARGEST: tl.constexpr,  # of an fp8 cache
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TOTAL: tl.constexpr = HEADS + 2 * KV_HEADS
    groups: tl.constexpr = (TOTAL + GROUP - 1) // GROUP
    token = (tl.program_id(0) // groups).to(tl.int64)
    heads, dims = tl.program_id(0) % groups * GROUP + tl.arange(0, GROUP)[:, None], tl.arange(0, WIDTH)[None, :]
    is_query, turns, present = heads < HEADS, heads < HEADS + KV_HEADS, dims < HALF
    location = tl.load(locations_ptr + token).to(tl.int64)
    if rotations_ptr is not None:
        angles = rotations_ptr + tl.load(positions_ptr + token) * (2 * HALF) + dims
        cos, sin = tl.load(angles, mask=present), tl.load(angles + HALF, mask=present)
    if query_norm_ptr is not None:
        low_weights = _norm_weights(query_norm_ptr + dims, key_norm_ptr + dims, is_query, present)
        high_weights = _norm_weights(query_norm_ptr + HALF + dims, key_norm_ptr + HALF + dims, is_query, present)
    await_inputs(PDL)
    if location < 0:
        return

    cells, loaded = qkv_ptr + (token * TOTAL + heads) * (2 * HALF) + dims, (heads < TOTAL) & present
    low = tl.load(cells, mask=loaded, other=0.0).to(tl.float32)
    high = tl.load(cells + HALF, mask=loaded, other=0.0).to(tl.float32)
    if query_norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
        low, high = tl.where(turns, low * scale * low_weights, low), tl.where(turns, high * scale * high_weights, high)
    if rotations_ptr is not None:
        low, high = tl.where(turns, low * cos - high * sin, low), tl.where(turns, high * cos + low * sin, high)
    tl.store(cells, low, mask=turns & present)
    tl.store(cells + HALF, high, mask=turns & present)

    if LARGEST > 0:
        low, high = narrow(low, keys_ptr.dtype.element_ty, LARGEST), narrow(high, keys_ptr.dtype.element_ty, LARGEST)
    kv_heads = heads - tl.where(turns, HEADS, HEADS + KV_HEADS)
    offsets = ((location // BLOCK * KV_HEADS + kv_heads) * BLOCK + location % BLOCK) * (2 * HALF) + dims
    is_key, is_value = loaded & turns & ~is_query, loaded & ~turns
    tl.store(keys_ptr + offsets, low, mask=is_key)
    tl.store(keys_ptr + offsets + HALF, high, mask=is_key)
    tl.store(values_ptr + offsets, low, mask=is_value)
    tl.store(values_ptr + offsets + HALF, high, mask=is_value)
