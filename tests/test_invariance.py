"""In float32, what a request yields does not depend on how the engine happens to run it."""

import pytest

from paceline import LLM, SamplingParams
from tests.checkpoints import random_prompts

pytestmark = pytest.mark.slow

STEM = random_prompts(100, seed=1)[0]["prompt_token_ids"]
PROMPTS = [
    *random_prompts(3, 50, 17, 1),
    *({"prompt_token_ids": STEM[:length]} for length in (100, 96, 96)),
    {"prompt_token_ids": [4, 5, 6, 7] * 6},
]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=40, prompt_logprobs=1),
    SamplingParams(seed=1, max_tokens=33, logprobs=2, prompt_logprobs=0),
    SamplingParams(seed=2, max_tokens=40, n=2, top_p=0.8, top_k=30),
    SamplingParams(temperature=0, max_tokens=45, frequency_penalty=0.7, presence_penalty=0.4, repetition_penalty=1.3),
    SamplingParams(seed=3, max_tokens=40, min_p=0.05, stop_token_ids=list(range(20)), min_tokens=9),
    SamplingParams(seed=4, max_tokens=1),
    SamplingParams(seed=5, max_tokens=30, logit_bias={8: 9, 9: 9}, frequency_penalty=0.2, logprobs=0),
    SamplingParams(temperature=0, max_tokens=30, logit_bias={4: 20, 5: 20}, logprobs=1),
]
PLAIN = {"device": "cpu", "skip_tokenizer_init": True, "max_model_len": 144, "max_num_seqs": 16}
SPECULATION = {"method": "ngram", "num_speculative_tokens": 3}


def flattened(results):
    """The token ids and finish reasons, and all logprobs."""
    entries = [
        entry
        for result in results
        for each in (result.prompt_logprobs, *(output.logprobs for output in result.outputs))
        for entry in each or ()
        if entry
    ]
    replies = [[(output.token_ids, output.finish_reason) for output in result.outputs] for result in results]
    return replies, [value.logprob for entry in entries for value in entry.values()]


def tightened(settings, family):
    """The sizes above suit Llama. Windows need less to be short of memory, and a recurrent state more to start."""
    if "num_gpu_blocks_override" not in settings:
        return settings
    factor = {"llama": 1, "gemma3": 0.7, "qwen3.5": 3, "glm-5": 1}[family]
    return settings | {"num_gpu_blocks_override": int(factor * settings["num_gpu_blocks_override"])}


def assert_same(results, expected):
    replies, logprobs = flattened(results)
    assert replies == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=2e-4)


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen3.5", "glm-5"])
def family(request):
    """With one kind of cache, with windows or a recurrent state beside it, and with latent vectors and an indexer."""
    return request.param


@pytest.fixture(scope="module")
def expected(tiny, family):
    """Each request alone, a step at a time, with no cache of prefixes."""
    with LLM(tiny(family)[0], num_scheduler_steps=1, enable_prefix_caching=False, **PLAIN) as llm:
        return flattened([llm.generate(*pair, use_tqdm=False)[0] for pair in zip(PROMPTS, PARAMS, strict=True)])


@pytest.mark.parametrize(
    ("settings", "exercised"),
    [
        ({"num_scheduler_steps": 8}, lambda stats: stats["steps"] > 4 * stats["plans"]),
        ({"num_scheduler_steps": "auto"}, lambda stats: stats["prefix_hit_tokens"] >= 32),
        ({"num_scheduler_steps": 1, "max_num_batched_tokens": 7}, lambda stats: stats["steps"] > 60),
        ({"num_scheduler_steps": 3, "max_num_seqs": 2}, lambda stats: stats["steps"] > 100),
        ({"num_scheduler_steps": 5, "block_size": 4, "num_gpu_blocks_override": 36}, lambda s: s["preemptions"] > 0),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 16}, lambda stats: stats["plans"] > 1),
        ({"num_scheduler_steps": 4, "speculative_config": SPECULATION}, lambda s: s["accepted_draft_tokens"] > 5),
        (
            {"speculative_config": SPECULATION, "max_num_batched_tokens": 20, "num_gpu_blocks_override": 9},
            lambda stats: stats["preemptions"] > 0 and stats["draft_tokens"] > 0,
        ),
    ],
    ids=["steps", "prefix", "chunks", "queue", "preemption", "unchunked", "speculation", "everything"],
)
def test_outputs_do_not_depend_on_the_schedule(tiny, family, expected, settings, exercised, monkeypatch):
    # The pacer goes by measured times, which would make the schedule follow the machine's load.
    monkeypatch.setattr("paceline.worker.runner._Mark.seconds_since", lambda *_: 0.005)
    with LLM(tiny(family)[0], **PLAIN | tightened(settings, family)) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        assert exercised(llm.stats())
        assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)  # now with every prompt cached
        stats = llm.stats()
    assert stats["free_blocks"] == stats["total_blocks"]
    assert stats["restarts"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}, {"speculative_config": SPECULATION}])
def test_the_gpu_yields_what_the_cpu_does(tiny, family, expected, settings, monkeypatch):
    """Nine rows and these lengths fill no bucket, so every graph runs padded."""
    monkeypatch.setattr("paceline.scheduler.sharing.SHORTEST_PREFIX", 16)
    monkeypatch.setattr("paceline.scheduler.sharing.LEAST_SAVING", 1)
    tight = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 70, "num_gpu_blocks_override": 9}
    with LLM(tiny(family)[0], num_scheduler_steps=8, **PLAIN | tightened(tight | settings, family)) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        stats = llm.stats()
    assert stats["preemptions"] > 0
    assert stats["compiles_after_warmup"] == stats["restarts"] == 0


def test_the_samples_of_a_prompt_differ(expected):
    first, second = expected[0][2]
    assert first != second


def test_requests_differ_from_each_other_and_by_the_engines_seed(tiny):
    replies = []
    for seed in (0, 0, 1):
        with LLM(tiny()[0], seed=seed, **PLAIN) as llm:
            replies.append([each.outputs[0].token_ids for each in llm.generate([PROMPTS[0]] * 2, use_tqdm=False)])
    assert replies[0] == replies[1] != replies[2]
    assert replies[0][0] != replies[0][1]
