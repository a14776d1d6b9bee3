"""The `hopper` backend's kernel in each of its shapes, and its compilation."""

import itertools

import pytest
import torch
from support.operands import bits, pair, poison, randn
from support.oracle import E4M3, E5M2, RECIPES, assert_product

import gemm_backends as gb
from gemm_backends import _device, _nvrtc
from gemm_backends._kernels.cuda import decode, decode_tiles
from gemm_backends._kernels.cuda.decode_tiles import Tiles

BF16, F16 = torch.bfloat16, torch.float16


@pytest.mark.gpu
@pytest.mark.parametrize("shape", decode_tiles._SHAPES, ids=str)
@pytest.mark.parametrize("name", ["rowwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize("wide", [False, True], ids=["fp8", "wide"])
def test_ragged_edges_of_every_tile_and_split(hopper, shape, name, wide):
    """The longest K laps the ring of stages, and has MXFP8 scales in whole words."""
    for splits, k in ((1, 3584), (3, 1104), (8, 1040)):
        m, n = shape[0] + 3, shape[1] + 13
        a, w = pair(m, n, k, name, hopper)
        x, bias = randn(m, k, dtype=BF16, device=hopper), randn(n, device=hopper)
        out = poison((m, n), bias)
        options = {"bias": bias, "out": out, "backend": "hopper"}
        plan = gb.explain_linear(x, w, activations="none", **options) if wide else gb.explain_matmul(a, w.T, **options)
        launch = decode.bind(plan.adapted, Tiles(*shape, splits), out.device)
        addresses = [t.data_ptr() for t in (x if wide else a.data, a.scale, w.data, w.scale, bias, out)]
        launch.run(*addresses, torch.cuda.current_stream().cuda_stream)
        assert_product(out, x if wide else a, w.T, bias, precision="exact" if wide else "high")


@pytest.mark.gpu
@pytest.mark.parametrize("byte", [0, 8, 16, 17, 238, 239, 247, 255])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_scales_at_the_edge_of_what_folds_into_bf16(hopper, byte, dtype):
    _, w = pair(1, 72, 512, "mxfp8", hopper, (dtype, dtype))
    x = randn(40, 512, dtype=BF16, device=hopper)
    # One block of every finite code, under the extreme scale, with activations that make it the largest term.
    bits(w.data)[:, 160:192] = torch.arange(72 * 32, device=hopper).view(72, 32) % (0x7F if dtype == E4M3 else 0x7C)
    bits(w.data)[:36, 160:192] %= 8
    bits(w.scale)[:, 5] = byte
    x[:, 160:192] *= 2.0 ** (100 if byte < 127 else -100)
    bits(w.scale)[:, [*range(5), *range(6, 16)]] = 70
    for rows in (slice(36), slice(36, 72)):
        result = gb.linear(x, w[rows], activations="none", out_dtype=torch.float32, backend="hopper")
        assert_product(result, x, w[rows].T, precision="exact")


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_chain_of_layers_gives_the_same_bits_every_time(hopper, name):
    """Each kernel may start before the one that writes its input, or still reads its output's memory, has ended."""
    weight = gb.prepare(gb.quantize(randn(2048, 2048, device=hopper) / 2048**0.5, RECIPES[name][1]))
    start = randn(16, 2048, dtype=BF16, device=hopper)

    def chain(pause):
        x = start
        for _ in range(20):
            x = gb.linear(x, weight, activations="none", backend="hopper")
            pause()
        return x

    wanted, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(int)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, wanted) and wanted.isfinite().all()


def test_any_m_needs_only_a_few_compilations():
    device = _device.describe("sm_90")
    problems = (gb.explain(m, 4096, 7168, "mxfp8", device="sm_90").problem for m in range(1, 129))
    assert len({decode.Variant.of(p, decode_tiles.ranked(p, device)[0][1]) for p in problems}) <= 6


@pytest.fixture
def cache(need, tmp_path, monkeypatch):
    need(_nvrtc.unavailable() is None, "NVRTC, from the contracts extra")
    monkeypatch.setenv("GEMM_BACKENDS_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("shape", decode_tiles._SHAPES, ids=str)
def test_each_shape_compiles(cache, shape):
    kinds = [(E4M3, E4M3, -1), (E5M2, E4M3, 128), (E4M3, E5M2, 32), (BF16, E4M3, 32), (F16, E5M2, 128)]
    for (x, w, step), packed in zip(kinds, itertools.cycle([True, False]), strict=False):
        variant = decode.Variant(*shape, x, w, step, packed and step == 32, step == 32, x == BF16 and shape[0] >= 32)
        assert variant.stages >= 4 and _nvrtc.cubin(variant.source()).startswith(b"\x7fELF")


SOURCE = 'extern "C" __global__ void kernel() {}'


def test_the_disk_cache_is_used_and_a_damaged_entry_replaced(cache, monkeypatch):
    code = _nvrtc.cubin(SOURCE)
    (entry,) = (cache / "kernels").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-1])
    assert _nvrtc.cubin(SOURCE) == code and entry.read_bytes() == whole
    monkeypatch.delattr(_nvrtc, "_compile")
    assert _nvrtc.cubin(SOURCE) == code


def test_an_unwritable_cache_and_a_failed_compilation(cache):
    (cache / "kernels").write_text("a file")
    assert _nvrtc.cubin(SOURCE).startswith(b"\x7fELF")
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC failed: .*nonsense"):
        _nvrtc.cubin("int x = nonsense;")
