"""Four-bit operands as FP8 ones of the same values, which is how a route with no four-bit kernel sees them."""

from dataclasses import replace

import torch

from gemm_backends._formats.blocks import SCALINGS
from gemm_backends._formats.encodings import E4M3, E8M0
from gemm_backends._spec.problem import Matrix, Operand, Problem

_MOST_TEMPORARY_BYTES = 2**30


def is_too_large_to_unpack(operand: Operand) -> bool:
    """A stack of experts may take gigabytes in FP8. A route that streams it is then preferred, however much slower."""
    return 2 * operand.data.bytes > _MOST_TEMPORARY_BYTES


def unpacked_operand(operand: Operand) -> Operand:
    """Every E2M1 value is an e4m3 one. NVFP4's two levels of scales become one in float32, and MXFP4's stay.

    With a `row_scale` they are shifted into the codes.
    """
    if not operand.is_packed:
        return operand
    data, scale = operand.data, operand.scale
    codes = Matrix.dense(E4M3, data.shape).stacked(data.groups)
    if operand.row_scale:
        return Operand(codes, replace(operand.row_scale, dtype=E8M0), SCALINGS["rowwise"], operand.norms)
    if scale and operand.global_scale:
        scale = Matrix.dense(torch.float32, scale.shape).stacked(data.groups)
    return Operand(codes, scale, operand.block)


def unpacked(problem: Problem) -> Problem:
    return replace(problem, a=unpacked_operand(problem.a), b=unpacked_operand(problem.b))
