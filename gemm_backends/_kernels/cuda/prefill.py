"""Compiles prefill.cu for a problem, and describes the problem to it."""

import struct

import torch

from gemm_backends._blocks import WHOLE
from gemm_backends._device import Device
from gemm_backends._kernels.cuda import source
from gemm_backends._kernels.cuda.decode_tiles import STAGE_K, scale_step
from gemm_backends._kernels.cuda.launches import Function, Launch, Place, Places
from gemm_backends._kernels.cuda.prefill_tiles import ROWS, Rows, Tiles, is_aligned, sends_boxes
from gemm_backends._problem import Problem

FLAG_ROWS = 2
_FILES = ("groups.cuh", "prefill_shared.cuh", "prefill_fetch.cuh", "prefill_multiply.cuh", "prefill.cu")
_THREADS, _SHARED_BYTES = 384, 227 * 1024
_BOX_ROWS = 16
_BOXES_BYTES, _FINISHING_BYTES = 8 * _BOX_ROWS * 128, 2592  # in the kernel's `Shared`, with their barriers


def _step(problem: Problem) -> int:
    step = scale_step(problem)
    assert step is not None  # or no route was offered
    return STAGE_K if step == WHOLE else step


def function(problem: Problem, tiles: Tiles, rows: Rows) -> Function:
    """M never changes it, and N only through the output's alignment or a single block of weight rows."""
    a, b, out, step, span = problem.a, problem.b, problem.out, _step(problem), tiles.span(problem, rows)
    scale_bytes = 4 * STAGE_K // step * (ROWS + (tiles.columns if span == 1 else 16))
    room = _SHARED_BYTES - _BOXES_BYTES * sends_boxes(problem) - _FINISHING_BYTES
    constants = {
        "GROUPED": problem.groups is not None,
        "WIDTH": tiles.width,
        "CLUSTER": tiles.cluster,
        "STAGES": room // (STAGE_K * (ROWS + tiles.columns) + scale_bytes + 16),
        "SHARED_BYTES": _SHARED_BYTES,
        "ROWS": rows,
        "FLAG_ROWS": FLAG_ROWS,
        "ALONG_K": scale_step(problem) != WHOLE,
        "SCALE_STEP": step,
        "W_SPAN": span,
        "OUT_TYPE": source.WIDE_TYPES.index(out.dtype),
        "IN_BOXES": sends_boxes(problem),
        "IN_PAIRS": is_aligned(out) and out.dtype == torch.float32,
        "ACCUMULATE": problem.accumulate,
    }
    for name, operand in (("X", a), ("W", b)):
        constants[f"{name}_STEPS"] = source.steps_per_block(operand, step)
        constants[f"{name}_E8M0"] = operand.has_e8m0_scales
        constants[f"{name}_PACKED"] = source.is_packed(operand, problem.k)
    product = source.mma(tiles.width, a.data.dtype, b.data.dtype, in_registers=False)
    return Function(source.assemble(constants, product, *_FILES), "prefill", _THREADS, _SHARED_BYTES)


def launch(problem: Problem, tiles: Tiles, rows: Rows, device: Device, at: Places, flags: Place | None) -> Launch:
    """The operands' addresses and row strides must be multiples of 16 bytes. `Rows.ALL` needs no `flags`."""
    out, bias, sends = problem.out, problem.bias, sends_boxes(problem)
    boxes = [
        (problem.m, problem.k, problem.a.data.strides[0], ROWS),
        (source.tall_rows(problem.b.data), problem.k, problem.b.data.strides[0], tiles.columns // tiles.cluster),
        (problem.m, problem.n * out.dtype.itemsize, out.strides[0] * out.dtype.itemsize, _BOX_ROWS),
    ]
    constants = b"" if flags else struct.pack("P", 0)
    constants += b"".join(source.scales_struct(operand, _step(problem)) for operand in (problem.a, problem.b))
    constants += struct.pack(
        "3q4if4x",
        *(*out.strides, bias.strides[1] if bias else 0, problem.m, problem.n, problem.k),
        *(source.WIDE_TYPES.index(bias.dtype) if bias else 0, problem.gain),
    )
    constants += source.stack_struct(problem.b)
    blocks = tiles.clusters(problem, device) * tiles.cluster
    mapped = (at.a, at.b, at.out)[: 2 + sends]
    places = (*mapped, at.a_scale, at.b_scale, at.bias, at.out, *([flags] if flags else []))
    return Launch(function(problem, tiles, rows), blocks, places, constants, tiles.cluster, boxes[: len(mapped)])
