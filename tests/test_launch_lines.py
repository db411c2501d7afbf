"""Lines that were written for `vllm serve`, and arguments for vLLM's `LLM`, as far as the settings that they give."""

import json
import re
import shlex
from collections import Counter

import pytest

from paceline import commands
from paceline.checkpoint.description import read_model
from paceline.commands import serve
from paceline.config import EngineConfig, PoolerConfig, SpeculativeConfig
from paceline.frontend.checkpoint import open_checkpoint
from paceline.service.config import ServerConfig
from paceline.vllm_settings.rules import Honoured, Ignored, Refused
from paceline.vllm_settings.table import ROWS, RULES
from tests import vllm_names

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
ORIGINS = ["https://a.example", "http://localhost:3000"]


def lookups(shortest, longest):
    return SpeculativeConfig(prompt_lookup_min=shortest, prompt_lookup_max=longest)


@pytest.fixture
def launch(monkeypatch):
    """Gives the settings with which `paceline serve` would start."""

    def read(line):
        configs = []
        monkeypatch.setattr(serve, "run", lambda arguments: configs.append(serve.read_config(arguments)))
        monkeypatch.setattr(commands, "start_logging", lambda _: None)
        commands.main(["serve", *shlex.split(line)])
        return configs[0]

    return read


def test_each_of_vllms_settings_has_one_row():
    counts = Counter(name for row in ROWS for name in row.names)
    assert {name: counts[name] for name in vllm_names.OF_LLM + vllm_names.OF_SERVER if counts[name] != 1} == {}


def test_a_row_says_honoured_exactly_if_there_is_such_a_setting():
    for name, rule in RULES.items():
        if isinstance(rule, Honoured):
            struct = EngineConfig if name in vllm_names.OF_LLM and not rule.own_name else ServerConfig
            assert (rule.own_name or name) in struct.__struct_fields__
        else:
            assert name not in EngineConfig.__struct_fields__


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m -tp 2 -dp=2", {"tensor_parallel_size": 2, "data_parallel_size": 2}),
        ("m -pp 2 -ep", {"pipeline_parallel_size": 2, "enable_expert_parallel": True}),
        ("m --tensor-parallel 4 --max_num_seqs=8", {"tensor_parallel_size": 4, "max_num_seqs": 8}),
        ("m --no-enable_prefix_caching --revision=a_b", {"enable_prefix_caching": False, "revision": "a_b"}),
        ("m --served-model-name a b --served_model_name c", {"served_model_name": ["a", "b", "c"]}),
        ("--served-model-name a m --served-model-name b", {"served_model_name": ["a", "b"]}),
        ("m --api-key 123 other", {"api_key": ["123", "other"]}),
        ("--enable-auto-tool-choice m --tool-call-parser mistral", {"tool_call_parser": "mistral"}),
        ("m --reasoning-parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m --max-model-len 32k --max-num-batched-tokens 2K", {"max_model_len": 32000, "max_num_batched_tokens": 2048}),
        ("m --max-model-len 32.3k", {"max_model_len": 32300}),
        ("m --max-model-len auto", {}),
        ("m --max-model-len -1", {}),
        ("m --kv-cache-dtype fp8_e4m3 -q fp8", {"kv_cache_dtype": "fp8", "quantization": "fp8"}),
        ("m --distributed-executor-backend mp --load-format safetensors --attention-backend ROCM_AITER_FA", {}),
        ("m -pp 1 --no-enable-lora --cpu-offload-gb 0 --tokenizer-mode auto --quantization None", {}),
        ("m -O3 -cc.cudagraph_mode=FULL --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2", {}),
        ("m --disable-log-stats --disable-uvicorn-access-log", {"disable_log_stats": True, "log_requests": False}),
        ("m --uvicorn-log-level warning --shutdown-timeout 5", {"log_requests": False, "drain_timeout_s": 5}),
        ("m --drain-timeout-s 7 --shutdown-timeout 5", {"drain_timeout_s": 7}),
        (f"m --hf-overrides '{json.dumps({'rope_scaling': YARN})}'", {"hf_overrides": {"rope_scaling": YARN}}),
        ("m --hf_overrides.a_b.c 1.5 --hf-overrides.a_b.d=x.y", {"hf_overrides": {"a_b": {"c": 1.5, "d": "x.y"}}}),
        ("m --default-chat-template-kwargs '{\"a\": false}'", {"default_chat_template_kwargs": {"a": False}}),
        ("m -sc.num_speculative_tokens 2", {"speculative_config": SpeculativeConfig(num_speculative_tokens=2)}),
        ("m -sc.method ngram_gpu -sc.moe_backend triton", {"speculative_config": SpeculativeConfig(method="ngram")}),
        ("m -sc.prompt_lookup_max 10", {"speculative_config": SpeculativeConfig(prompt_lookup_max=8)}),
        ("m -sc.prompt_lookup_max 1", {"speculative_config": lookups(1, 1)}),
        ("m -sc.prompt_lookup_min 5", {"speculative_config": lookups(5, 5)}),
        ("m -sc.prompt_lookup_min 3", {"speculative_config": lookups(3, 4)}),
        ("m --hf-overrides.a+ x,y --hf-overrides.a+=z -cc.custom_ops+=all", {"hf_overrides": {"a": ["x", "y", "z"]}}),
        ("m --hf-overrides.length 32K", {"hf_overrides": {"length": 32768}}),
        ("m --kv-cache-dtype bfloat16 --tokenizer-mode deepseek_v32", {}),
        ("m --revision None --max-model-len None --reasoning-parser '' --chat-template= --max-num-seqs ''", {}),
        (f"--allowed-origins '{json.dumps(ORIGINS)}' m", {"allowed_origins": ORIGINS}),
        ("m --runner auto --convert embed", {"runner": "pooling"}),
        ("m --pooler-config.normalize false", {"pooler_config": PoolerConfig(use_activation=False)}),
        ("m --ssl-keyfile k --ssl-certfile c", {"ssl_keyfile": "k", "ssl_certfile": "c"}),
        (f"m --allowed-origins '{json.dumps(ORIGINS)}'", {"allowed_origins": ORIGINS}),
        (f"m --allowed-origins {' '.join(ORIGINS)} --root-path /a", {"allowed_origins": ORIGINS, "root_path": "/a"}),
    ],
)
def test_a_line_gives_these_settings(launch, line, expected):
    assert launch(line) == ServerConfig(model="m", **expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --lora-modules a=b c=d", "lora_modules needs enable_lora"),
        ("m -dcp 2 --enable-eplb", "decode_context_parallel_size is not supported: use tensor.*\nenable_eplb is not"),
        ("m --runner pooling --convert classify", "convert='classify': Paceline generates and embeds"),
        ("m --middleware auth.Check", "middleware is not supported: do that in a proxy"),
        ("m --logprobs-mode processed_logprobs", "logprobs_mode is not supported"),
        (
            "m --hf-token hf_secret",
            "hf_token is not supported: set the variable HF_TOKEN, which reaches the workers too$",
        ),
        ('m --speculative-config \'{"method": "medusa"}\'', "use ngram, mtp, eagle3 or draft_model"),
        ("m --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is not supported"),
        ("m --kv-cache-dtype fp8_e5m2", "kv_cache_dtype='fp8_e5m2': it must be one of auto, fp8"),
        ("m --tokenizer-mode mistral --load-format mistral", "tokenizer_mode.*\nbad setting load_format.*remove it"),
        ("m -sc.prompt_lookup_min 3 -sc.prompt_lookup_max 2", "must not exceed"),
        ("m --uvicorn-log-level inf", "uvicorn_log_level='inf': it must be one of"),
        ("m -tp ''", "bad setting tensor_parallel_size"),
        ("m --ssl-certfile ''", "bad setting ssl_certfile"),
        ("m -q bitsandbytes", "bad setting quantization='bitsandbytes'"),
        ("m --max-model-len 32kb", "bad setting max_model_len='32kb'"),
        ("m --hf-overrides {a:1}", "hf_overrides='{a:1}': it is not valid JSON"),
        ("m --hf-overrides.a", "--hf-overrides.a needs a value"),
        ("m --ssl-keyfile k", "need ssl_certfile"),
        ("m --ssl-certfile c --ssl-cert-reqs 2", "needs ssl_ca_certs"),
        ("m --allowed-origins https://a.example/", "a browser sends the form"),
        ("m --allowed-origins '[1]'", "bad setting allowed_origins"),
        ("m --root-path llm", "bad setting root_path"),
        ("m --model other", "two models"),
        ("--served-model-name a", "give a MODEL"),
    ],
)
def test_a_line_is_refused_with_what_to_do(launch, line, message):
    with pytest.raises(SystemExit, match=message):
        launch(line)


def test_no_flag_is_dropped_in_silence(launch, caplog):
    def flags(kind):
        rows = [row for row in ROWS if isinstance(row.rule, kind)]
        words = {name: "" if name in row.switches.split() else "7" for row in rows for name in row.names}
        names = words.keys() - set(ServerConfig.__struct_fields__)
        return names, " ".join(f"--{name} {words[name]}" for name in names)

    names, line = flags(Ignored)
    assert launch(f"m {line}") == ServerConfig(model="m")
    assert set(re.findall(r"(\w+) has no effect: ", caplog.text)) == names
    names, line = flags(Refused)
    with pytest.raises(SystemExit) as caught:
        launch(f"m {line}")
    assert set(re.findall(r"(\w+) is not supported: ", str(caught.value))) == names


def test_a_config_file_of_vllms_reads_as_its_flags_do(launch, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        "model: m\nmax-model-len: 8k\napi-key: 007\nenable-lora: false\npipeline-parallel-size: '1'\n"
        "hf-overrides: '{\"a\": 1}'\nallowed-origins: '[\"*\"]'\nuvicorn-log-level: info\nshutdown-timeout: '3'"
    )
    expected = {"api_key": "007", "hf_overrides": {"a": 1}, "allowed_origins": ["*"], "drain_timeout_s": 3}
    assert launch(f"--config {path}") == ServerConfig(model="m", max_model_len=8000, **expected)
    assert launch(f"other --config {path} --max-model-len auto") == ServerConfig(model="other", **expected)


def test_llms_arguments_follow_the_same_table(caplog):
    usual = {"disable_log_stats": True, "swap_space": 4, "enable_lora": False, "max_lora_rank": None, "hf_token": True}
    usual |= {"distributed_executor_backend": "mp", "max_model_len": -1, "data_parallel_size": 1, "hf_overrides": None}
    assert EngineConfig.parse({"model": "m", **usual}) == EngineConfig(model="m")
    assert [message.split()[0] for message in caplog.messages] == ["disable_log_stats", "swap_space", "'mp'"]
    for name, value in {"cpu_offload_gb": 4, "chat_template": "{{ 1 }}"}.items():
        with pytest.raises(ValueError, match=f"^{name} is not supported: "):
            EngineConfig.parse({"model": "m", name: value})
    with pytest.raises(ValueError, match="unknown setting 'api_key'"):
        EngineConfig.parse({"model": "m", "api_key": "k"})


def checkpoint(folder, settings, **engine_settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return EngineConfig.parse({"model": folder, "skip_tokenizer_init": True, **engine_settings})


def qwen(**entries):
    return {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1, "max_position_embeddings": 1024, **entries}


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [{"rope_theta": 5e5, "rope_scaling": None}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}],
)
def test_yarn_by_either_name_equals_editing_a_file_of_either_age(tmp_path, stored, name):
    def rope(settings, **overrides):
        spec = read_model(checkpoint(tmp_path, qwen(**settings), hf_overrides=overrides))
        return spec.longest_context, spec.attentions[0].rope.parameters

    assert rope(stored, **{name: YARN}) == rope({"rope_theta": 5e5, "rope_scaling": YARN})
    assert rope(stored, **{name: YARN}) == (4096, YARN | {"rope_theta": 5e5})
    assert rope(stored, rope_theta=7e5) == (1024, {"rope_type": "default", "rope_theta": 7e5})


def test_an_override_that_would_miss_its_entry_is_refused(tmp_path):
    ropes = {kind: {"rope_type": "default", "rope_theta": 5e5} for kind in ("full_attention", "sliding_attention")}
    text = {"num_hidden_layers": 6, "rope_parameters": ropes}
    gemma = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    for overrides, message in [
        ({"rope_scaling": YARN}, "within text_config"),
        ({"text_config": {"rope_scaling": YARN}}, "for each of full_attention, sliding_attention"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_model(checkpoint(tmp_path, gemma, hf_overrides=overrides))
    overrides = {"text_config": {"rope_parameters": {"full_attention": YARN}}}
    *_, sliding, full = read_model(checkpoint(tmp_path, gemma, hf_overrides=overrides)).attentions
    assert (sliding.rope.parameters, full.rope.parameters) == (ropes["sliding_attention"], YARN | {"rope_theta": 5e5})


def test_sampling_defaults_can_be_overridden(tmp_path):
    def defaults(**overrides):
        return open_checkpoint(checkpoint(tmp_path, qwen(), override_generation_config=overrides)).sampling_defaults

    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.9}')
    assert defaults(temperature=0, top_k=None, max_new_tokens=9) == {"temperature": 0, "top_p": 0.9, "max_tokens": 9}
    for overrides, message in [({"top_p": 2}, "top_p must be"), ({"temp": 1}, "no field 'temp'")]:
        with pytest.raises(ValueError, match=f"override_generation_config.*{message}"):
            defaults(**overrides)
