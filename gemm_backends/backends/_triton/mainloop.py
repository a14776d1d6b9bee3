"""The portable GEMM's loop along K.

A tile is cut into panels of rows of each operand, and has an accumulator for each pair of panels. They take turns with
one set of registers for a dot's partial result, which lets a tile be nearly twice as large.

An operand's FORM is `mainloop_arguments.Form`. A panel is where its rows' codes start, which rows exist, and
where their scales start: one number if they share them.
"""

import triton
import triton.language as tl

from gemm_backends._casts.codec import decode, scale_value
from gemm_backends._casts.grid import block_of
from gemm_backends.backends._accumulator import outer, promoted, scale_total
from gemm_backends.backends._triton.fusion import source_rows
from gemm_backends.backends._triton.tiles import MX_BLOCK

_MX_BLOCK = tl.constexpr(MX_BLOCK)


@triton.jit
def panel(
    first: tl.tensor,
    count: tl.tensor,
    picks: tl.tensor,
    row_stride: tl.tensor,
    block_rows: tl.tensor,
    scale_row_stride: tl.tensor,
    ROWS: tl.constexpr,
    FORM: tl.constexpr,
    PAIRED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of ROWS rows from `first`, whose integer type all the offsets take."""
    rows = first + tl.arange(0, ROWS)
    inside = rows < count
    if PAIRED or picks is not None:
        rows = source_rows(rows, count, picks, PAIRED).to(first.dtype)
        scaled = first * 0 if FORM.shared else rows
    else:
        scaled = tl.minimum(first if FORM.shared else rows, count - 1).to(first.dtype)
        if not FORM.masked:
            rows = tl.minimum(rows, count - 1).to(first.dtype)
    # Known to be positive, a 32-bit offset takes one register and not two.
    starts = tl.maximum(rows * row_stride, 0) if FORM.along_k else rows * row_stride
    return starts, inside, tl.maximum(scaled // block_rows * scale_row_stride, 0)


@triton.jit
def _along_rows(values: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    """The right operand of a dot is [K, rows]."""
    if len(values.shape) == 1:
        values = values[None, :] if RIGHT else values[:, None]
    return values


@triton.jit
def _load_codes(
    data: tl.tensor,
    k_stride: tl.tensor,
    rows: tl.tuple,
    start: tl.tensor,
    k: tl.tensor,
    TILE_K: tl.constexpr,
    DOT: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    along = _along_rows(tl.arange(0, TILE_K).to(start.dtype), not FORM.right)
    inside = along < k - start
    if FORM.masked:
        inside &= _along_rows(rows[1], FORM.right)
    codes = tl.load(data + (start + along) * k_stride + _along_rows(rows[0], FORM.right), inside, other=0.0)
    if codes.dtype == tl.uint8:
        codes = decode(codes, DOT, FORM.mantissa, FORM.fnuz, FORM.hardware)
    return codes


@triton.jit
def _load_scales(
    scale: tl.tensor,
    k_stride: tl.tensor,
    panels: tl.tuple,
    start: tl.tensor,
    k: tl.tensor,
    TILE_K: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC_MODE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """For each dot of a step, and within that each panel. Those past the end of K repeat the last."""
    found = ()  # type: tl.tuple
    for dot in tl.static_range(UNROLL):
        for each in tl.static_range(len(panels)):
            first, rows = start + dot * TILE_K, panels[each][2]
            if not FORM.in_loop:
                stored = tl.full((), 1.0, tl.float32)
            elif ACC_MODE == "scaled":
                stored = tl.load(scale + block_of(tl.minimum(first, k - 1), FORM.block_k) * k_stride + rows)
            else:
                RUN: tl.constexpr = 1 if ACC_MODE == "folded" else _MX_BLOCK
                RIGHT: tl.constexpr = FORM.right and ACC_MODE == "folded"
                blocks = block_of(tl.minimum(first + tl.arange(0, TILE_K // RUN) * RUN, k - 1), FORM.block_k)
                stored = tl.load(scale + _along_rows(rows, RIGHT) + _along_rows(blocks * k_stride, not RIGHT))
            found += (stored,)
    return found


@triton.jit
def _add_dot(
    acc: tl.tensor,
    left: tl.tensor,
    left_scale: tl.tensor,
    LEFT: tl.constexpr,
    right: tl.tensor,
    right_scale: tl.tensor,
    RIGHT: tl.constexpr,
    DOT: tl.constexpr,
    FLOAT32_DOT: tl.constexpr,
    ACC_MODE: tl.constexpr,
) -> tl.tensor:
    if ACC_MODE == "hardware":
        LEFT_TYPE: tl.constexpr = tl.constexpr("e4m3" if LEFT.mantissa == 3 else "e5m2")
        RIGHT_TYPE: tl.constexpr = tl.constexpr("e4m3" if RIGHT.mantissa == 3 else "e5m2")
        acc = tl.dot_scaled(left, left_scale, LEFT_TYPE, right, right_scale, RIGHT_TYPE, acc)
    elif ACC_MODE == "folded":
        if LEFT.in_loop:
            left *= scale_value(left_scale)
        if RIGHT.in_loop:
            right *= scale_value(right_scale)
        if tl.float32 == DOT:
            acc = tl.dot(left.to(DOT), right.to(DOT), acc, input_precision=FLOAT32_DOT)
        else:  # only `left`, the weight, carries scales. It goes in as two BF16 terms, which keep 16 bits
            leading = left.to(DOT)
            acc = tl.dot(leading, right, tl.dot((left - leading.to(tl.float32)).to(DOT), right, acc))
    elif ACC_MODE == "scaled":
        left_scale, right_scale = outer(scale_value(left_scale), scale_value(right_scale))
        acc += tl.dot(left, right, input_precision=FLOAT32_DOT) * (left_scale * right_scale)
    elif ACC_MODE == "promoted":
        acc += promoted(tl.dot(left, right))
    else:
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1] if ACC_MODE == "compiler" else None)
    return acc


@triton.jit
def accumulate(
    a: tl.tensor,
    a_k_stride: tl.tensor,
    a_scale: tl.tensor,
    a_scale_k_stride: tl.tensor,
    a_panels: tl.tuple,
    A: tl.constexpr,
    b: tl.tensor,
    b_k_stride: tl.tensor,
    b_scale: tl.tensor,
    b_scale_k_stride: tl.tensor,
    b_panels: tl.tuple,
    B: tl.constexpr,
    first_step: tl.tensor,
    last_step: tl.tensor,
    k: tl.tensor,
    TILE_K: tl.constexpr,
    UNROLL: tl.constexpr,
    DOT: tl.constexpr,
    FLOAT32_DOT: tl.constexpr,
    ACC_MODE: tl.constexpr,
    AHEAD: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """The accumulators, `a`'s panel by `b`'s, each transposed if `a` is the right operand. A step is UNROLL dots.

    Scales come through the pipeline of the codes if its STAGES are given. Else they can be loaded a step AHEAD, which
    takes fewer instructions.
    """
    DOWN: tl.constexpr = len(a_panels)
    ACROSS: tl.constexpr = len(b_panels)
    INDEX: tl.constexpr = a_panels[0][0].dtype
    accumulators = ()  # type: tl.tuple
    for _ in tl.static_range(DOWN * ACROSS):
        acc = tl.zeros((a_panels[0][0].shape[0], b_panels[0][0].shape[0]), tl.float32)
        accumulators += (tl.trans(acc) if A.right else acc,)
    if AHEAD:
        begin = tl.cast(first_step, INDEX) * (TILE_K * UNROLL)
        a_next = _load_scales(a_scale, a_scale_k_stride, a_panels, begin, k, TILE_K, UNROLL, ACC_MODE, A)
        b_next = _load_scales(b_scale, b_scale_k_stride, b_panels, begin, k, TILE_K, UNROLL, ACC_MODE, B)

    # Counted from zero, or Triton 3.8 can lose the alignment of `start`, and then loads single bytes.
    for step in tl.range(last_step - first_step, num_stages=STAGES):
        start = tl.cast(first_step + step, INDEX) * (TILE_K * UNROLL)
        wanted = start + AHEAD * TILE_K * UNROLL
        a_scales = _load_scales(a_scale, a_scale_k_stride, a_panels, wanted, k, TILE_K, UNROLL, ACC_MODE, A)
        b_scales = _load_scales(b_scale, b_scale_k_stride, b_panels, wanted, k, TILE_K, UNROLL, ACC_MODE, B)
        if AHEAD:
            a_scales, a_next, b_scales, b_next = a_next, a_scales, b_next, b_scales
        for dot in tl.static_range(UNROLL):
            tokens, weights, sums = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
            for i in tl.static_range(DOWN):
                tokens += (_load_codes(a, a_k_stride, a_panels[i], start + dot * TILE_K, k, TILE_K, DOT, A),)
            for j in tl.static_range(ACROSS):
                weights += (_load_codes(b, b_k_stride, b_panels[j], start + dot * TILE_K, k, TILE_K, DOT, B),)
            for i in tl.static_range(DOWN):
                for j in tl.static_range(ACROSS):
                    total, x, w = accumulators[i * ACROSS + j], tokens[i], weights[j]
                    x_scale, w_scale = a_scales[dot * DOWN + i], b_scales[dot * ACROSS + j]
                    if A.right:
                        total = _add_dot(total, w, w_scale, B, x, x_scale, A, DOT, FLOAT32_DOT, ACC_MODE)
                    else:
                        total = _add_dot(total, x, x_scale, A, w, w_scale, B, DOT, FLOAT32_DOT, ACC_MODE)
                    sums += (total,)
            accumulators = sums
    return accumulators


@triton.jit
def _last_scale(scale: tl.tensor, rows: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    found = tl.full((), 1.0, tl.float32)
    if scale is not None and not FORM.in_loop:
        found = scale_value(tl.load(scale + rows[2]))
    return found


@triton.jit
def finished(
    acc: tl.tensor,
    a_scale: tl.tensor,
    a_panel: tl.tuple,
    A: tl.constexpr,
    b_scale: tl.tensor,
    b_panel: tl.tuple,
    B: tl.constexpr,
) -> tl.tensor:
    """One of the accumulators as `a`'s rows by `b`'s, times the scales that the loop left out."""
    if A.right:
        acc = tl.trans(acc)
    if not B.in_loop:
        acc = scale_total(acc, _last_scale(a_scale, a_panel, A), _last_scale(b_scale, b_panel, B))
    return acc
