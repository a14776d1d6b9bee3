"""What a kernel that runs `mainloop.accumulate` is told of its operands and arithmetic."""

from typing import NamedTuple

import triton.language as tl

from gemm_backends._casts.codec import codec_of
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Operand, Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._triton import tiles
from gemm_backends.backends._triton.tiles import GemmTiles

_MASKED_ROWS = 64  # a taller tile has no registers to spare for its masks


class Form(NamedTuple):
    """What the kernel knows of an operand when it is compiled."""

    right: bool  # it is the dot's second operand
    along_k: bool  # its codes lie side by side that way. If not, clamping rows would hide that those are neighbours
    masked: bool  # rows past its end are not loaded. Otherwise they repeat the last, which takes fewer instructions
    block_k: int
    shared: bool  # a panel's rows have the same scales
    in_loop: bool  # its scales meet each dot, and not the finished accumulator
    mantissa: int
    fnuz: bool
    hardware: bool


def loop_constants(problem: Problem, tile: GemmTiles, device: Device) -> tuple[object, ...]:
    """A_FORM, B_FORM, DOT, FLOAT32_DOT, ACC_MODE, AHEAD, SCALE_STAGES and INDEX, the type of offsets."""
    mode = tiles.accumulation_mode(problem, tile, device)
    ahead = mode == "scaled" and tile.scales_ahead
    return (
        *_forms(problem, tile, mode, device),
        None if tile.dot in ("float8", "scaled") else getattr(tl, tile.dot),
        "ieee" if problem.precision == "exact" or tile.dot != "float32" else device.facts.float32_dot,
        *(mode, ahead, tile.stages if mode in ("scaled", "hardware") and not ahead else None),
        tl.int64 if tile.long_offsets or tiles.has_long_offsets(problem) else tl.int32,
    )


def strides_of(operand: Operand) -> tuple[int, ...]:
    """Those of its codes, the rows of a block, and the strides of its scales."""
    walk = scale_walk(operand, 1)
    return (
        *operand.data.strides,
        *((1, 0) if tiles.has_one_row_of_scales(operand) else (walk.block_rows, walk.row_stride)),
        walk.k_stride,
    )


def _forms(problem: Problem, tile: GemmTiles, mode: str, device: Device) -> tuple[Form, Form]:
    a, b, in_hardware = problem.a, problem.b, mode == "hardware"
    # A group's tiles start at any row, and are often part empty.
    scattered = problem.gathers or problem.groups is not None
    a_shared = tiles.has_one_row_of_scales(a) if scattered else scale_walk(a, tile.panel[0]).shared
    # Either scale alone could take an accumulator out of a range that the two together keep it in.
    in_loop = mode in ("hardware", "scaled", "folded")

    def form(side: Operand, right: bool, sparse: bool, shared: bool) -> Form:
        along_k = side.data.strides[1] == 1
        how = (right, along_k, sparse or not along_k, scale_walk(side, 1).block_k, shared and not in_hardware)
        return Form(*how, in_loop and side.scale is not None, *codec_of(side.data.dtype, device))

    return (
        form(a, tile.swap, tile.swap or (scattered and tile.m <= _MASKED_ROWS), a_shared),
        form(b, not tile.swap, False, tiles.shares_weight_scales(problem, tile)),
    )
