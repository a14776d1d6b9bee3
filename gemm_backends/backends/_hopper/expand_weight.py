"""Expands an MXFP4 weight to rowwise FP8 for the prefill kernel. See expand_weight.cu."""

import dataclasses

from gemm_backends._formats.blocks import ceil_div
from gemm_backends._runtime.arguments import I64, Struct
from gemm_backends._runtime.launches import GIVEN, Function, Launch, in_scratch
from gemm_backends._spec.device import Device
from gemm_backends._spec.packed import unpacked_operand
from gemm_backends._spec.problem import Problem
from gemm_backends.backends._hopper import source

AT = GIVEN._replace(b=in_scratch(0), b_scale=GIVEN.row_scale)  # where the `expanded` problem lies
PIECE = 16  # codes
_THREADS, _EACH = 256, 4


def expanded(problem: Problem) -> Problem:
    data = dataclasses.replace(problem.b.data, shape=(problem.n, problem.k))
    weight = unpacked_operand(dataclasses.replace(problem.b, data=data, norms=None))
    return dataclasses.replace(problem, b=weight)


def seconds(problem: Problem, device: Device) -> float:
    cost, moved_bytes = device.costs["hopper.expand"], 1.5 * problem.n * problem.k * problem.routing.busy
    return float(cost.latency_us / 1e6 + moved_bytes / device.rates.bandwidth_gb_s / 1e9 / cost.bandwidth)


def cta_count(problem: Problem) -> int:
    return ceil_div(problem.n * problem.k // PIECE, _THREADS * _EACH) * problem.routing.groups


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
        "pieces": problem.k // PIECE,
        "expanded": AT.b,
    }
    function = Function(source.of("expand_weight.cu", macros), "expand_weight", _THREADS)
    return Launch(function, cta_count(problem), arguments)
