"""The `hopper` backend's prefill kernel in each of its shapes, alone and after re-basing."""

import dataclasses
import itertools

import pytest
import torch
from support.chains import assert_chain_repeats
from support.hopper import some
from support.operands import bits, down_columns, framed, pair, poison, randn, rebuilt, relaid
from support.oracle import E4M3, E5M2, E8M0, assert_product, assert_same, quantise

import gemm_backends as gb
from gemm_backends._engine.matrices import weight_storage
from gemm_backends._runtime import probe
from gemm_backends._spec.rows import without_rows
from gemm_backends.backends._hopper.backend import HopperBackend, _tiles
from gemm_backends.backends._hopper.designs import DESIGNS
from gemm_backends.backends._hopper.prefill_tiles import COLUMNS, FURTHER_SHAPES, Tiles

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
KINDS = {"rowwise": "rowwise", "blockwise": "blockwise", "1x128": ("1x128", "1x128"), "mxfp8": "mxfp8"}


def run_tiles(route, tiles, a, w, out, bias=None, accumulate=False):
    """The product in just these tiles, on four multiprocessors, so that each goes through several."""
    plan = gb.explain_matmul(a, w.T, bias=bias, out=out, accumulate=accumulate, backend="hopper")
    description = dataclasses.replace(probe.describe(out.device), multiprocessors=4)
    held, _ = weight_storage(w, True, E8M0, "high")
    kernel = DESIGNS[route].bind(plan.adapted, tiles, description, out.device)
    kernel(a.data, a.scale, held.data, held.scale, bias, out, **held.named)
    return out


@pytest.mark.parametrize(
    "shape, kind",
    some(
        itertools.product([*((128, columns) for columns in COLUMNS), *FURTHER_SHAPES], KINDS),
        ((64, 128), "blockwise"),
        ((128, 144), "blockwise"),
        ((192, 80), "rowwise"),
        ((192, 112), "1x128"),
    ),
    ids=str,
)
def test_ragged_edges_of_every_tile(hopper_kernels, shape, kind):
    """Three tiles down, so that half of a cluster has no rows. One K laps the ring of stages, and one does not."""
    rows, columns = shape
    for cluster, across, k, extra, dtype in ((2, 1, 1168, 8, BF16), (2, 2, 656, 8, BF16), (1, 1, 144, 13, F32)):
        m, n = 2 * rows + 3, 2 * columns + extra
        a, w = pair(m, n, k, KINDS[kind], hopper_kernels)
        a = down_columns(a) if cluster > 1 else a
        bias, (out, is_intact) = randn(n, device=hopper_kernels), framed(m, n, dtype, hopper_kernels)
        assert_product(run_tiles("prefill", Tiles(columns, cluster, rows, 1, across), a, w, out, bias), a, w.T, bias)
        assert is_intact()


@pytest.mark.parametrize(
    "shape, kind",
    some(
        itertools.product([(64, 128), (128, 64), (128, 176), (192, 128)], KINDS),
        ((128, 64), "blockwise"),
        ((192, 128), "mxfp8"),
    ),
    ids=str,
)
def test_ragged_splits_of_k(hopper_kernels, shape, kind):
    """The bias is added once. A block of the activations spans two stages, and so the end of some splits."""
    (rows, columns), scalings = shape, ((1, 256), "128x128") if kind == "blockwise" else KINDS[kind]
    for split_k, k in ((2, 2704), (3, 784), (4, 400)):
        m, n = rows + 35, columns + 24
        a, w = pair(m, n, k, scalings, hopper_kernels)
        bias, (out, is_intact) = randn(n, device=hopper_kernels), framed(m, n, BF16, hopper_kernels)
        assert_product(run_tiles("prefill", Tiles(columns, 1, rows, split_k), a, w, out, bias), a, w.T, bias)
        assert is_intact()


_SPLIT = Tiles(96, 1, 192, 2)


@pytest.mark.parametrize(
    "tiles, weight",
    some(
        itertools.product((Tiles(256, 2), _SPLIT, Tiles(128, 1, 64)), ("128x128", (32, 256), "tensorwise")),
        (_SPLIT, (32, 256)),
    ),
    ids=str,
)
def test_ragged_columns_of_scales_at_any_place(hopper_kernels, tiles, weight):
    for extra, offset, gap in ((0, 0, 0), (-1, 0, 0), (1, 3, 0), (34, 1, 3)):
        a, w = pair(tiles.rows + extra, 136, 640, ("1x128", weight), hopper_kernels)
        out, is_intact = framed(a.shape[0], 136, BF16, hopper_kernels)
        assert_product(run_tiles("prefill", tiles, down_columns(a, offset, gap), w, out), a, w.T)
        assert is_intact()


def test_scales_that_are_broadcast_along_k_share_no_recorded_launch(hopper_kernels):
    a, w = pair(64, 136, 400, "blockwise", hopper_kernels)
    broadcast = rebuilt(a, scale=a.scale[:, :1].contiguous().expand(64, 4))
    problems = (gb.explain_matmul(each, w.T, backend="hopper").adapted for each in (down_columns(a), broadcast))
    assert len(set(map(without_rows, problems))) == 2


@pytest.mark.parametrize("tiles", some([Tiles(256, 2), Tiles(128, 1, 64)], Tiles(256, 2)), ids=str)
def test_ragged_waves_of_long_tiles(hopper_kernels, tiles):
    """Their CTAs wait for each other, and some have fewer tiles than others."""
    a, w = pair(9, 4 * tiles.columns + 8, 8208, "blockwise", hopper_kernels)
    out, is_intact = framed(9, w.shape[0], BF16, hopper_kernels)
    assert_product(run_tiles("prefill", tiles, a, w, out), a, w.T)
    assert is_intact()


@pytest.mark.gpu
def test_long_products_on_two_streams_keep_their_bits(hopper_kernels):
    """Both launches count their waves in the same memory."""
    a, w = pair(4100, 4224, 8192, "blockwise", hopper_kernels)
    wanted, results = gb.matmul(a, w.T, backend="hopper"), []
    assert_product(wanted[::67], rebuilt(a, a.data[::67], a.scale[::67]), w.T)
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 8:
        with torch.cuda.stream(stream):
            results.append(gb.matmul(a, w.T, backend="hopper"))
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted) for result in results)


@pytest.mark.parametrize(
    "tiles", some([Tiles(256, 2), Tiles(96, 1, 192, 2)], Tiles(256, 2), Tiles(96, 1, 192, 2)), ids=str
)
@pytest.mark.parametrize("dtypes", some([(E4M3, E4M3), (E5M2, E5M2)], (E4M3, E4M3)), ids=str)
def test_ragged_huge_activations_meet_a_tiny_rowwise_weight(hopper_kernels, tiles, dtypes):
    """Row 5's only huge block meets zeros, so that its result is all from blocks 2^200 times smaller."""
    a, w = pair(40, 136, 400, ("1x128", "rowwise"), hopper_kernels, dtypes)
    a.scale[3] *= 2.0**120
    a.scale[5] *= 2.0**-80
    a.scale[5, 1], bits(w.data)[:, 128:256] = 2.0**119, 0
    w.scale.mul_(2.0**-12)
    bias = randn(136, device=hopper_kernels) * 2.0**-100
    out = run_tiles("prefill", tiles, a, w, framed(40, 136, F32, hopper_kernels)[0], bias)
    assert out.isfinite().all()
    assert_product(out, a, w.T, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_ragged_outputs_of_every_type(hopper, dtype, accumulate):
    a, w = pair(150, 264, 272, "blockwise", hopper, (E5M2, E4M3))
    before = randn(150, 264, dtype=dtype, device=hopper)
    for out in (before.clone(), relaid(before, "transposed")):
        run_tiles("prefill", Tiles(160, 2), a, w, out, accumulate=accumulate)
        assert_product(out, a, w.T, before if accumulate else None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "blocks", [((128, 128), (1, 128)), ((1, 256), (-1, -1)), ((-1, -1), (32, 128)), ((4, 64), (128, 96))], ids=str
)
def test_ragged_blocks_of_other_sizes(hopper, blocks):
    a, w = pair(140, 600, 784, blocks, hopper)
    a = rebuilt(a, scale=relaid(a.scale, "transposed"))
    assert_product(run_tiles("prefill", Tiles(192, 2), a, w, framed(140, 600, BF16, hopper)[0]), a, w.T)


@pytest.mark.gpu
@pytest.mark.parametrize("height, columns", [(100, 160), (28, 224), (24, 192), (56, 224), (40, 160)])
def test_weight_blocks_whose_height_is_no_power_of_two(hopper, height, columns):
    a, w = pair(20, 600, 384, ("1x128", (height, 128)), hopper)
    assert_product(run_tiles("prefill", Tiles(columns, 1), a, w, framed(20, 600, BF16, hopper)[0]), a, w.T)


def test_a_tuned_choice_of_columns_and_cluster_names_the_tile_of_128_rows(hopper_kernels):
    """As in the tuning files of release 0.1.0."""
    a, w = pair(140, 136, 144, "rowwise", hopper_kernels)
    out, backend = poison((140, 136), torch.empty(0, device=hopper_kernels)), HopperBackend()
    problem, description = gb.explain_matmul(a, w.T, out=out, backend="hopper").adapted, probe.describe(out.device)
    route = next(route for route in backend.routes(problem, description) if route.name == "prefill")
    for columns, cluster in itertools.product((256, 224, 192, 160, 128), (1, 2)):
        tuned = dataclasses.replace(route, choice=(columns, cluster))
        assert _tiles(tuned, problem, description) == (columns, cluster, 128, 1, 1)
    backend.bind(tuned, problem, description, out.device)(a.data, a.scale, w.data, w.scale, None, out)
    assert_product(out, a, w.T)


@pytest.mark.gpu
def test_tiles_are_dealt_out_once_across_several_stripes(hopper):
    a, w = pair(4500, 300, 128, "rowwise", hopper)
    for cluster in (1, 2):
        out = torch.zeros(4500, 300, device=hopper)
        assert_product(run_tiles("prefill", Tiles(160, cluster), a, w, out, accumulate=True), a, w.T)


def with_harmed_rows(m, n, k, rows, device):
    """In `rows`, a huge block meets zeros in the weight, and sharing its scale would wipe out its neighbours."""
    a, w = pair(m, n, k, "mxfp8", device)
    bits(a.scale)[rows, ::4] = 160
    bits(w.data)[:, torch.arange(k) % 128 < 32] = 0
    return a, w


@pytest.mark.parametrize(
    "tiles",
    some(
        [
            Tiles(256, 2),
            Tiles(224, 1),
            Tiles(160, 2),
            Tiles(128, 1, 64),
            Tiles(128, 2, 192),
            Tiles(96, 1, 192, 3),
            Tiles(128, 2, 128, 1, 2),
        ],
        Tiles(96, 1, 192, 3),
        Tiles(128, 2, 128, 1, 2),
    ),
    ids=str,
)
@pytest.mark.parametrize("rows", some([[], [0], [127, 256], [640, 642]], [127, 256]), ids=str)
def test_ragged_rows_are_each_computed_once_whichever_are_flagged(hopper_kernels, tiles, rows):
    a, w = with_harmed_rows(643, 264, 400, rows, hopper_kernels)
    prepared, before = gb.prepare(w), randn(643, 264, device=hopper_kernels)
    assert prepared._prepared.holding == "rebased"
    assert_product(run_tiles("rebased", tiles, a, prepared, before.clone(), accumulate=True), a, w.T, before)
    out, is_intact = framed(643, 264, BF16, hopper_kernels)
    assert_product(run_tiles("rebased", tiles, a, w, out), a, w.T)
    assert is_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("k", [144, 4368, 16400])
def test_ragged_wide_input_is_quantised_as_quantize_would(hopper, prefer, dtype, k):
    """An identity weight shows every value. Rows with a huge block are flagged, and so come out as plain MXFP8."""
    prefer("rebased")
    x = randn(9, k, dtype=dtype, device=hopper)
    x[:, ::128], x[1, 32:64], x[2, 40], x[3, 40], x[4, 40] = 3e4, 0, 448, 450, torch.finfo(dtype).tiny / 4
    x[5, 70], x[6, 70] = torch.inf, torch.nan
    eye = torch.eye(k, device=hopper) * (torch.arange(k, device=hopper) % 128 >= 32)
    w = gb.quantize(eye, "mxfp8")
    options = {"activations": "mxfp8", "out_dtype": F32, "backend": "hopper"}
    assert "in the kernel that re-bases it" in str(gb.explain_linear(x, w, **options))
    codes, scales = quantise(x, (1, 32), E4M3, E8M0)
    a = gb.ScaledTensor(codes.view(E4M3).to(hopper), scales.float().to(E8M0).to(hopper), "mxfp8")
    assert_same(gb.linear(x, w, **options), (a.dequantize(torch.float64) @ eye.double()).float())

    x, w = randn(9, k, dtype=dtype, device=hopper), gb.prepare(pair(1, 72, k, "mxfp8", hopper)[1])
    apart = gb.matmul(gb.quantize(x, "mxfp8"), w.T, out_dtype=F32, backend="hopper")
    assert_same(gb.linear(x, w, **options), apart)


@pytest.mark.gpu
@pytest.mark.parametrize("harmed", [False, True])
def test_a_chain_of_rebased_layers_gives_the_same_bits_every_time(hopper, prefer, harmed):
    """Each kernel may start before the one that writes its input, or still reads its scratch memory, has ended."""
    prefer("rebased")
    weight, start = randn(1024, 1024, device=hopper) / 32, randn(1500, 1024, dtype=BF16, device=hopper)
    bias = torch.zeros(1024, device=hopper)
    if harmed:
        weight[:, ::128], bias[::128] = 0, 1e5
    weight = gb.prepare(gb.quantize(weight, "mxfp8"))
    assert_chain_repeats(lambda x: gb.linear(x, weight, bias, activations="mxfp8", backend="hopper"), start)


@pytest.mark.gpu
def test_a_graph_follows_flags_that_change_between_replays(hopper, prefer):
    prefer("rebased")
    a, w = with_harmed_rows(700, 520, 512, [], hopper)
    prepared, harmless, graph = gb.prepare(w), bits(a.scale).clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gb.matmul(a, prepared.T, backend="hopper")
    for rows in ([], [699], [], [0, 300], []):
        bits(a.scale).copy_(harmless)[rows, ::4] = 160
        result.fill_(torch.nan)
        graph.replay()
        assert_product(result, a, w.T)
