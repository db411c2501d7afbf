"""The pacer drafts where that pays, and loses little where it does not."""

import collections
import random
import statistics

import pytest

from paceline.config import EngineConfig
from paceline.scheduler.pacing import Pacer


@pytest.fixture
def pacer():
    return Pacer(EngineConfig.parse({"model": "m", "speculative_config": {"model": "d"}}))


def speedup(pacer, cost, *gains, catching_up=0, idling=0, num_rows=1, num_tokens=5000):
    """A step with drafts takes `cost` plain ones and yields one of `gains`.

    The first of them takes longer by `catching_up`, and the plain one after the last by `idling`.
    """
    choose = random.Random(0).choice
    plain_s, plans, num_made, num_spent, drafted = 0.005 * num_rows, collections.deque(), 0, 0, False
    while num_made < num_tokens:
        while len(plans) < 2:
            drafting = pacer.num_draft_tokens(num_rows) > 0
            plans.append((pacer.num_steps(num_rows, False, drafting), drafting))
            pacer.record_plan(*plans[-1])
        num_steps, drafting = plans.popleft()
        for _ in range(num_steps):
            spent, made = (cost + catching_up * (not drafted), choose(gains)) if drafting else (1 + idling * drafted, 1)
            pacer.record_step(plain_s * spent, drafting, num_rows, made)
            num_made, num_spent, drafted = num_made + made, num_spent + spent, drafting
    return num_made / num_spent


@pytest.mark.parametrize("catching_up", [0, 3])
@pytest.mark.parametrize(("cost", "gain"), [(1.3, 1), (3, 1), (8, 1), (2, 1.9), (4, 3.5), (1.3, 2.5), (3, 4)])
def test_drafting_backs_off_where_it_does_not_pay(pacer, cost, gain, catching_up):
    assert speedup(pacer, cost, gain, catching_up=catching_up) > 0.96 * max(1, gain / cost)


@pytest.mark.parametrize("cost", [2.8, 3, 3.2, 3.5])
def test_luck_does_not_lead_it_into_losses(pacer, cost):
    assert speedup(pacer, cost, 1, 1, 2, 5, 5, catching_up=3) > 0.97


def test_the_wait_after_a_step_with_drafts_counts_against_them(pacer):
    assert speedup(pacer, 1.5, 1, idling=1) > 0.975


def test_what_drafts_have_saved_is_not_all_lost_on_the_next_reply(pacer):
    assert speedup(pacer, 3, 5) > 1.6
    assert speedup(pacer, 3, 1, num_tokens=300) > 0.95


def test_drafting_resumes_once_it_pays_though_catching_up_is_dear(pacer):
    speedup(pacer, 2, 1, catching_up=3)
    assert speedup(pacer, 2, 4, catching_up=3, num_tokens=20000) > 1.8


def test_the_last_row_of_a_batch_is_not_judged_by_the_whole_batch(pacer):
    assert speedup(pacer, 1.5, 2, num_rows=16) > 1.3
    assert speedup(pacer, 4, 2) > 0.96


def test_what_drafts_cost_is_not_learnt_again_whenever_a_request_ends(pacer):
    speedup(pacer, 4, 2)
    ratios = [speedup(pacer, 4, 2, num_rows=num_rows, num_tokens=100) for num_rows in [2, 1] * 20]
    assert statistics.harmonic_mean(ratios) > 0.95
