"""Expands an MXFP4 weight to rowwise FP8 for the prefill kernel. See expand_weight.cu."""

import dataclasses

from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import E4M3
from gemm_backends._runtime.arguments import I64, Struct
from gemm_backends._runtime.launches import GIVEN, Function, Launch, in_scratch
from gemm_backends._spec.device import Device
from gemm_backends._spec.packed import unpacked_operand
from gemm_backends._spec.problem import Matrix, Problem
from gemm_backends.backends._hopper import source
from gemm_backends.backends._hopper.decode_tiles import STAGE_K

AT = GIVEN._replace(b=in_scratch(0), b_scale=GIVEN.row_scale)  # where the `expanded` problem lies
_PIECE = 16  # codes
_THREADS, _EACH = 256, 4


def expanded(problem: Problem) -> Problem:
    data = Matrix.dense(E4M3, (problem.n, problem.k), STAGE_K).stacked(problem.groups)  # in whole lines of the cache
    return dataclasses.replace(problem, b=dataclasses.replace(unpacked_operand(problem.b), data=data, norms=None))


def seconds(problem: Problem, device: Device) -> float:
    cost, moved_bytes = device.costs["hopper.expand"], 1.5 * problem.n * problem.k * problem.routing.busy
    return float(cost.latency_us / 1e6 + moved_bytes / device.rates.bandwidth_gb_s / 1e9 / cost.bandwidth)


def launch(problem: Problem) -> Launch:
    b = problem.b
    assert b.scale and b.row_scale
    macros = {"THREADS": _THREADS, "EACH": _EACH, "GROUPED": problem.kind == "grouped", "E5M2": False}
    arguments: Struct = {
        "data": GIVEN.b,
        "scale": GIVEN.b_scale,
        "row_scale": GIVEN.row_scale,
        "stride_bytes": I64(b.data.bytes_of(b.data.strides[0])),
        "scale_stride": I64(b.scale.strides[0]),
        "row_scale_stride": I64(b.row_scale.strides[0]),
        "row_scale_group_stride": I64(b.row_scale.group_stride),
        "stack": source.stack_struct(b.data, b.scale),
        "n": problem.n,
        "pieces": problem.k // _PIECE,
        "pitch": expanded(problem).b.data.strides[0] // _PIECE,
        "expanded": AT.b,
    }
    function = Function(source.of("expand_weight.cu", macros), "expand_weight", _THREADS)
    ctas = ceil_div(problem.n * problem.k // _PIECE, _THREADS * _EACH) * problem.routing.groups
    return Launch(function, ctas, arguments)
