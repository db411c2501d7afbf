"""Drafts from weights: they are what the published definitions give, they get accepted, and they change no reply."""

import itertools
import json
import shutil
import types

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.scheduler.pacing import Pacer
from paceline.worker import runner
from paceline.worker.step.drafters import small_model
from paceline.worker.step.tables import Field
from tests.checkpoints import random_prompts, save_tiny
from tests.draft_heads import Eagle, Mtp
from tests.gloo_group import gloo_ranks
from tests.test_invariance import PARAMS, PLAIN, PROMPTS, assert_same, flattened

GREEDY = SamplingParams(temperature=0, max_tokens=12)
FORCED = {"adaptive": False, "num_speculative_tokens": 3}
MTP_FAMILIES = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "deepseek-v3", "glm4-moe", "glm-4.7-flash", "glm-5"]


class SmallModel:
    def __init__(self, family, target, **changes):
        self.family, self.target, self.changes = family, target, changes

    def save(self, folder):
        self.target.save_pretrained(folder)
        self.model = save_tiny(self.family, folder / "small", **self.changes)
        return {"model": str(folder / "small")}

    def drafts(self, tokens, count):
        return self.model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, -count:].tolist()


def drafter_of(kind, tmp_path):
    if kind in MTP_FAMILIES:
        return Mtp(kind, save_tiny(kind, tmp_path / "target"))
    target = save_tiny("llama", tmp_path / "target", num_hidden_layers=6)
    if kind.startswith("eagle"):
        return Eagle(target, nested=kind == "eagle-nested")
    return SmallModel(kind.removeprefix("small-"), target, hidden_size=48)


def watch_drafts(llm):
    """A list that gains each row's tokens and its drafts, whenever it has any."""
    rank, seen = llm._driver._group._runner, []
    forward, tables, scratch = rank._graphs.forward, rank._stepper.tables, rank._stepper.scratch

    def watched(*arguments):
        forward(*arguments)
        for slot, count in zip(tables.rows.slots.tolist(), scratch.row_drafts.tolist(), strict=True):
            length, tokens = tables.slots.records[slot, Field.LENGTH], tables.slots.tokens[slot].tolist()
            seen.extend([(tokens[:length], tokens[length : length + count])] * bool(count))

    rank._graphs.forward = watched
    return seen


def draft_now_and_then(monkeypatch):
    choices = itertools.cycle([3, 0, 0, 3, 3, 0])
    monkeypatch.setattr(Pacer, "num_draft_tokens", lambda self, rows: next(choices) * self._fits_drafts(rows))


@pytest.mark.parametrize("kind", [*MTP_FAMILIES, "eagle", "eagle-nested", "small-llama", "small-mistral"])
@torch.no_grad()
def test_drafts_are_those_of_the_definition(tmp_path, monkeypatch, kind):
    """Prompts come in chunks, beside rows that decode, and some plans do not draft."""
    draft_now_and_then(monkeypatch)
    speculation = (drafter := drafter_of(kind, tmp_path)).save(tmp_path) | FORCED
    with LLM(
        tmp_path, speculative_config=speculation, num_scheduler_steps=2, max_num_batched_tokens=16, **PLAIN
    ) as llm:
        seen = watch_drafts(llm)
        llm.generate(random_prompts(9, 21), GREEDY, use_tqdm=False)
    assert len(seen) >= 6 and any(len(drafts) == 3 for _, drafts in seen)
    for tokens, drafts in seen[::2]:
        assert drafts == drafter.drafts(tokens, len(drafts))


@pytest.mark.parametrize("kind", ["qwen3.5", "eagle"])
def test_a_trained_head_gets_its_drafts_accepted(tmp_path, kind):
    """It has learnt these very replies, so this shows the wiring, and nothing about real heads."""
    head, prompts, params = (
        drafter_of(kind, tmp_path),
        random_prompts(4, 4),
        SamplingParams(temperature=0, max_tokens=30),
    )
    with LLM(tmp_path / "target", **PLAIN) as llm:
        replies = [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)]
    head.learn([prompt["prompt_token_ids"] + reply for prompt, reply in zip(prompts, replies, strict=True)])
    speculation = head.save(tmp_path) | FORCED | {"num_speculative_tokens": 1}
    with LLM(tmp_path, speculative_config=speculation, num_scheduler_steps=4, **PLAIN) as llm:
        for _ in range(2):
            before = llm.stats()
            assert [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)] == replies
            drafted, accepted = (llm.stats()[name] - before[name] for name in ("draft_tokens", "accepted_draft_tokens"))
            assert accepted > 0.5 * drafted > 10
            llm.sleep(level=2)
            llm.wake_up()
            llm.load_weights(tmp_path / "target")


def one_rank_yields(folder):
    with LLM(folder, **PLAIN) as llm:
        return flattened(llm.generate(PROMPTS, PARAMS, use_tqdm=False))


def test_a_model_that_drafts_for_itself_is_always_right_at_any_temperature(tiny, monkeypatch):
    """So the drafter has the row's noise and penalties, and a cache without gaps after steps that it missed."""
    draft_now_and_then(monkeypatch)
    folder, params = tiny()[0], [each.clone() if each.min_tokens == 0 else GREEDY for each in PARAMS]
    settings = {"num_scheduler_steps": 3, "max_num_batched_tokens": 40, "block_size": 4}
    with LLM(folder, speculative_config={"model": folder} | FORCED, **settings, **PLAIN) as llm:
        results = llm.generate(PROMPTS, params, use_tqdm=False)
        llm.generate(
            [each.prompt_token_ids + each.outputs[0].token_ids for each in results[:3]], GREEDY, use_tqdm=False
        )
        stats = llm.stats()
    assert stats["accepted_draft_tokens"] == stats["draft_tokens"] > 100


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3.5", "glm-5", "eagle", "small-mistral"])
def test_no_reply_changes(tmp_path, kind):
    speculation = drafter_of(kind, tmp_path).save(tmp_path) | FORCED
    expected, blocks = one_rank_yields(tmp_path), 24 if kind == "qwen3.5" else 9
    with LLM(tmp_path, speculative_config=speculation, num_gpu_blocks_override=blocks, **PLAIN) as llm:
        for _ in range(2):
            assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        stats = llm.stats()
    assert min(stats[name] for name in ("draft_tokens", "preemptions", "prefix_hit_tokens")) > 0


@pytest.mark.slow
def test_two_ranks_draft_as_one_does(tmp_path):
    with gloo_ranks(tensor_parallel_size=2) as ranks:
        for kind in ("deepseek-v3", "eagle", "small-llama"):
            speculation = drafter_of(kind, folder := tmp_path / kind).save(folder) | FORCED
            settings, counts = PLAIN | {"speculative_config": speculation, "num_scheduler_steps": 1}, []
            for start in (LLM, ranks.llm):
                with start(folder, **settings) as llm:
                    assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), one_rank_yields(folder))
                    counts.append(llm.stats()["accepted_draft_tokens"])
            assert counts[0] == pytest.approx(counts[1], abs=3) and counts[0] > 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle", "small-llama"])
@torch.no_grad()
def test_the_kernels_draft_alike(tmp_path, monkeypatch, kind):
    draft_now_and_then(monkeypatch)
    drafter = drafter_of(kind, tmp_path)
    settings = PLAIN | {"speculative_config": drafter.save(tmp_path) | FORCED, "num_scheduler_steps": 1}
    settings |= {"device": "auto", "dtype": "float32", "attention_backend": "triton", "enforce_eager": True}
    with LLM(tmp_path, **settings) as llm:
        seen = watch_drafts(llm)
        llm.generate(random_prompts(5), SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    assert len(seen) >= 2 and all(drafts == drafter.drafts(tokens, len(drafts)) for tokens, drafts in seen)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3.5", "glm-5", "eagle", "small-mistral"])
def test_graphs_draft_and_change_no_reply(tmp_path, kind):
    speculation = drafter_of(kind, tmp_path).save(tmp_path) | FORCED
    with LLM(tmp_path, speculative_config=speculation, **PLAIN | {"device": "cuda", "dtype": "float32"}) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), one_rank_yields(tmp_path))
        stats = llm.stats()
    assert stats["accepted_draft_tokens"] > 10 and stats["compiles_after_warmup"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["small-llama", "small-mistral"])
@torch.no_grad()
def test_a_small_model_catches_up_in_graphs(tmp_path, monkeypatch, kind):
    """Launched one by one, its kernels would take as long as dozens of steps."""
    draft_now_and_then(monkeypatch)
    speculation = (drafter := drafter_of(kind, tmp_path)).save(tmp_path) | FORCED
    settings = PLAIN | {"device": "cuda", "dtype": "float32", "num_scheduler_steps": 2}
    with LLM(tmp_path, speculative_config=speculation, **settings) as llm:
        monkeypatch.setattr(small_model.SmallModel, "_forward", lambda *_: pytest.fail("a pass ran outside a graph"))
        seen = watch_drafts(llm)
        llm.generate(random_prompts(9, 21), SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    assert len(seen) >= 12
    assert all(drafts == drafter.drafts(tokens, len(drafts)) for tokens, drafts in seen)


@pytest.mark.parametrize("kind", ["qwen3.5", "small-llama"])
def test_a_constrained_row_runs_beside_rows_that_draft(tmp_path, kind):
    speculation, replies = drafter_of(kind, tmp_path).save(tmp_path) | FORCED, []
    params = [SamplingParams(seed=1, max_tokens=12, allowed_token_ids=list(range(30, 60))), GREEDY]
    for each in (None, speculation):
        with LLM(tmp_path, speculative_config=each, **PLAIN) as llm:
            replies.append(flattened(llm.generate(random_prompts(6, 7), params, use_tqdm=False)))
            assert bool(each) == (llm.stats()["draft_tokens"] > 0)
    assert replies[0] == replies[1]


def test_one_tokenizer_may_be_padded_to_two_sizes(tmp_path):
    prompts = [[5, 202, 7], [201, 9]]
    for name, size in (("small", 190), ("large", 203)):
        save_tiny("llama", tmp_path / name, vocab_size=size)
        (tmp_path / name / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    for model, draft, own in (("large", "small", prompts), ("small", "large", [[5, 6]])):
        replies = []
        for speculation in (None, {"model": str(tmp_path / draft)} | FORCED):
            with LLM(tmp_path / model, speculative_config=speculation, **PLAIN) as llm:
                replies.append([each.outputs[0].token_ids for each in llm.generate(own, GREEDY, use_tqdm=False)])
        assert replies[0] == replies[1]
    (tmp_path / "small" / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"b": 0}}}))
    with pytest.raises(ValueError, match=r"small cannot draft for .*large: their tokenizers differ"):
        LLM(tmp_path / "large", speculative_config={"model": str(tmp_path / "small")}, **PLAIN)


def test_a_draft_that_does_not_fit_is_refused_with_the_cause(tiny, tmp_path):
    eagle = Eagle(save_tiny("llama", tmp_path, num_hidden_layers=6)).save(tmp_path)
    save_tiny("llama", tmp_path / "wide", vocab_size=300)
    shutil.copytree(tiny()[0], tmp_path / "plain")
    for model, speculation, cause in [
        (tiny()[0], {"method": "mtp"}, "needs a Qwen3.5 or later"),
        (tiny("qwen3.5")[0], {"method": "qwen3_next_mtp"}, r"has no such head: it lacks mtp\.fc\.weight"),
        (tiny()[0], {"model": tiny("qwen3.5")[0]}, "recurrent layers"),
        (tiny()[0], {"model": str(tmp_path / "wide")}, "its vocabulary has 300 tokens, and the model's 203"),
        (tiny()[0], eagle, r"inputs of layers \[2, 1, -1\], and the model has 2"),
        (tiny("opt")[0], eagle, "its hidden_size is 96, and the model's 64"),
        (tmp_path, {"model": eagle["model"]}, 'needs "method": "eagle3"'),
        (tmp_path, {"method": "eagle3", "model": str(tmp_path / "plain")}, "has one layer, and it has 2"),
        (tmp_path, {"method": "eagle3"}, "needs a model"),
        (tmp_path, {"method": "medusa", "model": "m"}, "medusa is not supported"),
    ]:
        with pytest.raises(ValueError, match=cause):
            LLM(model, speculative_config=speculation, **PLAIN)
    with pytest.raises(ValueError, match="stages draft only by the method ngram"):
        LLM(tmp_path, speculative_config=eagle, pipeline_parallel_size=2)


def test_catching_up_counts_as_time_of_the_step_that_resumes_drafting(tiny, monkeypatch):
    draft_now_and_then(monkeypatch)
    folder, longest_s = tiny()[0], {False: 0, True: 0}

    def record_step(self, duration_s, drafting, *_):
        longest_s[drafting] = max(longest_s[drafting], duration_s)

    clock = types.SimpleNamespace(now_s=0, perf_counter=lambda: clock.now_s)
    monkeypatch.setattr(Pacer, "record_step", record_step)
    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(small_model.SmallModel, "_catch_up", lambda *_: setattr(clock, "now_s", clock.now_s + 1))
    with LLM(folder, speculative_config={"model": folder} | FORCED, num_scheduler_steps=1, **PLAIN) as llm:
        llm.generate(PROMPTS[0], GREEDY, use_tqdm=False)
    assert longest_s == {False: 0, True: 1}
