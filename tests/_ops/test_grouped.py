"""`grouped_matmul` on each backend and route, against float64."""

import dataclasses
import random

import pytest
import torch
from support.fused import GATES, assert_fused, expected
from support.groups import assert_grouped, ends, enter, stacked_pair
from support.operands import LAYOUTS, bits, far_apart, framed, held_bytes, poison, randn, rebuilt, relaid, scaled
from support.oracle import E4M3, E4M3_FNUZ, E5M2, RECIPES, assert_same, values

import gemm_backends as gb
from gemm_backends._engine.gemm import Output
from gemm_backends._formats.format import FORMATS
from gemm_backends._ops.gemm import multiply

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
HAS_GPU = torch.cuda.is_available()
_GPU = "cuda" if HAS_GPU else "sm_90"
# A place, and a backend with its route if that is forced.
PORTABLE = [("cpu", "reference"), (_GPU, "reference"), (_GPU, "triton"), *[("gfx942", "triton")] * (not HAS_GPU)]
HOPPER = [(_GPU, f"hopper.{route}") for route in ("decode", "prefill")]
MX_ONLY = [(_GPU, f"hopper.{route}") for route in ("widened", "rebased")]


@dataclasses.dataclass
class Runner:
    device: str
    backend: str
    route: str | None
    recipe: str

    def operands(self, m, groups, n, k, **options):
        return stacked_pair(m, groups, n, k, self.recipe, self.device, **options)

    def weights(self, weights):
        return gb.prepare(weights) if self.route == "rebased" else weights

    def __call__(self, a, weights, offsets, **options):
        arguments = (a, self.weights(weights).T, offsets)
        route = gb.explain_grouped_matmul(*arguments, backend=self.backend, **options).route.name
        assert route == (self.route or route)
        return gb.grouped_matmul(*arguments, backend=self.backend, **options)


def on(targets, recipes=tuple(RECIPES)):
    """Runs a test on these targets, and on the routes for MXFP8 alone if it has the other `hopper` ones."""
    cases = [(*target, recipe) for target in targets for recipe in recipes]
    cases += [(*target, "mxfp8") for target in MX_ONLY if HOPPER[0] in targets]
    marked = [pytest.param(case, id="-".join(case), marks=[pytest.mark.gpu] * (case[0] == "cuda")) for case in cases]
    return pytest.mark.parametrize("run", marked, indirect=True)


@pytest.fixture
def run(request, emulate, prefer):
    place, target, recipe = request.param
    device, backend, route = enter(place, target, emulate, prefer)
    return Runner(device, backend, route or None, recipe)


def random_sizes(generator):
    """Empty groups, and sizes on both sides of every tile's edge."""
    edges = (0, 0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257)
    most = generator.choice([3, 20, 70, 300] if HAS_GPU else [3, 20, 130])
    draws = (generator.choice([generator.choice(edges), generator.randint(0, most)]) for _ in range(99))
    return [size for size in draws if size <= most][: generator.randint(1, 12 if HAS_GPU else 5)]


@on(PORTABLE + HOPPER)
def test_ragged_groups_of_random_sizes(run):
    generator = random.Random(torch.initial_seed())
    for _ in range(12 if HAS_GPU else 2):
        sizes = random_sizes(generator)
        m, n = max(1, sum(sizes) + generator.choice([0, 1, 40])), generator.choice([72, 136, 264] if HAS_GPU else [72])
        (a, weights), offsets = run.operands(m, len(sizes), n, 272), ends(sizes, run.device)
        out, is_intact = framed(m, n, BF16, run.device)
        assert_grouped(run(a, weights, offsets, out=out), a, weights, offsets)
        assert is_intact(), sizes


@on(PORTABLE[::2] + HOPPER[: 2 * HAS_GPU])
@pytest.mark.parametrize("sizes", [[3, 0, 9], [140, 0, 70]], ids=["few", "many"])
def test_bias_gate_and_quantised_output(run, sizes):
    """As the first product of a routed layer, which also gathers its rows. Rows past the last offset stay zeros."""
    m, scaling, gate = sum(sizes) + 2, RECIPES[run.recipe][0], GATES[list(RECIPES).index(run.recipe)]
    (a, weights), offsets = run.operands(m, 3, 256, 128), ends(sizes, run.device)
    bias, rows = randn(3, 256, dtype=BF16, device=run.device), torch.randint(9, (m,), dtype=torch.int32).to(run.device)
    tolerance = 2e-3 if run.route == "rebased" else None
    assert_fused(run(a, weights, offsets, bias=bias), *expected(a, weights, bias, None, offsets), tolerance=tolerance)

    prepared, form = gb.prepare(weights)._prepared, FORMATS[scaling]
    output = Output((m, 128), form.dtype, bias, None, False, offsets, gate, form, rows)
    result = gb.ScaledTensor(*multiply(a[:9]._stored, False, prepared, False, output, "high", run.backend), scaling)
    assert_fused(result, *expected(a, weights, bias, gate, offsets, rows), scaling, tolerance=tolerance)


@on(PORTABLE[2:] + HOPPER[: 2 * HAS_GPU], ["blockwise", "mxfp8"])
def test_random_groups_with_random_epilogues(run, request):
    draw = random.Random(torch.initial_seed())
    for _ in range(25 if request.config.getoption("thorough") else 1 + HAS_GPU):
        sizes, n = random_sizes(draw), 2 * draw.choice([1, 36, 64, 139])
        (a, weights), offsets = (
            run.operands(sum(sizes) + draw.choice([1, 40]), len(sizes), n, 272),
            ends(sizes, run.device),
        )
        bias = draw.choice([None, relaid(randn(len(sizes), n, device=run.device), draw.choice(LAYOUTS))])
        gate, scaling = draw.choice([None, *GATES]), draw.choice([None, "mxfp8", "1x128", "rowwise", "128x128"])
        found = gb.grouped_matmul(
            a, run.weights(weights).T, offsets, bias=bias, gate=gate, out_scaling=scaling, backend=run.backend
        )
        assert_fused(found, *expected(a, weights, bias, gate, offsets), scaling, tolerance=2e-3)


@on(PORTABLE[1:3] + HOPPER[: 2 * HAS_GPU], ["mxfp8"])
@pytest.mark.parametrize("scaling", [None, "mxfp8", "tensorwise"])
def test_bad_offsets_give_nan_through_a_gate_and_a_quantised_output(run, scaling):
    (a, weights), bias = run.operands(9, 3, 128, 128), randn(3, 128, device=run.device)
    offsets = torch.tensor([5, 2, 7], dtype=torch.int32, device=run.device)
    assert values(run(a, weights, offsets, bias=bias, gate="gpt_oss", out_scaling=scaling)).isnan().all()


@on(PORTABLE[::2], ["rowwise"])
def test_a_bias_for_no_groups(run):
    (a, weights), bias = run.operands(3, 0, 8, 16), randn(0, 8, device=run.device)
    assert_same(run(a, weights, ends([], run.device), bias=bias, gate="silu"), torch.zeros(3, 4, dtype=BF16))


@on(PORTABLE[1:] + HOPPER, ["blockwise"])
def test_ragged_offsets_that_are_bad_give_nan_in_every_row_and_stay_in_bounds(run):
    (a, weights), big = run.operands(40, 6, 72, 272), 2**31
    weights = run.weights(weights)
    cases = [
        ([-1, 7, 7, 20, 30, 40], BF16),
        ([5, 7, 7, 20, 30, 41], F16),
        ([5, 7, 7, 20, 40, 39], F32),
        ([30, 10, 0, 12, 5, 35], BF16),  # sizes in place of their sums
        ([-big, big - 1, -big, 9, 0, 20], BF16),
        ([big - 1] * 6, BF16),
    ]
    for given, dtype in cases:
        out, is_intact = framed(40, 72, dtype if HAS_GPU else BF16, run.device)  # each type is a compilation
        run(a, weights, torch.tensor(given, dtype=torch.int32, device=run.device), out=out.zero_())
        assert out.isnan().all(), given
        offsets = ends([5, 2, 0, 13, 10, 10], run.device)
        assert_grouped(run(a, weights, offsets, out=out), a, weights, offsets)
        assert is_intact()


@on(PORTABLE[2:3] + HOPPER, ["blockwise"])
def test_ragged_offsets_that_are_bad_only_far_behind_the_last_row_give_nan(run):
    if run.route == "rebased" and not HAS_GPU:
        pytest.skip("preparing this many weights would take Triton's interpreter minutes")
    a, weights = run.operands(9, 700, 72 if run.route == "rebased" else 8, 272)
    weights = run.weights(weights)
    for group in (256, 384, 699):
        offsets = torch.full((700,), 9, dtype=torch.int32, device=run.device)
        offsets[group] = 8
        assert run(a, weights, offsets).isnan().all(), group


@on(PORTABLE[1:3] + HOPPER[:1], ["blockwise"])
def test_bad_offsets_give_nan_when_k_is_zero(run):
    a, weights = run.operands(5, 2, 8, 0)
    assert gb.grouped_matmul(a, weights.T, ends([3, -1], run.device), backend=run.backend).isnan().all()


@on(PORTABLE[:3] + HOPPER, ["rowwise", "blockwise"])
def test_ragged_nan_reaches_no_other_group_and_no_row_past_the_offsets(run):
    (a, weights), offsets = run.operands(40, 4, 72, 272), ends([5, 0, 18, 6], run.device)
    for part in (a.data[29:], a.scale[29:], a.data[4, 7:8], weights.data[3, 70, 9:10]):
        bits(part).copy_(bits(poison(part.shape, part)))
    if run.route != "rebased":  # `prepare` re-bases no such stack
        weights.scale[1].copy_(poison(weights.scale[1].shape, weights.scale))
    else:
        bits(weights.data)[3, 70, 9] = 0
    result = run(a, weights, offsets)
    assert_grouped(result, a, weights, offsets)
    assert result[4].isnan().all() and result[5:23].isfinite().all()


@on(PORTABLE[::2] + HOPPER, ["blockwise"])
def test_ragged_groups_beyond_one_load_of_offsets(run):
    # Preparing hundreds of weights would take Triton's interpreter minutes, and that pass loads 32 at a time.
    groups = 35 if run.route == "rebased" and not HAS_GPU else 300
    rows = {1: 3, 31: 1, 32: 2, 127: 17, 128: 1, 255: 2, 256: 4, groups - 1: 5}
    sizes = [rows.get(group, 0) for group in range(groups)]
    (a, weights), offsets = run.operands(40, groups, 72 if run.route == "rebased" else 8, 272), ends(sizes, run.device)
    assert_grouped(run(a, weights, offsets), a, weights, offsets)


@on(PORTABLE[:3] + HOPPER[: 2 * HAS_GPU], ["rowwise", "mxfp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_shapes_in_any_layout(run, layout):
    (a, weights), offsets = run.operands(23, 3, 15, 200), ends([4, 0, 17], run.device)
    odd_a, odd_weights = (rebuilt(t, relaid(t.data, layout), relaid(t.scale, layout)) for t in (a, weights))
    out = relaid(torch.ones(23, 15, dtype=F16, device=run.device), layout)
    run.route = None  # such a small stack is not re-based
    assert run(odd_a, odd_weights, relaid(offsets, layout), out=out) is out
    assert_grouped(out, a, weights, offsets)


@on(PORTABLE[2:3] + HOPPER, ["blockwise"])
def test_ragged_stacks_with_gaps_shared_matrices_or_k_first(run):
    (a, whole), offsets = run.operands(40, 6, 136, 272), ends([4, 19, 17], run.device)
    same = gb.ScaledTensor(whole.data[:1].expand(3, -1, -1), whole.scale[:1].expand(3, -1, -1), whole.block)
    gaps = gb.ScaledTensor(whole.data[::2, :72], whole[:, :72].scale[::2], whole.block)
    k_first = rebuilt(gaps, bits(gaps.data).mT.contiguous().mT.view(E4M3))
    interleaved = rebuilt(gaps, bits(gaps.data).transpose(0, 1).contiguous().transpose(0, 1).view(E4M3))
    for weights in (same, gaps, k_first, interleaved):
        assert_grouped(run(a, weights, offsets), a, weights, offsets)


@on(PORTABLE[::2], ["rowwise"])
@pytest.mark.parametrize("blocks", [((128, 128), (1, 128)), ((16, 64), (-1, -1)), ((1, 8), (4, 8))], ids=str)
@pytest.mark.parametrize("sizes", [[3, 14], [100, 0, 150]], ids=str)
def test_ragged_blocks_that_span_two_groups(run, blocks, sizes):
    a, weights = stacked_pair(sum(sizes) + 2, len(sizes), 24, 136, blocks, run.device)
    offsets = ends(sizes, run.device)
    assert_grouped(run(a, weights, offsets), a, weights, offsets)


@on(PORTABLE, ["blockwise", "mxfp8"])
@pytest.mark.parametrize(
    "precision, dtypes", [("exact", (E4M3, E4M3)), ("fast", (E5M2, E4M3)), ("high", (E4M3_FNUZ, E4M3))], ids=str
)
def test_precisions_and_encodings(run, precision, dtypes):
    (a, weights), offsets = run.operands(20, 2, 24, 160, dtypes=dtypes), ends([3, 16], run.device)
    result = run(a, weights, offsets, precision=precision, out_dtype=F32)
    assert result.dtype == F32
    assert_grouped(result, a, weights, offsets, precision=precision)


@on(PORTABLE[::2] + HOPPER[:1], ["blockwise"])
@pytest.mark.parametrize("m, groups, n, k", [(0, 2, 8, 32), (5, 0, 8, 32), (5, 2, 0, 32), (5, 2, 8, 0)])
def test_empty_sizes(run, m, groups, n, k):
    a, weights = run.operands(m, groups, n, k)
    offsets, out = ends([m // 2] * groups, run.device), torch.ones(m, n, device=run.device)
    gb.grouped_matmul(a, gb.prepare(weights).T, offsets, out=out, backend=run.backend)
    assert_same(out, torch.zeros(m, n))


@on(PORTABLE[::2] + HOPPER, ["blockwise"])
@pytest.mark.xdist_group("memory")
def test_weights_past_2_to_the_31_bytes(run):
    (a, weights), offsets = run.operands(40, 3, 72, 272), ends([4, 19, 17], run.device)
    spread = far_apart(weights.data.flatten(1), 272 * 2**22 * 2).unflatten(1, (72, 272))
    assert_grouped(run(a, rebuilt(weights, spread), offsets), a, weights, offsets)


@on(PORTABLE[::2] + HOPPER[: 2 * HAS_GPU])
def test_fullgraph_compile_with_dynamic_rows(run):
    torch.compiler.reset()
    scaling, weight_scaling = RECIPES[run.recipe]
    weights = gb.prepare(scaled((3, 72, 272), weight_scaling, run.device))

    def layer(x, weights, sizes, out):
        a, offsets = gb.quantize(x, scaling), sizes.cumsum(0, dtype=torch.int32)
        gb.grouped_matmul(a, weights.T, offsets, out=out, backend=run.backend)
        return a, gb.grouped_matmul(a, weights.T, offsets, backend=run.backend)

    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if run.recipe == "mxfp8" else "aot_eager")
    for m, sizes in ((8, [1, 2, 3]), (13, [0, 13, 0]), (21, [9, 0, 11])):
        x, out = randn(m, 272, dtype=BF16, device=run.device), torch.ones(m, 72, device=run.device)
        with torch.compiler.set_stance("fail_on_recompile" if m == 21 else "default"):
            a, result = compiled(x, weights, torch.tensor(sizes, device=run.device), out)
        for found in (result, out):
            assert_grouped(found, a, weights, ends(sizes))


@on([target for target in PORTABLE + HOPPER if target[0] == "cuda"])
def test_a_graph_replays_with_offsets_that_it_has_just_written(run):
    a, given = run.operands(600, 4, 264, 400)
    weights, sizes, graph = run.weights(given), torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    assert not run(a, weights, sizes).any()
    with torch.cuda.graph(graph):
        result = run(a, weights, sizes.cumsum(0, dtype=torch.int32))
    for now in ([150] * 4, [0, 599, 0, 1], [0] * 4, [1, 17, 300, 129]):
        sizes.copy_(torch.tensor(now))
        result.fill_(torch.nan)
        graph.replay()
        assert_grouped(result, a, given, ends(now))
    sizes.copy_(torch.tensor([300, 300, 0, 1]))
    graph.replay()
    assert result.isnan().all()


@on([target for target in PORTABLE[2:] + HOPPER if target[0] == "cuda"])
@pytest.mark.parametrize("m, groups", [(256, 128), (8192, 16)])
def test_model_sized_groups(run, m, groups):
    a, weights = run.operands(m, groups, 512, 2048)
    offsets = torch.randint(m + 1, (groups,), dtype=torch.int32, device="cuda").sort().values
    assert_grouped(run(a, weights, offsets), a, weights, offsets)


@pytest.mark.parametrize("architecture", ["cpu", "gfx942", "gfx950", "sm_100"])
def test_a_prepared_stack_reads_back_and_needs_no_steps(emulate, architecture, recipe_name):
    if architecture != "cpu":
        emulate(architecture, fresh=False)
    scaling, weight_scaling = RECIPES[recipe_name]
    weights, offsets = gb.quantize(randn(3, 20, 400), weight_scaling, dtype=E4M3), ends([4, 0, 9])
    a, prepared = gb.quantize(randn(14, 400), scaling), gb.prepare(weights)
    assert_same(bits(prepared.data), bits(weights.data))
    assert_same(bits(prepared.scale), bits(weights.scale))
    assert held_bytes(prepared) <= 1.1 * (weights.data.nbytes + weights.scale.nbytes)
    assert gb.explain_grouped_matmul(a, prepared.T, offsets).describe_steps() == []
    assert_grouped(gb.grouped_matmul(a, prepared.T, offsets), a, weights, offsets)


@pytest.fixture(params=RECIPES)
def recipe_name(request):
    return request.param


def test_stack_joins_experts_exactly():
    experts = [scaled((130, 200), "128x128"), gb.prepare(scaled((130, 200), "128x128")), scaled((200, 130), (64, 1)).T]
    assert_same(values(gb.stack(experts)), torch.stack([values(expert) for expert in experts]))
    with pytest.raises(ValueError, match=r"tensors\[1\] has shape \(129, 200\); wanted \(130, 200\)"):
        gb.stack([experts[0], experts[1][1:]])
    with pytest.raises(TypeError, match="wanted a list or tuple"):
        gb.stack(experts[0])


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"offsets": ends([3, -1, 2])}, ValueError, r"offsets\[1\] is 2; wanted 3 to 6"),
        ({"offsets": ends([-1, 2, 2])}, ValueError, r"offsets\[0\] is -1; wanted 0 to 6"),
        ({"offsets": ends([3, 3, 1])}, ValueError, r"offsets\[2\] is 7; wanted 6 to 6"),
        ({"offsets": ends([0, 1, 2, 3])}, ValueError, r"offsets has shape \(4,\); wanted \(3,\)"),
        ({"offsets": ends([1, 2, 3]).long()}, TypeError, "offsets.dtype is torch.int64; wanted torch.int32"),
        ({"offsets": [1, 2, 3]}, TypeError, "offsets has type list"),
        ({"offsets": ends([1, 2, 3], "meta")}, ValueError, "offsets is on meta but b is on cpu"),
        ({"a": scaled((2, 3, 32), "rowwise")}, ValueError, r"wanted \[M, K\]"),
        ({"a": torch.ones(6, 32)}, TypeError, "a has type Tensor"),
        ({"b": scaled((32, 8), "rowwise")}, ValueError, r"wanted \[G, K, N\]"),
        ({"b": scaled((3, 8, 32), "rowwise")}, ValueError, "as `weights.T`"),
        ({"out_dtype": F16}, ValueError, "out_dtype is torch.float16"),
        ({"backend": "cublaslt"}, gb.UnsupportedError, "in 3 groups, on cpu"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(change, error, message):
    (a, weights), out = stacked_pair(6, 3, 8, 32, "rowwise"), torch.ones(6, 8)
    arguments = {"a": a, "b": weights.T, "offsets": ends([1, 2, 3])}
    gb.grouped_matmul(**arguments, out=out.clone())  # so that a plan is cached
    with pytest.raises(error, match=message):
        gb.grouped_matmul(**arguments | change, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_100", "gfx942", "gfx950", "gfx1201"])
def test_the_default_is_the_portable_kernel(architecture, recipe_name):
    plan = gb.explain(8192, 4096, 7168, recipe_name, device=architecture, groups=32, prepared=True)
    assert (plan.backend, plan.describe_steps()) == ("triton", [])


def test_hopper_picks_its_design_by_the_rows_of_a_group(recipe_name):
    few, many = (gb.explain(m, 1536, 2048, recipe_name, device="sm_90", groups=128, prepared=True) for m in (8, 2**15))
    assert few.title in ("hopper (decode)", "hopper (widened)")
    assert many.title == ("hopper (rebased)" if recipe_name == "mxfp8" else "hopper (prefill)")
