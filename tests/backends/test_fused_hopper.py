"""What the `hopper` backend's kernels fuse, in given tiles: gates, quantised outputs, gathers, and groups along K."""

import dataclasses
import itertools

import pytest
import torch
from support.fused import GATES, assert_fused, expected
from support.groups import ends
from support.hopper import some
from support.operands import bits, down_columns, poison, randn, scaled
from support.oracle import E8M0, RECIPES, assert_product, assert_same, values

import gemm_backends as gb
from gemm_backends._engine import registry
from gemm_backends._engine.gemm import Output
from gemm_backends._engine.matrices import weight_storage
from gemm_backends._engine.planner import every_plan
from gemm_backends._formats.format import FORMATS
from gemm_backends._ops.gemm import describe_gemm
from gemm_backends._runtime import probe
from gemm_backends._spec.plan import Steps
from gemm_backends.backends._hopper import decode_tiles, prefill_tiles
from gemm_backends.backends._hopper.designs import DESIGNS

BF16, F32 = torch.bfloat16, torch.float32
Decode, Prefill = decode_tiles.Tiles, prefill_tiles.Tiles


def run(route, tiles, a, weight, output):
    """In just these tiles, with no step around the kernel, on four multiprocessors."""
    description = dataclasses.replace(probe.describe(a.device), multiprocessors=4)
    held, _ = weight_storage(weight, True, E8M0, "high")
    gemm = describe_gemm(a._stored, False, held, False, output, "high", "hopper", description)
    plans = every_plan(gemm.problem, description, {"hopper": registry.backends()["hopper"]})
    plan = next(plan for plan in plans if plan.route.name == route)
    assert plan.steps == Steps()
    out = (
        poison(output.shape, torch.empty(0, dtype=output.dtype, device=a.device)) if output.out is None else output.out
    )
    named = dict(output.named(held))
    if output.out_format:
        named["out_scale"] = gemm.problem.epilogue.out_scale.allocate(out.device)
    kernel = DESIGNS[route].bind(plan.adapted, tiles, description, out.device)
    kernel(a.data, a.scale, held.data, held.scale, output.bias, out, **named)
    return gb.ScaledTensor(out, named["out_scale"], output.out_format.block) if output.out_format else out


def check(device, route, tiles, recipe, size, gate, out, sizes=None, gathers=False):
    """`out` is a type or a scaling, and `size` has the output's columns."""
    (m, columns, k), leading, form = size, (len(sizes),) if sizes else (), FORMATS.get(out)
    n, scalings = columns * (2 if gate else 1), RECIPES.get(recipe, recipe)
    a, weight = scaled((23 if gathers else m, k), scalings[0], device), scaled((*leading, n, k), scalings[1], device)
    rows = torch.randint(23, (m,), dtype=torch.int32).to(device) if gathers else None
    bias, offsets = randn(*leading, n, device=device), ends(sizes, device) if sizes else None
    output = Output((m, columns), form.dtype if form else out, bias, None, False, offsets, gate, form, rows)
    result = run(route, tiles, a, gb.prepare(weight) if route == "rebased" else weight, output)
    assert_fused(result, *expected(a, weight, bias, gate, offsets, rows), out if form else None)


@pytest.mark.parametrize(
    "recipe, shape, gate",
    some(
        (
            (recipe, shape, GATES[index % 4])
            for index, (recipe, shape) in enumerate(itertools.product(RECIPES, decode_tiles._SHAPES[1::2]))
        ),
        *[("blockwise", (16, 64, 3), "gelu"), ("rowwise", (64, 64, 2), "gpt_oss")],
    ),
    ids=str,
)
def test_a_ragged_gate_in_each_decode_tile(hopper_kernels, recipe, shape, gate):
    sizes = [shape[0] + 1, 0, 2]
    for splits, columns, dtype in ((1, 140, BF16), (3, 45, F32)):
        size = (sum(sizes) + 3, columns, 528)
        check(hopper_kernels, "decode", Decode(*shape, splits), recipe, size, gate, dtype, sizes)


@pytest.mark.parametrize("splits, columns, dtype", [(1, 140, BF16), (2, 45, F32)], ids=str)
def test_a_ragged_gate_in_the_long_decode_tile(hopper_kernels, splits, columns, dtype):
    tiles = Decode(*decode_tiles.LONG_SHAPE, splits)
    check(hopper_kernels, "decode", tiles, "rowwise", (283, columns, 528), "silu", dtype)


_PREFILL = [
    ("prefill", Prefill(256, 2), "blockwise", 256, "silu", "1x128", True),
    ("prefill", Prefill(256, 1), ("1x128", "rowwise"), 144, None, "mxfp8", False),
    ("prefill", Prefill(160, 1), "rowwise", 88, "gelu_tanh", BF16, True),
    ("rebased", Prefill(256, 2), "mxfp8", 144, "gpt_oss", "mxfp8", True),
]


@pytest.mark.parametrize(
    "route, tiles, recipe, columns, gate, out, gathers",
    some(
        [
            *_PREFILL,
            ("prefill", Prefill(256, 1), "blockwise", 272, "gelu", "1x128", True),
            ("prefill", Prefill(256, 2), "tensorwise", 272, None, "1x128", True),
            ("prefill", Prefill(224, 2), "blockwise", 384, "silu", BF16, False),
            ("prefill", Prefill(128, 2), "mxfp8", 77, "silu", F32, True),
            ("prefill", Prefill(192, 2), ("1x128", "1x128"), 104, "gelu", F32, False),
        ],
        *_PREFILL,
    ),
    ids=str,
)
@pytest.mark.parametrize("sizes", some([None, [5, 0, 272, 135]], [5, 0, 263]), ids=str)
def test_ragged_prefill_epilogues(hopper_kernels, route, tiles, recipe, columns, gate, out, gathers, sizes):
    size = (sum(sizes or [300]) + 3, columns, 784 if torch.cuda.is_available() else 272)
    check(hopper_kernels, route, tiles, recipe, size, gate, out, sizes, gathers)


_DENSE_GATES = [
    ("prefill", Prefill(160, 1, 128, 3), "blockwise", 88, "silu", BF16),
    ("rebased", Prefill(128, 2, 192, 1, 2), "mxfp8", 200, "gpt_oss", BF16),
]


@pytest.mark.parametrize(
    "route, tiles, recipe, columns, gate, out",
    some(
        [
            *_DENSE_GATES,
            ("prefill", Prefill(192, 1, 128, 2), "blockwise", 384, "gelu", F32),
            ("prefill", Prefill(128, 1, 192, 4), "rowwise", 77, "gelu_tanh", BF16),
            ("prefill", Prefill(224, 2, 128, 1, 2), "blockwise", 256, "silu", BF16),
            ("rebased", Prefill(128, 1, 128, 2), "mxfp8", 136, "silu", BF16),
        ],
        *_DENSE_GATES,
    ),
    ids=str,
)
def test_a_ragged_gate_in_the_tiles_of_dense_products(hopper_kernels, route, tiles, recipe, columns, gate, out):
    """With split-K, the gate must meet the whole sum."""
    check(hopper_kernels, route, tiles, recipe, (203, columns, 784), gate, out)


def test_a_quantised_output_has_the_quantisers_bytes_and_hides_no_nan(hopper_kernels):
    a, weight = scaled((9, 272), "1x128", hopper_kernels), scaled((3, 512, 272), "128x128", hopper_kernels)
    bits(a.data)[2, 7], bias = 0x7F, randn(3, 512, device=hopper_kernels)
    bias[0, 300] = torch.inf
    rows = torch.arange(9, dtype=torch.int32, device=hopper_kernels)
    output = Output((9, 256), F32, bias, offsets=ends([4, 0, 3], hopper_kernels), gate="silu", rows=rows)
    wanted = gb.quantize(run("prefill", Prefill(256, 2), a, weight, output), "1x128")
    output = output._replace(dtype=wanted.dtype, out_format=FORMATS["1x128"])
    result = run("prefill", Prefill(256, 2), a, weight, output)
    assert_same(bits(result.data), bits(wanted.data))
    assert_same(result.scale, wanted.scale)
    bad = run("prefill", Prefill(256, 2), a, weight, output._replace(offsets=ends([4, -1, 3], hopper_kernels)))
    assert values(bad).isnan().all()


@pytest.mark.parametrize(
    "scalings, tiles, dtype",
    some(
        itertools.product([("1x128", "1x128"), RECIPES["blockwise"], RECIPES["mxfp8"]], [Prefill(256, 2)], [BF16, F32]),
        (("1x128", "1x128"), Prefill(128, 2), BF16),
    ),
    ids=str,
)
def test_ragged_groups_along_k(hopper_kernels, scalings, tiles, dtype):
    offsets = ends([128, 0, 384, 128], hopper_kernels)
    a, b = scaled((133, 768), scalings[0], hopper_kernels), scaled((264, 768), scalings[1], hopper_kernels)
    a = down_columns(a) if dtype == BF16 else a
    bits(a.data)[:, 640:] = 0x7F
    result = run("prefill", tiles, a, b, Output((4, 133, 264), dtype, offsets=offsets, along_k=True))
    for matrix, (start, end) in zip(result, itertools.pairwise([0, *offsets.tolist()]), strict=True):
        assert_product(matrix, values(a)[:, start:end], values(b)[:, start:end].T)


def test_an_empty_run_of_k_is_zeros_whatever_its_scales(hopper_kernels):
    a, b = (scaled((rows, 128), "1x128", hopper_kernels) for rows in (8, 16))
    a.scale.fill_(torch.nan), b.scale.fill_(torch.nan)
    output = Output((2, 8, 16), BF16, offsets=ends([0, 0], hopper_kernels), along_k=True)
    assert not run("prefill", Prefill(128, 1), a, b, output).any()


@pytest.mark.parametrize("k, fused", [(136, False), (144, True)])
def test_only_whole_pieces_are_gathered_in_the_kernel(k, fused):
    problem = dataclasses.replace(gb.explain(360, 80, k, "blockwise", groups=3, device="sm_90").problem, gathers=True)
    assert DESIGNS["prefill"].terms(problem)["gathers"] == fused


@pytest.mark.parametrize("sizes", [None, [5, 0, 12]], ids=str)
def test_ragged_huge_activations_pass_a_gate_and_a_gather(hopper_kernels, sizes):
    """Beside a rowwise weight, whose scales the kernel applies last."""
    leading, device = (len(sizes),) if sizes else (), hopper_kernels
    a, weight = scaled((9, 272), "1x128", device), scaled((*leading, 48, 272), "rowwise", device)
    a.scale.mul_(2.0**116), weight.scale.mul_(2.0**-116)
    rows, offsets = torch.randint(9, (17,), dtype=torch.int32).to(device), ends(sizes, device) if sizes else None
    output = Output((17, 24), F32, None, None, False, offsets, "silu", None, rows)
    result = run("prefill", Prefill(128, 1), a, weight, output)
    assert_fused(result, *expected(a, weight, None, "silu", offsets, rows), None)
