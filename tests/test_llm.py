import gc
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from paceline import LLM, EngineError, SamplingParams, TokensPrompt
from tests.checkpoints import SMOLLM, VOCAB_SIZE, random_prompts, reference_logprobs

pytestmark = pytest.mark.slow

CPU = {"device": "cpu", "skip_tokenizer_init": True}
COUNTING = "Count: 1, 2, 3, 4, 5,"


@pytest.fixture(scope="module")
def small(tiny):
    with LLM(tiny()[0], max_model_len=32, num_scheduler_steps=8, **CPU) as llm:
        yield llm


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOLLM, device="cpu", num_scheduler_steps=8, max_model_len=256) as llm:
        yield llm


def reply(llm, prompt, **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0, **params}), use_tqdm=False)[0].outputs[0]


def assert_serves(llm):
    assert len(reply(llm, {"prompt_token_ids": [1, 2]}, max_tokens=3, ignore_eos=True).token_ids) == 3
    stats = llm.stats()
    assert (stats["free_blocks"], stats["running"], stats["waiting"]) == (stats["total_blocks"], 0, 0)


def test_chat_uses_the_template_and_stops_at_eos(smol):
    messages = [{"role": "user", "content": "What is the capital of France? One word."}]
    (result,) = smol.chat(messages, SamplingParams(temperature=0, max_tokens=None), use_tqdm=False)
    assert result.prompt.endswith("<|im_start|>assistant\n")
    assert "Paris" in result.outputs[0].text
    assert "<|im_end|>" not in result.outputs[0].text
    assert (result.outputs[0].token_ids[-1], result.outputs[0].finish_reason) == (2, "stop")


@pytest.mark.parametrize(("keep", "text"), [(False, " 6, "), (True, " 6, 7, 8")])
def test_a_stop_string_inside_a_window_trims_text_and_tokens(smol, keep, text):
    output = reply(smol, COUNTING, max_tokens=40, stop=["7, 8", "never"], include_stop_str_in_output=keep, logprobs=0)
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", "7, 8")
    assert smol.get_tokenizer().decode(output.token_ids) == " 6, 7, 8"
    assert len(output.logprobs) == len(output.token_ids)
    assert_serves(smol)


def test_a_stream_comes_step_by_step_and_never_leaks_a_stop_string(smol):
    items = list(smol.stream(COUNTING, SamplingParams(temperature=0, max_tokens=40, stop=["7, 8", "6, 9"])))
    assert "".join(item.outputs[0].text for item in items) == " 6, "
    assert [len(item.outputs[0].token_ids) for item in items] == [1] * 8
    assert [item.finished for item in items] == [False] * 7 + [True]


def test_stop_token_ids_and_min_tokens(smol):
    (comma,) = smol.get_tokenizer().encode(",")
    output = reply(smol, COUNTING, stop_token_ids=[comma])
    assert (output.text, output.token_ids[-1], output.stop_reason) == (" 6", comma, comma)
    assert comma not in reply(smol, COUNTING, stop_token_ids=[comma], min_tokens=6, max_tokens=6).token_ids
    assert reply(smol, COUNTING, stop=",", min_tokens=4).text == " 6, 7"


def test_a_bad_word_is_kept_out_but_its_beginning_is_not(smol):
    assert reply(smol, COUNTING, max_tokens=5).text == " 6, 7"
    text = reply(smol, COUNTING, max_tokens=5, bad_words=["6, 7"]).text
    assert text.startswith(" 6,") and "6, 7" not in text
    assert "6" not in reply(smol, COUNTING, max_tokens=3, bad_words=["6"]).text
    a, b = smol.get_tokenizer().convert_tokens_to_ids(["1", "2"])
    with pytest.raises(ValueError, match="bad_words leave no token") as caught:
        reply(smol, COUNTING, allowed_token_ids=[a, b], bad_words=["11", "2"])
    assert caught.value.field == "bad_words"


def test_allowed_token_ids_give_the_likeliest_of_those(small, tiny):
    allowed, prompt = [5, 17, 40, VOCAB_SIZE - 1], [1, 2, 3]
    tokens = reply(small, prompt, allowed_token_ids=allowed, max_tokens=12, ignore_eos=True).token_ids
    logits = tiny()[1](torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1, allowed]
    assert tokens == [allowed[index] for index in logits.argmax(1)] and len(tokens) == 12


def test_token_ids_are_a_prompt_in_any_of_vllms_forms(small):
    def prompts(given):
        return [result.prompt_token_ids for result in small.generate(given, SamplingParams(max_tokens=1))]

    for one in (TokensPrompt(prompt_token_ids=[1, 2]), [1, 2], (1, 2), np.array([1, 2]), torch.tensor([1, 2])):
        assert (prompts(one), prompts([one, [3]])) == ([[1, 2]], [[1, 2], [3]])
    assert prompts(torch.tensor([[1, 2], [3, 4]])) == [[1, 2], [3, 4]]


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], structured_outputs={"choice": ["a"]})
    clone = params.clone()
    assert clone == params
    clone.stop.append("b")
    clone.structured_outputs.choice.append("b")
    assert params.stop == params.structured_outputs.choice == ["a"]


def test_after_a_reset_nothing_earlier_is_reused_not_even_a_running_requests(small):
    def num_cached():
        return small.generate(list(range(7, 27)), SamplingParams(max_tokens=1))[0].num_cached_tokens

    running = small.stream(list(range(7, 27)), SamplingParams(max_tokens=12, ignore_eos=True))
    tokens = next(running).outputs[0].token_ids
    assert num_cached() == 16
    assert small.reset_prefix_cache()
    assert len(tokens + [token for item in running for token in item.outputs[0].token_ids]) == 12
    assert [num_cached(), num_cached()] == [0, 16]


def test_a_progress_bar_shows_only_on_a_terminal(small, capsys, monkeypatch):
    small.generate([1])
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    small.generate([1])
    assert "Generating: 100%" in capsys.readouterr().err


def test_ignore_eos_and_special_tokens(smol):
    forced = {"logit_bias": {2: 100}, "max_tokens": 2}
    assert reply(smol, "Hi", **forced).token_ids == [2]
    assert reply(smol, "Hi", ignore_eos=True, **forced).text == ""
    assert reply(smol, "Hi", ignore_eos=True, skip_special_tokens=False, **forced).text == "<|im_end|>" * 2
    assert reply(smol, "Hi", detokenize=False, max_tokens=2).text == ""


def test_logprobs_are_the_raw_models_with_ranks(small, tiny):
    params = SamplingParams(temperature=3, logit_bias={7: 100}, max_tokens=3, logprobs=4, prompt_logprobs=2)
    (result,) = small.generate(random_prompts(6), params, use_tqdm=False)
    expected, output = reference_logprobs(tiny()[1], result), result.outputs[0]
    assert result.prompt_logprobs[0] is None
    tokens = result.prompt_token_ids[1:] + output.token_ids
    entries = zip(tokens, result.prompt_logprobs[1:] + output.logprobs, expected, [2] * 5 + [4] * 3, strict=True)
    for token, entry, row, count in entries:
        assert list(entry) == list(dict.fromkeys([token, *row.topk(count).indices.tolist()]))
        for other, value in entry.items():
            assert value.logprob == pytest.approx(row[other].item(), abs=1e-4)
            assert value.rank == (row > row[other]).sum() + 1
    assert output.cumulative_logprob == pytest.approx(expected[-3:, 7].sum().item(), abs=1e-3)


def test_prompts_around_the_context_limit(small):
    output = reply(small, random_prompts(31), max_tokens=20)
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    with pytest.raises(ValueError, match=r"32 tokens.*no room.* 32"):
        reply(small, random_prompts(32))
    with pytest.raises(ValueError, match=r"33 tokens.* 32"):
        reply(small, random_prompts(33))
    (scored,) = small.generate(random_prompts(32), SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    assert (len(scored.prompt_logprobs), scored.outputs[0].token_ids) == (32, [])


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ({"prompt_token_ids": []}, {}, "prompt 1: the prompt is empty"),
        ("", {}, "empty"),
        ({"prompt_token_ids": [1, VOCAB_SIZE]}, {}, f"token id {VOCAB_SIZE}, outside the vocabulary"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.5]}, {}, "prompt_token_ids must be an integer"),
        ({"tokens": [1]}, {}, "no field 'tokens'"),
        (7, {}, "must be a string"),
        ([1, "a"], {}, "prompt_token_ids must be an integer"),
        ([1], {"bad_words": ["x"]}, "bad_words need a tokenizer"),
        ("text", {}, "skip_tokenizer_init"),
        ({"prompt_token_ids": [1]}, {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias has token id"),
        ({"prompt_token_ids": [1]}, {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids has token id"),
        ({"prompt_token_ids": [1]}, {"logprobs": 21}, "max_logprobs allows 20"),
        ({"prompt_token_ids": [1]}, {"stop": "x"}, "stop strings need a tokenizer"),
    ],
)
def test_a_bad_request_is_refused_before_any_is_queued(small, prompt, params, message):
    before = small.stats()["prompt_tokens"]
    with pytest.raises(ValueError, match=message):
        small.generate([{"prompt_token_ids": [1]}, prompt], [SamplingParams(), SamplingParams(**params)])
    assert small.stats()["prompt_tokens"] == before
    assert_serves(small)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in ("temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty")),
        *[("temperature", -1), ("temperature", math.inf), ("top_p", 0), ("top_p", 1.1), ("frequency_penalty", 3)],
        *[("top_k", 1.5), ("top_k", -2), ("n", 0), ("n", True), ("seed", 2**64), ("max_tokens", 0)],
        *[("min_tokens", 17), ("logprobs", -1), ("stop", [""]), ("stop", "\ud800"), ("stop_token_ids", 3)],
        *[("logit_bias", {1: math.nan}), ("logit_bias", {"x": 1}), ("ignore_eos", "yes")],
        *[("allowed_token_ids", []), ("allowed_token_ids", ["1"]), ("bad_words", [" "]), ("bad_words", ["\ud800"])],
    ],
)
def test_a_bad_parameter_is_named(small, name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})
    changed_later = SamplingParams()
    setattr(changed_later, name, value)
    with pytest.raises(ValueError, match=name):
        small.generate(random_prompts(2), changed_later)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 4}, "unknown setting 'max_num_seq'; did you mean 'max_num_seqs'"),
        ({"gpu_memory_utilization": math.nan}, "gpu_memory_utilization"),
        ({"num_scheduler_steps": 0}, "num_scheduler_steps"),
        ({"dtype": "int8"}, "dtype"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "uni"}, "needs distributed_executor_backend"),
        ({"max_model_len": 257}, "max_model_len is 257, but the model's limit is 256"),
        ({"max_model_len": 65, "num_gpu_blocks_override": 4}, "max_model_len is 65, but the KV cache holds 64"),
    ],
)
def test_a_bad_setting_is_named(tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny()[0], **CPU | settings)


def test_the_context_drops_to_the_cache_so_that_no_request_blocks_the_others(tiny, caplog):
    with caplog.at_level(logging.WARNING), LLM(tiny()[0], num_gpu_blocks_override=4, **CPU) as llm:
        assert "max_model_len drops from 256 to 64" in caplog.text
        with pytest.raises(ValueError, match=r"100 tokens.* 64"):
            reply(llm, random_prompts(100))
        results = llm.generate(random_prompts(63, 5, 20), SamplingParams(max_tokens=None), use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == [1, 59, 44]


def test_the_cache_is_no_larger_than_its_requests_or_a_gibibyte(small, smol):
    assert small.stats()["total_blocks"] == 256 * 32 // 16
    assert smol.stats()["total_blocks"] == 2**30 // (2 * 30 * 3 * 64 * 4 * 16)


def test_numpy_values_torch_types_and_none_are_taken(tiny):
    with LLM(tiny()[0], dtype=torch.float32, max_num_seqs=np.int64(2), enforce_eager=None, **CPU) as llm:
        assert len(reply(llm, {"prompt_token_ids": np.arange(3)}, max_tokens=np.int32(2)).token_ids) == 2
        assert len(reply(llm, {"prompt_token_ids": list(np.arange(3))}, max_tokens=2).token_ids) == 2
        assert llm.generate([], use_tqdm=False) == []


def test_leaving_a_stream_aborts_it_and_other_calls_may_run_meanwhile(small):
    prompts, params = random_prompts(3, 4), SamplingParams(temperature=0, max_tokens=25)
    expected = [result.outputs[0].token_ids for result in small.generate(prompts, params, use_tqdm=False)]
    kept, left = small.stream(prompts[0], params), small.stream(prompts, params)
    items = [next(kept)]
    next(left)
    left.close()
    assert reply(small, prompts[1], max_tokens=25).token_ids == expected[1]
    assert [token for item in [*items, *kept] for token in item.outputs[0].token_ids] == expected[0]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: reply(small, each, max_tokens=25).token_ids, prompts * 4)) == expected * 4
    assert_serves(small)


def test_a_stream_that_is_collected_in_mid_step_is_aborted_after_it(small, monkeypatch):
    step, abort, in_step = small._driver.step, small._driver.abort, []
    streams = [small.stream(random_prompts(3), SamplingParams(max_tokens=25))]
    next(streams[0])

    def collecting_step(timeout_s):
        in_step.append(True)
        streams.clear()
        try:
            return step(timeout_s)
        finally:
            in_step.clear()

    aborts = []
    monkeypatch.setattr(small._driver, "step", collecting_step)
    monkeypatch.setattr(small._driver, "abort", lambda request_id: (aborts.append(bool(in_step)), abort(request_id)))
    assert_serves(small)
    assert aborts == [False]


def test_the_checkpoints_defaults_apply_only_without_sampling_params(tiny, tmp_path):
    folder = shutil.copytree(tiny()[0], tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    with LLM(folder, **CPU) as llm:
        for params, num_distinct, length in [(None, 1, 5), (SamplingParams(), 8, 16)]:
            results = llm.generate(random_prompts(3) * 8, params, use_tqdm=False)
            replies = {tuple(result.outputs[0].token_ids) for result in results}
            assert (len(replies), len(min(replies))) == (num_distinct, length)
        assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=5)


def test_the_engine_serves_on_after_ctrl_c(small, monkeypatch):
    step = small._driver.step

    def interrupted(timeout_s):
        os.kill(os.getpid(), signal.SIGINT)
        return step(timeout_s)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(small._driver, "step", interrupted)
        reply(small, random_prompts(3), max_tokens=25)
    assert_serves(small)


def test_a_closed_engine_says_so_and_leaves_others_alone(tiny, small):
    llm = LLM(tiny("opt")[0], **CPU)
    assert_serves(llm)
    llm.close()
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        reply(llm, random_prompts(3))
    del llm
    gc.collect()
    assert_serves(small)


def test_the_generate_command():
    command = [sys.executable, "-m", "paceline", "generate", SMOLLM, COUNTING, "--temperature", "0", "--device", "cpu"]
    done = subprocess.run([*command, "--max-tokens", "5"], capture_output=True, text=True, check=True)
    assert done.stdout == f"> {COUNTING}\n 6, 7\n\n"
    assert "sdpa decode and sdpa prefill (Triton compiles no CPU code)" in done.stderr
    failed = subprocess.run([*command, "--top-p", "2"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr) == (1, "paceline: error: top_p must be a number in (0, 1], not 2.0\n")


def test_the_longest_replies_start_first(tiny):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (10, 10, 10, 30)]
    with LLM(tiny()[0], max_num_seqs=2, num_scheduler_steps=1, **CPU) as llm:
        results = llm.generate(random_prompts(5, 5, 5, 5), params, use_tqdm=False)
        assert llm.stats()["steps"] < 35  # in the order given, 40 or more
    assert [len(result.outputs[0].token_ids) for result in results] == [10, 10, 10, 30]
