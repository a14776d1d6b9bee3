"""The `hopper` backend's decode kernel in each of its shapes, and the compilation of all its kernels."""

import dataclasses
import importlib.util
import itertools
import re
import subprocess

import pytest
import torch
from support import cuda_emulator
from support.chains import assert_chain_repeats
from support.operands import bits, pair, poison, randn, rebuilt, relaid
from support.oracle import E4M3, E5M2, E8M0, RECIPES, assert_product

import gemm_backends as gb
from gemm_backends._casts import quantize_rows
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.format import FORMATS
from gemm_backends._runtime import cuda_source, nvrtc, probe
from gemm_backends._runtime.launches import GIVEN
from gemm_backends._spec.expert_layer import ExpertLayer
from gemm_backends.backends import Matrix, Operand
from gemm_backends.backends._hopper import (
    decode,
    decode_tiles,
    few_tokens,
    one_row,
    packed_tiles,
    prefill_tiles,
    rebase,
    widen_tokens,
)
from gemm_backends.backends._hopper.decode_tiles import Tiles
from gemm_backends.backends._hopper.designs import DESIGNS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def run_tiles(route, tiles, x, w, bias=None, dtype=F32):
    """The product of a scaled or a wide `x`, in just these tiles."""
    out = poison((x.shape[0], w.shape[0]), torch.empty(0, dtype=dtype, device=w.device))
    options = {"bias": bias, "out": out, "backend": "hopper"}
    wide = isinstance(x, torch.Tensor)
    plan = gb.explain_linear(x, w, activations="none", **options) if wide else gb.explain_matmul(x, w.T, **options)
    assert plan.describe_steps() == ["x: stays wide"] * wide
    kernel = DESIGNS[route].bind(plan.adapted, tiles, probe.describe(out.device), out.device)
    kernel(*((x, None) if wide else (x.data, x.scale)), w.data, w.scale, bias, out)
    return out


def aligned(tensor):
    """With rows that start at multiples of 16 bytes, and NaN between them."""
    rows, k = tensor.shape
    data = poison((rows, k + 16 - k % 16), tensor.data)[:, :k]
    bits(data).copy_(bits(tensor.data))
    return rebuilt(tensor, data)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", decode_tiles._SHAPES, ids=str)
@pytest.mark.parametrize(
    "kind", [*itertools.product(["rowwise", "blockwise", "mxfp8"], ["fp8", "wide"]), ("mxfp8", "widened")], ids="-".join
)
def test_ragged_edges_of_every_tile_and_split(hopper, shape, kind):
    """The longest K laps the ring of stages, and has MXFP8 scales in whole words. An even N is stored in fours."""
    name, form = kind
    for splits, k, extra, dtype in ((1, 3584, 13, F32), (3, 1104, 12, BF16), (8, 1040, 13, F32), (2, 512, 4, F16)):
        m, n = shape[0] + 3, shape[1] + extra
        a, w = pair(m, n, k, name, hopper)
        x, bias = randn(m, k, dtype=BF16, device=hopper) if form == "wide" else a, randn(n, device=hopper)
        out = run_tiles("widened" if form == "widened" else "decode", Tiles(*shape, splits), x, w, bias, dtype)
        assert_product(out, x, w.T, bias, precision="high" if form == "fp8" else "exact")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_ragged_edges_of_the_long_tile(hopper_kernels, recipe):
    """It has more tokens than there are threads to load their scales. K laps the ring of stages."""
    for splits, m, n, k, dtype in ((1, 288, 141, 1040, F32), (2, 257, 132, 528, BF16), (3, 275, 77, 400, F16)):
        (a, w), bias = pair(m, n, k, recipe, hopper_kernels), randn(n, device=hopper_kernels)
        assert_product(run_tiles("decode", Tiles(*decode_tiles.LONG_SHAPE, splits), a, w, bias, dtype), a, w.T, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [Tiles(32, 64, 2, 1), Tiles(128, 128, 1, 2)], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_ragged_widened_tokens_with_scales_that_cannot_be_folded(hopper, tiles, dtype):
    """Stages that fold and stages that do not follow one another, in every order, round the ring."""
    a, w = (aligned(side) for side in pair(37, 72, 4091, "mxfp8", hopper, (dtype, E4M3)))
    shifts = torch.tensor([0] * 24 + [56, 57, 58, 66, 70, 90, 93, 100, 119]).repeat(4)[torch.randperm(132)[:128]]
    shifts = (shifts * (torch.randint(2, (128,)) * 2 - 1)).to(hopper)
    bits(a.scale).copy_(bits(a.scale) + shifts)
    bits(w.scale).copy_(bits(w.scale) - shifts)
    bits(a.data)[5], bits(a.scale)[5] = 0, 0  # as the quantiser leaves a row of zeros
    bits(a.data)[6, :32], bits(a.scale)[6, 0] = 0, 255
    bits(a.data)[7, -1], bits(a.scale)[8, -1] = 0x7F, 255
    for x in (a, rebuilt(a, scale=relaid(a.scale, "transposed"))):
        out = run_tiles("widened", tiles, x, w)
        assert_product(out, x, w.T, precision="exact")
        assert out[6:9].isnan().all() and not out[5].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "blocks",
    [((1, 128), (1, 32)), ((1, 32), (128, 128)), ((-1, -1), (8, 96)), ((4, 64), (1, -1)), ((1, 32), (1, -1))],
    ids=str,
)
def test_ragged_blocks_of_other_sizes_by_either_route(hopper, blocks):
    a, w = pair(45, 200, 1200, blocks, hopper, scale_dtype=E8M0)
    for route, precision in (("decode", "high"), ("widened", "exact")):
        assert_product(run_tiles(route, Tiles(64, 64, 2, 2), a, w), a, w.T, precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("byte", [0, 8, 16, 31, 32, 223, 224, 239, 247, 255])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_scales_at_the_edge_of_what_folds_into_bf16(hopper, byte, dtype):
    _, w = pair(1, 72, 512, "mxfp8", hopper, (dtype, dtype))
    x = randn(40, 512, dtype=BF16, device=hopper)
    # One block of every finite code, under the extreme scale, with activations that make it the largest term.
    bits(w.data)[:, 160:192] = torch.arange(72 * 32, device=hopper).view(72, 32) % (0x7F if dtype == E4M3 else 0x7C)
    bits(w.data)[:36, 160:192] %= 8
    bits(w.scale)[:, 5] = byte
    x[:, 160:192] *= 2.0 ** (100 if byte < 127 else -100)
    bits(w.scale)[:, [*range(5), *range(6, 16)]] = 70
    for rows in (slice(36), slice(36, 72)):
        result = gb.linear(x, w[rows], activations="none", out_dtype=torch.float32, backend="hopper")
        assert_product(result, x, w[rows].T, precision="exact")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, activations, backend",
    [
        *((name, "none", "hopper") for name in RECIPES),
        *((name, RECIPES[name][0], backend) for name in ("rowwise", "blockwise") for backend in ("hopper", "cublaslt")),
    ],
)
def test_a_chain_of_layers_gives_the_same_bits_every_time(hopper, name, activations, backend):
    """Each kernel may start before the one that writes its input, or still reads its output's memory, has ended."""
    weight = gb.prepare(gb.quantize(randn(2048, 2048, device=hopper) / 2048**0.5, RECIPES[name][1]))
    start = randn(16, 2048, dtype=BF16, device=hopper)
    assert_chain_repeats(lambda x: gb.linear(x, weight, activations=activations, backend=backend), start)


@pytest.mark.gpu
def test_a_chain_of_widened_products_gives_the_same_bits_every_time(hopper):
    """Each reuses the scratch memory that the one before may still be reading."""
    pairs = [pair(128, 1024, 2048, "mxfp8", hopper) for _ in range(8)]

    def chain():
        return [gb.matmul(a, w.T, precision="exact", backend="hopper") for a, w in pairs]

    wanted, graph = chain(), torch.cuda.CUDAGraph()
    for result, (a, w) in zip(wanted, pairs, strict=True):
        assert_product(result, a, w.T, precision="exact")
    with torch.cuda.graph(graph):
        results = chain()
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, results, wanted))


def test_any_m_needs_only_a_few_compilations():
    device = probe.describe("sm_90")
    problems = (gb.explain(m, 4096, 7168, "mxfp8", device="sm_90").problem for m in range(1, 129))
    assert len({decode.launch(p, decode_tiles.ranked(p, device)[0][1], GIVEN).source for p in problems}) <= 6


def disassembled(launch, folder, need):
    need(importlib.util.find_spec("triton"), "Triton, for its nvdisasm")
    from triton import knobs

    (folder / "cubin").write_bytes(nvrtc.cubin(launch.source))
    command = [knobs.nvidia.nvdisasm.path, "-c", "--no-dataflow", folder / "cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def launches_of(route, problem, tiles):
    return DESIGNS[route].launches(problem, tiles, probe.describe("sm_90"))


def refillable(problem):
    """With a re-based weight that a layer holds."""
    given_scale = Matrix.dense(torch.uint8, (problem.n, problem.k // 32))
    return dataclasses.replace(problem, b=dataclasses.replace(problem.b, given_scale=given_scale))


@pytest.mark.parametrize("kind", range(9))
@pytest.mark.parametrize("shape", decode_tiles._SHAPES, ids=str)
def test_each_shape_compiles_with_its_wgmmas_overlapped(kernel_cache, need, thorough, shape, kind):
    """Where ptxas cannot follow a kernel's asynchronous wgmmas, it silently waits for each in turn."""
    thorough((list(decode_tiles._SHAPES).index(shape) - kind) % 4)
    options = {"device": "sm_90", "backend": "hopper"}
    mxfp8, rowwise, blockwise = (
        gb.explain(128, 256, 512, recipe, a_dtype=a, b_dtype=b, **options).problem
        for recipe, a, b in (("mxfp8", E4M3, E4M3), ("rowwise", E4M3, E5M2), ("blockwise", E5M2, E4M3))
    )
    wide = (
        dataclasses.replace(problem, a=Operand(Matrix.dense(dtype, (128, 512)), None, (1, -1)))
        for problem, dtype in ((mxfp8, BF16), (blockwise, F16))
    )
    prepared = gb.explain(128, 256, 512, "mxfp8", prepared=True, **options).problem
    grouped = gb.explain(128, 256, 512, "blockwise", groups=4, **options).problem
    problem = (mxfp8, prepared, grouped, widen_tokens.widened(mxfp8), rowwise, blockwise, *wide, refillable(prepared))[
        kind
    ]
    launch = decode.launch(problem, Tiles(*shape, 1), GIVEN)
    code = disassembled(launch, kernel_cache, need)
    stages = int(re.search(r"#define STAGES (\d+)", launch.source.defines)[1])
    assert stages >= 4 and code.count("gsb0, 0x0") < code.count("GMMA."), launch.source.defines
    assert problem is not grouped or "STL" not in code, "registers spill"


def test_the_long_tile_compiles_with_its_wgmmas_overlapped_and_no_spills(kernel_cache, need):
    problem = gb.explain(288, 256, 512, "rowwise", device="sm_90", backend="hopper").problem
    code = disassembled(decode.launch(problem, Tiles(*decode_tiles.LONG_SHAPE, 1), GIVEN), kernel_cache, need)
    assert code.count("gsb0, 0x0") < code.count("GMMA.") and "STL" not in code


@pytest.mark.parametrize("columns, cluster", [(256, 2), (224, 1), (128, 2)])
def test_the_prefill_kernel_compiles_with_its_wgmmas_overlapped(kernel_cache, need, thorough, columns, cluster):
    thorough(columns != 256)

    def problem(recipe, **options):
        return gb.explain(512, 512, 512, recipe, device="sm_90", backend="hopper", **options).problem

    tiles = prefill_tiles.Tiles(columns, cluster)
    added = problem(("1x128", "1x128"), a_dtype=E5M2, out_dtype=F32).with_epilogue(accumulate=True)
    whole = (
        problem("rowwise"),
        problem("blockwise"),
        problem(("1x128", "rowwise")),
        added,
        problem("blockwise", groups=4),
    )
    rebased = (problem("mxfp8"), problem("mxfp8", groups=4, prepared=True), refillable(problem("mxfp8", prepared=True)))
    for route, each in (*(("prefill", each) for each in whole), *(("rebased", each) for each in rebased)):
        code = disassembled(launches_of(route, each, tiles)[-1], kernel_cache, need)
        between_waits = [run.count("GMMA.") for run in code.split("gsb0, 0x0")[:-1]]
        # Flagged rows wait for each wgmma by design: 4 steps of K in each piece.
        pieces = columns // tiles.width(each) if tiles.is_stacked(each) else 2
        assert set(between_waits) - {1} == {4} and between_waits.count(1) == 4 * pieces * (route == "rebased")
        assert sum(between_waits) == code.count("GMMA.")
        assert "STL" not in code or each is added, "registers spill"


@pytest.mark.parametrize("route, name", [("packed", "nvfp4"), ("packed", "mxfp4"), ("packed_fp8", "mxfp4")])
@pytest.mark.parametrize("shape", packed_tiles.SHAPES, ids=str)
def test_the_packed_kernel_compiles_with_its_wgmmas_overlapped(kernel_cache, need, thorough, shape, route, name):
    thorough(packed_tiles.SHAPES.index(shape) != {"packed": 0, "packed_fp8": len(packed_tiles.SHAPES) - 1}[route])
    plan = gb.explain(512, 512, 512, ("rowwise", name), device="sm_90", prepared=True)
    problem = dataclasses.replace(plan.packed or plan.problem, a=Operand(Matrix.dense(BF16, (512, 512)), None, (1, -1)))
    code = disassembled(launches_of(route, problem, packed_tiles.Tiles(*shape, 1))[-1], kernel_cache, need)
    assert code.count("GMMA.") == 4 * code.count("gsb0, 0x0") and not re.search(r"LDG\S*CONSTANT", code)
    assert "LDL" not in code[code.index("GMMA.") : code.rindex("GMMA.")], "registers spill in the mainloop"


@pytest.mark.parametrize("shape", [(128, 64, 1), (128, 176, 2), (192, 128, 1), (64, 128, 1)], ids=str)
def test_dense_prefill_tiles_keep_their_registers_and_read_nothing_early(kernel_cache, need, thorough, shape):
    """They wait for the kernel in front only once they have found their tile, and the emulator cannot see that."""
    need(importlib.util.find_spec("triton"), "Triton, for its nvdisasm")
    from support.machine_code import loop_spills

    rows, columns, cluster = shape
    thorough(rows == 64 or cluster == 2)
    for route, recipe in (("prefill", "rowwise"), ("prefill", "blockwise"), ("rebased", "mxfp8")):
        problem = gb.explain(512, 512, 512, recipe, device="sm_90", backend="hopper", prepared=True).problem
        tiles = prefill_tiles.Tiles(columns, cluster, rows)
        code = disassembled(launches_of(route, problem, tiles)[-1], kernel_cache, need)
        assert {run.count("GMMA.") for run in code.split("gsb0, 0x0")[:-1]} <= {1, 4} and not loop_spills(code)
        before, *roles = re.split(r"USETMAXREG", code)
        for part in (before, *(role.split("ACQBULK")[0] for role in roles)):
            assert not re.search(r"\bLDG|UTMALDG", part)
        assert len(roles) == 2 and not re.search(r"LDG\S*CONSTANT", code)


def test_grouped_kernels_read_no_offset_before_the_kernel_in_front_has_ended(kernel_cache, need):
    """The emulator runs one launch at a time, so it cannot see this. A load of constant data may be moved anywhere."""
    problem = gb.explain(512, 512, 512, "blockwise", device="sm_90", backend="hopper", groups=4).problem
    mxfp8 = gb.explain(512, 512, 512, "mxfp8", device="sm_90", backend="hopper", groups=4, prepared=True).problem
    for launch in (
        *launches_of("decode", problem, Tiles(16, 64, 3, 1)),
        *launches_of("prefill", problem, prefill_tiles.Tiles(256, 2)),
        *launches_of("rebased", mxfp8, prefill_tiles.Tiles(128, 2)),
    ):
        before, after = disassembled(launch, kernel_cache, need).split("ACQBULK", 1)
        assert not re.search(r"\bLDG?\.E(?!\.STRONG\.GPU)", before), "only a guess that passes the L1 cache by"
        assert "LDG.E" in after and not re.search(r"LDG\S*CONSTANT", after)


def test_the_fused_kernel_and_those_for_a_few_tokens_compile(kernel_cache, need):
    gate_up, down = (gb.explain(512, n, 512, "blockwise", device="sm_90", groups=4).problem for n in (1024, 512))
    scales, form = Matrix.dense(F32, (512, 4)), FORMATS["1x128"]
    fused = gate_up.with_epilogue(gate="silu", out_format=form, out_scale=scales)
    fused = dataclasses.replace(fused, out=Matrix.dense(E4M3, (512, 512)), gathers=True)
    code = disassembled(launches_of("prefill", fused, prefill_tiles.Tiles(256, 2))[0], kernel_cache, need)
    assert code.count("GMMA.") == 4 * code.count("gsb0, 0x0") and "STL" not in code
    stack = gb.explain(512, 1024, 512, "mxfp8", device="sm_90", groups=4, prepared=True).problem
    rebased = dataclasses.replace(stack.with_epilogue(gate="silu", out_format=form, out_scale=scales), out=fused.out)
    code = disassembled(launches_of("rebased", rebased, prefill_tiles.Tiles(256, 2))[-1], kernel_cache, need)
    assert "STL" not in code and "WARPSYNC" not in code, "the compiler has lost sight of whole warps"
    x, ids, weights = Matrix.dense(BF16, (1, 512)), Matrix.dense(torch.int32, (1, 2)), Matrix.dense(F32, (1, 2))
    layer = ExpertLayer(x, gate_up.b, down.b, ids, weights, None, None, x, 512, "gelu")
    before, after = disassembled(few_tokens.both_launches(layer)[0], kernel_cache, need).split("ACQBULK", 1)
    assert not re.search(r"\bLDG?\.E|PREEXIT", before) and "PREEXIT" in after, "`down` relies on this one's wait"


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_the_passes_compile(kernel_cache, dtype):
    problem = gb.explain(8, 8, 4096, "mxfp8", device="sm_90", a_dtype=dtype, b_dtype=dtype).problem
    grouped = gb.explain(8, 8, 4096, "mxfp8", device="sm_90", a_dtype=dtype, groups=4, prepared=True).problem
    wide = dataclasses.replace(
        problem, a=Operand(Matrix.dense(BF16 if dtype == E4M3 else F32, (8, 4096)), None, (1, -1))
    )
    rebasing = (launch for each in (problem, grouped, wide) for launch in rebase.passes(each).launches)
    for launch in (widen_tokens.launch(problem)[0], *rebasing):
        assert nvrtc.cubin(launch.source).startswith(b"\x7fELF")


def test_each_header_compiles_alone(kernel_cache):
    """With the macros of a kernel that uses it."""
    problem = refillable(gb.explain(512, 512, 512, "mxfp8", device="sm_90", prepared=True).problem)
    passes, gemm = launches_of("rebased", problem, prefill_tiles.Tiles(128, 2))
    plan = gb.explain(1, 512, 512, ("rowwise", "nvfp4"), device="sm_90", prepared=True)
    row = dataclasses.replace(plan.packed or plan.problem, a=Operand(Matrix.dense(BF16, (1, 512)), None, (1, -1)))
    packed = launches_of("packed", row, packed_tiles.Tiles(16, 256, 1, 1))[-1]
    users = {"prefill": gemm, "rebase": passes, "codes": passes, "packed": packed, "e2m1": packed}
    users["row"] = one_row.launch(row, one_row.ranked(row, probe.describe("sm_90"))[0][1])
    other = decode.launch(problem, Tiles(16, 64, 3, 1), GIVEN)
    headers = [name for name in cuda_source.includable(other.source.file.parent) if name.endswith(".cuh")]
    assert {"hopper.cuh", "groups.cuh"} < set(headers)
    for name in headers:
        source = users.get(re.split("[_.]", name)[0], other).function.source
        alone = source._replace(file=source.file.with_name(name))
        assert nvrtc.cubin(alone).startswith(b"\x7fELF")
        cuda_emulator.check_syntax(alone)


@pytest.mark.parametrize("block, k, dtype", [((1, 128), 256, F16), ((1, -1), 1024, BF16), ((1, -1), 32768, BF16)])
def test_the_quantiser_reads_nothing_before_the_kernel_in_front_has_ended(kernel_cache, need, block, k, dtype):
    x, scales = Matrix.dense(dtype, (4, k)), Matrix.dense(F32, (4, k // 128))
    launch = quantize_rows.launch(Quantisation(block, E4M3, F32), x, scales, False)
    before, after = disassembled(launch, kernel_cache, need).split("ACQBULK", 1)
    assert not re.search(r"\b(LD|ST)G?\.E", before) and "LDG.E" in after and not re.search(r"LDG\S*CONSTANT", after)
