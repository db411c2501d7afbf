from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from paceline.attention.batch import Prefill
from paceline.attention.paged import dense_prefill
from paceline.attention.paged.dispatch import Kind, PagedAttention
from paceline.attention.paged.layout import Heads, Part
from paceline.device import fp8
from paceline.device.tiles import Tile
from paceline.device.tuning import choose_attention
from tests.device_state import BLOCK_SIZE, DEVICE, DTYPES, FP8_HARDWARE, State, assert_close, launcher, row

# A long context among short ones, an inert row, a first chunk, and a chunk that continues off a tile's edge.
ROWS = [row(330), row(0), row(17, count=0), row(63), row(0, count=37), row(75, count=70, length=200)]


def check_attention(
    backend, heads, dtype, window=0, rows=ROWS, launch=None, captured=False, cache_dtype=None, sinks=None, ends=False
):
    """Compares with the formula in float64, over a cache that is NaN wherever no row may read."""
    launch, state, kind = (
        launch or launcher(),
        State(rows),
        Kind(heads, window, dtype, cache_dtype or dtype, sinks is not None),
    )
    choice = choose_attention(launch.chip, kind.head_bytes, cache_dtype is not None, None)
    core, shape = PagedAttention(launch, kind, state.capacity, choice, backend), state.shape
    if captured:  # padded, and with nothing known of the rows
        shape = replace(shape, num_tokens=shape.num_tokens + 5, num_decode_tokens=len(rows), prefills=())
    batch = state.prepare(launch, shape)
    core.begin_step(batch)
    torch.manual_seed(0)
    qkv, cache = core.new_qkv(shape).normal_(), state.paged_cache(heads, kind.cache_dtype, lambda x: x.fill_(torch.nan))
    start, expected, own = (
        0,
        {},
        slice(heads.num_queries * heads.size, (heads.num_queries + 2 * heads.num_kv) * heads.size),
    )
    for slot, each in zip(state.slots, rows, strict=True):
        positions = torch.arange(each["computed"] + each["count"], device=DEVICE)
        vectors = torch.randn(len(positions), 2, heads.num_kv, heads.size, device=DEVICE).to(dtype)
        qkv[start : start + each["count"], own] = vectors[each["computed"] :].flatten(1)
        vectors = vectors.to(kind.cache_dtype)
        held = positions[max(each["computed"] + 1 - window, 0) if window else 0 :]
        cache.vectors[cache.table[slot, held // BLOCK_SIZE], :, :, held % BLOCK_SIZE] = vectors[held]
        queries = qkv[start : start + each["count"]].unflatten(1, (-1, heads.size))[:, : heads.num_queries]
        expected[start] = formula(queries, *vectors.unbind(1), heads, window, sinks)
        start += max(each["count"], 1)
    if ends:
        core.begin_step(batch.ends())
    out, checked = core(qkv, cache, batch, sinks), slice(-1 if ends else 0, None)
    for start, wanted in expected.items():
        assert_close(out[start : start + len(wanted)][checked], wanted[checked])
    return core


def formula(queries, keys, values, heads, window, sinks):
    keys, values = (each.double().repeat_interleave(heads.num_queries // heads.num_kv, 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    positions = torch.arange(len(keys), device=DEVICE)
    distance = positions[len(keys) - len(queries) :, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(keys)))
    weights = scores.masked_fill(hidden, -torch.inf).exp()
    weights /= weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["triton", "sdpa"])
@pytest.mark.parametrize("window", [0, 140])
def test_a_sink_counts_once_however_a_context_is_split(backend, dtype, window):
    sinks = torch.tensor([5.0, -2.0, 0.5, 7.0], device=DEVICE)
    check_attention(backend, Heads(4, 2, 64, 0.125, gated=True), dtype, window, sinks=sinks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["triton", "sdpa", "reference"])
@pytest.mark.parametrize(
    ("num_queries", "num_kv", "size", "window", "softcap"),
    [
        (2, 2, 64, 0, 0),
        (3, 1, 80, 40, 0),
        (4, 2, 96, 0, 2.0),
        (7, 1, 128, 0, 0),
        (2, 1, 256, 100, 0),
        (18, 1, 16, 0, 0),
    ],
)
def test_every_backend_equals_the_formula(backend, dtype, num_queries, num_kv, size, window, softcap):
    check_attention(backend, Heads(num_queries, num_kv, size, size**-0.5, softcap), dtype, window)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 40])
def test_a_step_narrowed_to_its_ends_has_each_rows_last_token(dtype, window):
    core = check_attention("triton", Heads(4, 2, 32, 0.2), dtype, window, ends=True)
    assert core.lists.num_tiles == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hardware_format", FP8_HARDWARE)
def test_a_cache_in_fp8(dtype, hardware_format):
    launch, cache_dtype = launcher(fp8=hardware_format), hardware_format or fp8.STANDARD
    check_attention("triton", Heads(4, 1, 128, 0.09), dtype, launch=launch, cache_dtype=cache_dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_context_is_split_and_short_ones_are_not(dtype):
    core = check_attention("triton", Heads(2, 1, 64, 0.125), dtype, rows=[row(1500), row(5), row(40)])
    (token, first, count, _), unused = core.lists.merges[:2].tolist()
    assert (token, first, unused[2]) == (0, 0, 0)
    assert count >= 8


@pytest.mark.parametrize("num_rows", [2, 20])
def test_few_rows_and_many_with_a_tile_each(num_rows):
    tiles = {"decode_tiles": {1024: Tile(16, 32, 2, 1)}, "few_rows_decode_tiles": {1024: Tile(16, 128, 4, 1)}}
    launch, rows = launcher(**tiles), [row(400), *map(row, range(num_rows - 1))]
    check_attention("triton", Heads(2, 1, 64, 0.125), torch.float32, 150, rows, launch)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_padded_batch_with_more_prompts_than_programs(dtype):
    rows = [row(70), *(row(index, count=3) for index in range(12))]
    check_attention("triton", Heads(2, 1, 64, 0.125), dtype, rows=rows, captured=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_widest_heads_with_a_slice_for_each_warp(dtype):
    tiles = {1024: Tile(16, 32, 4, 1)}
    launch, rows = launcher(widest_head=256, decode_tiles=tiles, prefill_tiles=tiles), [row(150), row(40, count=20)]
    check_attention("triton", Heads(2, 1, 512, 0.04), dtype, rows=rows, launch=launch)


@pytest.mark.parametrize("cache_dtype", [None, fp8.STANDARD])
def test_long_chunks_are_joined_from_their_parts(cache_dtype, monkeypatch):
    """A formula stands in for cuDNN, and the lengths are small."""
    calls = []

    def attend(queries, vectors, scale, is_causal=False):
        calls.append(vectors.shape[2])
        keys, values = vectors[0].repeat_interleave(2 * queries.shape[1] // vectors.shape[1], 0).chunk(2)
        scores = queries[0] @ keys.mT * scale
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool() & is_causal, -torch.inf)
        return Part((scores.softmax(2) @ values).transpose(0, 1).contiguous(), scores.logsumexp(2))

    monkeypatch.setattr(dense_prefill, "_attend", attend)
    monkeypatch.setattr(dense_prefill, "_PIECES", (64, 32))
    monkeypatch.setattr(dense_prefill.DensePrefill, "padded_length", lambda _, row: 48 if row.length > 30 else None)
    monkeypatch.setattr("paceline.attention.paged.dispatch.suits", lambda *_: True)
    rows = [row(50), row(0, count=37), row(75, count=20), row(9, count=48), row(64, count=31), row(175, count=40)]
    launch = launcher(dense_prefill=True, prefill="triton", decode="triton", fp8=None)
    check_attention(None, Heads(4, 2, 80, 0.11, gated=True), torch.float32, 0, rows, launch, cache_dtype=cache_dtype)
    assert calls == [48, 48, 48, 64, 48, 64, 64, 32]


@pytest.mark.parametrize(("max_tokens", "max_model_len"), [(8192, 8192), (8192, 40000), (5000, 12000), (16384, 20000)])
def test_warm_up_plans_every_pair_of_lengths_that_a_chunk_needs(max_tokens, max_model_len, monkeypatch):
    dense, pairs = dense_prefill.DensePrefill(launcher(), None, Heads(1, 1, 8, 1.0), max_tokens), set()

    def note(length, position):
        pairs.update([(length, 0), *((length, len(piece)) for piece in dense_prefill._pieces(position))])

    monkeypatch.setattr(dense, "attend", lambda qkv, row, *_: note(len(qkv), row.position))
    dense.warm_up(SimpleNamespace(vectors=torch.empty(0), table=torch.empty(0)), torch.float32, max_model_len)
    planned = set(pairs)
    for length in range(2000, max_tokens + 1, 61):
        for position in range(0, max_model_len - length + 1, 256):
            if padded := dense.padded_length(Prefill(0, 0, length, position)):
                note(padded, position)
    assert pairs == planned and 0 < len(planned) <= 15


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "cache_dtype"), [(128, None), (256, None), (64, fp8.STANDARD)])
def test_long_chunks_at_their_real_lengths(size, cache_dtype):
    rows = [row(50), row(0, count=3000), row(12501, count=2600)]
    check_attention(None, Heads(4, 2, size, size**-0.5), torch.bfloat16, rows=rows, cache_dtype=cache_dtype)
