"""The `hopper` backend's grouped kernels in given tiles, and the guard of a re-based stack."""

import dataclasses
import itertools

import pytest
import torch
from support.groups import assert_grouped, ends, stacked_pair
from support.hopper import some
from support.operands import bits, down_columns, framed, held_bytes, randn, rebuilt
from support.oracle import E8M0, assert_same

import gemm_backends as gb
from gemm_backends._engine.matrices import weight_storage
from gemm_backends._runtime import probe
from gemm_backends._spec.routing import Routing
from gemm_backends.backends._hopper import decode_tiles, prefill_tiles
from gemm_backends.backends._hopper.designs import DESIGNS

BF16, F32 = torch.bfloat16, torch.float32


def check(route, tiles, a, weights, sizes, dtype=BF16):
    """The product in just these tiles, on four multiprocessors, so that each goes through several groups."""
    offsets, (out, is_intact) = ends(sizes, a.device), framed(a.shape[0], weights.shape[1], dtype, a.device)
    plan = gb.explain_grouped_matmul(a, weights.T, offsets, out=out, backend="hopper")
    description = dataclasses.replace(probe.describe(out.device), multiprocessors=4)
    held, _ = weight_storage(weights, True, E8M0, "high")
    kernel = DESIGNS[route].bind(plan.adapted, tiles, description, out.device)
    kernel(a.data, a.scale, held.data, held.scale, None, out, offsets=offsets, **held.named)
    assert_grouped(out, a, weights, offsets)
    assert is_intact()
    return out


@pytest.mark.parametrize(
    "recipe, shape",
    some(
        itertools.product(["rowwise", "blockwise", "mxfp8"], decode_tiles._SHAPES),
        *[("rowwise", (16, 64, 3)), ("blockwise", (128, 128, 1))],
    ),
    ids=str,
)
def test_ragged_groups_in_each_decode_tile(hopper_kernels, recipe, shape):
    """One K laps the ring of stages, and the other is split."""
    sizes = [shape[0] + 1, 0, shape[0], 1]
    for splits, k, tail, dtype in ((1, 1664, 0, BF16), (3, 528, shape[0] + 2, F32)):
        a, weights = stacked_pair(sum(sizes) + tail, 4, shape[1] + 13, k, recipe, hopper_kernels)
        check("decode", decode_tiles.Tiles(*shape, splits), a, weights, sizes, dtype)


@pytest.mark.parametrize(
    "recipe, columns, cluster, dtype",
    some(
        (
            (recipe, columns, cluster, BF16 if columns > 128 else F32)
            for recipe in ("rowwise", "blockwise", "mxfp8")
            for columns, cluster in itertools.product(prefill_tiles.COLUMNS, (1, 2))
        ),
        *[("blockwise", 256, 2, BF16), ("rowwise", 160, 1, BF16), ("rowwise", 128, 2, F32)],
    ),
    ids=str,
)
def test_ragged_groups_in_each_prefill_tile(hopper_kernels, recipe, columns, cluster, dtype):
    """Groups end inside a warp's box, at its edge, and in either block of a cluster."""
    sizes = [5, 0, 272, 135, 1]
    for n in (columns - 8, columns + 8):  # in the first, a block that goes abreast has no columns
        a, weights = stacked_pair(sum(sizes) + 21, 5, n, 272, recipe, hopper_kernels)
        check(
            "prefill",
            prefill_tiles.Tiles(columns, cluster),
            down_columns(a) if cluster > 1 else a,
            weights,
            sizes,
            dtype,
        )


@pytest.mark.parametrize("columns", some([256, 128], 128))
def test_ragged_last_rows_abreast_in_several_columns_with_one_flagged(hopper_kernels, columns):
    sizes = [259, 100, 130]
    a, weights = stacked_pair(sum(sizes) + 2, 3, 2 * columns + 8, 272, "mxfp8", hopper_kernels)
    bits(a.scale)[257, ::4] = 160
    bits(weights.data)[0, :, torch.arange(272) % 128 < 32] = 0
    check("rebased", prefill_tiles.Tiles(columns, 2), a, gb.prepare(weights), sizes)


@pytest.mark.parametrize("rows", [[], [2], [3], [130], [131], [259], [262]], ids=str)
def test_ragged_rows_are_guarded_by_their_own_weight(hopper_kernels, rows):
    """A huge block wipes out its neighbours. That matters to one weight, whose zeros it meets, and not to the next."""
    sizes = [3, 257, 3]
    a, weights = stacked_pair(sum(sizes) + 2, 3, 72, 272, "mxfp8", hopper_kernels)
    huge = torch.arange(272) % 128 < 32
    for row in rows:
        bits(a.scale)[row, ::4] = 160
        bits(weights.data)[(row >= 3) + (row >= 260), :, huge] = 0
    prepared = gb.prepare(weights)
    assert prepared._prepared.holding == "rebased"
    check("rebased", prefill_tiles.Tiles(128, 1), a, prepared, sizes)


@pytest.mark.parametrize("lay_out", [rebuilt, down_columns])
def test_huge_scales_past_a_group_leave_its_bits_alone(hopper_kernels, lay_out):
    a, weights = stacked_pair(40, 2, 72, 272, ("1x128", "rowwise"), hopper_kernels)
    a = lay_out(a)
    before = check("prefill", prefill_tiles.Tiles(128, 1), a, weights, [5, 4], F32)
    a.scale[9:] = 1e30
    assert torch.equal(check("prefill", prefill_tiles.Tiles(128, 1), a, weights, [5, 4], F32), before)


def test_a_rebased_stack_reads_back_exactly_within_its_memory(hopper_kernels):
    x = randn(3, 40, 512, device=hopper_kernels)
    x[:, ::7, 32:64] /= 64
    x[:, ::7, 40] = 1.125 * 2**-19  # which the shift takes among the subnormals, where it is rounded
    weights = gb.quantize(x, "mxfp8")
    prepared = gb.prepare(weights)
    assert prepared._prepared.holding == "rebased" and len(prepared._stored.changes.places) > 0
    assert_same(bits(prepared.data), bits(weights.data))
    assert_same(bits(prepared.scale), bits(weights.scale))
    for index in (0, 2, -2, slice(1, 3), slice(2, 2), slice(3, 3), (1, slice(8, 40))):
        for whole, wanted in ((prepared, weights), (prepared.T, weights.T)):
            assert_same(bits(whole[index].data), bits(wanted.data)[index])
    assert prepared[1].data.untyped_storage().nbytes() == 40 * 512
    assert held_bytes(prepared) <= 1.1 * (weights.data.nbytes + weights.scale.nbytes)
    a, offsets = gb.quantize(randn(9, 512, device=hopper_kernels), "mxfp8"), ends([2, 3, 4], hopper_kernels)
    result = gb.grouped_matmul(a, prepared.T, offsets, precision="exact", out_dtype=F32, backend="hopper")
    assert_grouped(result, a, weights, offsets, precision="exact")


def test_one_harmed_weight_keeps_its_stack_as_it_was(hopper_kernels):
    _, weights = stacked_pair(1, 3, 72, 272, "mxfp8", hopper_kernels)
    bits(weights.scale)[2, :, 0] = 80
    prepared = gb.prepare(weights)
    assert prepared._prepared.holding != "rebased"
    assert_same(bits(prepared.data), bits(weights.data))


def test_a_launch_allows_for_the_most_m_tiles_that_any_offsets_make():
    for m, groups, height in itertools.product(range(1, 10), range(1, 5), (1, 2, 4)):
        cuts = itertools.combinations_with_replacement(range(m + 1), groups - 1)
        most = max(sum(-((start - end) // height) for start, end in itertools.pairwise([0, *cut, m])) for cut in cuts)
        assert Routing(m, groups).most_m_tiles(height) == most
