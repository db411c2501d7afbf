"""What the worker's structure promises: ranges of layers, and one cache for layers of any size."""

from unittest.mock import Mock

import pytest
import torch

from paceline.attention.batch import Batch
from paceline.attention.core import StateCache, TokenCache
from paceline.attention.paged import torch_backends
from paceline.cache_groups import FullGroup, StateGroup, WindowGroup, pages_per_block
from paceline.checkpoint.description import read_model
from paceline.checkpoint.files import weight_files
from paceline.config import EngineConfig
from paceline.device.chips import CPU
from paceline.device.launcher import Launcher
from paceline.hardware.workloads import Row, Workload
from paceline.worker.cache import CacheLayout
from paceline.worker.collectives import Collectives
from paceline.worker.model import Model
from paceline.worker.rank import Rank
from paceline.worker.step.stepper import Stepper
from paceline.worker.tensors import FileTensors

HOST = torch.device("cpu")


@pytest.mark.parametrize("name", ["llama-biased-tied", "qwen3-next", "opt-350m"])
def test_two_ranges_of_layers_compute_what_the_whole_model_does(tiny, name):
    config = EngineConfig(model=tiny(name)[0], max_num_seqs=2)
    spec, workload = read_model(config), Workload([Row(0, 20)], config.block_size)

    def rank(tensors):
        return Rank(config, spec, tensors, torch.float32, 64, Launcher(CPU, 2, runs_triton=False), Collectives(HOST))

    whole = Stepper(rank(FileTensors(weight_files(config))))
    whole.apply(workload.plan(whole.layout.groups))
    whole.allocate_cache(64, 64)
    whole.forward(workload.shape)
    expected, logits = torch.zeros(2, 20, whole.head.num_logits)
    whole.head(whole.hidden[:20], expected)

    files = [FileTensors(weight_files(config)) for _ in range(2)]
    first, last = Model(rank(files[0]), range(1)), Model(rank(files[1]), range(1, len(spec.layers)))
    memories = whole.layout.divide(whole.layout.allocate(64, HOST), whole.tables.block_tables)
    for mixer, memory in zip(first.mixers + last.mixers, memories, strict=True):
        mixer.attach(memory, 64)
    hidden = torch.full((20, spec.hidden_size), torch.nan)
    for model in (first, last):
        model.forward(Batch(whole.scratch.rows, whole.scratch.tokens, workload.shape), hidden)
    last.head(hidden, logits)
    assert torch.equal(logits, expected)
    assert (first.head, last.embedding) == (None, None)
    assert not files[0].unread & files[1].unread
    assert any("layers.0." in each for each in files[1].unread) and any("layers.1." in each for each in files[0].unread)


@pytest.mark.parametrize("name", ["llama-biased-tied", "gpt-oss"])
def test_the_last_attention_of_a_long_step_is_only_for_the_ends_of_its_prompts(tiny, name, monkeypatch):
    config = EngineConfig(model=tiny(name)[0], max_num_seqs=4)
    spec, workload = read_model(config), Workload([Row(0, 1), Row(0, 20), Row(0, 2), Row(0, 7)], config.block_size)
    launch, tensors = Launcher(CPU, 2, runs_triton=False), FileTensors(weight_files(config))
    stepper = Stepper(Rank(config, spec, tensors, torch.float32, 64, launch, Collectives(HOST)))
    stepper.apply(workload.plan(stepper.layout.groups))
    stepper.allocate_cache(64, 64)
    stepper.forward(workload.shape)
    samples = stepper.scratch.samples.tokens[:4]
    expected = stepper.hidden[samples]

    monkeypatch.setattr(torch_backends, "prefill", spy := Mock(wraps=torch_backends.prefill))
    stepper.forward(workload.shape, num_samples=4)
    torch.testing.assert_close(stepper.hidden[samples], expected)
    lengths = [[row.length for row in call.args[-1]] for call in spy.call_args_list]
    assert lengths == [[20, 2, 7]] * (len(spec.layers) - 1) + [[2, 2, 2]]


FULL, WINDOWED = TokenCache(64), TokenCache(64, window=8)


@pytest.mark.parametrize(
    ("needs", "groups"),
    [
        ([FULL] * 6, [FullGroup(1)]),
        (([WINDOWED] * 5 + [FULL]) * 2, [FullGroup(1), WindowGroup(5, 8)]),
        ([FULL] * 2 + [WINDOWED] * 7, [FullGroup(2), WindowGroup(7, 8)]),
        (([WINDOWED] * 5 + [TokenCache(32)]) * 4, [FullGroup(1), WindowGroup(10, 8)]),
        (([StateCache(9, 64)] * 3 + [FULL]) * 2, [FullGroup(1), StateGroup(9)]),
    ],
    ids=["alike", "five to one", "no common factor", "two sizes", "recurrent"],
)
def test_every_layer_has_memory_of_its_own_and_a_block_keeps_its_size(needs, groups):
    layout = CacheLayout([needs], block_size=4)
    assert list(layout.groups) == groups
    assert layout.block_bytes == 4 * sum(need.bytes_per_token for need in needs if isinstance(need, TokenCache))

    lanes = [group.pages_per_block for group in groups]
    tables = [each.view(-1, 1, 1) for each in torch.arange(sum(lanes)).split(lanes)]
    planes = layout.allocate(-(-sum(lanes) // pages_per_block(groups)), HOST)
    memories = layout.divide(planes, tables)
    for index, (pages, table) in enumerate(memories):
        pages[table.flatten()] = index
    for index, (need, (pages, table)) in enumerate(zip(needs, memories, strict=True)):
        size = 4 * need.bytes_per_token if isinstance(need, TokenCache) else need.num_vectors * need.vector_bytes
        assert (pages[table.flatten()] == index).sum() >= size
