import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.checkpoint.spec import RoutingSpec
from paceline.worker.formats.plain import plain
from paceline.worker.ops import triton_experts
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.experts import Experts, Shared, mix_experts
from paceline.worker.ops.linear import Linear
from paceline.worker.ops.routing import ELSEWHERE, route
from tests.checkpoints import TINY, random_prompts, tiny_config
from tests.device_state import DEVICE, DTYPES, TORCH, assert_close, launcher


def draw(dtype, num_tokens, count=6, per_token=3, hidden=136, inner=72, renormalize=True):
    """Inputs, the router's scores, its rule, and experts."""
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    up, down = normal(count * 2 * inner, hidden) / hidden**0.5, normal(count * hidden, inner) / inner**0.5
    experts = Experts(Linear(plain(up), None, Epilogue("silu", True)), Linear(plain(down)), count)
    return normal(num_tokens, hidden), normal(num_tokens, count), RoutingSpec(per_token, renormalize), experts


def mix(form, inputs, scores, rule, experts, accumulate=True, own=None):
    out = torch.full_like(inputs, 0.5 if accumulate else torch.nan)
    mix_experts(form, inputs, route(form, scores, rule, own=own), experts, Shared(), out, accumulate)
    return out


def held(experts, own):
    """What a rank with those experts has."""

    def part(layer):
        height, order = layer.matrix.height // experts.num_experts, layer.matrix.order
        rows = slice(own.start * height, own.stop * height)
        matrix = layer.matrix.rows(rows)._replace(order=None if order is None else order[own.start : own.stop])
        return layer._replace(matrix=matrix, bias=None if layer.bias is None else layer.bias[rows])

    return Experts(part(experts.up), part(experts.down), len(own), experts.num_experts - len(own)) if own else None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_tokens", "accumulate"), [(1, True), (2, False), (9, True), (50, True)])
def test_mixing_agrees_with_torch(dtype, num_tokens, accumulate):
    operands = draw(dtype, num_tokens, renormalize=accumulate)
    assert_close(mix(launcher(), *operands, accumulate), mix(TORCH, *operands, accumulate))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_expert_may_get_several_tiles_of_tokens_or_none(dtype):
    inputs, scores, rule, experts = draw(dtype, 40, count=9, per_token=2, hidden=128, inner=32)
    scores[:, 8] += 20
    scores[:, :3] -= 20
    assert_close(mix(launcher(), inputs, scores, rule, experts), mix(TORCH, inputs, scores, rule, experts))


@pytest.mark.parametrize("dtype", DTYPES)
def test_routing_breaks_ties_to_the_lowest_and_stays_in_range(dtype):
    nan, inf = torch.nan, torch.inf
    rows = [[0, 2, 1, 2, 1, 1], [nan] * 6, [-inf] * 6, [inf, nan, -inf, 1, inf, -1], [-5, -4, -3, -2, -1, -200]]
    scores, rule = torch.tensor(rows, dtype=dtype, device=DEVICE), draw(dtype, 1, renormalize=False)[2]
    chosen, shares = route(launcher(), scores, rule)
    expected_chosen, expected_shares = route(TORCH, scores, rule)
    assert chosen.tolist() == expected_chosen.tolist() == [[1, 3, 2], [0, 1, 2], [0, 1, 2], [0, 4, 3], [4, 3, 2]]
    assert_close(shares, expected_shares)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        RoutingSpec(3, False),
        RoutingSpec(3, sigmoid=True),
        RoutingSpec(5, False, True, 2.5, num_groups=6, groups_per_token=2),
    ],
)
def test_each_rule_routes_as_in_torch(rule, biased):
    torch.manual_seed(0)
    scores, bias = torch.randn(50, 40, device=DEVICE)[:, :24], torch.randn(24, device=DEVICE) / 9 if biased else None
    scores[0], scores[1] = 0.0, torch.nan
    torch.testing.assert_close(route(launcher(), scores, rule, bias), route(TORCH, scores, rule, bias))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_biased_and_clamped_experts_beside_a_shared_one(dtype, gated):
    inputs, scores, rule, experts = draw(dtype, 9)
    up, down = (each._replace(bias=each.matrix.data[:, 0] * 9) for each in (experts.up, experts.down))
    experts = experts._replace(up=up._replace(epilogue=Epilogue("quick_gelu", True, 0.8, 1.0)), down=down)
    shared, outs = (
        Shared(-inputs, scores[:, 2] if gated else None, scores.stride(0)),
        torch.zeros_like(inputs).repeat(2, 1, 1),
    )
    for form, out in zip((launcher(), TORCH), outs, strict=True):
        mix_experts(form, inputs, route(form, scores, rule), experts, shared, out, False)
    assert_close(*outs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [1, 2, 40])
def test_ranks_with_whole_experts_compute_only_their_own_and_sum_to_all(dtype, num_tokens, monkeypatch):
    inputs, scores, rule, experts = draw(dtype, num_tokens, hidden=64, inner=32)
    scores[0] = torch.tensor([2, 0, 1, 3, 0, 4])  # the first rank has the token's last pair, and the second none
    multiply, products, total = triton_experts._multiply, [], 0
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    monkeypatch.setattr(
        triton_experts, "_multiply", lambda *given, **more: products.append(multiply(*given, **more)) or products[-1]
    )
    chosen = route(TORCH, scores, rule).experts.flatten()
    for own in (range(1), range(1, 2), range(2, 6)):
        operands = inputs, scores, rule, held(experts, own), False, own
        total += (term := mix(launcher(), *operands)).float()
        assert_close(term, mix(TORCH, *operands))
        for product in products[-2:]:
            assert product.isnan().all(1).tolist() == [each not in own for each in chosen.tolist()]
    assert_close(total.to(dtype), mix(TORCH, inputs, scores, rule, experts, False))


def poisoned(tensor, shape, **options):
    fresh = tensor.new_zeros(shape, **options)
    return fresh.fill_(torch.nan) if fresh.is_floating_point() else fresh


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rank_without_experts_gives_its_term_of_the_shared_one(dtype):
    inputs, scores, rule, _ = draw(dtype, 3)
    for form in (launcher(), TORCH):
        routes, out = route(form, scores, rule, own=range(6, 6)), torch.ones_like(inputs)
        mix_experts(form, inputs, routes, None, Shared(inputs, scores[:, 2], scores.stride(0)), out, True)
        assert routes.experts.unique().tolist() == [ELSEWHERE]
        assert_close(out, 1 + inputs * scores[:, 2:3].sigmoid())


@pytest.mark.parametrize("dtype", DTYPES)
def test_inert_tokens_harm_no_other(dtype):
    inputs, scores, rule, experts = draw(dtype, 7)
    clean = mix(launcher(), inputs, scores, rule, experts)
    inputs[::2], scores[::2] = torch.nan, torch.nan
    assert torch.equal(mix(launcher(), inputs, scores, rule, experts)[1::2], clean[1::2])


def test_grouping_lists_more_pairs_than_one_chunk():
    chosen = torch.rand(1100, 3).argsort(1)[:, :2].to(DEVICE, torch.int32).contiguous()
    groups = triton_experts._group(launcher(), chosen, 3)
    for expert, (members, count) in enumerate(zip(groups.members, groups.counts, strict=True)):
        assert members[:count].tolist() == (chosen.flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 5, 200, 700, 8192])
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 1792)], ids=["qwen3-30b", "mixtral-eighth"])
def test_real_sizes_agree_with_torch_and_replay_exactly(sizes, num_tokens):
    inputs, scores, rule, experts = draw(torch.bfloat16, num_tokens, *sizes)
    mix(launcher(), inputs, scores, rule, experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = mix(launcher(), inputs, scores, rule, experts)
    scores.normal_()
    graph.replay()
    assert torch.equal(replayed, mix(launcher(), inputs, scores, rule, experts))
    up, down = (each._replace(matrix=plain(each.matrix.data.float())) for each in (experts.up, experts.down))
    assert_close(replayed, mix(TORCH, inputs.float(), scores, rule, experts._replace(up=up, down=down)))


@pytest.mark.parametrize("name", ["glm4-moe", "gpt-oss", "gemma4-moe"])
def test_random_weights_spread_tokens_over_the_experts_of_a_deep_model(tmp_path, name, monkeypatch):
    """Benchmarks run on them, and would be flattered if few experts were read."""
    chosen = []

    def watched(launch, inputs, routes, experts, *rest):
        chosen.append(len(routes.experts.unique()) / experts.num_experts)
        mix_experts(launch, inputs, routes, experts, *rest)

    monkeypatch.setattr("paceline.worker.layers.mixture.mix_experts", watched)
    deep = {"num_hidden_layers": 30, "layer_types": None}
    nested = TINY[name][1].get("text_config")
    tiny_config(name, **{"text_config": nested | deep} if nested else deep).save_pretrained(tmp_path)
    with LLM(tmp_path, load_format="dummy", device="cpu", skip_tokenizer_init=True, max_model_len=64) as llm:
        llm.generate(random_prompts(32), SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    assert chosen[-1] >= 0.75
