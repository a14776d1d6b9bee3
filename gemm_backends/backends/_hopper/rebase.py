"""The re-basing passes in front of the prefill kernel. See rebase_tokens.cu and rebase_weight.cu."""

import dataclasses
import itertools
from typing import NamedTuple

import torch

from gemm_backends._formats.blocks import ceil_div, next_power_of_2, round_up
from gemm_backends._formats.encodings import E8M0, ENCODINGS
from gemm_backends._runtime import cuda_source
from gemm_backends._runtime.arguments import I64, Place, Struct
from gemm_backends._runtime.launches import GIVEN, Function, Launch, Places, in_scratch
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Operand, Problem
from gemm_backends.backends._hopper import source

CODES = 16  # that a thread takes at once. K must be a multiple.
_WEIGHT_THREADS, _SUMMING_THREADS, _ROW_LANES = 128, 1024, 8
_STRIP, _SPAN = 64, 32 * CODES  # the rows and columns of a CTA that shifts the weight
_MIN_THREADS, _MAX_THREADS = 64, 256  # for the activations
_FEW_ROWS, _LONE_ROWS = 512, 128  # each of the second has an SM to itself


class Scratch(NamedTuple):
    """Where the passes' results begin in one allocation, in bytes. The weight's are empty if it is prepared."""

    x: int
    shared_scales: int
    scales: int
    flags: int
    weight: int
    tops: int
    norms: int
    sums: int
    end: int

    @staticmethod
    def of(problem: Problem) -> "Scratch":
        m, n, k = problem.m, problem.n, round_up(problem.k, rebased.GROUP)
        sizes = [m * k, 4 * m * k // rebased.GROUP, m * k // 32, m]
        of_weight = (n * k, n, 2 * rebased.norm_count(k), 8 * ceil_div(n, _STRIP) * k)
        sizes += [size * (problem.b.norms is None) for size in of_weight]
        return Scratch(0, *itertools.accumulate(round_up(size, 128) for size in sizes))


def tokens(problem: Problem, span: int) -> Operand:
    """The activations afterwards, with scales for every `span` of K: 32, or for rows that have no flag 128."""
    m, k, dtype = problem.m, problem.k, problem.a.data.dtype
    data = rebased.codes_like(Matrix.dense(dtype if dtype in ENCODINGS else torch.float8_e4m3fn, (m, k)))
    scale = Matrix.dense(E8M0 if span == 32 else torch.float32, (m, data.strides[0] // span))
    return Operand(data, scale if span == 32 else dataclasses.replace(scale, strides=(1, m)), (1, span))


def seconds(problem: Problem, device: Device) -> float:
    moved_bytes = problem.a.data.bytes + problem.m * problem.k
    own = device.pass_seconds(moved_bytes)
    return own + rebased.weight_seconds(problem.b, device) + rebased.redo_seconds(problem, device)


def most_ctas(problem: Problem) -> int:
    """Of any launch, unless there are even more rows."""
    return ceil_div(problem.n, _STRIP) * ceil_div(problem.k, _SPAN)


class Passes(NamedTuple):
    """With where their results lie, for the GEMM of the unflagged rows and for that of the flagged ones."""

    launches: list[Launch]
    unflagged: Places
    flagged: Places
    flags: Place


def passes(problem: Problem) -> Passes:
    x, shared_scales, scales, flags, weight, tops, norms, sums, _ = map(in_scratch, Scratch.of(problem))
    if problem.b.norms is None:
        launches = _weight_launches(problem, {"codes": weight, "tops": tops, "norms": norms, "sums": sums})
    else:
        launches, weight, tops, norms = [], GIVEN.b, GIVEN.b_scale, GIVEN.norms
    places: Struct = {"norms": norms, "codes": x, "shared_scales": shared_scales, "shared_stride": I64(problem.m)}
    launches.append(_tokens_launch(problem, places | {"scales_out": scales, "flags": flags}))
    unflagged = GIVEN._replace(a=x, b=weight, a_scale=shared_scales, b_scale=tops)
    given_scales = GIVEN.given_scale if problem.b.given_scale else GIVEN.b_scale
    return Passes(launches, unflagged, GIVEN._replace(a=x, a_scale=scales, b_scale=given_scales), flags)


def _tokens_shape(problem: Problem) -> tuple[int, int]:
    """A CTA's rows and threads. Two rows share the loads of the norms, but a few must be spread over all the SMs."""
    pieces = ceil_div(problem.k, CODES)
    if problem.groups is None and problem.m <= _FEW_ROWS:
        most = (4 if problem.m <= _LONE_ROWS else 2) * _MAX_THREADS  # each further turn along a row takes over 1 us
        return 1, round_up(ceil_div(pieces, ceil_div(pieces, most)), 32)
    return 2, min(max(next_power_of_2(pieces), _MIN_THREADS), _MAX_THREADS)


def _tokens_launch(problem: Problem, places: Struct) -> Launch:
    dtype, m, k = problem.a.data.dtype, problem.m, problem.a.data.shape[1]
    rows, threads = _tokens_shape(problem)
    macros = {
        "E5M2": dtype == torch.float8_e5m2,
        "MAX_SHIFT": rebased.MAX_SHIFT,
        "GROUPED": problem.groups is not None,
        "GATHERS": problem.gathers,
        "THREADS": threads,
        "ROWS": rows,
        "X_WIDE": problem.a.is_wide,
        "X_TYPE": cuda_source.WIDE_TYPES.index(dtype) if problem.a.is_wide else 0,
        "LEAST_SHARED": rebased.SHARED_BYTES[0],
        "MOST_SHARED": rebased.SHARED_BYTES[1],
        "MAX_ROW_LOSS": rebased.MAX_ROW_LOSS,
        "MAX_WEIGHT_LOSS": rebased.MAX_WEIGHT_LOSS,
    }
    arguments = source.pass_members(problem.a, GIVEN.a, GIVEN.a_scale) | {"m": m, "k": k, **places}
    arguments["stack"] = source.stack_struct(problem.b.data, problem.b.norms)
    arguments["rows"] = GIVEN.rows
    function = Function(source.of("rebase_tokens.cu", macros), "rebase_tokens", threads)
    return Launch(function, ceil_div(problem.m, rows), arguments)


def _weight_launches(problem: Problem, places: Struct) -> list[Launch]:
    dtype, (n, k) = problem.b.data.dtype, problem.b.data.shape
    sizes = {"THREADS": _WEIGHT_THREADS, "SUMMING_THREADS": _SUMMING_THREADS, "ROW_LANES": _ROW_LANES, "STRIP": _STRIP}
    code = source.of("rebase_weight.cu", {"E5M2": dtype == torch.float8_e5m2, "MAX_SHIFT": rebased.MAX_SHIFT, **sizes})
    arguments = source.pass_members(problem.b, GIVEN.b, GIVEN.b_scale) | {"n": n, "k": k, **places}
    grids = (
        ("find_tops", _WEIGHT_THREADS, ceil_div(problem.n, _WEIGHT_THREADS // _ROW_LANES)),
        ("shift_weight", _WEIGHT_THREADS, most_ctas(problem)),
        ("sum_columns", _SUMMING_THREADS, ceil_div(problem.k, rebased.GROUP)),
    )
    return [Launch(Function(code, name, threads), ctas, arguments) for name, threads, ctas in grids]
