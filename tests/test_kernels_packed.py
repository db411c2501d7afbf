"""Products with packed matrices, against their torch forms."""

from unittest.mock import Mock

import pytest
import torch

from paceline.checkpoint.spec import RoutingSpec
from paceline.worker.formats.fp4 import MXFP4, NVFP4
from paceline.worker.formats.integers import Integers
from paceline.worker.formats.matrix import stack_experts
from paceline.worker.formats.packing import Shard, equal_groups
from paceline.worker.ops import triton_experts
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.experts import Experts
from paceline.worker.ops.linear import Linear, linear
from paceline.worker.ops.norm import Norm
from paceline.worker.ops.tilings import choose_tiling
from tests.device_state import DEVICE, DTYPES, TORCH, launcher
from tests.test_experts import held, mix
from tests.test_fp8 import relative_error


def integers(height, width, bits=4, steps=torch.float32, has_zeros=True, act_order=False):
    """With act-order, they are one rank's half of the columns."""
    groups = equal_groups(2 * width, 64)[torch.randperm(2 * width)] if act_order else equal_groups(width, 64)
    codes, zeros = (torch.randint(2**bits, (height, size), device=DEVICE).byte() for size in (width, groups.max() + 1))
    sizes = (torch.rand(zeros.shape, device=DEVICE) / 2**bits).to(steps)
    return Integers(bits).pack(Shard(codes, sizes, zeros if has_zeros else None, groups, slice(0, width)))


def floats(format, height, width):
    return format.quantize(torch.randn(height, width, device=DEVICE) * torch.linspace(0.01, 0.5, width, device=DEVICE))


MATRICES = {
    "int4": integers,
    "int4-symmetric": lambda *shape: integers(*shape, has_zeros=False),
    "int4-in-pairs": lambda *shape: integers(*shape, steps=torch.float16),
    "int4-in-pairs-symmetric": lambda *shape: integers(*shape, steps=torch.float16, has_zeros=False),
    "int4-act-order": lambda *shape: integers(*shape, act_order=True),
    "int8": lambda *shape: integers(*shape, bits=8),
    "mxfp4": lambda *shape: floats(MXFP4, *shape),
    "nvfp4": lambda *shape: floats(NVFP4, *shape),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_tokens", "gated"), [(1, True), (5, False), (40, True), (300, False)])
@pytest.mark.parametrize("name", MATRICES)
def test_linear(name, num_tokens, gated, dtype):
    torch.manual_seed(0)
    bias, inputs = torch.randn(40, device=DEVICE).to(dtype), torch.randn(num_tokens, 320, device=DEVICE).to(dtype)
    layer = Linear(MATRICES[name](40, 320), bias, Epilogue("silu" if gated else None, gated))
    norm = Norm(inputs[0].clone(), 1e-5) if gated else None
    outs = (
        linear(form, inputs, layer, norm, None if gated else inputs[:, :40].clone(), not gated)
        for form in (launcher(), TORCH)
    )
    assert relative_error(*outs) < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MATRICES)
def test_a_low_and_deep_matrix_is_split(name, dtype):
    torch.manual_seed(0)
    inputs, layer = torch.randn(20, 2240, device=DEVICE).to(dtype), Linear(MATRICES[name](24, 2240))
    assert choose_tiling(launcher(), inputs, layer).splits > 1
    outs = (linear(form, inputs, layer) for form in (launcher(), TORCH))
    assert relative_error(*outs) < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [1, 7, 9])
@pytest.mark.parametrize("name", MATRICES)
def test_experts(name, num_tokens, dtype, monkeypatch):
    """The most tokens take them widened."""
    torch.manual_seed(0)
    monkeypatch.setattr(triton_experts, "widened", widened := Mock(wraps=triton_experts.widened))
    up, down = (stack_experts([MATRICES[name](*shape) for _ in range(4)]) for shape in ((192, 128), (128, 96)))
    inputs, scores = (torch.randn(num_tokens, size, device=DEVICE).to(dtype) for size in (128, 4))
    operands = inputs, scores, RoutingSpec(2), Experts(Linear(up, None, Epilogue("silu", True)), Linear(down), 4)
    outs = (mix(form, *operands, accumulate=False) for form in (launcher(most_packed_pairs=4), TORCH))
    assert relative_error(*outs) < (1e-5 if dtype == torch.float32 else 2e-2)
    assert widened.called == (num_tokens == 9)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [80, 200, 2000, 4000])
@pytest.mark.parametrize("name", ["int4-in-pairs", "mxfp4"])
def test_experts_that_fill_the_gpu_give_the_same_right_result_every_time(name, num_tokens):
    """A race between a tile's decoding and its product shows only where programs compete."""
    torch.manual_seed(0)
    up, down = (MATRICES[name](*shape) for shape in ((16 * 2048, 2880), (16 * 2880, 1024)))
    inputs, scores = (torch.randn(num_tokens, size, device=DEVICE).bfloat16() for size in (2880, 16))
    operands = inputs, scores, RoutingSpec(4), Experts(Linear(up, None, Epilogue("silu", True)), Linear(down), 16)
    first, *others = (mix(launcher(), *operands, accumulate=False) for _ in range(20))
    assert all(torch.equal(first, each) for each in others)
    assert relative_error(first, mix(TORCH, *operands, accumulate=False)) < 2e-2


@pytest.mark.parametrize("num_tokens", [1, 7])
@pytest.mark.parametrize("name", ["int4-act-order", "nvfp4"])
def test_whole_experts(name, num_tokens):
    torch.manual_seed(0)
    up, down = (stack_experts([MATRICES[name](*shape) for _ in range(4)]) for shape in ((192, 128), (128, 96)))
    experts = Experts(Linear(up, None, Epilogue("silu", True)), Linear(down), 4)
    operands = *(torch.randn(num_tokens, size, device=DEVICE) for size in (128, 4)), RoutingSpec(3)
    total = sum(mix(launcher(), *operands, held(experts, own), False, own) for own in (range(2), range(2, 4)))
    assert relative_error(total, mix(TORCH, *operands, experts, False)) < 1e-5


@pytest.mark.parametrize("name", MATRICES)
def test_weights_in_bfloat16_are_within_half_a_place(name):
    torch.manual_seed(0)
    matrix, identity = MATRICES[name](16, 128), torch.eye(128, dtype=torch.bfloat16, device=DEVICE)
    actual = linear(launcher(), identity, Linear(matrix)).T
    torch.testing.assert_close(actual.float(), matrix.restored(torch.float32, 128), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("quantize", [lambda values: Integers(4).quantize(values, 32), MXFP4.quantize, NVFP4.quantize])
def test_quantising_keeps_weights_near(quantize):
    values = torch.randn(8, 100, generator=torch.Generator().manual_seed(0)) / 50
    assert 0.05 < relative_error(quantize(values).restored(torch.float32, 100), values) < 0.15
