"""The portable GEMM for a four-bit weight, which it streams packed. It computes the transpose, weight first.

With FP4 tensor cores the codes and scales go to them as they are. Elsewhere each code is multiplied by its block's
scale, which is exact in BF16, and the activations meet that as BF16 terms that add up to them.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.codec import codec_of, decode, scale_value
from gemm_backends._casts.grid import span, tiles_along, times_per_unit
from gemm_backends._casts.unpack_triton import block_scale_value, nibble_values
from gemm_backends._formats.blocks import ceil_div, unit
from gemm_backends._formats.encodings import E4M3, as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Operand, Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._accumulator import promoted, scale_total, swizzle
from gemm_backends.backends._triton import packed_tiles
from gemm_backends.backends._triton.fusion import fused_epilogue, out_format_of, source_rows
from gemm_backends.backends._triton.groups import find_group
from gemm_backends.backends._triton.tiles import FEW_OFFSETS, MANY_OFFSETS, GemmTiles


@triton.jit
def _load_codes(
    rows: tl.tensor, stride: tl.tensor, start: tl.tensor, pairs: tl.tensor, TILE_K: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """FORM is what `_form` gives. `rows` point to the rows' first items, and K is twice `pairs`."""
    if FORM[0] == "e2m1":
        along = start // 2 + tl.arange(0, TILE_K // 2)
        codes = tl.load(rows[:, None] + along[None, :], (along < pairs)[None, :], other=0)
    else:
        along = start + tl.arange(0, TILE_K)
        codes = tl.load(
            rows[:, None] + along[None, :] * stride, (along < 2 * tl.cast(pairs, tl.int64))[None, :], other=0
        )
    return codes


@triton.jit
def _load_scales(
    rows: tl.tensor, stride: tl.tensor, start: tl.tensor, pairs: tl.tensor, TILE_K: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """One for each run of the tile that lies within a block."""
    BLOCK: tl.constexpr = FORM[1]
    RUN: tl.constexpr = FORM[2]
    runs = start // RUN + tl.arange(0, TILE_K // RUN)
    inside = runs * RUN < 2 * tl.cast(pairs, tl.int64)
    return tl.load(rows[:, None] + (runs // (BLOCK // RUN) * stride)[None, :], inside[None, :], other=0)


@triton.jit
def _values(codes: tl.tensor, scales: tl.tensor, power: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM[0] == "e2m1":
        codes = nibble_values(codes)
    elif codes.dtype == tl.uint8:
        codes = decode(codes, tl.float32, FORM[4], FORM[5], FORM[6])
    if scales is not None:
        scales = block_scale_value(scales, FORM[3])
        codes = times_per_unit(codes, scales if power is None else scales * power[:, None])
    return codes


@triton.jit
def _for_dot_scaled(scales: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return scales.to(tl.float8e4nv, bitcast=True) if FORM[3] else scales


@triton.jit
def _dot_in_terms(weight: tl.tensor, tokens: tl.tensor, acc: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    for term in tl.static_range(TERMS):
        leading = tokens.to(weight.dtype)
        acc = tl.dot(weight, tl.trans(leading), acc)
        if term + 1 < TERMS:
            tokens = tokens.to(tl.float32) - leading.to(tl.float32)
    return acc


@jit_kernel
def packed_gemm_kernel(
    out: tl.tensor,
    out_scale: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    picks: tl.tensor,
    a: tl.tensor,
    a_scale: tl.tensor,
    a_factor: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    b_factor: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    pairs: tl.tensor,
    groups: tl.tensor,
    a_row_stride: tl.tensor,
    a_k_stride: tl.tensor,
    a_block_rows: tl.tensor,
    a_scale_row_stride: tl.tensor,
    a_scale_k_stride: tl.tensor,
    a_factor_stride: tl.tensor,
    b_group_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_scale_group_stride: tl.tensor,
    b_scale_row_stride: tl.tensor,
    b_scale_k_stride: tl.tensor,
    b_factor_group_stride: tl.tensor,
    b_factor_stride: tl.tensor,
    out_m_stride: tl.tensor,
    out_n_stride: tl.tensor,
    out_scale_m_stride: tl.tensor,
    out_scale_n_stride: tl.tensor,
    bias_group_stride: tl.tensor,
    bias_stride: tl.tensor,
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    DOT: tl.constexpr,
    TERMS: tl.constexpr,
    PROMOTES: tl.constexpr,
    GAIN: tl.constexpr,
    GATE: tl.constexpr,
    OUT_FORMAT: tl.constexpr,
    OFFSETS_PER_LOAD: tl.constexpr,
) -> None:
    """A CTA has one tile. A factor is a scale that does not change along K. With no DOT it uses `dot_scaled`."""
    tile, first_row, steps, across = tl.program_id(0), 0, tiles_along(pairs, TILE_K // 2), tiles_along(n, TILE_N)
    A_ELEMENT: tl.constexpr = tl.constexpr(A_FORM[0])
    B_ELEMENT: tl.constexpr = tl.constexpr(B_FORM[0])
    group = None
    if ends is not None:
        group, first_row, m, tile = find_group(tile, ends, groups, m, across, TILE_M, OFFSETS_PER_LOAD)
        own, steps = tl.minimum(group, groups - 1).to(tl.int64), tl.where(group < groups, steps, 0)
        b, b_scale = b + own * b_group_stride, b_scale + own * b_scale_group_stride
        if b_factor is not None:
            b_factor += own * b_factor_group_stride
        if bias is not None:
            bias += own * bias_group_stride
    down = tl.where(m > first_row, tiles_along(m - first_row, TILE_M), 0)
    if tile >= down * across:
        return

    i, j = swizzle(tile, down, across, 8)
    rows, columns = tl.minimum(first_row + span(i, TILE_M, 1), m - 1), tl.minimum(span(j, TILE_N, 1), n - 1)
    if picks is not None:
        rows = source_rows(rows, m, picks, False)
    if GATE is not None:
        columns = source_rows(columns, n, None, True)
    a, b, b_scale = a + rows * a_row_stride, b + columns * b_row_stride, b_scale + columns * b_scale_row_stride
    if a_scale is not None:
        a_scale += rows // a_block_rows * a_scale_row_stride

    # Under a small global scale the weight's values are up to 2688, which huge activations could not meet. Its power of
    # two goes into them, exactly. Tokens with no scales along K are small, or have a stated limit.
    power = None
    if b_factor is not None and a_scale is not None and DOT is not None:
        power = tl.load(b_factor + columns * b_factor_stride).to(tl.int32, bitcast=True) & 0x7F800000
        power = tl.clamp(power.to(tl.float32, bitcast=True), 2.0**-100, 1.0)

    acc = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(steps):
        start = tl.cast(step, tl.int64) * TILE_K
        weight = _load_codes(b, 1, start, pairs, TILE_K, B_FORM)
        weight_scales = _load_scales(b_scale, b_scale_k_stride, start, pairs, TILE_K, B_FORM)
        tokens = _load_codes(a, a_k_stride, start, pairs, TILE_K, A_FORM)
        token_scales = (
            None if a_scale is None else _load_scales(a_scale, a_scale_k_stride, start, pairs, TILE_K, A_FORM)
        )
        if DOT is None:
            acc = tl.dot_scaled(
                weight, _for_dot_scaled(weight_scales, B_FORM), B_ELEMENT,
                tl.trans(tokens), _for_dot_scaled(token_scales, A_FORM), A_ELEMENT, acc,
            )  # fmt: skip
        else:
            left, right = (
                _values(weight, weight_scales, power, B_FORM).to(DOT),
                _values(tokens, token_scales, None, A_FORM),
            )
            if PROMOTES:
                acc += promoted(_dot_in_terms(left, right, tl.zeros_like(acc), TERMS))
            else:
                acc = _dot_in_terms(left, right, acc, TERMS)

    of_weight, of_tokens = tl.full((), 1.0, tl.float32), tl.full((), 1.0, tl.float32)
    if b_factor is not None:
        of_weight = tl.load(b_factor + columns * b_factor_stride)
        if power is not None:
            of_weight = tl.div_rn(of_weight, power)
    if a_factor is not None:
        of_tokens = scale_value(tl.load(a_factor + rows // a_block_rows * a_factor_stride))
    if a_factor is not None or b_factor is not None:
        acc = scale_total(acc, of_weight, of_tokens)
    fused_epilogue(
        tl.trans(acc), first_row + i.to(tl.int64) * TILE_M, m, j.to(tl.int64) * TILE_N, n, out, out_m_stride,
        out_n_stride, bias, bias_stride, group, groups, out_scale, out_scale_m_stride, out_scale_n_stride,
        GAIN, GATE, OUT_FORMAT,
    )  # fmt: skip


def bind(problem: Problem, tile: GemmTiles, device: Device) -> Callable[..., None]:
    a, b, epilogue, groups = problem.a, problem.b, problem.epilogue, problem.groups
    assert b.scale is not None
    walk, folds = scale_walk(a, 1), packed_tiles.folds_scales(a)
    a_items, b_items = a.data.in_items(), b.data.in_items()
    a_scales = (1, 0) if walk.block_rows >= a.data.shape[0] else (walk.block_rows, walk.row_stride)
    a_factor_stride = _row_stride(a.global_scale) if a.is_packed else a_scales[1]
    numbers = (
        *(problem.m, problem.n, problem.k // 2, groups),
        *(*a_items.strides, *a_scales, a.scale.strides[1] if a.scale else 0, a_factor_stride),
        *(b_items.group_stride, b_items.strides[0], b.scale.group_stride, *b.scale.strides),
        *(b.global_scale.group_stride if b.global_scale else 0, _row_stride(b.global_scale)),
        *(*problem.out.strides, *(epilogue.out_scale.strides if epilogue.out_scale else (None, None))),
        *(problem.bias.strides[0] if problem.bias and groups else 0, problem.bias.strides[1] if problem.bias else 0),
    )
    constants = (
        *(_form(a, tile, device), _form(b, tile, device), tile.m, tile.n, tile.k),
        None if tile.dot == "scaled" else getattr(tl, tile.dot),
        *(packed_tiles.terms(problem, tile.dot), problem.precision == "exact", problem.gain, epilogue.gate),
        out_format_of(problem, device),
        FEW_OFFSETS if (groups or 0) <= FEW_OFFSETS else MANY_OFFSETS,
    )
    grid = (problem.most_m_tiles(tile.m) * ceil_div(problem.n, tile.n),)

    def launch(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, **named: Tensor) -> None:
        of_a = (a_scale, named.get("a_global_scale")) if folds else (None, a_scale)
        given = (named.get(name) for name in ("offsets", "rows"))
        tensors = (out, named.get("out_scale"), bias, *given, a, *of_a, b, b_scale, named.get("global_scale"))
        packed_gemm_kernel[grid](
            *(None if tensor is None else as_bits(tensor) for tensor in tensors),
            *(*numbers, *constants),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    return launch


def _row_stride(global_scale: Matrix | None) -> int:
    return global_scale.strides[0] if global_scale and global_scale.shape[0] > 1 else 0


def _form(operand: Operand, tile: GemmTiles, device: Device) -> tuple[Any, ...]:
    """Its elements as `dot_scaled` names them, its block and run along K, whether its scales are e4m3, its codec."""
    codec, block = codec_of(operand.data.dtype, device), operand.block[1]
    name = "e2m1" if operand.is_packed else {3: "e4m3", 2: "e5m2", 0: "wide"}[codec.mantissa]
    block = block if packed_tiles.folds_scales(operand) else tile.k
    run = unit((1, block), (1, tile.k))[1]
    return name, block, run, bool(operand.scale and operand.scale.dtype == E4M3), *codec
