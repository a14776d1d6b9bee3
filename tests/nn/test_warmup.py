"""After `warmup(model=...)` no call of a layer has to plan its product or to compile."""

import functools
import random

import pytest
import torch

import gemm_backends as gb
from gemm_backends._engine import ranges
from gemm_backends._formats.format import ALL_RECIPES
from gemm_backends._runtime import launches, nvrtc, probe

BF16 = torch.bfloat16


@pytest.fixture
def loaded(emulate, monkeypatch):
    """The functions that have been loaded on an H200 whose kernels do nothing."""
    emulate("sm_90", triton=False, cuda=True)
    monkeypatch.setattr(probe, "identify", lambda _: ("NVIDIA H200", "sm_90", 132))
    functions = set()
    monkeypatch.setattr(launches, "load", lambda given, _: functions.update(f for f, *_ in given) or (lambda *_: None))
    return functions


def _served(recipe, k=256, n=2048, **options):
    layer = gb.nn.QuantizedLinear(k, n, recipe=recipe, dtype=BF16, **options)
    layer.backend = None if "device" in options else "hopper"
    return layer


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_no_count_then_needs_a_plan_or_a_kernel(loaded, monkeypatch, recipe):
    model = torch.nn.ModuleList([_served(recipe), _served(recipe), _served(recipe, 512, 256, bias=False)])
    model[0].register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    gb.warmup("cpu", model=model, max_rows=300)
    before = set(loaded)
    monkeypatch.delattr(ranges, "make_plan")
    for m in random.Random(0).sample(range(1, 301), 40):
        for layer in model[1:]:
            assert layer(torch.zeros(1, m, layer.in_features, dtype=BF16)).shape == (1, m, layer.out_features)
    assert loaded == before and len(before) > 2


def test_a_weight_that_has_met_two_ranges_offers_the_others_kernels(loaded):
    w, x = gb.quantize(torch.randn(2048, 512), "rowwise"), torch.zeros(3000, 512)

    def likely(m):
        problem = gb.explain_matmul(gb.quantize(x[:m], "rowwise"), w.T).problem
        own = ranges.Ranges(problem, probe.describe("cpu"), "hopper", True)
        return own.for_likely_rows(functools.partial(own.bind, x.device))

    assert likely(5) is None and likely(8) is None
    for bind in likely(9):
        bind()
    before = set(loaded)
    for m in (1, 50, 333, 1024, 3000):
        gb.matmul(gb.quantize(x[:m], "rowwise"), w.T, backend="hopper")
    assert loaded == before


def test_layers_that_train_keep_their_gradients_and_the_seed(loaded):
    layer = gb.nn.Linear(128, 128, recipe="rowwise", dtype=BF16)
    layer.backend, seed = "hopper", torch.get_rng_state()
    with torch.no_grad():
        gb.warmup("cpu", model=layer, max_rows=2)
    forward = len(loaded)
    gb.warmup("cpu", model=layer, max_rows=2)
    assert len(loaded) > forward > 0 and layer.weight.grad is None and torch.equal(torch.get_rng_state(), seed)


def test_layers_that_are_on_no_gpu_are_left_out(monkeypatch):
    monkeypatch.setattr(gb.nn.QuantizedLinear, "forward", lambda *_: pytest.fail("a layer ran"))
    gb.warmup("cpu", model=torch.nn.Sequential(_served("rowwise", 32, 32), _served("rowwise", 32, 32, device="meta")))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"device": torch.nn.ReLU()}, TypeError, "the module as model="),
        ({"model": "llama"}, TypeError, "model has type str"),
        ({"model": torch.nn.ReLU(), "max_rows": 0}, ValueError, "max_rows is 0"),
        ({"model": torch.nn.ReLU(), "max_rows": 1e3}, TypeError, "max_rows is 1000.0"),
        ({"model": torch.nn.ReLU(), "top_k": True}, TypeError, "top_k is True"),
        ({"max_rows": 64}, ValueError, "max_rows is given but model is None"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        gb.warmup(**{"device": "cpu", **arguments})


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_nothing_is_compiled_afterwards_on_a_card(monkeypatch, recipe):
    import triton

    model = torch.nn.Module()
    model.dense, model.top_k = _served(recipe, 1024, 2048, device="cuda"), 2
    model.experts = gb.nn.QuantizedExperts(8, 1024, 256, recipe=recipe, device="cuda", dtype=BF16)
    x = torch.randn(300, 1024, device="cuda", dtype=BF16)
    weights, ids = x[:, :8].softmax(1).topk(2)
    gb.warmup(model=model, max_rows=300)
    for module, name in ((nvrtc, "cubin"), (triton, "compile")):
        monkeypatch.setattr(module, name, lambda *given, **_: pytest.fail(f"{m} rows needed {given[0]}"))
    for m in range(1, 301):
        results = model.dense(x[:m]), model.experts(x[:m], ids[:m], weights[:m])
    wanted = x.float() @ model.dense.weight.scaled.dequantize(torch.float32).T + model.dense.bias
    assert (results[0] - wanted).norm() < 0.05 * wanted.norm() and results[1].isfinite().all()


@pytest.mark.gpu
def test_a_capture_may_compile_side_by_side(kernel_cache, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(launches, "_loaded", functools.cache(launches._loaded.__wrapped__))
    layer, x = _served("rowwise", 384, 1920, device="cuda"), torch.randn(200, 384, device="cuda", dtype=BF16)
    gb.warmup()
    layer(x[:1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer(x)
    graph.replay()
    assert torch.equal(captured, layer(x))
