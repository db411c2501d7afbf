"""A program's rows are pairs of a token and a head, all of one request, so that they read each key once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.latent.attend import Work
from paceline.attention.latent.layout import KeyCache, LatentHeads, Queries
from paceline.attention.latent.triton_keys import load_vectors, locate_keys, store_vectors
from paceline.attention.paged import triton_work_lists as columns
from paceline.attention.paged.triton_merge import Partials, merge_spans
from paceline.attention.paged.triton_softmax import empty_sums, normalized, weighed
from paceline.attention.paged.work_lists import WorkLists
from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div, power_of_2, tile_for
from paceline.device.triton_slices import mixed, products, rejoined, sliced
from paceline.device.triton_sync import await_inputs

_MOST_TILES = 4096  # programs loop over any excess


class _Widths(NamedTuple):
    rows: int
    keys: int  # in one round
    latent: int
    rope: int
    slices: int  # of the latent vector


def attend(
    launch: Launcher,
    heads: LatentHeads,
    queries: Queries,
    cache: KeyCache,
    batch: Batch,
    work: Work,
    selected: Tensor | None,
) -> Tensor:
    (partition, lists), shape, tiles = work, batch.shape, launch.chip.latent_tiles
    out, cache = torch.empty_like(queries.latent), cache._replace(vectors=launch.readable(cache.vectors))
    latent, rope = (max(16, power_of_2(size)) for size in (heads.latent_size, heads.rope_size))
    operands = (heads, queries, cache, selected, lists, out, cache.table.stride(0))
    if num_tokens := shape.num_decode_tokens:
        tile, num_spans = tile_for(tiles, heads.num_queries), partition.max_spans(num_tokens)
        widths = _Widths(
            tile.rows, max(16, tile.columns * 2 // out.itemsize), latent, rope, launch.chip.num_slices(latent, tile)
        )
        partials = Partials.allocate(num_spans, out)
        launch(
            _latent_spans, (ceil_div(heads.num_queries, tile.rows), num_spans), *operands, widths, partials, tile=tile
        )
        merge_spans(launch, lists.merges, partition.max_merges(num_tokens), partials, out)
    if shape.has_prefills:
        tile = tile_for(tiles, num_pairs := partition.tile_tokens * heads.num_queries)
        widths = _Widths(
            tile.rows, max(16, tile.columns * 2 // out.itemsize), latent, rope, launch.chip.num_slices(latent, tile)
        )
        num_tiles = ceil_div(shape.num_tokens, partition.tile_tokens) + len(shape.prefills)
        launch(
            _latent_tiles, (ceil_div(num_pairs, tile.rows), min(num_tiles, _MOST_TILES)), *operands, widths, tile=tile
        )
    return out


@triton.jit
def _attend_pairs(
    heads: LatentHeads,
    queries: Queries,
    cache: KeyCache,
    widths: _Widths,
    pairs: tl.tensor,  # [rows], each token * heads + head
    used: tl.tensor,
    own_positions: tl.tensor,  # [rows]; None if all see the whole range
    blocks_ptr: tl.tensor,
    selected_ptr: tl.tensor,  # of the one token; the range then counts, in a ring, the positions listed there
    begin: tl.tensor,
    end: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """As `normalized` gives them."""
    latent_starts = queries.latent + pairs * heads.latent_size
    dtype: tl.constexpr = latent_starts.dtype.element_ty
    turned = load_vectors(queries.turned + pairs * heads.rope_size, used, heads.rope_size, widths.rope, dtype)
    latent = sliced(load_vectors(latent_starts, used, heads.latent_size, widths.latent, dtype), widths.slices)
    total, peak, mass = empty_sums(widths.rows, widths.latent)
    total = sliced(total, widths.slices)
    for start in range(begin, end, widths.keys):
        positions = start + tl.arange(0, widths.keys)
        present = positions < end
        visible = present[None, :] if own_positions is None else positions[None, :] <= own_positions[:, None]
        if selected_ptr is not None:
            positions = tl.load(selected_ptr + positions % heads.num_selected, present, 0)
        starts = locate_keys(cache, blocks_ptr, positions, present)
        keys = load_vectors(starts + heads.latent_size, present, heads.rope_size, widths.rope, dtype)
        values = sliced(load_vectors(starts, present, heads.latent_size, widths.latent, dtype), widths.slices)
        scores = products(latent, values) + products(turned, keys)
        weights, decay, peak, mass = weighed(tl.where(visible, scores, -float("inf")), heads.scale, peak, mass)
        total = mixed(weights.to(dtype), values, total * decay[:, None])
    return normalized((rejoined(total), peak, mass), None)


@triton.jit(do_not_specialize=["table_stride"])
def _latent_spans(
    heads: LatentHeads,
    queries: Queries,
    cache: KeyCache,
    selected_ptr: tl.tensor,
    lists: WorkLists,
    out_ptr: tl.tensor,
    table_stride: int,
    widths: _Widths,
    partials: Partials,
    PDL: tl.constexpr,
) -> None:
    """Some heads of a decoding token, over one span of its context."""
    await_inputs(PDL)
    span = tl.program_id(1).to(tl.int64)
    entry = lists.spans + span * columns.SPAN_WIDTH
    token, slot = tl.load(entry + columns.SPAN_TOKEN).to(tl.int64), tl.load(entry + columns.SPAN_SLOT)
    begin, end = tl.load(entry + columns.SPAN_BEGIN), tl.load(entry + columns.SPAN_END)
    if end == 0:
        return
    own = tl.program_id(0) * widths.rows + tl.arange(0, widths.rows)
    pairs, used, blocks_ptr = (
        token * heads.num_queries + own,
        own < heads.num_queries,
        cache.table + slot * table_stride,
    )
    listed = None if selected_ptr is None else selected_ptr + token * heads.num_selected
    attended, log_masses = _attend_pairs(
        heads, queries, cache, widths, pairs, used, None, blocks_ptr, listed, begin, end
    )
    if tl.load(entry + columns.SPAN_IS_WHOLE) != 0:
        store_vectors(out_ptr, pairs, used, attended, heads.latent_size)
    else:
        store_vectors(partials.attended, span * heads.num_queries + own, used, attended, heads.latent_size)
        tl.store(partials.log_masses + span * heads.num_queries + own, log_masses, used)


@triton.jit(do_not_specialize=["table_stride"])
def _latent_tiles(
    heads: LatentHeads,
    queries: Queries,
    cache: KeyCache,
    selected_ptr: tl.tensor,
    lists: WorkLists,
    out_ptr: tl.tensor,
    table_stride: int,
    widths: _Widths,
    PDL: tl.constexpr,
) -> None:
    """Some pairs of a run of a prompt's tokens. With a selection, a run is one token."""
    await_inputs(PDL)
    first_pair = tl.program_id(0) * widths.rows
    nth = first_pair + tl.arange(0, widths.rows)
    for index in range(tl.program_id(1), tl.load(lists.num_tiles), tl.num_programs(1)):
        entry = lists.tiles + index * columns.TILE_WIDTH
        token, slot = tl.load(entry + columns.TILE_TOKEN).to(tl.int64), tl.load(entry + columns.TILE_SLOT)
        position, length = tl.load(entry + columns.TILE_POSITION), tl.load(entry + columns.TILE_LENGTH)
        pairs, used = token * heads.num_queries + nth, nth < length * heads.num_queries
        end = position + tl.minimum(length, tl.cdiv(first_pair + widths.rows, heads.num_queries))
        begin = 0 if selected_ptr is None else tl.maximum(end - heads.num_selected, 0)
        listed = None if selected_ptr is None else selected_ptr + token * heads.num_selected
        own_positions, blocks_ptr = position + nth // heads.num_queries, cache.table + slot * table_stride
        attended = _attend_pairs(
            heads, queries, cache, widths, pairs, used, own_positions, blocks_ptr, listed, begin, end
        )[0]
        store_vectors(out_ptr, pairs, used, attended, heads.latent_size)
