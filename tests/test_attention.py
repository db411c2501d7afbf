from dataclasses import replace

import pytest
import torch

from paceline.attention.architectures import Tile
from paceline.attention.batch import Heads
from paceline.attention.dispatch import Attention
from paceline.worker import fp8
from paceline.worker.kernels import Kernels
from tests.device_state import BLOCK_SIZE, DEVICE, DTYPES, FP8_HARDWARE, State, assert_close, launcher, row

# A long context among short ones, an inert row, a first chunk, and a chunk that continues off a tile's edge.
ROWS = [row(330), row(0), row(17, count=0), row(63), row(0, count=37), row(75, count=70, length=200)]


def check_attention(backend, heads, dtype, window=0, rows=ROWS, architecture=None, captured=False, cache_dtype=None):
    """Compares with the formula in float64, over a cache that is NaN wherever no row has written."""
    launch = launcher(architecture)
    attention = Attention(launch, backend, heads, sum(each["count"] + 9 for each in rows), True, dtype, DEVICE)
    state = State(rows, attention.partition)
    shape = state.shape
    if captured:  # padded, and with nothing known of the rows
        shape = replace(shape, num_tokens=shape.num_tokens + 5, num_decode_tokens=len(rows), prefills=())
    Kernels(launch).prepare(state.tables, state.scratch, shape, BLOCK_SIZE)
    torch.manual_seed(0)
    attention.qkv.normal_()
    cache = attention.qkv.new_full((2, state.num_blocks + 1, heads.num_kv, BLOCK_SIZE, heads.size), torch.nan)
    stored = cache_dtype or dtype
    start, expected = 0, {}
    for slot, each in zip(state.slots, rows, strict=True):
        positions = torch.arange(each["computed"] + each["count"], device=DEVICE)
        keys, values = torch.randn(2, len(positions), heads.num_kv, heads.size, device=DEVICE).to(stored).to(dtype)
        blocks = state.tables.block_table[slot, positions // BLOCK_SIZE]
        cache[0][blocks, :, positions % BLOCK_SIZE], cache[1][blocks, :, positions % BLOCK_SIZE] = keys, values
        queries = attention.qkv[start : start + each["count"]].unflatten(1, (-1, heads.size))[:, : heads.num_queries]
        expected[start] = formula(queries, keys, values, heads, window)
        start += max(each["count"], 1)
    out = attention(cache.to(stored), state.batch, shape, window)
    for start, wanted in expected.items():
        assert_close(out[start : start + len(wanted)], wanted)
    return state


def formula(queries, keys, values, heads, window):
    keys, values = (each.double().repeat_interleave(heads.num_queries // heads.num_kv, 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    positions = torch.arange(len(keys), device=DEVICE)
    distance = positions[len(keys) - len(queries) :, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(keys)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values).flatten(1)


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
@pytest.mark.parametrize("hardware_format", FP8_HARDWARE)
def test_a_cache_in_fp8(dtype, hardware_format):
    architecture = replace(launcher().architecture, fp8=hardware_format)
    check_attention("triton", Heads(4, 1, 128, 0.09), dtype, architecture=architecture, cache_dtype=fp8.STANDARD)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_context_is_split_and_short_ones_are_not(dtype):
    state = check_attention("triton", Heads(2, 1, 64, 0.125), dtype, rows=[row(1500), row(5), row(40)])
    (token, first, count, _), unused = state.batch.merges[:2].tolist()
    assert (token, first, unused[2]) == (0, 0, 0)
    assert count >= 8


@pytest.mark.parametrize("num_rows", [2, 20])
def test_few_rows_and_many_with_a_tile_each(num_rows):
    tiles = {"decode_tiles": {1024: Tile(16, 32, 2, 1)}, "few_rows_decode_tiles": {1024: Tile(16, 128, 4, 1)}}
    architecture, rows = replace(launcher().architecture, **tiles), [row(400), *map(row, range(num_rows - 1))]
    check_attention("triton", Heads(2, 1, 64, 0.125), torch.float32, 150, rows, architecture)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_padded_batch_with_more_prompts_than_programs(dtype):
    rows = [row(70), *(row(index, count=3) for index in range(12))]
    check_attention("triton", Heads(2, 1, 64, 0.125), dtype, rows=rows, captured=True)
