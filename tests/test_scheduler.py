import random
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.config import EngineConfig
from paceline.protocol import EngineInfo, Plan, Request, decoder, encode
from paceline.sampling_params import SamplingParams
from paceline.scheduler.scheduler import Scheduler
from tests.fake_device import VOCAB_SIZE, FakeDevice, alone, entries_of


class Rig:
    def __init__(self, max_model_len=64, num_blocks=64, offline=True, rng=None, **options):
        self.config = EngineConfig.parse({"model": "fake", "block_size": 4, **options})
        self.info = EngineInfo(VOCAB_SIZE, [], max_model_len, num_blocks, "fake")
        self.scheduler = Scheduler(self.config, self.info, offline)
        self.rng = rng or random.Random(0)
        self.device = FakeDevice(self.config.block_size, self.rng)
        self.tokens, self.scores, self.finished, self.plans = defaultdict(list), defaultdict(list), [], []

    def add(self, request_id, prompt, guide=None, stop_ids=(), priority=0, salt=None, **params):
        request = Request(request_id, prompt, SamplingParams(**params), list(stop_ids), 0, priority, salt)
        state = self.scheduler.new_state(request, guide)
        self.scheduler.add(state)
        return state

    def plan(self):
        if plan := self.scheduler.plan():
            assert plan.counts.sum() <= self.config.token_budget(self.info.max_model_len)
            assert list(plan.counts > 1) == sorted(plan.counts > 1)
            self.plans.append(plan)
            self.device.submit(decoder(Plan).decode(encode(plan)))
        return plan

    def commit(self):
        output = self.scheduler.commit(self.device.results.popleft())
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            self.tokens[request_id].append(token)
        for request_id, scores in output.prompt_logprobs.items():
            self.scores[request_id] += [score.rank for score in scores]
        self.finished += [finish.id for finish in output.finishes]

    def restart(self):
        suspects, others = self.scheduler.restart(self.info)
        self.device = FakeDevice(self.config.block_size, self.rng)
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


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    spare_blocks=st.integers(0, 30),
    options=st.fixed_dictionaries(
        {
            "block_size": st.sampled_from([1, 4, 16]),
            "num_scheduler_steps": st.sampled_from([1, 2, 5, 16, "auto"]),
            "max_num_seqs": st.integers(1, 8),
            "max_num_batched_tokens": st.integers(1, 80),
            "enable_prefix_caching": st.booleans(),
            "enable_chunked_prefill": st.booleans(),
            "speculative_config": st.sampled_from([None, {"num_speculative_tokens": 3}]),
        }
    ),
)
def test_every_output_equals_a_lone_run_and_no_block_leaks(seed, spare_blocks, options):
    rng = random.Random(seed)
    rig = Rig(48, 48 // options["block_size"] + spare_blocks, rng.random() < 0.5, rng, **options)
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(40)] for _ in range(2)]
    states, expected, aborted = [], [], set()
    while len(states) < 14:
        action = rng.random()
        if action < 0.15:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + [rng.randrange(VOCAB_SIZE)] * rng.randint(0, 3)
            guided = rng.random() < 0.2
            state = rig.add(
                len(states),
                prompt,
                guide=NeverTwice() if guided else None,
                stop_ids=rng.sample(range(VOCAB_SIZE), rng.randint(0, 1)),
                priority=rng.randint(0, 2),
                max_tokens=rng.choice([1, 3, 20, None]),
                prompt_logprobs=rng.choice([None, None, 0]),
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
    assert rig.scheduler.stats()["free_blocks"] == rig.info.num_blocks


def test_a_window_stops_at_the_last_useful_step():
    rig = Rig(num_scheduler_steps=8)
    rig.add(0, [1, 2, 3], max_tokens=11)
    rig.drain()
    assert [plan.num_steps for plan in rig.plans] == [8, 3]


def test_a_window_is_one_step_while_a_prefill_continues():
    rig = Rig(num_scheduler_steps=8, max_num_batched_tokens=8)
    rig.add(0, [1] * 20, max_tokens=8)
    rig.drain()
    assert [plan.num_steps for plan in rig.plans] == [1, 1, 8]


@pytest.mark.parametrize(("offline", "slots", "steps"), [(False, 2, {2, 3, 4}), (False, 1, {16}), (True, 2, {16})])
def test_adaptive_windows_are_short_only_while_an_arrival_could_be_admitted(offline, slots, steps):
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


def test_a_guided_row_leaves_the_others_their_window():
    rig = Rig(num_scheduler_steps=8)
    rig.add(0, [1, 2], guide=NeverTwice(), max_tokens=4)
    rig.add(1, [3, 4], max_tokens=24)
    rig.drain()
    assert [plan.num_steps for plan in rig.plans[:3]] == [8, 8, 8]
