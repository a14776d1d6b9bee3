"""The guard itself: which rows the re-basing passes flag, and what the others have lost, apart from any product."""

import random

import pytest
import torch
from support.operands import randn
from support.oracle import E4M3, E8M0, assert_product, values

import gemm_backends as gb
from gemm_backends._runtime import launches, probe
from gemm_backends.backends._hopper import rebase as cuda_passes

PROMISED = 2e-3


def portable(a, w):
    from gemm_backends._casts import rebase

    problem, device = gb.explain_matmul(a, w.T).problem, probe.describe(a.device)
    codes, tops, norms = rebase.bind_weight(problem.b, device)(w.data, w.scale)
    x, shared = torch.empty_like(a.data), torch.empty(len(a.data), device=a.device)
    flags = rebase.rebase_activations(problem.a, device, a.data, a.scale, norms, x, shared)
    return flags.bool(), gb.ScaledTensor(x, shared, "rowwise"), gb.ScaledTensor(codes, tops, "rowwise")


def on_hopper(a, w):
    """For a K that is a multiple of 128."""
    problem = gb.explain_matmul(a, w.T).problem
    (m, k), n, at = a.shape, problem.n, cuda_passes.Scratch.of(problem)
    scratch = torch.empty(at.end, dtype=torch.uint8, device=a.device)
    operands, unused = (t.data_ptr() for t in (a.data, w.data, a.scale, w.scale)), [0] * (len(launches.GIVEN) - 4)
    stream = torch.cuda.current_stream().cuda_stream if a.data.is_cuda else 0
    run = launches.load(cuda_passes.passes(problem).launches, a.device)
    run((*operands, *unused, scratch.data_ptr()), stream)

    def part(start, rows, row_bytes, dtype):
        return scratch[start : start + rows * row_bytes].view(rows, row_bytes).view(dtype)

    return (
        scratch[at.flags :][:m].bool(),
        gb.ScaledTensor(part(at.x, m, k, E4M3), part(at.shared_scales, k // 128, 4 * m, torch.float32).T, "1x128"),
        gb.ScaledTensor(part(at.weight, n, k, E4M3), part(at.tops, n, 1, E8M0), "rowwise"),
    )


@pytest.fixture(params=["rebase", "hopper"])
def guard(request, any_gpu, prefer, emulate):
    """A function from two operands to each row's flag, and its error if it were multiplied as re-based."""
    if (request.param, any_gpu) == ("hopper", "cpu"):
        emulate("sm_90", fresh=False, cuda=True)
    if request.param not in gb.available_backends(any_gpu):
        pytest.skip("needs sm_90")
    prefer("rebased")

    def run(a, w):
        flags, *rebased = (on_hopper if request.param == "hopper" else portable)(a, w)
        x, weight, new_x, new_weight = map(values, (a, w, *rebased))
        wanted = x @ weight.T
        size = torch.maximum(wanted.norm(dim=1), (x.square() @ weight.square().sum(0)).sqrt())
        return flags, ((new_x @ new_weight.T - wanted).norm(dim=1) / size).nan_to_num(0)

    run.device, run.backend = any_gpu, request.param
    return run


@pytest.mark.parametrize("kind", ["normal", "outliers", "sparse", "tiny", "rows of zeros"])
def test_ordinary_data_raise_no_flag(guard, kind):
    x, weight = randn(10, 1152), randn(70, 1152)
    if kind == "outliers":
        x[:, ::200] *= 1000
    elif kind == "sparse":
        x, weight = x.relu() * (torch.arange(1152) % 96 < 32), weight * (torch.rand(1152) < 0.5)
    elif kind == "tiny":
        x *= 1e-12
    elif kind == "rows of zeros":
        x[3], weight[4] = 0, 0
    flags, errors = guard(*(gb.quantize(t.to(guard.device), "mxfp8", dtype=E4M3) for t in (x, weight)))
    assert not flags.any() and errors.max() < 1e-3


def test_only_the_harmed_rows_are_flagged(guard):
    x, weight = randn(12, 256), randn(40, 256)
    x[4:6, :32], weight[:, :32] = 1e6, 0
    flags, _ = guard(*(gb.quantize(t.to(guard.device), "mxfp8", dtype=E4M3) for t in (x, weight)))
    assert flags.nonzero().flatten().tolist() == [4, 5]


@pytest.mark.parametrize("heavy, is_harmed", [(1, False), (32, False), (64, True)])
def test_small_losses_all_along_a_row_add_up(guard, heavy, is_harmed):
    """192 values lose 2^-10 each, beside 2880 of 128: that is 2.7e-5 of the norm, times their `heavy` columns."""
    place = torch.arange(4096)
    is_top, is_lost = place % 128 < 32, place % 16 == 0
    codes, scales = torch.where(is_lost, 2.0**-9, 256).to(E4M3), (126 + is_top[::32]).to(torch.uint8)
    a = gb.ScaledTensor(codes.repeat(2, 1), scales.repeat(2, 1), "mxfp8").to(guard.device)
    weight = torch.where(is_lost, float(heavy), 1).mul(~is_top).repeat(16, 1)
    flags, _ = guard(a, gb.quantize(weight.to(guard.device), "mxfp8", dtype=E4M3))
    assert flags.tolist() == [is_harmed] * 2


# What the search varies. Few distinct codes make roundings add up, and a weight of rank one keeps them in step.
KNOBS = {
    "k": (128, 256, 512),
    "palette": (1, 2, 3, 5, 64),
    "largest_code": (0x20, 0x40, 0x60, 0x7E),
    "signed": (False, True),
    "rank_one": (False, True),
    "hidden": (0, 6, 12, 30),  # the weight is smaller by this exponent where the activations are large
    "weight_shift": (0, 0, 4, 9, 14),
    "seed": range(1000),
}


def adversary(device, k, palette, largest_code, signed, rank_one, hidden, weight_shift, seed):
    """Each pair of rows has its small blocks one step further below its large ones, so that some lie at the limit."""
    generator = torch.Generator().manual_seed(seed)

    def draw(high, *shape):
        return torch.randint(high, shape, generator=generator)

    def codes(rows):
        choices = (1 + draw(largest_code, palette)) | draw(1 + signed, palette) << 7
        return choices[draw(palette, rows, k)].to(torch.uint8)

    large = torch.arange(k // 32) % 4 == 0
    x_scale = torch.where(large, 127, 127 - torch.arange(40)[:, None] // 2)
    w_codes, w_scale = codes(1).repeat(24, 1) if rank_one else codes(24), 127 - weight_shift * draw(2, 24, k // 32)
    if hidden:  # through the codes, so that the weight itself loses nothing by it
        w_codes[:, large.repeat_interleave(32)] = 0 if hidden == 30 else 1 + (12 - hidden) * 4
    sides = ((codes(40), x_scale), (w_codes, w_scale))
    return (
        gb.ScaledTensor(data.view(E4M3).to(device), scale.to(device, torch.uint8), "mxfp8") for data, scale in sides
    )


def test_a_seeded_search_finds_no_input_that_slips_past(guard):
    """Climbs towards the largest error in a row with no flag."""
    draw, on_gpu = random.Random(0), guard.device == "cuda"
    best, worst = {name: draw.choice(options) for name, options in KNOBS.items()}, 0.0
    for trial in range(600 if on_gpu else 24):
        knobs = best | {name: draw.choice(KNOBS[name]) for name in draw.sample(list(KNOBS), 8 if trial % 2 else 2)}
        a, w = adversary(guard.device, **knobs)
        flags, errors = guard(a, w)
        if (error := float(torch.where(flags, 0, errors).max())) > worst:
            best, worst = knobs, error
        if on_gpu:  # with the card's own error for outliers
            assert_product(gb.matmul(a, w.T, out_dtype=torch.float32, backend=guard.backend), a, w.T, tolerance=8e-3)
    print(f"the worst row with no flag lost {worst:.1e}, at {best}")
    assert PROMISED / 20 < worst < PROMISED  # the first shows that the search comes close
