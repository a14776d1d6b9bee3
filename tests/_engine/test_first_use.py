"""Our own kernels on untried GPUs, under a compiler that gets some of them wrong."""

import itertools

import pytest
import torch
from support.fused import assert_fused, expected
from support.operands import bits, pair, randn, scaled, uneven
from support.oracle import BLOCKS, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, RECIPES, assert_product, assert_same, quantise

import gemm_backends as gb
from gemm_backends._engine import known_answer, registry
from gemm_backends._ops.quantize_both import quantize_both
from gemm_backends._runtime import first_use, probe

F32, BF16 = torch.float32, torch.bfloat16
NO_LIBRARY = "libraries: {hipblaslt: {targets: {gfx942: {enabled: false}, gfx950: {enabled: false}}}}\n"


@pytest.fixture
def triton_3_6(monkeypatch):
    """A function that gives the interpreter its version, and its MFMAs, which read each operand in the other's type."""

    def install():
        import triton
        from triton.runtime import interpreter

        def dot(self, a, b, *rest, plain=interpreter.InterpreterBuilder.create_dot):
            return plain(
                self, interpreter.TensorHandle(a.data, b.dtype), interpreter.TensorHandle(b.data, a.dtype), *rest
            )

        monkeypatch.setattr(triton, "__version__", "3.6.0")
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)

    return install


@pytest.fixture
def miscompile(monkeypatch):
    """miscompile(kernel, result, when) spoils the kernel's argument `result` in the launches that `when` picks."""

    def install(kernel, result, when=lambda given: True, error=None):
        from triton.runtime.interpreter import InterpretedFunction

        def run(self, *arguments, plain=InterpretedFunction.run, **options):
            given = dict(zip(self.arg_names, arguments, strict=False)) | options
            plain(self, *arguments, **options)
            if self.__name__ == kernel and when(given):
                if error:
                    raise error
                given[result].data.add_(8)

        monkeypatch.setattr(InterpretedFunction, "run", run)

    return install


@pytest.mark.parametrize(
    "architecture, recipe, dtypes",
    [
        ("gfx942", "tensorwise", (E5M2_FNUZ, E4M3_FNUZ)),
        ("gfx942", "tensorwise", (E5M2, E4M3)),
        ("gfx950", "mxfp8", (E4M3, E5M2)),
    ],
    ids=str,
)
def test_mixed_encodings_stay_off_the_fp8_units_before_triton_3_7(emulate, triton_3_6, architecture, recipe, dtypes):
    emulate(architecture), triton_3_6()
    a, w = pair(16, 32, 256, recipe, dtypes=dtypes)
    assert_product(gb.matmul(a, w.T, backend="triton"), a, w.T)
    offsets = torch.tensor([16], dtype=torch.int32)
    assert_product(gb.grouped_matmul(a, gb.stack([w]).T, offsets, backend="triton"), a, w.T)


def test_without_that_rule_the_check_finds_the_fault(emulate, overlay, triton_3_6):
    emulate("gfx942"), triton_3_6()
    overlay(NO_LIBRARY + "architectures: {gfx942: {mixes_since_triton: null}}")
    problems = [pair(m, 32, 256, "tensorwise", dtypes=(E5M2_FNUZ, E4M3_FNUZ)) for m in (5, 7)]
    reason = r"failed its known-answer check \(float8_e5m2fnuz x float8_e4m3fnuz in float8 tiles"
    with pytest.warns(UserWarning, match=rf"{reason}.* It runs triton \(cautious\)") as caught:
        for a, w in problems:
            assert_product(gb.matmul(a, w.T), a, w.T)
    assert len(caught) == 1
    assert "failed its known-answer check" in str(gb.explain_matmul(a, w.T))
    with pytest.raises(gb.UnsupportedError, match=reason):
        gb.matmul(a, w.T, backend="triton")
    a, w = pair(5, 32, 256, "tensorwise", dtypes=(E4M3_FNUZ, E4M3_FNUZ))
    assert_product(gb.matmul(a, w.T), a, w.T)
    assert gb.explain_matmul(a, w.T).title == "triton (aligned)"


def test_a_fault_of_one_pipeline_is_found_though_other_tiles_passed(emulate, miscompile):
    emulate("gfx90a")
    miscompile("gemm_kernel", "out", lambda given: given["num_stages"] == 3)
    a, w = pair(300, 16, 64, "mxfp8")
    assert_product(gb.matmul(a, w.T), a, w.T)
    with pytest.warns(UserWarning, match=r"3 stages\) with an error.* It runs triton \(unaligned\)"):
        assert_product(gb.matmul(a[:16], w.T), a[:16], w.T)


def test_a_fault_that_needs_a_second_turn_of_the_main_loop_is_found(emulate, overlay, miscompile):
    """As when a loop overwrites a register that only its next turn reads. The last step is outside the loop."""
    emulate("gfx1201"), overlay("libraries: {hipblaslt: {targets: {gfx1201: {enabled: false}}}}")
    miscompile("gemm_kernel", "out", lambda given: given["DOT"] is None and given["k"] > 2 * given["TILE_K"])
    a, w = pair(5, 64, 96, "mxfp8")
    with pytest.warns(UserWarning, match="failed its known-answer check"):
        assert_fused(gb.linear(a, w, gate="silu", out_scaling="mxfp8"), *expected(a, w, None, "silu"), "mxfp8")


@pytest.mark.parametrize("error", [None, Exception("out of resource: shared memory")], ids=["wrong", "no launch"])
def test_if_every_variant_fails_the_reference_runs(emulate, miscompile, error):
    emulate("sm_80")
    miscompile("gemm_kernel", "out", error=error)
    (a, w), x = pair(5, 16, 64, "rowwise"), randn(5, 64, dtype=BF16)
    calls = [
        (a, lambda: gb.matmul(a, w.T)),
        (x, lambda: gb.linear(x, w, activations="none")),
        (a, lambda: gb.grouped_matmul(a, gb.stack([w, w]).T, torch.tensor([2, 5], dtype=torch.int32))),
    ]
    with pytest.warns(UserWarning, match="shared memory" if error else "It runs reference"):
        for left, call in calls:
            assert_product(call(), left, w.T)


@pytest.mark.parametrize(
    "backend, recipe, dtype",
    [("widen", "mxfp8", E4M3), ("rebase", "mxfp8", E4M3), ("cublaslt", "tensorwise", E4M3_FNUZ)],
)
def test_the_kernel_that_computes_flagged_rows_again_is_checked_too(emulate, miscompile, backend, recipe, dtype):
    emulate("sm_89")
    miscompile("gemm_kernel", "out", lambda given: bool(given["flags"].any()))
    a, w = pair(16, 16, 128, recipe, dtypes=(dtype, dtype))
    with pytest.raises(gb.UnsupportedError, match=r"failed its known-answer check \(.* tiles of"):
        gb.matmul(a, w.T, backend=backend)


@pytest.mark.parametrize("result", ["out", "out_scale"])
def test_a_wrong_fused_epilogue_gives_way_to_the_pass(emulate, overlay, miscompile, result):
    emulate("gfx942"), overlay(NO_LIBRARY)
    miscompile("gemm_kernel", result, lambda given: given.get("GATE"))
    a, w = pair(5, 128, 64, "rowwise")
    with pytest.warns(UserWarning, match=r"wrong elements.* It runs triton \(cautious\)"):
        assert_fused(gb.linear(a, w, gate="silu", out_scaling="mxfp8"), *expected(a, w, None, "silu"), "mxfp8")


@pytest.mark.parametrize("n, scaling", [(2, None), (40, "mxfp8")])
def test_a_result_with_one_column_of_values_or_scales_passes(emulate, n, scaling):
    emulate("gfx942")
    a, w = pair(5, n, 64, "rowwise")
    found = gb.linear(a, w, gate="silu", out_scaling=scaling, backend="triton")
    assert_fused(found, *expected(a, w, None, "silu"), scaling)


@pytest.mark.parametrize("result", ["out", "scale"])
def test_a_wrong_epilogue_pass_gives_way_to_torch(emulate, miscompile, result):
    emulate("gfx942")
    miscompile("finish_kernel", result)
    a, w = pair(5, 128, 64, "rowwise")
    with pytest.warns(UserWarning, match="an epilogue pass.* It runs torch"):
        found = gb.linear(a, w, gate="gelu", out_scaling="rowwise", backend="reference")
    assert_fused(found, *expected(a, w, None, "gelu"), "rowwise")


def assert_quantised(data, scale, x, block):
    codes, scales = quantise(x, block, data.dtype, scale.dtype)
    assert_same(bits(data), codes)
    assert_same(scale.double(), scales)


@pytest.mark.parametrize("kernel, result", [("cast_kernel", "data"), ("measure_kernel", "maxima")])
def test_a_wrong_quantiser_gives_way_to_torch(emulate, miscompile, kernel, result):
    emulate("gfx942")
    miscompile(kernel, result)
    with pytest.warns(UserWarning, match="a cast to 3x5 float8_e4m3fnuz.* It runs torch") as caught:
        for x in (uneven(2, 20, 70), uneven(2, 20, 70)):
            quantised = gb.quantize(x, (3, 5))
            assert_quantised(quantised.data, quantised.scale, x, (3, 5))
    assert len(caught) == 1


def test_a_wrong_training_quantiser_gives_way_to_torch(emulate, miscompile):
    emulate("gfx950")
    miscompile("cast_both_kernel", "flipped")
    x, block = uneven(32, 70), BLOCKS["mxfp8"]
    with pytest.warns(UserWarning, match="both ways.* It runs torch"):
        for stored, matrix in zip(quantize_both(x, block, E4M3), (x, x.T), strict=True):
            assert_quantised(stored.data, stored.scale, matrix, block)


@pytest.mark.parametrize("kernel", ["pad_kernel", "scales_kernel"])
def test_a_wrong_copy_does_not_spoil_a_prepared_weight(emulate, miscompile, kernel):
    emulate("sm_100")
    miscompile(kernel, "target")
    a, w = pair(5, 20, 70, "mxfp8")
    with pytest.warns(UserWarning, match="copy.* It runs torch"):
        prepared = gb.prepare(w)
        assert_product(gb.matmul(a, prepared.T, backend="cublaslt"), a, w.T)
    assert_same(prepared.dequantize(), w.dequantize())


def test_a_code_with_no_twin_is_still_flagged_when_torch_copies(emulate, miscompile):
    emulate("sm_89")
    miscompile("pad_kernel", "target")
    a, w = pair(5, 16, 32, "tensorwise", dtypes=(E4M3, E4M3_FNUZ))
    bits(w.data)[3, 4] = 0x7F
    with pytest.warns(UserWarning, match="a padded copy"):
        assert_product(gb.matmul(a, w.T, backend="cublaslt"), a, w.T)


def test_a_sound_kernel_is_checked_once_and_hopper_never(emulate, miscompile):
    for architecture, checks in (("sm_90", 0), ("sm_80", 2)):
        emulate(architecture)
        seen, inputs = [], [randn(m, 128) for m in (5, 7)]
        for kernel in ("gemm_kernel", "cast_kernel"):
            miscompile(kernel, None, lambda given, seen=seen: seen.append(1))
        w, state = scaled((32, 128), "rowwise"), torch.get_rng_state()
        with torch.device("meta"), torch.autocast("cpu"):
            for x in inputs:
                gb.matmul(gb.quantize(x, "rowwise"), w.T, backend="triton")
        assert len(seen) == 4 + checks and torch.equal(torch.get_rng_state(), state)


def test_captures_take_only_kernels_whose_kind_has_passed(emulate, miscompile):
    machine = emulate("gfx90a")
    miscompile("gemm_kernel", "out", lambda given: given["TILE_M"] == 16 and given["TILE_K"] == 32)
    (a, w), (mx, mx_w) = pair(5, 16, 256, "blockwise"), pair(5, 16, 256, "mxfp8")
    machine["capturing"] = 1
    with pytest.warns(UserWarning, match="warmup.* It runs reference"):
        assert_product(gb.matmul(mx, mx_w.T), mx, mx_w.T)
    machine["capturing"] = 0
    gb.warmup("cpu")

    seen = []
    miscompile("cast_kernel", None, seen.append)
    machine["capturing"] = 1
    assert_product(gb.matmul(a, w.T, backend="triton"), a, w.T)
    gb.quantize(randn(7, 300), "1x128")
    assert len(seen) == 1
    with pytest.warns(UserWarning, match=r"It runs triton \(cautious\)"):
        assert_product(gb.matmul(mx, mx_w.T), mx, mx_w.T)
    machine["capturing"] = 0
    # The capture does not spare a variant its own check afterwards.
    miscompile("gemm_kernel", "out", lambda given: given["TILE_K"] == 64)
    with pytest.warns(UserWarning, match="failed its known-answer check"):
        assert_product(gb.matmul(a, w.T), a, w.T)


def test_warmup_checks_the_tiles_of_every_size(emulate, overlay, monkeypatch):
    machine = emulate("gfx950")
    overlay("libraries: {hipblaslt: {targets: {gfx950: {enabled: false}}}}")
    monkeypatch.setattr(first_use, "_verdict", lambda check: None)
    gb.warmup("cpu")
    machine["capturing"], triton, device = 1, registry.backends()["triton"], probe.describe("cpu")
    for recipe, m, n, gate in itertools.product(RECIPES, (1, 20, 200, 300, 5000), (64, 4096), (None, "silu")):
        plan = gb.explain(m, n, 2048, recipe, device="cpu", gate=gate)
        known_answer.require(plan, triton, device, torch.device("cpu"))  # which raises for a kind with no check


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_checks_pass_on_hopper_treated_as_untried(hopper, overlay, recipe):
    overlay("sources: {measured: {measured: false}}\narchitectures: {sm_90: {hopper_kernels: false}}")
    for m, n, k in ((1, 40, 200), (50, 256, 512), (2304, 2048, 640)):
        x, w = uneven(m, k, device="cuda"), gb.quantize(uneven(n, k, device="cuda"), RECIPES[recipe][1])
        a = gb.quantize(x, RECIPES[recipe][0])
        quantize_both(x, a.block, E5M2)
        for options in ({"precision": "fast"}, {"precision": "exact", "out_dtype": F32}, {}):
            result = gb.matmul(a, gb.prepare(w).T, backend="triton", **options)
        assert_product(result, a, w.T)
        assert_product(gb.linear(x, w, activations="none", backend="triton"), x, w.T)
        offsets = torch.tensor([m // 2, m], dtype=torch.int32, device="cuda")
        assert_product(gb.grouped_matmul(a, gb.stack([w, w]).T, offsets, backend="triton"), a, w.T)
