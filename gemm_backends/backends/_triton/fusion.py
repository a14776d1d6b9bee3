"""What the portable GEMM fuses beyond a bias: gathered rows, a bias for each group, a gate, and quantising.

Under a gate the kernel walks the weight as if gate and up rows alternated, so a tile holds both factors of its results.
"""

import triton
import triton.language as tl

from gemm_backends._casts.codec import encode
from gemm_backends._casts.finish_triton import finite_or_nan, format_constants, gated, unit_maxima
from gemm_backends._casts.grid import offsets, times_per_unit, within
from gemm_backends._casts.quantize_triton import choose_scales
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends.backends._triton.groups import in_group


@triton.jit
def source_rows(rows: tl.tensor, count: tl.tensor, picks: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """Where an operand holds the product's `rows`. Those past `count` repeat the last."""
    rows = tl.minimum(rows, count - 1)
    return rows // 2 + rows % 2 * (count // 2) if PAIRED else tl.load(picks + rows).to(tl.int64)


@triton.jit
def _with_bias(
    acc: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    GAIN: tl.constexpr,
) -> tl.tensor:
    if GAIN != 1:
        acc *= GAIN
    if bias is not None:
        acc += tl.load(bias + columns * bias_stride, columns < n, other=0.0).to(tl.float32)[None, :]
    if groups is not None:
        acc = in_group(acc, group, groups)
    return acc


@triton.jit
def fused_epilogue(
    acc: tl.tensor,
    top: tl.tensor,
    m: tl.tensor,
    left: tl.tensor,
    n: tl.tensor,
    out: tl.tensor,
    out_m_stride: tl.tensor,
    out_n_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    scale_m_stride: tl.tensor,
    scale_n_stride: tl.tensor,
    GAIN: tl.constexpr,
    GATE: tl.constexpr,
    OUT_FORMAT: tl.constexpr,
    ACCUMULATE: tl.constexpr = False,
    up: tl.tensor = None,
) -> None:
    """For a tile of tokens by weight rows that starts at (`top`, `left`). OUT_FORMAT is `out_format_of` the problem.

    Under a gate its columns alternate between gate and up, unless the latter have an accumulator of their own.
    """
    columns = left + tl.arange(0, acc.shape[1])
    if GATE is not None and up is None:
        columns = source_rows(columns, n, None, True)
    acc = _with_bias(acc, columns, n, bias, bias_stride, group, groups, GAIN)
    if up is not None:
        n = n // 2
        acc = gated(acc, _with_bias(up, n + columns, 2 * n, bias, bias_stride, group, groups, GAIN), GATE)
    elif GATE is not None:
        g, u = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        acc, left, n = gated(g, u, GATE), left // 2, n // 2

    r, c = top + tl.arange(0, acc.shape[0]), left + tl.arange(0, acc.shape[1])
    out, inside = out + offsets(r, out_m_stride, c, out_n_stride), within(r, m, c, n)
    if scale is None:
        if ACCUMULATE:
            acc += tl.load(out, inside).to(tl.float32)
        tl.store(out, acc.to(out.dtype.element_ty), inside)
    else:
        ROWS: tl.constexpr = OUT_FORMAT[0]
        COLUMNS: tl.constexpr = OUT_FORMAT[1]
        E8M0: tl.constexpr = scale.dtype.element_ty == tl.uint8
        acc = finite_or_nan(acc, inside)
        stored, inverse = choose_scales(unit_maxima(acc, ROWS, COLUMNS), E8M0, "measured", OUT_FORMAT[2], OUT_FORMAT[3])
        tl.store(out, encode(times_per_unit(acc, inverse), OUT_FORMAT[4], OUT_FORMAT[5], OUT_FORMAT[6]), inside)
        down = top // ROWS + tl.arange(0, acc.shape[0] // ROWS)
        across = left // COLUMNS + tl.arange(0, acc.shape[1] // COLUMNS)
        scale += offsets(down, scale_m_stride, across, scale_n_stride)
        tl.store(scale, stored, within(down * ROWS, m, across * COLUMNS, n))


def out_format_of(problem: Problem, device: Device) -> tuple[object, ...] | None:
    """The output's block, which must divide the result's tile, and then its `format_constants`."""
    form = problem.epilogue.out_format
    return form and (*form.block, *format_constants(form, device))
