"""The CUDA casts of a training step give the oracle's bytes."""

import pytest
import torch
from support.operands import bits
from support.oracle import BLOCKS, E4M3, E5M2, E8M0, assert_same, decode, quantise

from gemm_backends._casts import quantize_tiles
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.format import FORMATS
from gemm_backends._ops.quantize_both import run_both, run_one
from gemm_backends._runtime import nvrtc
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.problem import Matrix

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture
def device(hopper_kernels, monkeypatch):
    """Fails a test in which another quantiser did the work."""
    bound, bind = [], quantize_tiles.bind
    monkeypatch.setattr(quantize_tiles, "bind", lambda *given: bound.append(bind(*given)) or bound[-1])
    yield hopper_kernels
    assert bound


def uneven(rows, columns, **options):
    x = torch.randn(rows, columns) * 2 ** (4 * torch.rand(columns)) * 2 ** (4 * torch.rand(rows, 1))
    x[3], x[:, 6], x[5, 7], x[-2, -1], x[1, 2], x[4] = 0, -0.0, torch.nan, torch.inf, -torch.inf, 1e-39
    return x.to(**options)


def assert_cast(data, scale, matrix, scaling, dtype=E4M3):
    wanted = quantise(matrix, BLOCKS[scaling], dtype, E8M0 if scaling == "mxfp8" else F32)
    assert data.dtype == dtype
    assert_same(bits(data), wanted[0])
    assert_same(decode(scale), wanted[1])


def assert_both(x, scaling, dtype=E4M3, amax=None):
    results = run_both(x, amax, BLOCKS[scaling], dtype)
    assert_cast(*results[:2], x, scaling, dtype)
    assert_cast(*results[2:], torch.cat([x.T, x.new_zeros(x.shape[1], -len(x) % 16)], 1), scaling, dtype)


@pytest.mark.parametrize(
    ("scaling", "wide", "dtype"),
    [("tensorwise", BF16, E5M2), ("rowwise", BF16, E4M3), ("1x128", F32, E4M3), ("mxfp8", F16, E4M3)],
    ids=str,
)
def test_both_casts(device, scaling, wide, dtype):
    assert_both(uneven(131, 280, dtype=wide, device=device)[:, :264], scaling, dtype)
    assert_both(uneven(120, 256, dtype=wide, device=device).T, scaling, dtype)


@pytest.mark.parametrize("shape", [(2200, 136), (9, 2184)], ids=str)
def test_long_lines_and_more_tiles_than_a_band_or_a_wave(device, shape):
    x = uneven(*shape, dtype=BF16, device=device)
    assert_both(x, "rowwise")
    assert_both(x, "tensorwise", E5M2)


def test_a_given_maximum_serves_both_casts(device):
    x = uneven(20, 136, dtype=BF16, device=device)
    assert_both(x, "tensorwise", E5M2, x.nan_to_num(0, 0, 0).abs().amax())


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "128x128", "mxfp8"])
def test_a_weights_transpose(device, scaling):
    weight = uneven(136, 264, dtype=BF16, device=device)
    assert_cast(*run_one(weight.T, None, BLOCKS[scaling], E4M3), weight.T, scaling)


def test_a_weights_scale_serves_its_transpose(device):
    weight = uneven(136, 264, dtype=BF16, device=device)
    data, scale = run_one(weight, None, BLOCKS["tensorwise"], E4M3)
    assert_cast(data, scale, weight, "tensorwise")
    assert_cast(*run_one(weight.T, scale, BLOCKS["tensorwise"], E4M3), weight.T, "tensorwise")


@pytest.mark.parametrize(("scaling", "wide"), [("rowwise", BF16), ("128x128", F16), ("mxfp8", F32)], ids=str)
def test_nvrtc_compiles_it(kernel_cache, scaling, wide):
    (dtype, block, scale_dtype), x = FORMATS[scaling], Matrix.dense(wide, (256, 256))
    launches, _ = quantize_tiles.describe(Quantisation(block, dtype, scale_dtype), x, [x] * 4, None, describe("sm_90"))
    cubin = nvrtc.cubin(launches[0].source)
    assert all(launch.function.name.encode() in cubin for launch in launches)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "1x128", "mxfp8"])
def test_a_models_size(device, scaling):
    assert_both(uneven(4100, 2568, dtype=BF16, device=device), scaling)
