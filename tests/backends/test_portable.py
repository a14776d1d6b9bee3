"""The portable GEMM's tiles, split-K, `dot_scaled` and re-basing."""

import pytest
import torch
from support.fused import assert_fused, expected
from support.groups import assert_grouped, ends, stacked_pair
from support.operands import pair, randn, rebuilt
from support.oracle import E4M3, E5M2, E8M0, assert_product

import gemm_backends as gb
from gemm_backends._engine import registry
from gemm_backends._runtime import probe

TRITON = {"backend": "triton"}
# Each is 64 x 128, unless it says otherwise.
TILES = {
    "panels of tokens": "panels: [2, 1]",
    "panels of weights": "panels: [1, 2], scales_ahead: true",
    "four panels, swapped": "panels: [2, 2], swap: true",
    "unrolled": "unroll: 2, scales_ahead: true",
    "split": "split_fill: 1000",
}


@pytest.fixture
def only(any_gpu, overlay):
    """Makes one entry the device's whole list."""

    def use(keys):
        architecture, entry = probe.describe(any_gpu).architecture, f"m: 64, n: 128, warps: 4, stages: 2, {keys}"
        lists = f"tiles: {{own: {{source: assumed, entries: [{{{entry}}}]}}}}"
        overlay(f"{lists}\narchitectures: {{{architecture}: {{tiles: own, scales_mxfp8: false}}}}")
        return any_gpu

    return use


def tile_of(plan, device):
    return registry.backends()["triton"].portable(plan.route, plan.adapted, probe.describe(device)).tile


@pytest.mark.parametrize("name", TILES)
def test_each_way_to_cut_a_tile(only, name):
    device, k = only(TILES[name]), 1168 if name == "split" else 400
    (a, w), bias = pair(70, 256, k, "blockwise", device), randn(256, device=device)
    tile = tile_of(gb.explain_matmul(a, w.T, **TRITON), device)
    assert (tile.m, tile.n, tile.splits) == (64, 128, 2 if name == "split" else 1)

    before = randn(70, 256, device=device)
    out = gb.matmul(a, w.T, bias=bias, out=before.clone(), accumulate=True, **TRITON)
    assert_product(out, a, w.T, bias, before)
    result = gb.linear(a, w, bias, gate="gpt_oss", out_scaling="mxfp8", **TRITON)
    assert_fused(result, *expected(a, w, bias, "gpt_oss"), "mxfp8")

    (a, w), offsets = stacked_pair(80, 3, 72, k, "rowwise", device), ends([67, 0, 9], device)
    assert_grouped(gb.grouped_matmul(a, w.T, offsets, **TRITON), a, w, offsets)


def test_a_gate_whose_halves_cut_a_block_of_scales(only):
    a, w = pair(5, 2 * 72, 256, "blockwise", only("panels: [1, 2]"))
    assert_fused(gb.linear(a, w, gate="silu", out_dtype=torch.float32, **TRITON), *expected(a, w, None, "silu"))


def test_splits_are_added_in_their_order(only):
    """In float32, 2^24 + 1 is 2^24. So only the orders that keep the ones between the large shares give zero."""
    device, left, right = only(TILES["split"]), torch.zeros(2, 4, 512), torch.zeros(16, 4, 512)
    left[:, [0, 3], :256], right[:, 0, :256], right[:, 3, :256] = 256, 256, -256
    left[:, 1:3, 0], right[:, 1:3, 0] = 1, 1
    one = torch.ones((), device=device)
    a, w = (gb.ScaledTensor(each.flatten(1).to(device, E4M3), one, "tensorwise") for each in (left, right))
    assert tile_of(gb.explain_matmul(a, w.T, **TRITON), device).splits == 4
    assert not gb.matmul(a, w.T, out_dtype=torch.float32, **TRITON).any()


@pytest.mark.gpu
def test_split_k_gives_the_same_bits_on_every_run(need):
    need(torch.cuda.is_available(), "a GPU")
    a, w = pair(16, 1024, 7168, "blockwise", "cuda")
    assert tile_of(gb.explain_matmul(a, w.T, **TRITON), "cuda").splits > 1
    first, *others = (gb.matmul(a, w.T, out_dtype=torch.float32, **TRITON) for _ in range(50))
    assert_product(first, a, w.T)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("card", ["MI300X", "B200", "RTX 4090"])
def test_the_first_use_check_fills_the_pipeline_of_every_split(card):
    plan = gb.explain(16, 4096, 7168, "blockwise", device=card, backend="triton")
    small = registry.backends()["triton"].portable(plan.route, plan.adapted, probe.describe(card)).miniature()
    assert small.tile.splits > 1 and small.problem.k / small.tile.splits > small.tile.k * small.tile.stages


def test_bad_offsets_give_nan_when_k_is_split(only):
    device = only(TILES["split"])
    a, w = stacked_pair(6, 2, 16, 1024, "rowwise", device)
    assert tile_of(gb.explain_grouped_matmul(a, w.T, ends([2, 3], device), **TRITON), device).splits == 2
    assert gb.grouped_matmul(a, w.T, ends([4, -1], device), **TRITON).isnan().all()


@pytest.mark.parametrize("architecture", ["gfx950", "sm_100"])
def test_mx_tensor_cores_are_given_the_scales(emulate, overlay, architecture):
    emulate(architecture, fresh=False)
    overlay(f"architectures: {{{architecture}: {{mixes_since_triton: null}}}}")
    a, w = pair(5, 20, 176, "mxfp8", dtypes=(E5M2, E4M3))
    scale = a.scale.view(torch.uint8).clone()
    scale[3, -1] = 255
    a = rebuilt(a, scale=scale.view(E8M0))
    assert tile_of(gb.explain_matmul(a, w.T, **TRITON), "cpu").dot == "scaled"
    assert tile_of(gb.explain_matmul(a, w.T, precision="exact", **TRITON), "cpu").dot == "float16"
    assert_product(gb.matmul(a, w.T, **TRITON), a, w.T)


@pytest.fixture
def rebasing(only, overlay, monkeypatch):
    """A device on which even a tiny product is re-based."""
    device = only("")
    if not probe.describe(device).facts.multiplies:
        pytest.skip("needs FP8 tensor cores")
    monkeypatch.setattr("gemm_backends.backends._triton.rebasing.seconds_around", lambda *_: -1.0)
    return device


def harmful(x, weight, row):
    """The row's largest block meets zeros, so its result rests on what re-basing would flush away."""
    x[row, :32] *= 2.0**30
    weight[..., :32] = 0


@pytest.mark.parametrize("prepared", [False, True])
def test_a_row_that_rebasing_would_harm_is_multiplied_as_given(rebasing, prepared):
    x, weight, bias = randn(70, 1024, device=rebasing), randn(64, 1024, device=rebasing), randn(64, device=rebasing)
    harmful(x, weight, 66)
    a, w = gb.quantize(x, "mxfp8"), gb.quantize(weight, "mxfp8")
    held = gb.prepare(w) if prepared else w
    plan = gb.explain_matmul(a, held.T, **TRITON)
    assert plan.route.name == "rebased" and (plan.adapted.b.norms is not None) == prepared
    assert gb.explain_matmul(a, held.T, precision="exact", **TRITON).route.name != "rebased"
    assert_product(gb.matmul(a, held.T, bias=bias, **TRITON), a, w.T, bias)
    result = gb.linear(a, held, bias, gate="silu", out_scaling="mxfp8", **TRITON)
    assert_fused(result, *expected(a, w, bias, "silu"), "mxfp8")


def test_each_group_is_guarded_by_its_own_weight(rebasing):
    x, weights, offsets = (
        randn(9, 1024, device=rebasing),
        randn(3, 64, 1024, device=rebasing),
        ends([3, 0, 5], rebasing),
    )
    harmful(x, weights[2], 3)
    a, w = gb.quantize(x, "mxfp8"), gb.quantize(weights, "mxfp8")
    held = gb.prepare(w).T
    assert gb.explain_grouped_matmul(a, held, offsets, **TRITON).route.name == "rebased"
    assert gb.explain_grouped_matmul(a, w.T, offsets, **TRITON).route.name == "aligned"
    assert_grouped(gb.grouped_matmul(a, held, offsets, **TRITON), a, w, offsets)
    assert gb.grouped_matmul(a, held, ends([3, 9, 5], rebasing), **TRITON).isnan().all()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("m: 48, n: 64, warps: 4, stages: 2", r"tiles.ada.entries.0.m: is 48; wanted one of \[16, 32"),
        ("m: 16, n: 64, warps: 4, stages: 2, panels: [2, 1]", "panels of fewer than 16 rows"),
        ("m: 16, n: 64, warps: 4, stages: 2, options: {waves: 2}", "waves_per_eu"),
        ("m: 16, n: 64, warps: 4, stages: 2, options: {kpack: 2}", r"0.options: is 'kpack'; wanted one of \['maxnreg"),
    ],
)
def test_a_bad_tile_is_refused_by_name(overlay, entry, message):
    with pytest.raises(gb.LimitsError, match=message):
        overlay(f"tiles: {{ada: {{entries: [{{{entry}}}]}}}}")
        probe.describe("sm_89")


def test_a_product_that_no_entry_serves_still_runs(only):
    a, w = pair(20, 40, 160, "blockwise", only("max_rows: 1"))
    assert tile_of(gb.explain_matmul(a, w.T, **TRITON), a.device).n == 64
    assert_product(gb.matmul(a, w.T, **TRITON), a, w.T)
