"""Rows that begin alike: how the scheduler groups them, and that attention reads their prefix from one of them."""

from dataclasses import replace

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.attention.paged.dispatch import Kind, PagedAttention
from paceline.attention.paged.layout import Heads
from paceline.device import fp8
from paceline.device.tuning import choose_attention
from paceline.scheduler import sharing
from tests.checkpoints import assert_agrees, random_prompts
from tests.device_state import BLOCK_SIZE, DEVICE, DTYPES, State, assert_close, launcher, row
from tests.test_attention import formula
from tests.test_scheduler import Rig


def groups_of(prompts, salts=None):
    """Each group's length and requests, once all of them decode."""
    rig = Rig(1024, 8192, block_size=16, max_num_seqs=64, num_scheduler_steps=1)
    for index, prompt in enumerate(prompts):
        rig.add(index, prompt, salt=salts and salts[index], max_tokens=20)
    while (plan := rig.plan()).admissions or plan.counts.max() > 1:
        pass
    if plan.prefixes is None:
        return set()
    requests, ids = rig.scheduler._slots.request_ids[plan.slots], plan.prefixes.ids
    return {(plan.prefixes.lengths[ids == each][0], *sorted(requests[ids == each])) for each in set(ids) - {0}}


@pytest.fixture
def any_saving_pays(monkeypatch):
    monkeypatch.setattr(sharing, "LEAST_SAVING", 1)


def test_each_prefix_has_its_group_and_the_rest_have_none(any_saving_pays):
    first, second, short = [1] * 300, [2] * 200, [3] * 100
    prompts = [[*first, 5], [*second, 5], [4] * 400, [*first, 6], [*second, 6], [*first, 7], [*short, 5], [*short, 6]]
    assert groups_of(prompts) == {(288, 0, 3, 5), (192, 1, 4)}


def test_a_longer_prefix_splits_a_group_only_if_that_saves_more(any_saving_pays):
    system, others = [1] * 256, [[1] * 256 + [each] for each in (5, 6)]
    assert groups_of([system + [2] * 96] * 2 + others) == {(256, 0, 1, 2, 3)}
    assert groups_of([system + [2] * 512] * 2 + others) == {(768, 0, 1), (256, 2, 3)}


def test_a_salt_keeps_rows_apart(any_saving_pays):
    assert groups_of([[1] * 200] * 3, salts=["a", "b", "a"]) == {(192, 0, 2)}


@pytest.mark.parametrize(("stems", "steps"), [((1, 1), [1, 8]), ((1, 2), [8, 8])])
def test_rows_share_a_prefix_from_their_first_step_of_decoding(any_saving_pays, stems, steps):
    rig = Rig(1024, 8192, block_size=16, num_scheduler_steps=8)
    for index, stem in enumerate(stems):
        rig.add(index, [stem] * 200 + [index] * 5, max_tokens=30)
    first, second = rig.plan(), rig.plan()
    assert [first.num_steps, second.num_steps] == steps
    assert (second.prefixes is not None) == (stems == (1, 1))


def test_a_small_saving_is_left():
    assert groups_of([[1] * 900] * 16) == set()
    assert groups_of([[1] * 900] * 24) == {(896, *range(24))}


# A run longer than a tile, whose last row has ended; a run of one, as in a micro-batch; and two of equal length.
ROWS = [
    row(300),
    *(row(272 + 9 * index, prefix=(1, 272)) for index in range(10)),
    row(280, count=0, prefix=(1, 272)),
    row(40, prefix=(2, 32)),
    *(row(length, prefix=(number, 80)) for number in (3, 4) for length in (80, 400)),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "width", "prompts", "cache_dtype"),
    [
        (Heads(7, 1, 128, 0.09), 1, [], None),
        (Heads(6, 2, 80, 0.11, softcap=2.0), 3, [], None),
        (Heads(2, 2, 64, 0.125), 1, [row(20, count=9)], fp8.STANDARD),
    ],
    ids=["plain", "drafts", "beside a prompt"],
)
def test_a_prefix_is_read_from_one_row_for_all(dtype, heads, width, prompts, cache_dtype):
    """In the cache, only the last row of each run has the prefix. The others have NaN there."""
    rows, launch = ROWS + prompts, launcher(fp8=None)
    state, kind = State(rows, width=width), Kind(heads, 0, dtype, cache_dtype or dtype, has_sinks=True)
    choice = choose_attention(launch.chip, kind.head_bytes, cache_dtype is not None, None)
    core, shape = PagedAttention(launch, kind, state.capacity, choice, "triton"), state.shape
    if prompts:  # as in a graph
        shape = replace(shape, num_decode_tokens=len(rows), prefills=())
    state.scratch.row_drafts.fill_(width - 1)
    core.begin_step(batch := state.prepare(launch, shape))
    torch.manual_seed(0)
    qkv, cache = core.new_qkv(shape).normal_(), state.paged_cache(heads, kind.cache_dtype, lambda x: x.fill_(torch.nan))
    sinks, stems = torch.randn(heads.num_queries, device=DEVICE), torch.randn(5, 272, 2, heads.num_kv, heads.size)
    expected, last_of = {}, {each["prefix"]: each for each in rows}
    for slot, start, each in zip(state.slots, batch.rows.starts.tolist(), rows, strict=False):
        (number, length), count = each["prefix"], each["count"] * width
        vectors = torch.randn(each["computed"] + count, *stems.shape[2:])
        vectors[:length] = stems[number, :length]
        vectors = vectors.to(DEVICE, kind.cache_dtype)
        held = torch.arange(0 if each is last_of[number, length] else length, len(vectors), device=DEVICE)
        cache.vectors[cache.table[slot, held // BLOCK_SIZE], :, :, held % BLOCK_SIZE] = vectors[held]
        queries = qkv[start : start + count].unflatten(1, (-1, heads.size))[:, : heads.num_queries]
        expected[start] = formula(queries, *vectors.unbind(1), heads, 0, sinks)
    out = core(qkv, cache, batch, sinks)
    for start, wanted in expected.items():
        assert_close(out[start : start + len(wanted)], wanted)


@pytest.mark.slow
def test_an_engine_that_shares_agrees_with_transformers(tiny, any_saving_pays, monkeypatch):
    monkeypatch.setattr(sharing, "SHORTEST_PREFIX", 16)
    (folder, model), (stem, other) = tiny("gemma3"), (each["prompt_token_ids"] for each in random_prompts(40, 20))
    params = [SamplingParams(temperature=0, max_tokens=count, logprobs=0, prompt_logprobs=0) for count in (4, 4, 2)]
    settings = {"device": DEVICE.type, "dtype": "float32", "attention_backend": "triton", "max_num_seqs": 4}
    with LLM(folder, skip_tokenizer_init=True, max_model_len=64, **settings) as llm:
        results = llm.generate([[*stem, 1], other, [*stem, 2, 3]], params, use_tqdm=False)
        cores = [core for core in llm._driver._group._runner._stepper.cores if core.shares_prefixes]
        assert [int(core._shared_lists.num_spans) for core in cores] == [1]
    for result in results:
        assert_agrees(model, result)
