"""Routes for sm_90, planned on any machine, and the binding's behaviour on the stand-in."""

import pytest
import torch
from support.machines import GFX1250_MXFP8
from support.operands import pair, randn, rebuilt, relaid, scaled
from support.oracle import E4M3, E4M3_FNUZ, E5M2, RECIPES, assert_product

import gemm_backends as gb
from gemm_backends._runtime import cache as cache_module
from gemm_backends._runtime import probe
from gemm_backends._tools.bench.suites import SUITES

F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture
def stand_in(emulate):
    return emulate("sm_90", triton=False)


def plan(*size_and_recipe, **options):
    return gb.explain(*size_and_recipe, device="sm_90", **options)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("size", [(512, 7168, 2048), (8192, 8192, 8192)], ids=str)
def test_regular_products_need_no_steps(recipe, size):
    found, library = plan(*size, recipe), plan(*size, recipe, backend="cublaslt")
    assert (library.route.name, library.padded_shape, found.padded_shape) == (recipe, size, size)
    assert found.describe_steps() == library.describe_steps() == []
    assert {found.backend, *found.rejected} == {
        "cublaslt",
        "hipblaslt",
        "hopper",
        "rebase",
        "widen",
        "triton",
        "reference",
    }


@pytest.mark.parametrize(
    "size, recipe, padded",
    [
        ((17, 15, 1368), "tensorwise", (17, 16, 1376)),
        ((5, 1, 256), "rowwise", (5, 8, 256)),
        ((1001, 4096, 4096), "blockwise", (1004, 4096, 4096)),
    ],
)
def test_padding(size, recipe, padded):
    assert plan(*size, recipe, backend="cublaslt").padded_shape == padded


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize("size", [(1, 4096, 7168), (7, 2880, 2880), (16, 28672, 4096), (128, 576, 7168)], ids=str)
def test_decode_needs_no_steps_on_our_kernel(recipe, size):
    found = plan(*size, recipe, backend="hopper")
    assert (found.padded_shape, found.describe_steps()) == (size, [])


@pytest.mark.parametrize("card", ["H100", "H200"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "128x128_1x128"])
def test_the_library_runs_a_recipe_on_its_own_product_not_on_one_with_finer_scales(card, recipe):
    """On an H200, those ran rowwise at as little as 0.83 of torch's speed. One blockwise row may go either way."""
    for size in (*SUITES["decode"], *SUITES["prefill"], (333, 2880, 2880), (780, 1280, 2624), (64, 512, 1088)):
        if (recipe, size[0]) != ("blockwise", 1):
            scalings = recipe if recipe in RECIPES else tuple(recipe.split("_"))
            assert gb.explain(*size, scalings, device=card, backend="cublaslt").route.name == recipe, size


def test_a_pair_without_a_product_of_its_own_runs_on_the_one_with_the_fewest_scales():
    for size in (*SUITES["prefill"], (398, 22720, 8192)):
        assert plan(*size, ("tensorwise", "rowwise"), backend="cublaslt").route.name == "rowwise", size


@pytest.mark.parametrize("m", [8, 128, 4096])
def test_exact_mxfp8_is_never_multiplied_in_fp8(m):
    assert plan(m, 4096, 4096, "mxfp8", precision="exact").title in (
        "hopper (widened)",
        "widen (bf16)",
        "triton (aligned)",
    )


@pytest.mark.parametrize("card", ["H100", "H200", "sm_89", "B200", "MI300X", "gfx1100"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_time_grows_with_size_and_respects_the_cards_peaks(card, recipe):
    rates = probe.describe(card).rates
    for size in ((1, 512, 1024), (48, 2880, 2880), (600, 4096, 1536)):
        # Where Triton has idle SMs, its model takes more rows alone for a gain.
        axes = ["mnk", "n", "k", *["m"] * probe.describe(card).is_measured]
        sizes = [size, *([s * (4 if a in grown else 1) for a, s in zip("mnk", size, strict=True)] for grown in axes)]
        seconds = [gb.explain(*each, recipe, device=card, prepared=True).seconds for each in sizes]
        assert min(seconds[1:]) >= 0.99 * seconds[0], size  # which may only fill idle SMs
        for (m, n, k), found in zip(sizes, seconds, strict=True):
            assert found > max(2 * m * n * k / rates.fp8_tflops / 1e12, n * k / rates.bandwidth_gb_s / 1e9)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_default_is_the_quickest_backend_and_triton_must_gain_5_percent_beside_hopper(overlay, recipe):
    for size in ((7, 2880, 2880), (200, 8192, 1024), (4096, 4096, 4096)):
        overlay("")
        seconds = {name: plan(*size, recipe, backend=name).seconds for name in ("hopper", "triton")}
        assert plan(*size, recipe).seconds <= min(seconds.values())
        overlay("architectures: {sm_90: {hopper_kernels: false}}")
        alone = plan(*size, recipe, backend="triton").seconds
        assert seconds["triton"] / alone == pytest.approx(1.05, rel=1e-12)


def test_a_large_ragged_product_is_padded_and_a_prepared_weight_only_once():
    steps = plan(2048, 4096, 1368, "blockwise", backend="cublaslt").describe_steps()
    assert steps == [
        "a: pad with zeros to 2048 x 1376",
        "b: pad with zeros to 4096 x 1376",
        "b: copy the scales to a row-major 32 x 12 grid",
    ]
    assert plan(2048, 4096, 1368, "blockwise", prepared=True, backend="cublaslt").describe_steps() == steps[:1]


@pytest.mark.parametrize(
    "recipe, options, reason",
    [
        ("mxfp8", {}, "no mode for 1x32 x 1x32"),
        ("rowwise", {"a_dtype": E5M2, "b_dtype": E5M2}, "float8_e5m2 by float8_e5m2"),
        ("blockwise", {"precision": "exact"}, "precision='exact'"),
        (("mxfp8", "128x128"), {}, "no mode for 1x32 x 128x128"),
    ],
)
def test_what_the_library_refuses_runs_elsewhere(recipe, options, reason):
    found = plan(4096, 4096, 4096, recipe, **options)
    assert found.backend not in ("cublaslt", "reference")
    assert reason in found.rejected["cublaslt"] and reason in str(found)
    with pytest.raises(gb.UnsupportedError, match=reason):
        plan(4096, 4096, 4096, recipe, backend="cublaslt", **options)


@pytest.mark.parametrize("architecture", ["gfx1100", "sm_75", "sm_80", "sm_86", "gfx90a"])
def test_an_architecture_with_no_library_gets_the_portable_kernels(architecture):
    assert gb.explain(17, 48, 160, "mxfp8", device=architecture).backend == "triton"
    assert gb.available_backends(architecture) == ["triton", "reference"]


@pytest.mark.parametrize(
    "architecture, backend, padded",
    [
        ("gfx950", "hipblaslt", (32, 48, 256)),
        *((name, "cublaslt", (17, 48, 160)) for name in ("sm_100", "sm_103", "sm_120")),
    ],
)
def test_native_mxfp8(architecture, backend, padded):
    assert gb.explain(17, 48, 160, "mxfp8", device=architecture, backend=backend).padded_shape == padded
    large = gb.explain(4096, 2880, 2880, "mxfp8", device=architecture, prepared=True)
    assert large.backend == backend and "known-answer check" in str(large)
    assert not any(step.startswith("b:") for step in large.describe_steps())


@pytest.mark.parametrize(
    "architecture, recipe, options, title",
    [
        ("sm_89", "tensorwise", {}, "cublaslt (tensorwise)"),
        ("sm_89", "rowwise", {}, "cublaslt (rescaled)"),
        ("sm_89", "mxfp8", {"prepared": True}, "rebase (rescaled)"),
        ("gfx942", "mxfp8", {"prepared": True}, "rebase (rowwise)"),
        ("sm_100", "rowwise", {}, "cublaslt (rescaled)"),
        ("sm_100", "blockwise", {}, "triton (large)"),
        ("gfx942", "rowwise", {}, "hipblaslt (rowwise)"),
        ("gfx942", "rowwise", {"out_dtype": F32}, "hipblaslt (rescaled)"),
        ("gfx942", "rowwise", {"a_dtype": E4M3, "b_dtype": E4M3}, "hipblaslt (rowwise)"),
        ("gfx942", "blockwise", {"a_dtype": E4M3, "b_dtype": E4M3}, "triton (fnuz)"),
        ("gfx950", "tensorwise", {"a_dtype": E5M2, "b_dtype": E5M2}, "hipblaslt (tensorwise)"),
        ("gfx950", "tensorwise", {"b_dtype": E4M3_FNUZ}, "triton (aligned)"),
        ("gfx950", "tensorwise", {"b_dtype": E4M3_FNUZ, "prepared": True}, "hipblaslt (tensorwise)"),
    ],
)
def test_routes_on_other_architectures(architecture, recipe, options, title):
    assert gb.explain(4096, 4096, 4096, recipe, device=architecture, **options).title == title


def test_a_plan_says_why_fnuz_is_slow_and_what_to_do():
    assert "reencode(allow_lossy=True)" in str(plan(4096, 4096, 4096, "rowwise", b_dtype=E4M3_FNUZ))
    assert "reencode" not in str(gb.explain(4096, 4096, 4096, "blockwise", device="gfx942"))


def test_a_layout_that_is_in_doubt_is_not_used_unless_an_overlay_asks(overlay):
    assert "turn its mxfp8 product off" in gb.explain(4096, 4096, 4096, "mxfp8", device="gfx1250").rejected["hipblaslt"]
    overlay(GFX1250_MXFP8.read_text())
    assert gb.explain(4096, 4096, 4096, "mxfp8", device="gfx1250").backend == "hipblaslt"


def test_the_cpu_has_the_reference_alone():
    assert gb.available_backends("cpu") == ["reference"]
    assert gb.explain(4, 4, 4, "mxfp8", device=torch.device("cpu")).backend == "reference"


def test_explaining_a_real_call_sees_its_strides(stand_in):
    a, w = pair(64, 64, 512, "rowwise")
    assert gb.explain_matmul(a, w.T, backend="cublaslt").describe_steps() == []
    awkward = rebuilt(a, relaid(a.data, "offset"))
    assert gb.explain_matmul(awkward, w.T, bias=randn(64), backend="cublaslt").describe_steps() == [
        "a: copy to aligned rows along K, 64 x 512",
        "out: compute in float32 scratch, then add the bias and copy to the output",
    ]


def test_linear_quantises_straight_into_the_padded_layout(stand_in):
    weight = gb.prepare(scaled((256, 1368), "128x128"))
    steps = gb.explain_linear(randn(17, 1368, dtype=BF16), weight, backend="cublaslt").describe_steps()
    assert steps == ["x: quantise to 1x128, straight into the padded layout"]


def test_auto_keeps_activations_wide_where_quantising_gains_nothing(hopper):
    x, weight = randn(512, 256, dtype=BF16, device=hopper), scaled((256, 256), "mxfp8", hopper)
    assert gb.explain_linear(x, weight).describe_steps()[0] == "x: stays wide"


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["rowwise", "128x128"])
def test_auto_quantises_many_rows_and_not_few(hopper, scaling):
    weight = gb.prepare(scaled((28672, 4096), scaling, hopper))
    plans = [gb.explain_linear(randn(m, 4096, dtype=BF16, device=hopper), weight) for m in (1, 4096)]
    assert [found.describe_steps() == ["x: stays wide"] for found in plans] == [True, False]


def test_a_nearly_full_wave_of_the_librarys_tiles_takes_a_whole_one():
    """`linear` took 73 us on its 120 tiles, and 56 on ours."""
    assert gb.explain(332, 5120, 16640, "rowwise", device="H200", prepared=True).backend == "hopper"


def test_bias_and_accumulation_are_fused_and_the_algorithm_is_cached(stand_in):
    a, w = pair(8, 16, 512, "rowwise")
    options = {"bias": randn(16, dtype=BF16), "out": torch.zeros(8, 16), "accumulate": True, "backend": "cublaslt"}
    assert gb.explain_matmul(a, w.T, **options).describe_steps() == []
    before = stand_in["products"], stand_in["heuristics"]
    for _ in range(3):
        gb.matmul(a, w.T, **options)
    assert (stand_in["products"], stand_in["heuristics"]) == (before[0] + 3, before[1] + 1)


@pytest.mark.parametrize(
    "recipe, precision, fast", [("rowwise", "high", 0), ("rowwise", "fast", 1), ("blockwise", "fast", 0)]
)
def test_fast_accumulation_only_on_request(stand_in, recipe, precision, fast):
    a, w = pair(8, 16, 256, recipe)
    before = stand_in["fast_products"]
    gb.matmul(a, w.T, precision=precision, backend="cublaslt")
    assert stand_in["fast_products"] - before == fast


def test_a_library_with_no_kernel_falls_back_aloud_unless_it_was_named(stand_in):
    stand_in["has_no_kernels"] = 1
    a, w = pair(8, 16, 256, "rowwise")
    with pytest.warns(UserWarning, match="passes over cublaslt"):
        assert_product(gb.matmul(a, w.T), a, w.T)
    assert "no safe kernel" in gb.explain_matmul(a, w.T).rejected["cublaslt"]
    with pytest.raises(gb.UnsupportedError, match="no safe kernel"):
        gb.matmul(a, w.T, backend="cublaslt")


_ONE_COLUMN = (
    "targets: {sm_90: {products: {rowwise: {multiples: {n: 1}}}}}, faults: {single_column_with_vector_scales: %s}"
)
# A product, then limits under which its fault's entry keeps it right, then the same without that entry.
_FAULTS = {
    "one column": ((8, 1, 256, "rowwise"), _ONE_COLUMN % "{min_n: 4}", _ONE_COLUMN % "{architectures: []}"),
    "uneven split": ((8, 8, 17 * 128 + 16, "tensorwise"), "", "faults: {algorithm_66_uneven_split_k: {fixed: 13.0.0}}"),
    "unpadded grid": (
        (132, 264, 384, "blockwise"),
        "",
        "targets: {sm_90: {scale_modes: {block_128x128: {layout: compact}}}}",
    ),
}


@pytest.mark.parametrize("name", _FAULTS)
def test_each_silent_fault_is_kept_out_by_its_entry_in_the_limits(stand_in, overlay, name):
    size_and_recipe, with_the_rule, without_the_rule = _FAULTS[name]
    a, w = pair(*size_and_recipe)
    w = rebuilt(w, scale=torch.cat([w.scale, w.scale])[: len(w.scale)])  # keeps a stray read inside the buffer
    overlay(f"libraries: {{cublaslt: {{{with_the_rule}}}}}")
    assert_product(gb.matmul(a, w.T, out_dtype=F32, backend="cublaslt"), a, w.T)
    overlay(f"libraries: {{cublaslt: {{{without_the_rule}}}}}")
    with pytest.raises(AssertionError, match="row error"):
        assert_product(gb.matmul(a, w.T, out_dtype=F32, backend="cublaslt"), a, w.T)


@pytest.mark.parametrize("m, queries", [(8, 1), (9, 3)])
def test_few_rows_get_the_small_workspace(stand_in, overlay, m, queries):
    """With room, the stand-in proposes only a split that is faulty at this K, and so is asked twice more."""
    product = "{tensorwise: {small_workspace: {max_m: 8, bytes: 0}}}"
    overlay(f"libraries: {{cublaslt: {{targets: {{sm_90: {{products: {product}}}}}}}}}")
    a, w = pair(m, 8, 17 * 128 + 16, "tensorwise")
    before = stand_in["heuristics"]
    assert_product(gb.matmul(a, w.T, backend="cublaslt"), a, w.T)
    assert stand_in["heuristics"] - before == queries


def test_caches_are_bounded(stand_in, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_ENTRIES", 3)
    for m in (*range(1, 8), 1):
        a, w = pair(m, 8, 32, "rowwise")
        assert_product(gb.matmul(a, w.T, backend="cublaslt"), a, w.T)
    assert max(len(cache.entries) for cache in cache_module._caches) == 3
