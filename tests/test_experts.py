import pytest
import torch

from paceline.attention.architectures import ARCHITECTURES
from paceline.attention.launcher import Launcher
from paceline.config import EngineConfig
from paceline.worker.checkpoint import read_model
from paceline.worker.collectives import Collectives
from paceline.worker.kernels import Kernels, torch_experts, triton_experts
from paceline.worker.kernels.operands import Experts, Linear
from paceline.worker.stepper import Stepper
from paceline.worker.tensors import RandomTensors
from tests.checkpoints import tiny_config
from tests.device_state import DEVICE, DTYPES, assert_close, launcher


def draw(dtype, num_tokens, count=6, per_token=3, hidden=136, inner=72, renormalize=True):
    """Inputs, the router's scores, and experts."""
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    up, down = normal(count, 2 * inner, hidden) / hidden**0.5, normal(count, hidden, inner) / inner**0.5
    experts = Experts(Linear(normal(count, hidden)), up, down, "silu", per_token, renormalize)
    return normal(num_tokens, hidden), normal(num_tokens, count), experts


def mix(launch, inputs, scores, experts, accumulate=True):
    out = torch.full_like(inputs, 0.5 if accumulate else torch.nan)
    Kernels(launch).mix_experts(inputs, scores, experts, out, accumulate)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_tokens", "accumulate"), [(1, True), (2, False), (9, True), (50, True)])
def test_mixing_agrees_with_torch(dtype, num_tokens, accumulate):
    operands = draw(dtype, num_tokens, renormalize=accumulate)
    assert_close(mix(launcher(), *operands, accumulate), mix(None, *operands, accumulate))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_expert_may_get_several_tiles_of_tokens_or_none(dtype):
    inputs, scores, experts = draw(dtype, 40, count=9, per_token=2, hidden=128, inner=32)
    scores[:, 8] += 20
    scores[:, :3] -= 20
    assert_close(mix(launcher(), inputs, scores, experts), mix(None, inputs, scores, experts))


@pytest.mark.parametrize("dtype", DTYPES)
def test_routing_breaks_ties_to_the_lowest_and_stays_in_range(dtype):
    nan, inf = torch.nan, torch.inf
    rows = [[0, 2, 1, 2, 1, 1], [nan] * 6, [-inf] * 6, [inf, nan, -inf, 1, inf, -1], [-5, -4, -3, -2, -1, -200]]
    scores, experts = torch.tensor(rows, dtype=dtype, device=DEVICE), draw(dtype, 1, renormalize=False)[2]
    chosen, shares = triton_experts.route(launcher(), scores, experts)
    expected_chosen, expected_shares = torch_experts.route(scores, experts)
    assert chosen.tolist() == expected_chosen.tolist() == [[1, 3, 2], [0, 1, 2], [0, 1, 2], [0, 4, 3], [4, 3, 2]]
    assert_close(shares, expected_shares)


@pytest.mark.parametrize("dtype", DTYPES)
def test_inert_tokens_harm_no_other(dtype):
    inputs, scores, experts = draw(dtype, 7)
    clean = mix(launcher(), inputs, scores, experts)
    inputs[::2], scores[::2] = torch.nan, torch.nan
    assert torch.equal(mix(launcher(), inputs, scores, experts)[1::2], clean[1::2])


def test_grouping_lists_more_pairs_than_one_chunk():
    chosen = torch.rand(1100, 3).argsort(1)[:, :2].to(DEVICE, torch.int32).contiguous()
    groups = triton_experts._group(launcher(), chosen, 3)
    for expert, (members, count) in enumerate(zip(groups.members, groups.counts, strict=True)):
        assert members[:count].tolist() == (chosen.flatten() == expert).nonzero()[:, 0].tolist()


class Recorder(Launcher):
    """Notes the variants of the experts' kernels, and runs nothing."""

    def run(self, kernel, grid, arguments, keywords):
        if kernel.fn.__module__ == triton_experts.__name__:
            self._variants.add((kernel.fn, *keywords.items(), *(each is None for each in arguments)))


@pytest.mark.parametrize("chip", ["gfx942", "gfx1030", "sm90"])
def test_warm_up_launches_every_variant(tmp_path, chip):
    tiny_config("qwen3-moe", num_experts=128, num_experts_per_tok=2, hidden_size=12).save_pretrained(tmp_path)
    config, launch, cpu = EngineConfig(model=str(tmp_path)), Recorder(ARCHITECTURES[chip], 4), torch.device("cpu")
    tensors = RandomTensors(torch.float32, cpu)
    stepper = Stepper(config, read_model(config), tensors, torch.float32, 256, launch, Collectives(cpu))
    stepper.allocate_cache(1)
    stepper.run_every_size()
    alone = Recorder(ARCHITECTURES[chip], 4)
    warm, experts = launch.num_variants, stepper.model._weights.layers[0].mlp
    for size in [*range(1, stepper.max_tokens, 97), 2, stepper.max_tokens]:
        for each in (launch, alone):
            mix(each, stepper.hidden[:size], torch.zeros(size, 128), experts)
    assert launch.num_variants == warm
    assert alone.num_variants == 5 + 2 * len(launch.architecture.expert_tiles)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 5, 200, 700, 8192])
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 1792)], ids=["qwen3-30b", "mixtral-eighth"])
def test_real_sizes_agree_with_torch_and_replay_exactly(sizes, num_tokens):
    inputs, scores, experts = draw(torch.bfloat16, num_tokens, *sizes)
    mix(launcher(), inputs, scores, experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mix(launcher(), inputs, scores, experts)
    scores.normal_()
    graph.replay()
    assert torch.equal(replayed, mix(launcher(), inputs, scores, experts))
    wide = experts._replace(up=experts.up.float(), down=experts.down.float())
    assert_close(replayed, mix(None, inputs.float(), scores, wide))
