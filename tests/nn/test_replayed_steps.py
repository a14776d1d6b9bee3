"""From its third call on, a training pass is one native call, with the bits of the first."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import cuda_emulator
from support.blocks import Mlp, assert_near
from support.layers import assert_step, step
from support.operands import randn
from support.oracle import RECIPES, assert_same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gemm_backends as gb
from gemm_backends._ops import training_passes
from gemm_backends._runtime import _native, cache, launches, recording, replay

F32, BF16 = torch.float32, torch.bfloat16


class AsOperators(TorchDispatchMode):
    """Under any mode, a pass is made of the operators that a compiler sees."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **keywords or {})


@pytest.fixture
def replays(hopper_kernels, monkeypatch):
    """A list that grows with each replay. In the emulator, Python stands in for the native module's part."""
    seen, native, load = [], _native.Program, launches.load

    class Program:
        def __init__(self, steps):
            self.steps, self.native = steps, hopper_kernels == "cuda" and native(steps)

        def run(self, given, stream):
            seen.append(len(self.steps))
            if self.native:
                return self.native.run(given, stream)
            for run, places in self.steps:
                run([given[at[0]] + at[1] if at else 0 for at in places], stream)

    def watched(*arguments):
        def launch(addresses, stream, run=load(*arguments)):  # noqa: B008
            if notes := recording.active.get(threading.get_ident()):
                notes._launched(run, addresses, stream)
            with torch._C._DisableTorchDispatch():
                run(addresses, stream)

        return launch

    monkeypatch.setattr(_native, "Program", Program)
    if hopper_kernels != "cuda":
        monkeypatch.setattr(launches, "load", watched)
        monkeypatch.setattr(cuda_emulator, "recording", SimpleNamespace(spoil=lambda: None))
    cache.clear_all()
    yield seen
    cache.clear_all()


def assert_replays(replays, run, draw, count=2):
    """`run` of what `draw` gives makes `count` replays, with the results of a first call."""
    for _ in range(3):  # a compiled graph's first call is unlike its later ones
        run(*draw())
    given, before = draw(), len(replays)
    got = run(*given)
    assert len(replays) - before == count
    replay._layouts.clear()
    for own, wanted in zip(got, run(*given), strict=True):
        assert own.stride() == wanted.stride()
        assert_same(own, wanted)
    assert len(replays) - before == count


def linear(recipe, device, sizes=(24, 136, 48), dtype=BF16):
    """A layer, and a function that draws an input and a gradient for it."""
    rows, inputs, outputs = sizes
    layer = gb.nn.Linear(inputs, outputs, recipe=recipe, device=device, dtype=dtype)
    layer.backend = None if device == "cuda" else "hopper"
    return layer, lambda: [randn(2, rows, size, dtype=BF16, device=device) for size in (inputs, outputs)]


def test_a_linear_step(hopper_kernels, replays):
    layer, draw = linear("tensorwise", hopper_kernels, (8, 32, 48))
    assert_replays(replays, lambda *given: step(layer, *given), draw)
    for _ in range(2):
        torch.nn.init.normal_(layer.weight)
        assert_step(layer, *draw())
    assert len(replays) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sizes", [(8, 512, 256), (1101, 1152, 2560), (1024, 2304, 2560)], ids=str)
def test_every_recipe(replays, recipe, sizes):
    layer, draw = linear(recipe, "cuda", sizes)
    assert_replays(replays, lambda *given: step(layer, *given), draw)
    for _ in range(2):
        assert_step(layer, *draw())
    given = draw()
    with AsOperators():
        wanted = step(layer, *given)
    for got, same in zip(step(layer, *given), wanted, strict=True):
        assert_same(got, same)


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "backend"), [("tensorwise", "cublaslt"), ("mxfp8", "triton"), ("mxfp8", "widen")])
def test_other_backends(replays, recipe, backend):
    layer, draw = linear(recipe, "cuda", (1024, 1152, 1280))
    layer.backend = backend
    assert_replays(replays, lambda *given: step(layer, *given), draw)
    for _ in range(2):
        assert_step(layer, *draw())


def test_a_known_call_lets_no_wrong_one_pass(hopper_kernels, replays):
    layer, draw = linear("tensorwise", hopper_kernels, (8, 32, 48), F32)
    layer.bias, x = None, draw()[0]
    with torch.autocast(hopper_kernels, BF16):
        results = [layer(x) for _ in range(3)]
        with torch.no_grad():
            assert layer(x).grad_fn is None
        assert layer.requires_grad_(False)(x).grad_fn is None
    assert len(replays) == 1 and results[2].grad_fn
    with pytest.raises(TypeError, match="input has dtype"):
        layer.requires_grad_()(x)


def test_large_mxfp8_rows_are_left_to_their_product(hopper_kernels, monkeypatch):
    monkeypatch.setattr(training_passes, "_LEAST_LEFT_WIDE", 0)
    monkeypatch.setattr(training_passes, "run_both", None)
    layer, draw = linear("mxfp8", hopper_kernels, (16, 64, 32))
    layer.backend = "triton"
    assert_step(layer, *draw())


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_in_threads_on_streams_and_in_a_graph(replays, recipe):
    layer, draw = linear(recipe, "cuda", (256, 512, 384))
    cases = [draw() for _ in range(3)]
    wanted = [replay._layouts.clear() or step(layer, *given) for given in cases]
    torch.cuda.synchronize()

    def steps(given):
        with torch.cuda.stream(torch.cuda.Stream()):
            own = gb.nn.Linear(512, 384, recipe=recipe, device="cuda", dtype=BF16)
            own.load_state_dict(layer.state_dict())
            results = [step(own, *given) for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return results[-1]

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(steps, cases))
    static, graph, before = draw(), torch.cuda.CUDAGraph(), len(replays)
    with torch.cuda.graph(graph):
        captured = step(layer, *static)
    assert before > 20 and len(replays) == before + 2
    for given, threaded, results in zip(cases, found, wanted, strict=True):
        torch._foreach_copy_(static, given)
        graph.replay()
        for got, same in zip((*threaded, *captured), results * 2, strict=True):
            assert_same(got, same)


@pytest.mark.gpu
def test_a_weight_whose_memory_comes_and_goes(replays):
    """As FSDP2 frees a gathered weight between the passes, and gathers it again elsewhere."""
    (layer, draw), held = linear("blockwise", "cuda", (64, 256, 384)), []

    def call(x):
        result, storage = layer(x), layer.weight.untyped_storage()
        values, size = storage.clone(), storage.nbytes()
        storage.resize_(0)
        held.append(torch.full((size,), 255, dtype=torch.uint8, device="cuda"))
        storage.resize_(size).copy_(values)
        return result

    assert_replays(replays, lambda *given: step(layer, *given, call), draw)
    assert_step(layer, *draw(), call)


def mlp(recipe, sizes, dtype=BF16, bias=False):
    rows, width, hidden = sizes
    block, shapes = Mlp(), ((width, hidden), (width, hidden), (hidden, width))
    block.gate, block.up, block.down = (torch.nn.Linear(*shape, bias, "cuda", dtype) for shape in shapes)
    gb.nn.convert(block, recipe, only="*")
    return block, lambda: [randn(2, rows, width, dtype=BF16, device="cuda") for _ in range(2)]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sizes", [(8, 512, 256), (1101, 1152, 2560), (1024, 2304, 2560)], ids=str)
def test_a_gated_mlp(replays, recipe, sizes):
    """Its layers would make six replays."""
    block, draw = mlp(recipe, sizes, bias=sizes[0] == 1101)
    assert_replays(replays, lambda *given: step(block, *given), draw, 3)
    x, grad = draw()
    found = [step(block, x, grad) for _ in range(3)][-1]
    assert_near(found, step(gb.nn.unfuse(copy.deepcopy(block)), x, grad), 0.06)
    assert_near(found, step(gb.nn.dequantize(copy.deepcopy(block)).double(), x.double(), grad.double()), 0.15)
    with torch.no_grad():
        assert_replays(replays, lambda x, _: [block(x)], draw, 1)
        for _ in range(3):
            assert_same(block(x), found[0])


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
@pytest.mark.parametrize("how", ["autocast", "checkpoint", "offloaded"])
@pytest.mark.parametrize("is_mlp", [False, True], ids=["layer", "mlp"])
def test_in_torchs_wrappers(replays, recipe, how, is_mlp):
    size, dtype = (64, 256, 384), F32 if how == "autocast" else BF16
    block, draw = mlp(recipe, size, dtype, bias=True) if is_mlp else linear(recipe, "cuda", size, dtype)

    def call(x):
        if how == "checkpoint":
            return checkpoint(block, x, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if how == "offloaded" else torch.autocast("cuda", BF16):
            return block(x)

    assert_replays(replays, lambda *given: step(block, *given, call), draw, 2 + is_mlp + (how == "checkpoint"))


@pytest.mark.gpu
def test_a_known_mlp_lets_no_wrong_call_pass(replays):
    block, draw = mlp("tensorwise", (64, 256, 384))
    block.down.float()
    with torch.autocast("cuda", BF16):
        assert_replays(replays, lambda *given: step(block, *given), draw, 3)
    with pytest.raises(TypeError, match="input has dtype"):
        step(block, *draw())


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("earlier", [1, 3])
def test_a_gated_mlp_in_a_graph(replays, recipe, earlier):
    block, draw = mlp(recipe, (256, 512, 384))
    static, given, graph = draw(), draw(), torch.cuda.CUDAGraph()
    wanted = [step(block, *given) for _ in range(earlier)][-1]
    before = len(replays)
    with torch.cuda.graph(graph):
        captured = step(block, *static)
    assert len(replays) - before == (3 if earlier > 1 else 0)
    torch._foreach_copy_(static, given)
    graph.replay()
    for got, same in zip(captured, wanted, strict=True):
        assert_same(got, same)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "compiled", "no casts kept", "gpt-oss"])
def test_an_expert_step(replays, kind):
    options = {"gate": "gpt_oss", "bias": True, "transposed": True, "interleaved": True} if kind == "gpt-oss" else {}
    layer = gb.nn.Experts(8, 256, 128, recipe="blockwise", device="cuda", dtype=BF16, **options)
    layer.keep_casts = kind != "no casts kept"
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if kind == "compiled" else layer

    def draw():
        weights, ids = torch.randn(700, 8, device="cuda").softmax(1).topk(2)
        x, grad = (randn(700, 256, dtype=BF16, device="cuda") for _ in range(2))
        return x.requires_grad_(), ids, weights.requires_grad_(), grad

    def run(x, ids, weights, grad):
        result = call(x, ids, weights)
        return result.detach(), *torch.autograd.grad(result, (x, weights, *layer.parameters()), grad)

    assert_replays(replays, run, draw)
