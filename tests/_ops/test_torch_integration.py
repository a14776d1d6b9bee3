"""Compilation, tracing, threads, streams and graphs."""

import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.operands import bits, pair, randn, scaled
from support.oracle import RECIPES, assert_product, assert_same
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import gemm_backends as gb

F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def cuda(target):
    if target.device != "cuda":
        pytest.skip("streams and graphs need a GPU")


def run_python(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_fullgraph_compile_with_dynamic_rows(target, recipe, thorough):
    thorough(target.machine and recipe != "mxfp8")  # the traced graph is the same on each
    scaling, weight_scaling = RECIPES[recipe]
    weight = gb.prepare(scaled((23, 200), weight_scaling, target.device))
    bias = randn(23, dtype=BF16, device=target.device)

    def layer(x, weight, out):
        a = gb.quantize(x, scaling)
        target.matmul(a, weight.T, out=out, accumulate=True)
        through_linear = target.linear(x, weight, bias, activations=scaling, out=torch.empty_like(out))
        return a, target.matmul(a, weight.T, bias=bias), through_linear

    # Inductor's generated code is the same for every pinned backend, and slow to build.
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if target.backend else "inductor")
    for m in (8, 13, 21):
        x, out = randn(m, 200, dtype=BF16, device=target.device), torch.ones(m, 23, device=target.device)
        with torch.compiler.set_stance("fail_on_recompile" if m == 21 else "default"):
            a, product, through_linear = compiled(x, weight, out)
        assert_same(bits(a.data), bits(gb.quantize(x, scaling).data))
        assert_product(product, a, weight.T, bias)
        assert_product(through_linear, a, weight.T, bias)
        assert_product(out, a, weight.T, torch.ones_like(out))


@pytest.mark.parametrize("scaling", ["mxfp8", "128x128"])
def test_compiled_backward(device, scaling):
    weight = gb.prepare(scaled((23, 200), scaling, device))
    x, bias = (randn(*shape, dtype=BF16, device=device).requires_grad_() for shape in ((2, 3, 200), (23,)))
    torch.compile(lambda x: gb.linear(x, weight, bias), fullgraph=True)(x).sum().backward()
    assert_product(x.grad, torch.ones(2, 3, 23, device=device), weight)
    assert_same(bias.grad, torch.full((23,), 6.0, dtype=BF16))


def test_tensors_built_and_quantised_inside_a_compiled_function(device):
    x, weight = randn(64, 8, dtype=BF16, device=device), scaled((16, 64), "mxfp8", device)

    def function(x, data, scale, amax):
        a = gb.quantize(x, "rowwise", dim=-2, amax=amax).T
        return a, gb.matmul(a, gb.ScaledTensor(data, scale, "mxfp8").T)

    a, result = torch.compile(function, fullgraph=True)(x, weight.data, bits(weight.scale), x.abs().amax(0))
    assert_same(bits(a.data), bits(gb.quantize(x.T, "rowwise").data))
    assert_product(result, a, weight.T)


def test_a_traced_graph_holds_our_operators(device):
    weight = scaled((16, 256), "128x128", device)
    graph = make_fx(lambda x: gb.matmul(gb.quantize(x, "1x128"), weight.T))(randn(8, 256, device=device))
    x = randn(8, 256, device=device)
    assert "gemm_backends.matmul" in graph.code
    assert_product(graph(x), gb.quantize(x, "1x128"), weight.T)


class Recorder(TorchDispatchMode):
    """Keeps the last arguments of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "gemm_backends":
            self.calls[operator] = arguments
        return operator(*arguments, **keywords or {})

    def names(self):
        return {operator.name().removeprefix("gemm_backends::") for operator in self.calls}

    def opcheck(self, monkeypatch):
        # The schema check looks for changed inputs with `allclose`, which torch lacks for FP8.
        plain = torch.allclose
        monkeypatch.setattr(torch, "allclose", lambda a, b, **rest: plain(bits(a), bits(b), **rest))
        for operator, arguments in self.calls.items():
            if not operator.name().endswith(("linear", "moe")):  # the differentiable ones
                arguments = [item.detach() if torch.is_tensor(item) else item for item in arguments]
            assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


OF_EXPERTS_AND_FOUR_BITS = {"moe", "moe_into", "moe_backward", "experts", "experts_backward", "quantize_four_bit"}


def test_the_operators_of_experts_and_four_bits_pass_opcheck(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, stack = randn(6, 32, dtype=BF16, device=device).requires_grad_(), randn(2, 64, 32, dtype=BF16, device=device)
    routing = torch.arange(12, device=device).view(6, 2) % 2, randn(6, 2, device=device)
    with Recorder() as recorder:
        weights = gb.quantize(stack, "mxfp4"), gb.quantize(stack[:, :32], "nvfp4")
        gb.linear(x, weights[1][0])
        gb.moe(x, *weights, *routing).sum().backward()
        gb.moe(x.detach(), *weights, *routing, out=torch.empty_like(x))
        gb.nn.functional.experts(x, stack, stack[:, :32], *routing, recipe="mxfp8").sum().backward()
    assert recorder.names() >= OF_EXPERTS_AND_FOUR_BITS
    recorder.opcheck(monkeypatch)


def test_every_other_operator_passes_opcheck(emulate, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        emulate("gfx942", fresh=False)  # where `prepare` re-bases, as on Hopper
    x = randn(2, 6, 128, dtype=BF16, device=device).requires_grad_()
    w = gb.prepare(gb.quantize(randn(64, 128, device=device), "mxfp8"))
    with Recorder() as recorder:
        a = gb.quantize(x, "1x128")
        gb.matmul(a, w.T, out=gb.matmul(a, w.T), accumulate=True)
        gb.linear(x.detach(), w, out=gb.linear(x, w, activations="none").detach())
        gb.matmul(gb.linear(x.detach(), w, out_scaling="1x128"), w, out_scaling="mxfp8")
        layer = gb.nn.Linear(128, 16, recipe="blockwise", device=device, dtype=BF16)
        layer(x)
        torch.ops.gemm_backends.train_linear(x, layer.weight, layer.bias, "blockwise", BF16)  # as `export` records it
        tiled = gb.pad_scales(w.scale, "tiled_128x4")
        gb.scaled_mm(w.data, w.data.T, tiled, tiled, out_dtype=BF16, scale_layout="tiled_128x4")
        torch.ops.gemm_backends.copy_bytes(w.scale)  # as inductor reads E8M0
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert recorder.names() == {name for space, _, name in names if space == "gemm_backends"} - OF_EXPERTS_AND_FOUR_BITS
    recorder.opcheck(monkeypatch)


def test_meta_tensors():
    x = torch.empty(3, 5, 200, device="meta")
    weight = gb.prepare(gb.quantize(torch.empty(7, 200, device="meta"), "mxfp8"))
    for result in (gb.linear(x, weight), gb.matmul(gb.quantize(x, "1x128"), weight.T)):
        assert (result.shape, result.device.type) == ((3, 5, 7), "meta")


def test_two_threads(target, recipe):
    if target.machine:
        pytest.skip("Triton's interpreter is not thread-safe")
    problems = [(*pair(16, 64, 2048, recipe, target.device), randn(64, dtype=BF16, device=target.device)) for _ in "ab"]
    on_gpu = target.device == "cuda"
    if on_gpu:
        torch.cuda.synchronize()

    def work(problem):
        a, w, bias = problem
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
            return torch.stack([target.matmul(a, w.T, bias=bias) for _ in range(200 if on_gpu else 5)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        for (a, w, bias), results in zip(problems, pool.map(work, problems), strict=True):
            assert (results == results[0]).all()
            assert_product(results[0].to(target.device), a, w.T, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 64, 512), (17, 15, 1368)], ids=str)
def test_a_side_stream_and_no_synchronisation(target, recipe, cuda, shape):
    m, n, k = shape
    scaling, weight_scaling = RECIPES[recipe]
    source, weight = randn(m, k, dtype=BF16, device="cuda"), scaled((n, k), weight_scaling, "cuda")
    x = torch.zeros_like(source)
    target.matmul(gb.quantize(x, scaling), weight.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(source)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = target.matmul(gb.quantize(x, scaling), weight.T)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_product(result, gb.quantize(source, scaling), weight.T)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 64, 16384), (17, 15, 1368)], ids=str)
def test_graphs_replay_after_other_work_and_outlive_each_other(target, recipe, cuda, shape):
    m, n, k = shape
    scaling, weight_scaling = RECIPES[recipe]
    x, weight = randn(m, k, dtype=BF16, device="cuda"), scaled((n, k), weight_scaling, "cuda")
    gb.warmup()
    gc.collect()  # freeing an earlier test's graph during a capture would spoil it
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(target.linear(x, weight, activations=scaling))
    del graph, graphs[0], results[0]
    larger = pair(64, 512, k, recipe, "cuda")
    target.matmul(larger[0], larger[1].T)
    torch.cuda.empty_cache()
    bystander = torch.full((1 << 26,), 7, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        x.normal_()
        graphs[0].replay()
        assert_product(results[0], gb.quantize(x, scaling), weight.T)
    assert (bystander == 7).all()


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured():
    code = """
        import torch, gemm_backends as gb
        assert not torch.cuda.is_initialized()
        x, tall = torch.ones(16, 256, device="cuda"), torch.ones(3072, 8192, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [gb.matmul(gb.quantize(x, s), gb.quantize(x, s).T) for s in ("rowwise", "mxfp8")]
            results.append(gb.matmul(gb.quantize(tall, "1x128"), gb.quantize(tall, "128x128").T) / 32)
        graph.replay()
        print({value for result in results for value in result.unique().tolist()})
    """
    assert run_python(code) == "{256.0}"


def test_the_package_imports_and_runs_without_triton():
    code = """
        import sys
        sys.modules["triton"] = None
        import torch, gemm_backends as gb
        print(gb.explain(4096, 4096, 4096, "tensorwise", device="sm_90").backend, torch.cuda.is_initialized())
        print(gb.linear(torch.ones(1, 32), gb.quantize(torch.ones(1, 32), "mxfp8")).item())
    """
    assert run_python(code).split() == ["cublaslt", "False", "32.0"]
