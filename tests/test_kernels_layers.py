import pytest
import torch

from paceline.attention.paged.layout import Heads
from paceline.attention.paged.store import Turning, rotate_and_store
from paceline.device.chips import CHIPS
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile, Tiling
from paceline.worker.formats.plain import plain
from paceline.worker.ops import tilings, triton_products
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.linear import Linear, linear
from paceline.worker.ops.norm import Norm, normalize
from tests.device_state import DEVICE, DTYPES, TORCH, State, assert_close, launcher, row

HOPPER = CHIPS["sm90"].products


@pytest.fixture
def draw(dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "biased"), [(96, False), (4096, False), (1000, True)])
def test_normalize(draw, size, biased):
    inputs, norm = draw(3, size) + 1, Norm(draw(size), 1e-5, draw(size) if biased else None)
    assert_close(normalize(launcher(), inputs, norm), normalize(TORCH, inputs, norm))
    for form in (launcher(), TORCH):
        residual = draw(3, size)
        expected = residual + normalize(TORCH, inputs, norm)
        assert_close(normalize(form, inputs, norm, residual, accumulate=True), expected)
        assert_close(residual, expected)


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
    launch = launcher(products=HOPPER._replace(most_tokens=32))
    inputs, height = draw(num_rows, 1096), 76 if gated else 38
    layer = Linear(plain(draw(height, 1096) / 60), draw(height) if biased else None, Epilogue(activation, gated))
    norm = norm and Norm(draw(1096), 1e-5, draw(1096) if norm == "layer" else None)
    outs = [None, None] if activation else list(draw(num_rows, 38).expand(2, -1, -1).clone())
    assert (tilings.choose_tiling(launch, inputs, layer) is None) == (num_rows > 32)
    actual = linear(launch, inputs, layer, norm, outs[0], accumulate)
    assert_close(actual, linear(TORCH, inputs, layer, norm, outs[1], accumulate))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the tiles are sized for 16 bits and for Hopper's shared memory")
@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize("tiling", dict.fromkeys([*HOPPER.tilings, *HOPPER.crowded.values()]))
def test_each_tiling_of_a_product(draw, tiling):
    inputs, layer = draw(tiling.tokens + 3, 600), Linear(plain(draw(tiling.tile.rows + 6, 600) / 25))
    out = draw(len(inputs), layer.num_outputs)
    expected = linear(TORCH, inputs, layer, None, out.clone(), True)
    triton_products.matrix_product(launcher(), tiling, triton_products.Inputs(inputs), layer, out, True)
    assert_close(out, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("splits", "biased", "accumulate"), [(2, True, False), (5, False, True), (16, True, True)])
def test_a_split_product_adds_its_bias_and_residual_once(draw, splits, biased, accumulate):
    inputs, layer = draw(19, 1096), Linear(plain(draw(38, 1096) / 30), draw(38) if biased else None)
    tiling, out = Tiling(16, Tile(32, 64, 2, 1), splits=splits), draw(19, 38)
    expected = linear(TORCH, inputs, layer, None, out.clone(), accumulate)
    triton_products.matrix_product(launcher(), tiling, triton_products.Inputs(inputs), layer, out, accumulate)
    assert_close(out, expected)


@pytest.mark.parametrize(
    ("num_tokens", "shape", "gated", "expected"),
    [
        (32, (1024, 3072), False, (16, 16, 1)),
        (32, (64, 14336), False, (32, 64, 16)),
        (32, (64, 14336), True, (8, 16, 1)),
        (200, (4096, 1024), False, (64, 128, 1)),
        (200, (4096, 4096), False, None),
        (100, (28672, 4096), True, (128, 128, 1)),
        (100, (34816, 5120), True, None),
        (200, (28672, 4096), True, None),
        (300, (1024, 1024), False, None),
    ],
)
def test_hopper_fills_its_compute_units_once_and_leaves_long_products_to_the_blas(num_tokens, shape, gated, expected):
    weight, inputs = (
        torch.empty(each, dtype=torch.bfloat16, device="meta") for each in (shape, (num_tokens, shape[1]))
    )
    layer = Linear(plain(weight), None, Epilogue("silu" if gated else None, gated))
    choice = tilings.choose_tiling(Launcher(CHIPS["sm90"], 132), inputs, layer)
    assert (choice and (choice.tokens, choice.tile.rows, choice.splits)) == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "normed", "rotated"), [(64, True, True), (80, False, True), (128, False, False)])
def test_rotate_and_store(draw, dtype, size, normed, rotated):
    heads, state = Heads(15, 3, size, 1.0), State([row(40), row(3, count=0), row(13, count=6)])
    tokens, norms = state.prepare().tokens, [draw(size) if normed else None for _ in range(2)]
    turning = Turning(*norms, 1e-6, draw(64, size).float().cos() if rotated else None)
    qkv = draw(8, heads.qkv_width)
    expected_qkv, (cache, expected_cache) = (
        qkv.clone(),
        (state.paged_cache(heads, dtype, torch.ones_like) for _ in "ab"),
    )
    rotate_and_store(launcher(), qkv, heads, turning, tokens, cache)
    rotate_and_store(TORCH, expected_qkv, heads, turning, tokens, expected_cache)
    live = tokens.slots[:8] >= 0
    assert live.tolist() == [True, False, *[True] * 6]
    assert_close(qkv[live], expected_qkv[live])
    assert_close(cache.vectors[:-1], expected_cache.vectors[:-1])
    assert (cache.vectors[-1] == 1).all()


@pytest.mark.parametrize("form", [launcher(), TORCH], ids=["triton", "torch"])
@pytest.mark.parametrize("num_rows", [1, 5, 300])
def test_a_product_keeps_float32_if_its_output_has_it(form, num_rows):
    inputs, weight = (torch.randn(size, 64, device=DEVICE).bfloat16() for size in (num_rows, 32))
    out = linear(form, inputs, Linear(plain(weight)), out=torch.empty(num_rows, 32, device=DEVICE))
    assert_close(out, inputs.float() @ weight.float().T)
