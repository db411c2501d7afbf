"""Sleep and new weights, as a training loop uses them, against the trainer's own model."""

import asyncio
import copy
import json
import tempfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, AsyncLLM, EngineError, LoRARequest, SamplingParams
from paceline.frontend import training
from tests.checkpoints import TINY, assert_agrees, save_adapter, save_tiny
from tests.quantizers import WRITERS, quantize_checkpoint
from tests.trainer import PLAIN, PROMPTS, SCORED, assert_serves, trained

CPU = {"device": "cpu", "skip_tokenizer_init": True, "max_num_seqs": 2, "max_model_len": 64}
DOWN = "model.layers.1.mlp.down_proj.weight"


def held_bytes(llm):
    """By the last matrix of an MLP, and by the cache."""
    stepper = llm._driver._group._runner._stepper
    tensors = stepper.model.sublayers[-1].part._down.matrix.data, stepper.planes[0]
    return [tensor.untyped_storage().nbytes() for tensor in tensors]


@pytest.fixture
def llm(tiny):
    with LLM(tiny()[0], enable_sleep_mode=True, **CPU) as llm:
        yield llm


@pytest.mark.parametrize("name", [name for name in TINY if not name.startswith("llama-rope")])
def test_each_family_takes_its_named_parameters_after_discarding_its_weights(tiny, name):
    folder, model = tiny(name)
    with LLM(folder, **CPU) as llm:
        assert_serves(llm, model)
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.load_weights((model := trained(model)).named_parameters())
        llm.wake_up(tags=["kv_cache"])
        assert assert_serves(llm, model).num_cached_tokens == 0


def test_each_kind_of_source_replaces_the_weights_and_the_prefixes(llm, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_FILE_BYTES", 10_000)
    monkeypatch.setattr(tempfile, "tempdir", str(spool := tmp_path / "spool"))
    spool.mkdir()
    first, second, third = (trained(tiny()[1], seed) for seed in range(3))
    first.save_pretrained(tmp_path / "first", max_shard_size="100KB")

    def through_one_buffer():
        buffer = torch.empty(10**5)
        for name, parameter in third.named_parameters():
            yield name, buffer[: parameter.numel()].view_as(parameter).copy_(parameter)

    assert_serves(llm, tiny()[1])
    for source, model in [(tmp_path / "first", first), (second.state_dict(), second), (through_one_buffer(), third)]:
        llm.load_weights(source)
        assert assert_serves(llm, model).num_cached_tokens == 0
        assert assert_serves(llm, model).num_cached_tokens > 0
    assert not list(spool.iterdir())


def test_a_trainers_wrappers_may_show_in_the_names(llm, tiny):
    model = trained(tiny()[1])
    pairs = model.named_parameters(prefix="module._orig_mod")
    llm.load_weights((name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."), each) for name, each in pairs)
    assert_serves(llm, model)


def test_random_weights_give_way_and_adapters_outlast_a_load_and_a_sleep(tiny, tmp_path):
    folder, model = tiny("llama-biased-tied")
    request, adapted = LoRARequest("a", 1, tmp_path), save_adapter(model, tmp_path)
    with LLM(folder, load_format="dummy", enable_lora=True, **CPU) as llm:
        llm.generate(PROMPTS, PLAIN, lora_request=request, use_tqdm=False)
        llm.load_weights(model.named_parameters())
        assert_serves(llm, adapted, lora_request=request)
        llm.sleep()
        llm.wake_up()
        assert_serves(llm, adapted, lora_request=request)
        assert_serves(llm, model)


def test_buffers_keep_their_latest_values_unless_they_are_given(tiny, tmp_path):
    folder, model = tiny("deepseek-v3")
    model = trained(model)
    model.get_buffer("model.layers.1.mlp.gate.e_score_correction_bias").neg_()
    with LLM(folder, **CPU) as llm:
        llm.load_weights(model.state_dict())
        llm.load_weights((model := trained(model)).named_parameters())
        assert_serves(llm, model)
        save_file({name: each.data for name, each in model.named_parameters()}, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=r"no tensor .*e_score_correction_bias"):
            llm.load_weights(tmp_path)


def test_new_weights_are_quantised_as_at_start_up(tiny, tmp_path):
    (model := trained(tiny()[1])).save_pretrained(tmp_path)
    with LLM(tiny()[0], quantization="fp8", **CPU) as llm, LLM(tmp_path, quantization="fp8", **CPU) as fresh:
        llm.load_weights(model.named_parameters())
        ours, theirs = (each.generate(PROMPTS, SCORED, use_tqdm=False)[0] for each in (llm, fresh))
    assert ours.prompt_logprobs == theirs.prompt_logprobs


def test_a_quantised_model_takes_only_its_own_format(tmp_path):
    model, writer = save_tiny("llama", tmp_path / "plain", intermediate_size=160), WRITERS["gptq-act-order"]
    trained(model).save_pretrained(tmp_path / "later")
    old, new = (quantize_checkpoint(tmp_path / name, tmp_path / name, writer())[0] for name in ("plain", "later"))
    with LLM(old, **CPU) as llm, LLM(new, **CPU) as fresh:
        with pytest.raises(ValueError, match="layer 0 are quantised in another way"):
            llm.load_weights(model.named_parameters())
        llm.load_weights(new)
        ours, theirs = (each.generate(PROMPTS, SCORED, use_tqdm=False)[0] for each in (llm, fresh))
    assert ours.prompt_logprobs == theirs.prompt_logprobs


def test_a_bad_source_is_named_and_changes_nothing(llm, tiny, tmp_path):
    good = trained(tiny()[1]).state_dict()
    for source, message in [
        (good | {DOWN: good[DOWN].T}, r"layers\.1\.mlp\.down_proj\.weight has shape \(136, 96\)"),
        (good | {DOWN: good[DOWN].long()}, r"layers\.1\.mlp\.down_proj\.weight in torch\.int64"),
        (good | {DOWN: good[DOWN] / 0}, f"{DOWN} holds NaN or infinity"),
        (good | {DOWN: good[DOWN].to("meta")}, f"{DOWN} has no dense values"),
        (good | {DOWN: good[DOWN].numpy()}, f"{DOWN} is a ndarray"),
        (good | {"model.layers.1.mlp.other.weight": good[DOWN]}, r"a tensor layers\.1\.mlp\.other\.weight"),
        (good | {DOWN.replace("1", "2"): good[DOWN]}, r"a tensor layers\.2\.mlp\.down_proj\.weight"),
        ({name: each for name, each in good.items() if name != DOWN}, r"no tensor layers\.1\.mlp\.down_proj\.weight"),
        ([*good.items(), (DOWN, good[DOWN])], f"{DOWN} twice"),
        (tiny()[1].parameters(), "pairs, but it gave a Parameter"),
        (tiny()[1], "not a LlamaForCausalLM"),
        (iter([]), "no tensors"),
        (tiny("mistral")[0], "another model"),
        (tiny("llama-rope-linear")[0], "another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.load_weights(source)
    with pytest.raises(OSError, match="has no weights"):
        llm.load_weights(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(OSError, match="truncated"):
        llm.load_weights(tmp_path)
    assert_serves(llm, tiny()[1])
    assert llm.stats()["restarts"] == 0


def test_a_checkpoint_that_a_trainer_saved_for_itself_is_the_same_model(llm, tiny, tmp_path):
    trained(tiny()[1]).bfloat16().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"use_cache": False, "eos_token_id": 7}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    llm.load_weights(str(tmp_path))
    expected = copy.deepcopy(tiny()[1])
    expected.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_serves(llm, expected)


def test_a_head_cannot_part_from_the_embedding_that_holds_it(tiny):
    folder, model = tiny("llama-biased-tied")
    with LLM(folder, **CPU) as llm:
        with pytest.raises(ValueError, match=r"lm_head\.weight differs from the embedding"):
            llm.load_weights(model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1})
        llm.load_weights((model := trained(model)).state_dict())
        assert_serves(llm, model)


def test_sleep_frees_the_memory_and_waking_takes_it_back_in_two_stages(llm, tiny):
    assert_serves(llm, tiny()[1])
    weights, cache = held_bytes(llm)
    llm.wake_up()
    for _ in range(2):
        llm.sleep()
    assert held_bytes(llm) == [0, 0] and llm.is_sleeping()
    with pytest.raises(EngineError, match=r"asleep: call wake_up\(\) for its weights and kv_cache"):
        llm.generate(PROMPTS)
    with pytest.raises(EngineError, match=r'wake_up\(tags=\["weights"\]\) before'):
        llm.load_weights(tiny()[0])
    llm.wake_up(["weights"])
    assert held_bytes(llm) == [weights, 0] and llm.is_sleeping()
    with pytest.raises(EngineError, match=r"for its kv_cache$"):
        llm.generate(PROMPTS)
    llm.wake_up()
    assert held_bytes(llm) == [weights, cache] and not llm.is_sleeping()
    assert assert_serves(llm, tiny()[1]).num_cached_tokens == 0


def test_discarded_weights_are_never_served(llm, tiny):
    for level in (1, 2, 1):
        llm.sleep(level)
    llm.wake_up()
    with pytest.raises(ValueError, match="no tensor"):
        llm.load_weights({DOWN: torch.zeros(1)})
    with pytest.raises(EngineError, match=r"discarded the weights: call load_weights\(\)"):
        llm.generate(PROMPTS)
    llm.load_weights(tiny()[0])
    assert_serves(llm, tiny()[1])


def test_without_room_the_engine_sleeps_on_and_can_wake_later(llm, tiny, monkeypatch):
    (_, cache), resize = held_bytes(llm), torch.UntypedStorage.resize_

    def without_room(storage, size):
        if size == cache:
            raise torch.OutOfMemoryError("the trainer has it")
        return resize(storage, size)

    llm.sleep()
    with monkeypatch.context() as patch, pytest.raises(EngineError, match=r"no room to wake up.*the trainer has it"):
        patch.setattr(torch.UntypedStorage, "resize_", without_room)
        llm.wake_up()
    assert held_bytes(llm) == [0, 0] and llm.is_sleeping()
    llm.wake_up()
    assert_serves(llm, tiny()[1])


def test_no_command_cuts_into_a_reply(llm, tiny):
    stream, model = llm.stream(PROMPTS, SamplingParams(max_tokens=24)), trained(tiny()[1])
    next(stream)
    for call in (llm.sleep, lambda: llm.load_weights(model.named_parameters())):
        with pytest.raises(EngineError, match="1 request is unfinished"):
            call()
    stream.close()
    llm.load_weights(model.named_parameters())
    assert_serves(llm, model)


def test_bad_levels_and_tags_are_named(llm):
    with pytest.raises(ValueError, match=r"level must be 1.* not 3"):
        llm.sleep(3)
    for tags in (["weights", "cache"], 1):
        with pytest.raises(ValueError, match="tags must be a list of 'weights' or 'kv_cache'"):
            llm.wake_up(tags)
    assert not llm.is_sleeping()


def test_the_async_engine_has_the_same_calls(tiny):
    async def run(model):
        async with AsyncLLM(tiny()[0], **CPU) as llm:
            await llm.sleep(2)
            assert await llm.is_sleeping()
            await llm.wake_up()
            await llm.load_weights(model.named_parameters())
            assert_agrees(model, (await llm.generate(PROMPTS, SCORED))[0])

    asyncio.run(run(trained(tiny()[1])))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3-next", "glm-5"])
def test_graphs_serve_new_weights_and_come_back_after_a_sleep(tiny, name):
    folder, model = tiny(name)
    with LLM(folder, **CPU | {"device": "cuda"}, dtype="float32") as llm:
        runner = llm._driver._group._runner
        graphs = dict(runner._graphs._graphs)
        llm.load_weights(copy.deepcopy(model := trained(model)).cuda().named_parameters())
        assert graphs and runner._graphs._graphs == graphs
        assert_serves(llm, model)
        llm.sleep()
        llm.wake_up()
        assert_serves(llm, model)
        assert runner.num_graphs == len(graphs) and llm.stats()["compiles_after_warmup"] == 0
