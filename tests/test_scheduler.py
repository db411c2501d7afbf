import random
from collections import defaultdict
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.cache_groups import FullGroup, StateGroup, WindowGroup, pages_needed, pages_per_block
from paceline.config import EngineConfig
from paceline.protocol import EngineInfo, Plan, Request, decoder, encode
from paceline.sampling_params import SamplingParams
from paceline.scheduler import sharing
from paceline.scheduler.cache import state as state_policy
from paceline.scheduler.cache.cache import Cache
from paceline.scheduler.scheduler import Scheduler
from paceline.worker.stages import micro_batches
from tests.fake_device import VOCAB_SIZE, FakeDevice, FakeStages, WrongCache, alone, entries_of, pooled

FULL = (FullGroup(),)
WINDOWED = (WindowGroup(1, 9),)
MIXED = (FullGroup(1), WindowGroup(3, 5))
GROUPS = [FULL, WINDOWED, MIXED, (FullGroup(2), WindowGroup(1, 1), WindowGroup(2, 17)), (WindowGroup(2, 6), *WINDOWED)]
RECURRENT = (FullGroup(1), StateGroup(5))
ALL_KINDS = (*MIXED, StateGroup(2))


class Rig:
    def __init__(self, max_model_len=64, num_blocks=64, offline=True, rng=None, groups=FULL, **options):
        self.config = EngineConfig.parse({"model": "fake", "block_size": 4, **options})
        self.info = EngineInfo(VOCAB_SIZE, [], max_model_len, num_blocks, "fake", groups)
        self.scheduler = Scheduler(self.config, self.info, offline)
        self.added = []
        self.rng = rng or random.Random(0)
        self.device = self.new_device()
        self.tokens, self.scores, self.finished, self.plans = defaultdict(list), defaultdict(list), [], []
        self.sums = defaultdict(list)

    def new_device(self):
        config, common = self.config, (self.config.block_size, self.rng, self.info.cache_groups)
        if config.pipeline_parallel_size == 1:
            return FakeDevice(*common)
        return FakeStages(*common, config.num_slots, config.pipeline_parallel_size)

    def send_masks(self):
        if masks := self.scheduler.masks():
            self.device.give_masks(masks)

    def add(self, request_id, prompt, guide=None, stop_ids=(), priority=0, salt=None, pool_from=None, **params):
        request = Request(
            request_id, prompt, SamplingParams(**params), list(stop_ids), 0, priority, salt, pool_from=pool_from
        )
        state = self.scheduler.new_state(request, guide)
        self.scheduler.add(state)
        self.added.append(state)
        return state

    def plan(self):
        if plan := self.scheduler.plan():
            assert plan.counts.sum() <= self.config.token_budget(self.info.max_model_len)
            assert list(plan.counts > 1) == sorted(plan.counts > 1)
            self.plans.append(plan)
            sources = {page for each in plan.block_updates for copy in each.copies for page in copy.sources}
            self.device.submit(decoder(Plan).decode(encode(plan)), set(self.scheduler._cache._pool._blank) - sources)
            self.send_masks()
        return plan

    def commit(self):
        output = self.scheduler.commit(self.device.results.popleft())
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            self.tokens[request_id].append(token)
        for request_id, scores in output.prompt_logprobs.items():
            self.scores[request_id] += [score.rank for score in scores]
        for request_id, total in output.pooled.items():
            self.sums[request_id].append(total)
        self.finished += [finish.id for finish in output.finishes]
        self.send_masks()

    def restart(self):
        suspects, others = self.scheduler.restart(self.info)
        self.device = self.new_device()
        for state in suspects + others:
            self.scheduler.add(state)

    def drain(self):
        while self.scheduler.busy:
            while self.plan():
                pass
            self.commit()


class NeverTwice:
    """A guide that forbids the last token, so a mask that is one token late shows."""

    last = 0

    def mask(self):
        return (~(1 << self.last) & 0xFFFFFF).to_bytes(4, "little")

    def accept(self, token):
        self.last = token


@pytest.mark.slow
@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    spare_blocks=st.sampled_from([0, 0, 1, 2, 5, 12, 30]),
    groups=st.sampled_from([*GROUPS, RECURRENT, RECURRENT, ALL_KINDS]),
    options=st.fixed_dictionaries(
        {
            "block_size": st.sampled_from([1, 4, 16]),
            "num_scheduler_steps": st.sampled_from([1, 2, 5, 16, "auto"]),
            "pipeline_parallel_size": st.sampled_from([1, 1, 2, 3]),
            "max_num_seqs": st.integers(1, 8),
            "max_num_batched_tokens": st.integers(1, 80),
            "enable_prefix_caching": st.booleans(),
            "enable_chunked_prefill": st.booleans(),
            "speculative_config": st.sampled_from([None, {"num_speculative_tokens": 3}]),
        }
    ),
)
def test_every_output_equals_a_lone_run_and_no_block_leaks(seed, spare_blocks, groups, options):
    snapshots = patch.multiple(state_policy, DROPPED_TOKENS=3, LEAST_SAVED_TOKENS=4)
    prefixes = patch.multiple(sharing, SHORTEST_PREFIX=1, LEAST_SAVING=1)
    with snapshots, prefixes, patch.object(micro_batches, "SMALLEST_PIECE", 1):  # so that short prompts meet all three
        run_at_random(seed, spare_blocks, groups, options)


@pytest.mark.parametrize("groups", [WINDOWED, MIXED])
@pytest.mark.parametrize(
    "too_early",
    [lambda positions, planned: positions + 1, lambda positions, planned: planned],
    ids=["by one step", "as if all drafts were accepted"],
)
def test_the_fuzzer_notices_a_block_that_is_released_too_early(monkeypatch, groups, too_early):
    options = {"block_size": 4, "num_scheduler_steps": 2, "speculative_config": {"num_speculative_tokens": 3}}
    real_advance, real_plan, tables = Cache.advance, Scheduler.plan, []

    def advance(self, slots, positions):
        real_advance(self, slots, too_early(positions, tables[-1].planned[slots]))

    monkeypatch.setattr(Scheduler, "plan", lambda self: tables.append(self._slots) or real_plan(self))
    monkeypatch.setattr(Cache, "advance", advance)
    with pytest.raises(WrongCache):
        for seed in range(5):
            run_at_random(seed, 20, groups, options)


def run_at_random(seed, spare_blocks, groups, options):
    """With no spare blocks, the cache is the smallest that the workers would accept for this context."""
    rng, chunk = random.Random(seed), 1 if options.get("enable_chunked_prefill", True) else 48
    num_blocks = -(-pages_needed(groups, 48, chunk, options["block_size"]) // pages_per_block(groups))
    rig = Rig(48, num_blocks + spare_blocks, rng.random() < 0.5, rng, groups, **options)
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(40)] for _ in range(2)]
    states, expected, aborted = [], [], set()
    while len(states) < 14:
        action = rng.random()
        if action < 0.15:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + [rng.randrange(VOCAB_SIZE)] * rng.randint(0, 3)
            guided = rng.random() < 0.2
            pools = {"pool_from": rng.choice([0, len(prompt) - 1]), "max_tokens": 1}
            generates = {"max_tokens": rng.choice([1, 3, 20, None]), "prompt_logprobs": rng.choice([None, None, 0])}
            state = rig.add(
                len(states),
                prompt,
                guide=NeverTwice() if guided else None,
                stop_ids=rng.sample(range(VOCAB_SIZE), rng.randint(0, 1)),
                priority=rng.randint(0, 2),
                **(pools if rng.random() < 0.2 else generates),
            )
            states.append(state)
            expected.append(alone(state, NeverTwice() if guided else None))
            stems.append((prompt + expected[-1])[:40])  # a follow-up turn reuses generated blocks
        elif action < 0.17 and states:
            aborted.add(victim := rng.randrange(len(states)))
            rig.scheduler.abort(victim)
        elif action < 0.175:
            rig.restart()
        elif action < 0.5:
            rig.plan()
        elif rig.device.results:
            rig.commit()
    rig.drain()

    for index, state in enumerate(states):
        if index in aborted:
            assert rig.tokens[index] == expected[index][: len(rig.tokens[index])]
            continue
        assert rig.tokens[index] == expected[index]
        assert rig.finished.count(index) == 1
        scored = state.request.params.prompt_logprobs is not None
        assert rig.scores[index] == (entries_of(state.request.prompt)[:-1] if scored else [])
        first = state.request.pool_from
        assert rig.sums[index] == ([] if first is None else [pooled(state.request.prompt, first)])
    assert rig.scheduler.stats()["free_blocks"] == rig.info.num_blocks


def test_a_plan_stops_at_the_last_useful_step():
    rig = Rig(num_scheduler_steps=8)
    rig.add(0, [1, 2, 3], max_tokens=11)
    rig.drain()
    assert [plan.num_steps for plan in rig.plans] == [8, 3]


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        ((3000, 2500), [[3000], [2500]]),
        ((3000, 5000), [[3000], [4096], [904]]),
        ((1000, 5000), [[3096, 1000], [1904]]),
        ((3000, 2000), [[3000, 1096], [904]]),
    ],
)
def test_a_prompt_is_cut_to_fill_a_step_only_if_it_is_short_or_the_step_far_from_full(lengths, counts):
    rig = Rig(max_model_len=8192, num_blocks=4096, max_num_batched_tokens=4096, enable_prefix_caching=False)
    for index, length in enumerate(lengths):
        rig.add(index, [index] * length, max_tokens=1)
    rig.drain()
    assert [plan.counts.tolist() for plan in rig.plans] == counts


def test_a_plan_is_one_step_while_a_prefill_continues():
    rig = Rig(num_scheduler_steps=8, max_num_batched_tokens=8)
    rig.add(0, [1] * 20, max_tokens=8)
    rig.drain()
    assert [plan.num_steps for plan in rig.plans] == [1, 1, 8]


@pytest.mark.parametrize(("offline", "slots", "steps"), [(False, 2, {2, 3, 4}), (False, 1, {16}), (True, 2, {16})])
def test_adaptive_plans_are_short_only_while_an_arrival_could_be_admitted(offline, slots, steps):
    rig = Rig(256, offline=offline, max_num_seqs=slots)
    rig.add(0, [1, 2], max_tokens=200)
    rig.drain()
    assert {plan.num_steps for plan in rig.plans[4:-1]} <= steps


def test_two_plans_are_in_flight():
    rig = Rig(num_scheduler_steps=2)
    rig.add(0, [1, 2])
    assert [rig.plan() is not None for _ in range(3)] == [True, True, False]


def test_priority_decides_admission():
    rig = Rig(max_num_seqs=1)
    for request_id, priority in enumerate([5, 0, -1, 0]):
        rig.add(request_id, [1, 2], priority=priority)
    rig.drain()
    assert rig.finished == [2, 1, 3, 0]


def test_preemption_evicts_the_least_urgent():
    rig = Rig(num_blocks=16, num_scheduler_steps=1)
    rig.add(0, [1, 2], priority=1, max_tokens=50)
    rig.plan()
    rig.add(1, [3, 4], priority=0, max_tokens=55)
    rig.drain()
    assert rig.scheduler.stats()["preemptions"] > 0
    assert rig.finished == [1, 0]


@pytest.mark.parametrize(("salt", "hits"), [(None, 12), ("another tenant", 0)])
def test_a_wholly_cached_prompt_leaves_a_block_to_compute_unless_salted(salt, hits):
    rig = Rig()
    rig.add(0, list(range(16)))
    rig.drain()
    rig.add(1, list(range(16)), salt=salt)
    rig.drain()
    assert rig.scheduler.stats()["prefix_hit_tokens"] == hits


def test_windows_let_a_context_outgrow_the_cache():
    rig = Rig(400, num_blocks=8, groups=WINDOWED)
    state = rig.add(0, list(range(20)) * 12, max_tokens=None)
    rig.drain()
    assert rig.tokens[0] == alone(state)
    assert len(rig.tokens[0]) == 160
    assert rig.scheduler.stats()["preemptions"] == 0


def test_what_windows_free_lets_more_requests_run_at_once():
    """Whole, one request would fill the cache. Only a quarter of its layers keep all of it."""
    rig = Rig(256, num_blocks=64, groups=MIXED, max_num_batched_tokens=16)
    for index in range(3):
        rig.add(index, [index] * 40, max_tokens=None)
    rig.drain()
    assert max(len(plan.slots) for plan in rig.plans) == 3
    assert rig.scheduler.stats()["preemptions"] == 0


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("num_new_tokens", [28, 29, 30, 31])
def test_the_next_turn_resumes_from_the_end_of_the_reply(groups, num_new_tokens):
    rig = Rig(128, groups=groups, num_scheduler_steps=1)
    rig.add(0, prompt := list(range(20)), max_tokens=num_new_tokens)
    rig.drain()
    rig.add(1, [*prompt, *rig.tokens[0], 1, 2])
    rig.drain()
    assert rig.scheduler.stats()["prefix_hit_tokens"] == (20 + num_new_tokens - 1) // 4 * 4


def test_a_prefix_needs_only_its_last_window():
    rig = Rig(128, num_blocks=6, groups=WINDOWED)
    rig.add(0, prompt := list(range(20)) * 4, max_tokens=1)
    rig.drain()
    for index, (length, total) in enumerate([(80, 80), (40, 80)], 1):  # the middle has been evicted
        rig.add(index, [*prompt[:length], 23], max_tokens=1)
        rig.drain()
        assert rig.scheduler.stats()["prefix_hit_tokens"] == total


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def hits(rig, *prompts, **params):
    """The tokens that these prompts, added together, did not compute."""
    before = rig.scheduler.stats()["prefix_hit_tokens"]
    for prompt in prompts:
        rig.add(len(rig.added), prompt, **{"max_tokens": 2} | params)
    rig.drain()
    return rig.scheduler.stats()["prefix_hit_tokens"] - before


def test_recurrent_layers_resume_the_next_turn_near_the_end_of_the_last_prompt():
    rig, first = Rig(512, num_blocks=400, groups=RECURRENT), text(0, 200)
    assert hits(rig, first) == 0
    assert hits(rig, second := first[:-5] + text(1, 100)) == 184
    assert hits(rig, second[:-5] + text(2, 100)) == 276


@pytest.mark.parametrize("at_once", [False, True])
def test_recurrent_layers_reuse_a_system_prompt_that_was_seen_twice(at_once):
    rig = Rig(512, num_blocks=900, groups=RECURRENT)
    prompts = [text(0, 200) + [index] * 90 for index in range(4)]
    assert (hits(rig, *prompts) if at_once else sum(hits(rig, each) for each in prompts)) == 2 * 200


def test_the_samples_of_a_prompt_wait_for_its_snapshot():
    assert hits(Rig(512, num_blocks=400, groups=RECURRENT), *[text(0, 200)] * 5) == 4 * 184


def test_prompts_that_pause_for_a_snapshot_still_share_a_step():
    rig = Rig(512, num_blocks=400, groups=RECURRENT)
    hits(rig, *(text(index, 100) for index in range(4)))
    assert [plan.counts.tolist() for plan in rig.plans[:2]] == [[84] * 4, [16] * 4]


def test_a_guided_row_takes_a_token_in_every_step_and_is_planned_ahead_of_its_mask():
    rig = Rig(num_scheduler_steps=8)
    rig.add(0, [1, 2], guide=NeverTwice(), max_tokens=4)
    rig.add(1, [3, 4], max_tokens=20)
    assert rig.plan().masked_slots == rig.plan().masked_slots == [0]
    assert len(rig.device.results) == len(rig.device.queued) == 1
    rig.drain()
    assert [plan.num_steps for plan in rig.plans] == [1, 1, 1, 1, 8, 8]
    assert {len(plan.slots) for plan in rig.plans[:4]} == {2}


def test_masks_follow_a_plan_whose_request_was_aborted():
    rig = Rig()
    rig.add(0, [1, 2], guide=NeverTwice(), max_tokens=4)
    rig.plan(), rig.plan()
    rig.scheduler.abort(0)
    rig.drain()
    assert not rig.device.queued and not rig.device.arrived_masks and not rig.tokens
