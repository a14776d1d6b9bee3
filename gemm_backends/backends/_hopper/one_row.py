"""Compiles one_row.cu for a problem, describes the problem to it, and says how long it should take."""

from gemm_backends._formats.blocks import ceil_div
from gemm_backends._runtime.arguments import I64, Struct
from gemm_backends._runtime.cuda_source import WIDE_TYPES
from gemm_backends._runtime.launches import GIVEN, Function, Launch
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper import row_pair, source
from gemm_backends.backends._hopper.row_pair import Tiles

_MOST_LANES = 128


def applies(problem: Problem) -> bool:
    is_one_row = (problem.kind, problem.m) == ("dense", 1) and problem.a.is_wide and problem.a.scale is None
    return is_one_row and not problem.accumulate and row_pair.can_read(problem.b, problem.k)


def ranked(problem: Problem, device: Device) -> list[tuple[float, Tiles]]:
    """More lanes keep more loads under way where there are few rows."""
    pieces = problem.k // row_pair.piece(problem.b)
    fewest = row_pair.busy_lanes(pieces)
    options = {
        Tiles.of(pieces, lanes, most, _MOST_LANES)
        for lanes in (fewest, 2 * fewest, 4 * fewest)
        if lanes == fewest or lanes <= pieces
        for most in (2, 4)
    }
    return sorted((_microseconds(problem, tiles, pieces, device) / 1e6, tiles) for tiles in options)


def _microseconds(problem: Problem, tiles: Tiles, pieces: int, device: Device) -> float:
    """docs/calibration.md names the terms."""
    cost, threads = device.costs["hopper.one_row"], ceil_div(problem.n, 2) * tiles.lanes
    batches, waves = (
        ceil_div(pieces, tiles.lanes * tiles.batch),
        ceil_div(threads, device.multiprocessors * tiles.threads_per_sm),
    )
    latency = waves * (cost.wave_us + batches * (cost.batch_us + cost.load_us * tiles.batch))
    memory = problem.operand_bytes / device.rates.bandwidth_gb_s / 1e3 / cost.bandwidth
    return float(cost.launch_us + (memory**cost.overlap + latency**cost.overlap) ** (1 / cost.overlap))


def launch(problem: Problem, tiles: Tiles) -> Launch:
    b, bias, given = problem.b, problem.bias, rebased.as_given(problem.b)
    assert b.scale is not None
    macros = row_pair.macros(problem.a.data, problem.k, b, tiles)
    macros |= {"GATE": source.gate_macro(problem.epilogue.gate), "REFILLABLE": b.given_scale is not None}
    if b.given_scale:
        macros["BLOCK_K"] = given.block[1]
    arguments: Struct = {
        "x": GIVEN.a,
        "w": GIVEN.b,
        "scale": GIVEN.b_scale,
        "flag": GIVEN.flag,
        "given_scale": GIVEN.given_scale,
        "w_stride": I64(b.data.strides[0]),
        "scale_stride": I64(scale_walk(b, 1).row_stride * b.scale.dtype.itemsize),
        "given_scale_stride": I64(scale_walk(given, 1).row_stride),
        "out": GIVEN.out,
        "bias": GIVEN.bias,
        "out_stride": I64(problem.out.strides[1]),
        "bias_stride": I64(bias.strides[1] if bias else 0),
        "out_type": WIDE_TYPES.index(problem.out.dtype),
        "bias_type": WIDE_TYPES.index(bias.dtype) if bias else 0,
        "n": problem.n,
        "gain": float(problem.gain),
    }
    function = Function(source.of("one_row.cu", macros), "one_row", tiles.threads)
    return Launch(function, ceil_div(ceil_div(problem.n, 2), tiles.threads // tiles.lanes), arguments)
