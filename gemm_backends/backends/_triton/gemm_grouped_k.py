"""The portable GEMM for groups along K: each matrix of the output sums its own run of the operands' columns."""

from collections.abc import Callable
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.grid import span, tiles_along
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import RUN_MULTIPLE, Problem
from gemm_backends.backends._accumulator import epilogue, swizzle
from gemm_backends.backends._triton.mainloop import accumulate, finished, panel
from gemm_backends.backends._triton.mainloop_arguments import loop_constants, strides_of
from gemm_backends.backends._triton.tiles import MANY_OFFSETS, GemmTiles

_RUN_MULTIPLE = tl.constexpr(RUN_MULTIPLE)
_OFFSETS_PER_LOAD = tl.constexpr(MANY_OFFSETS)


@triton.jit
def _run_of(ends: tl.tensor, group: tl.tensor, groups: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where a group's run starts and ends, and whether all the offsets are good. If not, it is empty."""
    bad = tl.zeros((_OFFSETS_PER_LOAD,), tl.int32)
    for base in range(0, groups, _OFFSETS_PER_LOAD):
        index = base + tl.arange(0, _OFFSETS_PER_LOAD)
        starts = tl.load(ends + index - 1, (index > 0) & (index < groups), other=0)
        stops = tl.load(ends + index, index < groups, other=0)
        bad |= ((stops < starts) | (stops > k) | (stops % _RUN_MULTIPLE != 0)).to(tl.int32)
    good, start = tl.max(bad) == 0, tl.load(ends + group - 1, group > 0, other=0)
    return tl.where(good, start, 0), tl.where(good, tl.load(ends + group), 0), good


@jit_kernel
def grouped_k_gemm_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    out_group_stride: tl.tensor,
    out_m_stride: tl.tensor,
    out_n_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_k_stride: tl.tensor,
    a_block_rows: tl.tensor,
    a_scale_row_stride: tl.tensor,
    a_scale_k_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    b_block_rows: tl.tensor,
    b_scale_row_stride: tl.tensor,
    b_scale_k_stride: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    DOT: tl.constexpr,
    FLOAT32_DOT: tl.constexpr,
    ACC_MODE: tl.constexpr,
    AHEAD: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
    INDEX: tl.constexpr,
    GAIN: tl.constexpr,
) -> None:
    """One tile of one matrix. Runs are whole steps."""
    down, across = tiles_along(m, TILE_M), tiles_along(n, TILE_N)
    group = tl.program_id(0) // (down * across)
    i, j = swizzle(tl.program_id(0) % (down * across), down, across, 8)
    first, end, good = _run_of(ends, group, groups, k)
    left = panel(i.to(INDEX) * TILE_M, m, None, a_row_stride, a_block_rows, a_scale_row_stride, TILE_M, A_FORM)
    right = panel(j.to(INDEX) * TILE_N, n, None, b_row_stride, b_block_rows, b_scale_row_stride, TILE_N, B_FORM)
    sums = accumulate(
        a, a_k_stride, a_scale, a_scale_k_stride, (left,), A_FORM,
        b, b_k_stride, b_scale, b_scale_k_stride, (right,), B_FORM,
        first // TILE_K, end // TILE_K, k, TILE_K, 1, DOT, FLOAT32_DOT, ACC_MODE, AHEAD, SCALE_STAGES,
    )  # fmt: skip
    acc = tl.where(end > first, finished(sums[0], a_scale, left, A_FORM, b_scale, right, B_FORM), 0.0)
    rows, columns = span(i, TILE_M, 1), span(j, TILE_N, 1)
    out += group.to(tl.int64) * out_group_stride
    acc = tl.where(good, acc, float("nan"))
    epilogue(acc, rows, m, columns, n, out, out_m_stride, out_n_stride, None, None, None, GAIN, False)


def bind(problem: Problem, tile: GemmTiles, device: Device) -> Callable[..., None]:
    """For FP8 operands, with no bias and no accumulation. It never swaps them."""
    groups = problem.out.groups or 1
    numbers = (
        *(groups, problem.m, problem.n, problem.k, problem.out.group_stride, *problem.out.strides),
        *(*strides_of(problem.a), *strides_of(problem.b), tile.m, tile.n, tile.k),
        *(*loop_constants(problem, replace(tile, swap=False), device), problem.gain),
    )
    grid = (groups * ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n),)

    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, _: None, out: Tensor, offsets: Tensor) -> None:
        a, b = (a, b) if tile.dot == "float8" else (as_bits(a), as_bits(b))
        grouped_k_gemm_kernel[grid](
            a,
            as_bits(a_scale),
            b,
            as_bits(b_scale),
            out,
            offsets,
            *numbers,
            **tile.launch_options,
        )

    return launch
