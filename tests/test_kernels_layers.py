from dataclasses import replace

import pytest
import torch

from paceline.attention.batch import Heads
from paceline.worker.kernels import Kernels, triton_linear
from paceline.worker.kernels.operands import Linear, Norm
from tests.device_state import BLOCK_SIZE, DEVICE, DTYPES, State, assert_close, launcher, row

TORCH = Kernels(None)


@pytest.fixture
def draw(dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "biased"), [(96, False), (4096, False), (1000, True)])
def test_normalize(draw, size, biased):
    inputs, norm = draw(3, size) + 1, Norm(draw(size), 1e-5, draw(size) if biased else None)
    assert_close(Kernels(launcher()).normalize(inputs, norm), TORCH.normalize(inputs, norm))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_rows", [1, 3, 20, 300])
@pytest.mark.parametrize(
    ("activation", "gated", "biased", "norm", "accumulate"),
    [
        (None, False, False, "rms", False),
        (None, False, True, None, True),
        ("silu", True, True, "rms", False),
        ("gelu_tanh", True, False, None, False),
        ("gelu", False, True, "layer", False),
        ("relu", False, False, None, False),
    ],
)
def test_linear(draw, num_rows, activation, gated, biased, norm, accumulate):
    if num_rows == 300 and DEVICE.type == "cpu":
        num_rows = 40  # also beyond the fused kernels, and quicker to interpret
    launch = launcher(replace(launcher().architecture, fused_linear_rows=32))
    inputs, height = draw(num_rows, 1096), 76 if gated else 38
    layer = Linear(draw(height, 1096) / 60, draw(height) if biased else None, activation, gated)
    norm = norm and Norm(draw(1096), 1e-5, draw(1096) if norm == "layer" else None)
    outs = [None, None] if activation else list(draw(num_rows, 38).expand(2, -1, -1).clone())
    assert (triton_linear.choose_tile(launch, num_rows, layer, 4) is None) == (num_rows > 32)
    actual = Kernels(launch).linear(inputs, layer, norm, outs[0], accumulate)
    assert_close(actual, TORCH.linear(inputs, layer, norm, outs[1], accumulate))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "normed", "rotated"), [(64, True, True), (80, False, True), (128, False, False)])
def test_rotate_and_store(draw, size, normed, rotated):
    heads, state = Heads(15, 3, size, 1.0), State([row(40), row(3, count=0), row(13, count=6)])
    TORCH.prepare(state.tables, state.scratch, state.shape, BLOCK_SIZE)
    norms = [Norm(draw(size), 1e-6) if normed else None for _ in range(2)]
    rotations = draw(64, size).float().cos() if rotated else None
    qkv, cache = draw(8, heads.qkv_width), draw(2, state.num_blocks + 1, 3, BLOCK_SIZE, size)
    expected_qkv, expected_cache, spare_block = qkv.clone(), cache.clone(), cache[:, -1].clone()
    Kernels(launcher()).rotate_and_store(qkv, heads, *norms, rotations, state.batch, cache)
    TORCH.rotate_and_store(expected_qkv, heads, *norms, rotations, state.batch, expected_cache)
    live = state.batch.locations[:8] >= 0
    assert live.tolist() == [True, False, *[True] * 6]
    assert_close(qkv[live], expected_qkv[live])
    assert_close(cache[:, :-1], expected_cache[:, :-1])
    assert torch.equal(cache[:, -1], spare_block)
