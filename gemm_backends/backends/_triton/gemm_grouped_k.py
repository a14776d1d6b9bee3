"""The portable GEMM for groups along K: each matrix of the output sums its own run of the operands' columns."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.codec import codec_of, decode, scale_value
from gemm_backends._casts.grid import block_of, offsets, span, tiles_along
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import RUN_MULTIPLE, Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._accumulator import epilogue, outer, promoted, row_scales, scale_total, swizzle
from gemm_backends.backends._triton.tiles import MANY_OFFSETS, GemmTiles, accumulation_mode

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


@triton.jit
def _load_codes(
    pointers: tl.tensor, DOT: tl.constexpr, MANTISSA: tl.constexpr, FNUZ: tl.constexpr, HARDWARE: tl.constexpr
) -> tl.tensor:
    tile = tl.load(pointers)
    if tile.dtype == tl.uint8:
        tile = decode(tile, DOT, MANTISSA, FNUZ, HARDWARE)
    return tile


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
    A_BLOCK_K: tl.constexpr,
    A_SHARED: tl.constexpr,
    A_MANTISSA: tl.constexpr,
    A_FNUZ: tl.constexpr,
    A_HARDWARE: tl.constexpr,
    TILE_M: tl.constexpr,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    b_block_rows: tl.tensor,
    b_scale_row_stride: tl.tensor,
    b_scale_k_stride: tl.tensor,
    B_BLOCK_K: tl.constexpr,
    B_SHARED: tl.constexpr,
    B_MANTISSA: tl.constexpr,
    B_FNUZ: tl.constexpr,
    B_HARDWARE: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    DOT: tl.constexpr,
    FLOAT32_DOT: tl.constexpr,
    ACC_MODE: tl.constexpr,
    GAIN: tl.constexpr,
) -> None:
    """One tile of one matrix. Runs are whole steps and rows past the end repeat the last, so no load has a mask."""
    down, across = tiles_along(m, TILE_M), tiles_along(n, TILE_N)
    group = tl.program_id(0) // (down * across)
    i, j = swizzle(tl.program_id(0) % (down * across), down, across, 8)
    first, end, good = _run_of(ends, group, groups, k)
    rows, columns, along = span(i, TILE_M, 1), span(j, TILE_N, 1), tl.arange(0, TILE_K).to(tl.int64)
    a += offsets(tl.minimum(rows, m - 1), a_row_stride, along, a_k_stride)
    b += offsets(along, b_k_stride, tl.minimum(columns, n - 1), b_row_stride)
    a_scales = row_scales(a_scale, i, m, a_block_rows, a_scale_row_stride, TILE_M, A_SHARED)
    b_scales = row_scales(b_scale, j, n, b_block_rows, b_scale_row_stride, TILE_N, B_SHARED)

    acc = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(first // TILE_K, end // TILE_K):
        start = tl.cast(step, tl.int64) * TILE_K
        left = _load_codes(a + start * a_k_stride, DOT, A_MANTISSA, A_FNUZ, A_HARDWARE)
        right = _load_codes(b + start * b_k_stride, DOT, B_MANTISSA, B_FNUZ, B_HARDWARE)
        if ACC_MODE == "folded":
            a_steps = (block_of(start + along, A_BLOCK_K) * a_scale_k_stride)[None, :]
            b_steps = (block_of(start + along, B_BLOCK_K) * b_scale_k_stride)[:, None]
            left *= scale_value(tl.load(a_steps + (a_scales if A_SHARED else a_scales[:, None])))
            right *= scale_value(tl.load(b_steps + (b_scales if B_SHARED else b_scales[None, :])))
            acc = tl.dot(left, right, acc, input_precision=FLOAT32_DOT)
        elif ACC_MODE == "scaled":
            a_now, b_now = outer(
                scale_value(tl.load(a_scales + block_of(start, A_BLOCK_K) * a_scale_k_stride)),
                scale_value(tl.load(b_scales + block_of(start, B_BLOCK_K) * b_scale_k_stride)),
            )
            acc += tl.dot(left, right, input_precision=FLOAT32_DOT) * (a_now * b_now)
        else:
            acc += promoted(tl.dot(left, right))

    if ACC_MODE != "folded" and ACC_MODE != "scaled":
        acc = scale_total(acc, scale_value(tl.load(a_scales)), scale_value(tl.load(b_scales)))
        acc = tl.where(end > first, acc, 0.0)
    out += group.to(tl.int64) * out_group_stride
    acc = tl.where(good, acc, float("nan"))
    epilogue(acc, rows, m, columns, n, out, out_m_stride, out_n_stride, None, None, None, GAIN, False)


def bind(problem: Problem, tile: GemmTiles, device: Device) -> Callable[..., None]:
    """For FP8 operands, with no bias and no accumulation. It never swaps them."""
    groups = problem.out.groups or 1
    numbers: list[object] = [groups, problem.m, problem.n, problem.k, problem.out.group_stride, *problem.out.strides]
    for side, height in ((problem.a, tile.m), (problem.b, tile.n)):
        numbers += [*side.data.strides, *scale_walk(side, height), *codec_of(side.data.dtype, device), height]
    numbers += [
        *(tile.k, None if tile.dot == "float8" else getattr(tl, tile.dot)),
        "ieee" if problem.precision == "exact" or tile.dot != "float32" else device.facts.float32_dot,
        *(accumulation_mode(problem, tile, device), problem.gain),
    ]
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
