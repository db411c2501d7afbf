"""Split-KV decode: one program for each span of a context and KV head, then a merge in a fixed order."""

import triton
import triton.language as tl

from paceline.attention.paged.layout import Heads, Operands, PagedCache
from paceline.attention.paged.triton_merge import Partials, merge_spans
from paceline.attention.paged.triton_softmax import (
    attend_range,
    context_of,
    empty_sums,
    locate,
    loop_settings,
    normalized,
)
from paceline.attention.paged.triton_work_lists import (
    SPAN_BEGIN,
    SPAN_END,
    SPAN_IS_FIRST,
    SPAN_IS_WHOLE,
    SPAN_SLOT,
    SPAN_TOKEN,
    SPAN_WIDTH,
)
from paceline.attention.paged.work_lists import Partition, WorkLists
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile, power_of_2
from paceline.device.triton_sync import await_inputs, prefetch

_PREFETCHED_TOKENS = tl.constexpr(64)


def decode(
    launch: Launcher,
    tile: Tile,
    partition: Partition,
    lists: WorkLists,
    operands: Operands,
    num_tokens: int,
    shared: Partials | None,
) -> None:
    """`shared` is what the tokens got from the prefixes that the spans leave out."""
    heads, queries, cache, out, sinks = operands
    num_spans = partition.max_spans(num_tokens)
    partials = Partials.allocate(num_spans, out)
    launch(
        _decode_spans,
        (num_spans * heads.num_kv,),
        *(queries, heads, cache._replace(vectors=launch.readable(cache.vectors)), sinks, lists.spans, partials, out),
        cache.table.stride(0),
        ROWS=max(tile.rows, power_of_2(heads.num_queries // heads.num_kv)),
        **loop_settings(launch.chip, heads, tile),
    )
    merge_spans(launch, lists.merges, partition.max_merges(num_tokens, shared is not None), partials, out, shared)


@triton.jit(do_not_specialize=["table_stride"])
def _decode_spans(
    queries_ptr: tl.tensor,
    heads: Heads,
    cache: PagedCache,
    sinks_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    partials: Partials,
    out_ptr: tl.tensor,
    table_stride: int,
    QUERY_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,  # a KV head's queries, padded so that matrix instructions apply
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SLICES: tl.constexpr,
    SLOW_CASTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = heads.num_queries // heads.num_kv
    span, kv_head = tl.program_id(0) // heads.num_kv, tl.program_id(0) % heads.num_kv
    entry = spans_ptr + span * SPAN_WIDTH
    token, slot, is_whole = tl.load(entry + SPAN_TOKEN), tl.load(entry + SPAN_SLOT), tl.load(entry + SPAN_IS_WHOLE)
    begin, end = tl.load(entry + SPAN_BEGIN), tl.load(entry + SPAN_END)
    context = context_of(cache, heads, slot * table_stride, kv_head)
    if PDL and end > 0:
        blocks_ptr, keys_ptr, values_ptr = context
        vectors = locate(cache, heads, blocks_ptr, tl.minimum(begin + tl.arange(0, _PREFETCHED_TOKENS), end - 1), True)
        prefetch(keys_ptr + vectors, WIDTH, PDL)
        prefetch(values_ptr + vectors, WIDTH, PDL)
    await_inputs(PDL)
    if end == 0:
        return

    rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    own, used = kv_head * GROUP + rows, rows < GROUP
    cells, filled = own[:, None] * heads.size + dims, used[:, None] & (dims < heads.size)
    queries = tl.load(queries_ptr + token * QUERY_STRIDE + cells, mask=filled, other=0.0)
    sums = empty_sums(ROWS, WIDTH)
    sums = attend_range(queries, None, sums, cache, heads, context, begin, end, TILE, True, SLICES, SLOW_CASTS)
    if sinks_ptr is None:
        attended, log_masses = normalized(sums, None)
    else:  # they count once for each token
        sinks = tl.load(sinks_ptr + own, used & (tl.load(entry + SPAN_IS_FIRST) != 0), -float("inf"))
        attended, log_masses = normalized(sums, sinks)
    if is_whole != 0:
        tl.store(out_ptr + token * (heads.num_queries * heads.size) + cells, attended, mask=filled)
    else:
        tl.store(partials.attended + span * (heads.num_queries * heads.size) + cells, attended, mask=filled)
        tl.store(partials.log_masses + span * heads.num_queries + own, log_masses, mask=used)
