"""Nothing compiles after warm-up, on any chip. The models have no memory behind them, and no kernel runs."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.attention.batch import Prefill, Shape
from paceline.checkpoint.description import describe, read_model
from paceline.checkpoint.drafts import read_draft
from paceline.config import EngineConfig, SpeculativeConfig
from paceline.device.chips import CHIPS
from paceline.device.launcher import Launcher, variant_of
from paceline.worker.collectives import Collectives
from paceline.worker.rank import Rank
from paceline.worker.step.graphs import Graphs
from paceline.worker.step.stepper import Stepper
from paceline.worker.tensors import EmptyTensors
from tests.checkpoints import tiny_config
from tests.test_draft_models import drafter_of


class Counter(Launcher):
    def run(self, kernel, grid, arguments, keywords):
        self._variants.add(variant_of(kernel, arguments, keywords))


@pytest.mark.parametrize("chip", ["gfx942", "sm90"])
@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("gemma3", {"hidden_size": 3072, "intermediate_size": 8192}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("qwen3-moe", {"num_experts": 128, "num_hidden_layers": 1}, {"speculative_config": SpeculativeConfig()}),
        ("qwen3.5-moe", {}, {"speculative_config": SpeculativeConfig()}),
        ("glm-5", {"quantization_config": {"quant_method": "mxfp4"}}, {"load_format": "dummy", "enable_lora": True}),
    ],
)
def test_no_step_launches_a_variant_that_warm_up_did_not(chip, family, sizes, settings):
    config, launch = EngineConfig(model="none", max_num_batched_tokens=2500, **settings), Counter(CHIPS[chip], 128)
    spec, alone = describe(tiny_config(family, **sizes).to_dict(), {}), Collectives(torch.device("meta"))
    stepper = Stepper(Rank(config, spec, EmptyTensors(), torch.bfloat16, 256, launch, alone))
    stepper.allocate_cache(1, 256)
    stepper.run_every_size()
    Graphs(config, stepper).warm_up()
    warm = launch.num_variants
    for rows in (1, 2, 3, 13, 33, 100, 255):
        for length in (2, 37, 700, 2200):
            stepper.forward(Shape(rows + length, rows, True, prefills=(Prefill(rows, rows, length, 0),)), rows + 1)
        stepper.forward(Shape(rows, rows))
        stepper.forward(Shape(rows, rows, shares_prefixes=True))
        stepper.finish(rows, 1)
    assert launch.num_variants == warm > 10


@pytest.mark.parametrize("family", ["gemma3", "qwen3-moe-some-dense", "qwen3.5-moe", "glm-5"])
def test_the_warm_up_of_graphs_skips_repeated_layers_but_no_size_of_product(family):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, keywords):
            if "mm" in operator.__name__:
                calls.append((operator, *(each.shape for each in arguments)))
            return operator(*arguments, **keywords)

    config = EngineConfig(model="none", max_num_batched_tokens=64, max_num_seqs=4)
    spec, launch = describe(tiny_config(family).to_dict(), {}), Counter(CHIPS["gfx942"], 128)
    spec = replace(spec, layers=spec.layers * 2)
    stepper = Stepper(
        Rank(config, spec, EmptyTensors(), torch.bfloat16, 256, launch, Collectives(torch.device("meta")))
    )
    stepper.allocate_cache(1, 256)
    graphs, calls = Graphs(config, stepper), []
    with Products():
        graphs.warm_up()
        warmed, num_variants, calls[:] = list(calls), launch.num_variants, []
        for piece in graphs.pieces().values():
            piece()
    assert set(warmed) == set(calls) and launch.num_variants == num_variants
    assert 0 < len(warmed) < 0.6 * len(calls)


@pytest.mark.parametrize("kind", ["qwen3.5-moe", "eagle", "small-llama"])
def test_nor_does_a_drafter(tmp_path, kind):
    """On this device, reading a value on the host is an error, as it is within a graph."""
    speculation = SpeculativeConfig(**drafter_of(kind, tmp_path).save(tmp_path))
    config = EngineConfig(model=str(tmp_path), load_format="dummy", speculative_config=speculation, max_num_seqs=40)
    spec, launch, alone = read_model(config), Counter(CHIPS["sm90"], 128), Collectives(torch.device("meta"))
    rank = Rank(config, spec, EmptyTensors(), torch.bfloat16, 64, launch, alone)
    stepper = Stepper(rank, draft=read_draft(config, spec, 64))
    stepper.allocate_cache(1, 64)
    stepper.run_every_size()
    Graphs(config, stepper).warm_up()
    warm = launch.num_variants
    for rows in (1, 3, 13, 23):
        mixed = (Shape(rows + each, rows, True, prefills=(Prefill(rows, rows, each, 9),)) for each in (2, 700, 2200))
        for shape in (Shape(5 * rows, 5 * rows, tokens_per_row=5), Shape(rows, rows), *mixed):
            stepper.forward(shape)
            stepper.drafter.follow(shape)
    assert launch.num_variants == warm > 10
