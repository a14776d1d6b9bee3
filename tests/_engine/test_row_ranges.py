"""A plan serves a range of row counts, and what runs for one never depends on those that came before."""

import contextlib
import functools
import gc
import math
import random

import pytest
import torch
from support.operands import randn
from support.oracle import assert_product
from torch.multiprocessing.reductions import StorageWeakRef

import gemm_backends as gb
from gemm_backends._engine import gemm, registry, tuning
from gemm_backends._formats.blocks import RECIPES
from gemm_backends._ops import moe_plan
from gemm_backends._runtime import cache, launches, probe
from gemm_backends._runtime.arguments import Layout
from gemm_backends._runtime.counts import Recording
from gemm_backends._spec import rows
from gemm_backends.backends import Route
from gemm_backends.backends._reference.backend import ReferenceBackend


def test_a_recording_gives_the_functions_result_or_none():
    def function(m):
        tiles = (m + 63) // 64
        return min(tiles * 7, 40) * m - 3 % m + (1 << (m - 1).bit_length()) + (-m if m % 2 else int(tiles / 2))

    served = 0
    for first in (1, 40, 333, 700):
        recording = Recording(first)
        index, replay = recording.index(function(recording.count)), recording.replayer()
        for m in range(1, 1000):
            if (values := replay(m)) is not None:
                assert values[index] == function(m)
                served += 1
    assert served > 100


@pytest.mark.parametrize("read", [int, float, str, "{}".format, range, lambda m: m * 0.5, lambda m: {40: 1}.get(m)])
def test_a_recording_whose_count_was_read_serves_no_other(read):
    recording = Recording(40)
    assert read(recording.count) == read(40)
    assert recording.replayer()(40) and recording.replayer()(41) is None


def test_the_ranges_cover_every_count_and_stay_within_a_row_of_tiles():
    assert [m for each in rows.ranges(20000) for m in each] == list(range(1, 20001))
    for each in rows.ranges(8192):
        assert (each[0] - 1) // 128 == (each[-1] - 1) // 128
        for m in each:
            planned = rows.planned_rows(m)
            assert m <= planned <= each[-1] and planned in rows.planned_counts(each)
            assert (m % 16 == 0) == (planned % 16 == 0) and (m > 256 or (m % 4 == 0) == (planned % 4 == 0))


@pytest.fixture
def launched(emulate, monkeypatch):
    """A function from a call to its result's shape and its launches, none of which runs."""
    emulate("sm_90", triton=False, cuda=True)
    monkeypatch.setattr(probe, "identify", lambda _: ("NVIDIA H200", "sm_90", 132))
    log = []

    def load(given, device):
        layouts = [Layout(each.arguments) for each in given]
        described = [
            (*each[:2], each.cluster, at.constants, at.pointers, at.tensor_maps)
            for each, at in zip(given, layouts, strict=True)
        ]
        return lambda addresses, stream: log.extend(described)

    def run(call, *arguments):
        log.clear()
        return call(*arguments).shape, list(log)

    monkeypatch.setattr(launches, "load", load)
    return run


@contextlib.contextmanager
def no_planning():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(gemm.Gemm, "plan")
        yield


def _calls(recipe, n=384, k=256):
    scaling, weight_scaling = RECIPES[recipe]
    x, bias = torch.randn(1152, k).bfloat16(), torch.zeros(n).bfloat16()
    w, stack = (gb.prepare(gb.quantize(torch.randn(*lead, n, k), weight_scaling)) for lead in ((), (3,)))
    offsets, hopper = torch.tensor([0, 1, 1], dtype=torch.int32), {"backend": "hopper"}
    return {
        "linear": lambda m: gb.linear(x[None, :m], w, bias, **hopper),
        "out": lambda m: gb.linear(x[:m], w, out=x.new_empty(m, 2 * n)[:, :n], activations=scaling, **hopper),
        "matmul": lambda m: gb.matmul(gb.quantize(x[:m], scaling), w.T, **hopper),
        "grouped": lambda m: gb.grouped_matmul(gb.quantize(x[:m], scaling), stack.T, offsets, gate="silu", **hopper),
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_second_count_of_a_range_is_not_planned_and_gets_the_launches_of_a_fresh_process(launched, recipe):
    draw = random.Random(recipe)
    for name, call in _calls(recipe).items():
        for each in draw.sample(list(rows.ranges(1152))[3:], 4):
            first, second = draw.sample(each, 2)
            cache.clear_all()
            wanted = launched(call, second)
            cache.clear_all()
            launched(call, first)
            with no_planning():
                assert launched(call, second) == wanted and wanted[1], (name, first, second)


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "mxfp4"])
def test_the_same_holds_for_an_expert_layer(launched, monkeypatch, recipe):
    layer = gb.nn.QuantizedExperts(4, 256, 128, recipe=recipe, dtype=torch.bfloat16)
    layer.backend, x = "hopper", torch.zeros(1, 320, 256, dtype=torch.bfloat16)
    ids, weights = torch.randint(4, (1, 320, 3)), torch.ones(1, 320, 3)

    def call(m):
        return layer(x[:, :m], ids[:, :m], weights[:, :m])

    for first, second in ((101, 99), (111, 97), (289, 319), (272, 287)):
        cache.clear_all()
        wanted = launched(call, second)
        cache.clear_all()
        launched(call, first)
        with monkeypatch.context() as patch:
            patch.delattr(moe_plan, "candidates")
            assert launched(call, second) == wanted and wanted[1]
            with pytest.raises(ValueError, match="expert_ids"):
                layer(x[:, :first], ids[:, :second], weights[:, :second])


def test_few_bindings_are_kept_until_a_loop_shows_that_they_recur(launched, monkeypatch):
    w, x = gb.quantize(torch.randn(128, 128), "rowwise"), torch.zeros(400, 128, dtype=torch.bfloat16)
    made, load = [], launches.load
    monkeypatch.setattr(launches, "load", lambda *given: made.append(1) or load(*given))
    counts = []
    for _ in range(5):
        made.clear()
        for m in range(300, 400):
            gb.linear(x[:m], w, activations="none", backend="hopper")
        counts.append(len(made))
    assert counts[1] > 90 and counts[-1] == 0


def test_a_range_keeps_no_tensor_alive(launched):
    def call():
        x, ids = torch.zeros(35, 256, dtype=torch.bfloat16), torch.zeros(35, 2, dtype=torch.int64)
        up, down = (gb.quantize(torch.ones(2, *shape), "128x128") for shape in ((256, 256), (256, 128)))
        gb.moe(x, up, down, ids, torch.ones(35, 2), activations="1x128"), gb.linear(x, up[0], activations="1x128")
        gb.matmul(gb.quantize(x, "1x128"), up[0].T)
        return [StorageWeakRef(each.untyped_storage()) for each in (x, ids, up.data, down.data)]

    memory = call()
    gc.collect()
    assert all(each.expired() for each in memory)


def test_a_known_range_lets_no_wrong_argument_through(launched):
    w, x = gb.quantize(torch.randn(128, 256), "rowwise"), torch.randn(48, 256).bfloat16()
    scales = {"activations": "rowwise", "input_scale": torch.ones(42, 1)}
    gb.linear(x[:42], w, out=x.new_empty(42, 128)), gb.linear(x[:42], w, **scales)
    for wrong in (x.new_empty(42, 128), x.new_empty(41, 127), x.new_empty(1, 128).expand(41, 128)):
        with pytest.raises(ValueError, match="out has shape"):
            gb.linear(x[:41], w, out=wrong)
    with pytest.raises(ValueError, match="input_scale has shape"):
        gb.linear(x[:41], w, **scales)


def test_a_plugin_that_offers_one_count_gets_it(monkeypatch):
    class OnlyTwenty(ReferenceBackend):
        name = "twenty"

        def routes(self, problem, device):
            return [Route("all", 0.0)] if problem.m == 20 else "it needs 20 rows"

    monkeypatch.setattr(registry, "_backends", registry.backends())
    gb.register_backend(OnlyTwenty())
    assert [gb.explain(m, 8, 8, "rowwise", device="cpu").backend for m in (20, 21)] == ["twenty", "reference"]
    cache.clear_all()


def test_a_tuned_count_keeps_its_winner_and_does_not_pass_it_on(launched, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMM_BACKENDS_TUNING", str(tmp_path / "tuning.json"))
    w, x = gb.quantize(torch.randn(384, 256), "rowwise"), torch.randn(48, 256)

    def kernel(m):
        return launched(gb.matmul, gb.quantize(x[:m], "rowwise"), w.T)[1][0][0].name

    plan = gb.explain_matmul(gb.quantize(x[:41], "rowwise"), w.T)
    other = {"decode": "prefill", "prefill": "decode"}[plan.route.name]
    tuning.store(probe.describe("cpu"), {plan.problem: tuning.Winner("hopper", other, (), 1.0)})
    for order in ((39, 41, 42), (41, 39, 42)):
        cache.clear_all()
        assert {m: kernel(m) for m in order} == {39: plan.route.name, 41: other, 42: plan.route.name}


@pytest.mark.parametrize("recipe", RECIPES if torch.cuda.is_available() else ["blockwise"])
def test_a_results_bits_do_not_depend_on_the_counts_before(hopper_kernels, recipe):
    n, k, counts = (4096, 2048, (5, 33, 129, 530, 2051)) if hopper_kernels == "cuda" else (64, 256, (5,))
    x, weight = (torch.randn(m, k, device=hopper_kernels).bfloat16() for m in (counts[-1] + 2, n))
    w = gb.prepare(gb.quantize(weight, RECIPES[recipe][1]))
    for m in counts:
        for activations in ("auto", RECIPES[recipe][0]):
            cache.clear_all()
            wanted = gb.linear(x[:m], w, activations=activations)
            cache.clear_all()
            gb.linear(x[: m + 2], w, activations=activations)
            assert torch.equal(gb.linear(x[:m], w, activations=activations), wanted)
            exact = x[:m].float() @ weight.float().T
            assert (wanted - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(("backend", "recipe"), [*(("library", own) for own in list(RECIPES)[:3]), ("triton", "mxfp8")])
def test_other_backends_serve_a_range_though_some_of_its_counts_need_padding(hopper, backend, recipe):
    (scaling, weight_scaling), backend = RECIPES[recipe], "cublaslt" if backend == "library" else backend
    x, w = randn(272, 256, device=hopper), gb.quantize(randn(32, 256, device=hopper), weight_scaling)
    base = 16 if backend == "triton" else 256
    for first in (base + 4, base + 5):
        cache.clear_all()
        for m in (first, base + 6, base + 8):
            a = gb.quantize(x[:m], scaling)
            assert_product(gb.matmul(a, w.T, backend=backend), a, w.T)
            assert_product(gb.linear(x[None, :m], w, activations=scaling, backend=backend)[0], a, w.T)


def test_matrices_that_each_have_a_scale_are_not_taken_for_one(launched):
    w, x = gb.quantize(torch.randn(16, 64), "tensorwise"), torch.randn(2, 10, 64)
    x[1] *= 1e6
    options = {"activations": "tensorwise", "backend": "reference"}
    gb.linear(x.view(20, 64), w, **options)
    a = gb.quantize(x, "tensorwise")
    assert_product(gb.linear(x, w, **options)[0], a[0], w.T)
    for scaling in ("tensorwise", "128x128"):
        options = {"out_scaling": scaling, "activations": "none", "backend": "reference"}
        gb.linear(x.view(20, 64), w, **options)
        wanted = gb.quantize(x @ w.dequantize(torch.float32).T, scaling)
        torch.testing.assert_close(gb.linear(x, w, **options).scale, wanted.scale)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["mxfp8", "tensorwise"])
def test_a_triton_kernel_that_was_found_for_one_count_is_right_for_others(scaling):
    x = randn(80, 384, device="cuda")
    for m in (48, 64, 49, 51, 1, 80, 79, 2):
        ours, wanted = gb.quantize(x[:m], scaling), gb.quantize(x[:m].cpu(), scaling)
        assert torch.equal(ours.dequantize().cpu(), wanted.dequantize())


@pytest.mark.parametrize(
    "options",
    [{"activations": "tensorwise"}, {"activations": "mxfp8"}, {"input_scale": torch.full((1, 1), 0.05)}],
    ids=str,
)
def test_the_triton_quantiser_of_a_ranges_first_count_is_right_for_its_last(hopper_kernels, options):
    x, scaling = randn(32, 384, device=hopper_kernels), options.get("activations", "tensorwise")
    x[31, -1] = 20
    w = gb.quantize(randn(16, 384, device=hopper_kernels), scaling)
    options = {name: own if isinstance(own, str) else own.to(hopper_kernels) for name, own in options.items()}
    for m in (17, 32):
        a = gb.quantize(x[:m], scaling, scale=options.get("input_scale"))
        assert_product(gb.linear(x[:m], w, backend="hopper", **options), a, w.T)


def _outcome(call):
    try:
        result = call()
    except (ValueError, gb.UnsupportedError) as error:
        return str(error)
    parts = (result.data, result.scale) if isinstance(result, gb.ScaledTensor) else (result,)
    return [(part.shape, part.stride(), part.dtype, part.float().tolist()) for part in parts]


def _drawn_calls(draw, backend):
    """Calls that differ only in their leading axes, all of one range."""
    k, n, gap = draw.choice((32, 40, 256)), draw.choice((16, 18)), draw.choice((0, 0, 8, 3))
    scaling, weight_scaling = RECIPES[draw.choice(list(RECIPES))]
    w, x = gb.quantize(randn(n, k, device="cpu"), weight_scaling), randn(32, k + gap, device="cpu")[:, gap:]
    is_linear, has_out = draw.random() < 0.6, draw.random() < 0.3
    options = {"backend": backend, "bias": draw.choice((None, randn(n, device="cpu")))}
    options["out_scaling"] = None if has_out else draw.choice((None, None, "tensorwise", "1x128", "128x128", (8, 8)))
    scaling = draw.choice((scaling, scaling, "tensorwise", (8, 32)))
    if is_linear:
        options["activations"] = draw.choice(("auto", "none", scaling, scaling))
        options["input_scale"] = draw.choice((None, None, torch.full((1, 1), 0.1)))

    def call(leading):
        own = x[: math.prod(leading)].unflatten(0, leading)
        out = x.new_zeros(*leading, n + gap)[..., gap:] if has_out else None
        if is_linear:
            return gb.linear(own, w, out=out, **options)
        return gb.matmul(gb.quantize(own, scaling), w.T, out=out, **options)

    shapes = [(17,), (20,), (1, 24), (2, 10), (3, 7), (32,), (21, 1), (2, 16), (1, 1, 31)]
    return [functools.partial(call, leading) for leading in draw.sample(shapes, 4)]


@pytest.mark.parametrize("backend", ["reference", "cublaslt"])
def test_drawn_calls_end_alike_whatever_came_before(emulate, backend):
    emulate("sm_90", triton=False)
    draw = random.Random(backend)
    for _ in range(30):
        calls, wanted = _drawn_calls(draw, backend), []
        for call in calls:
            cache.clear_all()
            wanted.append(_outcome(call))
        cache.clear_all()
        assert [_outcome(call) for call in calls] == wanted
