"""The `hopper` backend's kernel for four-bit weights, in given tiles."""

import dataclasses
import itertools

import pytest
import torch
from support.four_bit import four_bit, packed
from support.fused import GATES, assert_fused, expected, factors
from support.groups import ends
from support.hopper import some
from support.operands import bits, poison, randn, scaled
from support.oracle import E5M2, assert_product, values

import gemm_backends as gb
from gemm_backends._engine import registry
from gemm_backends._engine.gemm import Gemm, Output
from gemm_backends._engine.matrices import Side, weight_storage
from gemm_backends._engine.planner import every_plan
from gemm_backends._runtime import probe
from gemm_backends._spec.plan import Steps
from gemm_backends.backends._hopper import few_tokens, prefill_tiles
from gemm_backends.backends._hopper.designs import DESIGNS
from gemm_backends.backends._hopper.packed_tiles import MOST_SPLIT_TOKENS, SHAPES, WIDE_SHAPES, Tiles

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
KINDS = {"mxfp4": ("mxfp4", BF16), "fp8": ("mxfp4", None), "nvfp4": ("nvfp4", BF16), "halves": ("nvfp4", F16)}
SMALL = Tiles(*SHAPES[0], 1)


def run(tiles, a, weight, output, wide=None, multiprocessors=2):
    """In just these tiles, with no step around the kernel. `wide` is what `a` came from."""
    description = dataclasses.replace(probe.describe(a.device), multiprocessors=multiprocessors)
    held, _ = weight_storage(weight, True, F32, "high")
    route, given = ("packed", (a, None)) if torch.is_tensor(a) else ("packed_fp8", (a.data, a.scale))
    route = "expanded" if isinstance(tiles, prefill_tiles.Tiles) else route
    gemm = Gemm(Side.of(*given, getattr(a, "block", (1, -1))), held, False, output, "high", "hopper", description)
    plans = every_plan(gemm.problem, description, {"hopper": registry.backends()["hopper"]})
    plan = next(plan for plan in plans if plan.route.name == route)
    assert plan.steps == Steps()
    problem, out = plan.adapted, output.out
    if wide is not None:
        problem, given = dataclasses.replace(problem, a=Side.of(wide, None, (1, -1)).operand), (wide, None)
    out = poison(output.shape, torch.empty(0, dtype=output.dtype, device=a.device)) if out is None else out
    kernel = DESIGNS[route].bind(problem, tiles, description, out.device)
    kernel(*given, held.data, held.scale, output.bias, out, **output.named(held))
    return out


def operands(kind, m, shape, device, binades=4):
    name, dtype = KINDS[kind]
    a = randn(m, shape[-1], dtype=dtype, device=device) if dtype else scaled((m, shape[-1]), "rowwise", device)
    return a, gb.prepare(four_bit(shape, name, device, binades))


def check(device, kind, tiles, size, gate=None, out=BF16, sizes=None, gathers=False):
    """`size` has the output's columns."""
    (m, columns, k), leading = size, (len(sizes),) if sizes else ()
    n = columns * (2 if gate else 1)
    a, weight = operands(kind, 23 if gathers else m, (*leading, n, k), device)
    rows = torch.randint(23, (m,), dtype=torch.int32).to(device) if gathers else None
    bias, offsets = randn(*leading, n, device=device), ends(sizes, device) if sizes else None
    result = run(tiles, a, weight, Output((m, columns), out, bias, None, False, offsets, gate, None, rows))
    assert_fused(result, *expected(a, weight, bias, gate, offsets, rows))


@pytest.mark.parametrize(
    "kind, shape",
    some(
        [*itertools.product(("mxfp4", "fp8", "nvfp4"), SHAPES), *itertools.product(("mxfp4", "nvfp4"), WIDE_SHAPES)],
        ("mxfp4", SHAPES[0]),
        ("nvfp4", WIDE_SHAPES[0]),
        ("fp8", SHAPES[-1]),
    ),
    ids=str,
)
def test_each_tile_with_ragged_edges_and_several_tiles_for_each_cta(hopper_kernels, kind, shape):
    check(hopper_kernels, kind, Tiles(*shape, 1), (2 * shape[0] + 5, 2 * shape[1] + 38, 1152))
    check(hopper_kernels, kind, Tiles(*shape, 1), (2 * shape[0] + 70, shape[1] + 40, 384))
    for splits in some((2, 3, 6), 3) if shape[0] <= MOST_SPLIT_TOKENS else ():
        check(hopper_kernels, kind, Tiles(*shape, splits), (shape[0] + 9, shape[1] + 38, 10112))


@pytest.mark.parametrize(
    "kind, shape, gate",
    some(
        zip(itertools.cycle(KINDS), SHAPES * 2, itertools.cycle(GATES[::-1])),
        *[("nvfp4", SHAPES[3], "silu"), ("fp8", SHAPES[-1], "gpt_oss")],
    ),
    ids=str,
)
def test_gathered_groups_with_a_gate(hopper_kernels, kind, shape, gate):
    sizes, columns = (3, 0, shape[0] + 2, 70), 75 if shape[0] < 128 else 72
    for splits in (1, 2) if shape[0] <= MOST_SPLIT_TOKENS else (1,):
        check(hopper_kernels, kind, Tiles(*shape, splits), (sum(sizes) + 4, columns, 768), gate, BF16, sizes, True)


@pytest.mark.parametrize("kind", some(KINDS, "halves"))
def test_every_code_under_every_kind_of_scale_is_exact(hopper_kernels, kind):
    """Each token picks one column, so that every place along K is seen by itself."""
    name, dtype = KINDS[kind]
    weight = gb.prepare(four_bit((64, 512), name, hopper_kernels, {"mxfp4": 200, "fp8": 14}.get(kind, 16)))
    a = torch.eye(512, device=hopper_kernels)[:: 1 if hopper_kernels == "cuda" else 7].contiguous()
    given = a.to(dtype) if dtype else gb.ScaledTensor(a.to(torch.float8_e4m3fn), a.new_ones(len(a), 1), "rowwise")
    result = run(SMALL, given, weight, Output((len(a), 64), F32))
    assert torch.equal(result.cpu(), (a.double().cpu() @ values(weight).cpu().T).float())


def test_expanding_for_the_prefill_kernel(hopper_kernels):
    tiles = prefill_tiles.Tiles(128, 1)
    check(hopper_kernels, "fp8", tiles, (70, 168, 576))
    check(hopper_kernels, "fp8", tiles, (80, 72, 384), "silu", BF16, (3, 0, 70), True)
    weight = gb.prepare(four_bit((64, 512), "mxfp4", hopper_kernels, 14))
    ones = gb.ScaledTensor(torch.eye(512).to(torch.float8_e4m3fn), torch.ones(512, 1), "rowwise").to(hopper_kernels)
    assert torch.equal(run(tiles, ones, weight, Output((512, 64), F32)).double(), values(weight).T)


def test_mxfp4_scales_above_one_and_nan_reach_only_their_rows(hopper_kernels):
    scale = torch.randint(120, 124, (166, 16), dtype=torch.uint8)
    scale[5, 3], scale[70, 9], scale[71, 0], scale[130, 15] = 128, 200, 0, 255
    weight = gb.ScaledTensor(packed(torch.randint(16, (166, 512))), scale, "mxfp4").to(hopper_kernels)
    x, bias = randn(3, 512, dtype=BF16, device=hopper_kernels), randn(166, device=hopper_kernels)
    result = run(SMALL, x, weight, Output((3, 166), BF16, bias))
    wanted, size = expected(x, weight, bias)
    assert_fused(result.reshape(-1, 1), wanted.reshape(-1, 1), size.reshape(-1, 1))


@pytest.mark.parametrize("dtype, k", some([(BF16, 768), (F16, 32896)], (BF16, 768)), ids=str)
def test_quantising_on_the_way_gives_the_bits_of_quantize(hopper_kernels, dtype, k):
    x = randn(7, k, dtype=dtype, device=hopper_kernels) * torch.logspace(-3, 3, 7).to(hopper_kernels, dtype)[:, None]
    x[2], x[3, 5], x[4, -1] = 0, torch.inf, torch.nan
    a, weight = gb.quantize(x, "rowwise"), gb.prepare(four_bit((70, k), "mxfp4", hopper_kernels))
    fused, apart = (run(SMALL, a, weight, Output((7, 70), BF16), wide) for wide in (x, None))
    assert torch.equal(bits(fused.nan_to_num(0)), bits(apart.nan_to_num(0)))
    assert_product(fused, a, weight.T)


def test_it_adds_to_a_strided_output_from_e5m2_under_one_scale(hopper_kernels):
    a = scaled((20, 384), "tensorwise", hopper_kernels, E5M2)
    weight, before = gb.prepare(four_bit((67, 384), "mxfp4", hopper_kernels)), randn(67, 20, device=hopper_kernels).T
    result = run(SMALL, a, weight, Output((20, 67), F32, None, before.clone(), True))
    assert_product(result, a, weight.T, before)


def test_bad_offsets_give_nan(hopper_kernels):
    x, weight = operands("nvfp4", 23, (2, 150, 768), hopper_kernels)
    offsets, rows = (torch.tensor(each, dtype=torch.int32, device=x.device) for each in ([9, 4], [0] * 12))
    output = Output((12, 75), BF16, randn(2, 150, device=x.device), offsets=offsets, gate="silu", rows=rows)
    output = output._replace(out=torch.zeros(12, 75, dtype=BF16, device=x.device))
    assert run(Tiles(*SHAPES[3], 1), x, weight, output).isnan().all()


@pytest.mark.parametrize("k", [576, 992, 2880])
def test_prepare_pads_the_scales_to_whole_words(hopper_kernels, k):
    x, weight = operands("mxfp4", 3, (166, k), hopper_kernels)
    assert_product(run(SMALL, x, weight, Output((3, 166), BF16, randn(166, device=x.device) * 0)), x, weight.T)


@pytest.mark.parametrize("route", ["packed", "packed_fp8", "expanded"])
def test_linear_at_several_row_counts_of_a_range(hopper_kernels, prefer, route):
    weight = gb.prepare(four_bit((168, 576), "mxfp4", hopper_kernels))
    options = {"activations": "none" if route == "packed" else "rowwise", "backend": "hopper"}
    prefer(route)
    for m in (9, 16, 12):
        x = randn(m, 576, dtype=BF16, device=hopper_kernels)
        assert gb.explain_linear(x, weight, **options).route.name == route
        assert_product(gb.linear(x, weight, **options), x if route == "packed" else gb.quantize(x, "rowwise"), weight.T)


@pytest.mark.parametrize(
    "route, name", some([("packed", "nvfp4"), ("packed_fp8", "mxfp4"), ("expanded", "mxfp4")], ("packed_fp8", "mxfp4"))
)
def test_an_expert_layer(hopper_kernels, prefer, monkeypatch, route, name):
    device, (experts, hidden, inner) = hopper_kernels, (3, 384, 256)
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    gate_up, down = (gb.prepare(gb.quantize(randn(*n, device=device) * n[2] ** -0.5, name)) for n in shapes)
    x, weights = randn(7, hidden, dtype=BF16, device=device), randn(7, 2, device=device)
    ids = torch.randint(-1, experts, (7, 2)).to(device)
    monkeypatch.setattr(few_tokens, "seconds", lambda layer, device: None)
    prefer(route)
    arguments = (x, gate_up, down, ids, weights)
    assert gb.explain_moe(*arguments, backend="hopper").routes == f"hopper ({route})"
    between = torch.mul(*factors(torch.einsum("tcnh,th->tcn", values(gate_up)[ids], x.double()), "silu"))
    wanted = torch.einsum("tchi,tci,tc->th", values(down)[ids], between, weights.double() * (ids >= 0))
    rounding = 0.01 if route == "packed" else 0.08  # of the intermediate to BF16, or of both inputs to e4m3
    assert ((gb.moe(*arguments, backend="hopper") - wanted).norm(dim=1) <= rounding * wanted.norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind, shape", [*itertools.product(("nvfp4", "fp8"), SHAPES[:3]), ("mxfp4", WIDE_SHAPES[0])], ids=str
)
def test_a_large_weight_gives_the_same_bits_every_time(hopper_kernels, kind, shape):
    """With every SM busy and the weight in the L2 cache, a slot that is given back too soon is overwritten in time."""
    a, weight = operands(kind, shape[0], (132 * shape[1], 1024), hopper_kernels)
    output = Output((shape[0], len(weight.data)), BF16)
    results = [run(Tiles(*shape, 1), a, weight, output, multiprocessors=132) for _ in range(30)]
    assert all(torch.equal(results[0], other) for other in results)
    assert_product(results[0], a, weight.T)


@pytest.mark.parametrize("experts, expands", [(32, True), (256, False)])
def test_a_stack_is_not_expanded_into_gigabytes(experts, expands):
    plan = gb.explain(2**18, 4096, 7168, ("rowwise", "mxfp4"), device="H200", prepared=True, groups=experts)
    assert (plan.route.name, plan.packed) == ("expanded" if expands else "packed_fp8", None)
