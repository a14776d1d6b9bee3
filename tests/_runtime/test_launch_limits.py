"""Every launch keeps within its architecture's limits, in seeded random calls of any size, block and layout."""

import dataclasses
import functools
import json
import random
import re
from pathlib import Path

import pytest
import torch
from support.forked import output_of
from support.interpreter import triton_version
from support.machines import skip_unless_triton_knows, triton_kernels, triton_knows
from support.operands import randn
from support.oracle import RECIPES, assert_same, quantise

import gemm_backends as gb
from gemm_backends._casts import quantize_rows, quantize_tiles
from gemm_backends._formats.format import FORMATS
from gemm_backends._runtime import launches, probe
from gemm_backends._spec.expert_layer import ExpertLayer
from gemm_backends._spec.limits.loader import current_limits
from gemm_backends._spec.problem import Matrix, Operand
from gemm_backends.backends._hopper import few_tokens
from gemm_backends.backends._hopper.designs import FOUR_BIT_DESIGNS, FP8_DESIGNS

# The shared memory that a CTA may have, in KiB, from the vendors' tables. The limits do not list the last.
SHARED_KIB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_107": 227,
    "sm_110": 227,
    "sm_120": 99,
    "sm_121": 99,
    "gfx90a": 64,
    "gfx942": 64,
    "gfx950": 160,
    "gfx1200": 64,
    "gfx1201": 64,
    "gfx1250": 320,
    "gfx1100": 64,
}
# Compiling is slow, so it is left to `--thorough` where another architecture has the same tiles, or far more room.
ALWAYS_COMPILED = ("sm_86", "sm_89", "sm_90", "gfx942", "gfx950")


@functools.cache
def swept(architectures, calls, compiled):
    output = output_of("support.launch_sweep", calls, compiled, *architectures)
    return dict(zip(architectures, map(json.loads, output.splitlines()), strict=True))


@pytest.fixture(params=SHARED_KIB)
def architecture(request, need):
    need(triton_version() >= (3, 6), "Triton 3.6 or later")
    skip_unless_triton_knows(request.param)
    return request.param


def test_no_architecture_is_left_out():
    assert set(current_limits().architectures) - set(SHARED_KIB) == {"cpu", "unknown"}


@pytest.mark.xdist_group("sweep")
def test_threads_and_grids_of_the_triton_kernels(architecture):
    found = swept(tuple(filter(triton_knows, SHARED_KIB)), 60, 0)[architecture]["launches"]
    for kernel, (programs, *splits), threads in found:
        assert all(1 <= count < 2**16 for count in splits), kernel
        assert 0 < threads <= 1024 and 0 < programs < 2**31, (kernel, programs, threads)
        assert architecture.startswith("sm_") or programs * threads < 2**32, (kernel, programs, threads)
    assert {kernel for kernel, *_ in found} == triton_kernels(architecture)


@pytest.mark.xdist_group("sweep")
def test_the_first_use_check_runs_the_very_kernel_that_the_call_does(architecture):
    unchecked = swept(tuple(filter(triton_knows, SHARED_KIB)), 60, 0)[architecture]["unchecked"]
    assert bool(unchecked) == (architecture == "sm_90"), unchecked[:1]


def test_shared_memory_of_the_most_demanding_tiles(architecture, thorough, request):
    thorough(architecture not in ALWAYS_COMPILED)
    found = swept((architecture,), 100, 3 if request.config.getoption("thorough") else 1)[architecture]["shared"]
    assert len(found) >= 4 and [each for each in found if each[1] > SHARED_KIB[architecture] * 1024] == []


def assert_fits_hopper(launch):
    function = launch.function
    assert 0 < function.threads <= 1024 and function.shared_bytes <= SHARED_KIB["sm_90"] * 1024, function[1:]
    assert 0 < launch.ctas < 2**31 and 0 < launch.cluster <= 8 and launch.ctas % launch.cluster == 0, launch[1:]


def test_the_hopper_kernels(monkeypatch):
    draw, device, names = random.Random(0), probe.describe("sm_90"), set()
    for _ in range(60):
        m, n, k = (max(1, 2 ** draw.randint(0, 24) + draw.choice((0, 0, -1, 5))) for _ in range(3))
        options = {"groups": draw.choice((None, None, 4)), "prepared": draw.random() < 0.5}
        recipe = draw.choice([*RECIPES, "mxfp8", ("rowwise", "mxfp4"), ("rowwise", "mxfp4")])
        given = gb.explain(m, min(n, 2**44 // m), k, recipe, device="sm_90", backend="hopper", **options).adapted
        wide = dataclasses.replace(given, m=1, a=Operand(Matrix.dense(torch.bfloat16, (1, given.k)), None, (1, -1)))
        designs = (FOUR_BIT_DESIGNS if given.is_packed else FP8_DESIGNS).values()
        for problem, design in ((each, design) for each in (given, wide) for design in designs if design.applies(each)):
            ranked = design.ranked(problem, device)
            for _, tiles in ranked[:1] + draw.sample(ranked, min(2, len(ranked))):
                for launch in design.launches(problem, tiles, device):
                    assert_fits_hopper(launch)
                    names.add(launch.function.name)

    casts = []
    monkeypatch.setattr(launches, "load", lambda given, device: casts.extend(given))
    for _ in range(200):
        how, x = (
            draw.choice(quantize_rows._KINDS),
            Matrix.dense(torch.bfloat16, (2 ** draw.randint(0, 16), 8 << draw.randint(0, 13))),
        )
        if quantize_rows.applies(how, x, device, True):
            quantize_rows.bind(how, x, x, False, torch.device("cpu"))
        if quantize_tiles.applies(how, x, [x] * 4, device):
            casts += quantize_tiles.describe(how, x, [x] * 4, None, device)[0]
    for hidden, inner, top_k in ((16, 16, 1), (2**22, 48, 256), (272, 2**22, 3)):
        stacks = (Operand.dense(shape, FORMATS["mxfp8"], 4) for shape in ((2 * inner, hidden), (hidden, inner)))
        x, ids = Matrix.dense(torch.float32, (256 // top_k, hidden)), Matrix.dense(torch.int32, (256 // top_k, top_k))
        layer = ExpertLayer(x, *stacks, ids, Matrix.dense(x.dtype, ids.shape), None, None, x, inner, "silu")
        assert few_tokens.seconds(layer, device)
        casts += few_tokens.both_launches(layer)
    for launch in casts:
        assert_fits_hopper(launch)
        names.add(launch.function.name)
    files = Path(gb.__file__).parent.rglob("*.cu")
    assert names == {
        name for path in files for name in re.findall(r"__launch_bounds__\(.*?\)\s+(\w+)\(", path.read_text())
    }


@pytest.mark.parametrize("k", [1024, 8192])
def test_a_transposed_weight_with_a_scale_for_each_column(any_gpu, k):
    w = randn(70, k, dtype=torch.bfloat16, device=any_gpu)
    result = gb.quantize(w.T, (-1, 1))
    codes, scales = quantise(w.T, (-1, 1), result.data.dtype)
    assert_same(result.data.view(torch.uint8), codes)
    assert_same(result.scale.double(), scales)
