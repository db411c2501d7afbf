"""Latent attention's kernels and torch forms, against the formula."""

from dataclasses import replace

import pytest
import torch

from paceline.attention.core import LayerMemory
from paceline.attention.latent import triton_select
from paceline.attention.latent.core import Kind, LatentCore
from paceline.attention.latent.layout import HeadQueries, IndexQueries, KeyCache, LatentHeads
from paceline.attention.latent.select import select
from paceline.attention.latent.store import KeyTurning, turn_and_store
from paceline.device import fp8
from paceline.device.tiles import Tile
from tests.device_state import BLOCK_SIZE, DEVICE, DTYPES, FP8_HARDWARE, TORCH, State, assert_close, launcher, row

# A long context among short ones, an inert row, a first chunk, and a chunk that continues off a tile's edge.
ROWS = [row(330), row(0), row(17, count=0), row(63), row(0, count=27), row(55, count=70, length=200)]
FEW_ROWS = [row(330), row(0), row(17, count=0), row(14, count=9), row(140, count=3)]
SMALL = LatentHeads(3, 32, 8, 24, 20, 0.2)
DEEPSEEK, GLM = LatentHeads(20, 512, 64, 128, 128, 0.05), LatentHeads(4, 512, 64, 192, 256, 0.05)
FORMS = {"triton": launcher(), "torch": TORCH}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def key_cache(state, size, dtype):
    """It is the second of two in each page, and NaN throughout."""
    pages = torch.full((state.num_blocks + 1, BLOCK_SIZE * (16 + size)), torch.nan, device=DEVICE).to(dtype)
    memory = LayerMemory(pages.view(torch.uint8), state.tables.block_tables[0][0])
    return KeyCache.over(memory, [16, size], BLOCK_SIZE, dtype)[1]


def fill(state, rows, cache, draw):
    """Gives each computed token of the step, and the keys that it sees."""
    start, seen = 0, {}
    for slot, each in zip(state.slots, rows, strict=True):
        positions = torch.arange(each["computed"] + each["count"], device=DEVICE)
        keys = draw(len(positions), cache.size).to(cache.vectors.dtype)
        cache.vectors[cache.table[slot, positions // BLOCK_SIZE], positions % BLOCK_SIZE] = keys
        keys = keys.double()
        seen |= {start + nth: keys[: each["computed"] + nth + 1] for nth in range(each["count"])}
        start += max(each["count"], 1)
    return seen


def check_attention(launch, heads, dtype, rows=ROWS, cache_dtype=None, captured=False, piece_size=None):
    """Returns the rows that took the expanded form."""
    torch.manual_seed(0)
    state, cache_dtype = State(rows), cache_dtype or dtype
    core, shape = LatentCore(launch, Kind(heads, 0, dtype, cache_dtype, BLOCK_SIZE), state.capacity), state.shape
    core._piece_size = piece_size or core._piece_size
    if captured:  # padded, and with nothing known of the rows
        shape = replace(shape, num_tokens=shape.num_tokens + 5, num_decode_tokens=len(rows), prefills=())
    batch, cache = state.prepare(launch, shape), key_cache(state, heads.key_size, cache_dtype)
    core.begin_step(batch)
    seen, selected = fill(state, rows, cache, random), None
    if heads.num_selected:
        selected = torch.full((shape.num_tokens, heads.num_selected), 10**6, dtype=torch.int32, device=DEVICE)
        for token, keys in seen.items():
            chosen = torch.randperm(len(keys), device=DEVICE)[: heads.num_selected].sort().values
            selected[token, : len(chosen)], seen[token] = chosen, keys[chosen]
    resting = random(shape.num_tokens, heads.num_queries, heads.resting_size + 16, dtype=dtype)[:, :, :-16]
    queries = HeadQueries(resting, random(shape.num_tokens, heads.num_queries, heads.rope_size, dtype=dtype))
    up = random(heads.num_queries, heads.resting_size + heads.value_size, heads.latent_size, dtype=dtype)
    out = core(queries, up := up * heads.latent_size**-0.5, cache, selected)
    keys_up, values_up = up.double().tensor_split([heads.resting_size], 1)
    for token, keys in seen.items():
        latent, turned = keys.tensor_split([heads.latent_size], 1)
        scores = (resting[token, :, None].double() @ keys_up)[:, 0] @ latent.T + queries.turned[
            token
        ].double() @ turned.T
        assert_close(out[token], (values_up @ ((scores * heads.scale).softmax(1) @ latent)[:, :, None])[:, :, 0])
    return [each.row for each in core._contexts.prefills] if core._contexts else []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("heads", [SMALL, DEEPSEEK, GLM], ids=["small", "deepseek", "glm"])
def test_attention_equals_the_formula(form, heads, dtype):
    rows, expanded = (ROWS, [4, 5]) if heads is SMALL else ([*FEW_ROWS, row(5, count=6)], [5])
    assert check_attention(FORMS[form], heads, dtype, rows) == expanded


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("piece_size", [48, 112, 1024])
def test_contexts_are_expanded_in_pieces_around_rows_that_are_not(form, piece_size, dtype):
    """Pieces end inside a context, inside a chunk and between two contexts."""
    rows = [row(1), row(0, count=33), row(90, count=4), row(100, count=80), row(0, count=2), row(50, count=3)]
    assert check_attention(FORMS[form], SMALL, dtype, rows, piece_size=piece_size) == [1, 3, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [DEEPSEEK, GLM], ids=["deepseek", "glm"])
def test_long_chunks_at_their_real_lengths(heads):
    rows = [row(900), row(4100, count=700), row(3000, count=40), row(0, count=1100)]
    assert check_attention(launcher(), heads, torch.bfloat16, rows) == [1, 3]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("num_selected", [20, 200])
def test_attention_sees_only_what_is_selected(form, num_selected, dtype):
    heads, rows = LatentHeads(2, 32, 16, 16, 16, 0.2, num_selected), [*FEW_ROWS, row(0, count=20), row(0, count=21)]
    assert check_attention(FORMS[form], heads, dtype, rows) == ([5] if num_selected == 20 else [5, 6])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_padded_batch_with_more_prompts_than_programs_and_a_slice_for_each_warp(dtype):
    rows = [row(70), *(row(index, count=3) for index in range(6))]
    check_attention(
        launcher(widest_head=32, latent_tiles={16: Tile(16, 32, 4, 1)}),
        LatentHeads(2, 64, 16, 16, 16, 0.1),
        dtype,
        rows,
        captured=True,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hardware_format", FP8_HARDWARE)
def test_a_cache_in_fp8(dtype, hardware_format):
    launch, heads = launcher(fp8=hardware_format), LatentHeads(2, 32, 16, 16, 16, 0.2)
    check_attention(launch, heads, dtype, [*FEW_ROWS, row(7, count=12)], hardware_format or fp8.STANDARD)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "normed", "start", "query_size"), [(40, 32, 32, 8), (24, 24, 0, 24)], ids=str)
def test_storing_agrees_with_torch(size, normed, start, query_size, interleaved, dtype):
    torch.manual_seed(0)
    state = State([row(40), row(3, count=0), row(13, count=6)])
    turning = KeyTurning(random(normed), None if start else random(normed), 1e-6, start, interleaved, random(64, 8))
    queries, keys = random(8, 18, 30, dtype=dtype)[:, :, -query_size:], (random(8, 64, dtype=dtype) + 1)[:, -size:]
    tokens, caches = state.prepare().tokens, [key_cache(state, size, dtype) for _ in FORMS]
    outs = [
        turn_and_store(form, queries, keys, turning, tokens, cache)
        for form, cache in zip(FORMS.values(), caches, strict=True)
    ]
    assert_close(*(out[tokens.slots[:8] >= 0] for out in outs))
    assert_close(*(cache.vectors[:-1].nan_to_num(7.0) for cache in caches))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spread", [1, 9], ids=["many-ties", "few-ties"])
def test_the_best_are_selected_and_ties_go_to_the_earliest(form, spread, dtype, monkeypatch):
    def whole_numbers(*shape):  # with which every form computes exactly
        return torch.randint(-spread, spread + 1, shape, device=DEVICE).to(dtype)

    torch.manual_seed(0)
    monkeypatch.setattr(triton_select, "_CHUNK", 128)
    monkeypatch.setattr(triton_select, "_MOST_SCORES", 2000)
    state = State(FEW_ROWS)
    cache, num_tokens = key_cache(state, 16, dtype), state.shape.num_tokens
    seen = fill(state, FEW_ROWS, cache, whole_numbers)
    queries = IndexQueries(whole_numbers(num_tokens, 3, 16), whole_numbers(num_tokens, 5)[:, 2:], 5)
    selected = torch.zeros(num_tokens, 20, dtype=torch.int32, device=DEVICE)
    select(FORMS[form], queries, cache, state.prepare(), selected)
    for token, keys in seen.items():
        scores = (queries.weights[token].double() @ (queries.vectors[token].double() @ keys.T).relu()).tolist()
        expected = sorted(sorted(range(len(keys)), key=lambda position: -scores[position])[:20])
        assert selected[token, : len(expected)].tolist() == expected
