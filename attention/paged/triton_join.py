"""Adds to what a chunk's queries have seen so far: another part of their context, and a range of the cache."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.paged.layout import Heads, PagedCache, Part
from paceline.attention.paged.triton_softmax import LOG2_E, attend_range, context_of, loop_settings, normalized
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile, ceil_div
from paceline.device.triton_sync import await_inputs


def join(
    launch: Launcher,
    tile: Tile,
    heads: Heads,
    qkv: Tensor,
    whole: Part,
    part: Part | None,
    cache: PagedCache,
    blocks: Tensor,
    rest: range,
) -> None:
    """Changes `whole`. `blocks` is the chunk's line of the cache's table."""
    launch(
        _join_parts,
        (heads.num_queries, ceil_div(len(qkv), tile.rows)),
        *(qkv, heads, whole, part or whole, cache._replace(vectors=launch.readable(cache.vectors), table=blocks)),
        *(len(qkv), len(whole.attended), int(part is not None), rest.start, rest.stop),
        ROWS=tile.rows,
        **loop_settings(launch.chip, heads, tile),
    )


@triton.jit(do_not_specialize=["num_tokens", "padded_length", "has_part", "begin", "end"])
def _join_parts(
    queries_ptr: tl.tensor,
    heads: Heads,
    whole: Part,
    part: Part,
    cache: PagedCache,
    num_tokens: int,
    padded_length: int,
    has_part: int,
    begin: int,
    end: int,
    QUERY_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SLICES: tl.constexpr,
    SLOW_CASTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    head, tokens, dims = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    used, lines = tokens < num_tokens, head * padded_length + tokens
    cells, filled = (
        (tokens[:, None] * heads.num_queries + head) * heads.size + dims,
        used[:, None] & (dims < heads.size),
    )
    first = tl.load(whole.log_masses + lines, used, 0.0) * LOG2_E
    second = tl.load(part.log_masses + lines, used & (has_part != 0), -float("inf")) * LOG2_E
    peak = tl.maximum(first, second)
    first, second = tl.exp2(first - peak), tl.exp2(second - peak)
    total = tl.load(whole.attended + cells, filled, 0.0) * first[:, None]
    sums = total + tl.load(part.attended + cells, filled, 0.0) * second[:, None], peak, first + second
    if begin < end:
        queries = tl.load(queries_ptr + tokens[:, None] * QUERY_STRIDE + head * heads.size + dims, filled, 0.0)
        context = context_of(cache, heads, 0, head // (heads.num_queries // heads.num_kv))
        sums = attend_range(queries, None, sums, cache, heads, context, begin, end, TILE, True, SLICES, SLOW_CASTS)
    attended, log_masses = normalized(sums, None)
    tl.store(whole.attended + cells, attended, filled)
    tl.store(whole.log_masses + lines, log_masses / LOG2_E, used)
