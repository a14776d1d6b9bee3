"""The four-bit quantiser in plain torch. It defines the bytes that every other implementation must give."""

import itertools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gemm_backends._casts.quantize_torch import slice_size
from gemm_backends._formats import nibbles
from gemm_backends._formats.blocks import block_max, per_element
from gemm_backends._formats.encodings import E4M3, E8M0, E8M0_NAN, ENCODINGS, as_bits, scale_doubles, scale_values
from gemm_backends._formats.format import Format

# Added to an amax's bits, this carries into the exponent exactly when the significand exceeds that of 6.
ROUND_UP_CARRY = 0x3FFFFF
MIN_SCALE, MAX_SCALE = 2.0**-6, 448.0  # e4m3's normal numbers
MIN_GLOBAL_SCALE = 2.0**-120  # times the least scale it is still normal, and has a finite reciprocal


@dataclass(frozen=True)
class Packing:
    """How values become four-bit codes. `source` says what is given for each block, if anything."""

    form: Format
    rounding: Literal["up", "floor"] = "up"
    source: Literal["measured", "amax", "static"] = "measured"


def quantize_into(
    how: Packing,
    x: Tensor,
    given: Tensor | None,
    static: Tensor | None,
    data: Tensor,
    scale: Tensor,
    whole: Tensor | None,
) -> None:
    """Fills `data`, `scale` and the global scales `whole [G]` from `x [G, R, C]`. `static [G]` replaces the last."""
    strips = _strips(x)
    if whole is not None:
        whole.copy_(global_scales(x, given, static))
    for index in strips:
        part, own = x[index].float(), None if whole is None else whole[index[0], None, None]
        codes, scales = _blocks(how, part, None if given is None else scale_values(given[index]).float(), own)
        as_bits(data)[index], as_bits(scale)[index] = as_bits(nibbles.pack(codes)), scales


def global_scales(x: Tensor, amax: Tensor | None, static: Tensor | None) -> Tensor:
    """NaN for a `static` one that is not a positive, finite number."""
    if static is not None:
        return torch.where((static > 0) & static.isfinite(), static.clamp(min=MIN_GLOBAL_SCALE), torch.nan)
    values, largest = x if amax is None else amax, x.new_zeros(len(x), dtype=torch.float32)
    for groups, rows in _strips(values):
        found = values[groups, rows].abs().nan_to_num_(nan=0, posinf=0).amax((1, 2))
        largest[groups] = torch.maximum(largest[groups], found)
    return _over(largest, nibbles.MAX_VALUE * MAX_SCALE).clamp_(min=MIN_GLOBAL_SCALE)


def _strips(x: Tensor) -> list[tuple[slice, slice]]:
    """Whole rows, few enough that the temporaries stay small."""
    groups, rows, columns = x.shape
    if not x.numel():
        return []
    down = max(1, slice_size(x) // columns)
    steps = (groups, max(1, down // rows)), (rows, down)
    return list(itertools.product(*([slice(at, at + step) for at in range(0, n, step)] for n, step in steps)))  # type: ignore[arg-type]


def _over(values: Tensor, divisor: float) -> Tensor:
    """By a tensor: on a GPU torch divides by a number through its reciprocal, which rounds differently."""
    return values / torch.full_like(values, divisor)


def _blocks(how: Packing, x: Tensor, given: Tensor | None, whole: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales' bytes. A block that E2M1 cannot stand for has zeros under a NaN."""
    block = how.form.block
    amax = block_max(x.abs(), block)  # which keeps any NaN
    found = amax if given is None else given if how.source == "static" else given.abs()
    bad = ~(amax.isfinite() & found.isfinite())
    if whole is None:
        bits, nan = found.view(torch.int32), E8M0_NAN
        if how.source != "static":
            bits = (bits + ROUND_UP_CARRY * (how.rounding == "up") - (nibbles.MAX_EXPONENT << 23)).clamp_(min=0)
        scales = (bits >> 23).to(torch.uint8)
        inverse = scale_doubles(scales.view(E8M0)).reciprocal()  # one may be 2^-127, which a CPU can flush in float32
        inverse = inverse if how.source == "static" else inverse.float()
    else:
        if how.source != "static":
            found = (_over(found, nibbles.MAX_VALUE) / whole).clamp_(MIN_SCALE, MAX_SCALE).to(E4M3).float()
        scales, nan = as_bits(found.to(E4M3)), ENCODINGS[E4M3].nan_code
        inverse = (torch.ones_like(whole) / whole) / found
        bad |= whole.isnan() | (~inverse.isfinite() & (amax != 0)) | found.signbit()  # cuBLASLt would ignore a sign
        inverse = inverse.nan_to_num_(0, 0, 0)
    codes = nibbles.nearest_codes((x * per_element(inverse, block, x.shape)).float().nan_to_num_())
    return codes.masked_fill_(per_element(bad, block, x.shape), 0), scales.masked_fill(bad, nan)
