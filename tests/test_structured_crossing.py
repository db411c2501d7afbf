"""Every feature at once, on two ranks, with one of them killed midway."""

import json

import jsonschema

from paceline import LLM, SamplingParams
from paceline.cluster.ray_group import RayGroup
from tests.ray_cluster import ray_cluster
from tests.serving import SMOL, tiny_model
from tests.test_recovery_on_ray import worker

SETTINGS = {
    "tokenizer": SMOL,
    "load_format": "dummy",
    "tensor_parallel_size": 2,
    "num_scheduler_steps": 4,
    "max_num_batched_tokens": 48,
    "max_model_len": 256,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    "quantization": "fp8",
    "kv_cache_dtype": "fp8",
}
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 4, "maxItems": 4}
LIST = "red, green, blue, " * 14
PROMPTS = [LIST + "and as JSON:", LIST + "red,"]
PARAMS = [
    SamplingParams(seed=3, max_tokens=150, structured_outputs={"json": SCHEMA}),
    SamplingParams(temperature=0, max_tokens=100, logit_bias={81: 100}),  # it repeats itself, so drafts pay
]


def run(llm, midway=lambda: None):
    texts, num_guided_tokens = ["", ""], 0
    for item in llm.stream(PROMPTS, PARAMS):
        texts[int(item.request_id)] += item.outputs[0].text
        num_guided_tokens += len(item.outputs[0].token_ids) * (item.request_id == "0")
        if num_guided_tokens >= 2:
            midway, _ = (lambda: None), midway()
    return texts


def test_a_grammar_holds_through_every_other_feature(monkeypatch, tmp_path):
    model = tiny_model(tmp_path)[0]
    plans, submit = [], RayGroup.submit
    monkeypatch.setattr(RayGroup, "submit", lambda group, plan: (plans.append(plan), submit(group, plan))[1])
    with ray_cluster(2, dashboard=False) as cluster, cluster.in_sight(), LLM(model, **SETTINGS) as llm:
        whole = run(llm)  # which also compiles the grammar, so that the rows start together next time
        resumed = run(llm, worker(llm, 1).kill)
        stats = llm.stats()
    for guided, free in (whole, resumed):
        jsonschema.validate(json.loads(guided), SCHEMA)
        assert free == "a" * 100
    assert resumed == whole
    assert stats["restarts"] == 1 and stats["prefix_hit_tokens"] > 0 and stats["accepted_draft_tokens"] > 0
    assert any(plan.counts.max() == 48 < len(plan.admissions[0].tokens) for plan in plans if plan.admissions)
    mixed = [plan for plan in plans if plan.masks and len(plan.slots) == 2 and plan.counts.max() == 1]
    assert any(plan.num_draft_tokens for plan in mixed)
    assert any(plan.num_steps == 4 and sorted(plan.limits - plan.positions)[1] >= 4 for plan in mixed)
    assert all(min(plan.limits - plan.positions) == 1 for plan in mixed)
