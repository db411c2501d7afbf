"""One program for each tile of queries and head. A key is multiplied in up to three parts, so that none is padded."""

from typing import NamedTuple

import triton
import triton.language as tl

from paceline.attention.latent.contexts import Contexts
from paceline.attention.latent.expanded import Expanded, Seen
from paceline.attention.latent.layout import HeadQueries, LatentHeads
from paceline.attention.latent.triton_keys import load_vectors, store_vectors
from paceline.attention.paged.triton_softmax import LOG2_E, NO_SCORE, normalized, weighed
from paceline.attention.paged.triton_work_lists import TILE_LENGTH, TILE_POSITION, TILE_TOKEN, TILE_WIDTH
from paceline.attention.paged.work_lists import WorkLists
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div, power_of_2, tile_for
from paceline.device.triton_bfloat16 import narrowed
from paceline.device.triton_slices import add_products
from paceline.device.triton_sync import await_inputs


class _Widths(NamedTuple):
    rows: int
    keys: int  # in one round
    front: int  # of the resting part, whose remainder is the back
    back: int
    rope: int
    value: int
    slow_casts: bool


def attend_piece(
    launch: Launcher,
    heads: LatentHeads,
    queries: HeadQueries,
    piece: Expanded,
    places: range,
    contexts: Contexts,
    lists: WorkLists,
    seen: Seen,
) -> None:
    tile = tile_for(launch.chip.expanded_tiles, heads.value_size * piece.keys.itemsize)
    num_keys = max(16, tile.columns * 2 // piece.keys.itemsize)  # which keeps a tile's shared memory
    front = max(16, power_of_2(heads.resting_size + 1) // 2)
    sizes = (heads.resting_size - front, heads.rope_size, heads.value_size)
    back, rope, value = (max(16, power_of_2(size)) if size > 0 else 0 for size in sizes)
    launch(
        _expanded_tiles,
        (sum(ceil_div(row.length, tile.rows) for row in contexts.prefills), heads.num_queries),
        *(heads, queries, piece, contexts.offsets_by_token, lists, seen, places.start, places.stop),
        _Widths(tile.rows, num_keys, front, back, rope, value, launch.chip.slow_bfloat16_casts),
        TOKEN_STRIDE=queries.resting.stride(0),
        HEAD_STRIDE=queries.resting.stride(1),
        tile=tile,
    )


@triton.jit
def _load_parts(
    resting: tl.tensor, turned: tl.tensor, present: tl.tensor, heads: LatentHeads, widths: _Widths
) -> tl.tuple:
    """Of queries or of keys, from where each begins."""
    dtype: tl.constexpr = resting.dtype.element_ty
    front = load_vectors(resting, present, min(heads.resting_size, widths.front), widths.front, dtype)
    rope = load_vectors(turned, present, heads.rope_size, widths.rope, dtype)
    if widths.back > 0:
        back = load_vectors(resting + widths.front, present, heads.resting_size - widths.front, widths.back, dtype)
    return (front, back, rope) if widths.back > 0 else (front, rope)


@triton.jit
def _attend_places(
    queries: tl.tuple,
    own_places: tl.tensor,  # [rows]; None if all see the whole range, which is then a whole number of rounds
    sums: tl.tuple,
    heads: LatentHeads,
    piece: Expanded,
    widths: _Widths,
    begin: tl.tensor,
    end: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Places count from the piece's first."""
    SIZE: tl.constexpr = heads.resting_size + heads.value_size
    dtype: tl.constexpr = queries[0].dtype
    total, peak, mass = sums
    for start in range(begin, end, widths.keys):
        places = start + tl.arange(0, widths.keys)
        present = tl.full([widths.keys], 1, tl.int1) if own_places is None else places < end
        resting = piece.by_head + (places.to(tl.int64) * heads.num_queries + tl.program_id(1)) * SIZE
        turned = piece.keys + places * (heads.latent_size + heads.rope_size) + heads.latent_size
        keys = _load_parts(resting, turned, present, heads, widths)
        scores = add_products(queries[0], keys[0], None)
        for part in tl.static_range(1, len(keys)):
            scores = add_products(queries[part], keys[part], scores)
        if own_places is not None:
            scores = tl.where(present[None, :] & (places[None, :] <= own_places[:, None]), scores, -float("inf"))
        weights, decay, peak, mass = weighed(scores, heads.scale, peak, mass)
        values = load_vectors(resting + heads.resting_size, present, heads.value_size, widths.value, dtype)
        weights = narrowed(weights, dtype) if widths.slow_casts else weights.to(dtype)
        total = tl.dot(weights, values, total * decay[:, None], input_precision="ieee")
    return total, peak, mass


@triton.jit(do_not_specialize=["begin", "end"])
def _expanded_tiles(
    heads: LatentHeads,
    queries: HeadQueries,
    piece: Expanded,
    offsets_ptr: tl.tensor,
    lists: WorkLists,
    seen: Seen,
    begin: int,
    end: int,
    widths: _Widths,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Neighbours have the same head, and so find its keys cached."""
    await_inputs(PDL)
    if tl.program_id(0) >= tl.load(lists.num_tiles):
        return
    entry = lists.tiles + tl.program_id(0) * TILE_WIDTH
    token, length = tl.load(entry + TILE_TOKEN), tl.load(entry + TILE_LENGTH)
    offset = tl.load(offsets_ptr + token) - begin
    own = offset + tl.load(entry + TILE_POSITION)
    first, last = tl.maximum(offset, 0), tl.minimum(own + length, end - begin)
    if first >= last:
        return
    head, rows = tl.program_id(1), tl.arange(0, widths.rows)
    tokens, used = token.to(tl.int64) + rows, rows < length
    pairs, resumed = tokens * heads.num_queries + head, used & (offset < 0)
    resting = queries.resting + tokens * TOKEN_STRIDE + head * HEAD_STRIDE
    parts = _load_parts(resting, queries.turned + pairs * heads.rope_size, used, heads, widths)
    total = load_vectors(seen.attended + pairs * heads.value_size, resumed, heads.value_size, widths.value, tl.float32)
    sums = total, tl.load(seen.log_masses + pairs, resumed, NO_SCORE) * LOG2_E, resumed.to(tl.float32)
    edge = first + tl.maximum(tl.minimum(own, last) - first, 0) // widths.keys * widths.keys
    sums = _attend_places(parts, None, sums, heads, piece, widths, first, edge)
    attended, log_masses = normalized(_attend_places(parts, own + rows, sums, heads, piece, widths, edge, last), None)
    store_vectors(seen.attended, pairs, used, attended, heads.value_size)
    tl.store(seen.log_masses + pairs, log_masses / LOG2_E, used)
