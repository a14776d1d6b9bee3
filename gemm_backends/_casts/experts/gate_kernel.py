"""The gate's backward, which also writes the casts that the next three GEMMs read.

Casting a square of 128 both ways would keep three float32 squares in registers, so that no second CTA could share the
SM. Instead some CTAs take strips of its rows, and their neighbours strips of its columns, which they find in the cache.
"""

import triton
import triton.language as tl

from gemm_backends._casts.experts.stores import BLOCK, dealt, load_wide, store_columns, store_rows
from gemm_backends._casts.gate_triton import gate_terms
from gemm_backends._casts.grid import span, within
from gemm_backends._runtime.triton_jit import jit_kernel


@triton.jit
def _gate_at(
    h: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The output's gradient, the output, and its derivatives by the gate's half and by the other."""
    g, u = (
        load_wide(h, rows, 2 * WIDTH, columns, inside, VECTOR),
        load_wide(h + WIDTH, rows, 2 * WIDTH, columns, inside, VECTOR),
    )
    incoming = load_wide(grad, rows, WIDTH, columns, inside, VECTOR)
    output, by_g, by_u = gate_terms(g, u, GATE)
    return incoming, output, by_g, by_u


@jit_kernel
def expert_gate_kernel(
    h: tl.tensor,
    grad: tl.tensor,
    tiles: tl.tensor,
    weights: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    flipped: tl.tensor,
    flipped_scale: tl.tensor,
    output_data: tl.tensor,
    output_scale: tl.tensor,
    dots: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    FLIPS: tl.constexpr,
    OUTPUT: tl.constexpr,
    DOTS: tl.constexpr,
    SUMS: tl.constexpr,
    ROW_STRIPS: tl.constexpr,
    COLUMN_STRIPS: tl.constexpr,
    STRIP: tl.constexpr,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    HANDS: tl.constexpr,
    POWERS: tl.constexpr,
    HOW: tl.constexpr,
) -> None:
    """ROWS to SUMS say which of `GateGradients` are wanted. If RAGGED, a block of a row may span both halves."""
    strip, square = tl.program_id(0) % (ROW_STRIPS + COLUMN_STRIPS), tl.program_id(0) // (ROW_STRIPS + COLUMN_STRIPS)
    ACROSS: tl.constexpr = (WIDTH - 1) // BLOCK + 1
    RAGGED: tl.constexpr = ACROSS * BLOCK != WIDTH
    tile, j = (square // ACROSS).to(tl.int64), square % ACROSS
    first, end = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if ROW_STRIPS > 0 and strip < ROW_STRIPS and first + strip * STRIP < end:
        r = first + span(strip, STRIP, 1)
        weight = tl.load(weights + r, r < end, other=0.0)[:, None]
        for half in tl.static_range(1 + ROWS):
            block = j + half * ACROSS
            c = span(block, BLOCK, 1)
            if half == 0 or RAGGED:
                own = tl.where(c < WIDTH, c, c - WIDTH) if RAGGED else c
                incoming, output, by_g, by_u = _gate_at(h, grad, r, own, within(r, end, own, WIDTH), WIDTH, GATE, None)
            if half == 0 and DOTS:
                terms = tl.where((c < WIDTH)[None, :], incoming * output, 0.0) if RAGGED else incoming * output
                tl.store(dots + j.to(tl.int64) * rows + r, tl.sum(terms, 1), r < end)
            if ROWS:
                by = tl.where((c < WIDTH)[None, :], by_g, by_u) if RAGGED else by_u if half else by_g
                store_rows(
                    incoming * weight * by, data, scale, r, end, block, 2 * WIDTH,
                    scale_row_stride, scale_column_stride, POWERS, HOW,
                )  # fmt: skip
    if COLUMN_STRIPS > 0 and strip >= ROW_STRIPS and first < end:
        r, c = first.to(tl.int64) + dealt(HANDS), span(j * COLUMN_STRIPS + strip - ROW_STRIPS, STRIP, 1)
        weight = tl.load(weights + r, r < end, other=0.0)[:, None]
        incoming, output, by_g, by_u = _gate_at(h, grad, r, c, within(r, end, c, WIDTH), WIDTH, GATE, VECTOR)
        if OUTPUT:
            store_columns(
                output * weight, output_data, output_scale, tile, length, c, c < WIDTH, WIDTH, HANDS, CHANNELS, HOW
            )
        for half in tl.static_range(2):
            values = incoming * weight * (by_u if half else by_g)
            place = 2 * c + half if INTERLEAVED else c + half * WIDTH
            if SUMS:
                tl.store(sums + tile * 2 * WIDTH + place, tl.sum(values, 0), c < WIDTH)
            if FLIPS:
                store_columns(values, flipped, flipped_scale, tile, length, place, c < WIDTH, 2 * WIDTH, HANDS, 1, HOW)
