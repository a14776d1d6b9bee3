"""The GEMM for large FP8 operands, on devices that load whole tiles by TMA, through tensor descriptors.

A CTA has two accumulators, side by side, which take turns with one set of registers for each K step's partial result.
That keeps a thread within 128 registers, so two CTAs share an SM, and one multiplies while the other promotes.
Under a gate, one accumulator holds gate columns and the other their up columns.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gemm_backends._casts.codec import scale_value
from gemm_backends._casts.finish_triton import gated
from gemm_backends._casts.grid import block_of, span, tiles_along
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._accumulator import epilogue, outer, promoted, row_scales, scale_total, swizzle
from gemm_backends.backends._triton.tiles import GemmTiles, accumulation_mode, large_weight_walk


@triton.jit
def _add_step(
    acc: tl.tensor, left: tl.tensor, right: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, ACC_MODE: tl.constexpr
) -> tl.tensor:
    if ACC_MODE == "scaled":
        a_scale, b_scale = outer(a_scale, b_scale)
        acc += tl.dot(left, right) * (a_scale * b_scale)
    elif ACC_MODE == "promoted":
        acc += promoted(tl.dot(left, right))
    else:
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1] if ACC_MODE == "compiler" else None)
    return acc


@jit_kernel
def large_gemm_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    out_m_stride: tl.tensor,
    out_n_stride: tl.tensor,
    bias_stride: tl.tensor,
    a_block_rows: tl.tensor,
    a_scale_row_stride: tl.tensor,
    a_scale_k_stride: tl.tensor,
    A_BLOCK_K: tl.constexpr,
    A_SHARED: tl.constexpr,
    b_block_rows: tl.tensor,
    b_scale_row_stride: tl.tensor,
    b_scale_k_stride: tl.tensor,
    B_BLOCK_K: tl.constexpr,
    B_SHARED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    ACC_MODE: tl.constexpr,
    GAIN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    GATE: tl.constexpr = None,
) -> None:
    i, pair = swizzle(tl.program_id(0), tiles_along(m, TILE_M), tiles_along(n, 2 * TILE_N), 8)
    j = 2 * pair if GATE is None else pair
    a_scales = row_scales(a_scale, i, m, a_block_rows, a_scale_row_stride, TILE_M, A_SHARED)
    first_scales = row_scales(b_scale, j, n, b_block_rows, b_scale_row_stride, TILE_N, B_SHARED)
    second_scales = first_scales
    if GATE is not None:
        second_scales = row_scales(b_scale, j, n, b_block_rows, b_scale_row_stride, TILE_N, B_SHARED, n // 2)
    elif not B_SHARED:
        second_scales = row_scales(b_scale, j + 1, n, b_block_rows, b_scale_row_stride, TILE_N, False)

    first, second = tl.zeros((TILE_M, TILE_N), tl.float32), tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in tl.range(tiles_along(k, TILE_K), num_stages=STAGES):  # which fetches the scales ahead too
        start = step * TILE_K
        left_scale, first_scale, second_scale = 1.0, 1.0, 1.0
        if ACC_MODE == "scaled":
            b_step = tl.cast(block_of(start, B_BLOCK_K), tl.int64) * b_scale_k_stride
            a_step = tl.cast(block_of(start, A_BLOCK_K), tl.int64) * a_scale_k_stride
            left_scale = scale_value(tl.load(a_scales + a_step))
            first_scale = scale_value(tl.load(first_scales + b_step))
            second_scale = first_scale if B_SHARED and GATE is None else scale_value(tl.load(second_scales + b_step))
        left = a.load([i * TILE_M, start])
        near, far = (
            b.load([j * TILE_N, start]).T,
            b.load([(j + 1) * TILE_N if GATE is None else n // 2 + j * TILE_N, start]).T,
        )
        first = _add_step(first, left, near, left_scale, first_scale, ACC_MODE)
        second = _add_step(second, left, far, left_scale, second_scale, ACC_MODE)

    rows = span(i, TILE_M, 1)
    for half in tl.static_range(2):
        acc = second if half else first
        if ACC_MODE != "scaled":
            right_scale = scale_value(tl.load(second_scales if half else first_scales))
            acc = scale_total(acc, scale_value(tl.load(a_scales)), right_scale)
        if GATE is None:
            columns = span(j + half, TILE_N, 1)
            epilogue(
                acc, rows, m, columns, n, out, out_m_stride, out_n_stride, bias, None, bias_stride, GAIN, ACCUMULATE
            )
        else:
            columns = span(j, TILE_N, 1)
            acc *= GAIN
            if bias is not None:
                acc += tl.load(bias + (half * (n // 2) + columns) * bias_stride, columns < n // 2).to(tl.float32)[
                    None, :
                ]
            if half:
                acc = gated(first, acc, GATE)
                epilogue(acc, rows, m, columns, n // 2, out, out_m_stride, out_n_stride, None, None, None, 1, False)
            else:
                first = acc


def bind(problem: Problem, tile: GemmTiles, device: Device) -> Callable[..., None]:
    """For FP8 operands whose addresses and row strides are multiples of 16 bytes."""
    half, how = tile.n // 2, accumulation_mode(problem, tile, device)
    # Left to itself the assembler keeps the scaled loop within 128 registers; told to, it spills. So do all the
    # loops that promote by themselves.
    registers = 128 if how != "scaled" and device.facts.compiler_promotes else None
    grid = (ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n),)
    numbers = (
        *(problem.m, problem.n, problem.k, *problem.out.strides, problem.bias.strides[1] if problem.bias else 0),
        *(*scale_walk(problem.a, tile.m), *large_weight_walk(problem, tile), tile.m, half, tile.k, tile.stages),
        *(how, problem.gain, problem.accumulate, *[problem.epilogue.gate] * bool(problem.epilogue.gate)),
    )
    a_layout, b_layout = (
        (list(operand.data.shape), list(operand.data.strides), [rows, tile.k])
        for operand, rows in ((problem.a, tile.m), (problem.b, half))
    )

    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, out: Tensor) -> None:
        large_gemm_kernel[grid](
            *(TensorDescriptor(a, *a_layout), as_bits(a_scale), TensorDescriptor(b, *b_layout), as_bits(b_scale)),
            *(bias, out, *numbers),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=registers,
        )

    return launch
