"""The `hopper` backend's kernel for one wide row."""

import pytest
import torch
from support.fused import assert_fused, expected
from support.hopper import some
from support.operands import randn, scaled
from support.oracle import E4M3, E5M2, assert_product

import gemm_backends as gb
from gemm_backends._runtime import cache
from gemm_backends.backends._hopper import one_row
from gemm_backends.backends._hopper.row_pair import Tiles

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_CASES = [
    ("128x128", E4M3, BF16, None, 261, 1200, Tiles(8, 4, 128)),
    ("mxfp8", E5M2, F16, "gpt_oss", 74, 4128, Tiles(64, 2, 128)),
]
_ON_A_CARD = [
    ("rowwise", E4M3, BF16, "silu", 1000, 14336, Tiles(128, 4, 128)),
    ("tensorwise", E4M3, F16, None, 1, 16, Tiles(16, 1, 128)),
    ("1x128", E4M3, BF16, "gelu", 4098, 4096, Tiles(32, 3, 128)),
]


@pytest.fixture
def in_tiles(monkeypatch):
    def choose(tiles):
        monkeypatch.setattr(one_row, "ranked", lambda problem, device: [(0.0, tiles)])
        cache.clear_all()

    yield choose
    cache.clear_all()


@pytest.mark.parametrize("scaling, codes, dtype, gate, n, k, tiles", some(_CASES + _ON_A_CARD, *_CASES), ids=str)
def test_a_ragged_layer(hopper_kernels, in_tiles, scaling, codes, dtype, gate, n, k, tiles):
    in_tiles(tiles)
    x, weight = randn(1, k, dtype=dtype, device=hopper_kernels) / 16, scaled((n, k), scaling, hopper_kernels, codes)
    arguments = (x, weight, randn(n, device=x.device))
    options = {"gate": gate, "precision": "exact", "backend": "hopper"}
    assert gb.explain_linear(*arguments, **options).route.name == "one_row"
    assert_fused(gb.linear(*arguments, out_dtype=F32, **options), *expected(*arguments, gate), precision="exact")


def test_it_writes_a_strided_output(hopper_kernels, in_tiles):
    in_tiles(_CASES[0][-1])
    x, weight = randn(1, 1200, dtype=BF16, device=hopper_kernels), scaled((261, 1200), "128x128", hopper_kernels)
    before = randn(1, 522, device=x.device)
    out = before.clone()
    gb.linear(x, weight, out=out[:, ::2], backend="hopper")
    assert_product(out[:, ::2], x, weight.T)
    assert torch.equal(out[:, 1::2], before[:, 1::2])
