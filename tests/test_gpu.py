"""The whole engine on a real GPU, at its default settings, against transformers."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch
import transformers

from paceline import LLM, SamplingParams
from tests.checkpoints import (
    SMOLLM,
    assert_agrees,
    disturb,
    own_logprobs,
    random_prompts,
    reference_logprobs,
    reference_vectors,
    vectors,
)
from tests.cluster_doubles import share_one_gpu

pytestmark = pytest.mark.gpu

SHAPE = Path(__file__).parents[1] / "benchmarks/shapes/qwen3-0.6b/config.json"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list.", "Tell me about Paris."]


class Judge:
    """Fed our tokens, transformers in float32 gives the truth; we may be 1.5 times as far from it as its bf16 run."""

    def __init__(self, folder):
        self.models = [
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
            for dtype in (torch.float32, torch.bfloat16)
        ]

    def check(self, results):
        """Judges the replies' logprobs and the prompts' apart, since a long prompt would hide a wrong decode."""
        ours, theirs = {"prompt": [], "reply": []}, {"prompt": [], "reply": []}
        for result in results:
            targets = torch.tensor(result.prompt_token_ids[1:] + result.outputs[0].token_ids)[:, None]
            truth, rounded = (reference_logprobs(model, result).gather(1, targets)[:, 0] for model in self.models)
            edge = len(result.prompt_token_ids) - 1
            for name, part in (("prompt", slice(edge)), ("reply", slice(edge, None))):
                ours[name].append((own_logprobs(result) - truth)[part])
                theirs[name].append((rounded - truth)[part])
        ratios = {
            name: float(torch.cat(ours[name]).abs().mean() / torch.cat(theirs[name]).abs().mean()) for name in ours
        }
        print(f"error against transformers' own in bf16: {ratios}")
        assert all(ratio <= 1.5 for ratio in ratios.values())


def scored(max_tokens):
    return SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**json.loads(SHAPE.read_text()))
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    judge = Judge(folder)
    with LLM(folder, skip_tokenizer_init=True, gpu_memory_utilization=0.3, runner="pooling") as llm:
        yield llm, judge
        assert llm.stats()["compiles_after_warmup"] == llm.stats()["restarts"] == 0


@pytest.mark.parametrize(
    ("lengths", "max_tokens"),
    [([700], 200), (range(100, 420, 10), 24), (range(8, 264), 12), ([8000], 100), ([3900, 9, 3800], 40)],
    ids=["1 row", "32 rows", "256 rows", "8000 tokens", "two long prompts"],
)
def test_the_timed_path_agrees_with_transformers(qwen, lengths, max_tokens):
    llm, judge = qwen
    results = llm.generate(random_prompts(*lengths, vocab_size=150000), scored(max_tokens), use_tqdm=False)
    judge.check(results[:: max(1, len(results) // 32)])


def test_rows_behind_two_prefixes_and_none_agree_with_transformers(qwen):
    llm, judge = qwen
    stems = [each["prompt_token_ids"] for each in random_prompts(2500, 900, vocab_size=150000, seed=3)]
    tails = [each["prompt_token_ids"] for each in random_prompts(*range(5, 53), vocab_size=150000, seed=4)]
    prompts = [[*stems, []][index % 3] + tail for index, tail in enumerate(tails)]
    judge.check(llm.generate(prompts, scored(40), use_tqdm=False)[::4])
    (core,) = llm._driver._group._runner._stepper.cores
    assert core._shared_lists.num_spans > 1


@pytest.mark.parametrize("lengths", [range(8, 72), [5000, 9, 700]], ids=["captured", "chunked"])
def test_embeddings_agree_with_transformers(qwen, lengths):
    llm, judge = qwen
    prompts = random_prompts(*lengths, vocab_size=150000)
    ours = vectors(llm.embed(prompts, use_tqdm=False))
    truth, rounded = (reference_vectors(model, prompts, "LAST") for model in judge.models)
    assert (ours - truth).abs().mean() <= 1.5 * (rounded - truth).abs().mean()


_HYBRID = {"head_dim": 256, "num_hidden_layers": 4}
_MIXTURE = {"num_hidden_layers": 2, "head_dim": 128, "num_key_value_heads": 8}
# The published widths, with a few layers and few experts. What is not given is transformers' default.
REAL_WIDTHS = {
    "qwen3_5_text": {
        **_HYBRID,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "qwen3_5_moe_text": {**_HYBRID, "num_experts": 32},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 8},
    "glm4_moe": {**_MIXTURE, "n_routed_experts": 16, "attention_bias": True},
    "minimax_m2": {**_MIXTURE, "num_local_experts": 16, "partial_rotary_factor": 0.5},
    "glm4_moe_lite": {"num_hidden_layers": 2, "n_routed_experts": 16},
    "deepseek_v32": {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 16},
    "gemma4_text": {
        **{"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2, "attention_k_eq_v": True},
        **{"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704},
        "hidden_size_per_layer_input": 0,
    },
    "nemotron_h": {"hybrid_override_pattern": "ME*M", "mamba_num_heads": 64, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("model_type", REAL_WIDTHS)
def test_each_kind_of_layer_at_its_real_width_agrees_with_transformers(tmp_path, model_type):
    torch.manual_seed(0)
    tokens = {"vocab_size": 4096, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(model_type, **REAL_WIDTHS[model_type], **tokens)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    disturb(model, 0.02).save_pretrained(tmp_path)
    del model
    settings = {"max_model_len": 4096, "max_num_seqs": 16, "num_gpu_blocks_override": 4096, "speculative_config": {}}
    prompts = [
        *random_prompts(3000, 700, 9, *range(70, 400, 40), vocab_size=4096),
        {"prompt_token_ids": [5, 6, 7] * 50},
    ]
    with LLM(tmp_path, skip_tokenizer_init=True, **settings) as llm:
        results = llm.generate(prompts, scored(40), use_tqdm=False)
        assert llm.stats()["compiles_after_warmup"] == llm.stats()["restarts"] == 0
    Judge(tmp_path).check(results)


def test_an_unscored_long_prompt_is_continued_as_a_scored_one(qwen):
    """Without prompt logprobs, only the last token passes through the end of the last layer."""
    llm, judge = qwen
    prompts = random_prompts(3000, 1500, 2900, vocab_size=150000, seed=9)
    results = llm.generate(prompts, SamplingParams(seed=1, max_tokens=1, logprobs=20), use_tqdm=False)
    for result in results:
        truth = reference_logprobs(judge.models[0], result)[-1]
        errors = [abs(entry.logprob - float(truth[token])) for token, entry in result.outputs[0].logprobs[0].items()]
        assert max(errors) < 0.1


def test_no_step_synchronises_with_the_host(qwen):
    llm, _ = qwen
    params = SamplingParams(
        max_tokens=40, top_p=0.9, top_k=20, repetition_penalty=1.1, logit_bias={3: 1}, logprobs=2, prompt_logprobs=1
    )
    before = llm.stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        llm.generate(random_prompts(5, 300, 4000, seed=5), params, use_tqdm=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    after = llm.stats()
    assert after["restarts"] == 0
    assert after["steps"] - before["steps"] > 2 * (after["plans"] - before["plans"])


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_real_checkpoint_on_ray_agrees_with_transformers(num_ranks, monkeypatch):
    if torch.cuda.device_count() < num_ranks:
        share_one_gpu(monkeypatch)
    settings = {"distributed_executor_backend": "ray", "tensor_parallel_size": num_ranks, "num_scheduler_steps": 8}
    if num_ranks > 1:  # between ranks that share a card, each collective of each warm-up shape takes milliseconds
        settings |= {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 256}
    with LLM(SMOLLM, gpu_memory_utilization=0.2, **settings) as llm:
        results = llm.chat([[{"role": "user", "content": each}] for each in QUESTIONS], scored(32), use_tqdm=False)
        stats, description = llm.stats(), llm._driver.info.description
    print(description, results[0].outputs[0].text)
    assert "triton decode and triton prefill" in description
    assert " graphs" in description
    assert stats["steps"] > 2 * stats["plans"]
    assert stats["compiles_after_warmup"] == stats["restarts"] == 0
    Judge(SMOLLM).check(results)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "minimax-m2"])
def test_two_ranks_with_captured_collectives_agree_with_transformers(tiny, name, monkeypatch):
    if torch.cuda.device_count() < 2:
        share_one_gpu(monkeypatch)
    folder, model = tiny(name)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 128, "num_gpu_blocks_override": 64}
    with LLM(folder, dtype="float32", tensor_parallel_size=2, skip_tokenizer_init=True, **settings) as llm:
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0)
        results = llm.generate(random_prompts(50, 9), params, use_tqdm=False)
        assert " graphs" in llm._driver.info.description
    for result in results:
        assert_agrees(model, result, tolerance=1e-3)


def test_a_grammar_holds_beside_speculation_and_fp8():
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 4, "maxItems": 4}
    settings = {"quantization": "fp8", "kv_cache_dtype": "fp8", "speculative_config": {"num_speculative_tokens": 4}}
    week = " Monday, Tuesday, Wednesday, Thursday, Friday."
    prompts = ["Four colours, as JSON:", week * 6]
    params = [
        SamplingParams(seed=1, max_tokens=150, structured_outputs={"json": schema}),
        SamplingParams(temperature=0, max_tokens=150),
    ]
    with LLM(SMOLLM, max_num_seqs=4, max_model_len=512, max_num_batched_tokens=32, **settings) as llm:
        llm.generate(prompts, params, use_tqdm=False)  # which compiles the grammar, so that the rows start together
        guided, free = (result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False))
        stats, description = llm.stats(), llm._driver.info.description
    jsonschema.validate(json.loads(guided.text), schema)
    assert free.text.startswith(week * 5)
    assert " graphs" in description
    assert stats["accepted_draft_tokens"] > 0 and stats["prefix_hit_tokens"] > 0
    assert stats["compiles_after_warmup"] == stats["restarts"] == 0
