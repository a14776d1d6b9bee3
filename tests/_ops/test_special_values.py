"""Every backend on zeros, NaN, infinity, every byte, and scales at the ends of their range."""

import pytest
import torch
from support.machines import LIBRARY_RECIPES, library_multiplies
from support.operands import bits, pair, randn, rebuilt
from support.oracle import (
    BLOCKS,
    E4M3,
    E5M2,
    E8M0,
    FORMATS,
    RECIPES,
    assert_product,
    assert_same,
    grid,
    quantise,
    table,
    values,
)

import gemm_backends as gb

F32 = torch.float32


def with_unit_scales(data, scaling):
    ones = torch.ones(grid(data.shape, BLOCKS[scaling])).to(E8M0 if scaling == "mxfp8" else F32)
    return gb.ScaledTensor(data, ones.to(data.device), scaling)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("side", ["a", "b"])
def test_all_256_bytes(target, recipe, dtype, side):
    every = torch.zeros(256, 32, dtype=torch.uint8)
    every[:, 3] = torch.arange(256)
    ones = torch.ones(8, 32).to(E4M3)
    parts = (every.view(dtype), ones) if side == "a" else (ones, every.view(dtype))
    a, w = (with_unit_scales(part.to(target.device), s) for part, s in zip(parts, RECIPES[recipe], strict=True))
    for weight in (w, gb.prepare(w)):
        result, wanted = target.matmul(a, weight.T, out_dtype=F32), table(dtype)[:, None].expand(256, 8)
        if target.architecture == "gfx942":  # FNUZ has no infinity
            result, wanted = (values.where(values.isfinite(), torch.nan) for values in (result, wanted))
        assert_same((result if side == "a" else result.T).double(), wanted)


@pytest.mark.parametrize("shape", [(8, 16, 256), (7, 13, 200)], ids=str)
def test_zero_blocks_give_exact_zeros(target, recipe, shape):
    m, n, k = shape
    x, weight = randn(m, k, device=target.device), randn(n, k, device=target.device)
    x[2], x[:, :128], weight[5] = 0, 0, 0
    a, w = (gb.quantize(t, scaling) for t, scaling in zip((x, weight), RECIPES[recipe], strict=True))
    result = target.matmul(a, w.T, out_dtype=F32)
    assert_product(result, a, w.T)
    assert not result[2].any() and not result[:, 5].any()
    a, w = (gb.quantize(t * 0, scaling) for t, scaling in zip((x, weight), RECIPES[recipe], strict=True))
    assert_same(target.matmul(a, w.T, out_dtype=F32), torch.zeros(m, n))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("shape", [(8, 16, 256), (7, 13, 200)], ids=str)
def test_a_non_finite_input_reaches_only_its_own_outputs(target, recipe, bad, shape):
    m, n, k = shape
    x, weight = randn(m, k, device=target.device), randn(n, k, device=target.device)
    x[m - 1, k - 1], weight[2, 0] = bad, bad
    a, w = (gb.quantize(t, scaling) for t, scaling in zip((x, weight), RECIPES[recipe], strict=True))
    result = target.matmul(a, w.T, out_dtype=F32)
    wanted = torch.zeros(m, n, dtype=torch.bool)
    wanted[m - 1], wanted[:, 2] = True, True
    assert_same(result.isnan(), wanted)
    assert_product(result, a, w.T)


def test_a_nan_scale_reaches_only_its_own_outputs(target, recipe):
    a, w = pair(8, 264, 200, recipe, target.device)
    bits(w.scale)[-1, -1] = 255 if w.scale.dtype == E8M0 else float("nan")
    result = target.matmul(a, w.T, out_dtype=F32)
    assert result[:, -1].isnan().all()
    assert_product(result, a, w.T)


def test_nan_in_out_is_overwritten(target, recipe):
    a, w = pair(8, 16, 128, recipe, target.device)
    assert_product(target.matmul(a, w.T, out=torch.full((8, 16), torch.nan, device=target.device)), a, w.T)


@pytest.mark.parametrize("shift", [-100, -60, 60, 100])
def test_huge_scales_against_tiny_ones(target, recipe, shift):
    a, w = pair(8, 16, 256, recipe, target.device)
    a, w = (
        rebuilt(t, scale=(values(t.scale) * 2.0**s).float().to(t.scale.dtype)) for t, s in ((a, shift), (w, -shift))
    )
    assert_product(target.matmul(a, w.T, out_dtype=F32), a, w.T)


@pytest.mark.parametrize("scalings", [("1x128", "rowwise"), ("mxfp8", "tensorwise"), ((1, 8), "rowwise")], ids=str)
@pytest.mark.parametrize("rows", [8, 136])
@pytest.mark.parametrize("backend", ["triton", None])
def test_a_huge_operand_in_blocks_meets_a_tiny_one_whose_scales_span_k(any_gpu, scalings, rows, backend):
    huge = gb.quantize(randn(rows, 256, device=any_gpu) * 1e36, scalings[0])
    tiny = gb.quantize(randn(72, 256, device=any_gpu) * 1e-6, scalings[1])
    for a, w in ((huge, tiny), (tiny, huge)):
        assert_product(gb.matmul(a, w.T, out_dtype=F32, backend=backend), a, w.T)


@pytest.mark.parametrize("scaling", ["1x128", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("backend", ["triton", None])
def test_huge_activations_in_blocks_meet_a_tiny_four_bit_weight(any_gpu, scaling, name, backend):
    a = gb.quantize(randn(8, 256, device=any_gpu) * 1e36, scaling)
    w = gb.prepare(gb.quantize(randn(72, 256, device=any_gpu) * 1e-6, name))
    assert_product(gb.matmul(a, w.T, out_dtype=F32, backend=backend), a, w.T)


@pytest.mark.parametrize("bytes_", [(0, 254), (254, 0), (1, 250), (17, 239), (18, 238)], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_e8m0_scales_beyond_what_bf16_holds(target, bytes_, accumulate):
    dtypes = (E4M3, E5M2) if library_multiplies(target.architecture, "mxfp8", (E4M3, E5M2)) else (E4M3, E4M3)
    a, w = pair(70, 72, 96, "mxfp8", target.device, dtypes)
    bits(a.scale)[:, 1], bits(w.scale)[:, 1] = bytes_
    bits(a.scale)[:, 2] = 100  # leaves the extreme blocks as the largest terms
    if target.is_library and "mxfp8" not in LIBRARY_RECIPES[target.architecture]:
        with pytest.raises(gb.UnsupportedError, match="no mode"):
            target.matmul(a, w.T)
        return
    bias, before = randn(72, device=target.device), randn(70, 72, device=target.device)
    result = target.matmul(a, w.T, bias=bias, out=before.clone(), accumulate=accumulate)
    assert_product(result, a, w.T, bias, before if accumulate else None)


@pytest.mark.parametrize("backend", ["triton", "widen"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_all_256_bytes_on_a_card_without_fp8(hopper, overlay, backend, dtype):
    overlay("architectures: {sm_90: {converts: [], multiplies: []}}")
    every = torch.zeros(256, 32, dtype=torch.uint8)
    every[:, 0] = torch.arange(256)
    a, w = (with_unit_scales(t.to(hopper), "mxfp8") for t in (every.view(dtype), torch.ones(8, 32).to(dtype)))
    assert_same(gb.matmul(a, w.T, out_dtype=F32, backend=backend)[:, 0].double(), table(dtype))


@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("precision", ["exact", "high"])
def test_two_scales_whose_product_float32_cannot_hold(any_gpu, name, precision):
    options = {"out_dtype": F32, "precision": precision, "backend": "triton"}
    a, w = (gb.quantize(randn(8, 256, device=any_gpu) * 1e-18, name, dtype=E5M2) for _ in "aw")
    assert_product(gb.matmul(a, w.T, **options), a, w.T, precision=precision)
    a, w = (gb.quantize(torch.eye(32, device=any_gpu)[rows] * 1e25, name) for rows in (slice(8), slice(8, 16)))
    assert_same(gb.matmul(a, w.T, **options), torch.zeros(8, 8))


def test_tensors_that_torch_negates_lazily(device):
    def lazily_negated(tensor):
        return torch.complex(tensor, -tensor).conj().imag

    x, bias = randn(8, 64, device=device), randn(16, device=device)
    a, w = pair(8, 16, 64, "rowwise", device)
    assert lazily_negated(x).is_neg()
    assert_same(bits(gb.quantize(lazily_negated(x), "rowwise").data), quantise(x, (1, -1))[0])
    for stored in (torch.complex(bias, bias).imag, lazily_negated(bias)):  # equal in all but the negation
        result = gb.matmul(rebuilt(a, scale=lazily_negated(a.scale)), w.T, bias=stored, out_dtype=F32)
        assert_product(result, a, w.T, bias)
    assert_product(gb.linear(lazily_negated(x), w, lazily_negated(bias), activations="none"), x, w.T, bias)
