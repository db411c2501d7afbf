"""Joins what a token got from each span of its context, in a fixed order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.paged.triton_softmax import empty_sums
from paceline.attention.paged.triton_work_lists import MERGE_FIRST_SPAN, MERGE_NUM_SPANS, MERGE_TOKEN, MERGE_WIDTH
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div, power_of_2
from paceline.device.triton_sync import await_inputs

PIECE_FIRST, PIECE_COUNT, PIECE_WIDTH = map(tl.constexpr, range(3))


class Partials(NamedTuple):
    """float32, for each span and query head."""

    attended: Tensor
    log_masses: Tensor  # in base 2
    pieces: Tensor | None = None  # of a shared prefix: for each token, which spans are its own

    @classmethod
    def allocate(cls, num_spans: int, out: Tensor) -> "Partials":
        shape = (num_spans, *out.shape[1:])
        return cls(out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:2], dtype=torch.float32))


def merge_spans(
    launch: Launcher, merges: Tensor, num_merges: int, partials: Partials, out: Tensor, shared: Partials | None = None
) -> None:
    """`out` is [tokens, heads, size]. Few tokens have many spans each, but with `shared` ones many tokens have few."""
    _, num_heads, size = out.shape
    width = max(16, power_of_2(size))
    lines = min(32, 8192 // width)
    together = 1 if shared is None else lines // 8
    launch(
        _merge_spans,
        (num_merges, ceil_div(num_heads, together)),
        *(merges, partials, shared, out),
        HEADS=num_heads,
        SIZE=size,
        WIDTH=width,
        TOGETHER=together,
        CHUNK=lines if shared is None else 4,
        num_warps=4,
    )


@triton.jit
def _merge_spans(
    merges_ptr: tl.tensor,
    partials: Partials,
    shared: Partials,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,  # heads of one program
    CHUNK: tl.constexpr,  # spans of one round
    PDL: tl.constexpr,
) -> None:
    entry = merges_ptr + tl.program_id(0) * MERGE_WIDTH
    token, first = tl.load(entry + MERGE_TOKEN), tl.load(entry + MERGE_FIRST_SPAN)
    count = tl.load(entry + MERGE_NUM_SPANS)
    await_inputs(PDL)
    if count == 0:
        return
    heads, dims = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER), tl.arange(0, WIDTH)[None, :]
    sums = empty_sums(TOGETHER, WIDTH)
    if shared is not None:
        piece = shared.pieces + token * PIECE_WIDTH
        first_shared, num_shared = tl.load(piece + PIECE_FIRST), tl.load(piece + PIECE_COUNT)
        sums = _absorb(sums, shared, first_shared, num_shared, heads, HEADS, SIZE, CHUNK)
    total, _, mass = _absorb(sums, partials, first, count, heads, HEADS, SIZE, CHUNK)
    cells = (token * HEADS + heads)[:, None] * SIZE + dims
    tl.store(out_ptr + cells, total / mass[:, None], mask=(heads < HEADS)[:, None] & (dims < SIZE))


@triton.jit
def _absorb(
    sums: tl.tuple,
    partials: Partials,
    first: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    total, peak, mass = sums
    dims = tl.arange(0, total.shape[1])[None, None, :]
    for start in range(0, count, CHUNK):
        spans = start + tl.arange(0, CHUNK)[None, :]
        cells, present = (first + spans) * HEADS + tl.minimum(heads, HEADS - 1)[:, None], spans < count
        log_masses = tl.load(partials.log_masses + cells, mask=present, other=-float("inf"))
        loaded = present[:, :, None] & (dims < SIZE)
        attended = tl.load(partials.attended + cells[:, :, None] * SIZE + dims, mask=loaded, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_masses, 1))
        weights, decay = tl.exp2(log_masses - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay[:, None] + tl.sum(attended * weights[:, :, None], 1)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    return total, peak, mass
