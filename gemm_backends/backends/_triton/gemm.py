"""The portable GEMM: any blocks, encodings and strides."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.grid import tiles_along
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends.backends._accumulator import swizzle
from gemm_backends.backends._triton.fusion import fused_epilogue, out_format_of
from gemm_backends.backends._triton.groups import find_group
from gemm_backends.backends._triton.mainloop import accumulate, finished, panel
from gemm_backends.backends._triton.mainloop_arguments import loop_constants, strides_of
from gemm_backends.backends._triton.tiles import FEW_OFFSETS, MANY_OFFSETS, GemmTiles

_FLAGS_PER_LOAD = tl.constexpr(8192)


@triton.jit
def _any_flag(flags: tl.tensor, count: tl.tensor) -> tl.tensor:
    seen = tl.zeros((_FLAGS_PER_LOAD,), tl.uint8)
    for start in range(0, count, _FLAGS_PER_LOAD):
        index = start + tl.arange(0, _FLAGS_PER_LOAD)
        seen |= tl.load(flags + index, index < count, other=0)
    return tl.max(seen) != 0


@triton.jit
def _panels(
    first: tl.tensor,
    count: tl.tensor,
    picks: tl.tensor,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    PANELS: tl.constexpr,
    FORM: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tuple:
    HALVES: tl.constexpr = GATE is not None and PANELS == 2
    PAIRED: tl.constexpr = GATE is not None and PANELS == 1
    found = ()  # type: tl.tuple
    for each in tl.static_range(PANELS):
        start = (first + each * (count // 2 if HALVES else ROWS)).to(first.dtype)
        end = count // 2 if HALVES and each == 0 else count
        found += (panel(start, end, picks, strides[0], strides[1], strides[2], ROWS, FORM, PAIRED),)
    return found


@jit_kernel
def gemm_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    ends: tl.tensor,
    picks: tl.tensor,
    flags: tl.tensor,
    flag_count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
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
    b_group_stride: tl.tensor,
    b_scale_group_stride: tl.tensor,
    bias_group_stride: tl.tensor,
    bias_stride: tl.tensor,
    out_split_stride: tl.tensor,
    out_m_stride: tl.tensor,
    out_n_stride: tl.tensor,
    out_scale_m_stride: tl.tensor,
    out_scale_n_stride: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PANELS_M: tl.constexpr,
    PANELS_N: tl.constexpr,
    UNROLL: tl.constexpr,
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    DOT: tl.constexpr,
    FLOAT32_DOT: tl.constexpr,
    ACC_MODE: tl.constexpr,
    AHEAD: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
    INDEX: tl.constexpr,
    GAIN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    GATE: tl.constexpr,
    OUT_FORMAT: tl.constexpr,
    ONE_TILE: tl.constexpr,
    FLAGS_ROWS: tl.constexpr,
    OFFSETS_PER_LOAD: tl.constexpr,
) -> None:
    """Given `ends`, the rows of `a` are in groups and `b` is a stack. Given a stride for them, the grid's second axis
    splits K. Under a gate, two panels of the weight are its gate and up rows, and in a single one those alternate.
    """
    ROWS: tl.constexpr = TILE_M // PANELS_M
    COLUMNS: tl.constexpr = TILE_N // PANELS_N
    HALVES: tl.constexpr = GATE is not None and PANELS_N == 2
    across, first_step, last_step = tiles_along(n, TILE_N), 0, tiles_along(k, TILE_K * UNROLL)
    if out_split_stride is not None:
        share = tiles_along(last_step, tl.num_programs(1))
        first_step = tl.program_id(1) * share
        last_step = tl.minimum(first_step + share, last_step)
        out += tl.program_id(1).to(tl.int64) * out_split_stride
    busy = 1 if ends is None else tl.minimum(groups + 1, m)  # as in `Problem.most_m_tiles`
    turns = tiles_along((busy + (m - busy) // TILE_M) * across - tl.program_id(0), tl.num_programs(0))
    if flags is not None:
        turns = tl.where(_any_flag(flags, flag_count), turns, 0)

    for turn in range(1 if ONE_TILE else turns):
        place, first_row, end, group = tl.program_id(0) + turn * tl.num_programs(0), 0, m, None
        weight, weight_scale, own_bias, steps = b, b_scale, bias, last_step
        if ends is not None:
            group, first_row, end, place = find_group(place, ends, groups, m, across, TILE_M, OFFSETS_PER_LOAD)
            own, steps = tl.minimum(group, groups - 1).to(tl.int64), tl.where(group < groups, last_step, 0)
            weight, weight_scale = b + own * b_group_stride, b_scale + own * b_scale_group_stride
            if bias is not None:
                own_bias = bias + own * bias_group_stride
        down = tl.where(end > first_row, tiles_along(end - first_row, TILE_M), 0)
        wanted = True if ends is None else place < down * across
        i, j = swizzle(tl.where(wanted, place, 0), tl.maximum(down, 1), across, 8)
        top, left = (first_row + i.to(INDEX) * TILE_M).to(INDEX), j.to(INDEX) * (COLUMNS if HALVES else TILE_N)
        if FLAGS_ROWS:
            rows = top + tl.arange(0, TILE_M)
            wanted &= tl.max(tl.load(flags + rows, rows < end, other=0)) != 0
        if wanted:
            of_a, of_b = (
                (a_row_stride, a_block_rows, a_scale_row_stride),
                (b_row_stride, b_block_rows, b_scale_row_stride),
            )
            tokens = _panels(top, end, picks, of_a, ROWS, PANELS_M, A_FORM, None)
            weights = _panels(left, n, None, of_b, COLUMNS, PANELS_N, B_FORM, GATE)
            sums = accumulate(
                a, a_k_stride, a_scale, a_scale_k_stride, tokens, A_FORM,
                weight, b_k_stride, weight_scale, b_scale_k_stride, weights, B_FORM,
                first_step, steps, k, TILE_K, UNROLL, DOT, FLOAT32_DOT, ACC_MODE, AHEAD, SCALE_STAGES,
            )  # fmt: skip

            # Again, so that the places of the scales which the loop leaves out take no registers during it.
            tokens = _panels(top, end, picks, of_a, ROWS, PANELS_M, A_FORM, None)
            weights = _panels(left, n, None, of_b, COLUMNS, PANELS_N, B_FORM, GATE)
            for p in tl.static_range(PANELS_M):
                parts = ()  # type: tl.tuple
                for q in tl.static_range(PANELS_N):
                    acc = sums[p * PANELS_N + q]
                    parts += (finished(acc, a_scale, tokens[p], A_FORM, weight_scale, weights[q], B_FORM),)
                for q in tl.static_range(1 if HALVES else PANELS_N):
                    fused_epilogue(
                        parts[q], top.to(tl.int64) + p * ROWS, end, left.to(tl.int64) + q * COLUMNS, n, out,
                        out_m_stride, out_n_stride, own_bias, bias_stride, group, groups, out_scale, out_scale_m_stride,
                        out_scale_n_stride, GAIN, GATE, OUT_FORMAT, ACCUMULATE, parts[1] if HALVES else None,
                    )  # fmt: skip


def bind(problem: Problem, tile: GemmTiles, device: Device, flags_rows: bool = False) -> Callable[..., None]:
    """A kernel that may also be given `flags`, and then does nothing unless one of them is set.

    `flags_rows`: there is a flag for each row of `a`, and only the tiles with one are computed. With `tile.splits`,
    the problem is `split_k.parts_of` another.
    """
    a, b, epilogue, groups = problem.a, problem.b, problem.epilogue, problem.groups
    assert b.scale is not None
    numbers = (
        *(problem.m, problem.n, problem.k, groups, *strides_of(a), *strides_of(b)),
        *((b.data.group_stride, b.scale.group_stride) if groups else (None, None)),
        *(problem.bias.strides[0] if problem.bias and groups else 0, problem.bias.strides[1] if problem.bias else 0),
        problem.out.group_stride if tile.splits > 1 else None,
        *(*problem.out.strides, *(epilogue.out_scale.strides if epilogue.out_scale else (None, None))),
    )
    constants = (
        *(tile.m, tile.n, tile.k, *tile.panels, tile.unroll, *loop_constants(problem, tile, device)),
        *(problem.gain, problem.accumulate, epilogue.gate, out_format_of(problem, device)),
    )
    last = flags_rows, FEW_OFFSETS if (groups or 0) <= FEW_OFFSETS else MANY_OFFSETS
    tile_count = problem.most_m_tiles(tile.m) * ceil_div(problem.n, tile.n)
    options, keeps_type = tile.launch_options, tile.dot in ("float8", "scaled")

    def launch(
        a: Tensor,
        a_scale: Any,
        b: Tensor,
        b_scale: Tensor,
        bias: Any,
        out: Tensor,
        flags: Any = None,
        offsets: Any = None,
        rows: Any = None,
        out_scale: Any = None,
    ) -> None:
        most = device.facts.max_grid_warps // tile.warps if flags is None else device.multiprocessors
        programs = min(tile_count, most)
        a, b = (a, b) if keeps_type else (as_bits(a), as_bits(b))
        gemm_kernel[programs, tile.splits](
            *(a, _bits(a_scale), b, as_bits(b_scale), bias, as_bits(out), _bits(out_scale), offsets, rows, flags),
            *(0 if flags is None else len(flags), *numbers, *constants),
            *(flags is None and programs == tile_count and not tile.loops, *last),
            **options,
        )

    return launch


def _bits(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_bits(tensor)
