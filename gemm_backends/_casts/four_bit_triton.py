"""The four-bit quantiser in Triton: one pass, behind another that finds each matrix's maximum if NVFP4 needs that."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from gemm_backends._casts import cast_tiles, four_bit_torch
from gemm_backends._casts.codec import codec_of, decode, encode, scale_value
from gemm_backends._casts.four_bit_torch import Packing
from gemm_backends._casts.grid import offsets, span, tiles_along, within
from gemm_backends._casts.miniature import Draws, Layout, mismatch, surplus, traits
from gemm_backends._casts.quantize_triton import measure_kernel
from gemm_backends._formats.blocks import ceil_div, grid_shape, next_power_of_2
from gemm_backends._formats.encodings import E4M3, dtype_name
from gemm_backends._formats.nibbles import packed_length
from gemm_backends._runtime.first_use import Check
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._runtime.triton_launch import launcher
from gemm_backends._spec.device import Device

_MIN_SCALE, _MAX_SCALE = tl.constexpr(four_bit_torch.MIN_SCALE), tl.constexpr(four_bit_torch.MAX_SCALE)
_MIN_GLOBAL_SCALE = tl.constexpr(four_bit_torch.MIN_GLOBAL_SCALE)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_WARPS, _MOST_SPLITS = 4, 256


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers these sort as the magnitudes do, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _nearest_codes(values: tl.tensor) -> tl.tensor:
    """Each addend leaves a count of halves, ones or twos in the low bits, rounded by the adder."""
    size = tl.minimum(tl.abs(values), 6.0)
    halves = (size + 4194304.0).to(tl.int32, bitcast=True) & 15
    ones = (size + 8388608.0).to(tl.int32, bitcast=True) & 15
    twos = (size + 16777216.0).to(tl.int32, bitcast=True) & 15
    return tl.minimum(tl.minimum(halves, ones + 2), twos + 4) | ((values.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit
def _global_scale(found: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """From SPLITS partial maxima, or with none from a given one."""
    if SPLITS:
        whole = tl.math.div_rn(tl.max(tl.load(found + tl.arange(0, SPLITS))), 6.0 * _MAX_SCALE)
        whole = tl.maximum(whole, _MIN_GLOBAL_SCALE)
    else:
        whole = tl.load(found)
        usable = (whole > 0) & (_magnitude_bits(whole) < _INFINITY_BITS)
        whole = tl.where(usable, tl.maximum(whole, _MIN_GLOBAL_SCALE), float("nan"))
    return whole


@jit_kernel
def pack_kernel(
    x: tl.tensor,
    given: tl.tensor,
    found: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    global_scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    x_group_stride: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    given_group_stride: tl.tensor,
    given_row_stride: tl.tensor,
    given_column_stride: tl.tensor,
    found_stride: tl.tensor,
    BLOCK: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_C: tl.constexpr,
    SOURCE: tl.constexpr,
    CARRY: tl.constexpr,
    TWO_LEVELS: tl.constexpr,
    SPLITS: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """Quantises one tile into dense results. Bytes in `given` are scales of the kind that it writes."""
    across, down = tiles_along(columns, TILE_C), tiles_along(rows, TILE_R)
    j, i = tl.program_id(0) % across, tl.program_id(0) // across % down
    group = (tl.program_id(0) // across // down).to(tl.int64)
    r, c, b = span(i, TILE_R, 1), span(j, TILE_C, 1), span(j, TILE_C // BLOCK, 1)
    x += group * x_group_stride + offsets(r, x_row_stride, c, x_column_stride)
    values = tl.load(x, within(r, rows, c, columns), other=0.0).to(tl.float32)
    values = tl.reshape(values, (TILE_R, TILE_C // BLOCK, BLOCK))

    amax = tl.max(_magnitude_bits(values), 2)
    bits, bad, known = amax, amax >= _INFINITY_BITS, within(r, rows, b, blocks)
    if SOURCE != "measured":
        given += group * given_group_stride + offsets(r, given_row_stride, b, given_column_stride)
        stated = tl.load(given, known, other=0)
        if SOURCE == "amax":
            bits = _magnitude_bits(stated.to(tl.float32))
            bad |= bits >= _INFINITY_BITS
    if TWO_LEVELS:
        whole = _global_scale(found + group * found_stride, SPLITS)
        tl.store(global_scale + group, whole, (i == 0) & (j == 0))
        if SOURCE != "static":
            wanted = tl.math.div_rn(tl.math.div_rn(bits.to(tl.float32, bitcast=True), 6.0), whole)
            stated = encode(tl.minimum(tl.maximum(wanted, _MIN_SCALE), _MAX_SCALE), 3, False, HARDWARE)
        inverse = tl.math.div_rn(tl.math.div_rn(1.0, whole), decode(stated, tl.float32, 3, False, HARDWARE))
        endless = _magnitude_bits(inverse) >= _INFINITY_BITS
        bad |= (inverse != inverse) | (endless & (amax != 0))
        if SOURCE == "static":
            bad |= stated > 0x7F  # negative
        inverse, stated = tl.where(endless, 0.0, inverse), tl.where(bad, 0x7F, stated)
    else:
        if SOURCE != "static":
            stated = (tl.maximum(bits + (CARRY - (2 << 23)), 0) >> 23).to(tl.uint8)
        bad |= stated == 255
        inverse, stated = scale_value((254 - stated.to(tl.int32)).to(tl.uint8)), tl.where(bad, 255, stated)

    codes = tl.where(bad[:, :, None], 0, _nearest_codes(values * inverse[:, :, None]))
    codes = tl.where(c[None, :] < columns, tl.reshape(codes, (TILE_R, TILE_C)), 0)
    low, high = tl.split(tl.reshape(codes, (TILE_R, TILE_C // 2, 2)))
    p, line = span(j, TILE_C // 2, 1), group * rows + r
    tl.store(data + offsets(line, pairs, p, 1), (low | (high << 4)).to(tl.uint8), within(r, rows, p, pairs))
    tl.store(scale + offsets(line, blocks, b, 1), stated.to(tl.uint8), known)


@dataclass(frozen=True)
class Cast:
    """`four_bit_torch.quantize_into` for a non-empty input of one layout, with its tiles chosen."""

    how: Packing
    x: Layout
    tile: tuple[int, int]
    measure: cast_tiles.CastTiles
    splits: int

    @staticmethod
    def of(how: Packing, x: Tensor, device: Device) -> "Cast":
        groups, rows, columns = x.shape
        transposed = x.stride(1) == 1 != x.stride(2)
        tile = (64, 64) if transposed else (16, 256) if rows >= 16 else (1, 1024)
        measure = cast_tiles.measure_tiles((rows, columns), transposed)
        down, across = grid_shape((rows, columns), (measure.rows, measure.columns))
        splits = next_power_of_2(min(_MOST_SPLITS, down * across, ceil_div(4 * device.multiprocessors, groups)))
        return Cast(how, Layout.of(x), tile, measure, splits)

    @property
    def programs(self) -> int:
        down, across = grid_shape(self.x.shape, self.tile)
        return self.x.shape[0] * down * across

    def fits(self, device: Device) -> bool:
        measuring = self.x.shape[0] * self.splits * self.measure.warps
        return max(self.programs * _WARPS, measuring) <= device.facts.max_grid_warps

    def bind(self, device: Device) -> Callable[..., None]:
        how, (groups, rows, columns), splits = self.how, self.x.shape, self.splits
        block = how.form.block[1]
        launch = launcher(pack_kernel, self.programs, _WARPS)
        sizes = (rows, columns, packed_length(columns), ceil_div(columns, block), *self.x.strides)
        carry = four_bit_torch.ROUND_UP_CARRY * (how.rounding == "up")
        constants = (block, *self.tile, how.source, carry, how.form.has_global_scale)
        hardware = codec_of(E4M3, device).hardware
        measure = launcher(measure_kernel, groups * splits, self.measure.warps)
        regions = (rows, columns, *self.x.strides, rows, columns, 1, 1, splits, splits, 0, 0)
        regions += (False, self.measure.rows, self.measure.columns)

        def run(
            x: Tensor, given: Tensor | None, static: Tensor | None, data: Tensor, scale: Tensor, whole: Tensor | None
        ) -> None:
            found, count = scale if static is None else static, 0
            if whole is not None and static is None and given is not None:
                found = four_bit_torch.global_scales(x, given, None)
            elif whole is not None and static is None:
                found, count = torch.empty((groups, splits), dtype=torch.float32, device=x.device), splits
                measure((x, found), regions)
            given = scale if given is None else given
            tensors = (x, given, found, data, scale, scale if whole is None else whole)
            launch(tensors, (*sizes, *given.stride(), found.stride(0), *constants, count, hardware))

        return run

    def check(self, description: Device, x: Tensor, given: Tensor | None, static: Tensor | None, *_: object) -> Check:
        """On a miniature of the call, it must give the CPU's bytes."""
        how, form, whole = self.how, self.how.form, self.x._replace(aligned=Layout.of(x).aligned)
        known = [None if each is None else Layout.of(each) for each in (given, static)]

        def run() -> str | None:
            sides = zip(whole.shape[1:], self.tile, form.block, strict=True)
            source = whole.shortened((max(0, whole.shape[0] - 2), *(surplus(*side) for side in sides)))
            (groups, rows, columns), draws = source.shape, Draws()
            grid = (groups, *grid_shape(source.shape, form.block))
            stated = [
                each and each.resized(shape).filled(lambda count: draws.scales(count, exact=True), x.device)
                for each, shape in zip(known, (grid, (groups,)), strict=True)
            ]
            shapes = (groups, rows, packed_length(columns)), grid
            results = [torch.zeros(shape, dtype=torch.uint8) for shape in shapes] + [torch.zeros(groups)]
            pairs = [(each, each.to(x.device, copy=True)) for each in results]
            kernel = Cast(how, source, self.tile, self.measure, self.splits).bind(description)
            tensors = (
                source.filled(draws.wide, x.device),
                *stated,
                *pairs[:2],
                pairs[2] if form.has_global_scale else None,
            )
            return mismatch(lambda *arguments: four_bit_torch.quantize_into(how, *arguments), kernel, *tensors)

        counts = traits(packed_length(whole.shape[2]), ceil_div(whole.shape[2], form.block[1]))
        variant = (
            "pack",
            how,
            self.tile,
            self.measure,
            self.splits,
            counts,
            *(e and e.traits for e in (whole, *known)),
        )
        return Check(f"a cast to four bits under {dtype_name(form.scale_dtype)}", variant, ("pack", form), run)
