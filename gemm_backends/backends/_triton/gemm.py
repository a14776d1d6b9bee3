"""The portable GEMM: any blocks, encodings and strides."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.codec import codec_of, scale_value
from gemm_backends._casts.grid import tiles_along
from gemm_backends._formats.blocks import WHOLE, ceil_div, effective_block
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Operand, Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._accumulator import scale_total, swizzle
from gemm_backends.backends._triton import tiles
from gemm_backends.backends._triton.fusion import fused_epilogue, out_format_of
from gemm_backends.backends._triton.groups import find_group
from gemm_backends.backends._triton.mainloop import accumulate, panel
from gemm_backends.backends._triton.tiles import FEW_OFFSETS, MANY_OFFSETS, GemmTiles

_FLAGS_PER_LOAD = tl.constexpr(8192)
_SHORT_OFFSETS = 2**30  # below this 32 bits hold every offset, with room for the steps that are loaded ahead


class Form(NamedTuple):
    """What the kernel knows of an operand when it is compiled."""

    right: bool  # it is the dot's second operand
    block_k: int
    shared: bool  # a panel's rows have the same scales
    in_loop: bool  # its scales meet each dot, and not the finished accumulator
    mantissa: int
    fnuz: bool
    hardware: bool
    edge: str
    even: bool
    stride: int


@triton.jit
def _any_flag(flags: tl.tensor, count: tl.tensor) -> tl.tensor:
    seen = tl.zeros((_FLAGS_PER_LOAD,), tl.uint8)
    for start in range(0, count, _FLAGS_PER_LOAD):
        index = start + tl.arange(0, _FLAGS_PER_LOAD)
        seen |= tl.load(flags + index, index < count, other=0)
    return tl.max(seen) != 0


@triton.jit
def _last_scale(scale: tl.tensor, rows: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    found = tl.full((), 1.0, tl.float32)
    if scale is not None and not FORM.in_loop:
        found = scale_value(tl.load(scale + rows[2]))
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
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PANELS_M: tl.constexpr,
    PANELS_N: tl.constexpr,
    UNROLL: tl.constexpr,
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
    PAIRED: tl.constexpr = GATE is not None and PANELS_N == 1
    first_tile, first_row, across, group = tl.program_id(0), 0, tiles_along(n, TILE_N), None
    first_step, last_step = 0, tiles_along(k, TILE_K * UNROLL)
    if out_split_stride is not None:
        share = tiles_along(last_step, tl.num_programs(1))
        first_step = tl.program_id(1) * share
        last_step = tl.minimum(first_step + share, last_step)
        out += tl.program_id(1).to(tl.int64) * out_split_stride
    if ends is not None:
        group, first_row, m, first_tile = find_group(ends, groups, m, across, TILE_M, OFFSETS_PER_LOAD)
        own, last_step = tl.minimum(group, groups - 1).to(tl.int64), tl.where(group < groups, last_step, 0)
        b, b_scale = b + own * b_group_stride, b_scale + own * b_scale_group_stride
        if bias is not None:
            bias += own * bias_group_stride
    down = tl.where(m > first_row, tiles_along(m - first_row, TILE_M), 0)
    if first_tile >= down * across:
        return
    if flags is not None and ends is None:
        if not _any_flag(flags, flag_count):
            return

    for turn in range(1 if ONE_TILE else tiles_along(down * across - first_tile, tl.num_programs(0))):
        i, j = swizzle(first_tile + turn * tl.num_programs(0), down, across, 8)
        top, left = (first_row + i.to(INDEX) * TILE_M).to(INDEX), j.to(INDEX) * (COLUMNS if HALVES else TILE_N)
        wanted = True
        if FLAGS_ROWS:
            rows = top + tl.arange(0, TILE_M)
            wanted = tl.max(tl.load(flags + rows, rows < m, other=0)) != 0
        if wanted:
            tokens, weights = (), ()
            for p in tl.static_range(PANELS_M):
                tokens += (
                    panel(top + p * ROWS, m, picks, a_row_stride, a_block_rows, a_scale_row_stride, ROWS, A_FORM),
                )
            for q in tl.static_range(PANELS_N):
                first, count = left + q * (n // 2 if HALVES else COLUMNS), n // 2 if HALVES and q == 0 else n
                first = first.to(INDEX)
                weights += (
                    panel(first, count, None, b_row_stride, b_block_rows, b_scale_row_stride, COLUMNS, B_FORM, PAIRED),
                )
            sums = accumulate(
                a, a_k_stride, a_scale, a_scale_k_stride, tokens, A_FORM,
                b, b_k_stride, b_scale, b_scale_k_stride, weights, B_FORM,
                first_step, last_step, k, TILE_K, UNROLL, DOT, FLOAT32_DOT, ACC_MODE, AHEAD, SCALE_STAGES,
            )  # fmt: skip

            for p in tl.static_range(PANELS_M):
                parts = ()
                for q in tl.static_range(PANELS_N):
                    acc = tl.trans(sums[p * PANELS_N + q]) if A_FORM.right else sums[p * PANELS_N + q]
                    if not B_FORM.in_loop or (a_scale is not None and not A_FORM.in_loop):
                        of_tokens = _last_scale(a_scale, tokens[p], A_FORM)
                        acc = scale_total(acc, of_tokens, _last_scale(b_scale, weights[q], B_FORM))
                    parts += (acc,)
                for q in tl.static_range(1 if HALVES else PANELS_N):
                    fused_epilogue(
                        parts[q], top.to(tl.int64) + p * ROWS, m, left.to(tl.int64) + q * COLUMNS, n, out, out_m_stride,
                        out_n_stride, bias, bias_stride, group, groups, out_scale, out_scale_m_stride,
                        out_scale_n_stride, GAIN, GATE, OUT_FORMAT, ACCUMULATE, parts[1] if HALVES else None,
                    )  # fmt: skip


def bind(problem: Problem, tile: GemmTiles, device: Device, flags_rows: bool = False) -> Callable[..., None]:
    """A kernel that may also be given `flags`, and then does nothing unless one of them is set.

    `flags_rows`: there is a flag for each row of `a`, and only the tiles with one are computed. With `tile.splits`,
    the problem is `split_k.parts_of` another.
    """
    a, b, epilogue, groups = problem.a, problem.b, problem.epilogue, problem.groups
    assert b.scale is not None
    mode, rows = tiles.accumulation_mode(problem, tile, device), tile.panel[0]
    a_cuts, b_cuts = tiles.cuts_k(a), tiles.cuts_k(b)
    every_dot = mode in ("scaled", "hardware")
    a_in_loop = a.scale is not None and (every_dot or a_cuts)
    b_in_loop = b_cuts or mode == "hardware" or (every_dot and not a_cuts)
    a_is_whole, b_shared = _is_one_row(a), tiles.shares_weight_scales(problem, tile)
    a_shared = a_is_whole if problem.gathers or groups else scale_walk(a, rows).shared  # such a tile starts anywhere
    numbers = (
        *(problem.m, problem.n, problem.k, groups, *_strides(a), *_strides(b)),
        *((b.data.group_stride, b.scale.group_stride) if groups else (None, None)),
        *(problem.bias.strides[0] if problem.bias and groups else 0, problem.bias.strides[1] if problem.bias else 0),
        problem.out.group_stride if tile.splits > 1 else None,
        *(*problem.out.strides, *(epilogue.out_scale.strides if epilogue.out_scale else (None, None))),
    )
    forms = (
        Form(right, scale_walk(side, 1).block_k, shared and mode != "hardware", in_loop, *codec, "mask" if "M" in tile.lab or side.data.strides[1] != 1 or (side is a and "R" not in tile.lab and (tile.swap or "m" in tile.lab)) else "repeat", "e" in tile.lab, 0 if "o" in tile.lab else 7)
        for side, right, shared, in_loop in ((a, tile.swap, a_shared, a_in_loop), (b, not tile.swap, b_shared, b_in_loop))
        for codec in [codec_of(side.data.dtype, device)]
    )
    spans = (problem.m, problem.k, *(_span(each) for side in (a, b) for each in (side.data, side.scale) if each))
    constants = (
        *(*forms, tile.m, tile.n, tile.k, *tile.panels, tile.unroll),
        None if tile.dot in ("float8", "scaled") else getattr(tl, tile.dot),
        "ieee" if problem.precision == "exact" or tile.dot != "float32" else device.facts.float32_dot,
        *(mode, mode == "scaled" and tile.scales == "ahead", tile.stages if every_dot and tile.scales == "staged" else None),
        tl.int32 if max(spans) < _SHORT_OFFSETS else tl.int64,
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
        programs = tile_count if groups else min(tile_count, most)
        a, b = (a, b) if keeps_type else (as_bits(a), as_bits(b))
        gemm_kernel[programs, tile.splits](
            *(a, _bits(a_scale), b, as_bits(b_scale), bias, as_bits(out), _bits(out_scale), offsets, rows, flags),
            *(0 if flags is None else len(flags), *numbers, *constants),
            *(bool(groups) or (flags is None and programs == tile_count), *last),
            **options,
        )

    return launch


def _bits(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_bits(tensor)


def _span(matrix: Matrix) -> int:
    return max(matrix.shape[0], sum(length * stride for length, stride in zip(matrix.shape, matrix.strides, strict=True)))


def _is_one_row(operand: Operand) -> bool:
    """Whether its scales are."""
    return effective_block(operand.block, operand.data.shape)[0] == WHOLE


def _strides(operand: Operand) -> tuple[int, ...]:
    """Those of its codes, the rows of a block, and the strides of its scales."""
    walk = scale_walk(operand, 1)
    return *operand.data.strides, *((1, 0) if _is_one_row(operand) else (walk.block_rows, walk.row_stride)), walk.k_stride
