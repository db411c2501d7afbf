"""Adapters that PEFT saves, against PEFT's own results."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, Client, InvalidRequestError, LoRARequest, SamplingParams
from paceline.commands import main
from paceline.errors import RequestError
from tests.checkpoints import SMOLLM, assert_agrees, random_prompts, save_adapter, save_tiny
from tests.device_state import DEVICE
from tests.quantizers import WRITERS, quantize_checkpoint
from tests.serving import serving

SCORED = SamplingParams(temperature=0, max_tokens=6, logprobs=0, prompt_logprobs=0)
SMALL = {"device": DEVICE.type, "dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 8, "enable_lora": True}
KINDS = {
    "all": {"r": 8, "lora_alpha": 16},
    "rs": {"r": 4, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]},
    "patterns": {"r": 2, "rank_pattern": {"v_proj": 12}, "alpha_pattern": {"layers.1.mlp.up_proj": 3, "v_proj": 30}},
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """For the tiny Llama: each request, and the model that it stands for."""
    found = [(None, tiny()[1])]
    for number, (name, settings) in enumerate(KINDS.items()):
        folder = tmp_path_factory.mktemp(name)
        found.append((LoRARequest(name, number + 1, folder), save_adapter(tiny()[1], folder, **settings)))
    return found


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny()[0], max_loras=3, **SMALL) as llm:
        yield llm


def check(llm, adapters, lengths=(40,)):
    """Each prompt runs under every adapter, so a prefix that crossed them would show."""
    cases = [(prompt, *adapter) for prompt in random_prompts(*lengths) for adapter in adapters]
    prompts, requests, models = map(list, zip(*cases, strict=True))
    results = llm.generate(prompts, SCORED, lora_request=requests, use_tqdm=False)
    unscored = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6), lora_request=requests, use_tqdm=False)
    for model, result, again in zip(models, results, unscored, strict=True):
        assert_agrees(model, result)
        assert again.outputs[0].token_ids == result.outputs[0].token_ids
    return unscored


def test_several_adapters_and_none_share_a_batch(llm, adapters):
    before = llm.stats()["steps"]
    results = check(llm, adapters)
    assert len({tuple(each.outputs[0].token_ids) for each in results}) == len(adapters)
    assert [each.num_cached_tokens for each in results] == [32] * len(adapters)
    assert llm.stats()["steps"] - before < 3 * 6


@pytest.mark.gpu
def test_graphs_serve_several_adapters_in_several_steps_a_plan(llm, adapters):
    before = llm.stats()
    check(llm, adapters, (40, 7))
    after = llm.stats()
    assert " graphs" in llm._driver.info.description
    assert after["steps"] - before["steps"] > after["plans"] - before["plans"]
    assert after["compiles_after_warmup"] == 0


@pytest.mark.parametrize(
    "settings",
    [{"max_loras": 1}, {"max_loras": 2, "num_gpu_blocks_override": 7, "speculative_config": {}, "max_model_len": 64}],
)
def test_more_adapters_than_places_take_turns(tiny, adapters, settings):
    with LLM(tiny()[0], max_num_batched_tokens=24, num_scheduler_steps=4, **SMALL | settings) as llm:
        check(llm, adapters, (30, 9))


@pytest.mark.parametrize("name", ["phi3", "glm4", "gpt2", "qwen3.5", "gemma4", "deepseek-v3", "qwen3-moe"])
def test_fused_reordered_and_transposed_matrices(tiny, tmp_path, name):
    targets = {
        "deepseek-v3": r".*(q_a_proj|q_b_proj|with_mqa|o_proj)",
        "qwen3-moe": r".*self_attn\.\w_proj",
    }
    folder, base = tiny(name)
    model = save_adapter(base, tmp_path, target_modules=targets.get(name, "all-linear"))
    with LLM(folder, **SMALL) as llm:
        check(llm, [(LoRARequest("a", 1, tmp_path), model), (None, base)], [20])


@pytest.mark.slow
def test_over_packed_weights_in_triton(tmp_path):
    base = save_tiny("llama", tmp_path / "plain", intermediate_size=160)
    quantized, decoded = quantize_checkpoint(tmp_path / "plain", tmp_path, WRITERS["compressed-int4-act-order"]())
    model = save_adapter(type(base).from_pretrained(decoded), tmp_path / "adapter")
    with LLM(quantized, attention_backend="triton", **SMALL) as llm:
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=0, prompt_logprobs=0)
        (result,) = llm.generate(random_prompts(9), params, lora_request=LoRARequest("a", 1, tmp_path / "adapter"))
    assert_agrees(model, result)


def test_a_name_and_a_folder_may_get_new_weights(llm, adapters, tmp_path):
    for source, model in adapters[1:3]:
        shutil.copytree(source.lora_path, tmp_path, dirs_exist_ok=True)
        check(llm, [(LoRARequest("same", 1, tmp_path), model)], [50])


def changed_settings(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def changed_tensor(name, tensor):
    def change(folder):
        path = folder / "adapter_model.safetensors"
        save_file(load_file(path) | {f"base_model.model.{name}.weight": tensor}, path)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (changed_settings(use_dora=True), "use_dora is not supported"),
        (changed_settings(modules_to_save=["lm_head"]), "modules_to_save is not supported"),
        (changed_settings(peft_type="IA3"), "peft_type is IA3"),
        (changed_settings(init_lora_weights="pissa_niter_4"), "changes the base model too"),
        (changed_tensor("lm_head.lora_A", torch.ones(8, 96)), "lm_head.lora_A.weight, but only the matrices"),
        (changed_tensor("model.layers.2.mlp.up_proj.lora_A", torch.ones(8, 96)), r"layers\.2\.mlp"),
        (changed_tensor("model.layers.0.mlp.up_proj.lora_A", torch.ones(8, 64)), r"this model's is \(136, 96\)"),
        (changed_tensor("model.layers.0.mlp.up_proj.lora_B", torch.full((136, 8), torch.nan)), "a NaN"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "adapter_model.safetensors"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"half"), "header"),
    ],
)
def test_an_unusable_adapter_fails_only_its_own_request(llm, adapters, tmp_path, change, cause):
    shutil.copytree(adapters[1][0].lora_path, tmp_path, dirs_exist_ok=True)
    change(tmp_path)
    with pytest.raises(RequestError, match=cause) as raised:
        llm.generate(random_prompts(5, 5), SCORED, lora_request=[LoRARequest("bad", 9, tmp_path), adapters[2][0]])
    assert raised.value.results[0] is None
    assert_agrees(adapters[2][1], raised.value.results[1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"max_lora_rank": 8}, "is 12, but max_lora_rank is 8"), ({"enable_lora": False}, "enable_lora")],
)
def test_the_settings_bound_the_adapters(tiny, adapters, settings, cause):
    with LLM(tiny()[0], **SMALL | settings) as llm, pytest.raises(RequestError, match=cause):
        llm.generate(random_prompts(5), lora_request=adapters[3][0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_modules": ["a=b"], "enable_lora": False}, "lora_modules needs enable_lora"),
        ({"lora_modules": ["just-a-name"]}, "NAME=PATH"),
        ({"lora_modules": ["a=b", '{"name": "a", "path": "c"}']}, "names 'a' twice"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        LLM("none", **SMALL | settings)


def test_batch_rows_choose_by_model(tmp_path):
    base = save_tiny("llama", tmp_path / "base", vocab_size=49152)
    models = {"tuned": save_adapter(base, tmp_path / "adapter"), str(tmp_path / "base"): base}
    rows = [{"model": name, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 1} for name in (*models, "typo")]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row | {"return_token_ids": True}) + "\n" for row in rows))
    flags = [f"--tokenizer={SMOLLM}", "--device=cpu", "--enable-lora", "--lora-modules", f"tuned={tmp_path}/adapter"]
    main(["batch", str(tmp_path / "base"), f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl", *flags])
    *lines, refused = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for (name, model), line in zip(models.items(), lines, strict=True):
        body = line["response"]["body"]
        assert (body["model"], body["choices"][0]["token_ids"]) == (name, [greedy_token(model)])
    assert "'typo' does not exist" in json.dumps(refused)


def greedy_token(model):
    return int(model(torch.tensor([[5, 6, 7]])).logits[0, -1].argmax())


@pytest.mark.slow
def test_a_server_lists_loads_and_keeps_adapters_through_a_restart_of_two_ranks(tmp_path):
    base = save_tiny("llama", tmp_path / "base", vocab_size=49152)
    first, second = (save_adapter(base, tmp_path / name, r=rank) for name, rank in (("first", 8), ("second", 4)))
    flags = [f"--tokenizer={SMOLLM}", "--served-model-name=base", "-tp=2", "--allow-runtime-lora-updating"]
    with serving(tmp_path / "base", *flags, "--enable-lora", "--lora-modules", f"one={tmp_path}/first") as server:

        def answer(name):
            body = {"model": name, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 1, "return_token_ids": True}
            reply = server.http.post("/v1/completions", json=body)
            return reply.json()["choices"][0]["token_ids"][0] if reply.is_success else reply.status_code

        def change(route, name, path=None):
            return server.http.post(f"/v1/{route}_lora_adapter", json={"lora_name": name, "lora_path": path})

        assert [answer(name) for name in ("base", "one", "two")] == [greedy_token(base), greedy_token(first), 404]
        assert change("load", "two", str(tmp_path / "base")).status_code == 400
        assert change("load", "base", str(tmp_path / "second")).status_code == 400
        assert change("load", "two", str(tmp_path / "second")).is_success
        cards = server.http.get("/v1/models").json()["data"]
        assert [(each["id"], each.get("parent")) for each in cards] == [
            ("base", None),
            ("one", "base"),
            ("two", "base"),
        ]
        assert answer("two") == greedy_token(second) != greedy_token(first) != greedy_token(base)
        with Client(server.url) as client:
            requests = [LoRARequest("two", 1, ""), None, LoRARequest("one", 2, "")]
            results = client.generate([[5, 6, 7]] * 3, SamplingParams(temperature=0), lora_request=requests)
            assert [each.outputs[0].token_ids[0] for each in results] == list(map(greedy_token, (second, base, first)))
            with pytest.raises(InvalidRequestError, match="no adapter named 'three'"):
                client.chat(
                    [{"role": "user", "content": "a"}], lora_request=LoRARequest("three", 3, tmp_path / "first")
                )

        server.workers()[0].kill()
        server.await_log("the workers are back")
        assert answer("two") == greedy_token(second)
        assert change("unload", "two").is_success
        assert answer("two") == change("unload", "two").status_code == 404
