"""Re-basing under one scale for each row, on any GPU. docs/mxfp8.md has the method and the bound on its error."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.codec import LEAST_NORMAL, codec_of, decode, encode, from_bits, scale_value
from gemm_backends._casts.grid import offsets, span, tiles_along, times_per_unit, within
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Operand
from gemm_backends._spec.scale_walk import scale_walk

_MAX_SHIFT, _GROUP = tl.constexpr(rebased.MAX_SHIFT), tl.constexpr(rebased.GROUP)
_LEAST_SHARED, _MOST_SHARED = map(tl.constexpr, rebased.SHARED_BYTES)
_MAX_ROW_LOSS, _MAX_WEIGHT_LOSS = tl.constexpr(rebased.MAX_ROW_LOSS), tl.constexpr(rebased.MAX_WEIGHT_LOSS)
_TOP_ROWS = 16
_WEIGHT_TILE, _SLABS = (16, 128), 8  # a CTA goes down this many tiles, and sums their columns
_ROW_TILE, _FEW_ROWS_TILE = (1, 512), (1, 4096)  # a CTA walks along its rows, with a warp for each 512 columns
_FEW_ROWS = 1024
_OFFSETS = tl.constexpr(128)  # in one load


@triton.jit
def _largest_scales(
    scale: tl.tensor, r: tl.tensor, rows: tl.tensor, k: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor
) -> tl.tensor:
    tops, count = tl.zeros((r.shape[0], 256), tl.int32), tiles_along(k, 32)
    for start in range(0, count, 256):
        c = start + tl.arange(0, 256).to(tl.int64)
        found = tl.load(scale + offsets(r, row_stride, c, k_stride), within(r, rows, c, count), other=0)
        tops = tl.maximum(tops, found.to(tl.int32))
    return tl.max(tops, 1)


@triton.jit
def _shift_tile(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    tops: tl.tensor,
    r: tl.tensor,
    j: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    source_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_k_stride: tl.tensor,
    target_stride: tl.tensor,
    BACK: tl.constexpr,
    TILE_C: tl.constexpr,
    MANTISSA: tl.constexpr,
    FNUZ: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Moves codes from under their own scales to under `tops`, or BACK. Returns their values, and what each lost."""
    c, blocks = span(j, TILE_C, 1), span(j, TILE_C, 32)
    inside = within(r, rows, c, k)
    codes = tl.load(source + offsets(r, source_stride, c, 1), inside, other=0)
    own = tl.load(
        scale + offsets(r, scale_row_stride, blocks // 32, scale_k_stride), within(r, rows, blocks, k), other=0
    )
    shifts = tl.minimum(tops[:, None] - own.to(tl.int32), _MAX_SHIFT)
    factors = from_bits((127 + shifts if BACK else 127 - shifts) << 23)
    values = times_per_unit(decode(codes, tl.float32, MANTISSA, FNUZ, HARDWARE), factors)
    shifted = encode(values, MANTISSA, FNUZ, HARDWARE)
    if FNUZ:  # `encode` never writes its largest codes
        shifted = tl.where(values == decode(codes, tl.float32, MANTISSA, FNUZ, HARDWARE), codes, shifted)
    if BACK:  # a NaN for the row's scale marks codes that were never shifted
        shifted = tl.where(tops[:, None] == 255, codes, shifted)
    tl.store(target + offsets(r, target_stride, c, 1), shifted, inside)
    return values, values - decode(shifted, tl.float32, MANTISSA, FNUZ, HARDWARE)


@jit_kernel
def tops_kernel(
    scale: tl.tensor,
    tops: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    row_stride: tl.tensor,
    k_stride: tl.tensor,
    TILE_R: tl.constexpr,
) -> None:
    r = span(tl.program_id(0), TILE_R, 1)
    tl.store(tops + r, _largest_scales(scale, r, rows, k, row_stride, k_stride).to(tl.uint8), r < rows)


@jit_kernel
def weight_kernel(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    source_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_k_stride: tl.tensor,
    target_stride: tl.tensor,
    TILE_R: tl.constexpr,
    TILE_C: tl.constexpr,
    SLABS: tl.constexpr,
    MANTISSA: tl.constexpr,
    FNUZ: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """Writes `sums [strips, 2, k]`: each column's squared values and squared losses. Without them it shifts back."""
    # Last strip first: the rows that the product starts with are then the ones still in the cache.
    program, across = tl.num_programs(0) - 1 - tl.program_id(0), tiles_along(k, TILE_C)
    strip, j = program // across, program % across
    squares, losses = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    for slab in tl.range(SLABS, num_stages=3):
        r = span(strip * SLABS + slab, TILE_R, 1)
        top = tl.load(tops + r, r < rows, other=0)
        values, lost = _shift_tile(
            source, scale, target, top.to(tl.int32), r, j, rows, k, source_stride, scale_row_stride, scale_k_stride,
            target_stride, sums is None, TILE_C, MANTISSA, FNUZ, HARDWARE,
        )  # fmt: skip
        unit = scale_value(top)[:, None]
        squares += (values * unit) * (values * unit)
        # A square that underflows must not hide a value, so every value counts as having lost a little.
        losses += (lost * unit) * (lost * unit) + tl.where(values != 0, LEAST_NORMAL, 0.0)
    if sums is not None:
        c = span(j, TILE_C, 1)
        sums += 2 * strip.to(tl.int64) * k + c
        tl.store(sums, tl.sum(squares, 0), c < k)
        tl.store(sums + k, tl.sum(losses, 0), c < k)


@jit_kernel
def norms_kernel(sums: tl.tensor, norms: tl.tensor, strips: tl.tensor, k: tl.tensor) -> None:
    c = span(tl.program_id(0), _GROUP, 1)
    squares, losses = tl.zeros((32, _GROUP), tl.float32), tl.zeros((32, _GROUP), tl.float32)
    for start in range(0, strips, 32):
        r = start + tl.arange(0, 32).to(tl.int64)
        places, inside = sums + offsets(2 * r, k, c, 1), within(r, strips, c, k)
        squares += tl.load(places, inside, other=0.0)
        losses += tl.load(places + k, inside, other=0.0)
    square, loss = tl.sum(squares, 0), tl.sum(losses, 0)
    tl.store(norms + c, tl.sqrt(square).to(tl.bfloat16))
    shares = tl.where(square < float("inf"), tl.where(loss == 0, 0.0, loss / square), float("inf"))
    tl.store(norms + tl.num_programs(0).to(tl.int64) * _GROUP + tl.program_id(0), tl.sum(shares).to(tl.bfloat16))


@jit_kernel
def activations_kernel(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    shared: tl.tensor,
    flags: tl.tensor,
    norms: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    norms_stride: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    source_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_k_stride: tl.tensor,
    target_stride: tl.tensor,
    TILE_R: tl.constexpr,
    TILE_C: tl.constexpr,
    MANTISSA: tl.constexpr,
    FNUZ: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """Given `ends`, each group of rows has its own `norms`, and a CTA has one row."""
    r = span(tl.num_programs(0) - 1 - tl.program_id(0), TILE_R, 1)
    if ends is not None:
        passed = tl.zeros((_OFFSETS,), tl.int32)
        for base in range(0, groups - 1, _OFFSETS):
            index = base + tl.arange(0, _OFFSETS)
            passed += (index < groups - 1) & (tl.load(ends + index, index < groups, other=0) <= r)
        norms += tl.sum(passed).to(tl.int64) * norms_stride
    tops = tl.maximum(_largest_scales(scale, r, rows, k, scale_row_stride, scale_k_stride), _LEAST_SHARED)
    errors, sizes = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    losses = tl.zeros((TILE_C // _GROUP,), tl.float32)
    for j in range(tiles_along(k, TILE_C)):
        tile = tl.cast(j, tl.int32)
        values, lost = _shift_tile(
            source, scale, target, tops, r, tile, rows, k, source_stride, scale_row_stride, scale_k_stride,
            target_stride, False, TILE_C, MANTISSA, FNUZ, HARDWARE,
        )  # fmt: skip
        c, runs = span(tile, TILE_C, 1), span(tile, TILE_C, _GROUP)
        norm = tl.load(norms + c, c < k, other=0.0).to(tl.float32)[None, :]
        errors += tl.abs(lost) * norm
        sizes += (values * norm) * (values * norm)
        first_loss = norms + tiles_along(k, _GROUP).to(tl.int64) * _GROUP
        losses += tl.load(first_loss + runs // _GROUP, runs < k, other=0.0).to(tl.float32)
    size = tl.sqrt(tl.sum(sizes, 1))
    safe = (tl.sum(errors, 1) <= size * _MAX_ROW_LOSS) & (size < float("inf")) & (tops <= _MOST_SHARED)
    weight_flag = tl.where(tl.sqrt(tl.sum(losses)) <= _MAX_WEIGHT_LOSS, 0, 1)
    tl.store(flags + r, tl.where(safe, weight_flag, 1).to(tl.uint8), r < rows)
    tl.store(shared + r, scale_value(tops.to(tl.uint8)), r < rows)


def _walk(operand: Operand) -> tuple[int, ...]:
    """Rows, K, and the strides of the data's rows and of the scales."""
    walk = scale_walk(operand, 1)
    return *operand.data.shape, operand.data.strides[0], walk.row_stride, walk.k_stride


def _weight_programs(operand: Operand) -> tuple[int, int]:
    rows, k = operand.data.shape
    return ceil_div(rows, _WEIGHT_TILE[0] * _SLABS), ceil_div(k, _WEIGHT_TILE[1])


def _shift_weight(
    operand: Operand, device: Device, data: Tensor, scale: Tensor, target: Tensor, tops: Tensor, sums: Tensor | None
) -> None:
    strips, across = _weight_programs(operand)
    weight_kernel[(strips * across,)](
        *(as_bits(data), as_bits(scale), as_bits(target), as_bits(tops), sums, *_walk(operand), target.stride(0)),
        *(*_WEIGHT_TILE, _SLABS, *codec_of(operand.data.dtype, device)),
    )


def rebase_weight(
    operand: Operand, device: Device, data: Tensor, scale: Tensor, target: Tensor, tops: Tensor, norms: Tensor
) -> None:
    """Fills `target` with the shifted codes, `tops` with their rows' E8M0 scales, and the `norms` of `rebased`.

    `operand` describes `data` and `scale`. Its rows are contiguous, and so are `target`'s.
    """
    rows, k, _, *scale_strides = _walk(operand)
    strips = _weight_programs(operand)[0]
    sums = torch.empty((strips, 2, k), dtype=torch.float32, device=data.device)
    tops_kernel[(ceil_div(rows, _TOP_ROWS),)](as_bits(scale), as_bits(tops), rows, k, *scale_strides, _TOP_ROWS)
    _shift_weight(operand, device, data, scale, target, tops, sums)
    norms_kernel[(ceil_div(k, rebased.GROUP),)](sums, norms, strips, k)


def shift_back(operand: Operand, device: Device, data: Tensor, scale: Tensor, target: Tensor, tops: Tensor) -> None:
    """The other way: `data` is under `tops`, and `target` under `scale`. What was rounded stays so."""
    _shift_weight(operand, device, data, scale, target, tops, None)


def bind_weight(operand: Operand, device: Device) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """A function from a plain weight to its `rebased.weight_form`: the codes, their scales, and the norms."""
    form, count = rebased.weight_form(operand), rebased.norm_count(operand.data.shape[1])

    def rebase(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert form.scale is not None
        target, tops = form.data.allocate(data.device), form.scale.allocate(data.device)
        norms = torch.empty(count, dtype=torch.bfloat16, device=data.device)
        rebase_weight(operand, device, data, scale, target, tops, norms)
        return target, tops, norms

    return rebase


def rebase_activations(
    operand: Operand,
    device: Device,
    data: Tensor,
    scale: Tensor,
    norms: Tensor,
    target: Tensor,
    shared: Tensor,
    ends: Tensor | None = None,
) -> Tensor:
    """Fills `target`, and `shared` with its rows' float32 scales. Returns a flag for each row, set if it is harmed.

    With the `ends` of groups of rows, `norms` are those of a stack.
    """
    flags, rows = torch.empty(len(target), dtype=torch.uint8, device=data.device), len(target)
    height, width = _FEW_ROWS_TILE if rows <= _FEW_ROWS else _ROW_TILE
    tile = (height if ends is None else 1, width)
    stack = (None, None) if ends is None else (len(ends), norms.stride(0))
    activations_kernel[(ceil_div(rows, tile[0]),)](
        *(as_bits(data), as_bits(scale), as_bits(target), shared, flags, norms, ends, *stack, *_walk(operand)),
        *(target.stride(0), *tile, *codec_of(operand.data.dtype, device)),
        num_warps=width // 512,
    )
    return flags
