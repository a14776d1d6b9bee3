"""Products with four-bit operands, against a float64 decoder that is written from the formats' definitions."""

import pytest
import torch
from support.four_bit import BLOCKS, assert_quantised, four_bit
from support.fused import assert_fused, expected, factors
from support.groups import ends
from support.moe import assert_layer, layer
from support.operands import bits, framed, held_bytes, randn, relaid, scaled
from support.oracle import E2M1, E4M3, E4M3_FNUZ, E5M2, assert_product, assert_same, values

import gemm_backends as gb
from gemm_backends._casts import unpack
from gemm_backends._engine import registry
from gemm_backends._engine.gemm import Gemm, Output
from gemm_backends._engine.matrices import Side
from gemm_backends._engine.planner import every_plan
from gemm_backends._runtime import cache, probe
from gemm_backends._tools.bench import gemm as bench
from gemm_backends._tools.bench import timing
from gemm_backends.backends import PROTOCOL_VERSION, Route

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
each_format = pytest.mark.parametrize("name", BLOCKS)


@pytest.fixture
def backend(device):
    """The one that every device of its kind has."""
    return "triton" if probe.describe(device).is_gpu else "reference"


def test_every_backend_that_has_mxfp8_takes_mxfp4(target):
    m, n, k = 16, 32, 128
    a, weight = scaled((m, k), "mxfp8", target.device), four_bit((n, k), "mxfp4", target.device)
    try:
        gb.explain_matmul(a, scaled((n, k), "mxfp8", target.device).T, backend=target.backend)
    except gb.UnsupportedError:
        with pytest.raises(gb.UnsupportedError):
            gb.matmul(a, weight.T, backend=target.backend)
    else:
        assert_product(target.matmul(a, weight.T, out_dtype=F32), a, weight.T, tolerance=2e-3)


@each_format
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_wide_activations_with_scales_far_apart(device, backend, name, dtype):
    weight, bias = four_bit((70, 288), name, device, binades=40), randn(70, device=device)
    x = randn(5, 288, dtype=dtype, device=device)
    # Each row of x meets one block alone, whose result no larger block may then hide.
    x = torch.cat([x, x[:1] * torch.eye(9, dtype=dtype, device=device).repeat_interleave(32, 1)])
    options = {"activations": "none", "out_dtype": F32, "backend": backend}
    assert "unpack" not in str(gb.explain_linear(x, weight, **options))
    for precision in ("high", "exact"):
        found = gb.linear(x, weight, precision=precision, **options)
        assert_product(found, x, weight.T, precision="exact")
    assert_product(gb.linear(x, gb.prepare(weight), bias, **options), x, weight.T, bias, precision="exact")
    size = (values(x).square() @ values(weight).square().T).sqrt()
    assert ((found - values(x) @ values(weight).T).abs() <= 1e-5 * size).all()


@each_format
def test_any_two_formats_multiply(device, backend, name):
    packed = four_bit((24, 160), name, device, binades=40)
    others = [four_bit((9, 160), each, device, binades=40) for each in BLOCKS]
    kinds = [("mxfp8", E4M3), ("rowwise", E5M2), ("128x128", E4M3), ("tensorwise", E4M3_FNUZ)]
    others += [scaled((9, 160), scaling, device, dtype) for scaling, dtype in kinds]
    for other in others:
        assert_product(gb.matmul(other, packed.T, out_dtype=F32, backend=backend), other, packed.T)
    for other in others[2:4]:
        assert_product(gb.matmul(packed, other.T, out_dtype=F32, backend=backend), packed, other.T)


@each_format
def test_any_shape_stride_and_orientation(device, backend, name):
    whole, a = four_bit((40, 150), name, device), four_bit((2, 3, 150), name, device)
    joined = gb.cat([whole[:7], four_bit((6, 150), name, device)])
    strided = gb.ScaledTensor(relaid(whole.data, "every_other"), whole.scale, name, global_scale=whole.global_scale)
    cases = [
        (a, whole.T),
        (a[0], joined.T),
        (joined, strided.T),
        (a[..., :33], gb.prepare(whole[:, :33]).T),
        (a[..., 5:], whole[:, 5:].T),
        (a[..., 8:72], whole[3:4, 24:88].T),
        (four_bit((40, 3), name, device).T, whole),
        (a, four_bit((2, 5, 150), name, device).T),
        (a[..., :0], whole[:, :0].T),
        (a[:0], whole.T),
    ]
    for left, right in cases:
        for _ in range(2):  # the second takes the shortcut
            assert_product(gb.matmul(left, right, out_dtype=F32, backend=backend), left, right)
    out, is_framed = framed(3, 40, F32, device)
    before = out.copy_(randn(3, 40)).clone()
    assert_product(gb.matmul(a[1], whole.T, out=out, accumulate=True, backend=backend), a[1], whole.T, before)
    assert is_framed()


@each_format
def test_a_nan_scale_reaches_only_its_own_column(device, backend, name):
    wide, x = randn(6, 64, device=device), randn(3, 64, dtype=BF16, device=device)
    wide[2, 40] = torch.inf
    found = gb.linear(x, gb.quantize(wide, name), backend=backend)
    assert found.isnan().all(0).tolist() == found.isnan().any(0).tolist() == [False, False, True, False, False, False]


@each_format
def test_groups_gates_and_quantised_outputs(device, backend, name):
    weights, offsets = four_bit((3, 128, 96), name, device), ends([5, 0, 18], device)
    a, bias = scaled((25, 96), "mxfp8", device), randn(3, 128, device=device)
    for left, gate, scaling in (
        (a, None, None),
        (a, "gpt_oss", "mxfp8"),
        (four_bit((25, 96), name, device), "silu", None),
    ):
        options = {"bias": bias, "gate": gate, "out_scaling": scaling, "backend": backend}
        result = gb.grouped_matmul(left, gb.prepare(weights).T, offsets, **options)
        assert_fused(result, *expected(left, weights, bias, gate, offsets), scaling)
    for x in (a, a.dequantize(BF16)):
        options = {"gate": "gelu", "backend": backend, "activations": "none"}
        wide = gb.linear(x, weights[0], bias[0], out_dtype=F32, **options)
        assert_quantised(gb.linear(x, weights[0], bias[0], out_scaling=name, **options), wide, name)
    if backend == "triton":
        assert gb.grouped_matmul(a, weights.T, offsets.flip(0), backend=backend).isnan().all()


@each_format
def test_activations_have_four_bits_only_if_they_are_named(device, backend, name):
    x, weight = randn(2, 3, 96, dtype=BF16, device=device), four_bit((20, 96), name, device)
    static = torch.tensor(0.01, device=device)
    for given in (None, static)[: 1 + (name == "nvfp4")]:
        a = gb.quantize(x, name, global_scale=given)
        for _ in range(2):
            found = gb.linear(x, weight, activations=name, input_scale=given, backend=backend)
            assert_product(found, a, weight.T)
    assert_product(gb.linear(x[0, 0], weight, activations=name)[None], gb.quantize(x[0, :1], name), weight.T)
    assert_product(gb.linear(a, weight, activations=name, backend=backend), a, weight.T)
    with pytest.raises(ValueError, match=r"but x is torch\.float4"):
        gb.linear(a, weight, activations=a.block)


def test_a_static_scale_beside_an_nvfp4_weight_must_say_what_it_is_for():
    x, weight = randn(3, 64), four_bit((8, 64), "nvfp4")
    scale = x.abs().max() / 448
    found = gb.linear(x, weight, activations="tensorwise", input_scale=scale)
    assert_product(found, gb.quantize(x, "tensorwise", scale=scale), weight.T)
    for call in (gb.linear, gb.explain_linear):
        with pytest.raises(ValueError, match=r"wanted 'nvfp4' if .* or 'tensorwise' if"):
            call(x, gb.prepare(weight), input_scale=scale / 6)


@each_format
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100", "gfx942", "gfx950"])
def test_auto_never_gives_four_bit_activations(emulate, architecture, name):
    emulate(architecture)
    weight = four_bit((2048, 2048), name)
    for rows in (1, 4096):
        plan = gb.explain_linear(torch.empty(rows, 2048, dtype=BF16), weight)
        assert plan.backend != "reference" and not (plan.packed or plan.problem).a.is_packed


@each_format
@pytest.mark.parametrize("shape", [(12, 64), (12, 60), (7, 33)])
def test_the_gradient_of_x(name, shape):
    weight = four_bit(shape, name)
    for held in (weight, gb.prepare(weight), weight.T):
        x = randn(3, held.shape[1]).requires_grad_()
        grad = randn(3, held.shape[0])
        gb.linear(x, held).backward(grad)
        assert_product(x.grad, grad, held, precision="exact")


@each_format
def test_it_compiles(name):
    def run(x, weight, out):
        a = gb.quantize(x, name)
        return gb.linear(x, weight, activations="none"), gb.matmul(a, weight.T, out=out)

    x, weight = randn(4, 61), gb.prepare(four_bit((8, 61), name))
    first, second = torch.compile(run, fullgraph=True, backend="aot_eager")(x, weight, torch.empty(4, 8))
    assert_product(first, x, weight.T, precision="exact")
    assert_product(second, gb.quantize(x, name), weight.T, precision="exact")


@each_format
def test_widen_is_exact(any_gpu, name):
    weight = gb.cat([four_bit((16, 96), name, any_gpu, binades=40) for _ in range(2)])
    bias = randn(32, device=any_gpu)
    for a in (randn(5, 96, dtype=BF16, device=any_gpu), four_bit((5, 96), "nvfp4", any_gpu)):
        options = {"out_dtype": F32, "backend": "widen", "activations": "none"}
        assert gb.explain_linear(a, weight, bias, **options).route.name == "unpacked"
        assert_product(gb.linear(a, weight, bias, **options), a, weight.T, bias, precision="exact")


@pytest.mark.parametrize(("architecture", "names"), [("sm_100", BLOCKS), ("gfx950", ["mxfp4"])])
def test_dot_scaled_where_the_hardware_has_it(emulate, architecture, names):
    emulate(architecture)
    for name in BLOCKS:
        weight = four_bit((40, 160), name, binades=40)
        for a in (four_bit((9, 160), name), scaled((9, 160), "mxfp8")):
            is_native = name in names and (a.dtype == E2M1 or name == "mxfp4")
            assert (gb.explain_matmul(a, weight.T, backend="triton").route.name == "scaled") == is_native
            if is_native:
                assert_product(gb.matmul(a, weight.T, out_dtype=F32, backend="triton"), a, weight.T)


@each_format
def test_a_backend_of_the_last_release_sees_only_fp8(monkeypatch, name):
    seen = []

    class Old:
        name, protocol_version = "old", PROTOCOL_VERSION

        def unavailable(self, device):
            return None

        def routes(self, problem, device):
            seen.extend(side.data.dtype for side in (problem.a, problem.b))
            return [Route("only", 0.0)]

        def bind(self, route, problem, device, torch_device):
            def kernel(a, a_scale, b, b_scale, bias, out):
                sides = ((a, a_scale, problem.a.block), (b, b_scale, problem.b.block))
                left, right = (values(gb.ScaledTensor(*side)) for side in sides)
                out.copy_(left @ right.T)

            return kernel

    monkeypatch.setattr(registry, "backends", lambda: {"old": Old()})
    a, weight = four_bit((3, 64), name), four_bit((5, 64), name)
    try:
        assert_product(gb.matmul(a, weight.T, out_dtype=F32), a, weight.T, precision="exact")
        assert set(seen) == {E4M3} and "b: unpack to float8_e4m3fn" in str(gb.explain_matmul(a, weight.T))
    finally:
        cache.clear_all()


@each_format
def test_an_expert_layer(device, backend, name):
    given = layer(7, 2, 3, 62, 48, "mxfp8", device, biases=True)
    given |= {"gate_up": four_bit((3, 96, 62), name, device), "down": four_bit((3, 62, 48), name, device)}
    prepared = given | {key: gb.prepare(given[key]) for key in ("gate_up", "down")}
    assert_layer(gb.moe(**prepared, gate="gpt_oss", activations="none", backend=backend), given, "gpt_oss")
    assert_layer(gb.moe(**given, activations="mxfp8", backend=backend), given, scalings=("mxfp8", "mxfp8"))
    one = {key: value[:1] if key.startswith(("x", "expert")) else value for key, value in given.items()}
    one["gate_up"] = four_bit((3, 62, 96), name, device).T  # packed along N
    assert_layer(gb.moe(**one, activations="none"), one)


@each_format
def test_an_expert_layer_with_four_bit_activations(device, backend, name):
    x, ids = randn(5, 64, device=device), torch.ones(5, 1, dtype=torch.int32, device=device)
    gate_up, down = four_bit((2, 64, 64), name, device), four_bit((2, 64, 32), name, device)
    found = gb.moe(x, gate_up, down, ids, ids.float(), activations=name, backend=backend)
    inner = expected(gb.quantize(x, name), gate_up[1], gate="silu")[0].float()
    assert_product(found.cpu(), gb.quantize(inner, name), down[1].T.to("cpu"))


@each_format
def test_the_gradient_through_an_expert_layer(name):
    x, ids = randn(5, 62).requires_grad_(), torch.ones(5, 1, dtype=torch.int32)
    gate_up, down, grad = four_bit((2, 64, 62), name), four_bit((2, 62, 32), name), randn(5, 62)
    gb.moe(x, gb.prepare(gate_up), down, ids, ids.float()).backward(grad)
    wide = x.detach().double().requires_grad_()
    (torch.mul(*factors(wide @ values(gate_up)[1].T, "silu")) @ values(down)[1].T).backward(grad.double())
    assert (x.grad - wide.grad).norm() < 0.1 * wide.grad.norm()  # the backward GEMMs are in FP8


@each_format
def test_the_commands(command, tmp_path, monkeypatch, name):
    monkeypatch.setenv("GEMM_BACKENDS_TUNING", str(tmp_path / "tuning.json"))
    for module in (timing, bench):
        monkeypatch.setattr(module, "time_candidates", lambda calls, *_, **__: dict.fromkeys(calls, 1e-3))
    for line in (f"explain 16 64 128 {name}", f"explain 16 64 128 mxfp8,{name}", f"explain 4x2x4x64x32 {name} --moe"):
        status, text = command(f"{line} --device gfx942")
        assert status == 0 and "b        float4_e2m1fn_x2" in text
    for sizes in ("--shape 4x16x64", "--shape 8x16x64 --groups 2", "--moe 4x2x4x64x32"):
        for action in ("bench", "tune"):
            status, text = command(f"{action} {sizes} --recipe {name} --device cpu")
            assert status == 0 and name in text and "WRONG" not in text
    cache.clear_all()


def _is_by_rows(x, weight, **options):
    return "under one scale for each row" in str(gb.explain_linear(x, weight, **options))


def test_an_mxfp4_row_within_14_binades_is_exact_in_rowwise_fp8(hopper_kernels):
    hopper = hopper_kernels
    weight, x = four_bit((144, 512), "mxfp4", hopper, binades=14), scaled((16, 512), "mxfp8", hopper)
    bits(weight.data)[5, :16], bits(weight.scale)[5, 0] = 0x88, 200  # zeros may lie under any scale
    prepared = gb.prepare(weight)
    held = prepared._prepared
    codes = unpack.to_rowwise(held.data, held.scale, held.named["row_scale"], probe.describe(hopper))
    assert_same(values(gb.ScaledTensor(codes, held.named["row_scale"], "rowwise")), values(weight))
    assert held_bytes(prepared) <= 1.1 * (weight.data.nbytes + weight.scale.nbytes)
    options = {"backend": "rebase", "out_dtype": F32}
    assert _is_by_rows(x, prepared, **options)
    assert_product(gb.linear(x, prepared, **options), x, weight.T, tolerance=2e-3)

    for exponent in (int(bits(weight.scale)[7].max()) - 15, 255):
        bits(weight.scale)[7, bits(weight.scale)[7].argmin()] = exponent
        assert not _is_by_rows(x, gb.prepare(weight), **options)
    assert_product(gb.linear(x, gb.prepare(weight), **options), x, weight.T, tolerance=2e-3)


def test_the_hopper_kernels_take_such_a_weight(hopper_kernels, prefer):
    prefer("rebased")
    weights, a = four_bit((2, 128, 512), "mxfp4", hopper_kernels), scaled((20, 512), "mxfp8", hopper_kernels)
    offsets, prepared, options = ends([7, 12], hopper_kernels), gb.prepare(weights), {"backend": "hopper"}
    plan = gb.explain_grouped_matmul(a, prepared.T, offsets, **options)
    assert plan.route.name == "rebased" and "under one scale for each row" in str(plan)
    assert_fused(
        gb.grouped_matmul(a, prepared.T, offsets, **options), *expected(a, weights, offsets=offsets), tolerance=2e-3
    )
    x = randn(20, 512, dtype=BF16, device=hopper_kernels)
    found = gb.linear(x, gb.prepare(weights[0]), activations="mxfp8", **options)
    assert_product(found, gb.quantize(x, "mxfp8"), weights[0].T, tolerance=2e-3)


@each_format
@pytest.mark.parametrize("activations", ["none", "rowwise", "mxfp8"])
def test_every_route_reads_scales_that_are_padded_beyond_the_codes(any_gpu, name, activations):
    k = {"mxfp4": 576, "nvfp4": 96}[name]
    x, weight = randn(5, k, dtype=torch.bfloat16, device=any_gpu), gb.prepare(four_bit((160, k), name, any_gpu))
    held, description = weight._prepared, probe.describe(any_gpu)
    assert held.scale.shape[1] > weight.scale.shape[1] and held.data.shape == weight.data.shape
    a = x if activations == "none" else gb.quantize(x, activations)
    given = (x, None, (1, -1)) if activations == "none" else (a.data, a.scale, a.block)
    gemm = Gemm(Side.of(*given), held, False, Output((5, 160), F32), "high", None, description)
    plans = list(every_plan(gemm.problem, description, registry.backends()))
    assert len(plans) > 3
    for plan in plans:
        result = gemm.bind_plan(plan, x.device)(*given[:2], held.data, held.scale, None, None, held.named)
        assert_product(result, a, weight.T, tolerance=3e-3)
