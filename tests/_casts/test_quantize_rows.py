"""The CUDA quantiser's bytes against a block-by-block NumPy one, and that Triton takes what it leaves."""

from pathlib import Path

import pytest
import torch
from support.operands import bits, poison, randn, uneven
from support.oracle import BLOCKS, E4M3, assert_product, assert_same, quantise, table

import gemm_backends as gb
from gemm_backends._casts import quantize_rows
from gemm_backends._runtime import cuda_source, launches, nvrtc

F16, BF16 = torch.float16, torch.bfloat16
pytestmark = pytest.mark.parametrize("scaling", ["rowwise", "1x128"])


@pytest.fixture
def check(hopper_kernels, monkeypatch, overlay):
    """check(x, scaling) compares the bytes, and says whether the CUDA kernel wrote them."""
    overlay("")
    ran, load = [], launches.load

    def counted(*arguments):
        run = load(*arguments)
        return lambda *given: ran.append(run(*given))

    def run(x, scaling):
        ran.clear()
        q, (data, scale) = gb.quantize(x, scaling), quantise(x, BLOCKS[scaling])
        assert_same(bits(q.data), data)
        assert_same(q.scale.double(), scale)
        return bool(ran)

    monkeypatch.setattr(launches, "load", counted)
    run.device = hopper_kernels
    return run


@pytest.mark.parametrize("shape", [(1, 8), (35, 136), (2, 3, 1024), (3, 1032), (2, 8200), (2, 32768)], ids=str)
def test_ragged_shapes(check, scaling, shape):
    assert check(uneven(*shape, device=check.device), scaling)


def test_ragged_rows_with_nan_between_them(check, scaling):
    x = uneven(5, 200, dtype=F16, device=check.device)
    assert check(poison((5, 216), x)[:, 8:208].copy_(x), scaling)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_value_and_special_blocks(check, scaling, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 256)
    special = uneven(6, 256, dtype=dtype)
    special[0], special[1], special[2], special[3, ::2] = 0, torch.nan, -torch.inf, -0.0
    special[4, 5], special[5, 130] = torch.inf, -torch.nan
    # With 448 in each block the scale is one, and these lie halfway between codes.
    steps = table(E4M3)[:127]
    ties = torch.cat([(steps[1:] + steps[:-1]) / 2, steps[-1:], -steps[-1:]]).repeat(1, 2).to(dtype)
    assert check(torch.cat([every, special, ties]).to(check.device), scaling)


def test_other_layouts_and_larger_sizes_go_to_triton(check, scaling):
    x = uneven(16, 264, device=check.device)
    for other in (x[:, :260], x[:, 4:260], x[:, ::3], x.T, x.float(), x.view(4, 4, 264).transpose(0, 1)):
        assert not check(other, scaling)
    assert not check(uneven(1025, 2048, device=check.device), scaling)
    assert check(uneven(2, 32776, device=check.device), scaling) == (scaling == "1x128")


def test_a_kernel_that_cannot_be_loaded_is_left_to_triton_with_one_warning(check, scaling, monkeypatch):
    monkeypatch.setattr(
        launches, "load", lambda *_: nvrtc.cubin(cuda_source.Source(Path(__file__).with_name("missing.cu")))
    )
    with pytest.warns(UserWarning, match="(?s)passes over the CUDA quantiser: .*missing.cu.* Triton's") as caught:
        for rows in (4, 4, 5):
            assert not check(uneven(rows, 256, device=check.device), scaling)
    assert sum("gemm_backends passes" in str(warning.message) for warning in caught) == 1


def test_only_our_own_kernels_may_start_before_it_has_ended(check, scaling, monkeypatch):
    x, told, bind = uneven(8, 256, device=check.device), [], quantize_rows.launch
    weight = gb.quantize(randn(16, 256, device=check.device), "128x128" if scaling == "1x128" else scaling)
    monkeypatch.setattr(quantize_rows, "launch", lambda *given: told.append(given[3]) or bind(*given))
    quantised = gb.quantize(x, scaling)
    for backend in ("hopper", "cublaslt"):
        out = gb.linear(x, weight, activations=scaling, backend=backend)
        assert_product(out, quantised, weight.T)
    assert told == [False, True, False]
