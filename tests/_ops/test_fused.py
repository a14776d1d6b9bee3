"""Gates and quantised outputs of `linear`, `matmul` and `grouped_matmul`, on every backend, against float64."""

import random

import pytest
import torch
from support.fused import GATES, assert_fused, expected, factors
from support.groups import ends
from support.operands import bits, framed, pair, randn, rebuilt, relaid, scaled
from support.oracle import BLOCKS, E4M3, E4M3_FNUZ, E8M0, RECIPES, assert_same, decode, grid, quantise, values

import gemm_backends as gb
from gemm_backends._engine import executor, tuning
from gemm_backends._runtime import probe

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def test_a_gated_layer_feeds_the_next(target, recipe):
    """The recipes take turns with the gates. Sizes that every library takes as they are come first."""
    (scaling, _), gate = RECIPES[recipe], GATES[list(RECIPES).index(recipe)]
    for m, n, k, bias_dtype in ((20, 512, 256, None), (5, 2 * 139, 200, BF16)):
        a, weight = pair(m, n, k, recipe, target.device)
        bias = bias_dtype and randn(n, dtype=bias_dtype, device=target.device)
        result = target.linear(a, gb.prepare(weight), bias, gate=gate, out_scaling=scaling)
        assert_fused(result, *expected(a, weight, bias, gate), scaling)
        like = gb.quantize(torch.zeros(result.shape, device=target.device), scaling)
        assert (result.dtype, result.scale.stride()) == (like.dtype, like.scale.stride())


def test_seeded_calls(target, request):
    draw = random.Random(request.node.name)
    recipes = ["mxfp8"] if target.backend in ("widen", "rebase") else ["rowwise"] if target.is_library else RECIPES
    for _ in range(40 if request.config.getoption("thorough") else 3):
        m, half, k = (draw.choice(sizes) for sizes in ((1, 7, 70, 300), (1, 24, 128, 161), (32, 100, 256)))
        leading, recipe = draw.choice(((), (), (2,))), draw.choice(list(recipes))
        a, weight = pair(m, 2 * half, k, recipe, target.device, leading=leading)
        bias = draw.choice((None, randn(2 * half, dtype=draw.choice((BF16, F32)), device=target.device)))
        gate, scaling = draw.choice((None, *GATES)), draw.choice((None, None, *BLOCKS, (3, 5)))
        dtype = None if scaling else draw.choice((BF16, F32))
        result = target.linear(a, weight, bias, gate=gate, out_scaling=scaling, out_dtype=dtype)
        assert_fused(result, *expected(a, weight, bias, gate), scaling, tolerance=2e-3 if recipe == "mxfp8" else None)


@pytest.mark.parametrize("activations", ["none", "auto", "1x128"])
def test_wide_input(device, activations):
    x, weight = randn(2, 3, 200, dtype=BF16, device=device), scaled((80, 200), "128x128", device)
    bias, (out, is_framed) = relaid(randn(80, device=device), "every_other"), framed(6, 40, F32, device)
    options = {"activations": activations, "gate": "silu"}
    is_wide = "stays wide" in str(gb.explain_linear(x, weight, bias, **options))
    wanted = expected(x if is_wide else gb.quantize(x, "1x128"), weight, bias, "silu")
    for _ in range(2):  # the second takes the shortcut
        assert_fused(gb.linear(x, weight, bias, **options), *wanted)
        assert_fused(gb.linear(x, weight, bias, **options, out=out.unflatten(0, (2, 3))), *wanted)
        assert_fused(gb.linear(x, weight, bias, **options, out_scaling="mxfp8"), *wanted, "mxfp8")
        assert gb.linear(x, weight, bias, activations=activations).shape == (2, 3, 80)
    assert is_framed()


@pytest.mark.parametrize("scaling", [*BLOCKS, (3, 5), (-1, 1)], ids=str)
def test_a_quantised_output_has_the_quantisers_bytes(device, scaling):
    """Small whole numbers, so that every route has the same float32 values."""

    def whole(*shape):
        ones = torch.ones(grid(shape, BLOCKS["rowwise"]), device=device)
        return gb.ScaledTensor(torch.randint(-7, 8, shape).to(E4M3).to(device), ones, "rowwise")

    a, weight, bias = whole(2, 9, 32), whole(150, 32), torch.randint(-99, 99, (150,)).float().to(device) / 16
    bias[3], bias[140] = torch.nan, torch.inf
    result = gb.matmul(a, weight.T, bias=bias, out_scaling=scaling)
    block, scale_dtype = BLOCKS.get(scaling, scaling), E8M0 if scaling == "mxfp8" else F32
    codes, scales = quantise(values(a) @ values(weight).T + bias, block, result.dtype, scale_dtype)
    assert_same(bits(result.data), codes)
    assert_same(decode(result.scale), scales)


@pytest.mark.parametrize("gate", GATES)
def test_gates_keep_nan_and_follow_their_definitions_far_out(target, gate, thorough):
    thorough(target.backend not in ("reference", "triton", "hopper", "hopper.prefill", "cublaslt"))
    special = torch.tensor([0, -1e-3, 0.5, -3, 6.9, 7.1, -7.1, -30, 90, -200, 1e4, -1e15, torch.nan, -8, 2, 1])
    bias = torch.cat([special.repeat_interleave(16), special.repeat(16)]).to(target.device)
    a, weight = pair(3, 512, 128, "mxfp8" if target.backend in ("widen", "rebase") else "rowwise", target.device)
    zeros = rebuilt(a, torch.zeros_like(bits(a.data)).view(E4M3))
    result = target.linear(zeros, weight, bias, gate=gate, out_dtype=F32).cpu().double()
    left, right = factors(bias.cpu().double(), gate)
    assert torch.equal(result.isnan(), (left * right).isnan().expand(3, -1))
    assert not ((result - left * right).abs() > 1e-5 * (left.abs() + 1) * right.abs()).any()


@pytest.mark.parametrize(
    ("m", "recipe", "gate", "scaling", "fused"),
    [
        (5, "blockwise", "silu", "mxfp8", "gate, quantising"),
        (260, "mxfp8", "gelu", "mxfp8", "gate, quantising"),
        (260, "blockwise", None, "128x128", "quantising"),
        (5, "tensorwise", "gelu_tanh", "rowwise", "gate"),
    ],
)
def test_what_the_portable_kernel_fuses(any_gpu, overlay, m, recipe, gate, scaling, fused):
    if scaling == "128x128":  # a small product is not given so large a tile, nor this route on every card
        tiles = "tiles: {own: {source: assumed, entries: [{m: 128, n: 128, k: 64, warps: 8, stages: 2}]}}"
        own = f"{probe.describe(any_gpu).architecture}: {{tiles: own, tensor_descriptors: false}}"
        overlay(f"{tiles}\narchitectures: {{{own}}}\nspeed: {{routes: {{triton.unaligned: {{latency_us: 1000}}}}}}")
    (a, weight), bias = pair(m, 2 * 75, 160, recipe, any_gpu), randn(150, device=any_gpu)
    options = {"gate": gate, "out_scaling": scaling, "backend": "triton"}
    plan = str(gb.explain_linear(a, weight, bias, **options))
    assert f"fused    {fused}\n" in plan and ("scratch" in plan) == (fused == "gate")
    assert_fused(gb.linear(a, weight, bias, **options), *expected(a, weight, bias, gate), scaling)


@pytest.mark.parametrize(("recipe", "half"), [("blockwise", 192), ("rowwise", 139)])
def test_the_large_portable_kernel_gates(hopper, overlay, recipe, half):
    overlay("speed: {routes: {triton: {latency_us: 1000}, triton.unaligned: {latency_us: 1000}}}")
    m = 9000 if hopper == "cuda" else 300  # more tiles than multiprocessors
    (a, weight), bias = pair(m, 2 * half, 272, recipe, hopper), randn(2 * half, device=hopper)
    assert gb.explain_linear(a, weight, bias, gate="silu", backend="triton").route.name == "large"
    assert_fused(gb.linear(a, weight, bias, gate="silu", backend="triton"), *expected(a, weight, bias, "silu"))


@pytest.mark.parametrize(("recipe", "architecture"), [("blockwise", "sm_90"), ("mxfp8", "sm_90"), ("mxfp8", "sm_80")])
def test_a_large_layer_is_one_kernel_where_a_route_fuses_it_all(recipe, architecture):
    fusion = {"gate": "silu", "out_scaling": RECIPES[recipe][0], "device": architecture, "prepared": True}
    plan = gb.explain(4096, 28672, 4096, recipe, **fusion)
    assert "fused    gate, quantising" in str(plan) and not plan.describe_steps()
    assert executor.runs_by_address(plan) == (architecture == "sm_90")


def test_each_epilogue_has_its_own_tuning_entry():
    changes = [
        {},
        {"gate": "silu"},
        {"gate": "gelu"},
        {"out_scaling": "1x128"},
        {"out_scaling": "mxfp8"},
        {"groups": 2},
    ]
    keys = [tuning.product_key(gb.explain(16, 64, 32, "rowwise", device="cpu", **each).problem) for each in changes]
    assert len(set(keys)) == len(changes)
    assert keys[0] == "16x64x32, float8_e4m3fn rowwise float32, float8_e4m3fn rowwise float32, bfloat16, high"


def test_a_product_that_is_computed_again_is_gated_once(hopper):
    """FNUZ's largest code has no OCP twin."""
    a, weight = pair(8, 64, 64, "rowwise", hopper, (E4M3_FNUZ, E4M3_FNUZ))
    bits(weight.data)[::3, 5] = 0x7F
    options = {"gate": "silu", "out_scaling": "1x128", "backend": "cublaslt"}
    assert "compute again" in str(gb.explain_linear(a, weight, **options))
    assert_fused(gb.linear(a, weight, **options), *expected(a, weight, None, "silu"), "1x128")


@pytest.mark.parametrize("shape", [(0, 8, 16), (3, 0, 16), (3, 8, 0)], ids=str)
@pytest.mark.parametrize("scaling", [None, "tensorwise", "mxfp8"])
def test_empty_products(device, shape, scaling):
    (a, weight), bias = pair(*shape, "rowwise", device), randn(shape[1], device=device)
    assert_fused(
        gb.linear(a, weight, bias, gate="gelu", out_scaling=scaling), *expected(a, weight, bias, "gelu"), scaling
    )
    weights, biases, offsets = gb.stack([weight] * 2), torch.stack([bias, -bias]), ends([shape[0] // 2] * 2, device)
    result = gb.grouped_matmul(a, weights.T, offsets, bias=biases, gate="gelu", out_scaling=scaling)
    assert_fused(result, *expected(a, weights, biases, "gelu", offsets), scaling)


@pytest.mark.parametrize("scaling", ["128x128", "tensorwise", "1x128"])
@pytest.mark.parametrize("leading", [(0, 4), (4, 0), (2, 0, 3)], ids=str)
def test_an_empty_batch_is_quantised_as_quantize_would(device, leading, scaling):
    result = gb.linear(randn(*leading, 16, device=device), scaled((256, 16), "rowwise", device), out_scaling=scaling)
    wanted = gb.quantize(randn(*leading, 256, device=device), scaling)
    assert result.shape == wanted.shape and torch.equal(result.scale, wanted.scale)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("kind", ["wide", "compiled", "scaled"])
def test_gradients(gate, kind, thorough):
    thorough(kind == "compiled" and gate != "gpt_oss")
    weight, grad, x = gb.prepare(scaled((48, 64), "128x128")), randn(2, 5, 24), randn(2, 5, 64)
    x, bias = gb.quantize(x, "1x128") if kind == "scaled" else x.requires_grad_(), randn(48).requires_grad_()

    def layer(x, bias):
        return gb.linear(x, weight, bias, gate=gate, out_dtype=F32)

    (torch.compile(layer, fullgraph=True, backend="aot_eager") if kind == "compiled" else layer)(x, bias).backward(grad)
    exact = [values(each).requires_grad_() for each in (x, bias)]
    torch.mul(*factors(exact[0] @ values(weight).T + exact[1], gate)).backward(grad.double())
    for ours, wanted in list(zip((x, bias), exact, strict=True))[kind == "scaled" :]:
        assert (ours.grad - wanted.grad).norm() < 1e-5 * wanted.grad.norm()


@pytest.mark.parametrize("gate, g, wanted", [("gpt_oss", -3e38, [0, 0]), ("gelu", 3e38, [1, 3e38])])
def test_gradients_at_the_edge_of_float32_are_finite(gate, g, wanted):
    bias = torch.tensor([g, 1.0], requires_grad=True)
    gb.linear(torch.zeros(1, 64), scaled((2, 64), "rowwise"), bias, gate=gate).backward(torch.ones(1, 1))
    assert torch.equal(bias.grad, torch.tensor(wanted, dtype=F32))


@pytest.mark.parametrize("gate", GATES)
def test_second_derivatives(gate):
    weight, x = scaled((48, 64), "128x128"), randn(5, 64)

    def second(x, layer):
        (first,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    wanted = second(x.double(), lambda x: torch.mul(*factors(x @ values(weight).T, gate)))
    assert (second(x, lambda x: gb.linear(x, weight, gate=gate)) - wanted).norm() < 1e-4 * wanted.norm()


def chain(device):
    up, down = (gb.prepare(scaled(shape, "128x128", device)) for shape in ((512, 128), (2, 128, 256)))
    biases = randn(2, 128, device=device)

    def layers(x, offsets):
        hidden = gb.linear(x, up, activations="1x128", gate="silu", out_scaling="1x128")
        grouped = gb.grouped_matmul(hidden, down.T, offsets, bias=biases, gate="gelu", out_scaling="mxfp8")
        return hidden, grouped, gb.linear(hidden, down[0]), gb.matmul(hidden, down.T)

    return layers


def test_compiled_with_dynamic_rows():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.compiler.reset()
    layers = chain(device)
    compiled = torch.compile(layers, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for m in (8, 13, 21):
        arguments = randn(m, 128, dtype=BF16, device=device), ends([3, m - 4], device)
        with torch.compiler.set_stance("fail_on_recompile" if m == 21 else "default"):
            results = compiled(*arguments)
        for found, wanted in zip(results, layers(*arguments), strict=True):
            assert_same(values(found), values(wanted))


@pytest.mark.gpu
def test_a_graph_follows_new_values():
    layers, graph = chain("cuda"), torch.cuda.CUDAGraph()
    x, offsets = randn(21, 128, dtype=BF16, device="cuda"), ends([3, 17], "cuda")
    layers(x, offsets)
    with torch.cuda.graph(graph):
        results = layers(x, offsets)
    x.normal_()
    offsets.copy_(ends([11, 2]))
    graph.replay()
    for found, wanted in zip(results, layers(x, offsets), strict=True):
        assert_same(values(found), values(wanted))


X, (A, W) = torch.zeros(4, 64), pair(4, 8, 64, "rowwise")
STACK, ENDS = gb.stack([W] * 3), ends([1, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gb.linear(X, W, gate="relu"), ValueError, "gate is 'relu'; wanted one of"),
        (lambda: gb.linear(X, W, gate=["silu"]), ValueError, "gate is"),
        (lambda: gb.linear(X, W[:7], gate="silu"), ValueError, "N is 7"),
        (lambda: gb.linear(X, W, torch.zeros(4), gate="silu"), ValueError, r"bias has shape \(4,\); wanted \(8,\)"),
        (lambda: gb.linear(X, W, gate="silu", out=torch.zeros(4, 8)), ValueError, r"wanted \(4, 4\)"),
        (lambda: gb.linear(X, W, out_scaling="blockwise"), ValueError, "out_scaling is 'blockwise'"),
        (lambda: gb.linear(X, W, out_scaling=(1.0, 32)), TypeError, "out_scaling is"),
        (lambda: gb.linear(X, W, out_scaling="1x128", out_dtype=F32), ValueError, "out_scaling and out_dtype"),
        (lambda: gb.matmul(A, W.T, out_scaling="1x128", out=torch.zeros(4, 8)), ValueError, "out_scaling and out "),
        (lambda: gb.linear(X[0], W, out_scaling="1x128"), ValueError, "two or more axes"),
        (lambda: gb.linear(X.clone().requires_grad_(), W, out_scaling="1x128"), ValueError, "requires a gradient"),
        (lambda: gb.linear(A, W, torch.zeros(8).requires_grad_(), out_scaling="1x128"), ValueError, "requires a grad"),
        (lambda: gb.linear(A, W, activations="mxfp8"), ValueError, "activations is 'mxfp8' but x is .* in blocks of"),
        (lambda: gb.linear(A, W, input_scale=torch.ones(1)), ValueError, "x is a ScaledTensor"),
        (lambda: gb.linear(A, W.T), ValueError, r"weight has shape \(64, 8\)"),
        (lambda: gb.grouped_matmul(A, STACK.T, ENDS, bias=torch.zeros(8)), ValueError, r"wanted \(3, 8\)"),
        (lambda: gb.matmul(gb.stack([A] * 2), STACK.T), ValueError, "leading axes that broadcast"),
        (lambda: gb.matmul(A, STACK), ValueError, r"wanted b \[..., 64, N\]"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
