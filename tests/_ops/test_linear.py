"""`linear`: its ways of treating the activations, and its gradients."""

import pytest
import torch
from support.operands import LAYOUTS, randn, relaid, scaled
from support.oracle import BLOCKS, E8M0, RECIPES, assert_product, assert_same, quantise, table, values

import gemm_backends as gb
from gemm_backends._ops import linear_plan
from gemm_backends._runtime import cache

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def quantised_values(x, scaling, **given):
    """What the activations are worth once quantised, by the oracle."""
    matrix = x if x.dim() > 1 else x[None]
    data, scale = quantise(matrix, BLOCKS[scaling], scale_dtype=E8M0 if scaling == "mxfp8" else F32, **given)
    return values(gb.ScaledTensor(data.view(torch.float8_e4m3fn), scale, scaling)).view(x.shape).to(x.device)


@pytest.mark.parametrize("shape", [(16, 256), (1, 256), (17, 1368), (2, 3, 200), (4, 1, 128), (200,), (0, 64)], ids=str)
@pytest.mark.parametrize("n", [24, 15])
def test_ragged_quantised_activations(target, recipe, shape, n):
    scaling, weight_scaling = RECIPES[recipe]
    x, bias = randn(*shape, dtype=BF16, device=target.device), randn(n, dtype=BF16, device=target.device)
    weight = gb.prepare(scaled((n, shape[-1]), weight_scaling, target.device))
    result = target.linear(x, weight, bias, activations=scaling)
    assert result.dtype == BF16
    assert_product(result, quantised_values(x, scaling), weight.T, bias)
    if x.dim() > 1:
        assert_same(result, target.matmul(gb.quantize(x, scaling), weight.T, bias=bias))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("m", [5, 260])
def test_ragged_wide_activations(target, recipe, dtype, m):
    x, weight = randn(m, 200, dtype=dtype, device=target.device), scaled((23, 200), RECIPES[recipe][1], target.device)
    if target.calls_fp8_library or (target.backend, dtype) in (("widen", F16), ("widen", F32), ("hopper", F32)):
        with pytest.raises(gb.UnsupportedError):
            target.linear(x, weight, activations="none")
        return
    assert target.linear(x, weight, activations="none").dtype == dtype
    assert_product(target.linear(x, weight, activations="none", out_dtype=F32), x, weight.T, precision="exact")


@pytest.mark.parametrize("m", [1, 300])
def test_auto_is_as_accurate_as_the_paired_scaling(target, recipe, m):
    scaling, weight_scaling = RECIPES[recipe]
    x, weight = randn(m, 512, dtype=BF16, device=target.device), scaled((64, 512), weight_scaling, target.device)
    exact = values(x) @ values(weight).T
    paired_error = (quantised_values(x, scaling) @ values(weight).T - exact).norm()
    assert (target.linear(x, weight, out_dtype=F32) - exact).norm() <= 1.02 * paired_error


@pytest.mark.parametrize("recipe", RECIPES)
def test_under_auto_a_large_row_leaves_the_others_alone(any_gpu, recipe, monkeypatch):
    monkeypatch.setattr(linear_plan, "quantising_must_gain", lambda *size: 0)  # as for a large product
    cache.clear_all()
    x, weight = randn(40, 256, dtype=BF16, device=any_gpu), scaled((32, 256), RECIPES[recipe][1], any_gpu)
    x[3] *= 1e5
    assert "x: quantise" in str(gb.explain_linear(x, weight))
    scaling = "rowwise" if recipe == "tensorwise" else RECIPES[recipe][0]
    assert_product(gb.linear(x, weight, out_dtype=F32), quantised_values(x, scaling), weight.T)
    cache.clear_all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activations", ["1x128", "none"])
def test_strided_activations(device, layout, activations):
    x, weight = relaid(randn(2, 5, 256, dtype=BF16, device=device), layout), scaled((16, 256), "128x128", device)
    seen = x if activations == "none" else quantised_values(x, activations)
    assert_product(gb.linear(x, weight, activations=activations), seen, weight.T)


@pytest.mark.parametrize("activations", ["auto", "tensorwise"])
@pytest.mark.parametrize("shape", [(6, 200), (2, 3, 256), (256,)], ids=str)
def test_a_static_input_scale(device, activations, shape):
    x, weight = randn(*shape, dtype=BF16, device=device), scaled((16, shape[-1]), "rowwise", device)
    scale = torch.tensor(0.002, device=device)  # small enough to saturate
    result = gb.linear(x, weight, activations=activations, input_scale=scale)
    assert_product(result, quantised_values(x, "tensorwise", scale=scale), weight.T)
    assert table(torch.float8_e4m3fn)[0x7E] * 0.002 < x.max()


def test_an_input_scale_per_block(device):
    x, weight = randn(2, 3, 200, dtype=BF16, device=device), scaled((16, 200), "128x128", device)
    scale = torch.rand(2, 3, 2, device=device) / 50 + 0.001
    assert_product(gb.linear(x, weight, input_scale=scale), quantised_values(x, "1x128", scale=scale), weight.T)


@pytest.mark.parametrize("activations", ["none", "mxfp8"])
def test_out_may_be_x_itself(device, activations):
    x, weight = randn(300, 160, dtype=BF16, device=device), scaled((160, 160), "mxfp8", device)
    seen = x.clone() if activations == "none" else quantised_values(x, activations)
    assert gb.linear(x, weight, activations=activations, out=x) is x
    assert_product(x, seen, weight.T)


@pytest.mark.parametrize("scaling", BLOCKS)
@pytest.mark.parametrize("form", ["plain", "prepared", "transposed"])
@pytest.mark.parametrize(
    "shape, dtype", [((2, 5, 200), BF16), ((300, 200), BF16), ((200,), F32), ((0, 200), F16)], ids=str
)
def test_gradients(device, scaling, form, shape, dtype):
    weight = scaled((200, 141), scaling, device).T if form == "transposed" else scaled((141, 200), scaling, device)
    x = randn(*shape, dtype=dtype, device=device).requires_grad_()
    bias = randn(141, device=device).requires_grad_()
    result = gb.linear(x, gb.prepare(weight) if form == "prepared" else weight, bias)
    grad = randn(*result.shape, dtype=dtype, device=device)
    result.backward(grad)
    assert (x.grad.dtype, bias.grad.dtype) == (dtype, F32)
    assert_product(x.grad, grad, weight, precision="exact")
    torch.testing.assert_close(bias.grad.double(), values(grad).reshape(-1, 141).sum(0), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("m", [5, 260])
def test_scales_along_k_are_not_rounded_into_bf16(device, m):
    x, weight = randn(m, 200, dtype=BF16, device=device), scaled((200, 40), "rowwise", device).T
    assert_product(gb.linear(x, weight, activations="none", out_dtype=F32), x, weight.T, tolerance=2e-5)


@pytest.mark.parametrize("dtype, total", [(torch.float8_e4m3fn, 7e35), (torch.float8_e5m2, 5e33)], ids=str)
def test_wide_activations_at_the_edge_of_their_range(any_gpu, dtype, total):
    x = torch.full((2, 1024), min(total / 1024, 9e30), dtype=BF16, device=any_gpu)
    weight = gb.quantize(torch.full((8, 1024), 0.01, device=any_gpu), "rowwise", dtype=dtype)
    assert_product(gb.linear(x, weight, activations="none"), x, weight.T)


def test_a_repeated_call_follows_its_arguments(device):
    plain = [scaled((n, 256), "128x128", device) for n in (17, 18)]  # prepared, they have one padded shape
    weights = [*plain, *map(gb.prepare, plain), scaled((256, 17), "128x128", device).T]
    for weight in weights * 2:
        x, bias = randn(4, 256, dtype=BF16, device=device), randn(weight.shape[0], device=device)
        assert_product(gb.linear(x, weight, bias, activations="none"), x, weight.T, bias)
        assert_product(gb.linear(x, weight, activations=[1, 128]), quantised_values(x, "1x128"), weight.T)
    assert gb.linear(x.requires_grad_(), weight, bias, activations="none").requires_grad
    with pytest.raises(ValueError, match="bias has shape"):
        gb.linear(x.detach(), weight, bias[1:], activations="none")


def test_a_repeated_call_still_checks_a_block(device):
    x, weight = randn(4, 256, dtype=BF16, device=device), scaled((16, 256), "mxfp8", device)
    for _ in range(2):
        assert_product(gb.linear(x, weight, activations=(1, 32)), quantised_values(x, "mxfp8"), weight.T)
    with pytest.raises((TypeError, ValueError), match="activations"):
        gb.linear(x, weight, activations=(1.0, 32.0))


def test_autocast_changes_nothing(device):
    x, weight = randn(4, 64, device=device), scaled((8, 64), "rowwise", device)
    with torch.autocast(device, dtype=BF16):
        result = gb.linear(x, weight, activations="none")
    assert result.dtype == F32
    assert_product(result, x, weight.T, precision="exact")


def test_preparing_e8m0_blocks_keeps_the_widened_route(hopper):
    weight = gb.prepare(scaled((130, 256), "128x128", hopper, scale_dtype=E8M0))
    x = randn(8, 256, dtype=BF16, device=hopper)
    assert_product(gb.linear(x, weight, activations="none", backend="widen"), x, weight.T)


def test_a_static_scale_of_zero_gives_nan_on_a_gpu(any_gpu):
    x, weight = randn(3, 64, device=any_gpu), scaled((8, 64), "rowwise", any_gpu)
    x[1] = 0
    result = gb.linear(x, weight, input_scale=torch.zeros((), device=any_gpu))
    assert result[::2].isnan().all() and not result[1].any()


def test_a_static_scale_of_zero_is_refused_where_it_can_be_seen():
    x, weight = randn(3, 64), scaled((8, 64), "rowwise")
    gb.linear(x, weight, input_scale=torch.ones(()))
    with pytest.raises(ValueError, match="input_scale is 0"):
        gb.linear(x, weight, input_scale=torch.zeros(()))
