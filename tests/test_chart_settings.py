"""The chart's check of `settings`, against the server's own reading of the command that the chart makes."""

import argparse
import runpy

import pytest

from paceline.commands import serve
from paceline.config import SpeculativeConfig
from tests.chart import DEPLOY, needs_helm, render, serve_command, template


def arguments_of(job):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return parser.parse_args(serve_command(job)[2:])


def test_the_schema_is_up_to_date():
    script = runpy.run_path(DEPLOY.parent / "scripts" / "generate_chart_schema.py")
    text = script["SCHEMA_FILE"].read_text()
    assert text == script["generate"](text), "the settings have changed: run `python scripts/generate_chart_schema.py`"


@needs_helm
def test_every_spelling_that_the_server_can_read_is_accepted():
    spellings = {
        "max_model_len": ("8192", 8192),
        "max_num_seqs": ([4, None, "8"], 8),
        "max_num_batched_tokens": ("null", None),
        "max_body_bytes": (20_000_000, 20_000_000),
        "gpu_memory_utilization": ("0.5", 0.5),  # as `helm --set` gives it
        "step_timeout_s": ("1e3", 1000),
        "restart_window_s": (60, 60),
        "block_size": ("32", 32),
        "num_scheduler_steps": ("auto", "auto"),
        "dtype": ("half", "half"),
        "seed": ("null", None),
        "revision": (1234567, "1234567"),
        "tokenizer": (None, None),
        "root_path": ("/llm", "/llm"),
        "served_model_name": (["chat", 7], ["chat", "7"]),
        "allowed_origins": (["https://a.example", "https://b.example"], ["https://a.example", "https://b.example"]),
        "hf_overrides": ({"rope_theta": 5}, {"rope_theta": 5}),
        "enforce_eager": (True, True),
        "enable_chunked_prefill": (False, False),
        "distributed_executor_backend": ("ray", "ray"),
        "speculative_config": (
            [{"method": "ngram"}, '{"prompt_lookup_max": 3}'],
            SpeculativeConfig(prompt_lookup_max=3),
        ),
    }
    others = {"no_enable_prefix_caching": True, "config": "/etc/paceline.yaml", "taken_back": None}
    job = render(settings={name: spelt for name, (spelt, _) in spellings.items()} | others)["RayJob"]
    arguments = arguments_of(job)
    config_file, arguments.config = arguments.config, None
    config = serve.read_config(arguments)
    assert {name: getattr(config, name) for name in spellings} == {name: read for name, (_, read) in spellings.items()}
    assert (config.enable_prefix_caching, config_file) == (False, "/etc/paceline.yaml")


@needs_helm
@pytest.mark.parametrize(("given", "read"), [([30, 50], [30, 50]), ("[30, 50]", [30, 50]), ([], None), (None, None)])
def test_the_server_gets_the_stages_and_their_layers(given, read):
    job = render(tensorParallelSize=4, pipelineParallelSize=2, settings={"pipeline_layer_partition": given})["RayJob"]
    config = serve.read_config(arguments_of(job))
    assert (config.pipeline_parallel_size, config.num_ranks, config.pipeline_layer_partition) == (2, 8, read)


@needs_helm
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_modle_len": 4096}, "'max_modle_len' not allowed"),
        ({"a b": 1}, "'a b' not allowed"),
        ({"max_model_len": "long"}, "/settings/max_model_len"),
        ({"max_num_seqs": 0}, "/settings/max_num_seqs"),
        ({"max_n": [1, 1.5]}, "/settings/max_n/1"),
        ({"gpu_memory_utilization": 1.5}, "/settings/gpu_memory_utilization"),
        ({"root_path": "llm"}, "/settings/root_path"),
        ({"dtype": "bf16"}, "'bfloat16'"),
        ({"enforce_eager": "true"}, "/settings/enforce_eager"),
        ({"speculative_config": {"num_tokens": 2}}, "'num_tokens' not allowed"),
        ({"distributed_executor_backend": "uni"}, "/settings/distributed_executor_backend"),
        ({"tensor_parallel_size": 2}, "use the value `tensorParallelSize`"),
        ({"pipeline_parallel_size": 2}, "use the value `pipelineParallelSize`"),
        ({"pipeline_layer_partition": [3, 4]}, "has 2 for pipelineParallelSize=1"),
        ({"pipeline_layer_partition": [0]}, "/settings/pipeline_layer_partition/0"),
        ({"ssl_certfile": "/tls.pem"}, "'ssl_certfile' not allowed"),
        ({"api_key": "k"}, "use the value `apiKey`"),
    ],
)
def test_a_bad_setting_fails_at_render_time(settings, cause):
    result = template({"settings": settings})
    assert result.returncode != 0
    assert cause in result.stderr
