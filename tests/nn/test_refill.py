"""Loading fills a layer's own memory, so that a captured graph goes on with the new weight."""

import contextlib
import copy
import os

import pytest
import torch
from support.layers import rounded
from support.operands import bits, randn, scaled
from support.oracle import E5M2, RECIPES, assert_product, assert_same, values
from torch.utils.flop_counter import FlopCounterMode

import gemm_backends as gb
from gemm_backends._formats import tensor
from gemm_backends._runtime import vendor
from gemm_backends.nn import QuantizedLinear

BF16, F32 = torch.bfloat16, torch.float32


def state_of(weight):
    return {"weight": weight.data, "weight_scale": bits(weight.scale)}


def ordinary(shape, device, changes=3):
    """With a few values that re-basing must change."""
    weight = gb.quantize(randn(*shape, device=device), "mxfp8", dtype=torch.float8_e4m3fn)
    bits(weight.scale)[::9, 0] -= 3
    bits(weight.data)[::9, :changes] = 0x03
    return weight


def tripping(shape, device):
    """Its first columns are so faint that re-basing would lose them, and `activations` makes them count."""
    wide = randn(*shape, device=device)
    wide[:, :32] *= 2.0**-20
    return gb.quantize(wide, "mxfp8", dtype=torch.float8_e4m3fn)


def activations(m, k, device):
    x = randn(m, k, device=device)
    x[:, :32] *= 2.0**20
    return x.to(BF16)


@pytest.fixture
def capture(monkeypatch):
    """capture(function, weight) gives a replay of `function(weight)`: a graph's, or the same launches once more."""

    def on_gpu(function, weight):
        function(weight)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function(weight)
        return lambda: (graph.replay(), result)[1]

    def emulated(function, weight):
        held = weight.scaled._prepared
        then = copy.copy(held)
        as_it_was = tensor.wrap(copy.copy(weight.scaled._stored), prepared=then)

        def replay():
            with monkeypatch.context() as patch:
                patch.setattr(vendor, "capturing", lambda device: True)
                return function(as_it_was)

        function(weight), replay()
        return replay

    can_capture = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ  # which `make sanitize` sets
    return lambda function, weight: (on_gpu if weight.is_cuda and can_capture else emulated)(function, weight)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("architecture", ["sm_90", "sm_100", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_follows_a_load(emulate, capture, architecture, recipe):
    device = "cuda" if architecture == "cuda" else (emulate(architecture, fresh=False), "cpu")[1]
    scaling, weight_scaling = RECIPES[recipe]
    first, second = (scaled((136, 200), weight_scaling, device, dtype=torch.float8_e4m3fn) for _ in "ab")
    layer, x = QuantizedLinear.from_scaled(first), randn(8, 200, dtype=BF16, device=device)
    replay = capture(lambda weight: gb.linear(x, weight, activations="none"), layer.weight)
    for weight in (second, first):
        layer.load_state_dict(state_of(weight))
        layer.load_state_dict(layer.state_dict())
        assert_product(replay(), x, weight.T)
        assert_same(bits(layer.state_dict()["weight"]), bits(weight.data))
    a = gb.quantize(x, scaling)
    assert_product(gb.matmul(a, layer.weight.T), a, first.T)


def layer_of(shape, device):
    return QuantizedLinear.from_scaled(ordinary(shape, device))


def follows_a_trip(capture, layer, m, scaling, backend):
    shape, device = layer.weight.shape, layer.weight.device
    x = activations(m, shape[1], device)
    bias, seen = randn(shape[0], device=device), x if scaling == "none" else rounded(x, scaling)
    assert layer.weight.scaled._prepared.holding == "rebased"

    def product(weight):
        return gb.linear(x, weight, bias, activations=scaling, out_dtype=F32, backend=backend)

    earlier_view, replay = layer.weight.scaled.T, capture(product, layer.weight)
    for weight in (ordinary(shape, device), tripping(shape, device), ordinary(shape, device)):
        layer.load_state_dict(state_of(weight))
        assert_product(replay(), seen, weight.T, bias, tolerance=2e-3)
        assert_same(bits(layer.state_dict()["weight"]), bits(weight.data))
    assert_product(product(earlier_view.T), seen, weight.T, bias, tolerance=2e-3)


@pytest.mark.parametrize(
    ("route", "m", "scaling"),
    [
        *(("decode", 5, scaling) for scaling in ("none", "rowwise", "1x128", "mxfp8")),
        ("one_row", 1, "none"),
        ("widened", 37, "mxfp8"),
        ("prefill", 130, "rowwise"),
        ("rebased", 130, "mxfp8"),
    ],
)
def test_hopper_follows_a_weight_that_trips_the_guard(hopper_kernels, prefer, capture, thorough, route, m, scaling):
    thorough(hopper_kernels == "cpu" and scaling in ("rowwise", "1x128"))
    lengths = (512,) if route == "one_row" else (403, 512) if hopper_kernels == "cuda" else (403,)
    layers = [layer_of((136, k), hopper_kernels) for k in lengths]
    prefer(route)
    for layer in layers:
        follows_a_trip(capture, layer, m, scaling, "hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 100, 2048])
@pytest.mark.parametrize("scaling", ["none", "mxfp8"])
def test_a_large_layer_follows_a_weight_that_trips_the_guard(capture, m, scaling):
    if not gb.explain(4096, 4096, 4096, "mxfp8", device="cuda").route.rebases:
        pytest.skip("needs a GPU without MX units")
    follows_a_trip(capture, layer_of((2048, 4096), "cuda"), m, scaling, None)


@pytest.mark.parametrize(("backend", "scaling"), [("triton", "none"), ("rebase", "mxfp8"), ("widen", "none")])
@pytest.mark.parametrize("architecture", ["gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_backends_follow_a_weight_that_trips_the_guard(emulate, capture, architecture, backend, scaling):
    device = "cuda" if architecture == "cuda" else (emulate(architecture, fresh=False), "cpu")[1]
    follows_a_trip(capture, layer_of((136, 144), device), 5, scaling, backend)


def test_the_operator_that_writes_into_out_follows_too(emulate, capture):
    emulate("sm_89", fresh=False)
    layer, x, out = layer_of((136, 144), "cpu"), activations(5, 144, "cpu"), torch.empty(5, 136)

    def product(weight):
        with FlopCounterMode(display=False):  # any mode sends the call through its operator
            return gb.linear(x, weight, activations="none", out=out, backend="triton")

    replay, weight = capture(product, layer.weight), tripping((136, 144), "cpu")
    layer.load_state_dict(state_of(weight))
    assert_product(replay(), x, weight.T, tolerance=2e-3)


@pytest.mark.gpu
def test_a_graph_that_reads_the_values_follows_too(capture):
    layer = QuantizedLinear.from_scaled(ordinary((256, 512), "cuda", changes=8))
    replay = capture(lambda weight: weight.float() * 1, layer.weight)
    for weight in (*(ordinary((256, 512), "cuda", changes) for changes in (1, 20)), tripping((256, 512), "cuda")):
        layer.load_state_dict(state_of(weight))
        assert_same(replay(), values(weight).float())


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_of_a_whole_layer_follows_its_bias_and_static_scale(compiled):
    old, new = (
        QuantizedLinear.from_scaled(scaled((256, 512), "rowwise", "cuda"), randn(256, device="cuda"), input_scale=scale)
        for scale in (0.02, 0.001)
    )
    x, graph = randn(8, 512, dtype=BF16, device="cuda"), torch.cuda.CUDAGraph()
    run = torch.compile(old, mode="reduce-overhead", fullgraph=True) if compiled else old
    run(x), run(x)
    with contextlib.nullcontext() if compiled else torch.cuda.graph(graph):
        result = run(x)
    old.load_state_dict(new.state_dict())
    assert_same(run(x) if compiled else (graph.replay(), result)[1], new(x))


def test_a_layer_from_the_meta_device_is_rebased_once_loaded(emulate):
    emulate("sm_89", fresh=False)
    layer = QuantizedLinear(400, 136, False, recipe="mxfp8", device="meta").to_empty(device="cpu")
    layer.load_state_dict(state_of(ordinary((136, 400), "cpu")))
    assert layer.weight.scaled._prepared.holding == "rebased"


def test_other_types_take_new_memory_and_leave_nan_in_the_old(device, capture):
    layer, x = QuantizedLinear.from_scaled(scaled((32, 64), "rowwise", device)), randn(3, 64, device=device)
    replay = capture(lambda weight: gb.linear(x, weight, activations="none"), layer.weight)
    other = scaled((32, 64), "rowwise", device, dtype=E5M2)
    layer.load_state_dict(state_of(other))
    assert_product(gb.linear(x, layer.weight, activations="none"), x, other.T)
    assert replay().isnan().all()


def test_a_load_leaves_the_tensor_that_the_layer_was_made_from(device):
    given = gb.prepare(scaled((32, 64), "rowwise", device))
    before = values(given)
    QuantizedLinear.from_scaled(given).load_state_dict(state_of(scaled((32, 64), "rowwise", device)))
    assert_same(values(given), before)
