"""The quantiser in plain torch. It defines the bytes that every other implementation must give."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gemm_backends._blocks import Block, block_max, padded_to, per_element
from gemm_backends._encodings import E8M0, E8M0_NAN, ENCODINGS, MIN_FLOAT32_SCALE, as_bits, scale_values

# Added to an amax's bits, this carries into the exponent exactly when the significand exceeds FMAX's 1.75.
ROUND_UP_CARRY = 0x1FFFFF


@dataclass(frozen=True)
class Quantisation:
    block: Block
    dtype: torch.dtype
    scale_dtype: torch.dtype
    rounding: Literal["up", "floor"] = "up"
    source: Literal["measured", "amax", "scale"] = "measured"


def quantize_into(how: Quantisation, x: Tensor, given: Tensor | None, data: Tensor, scale: Tensor) -> None:
    """Fills `data` and `scale` from `x [G, R, C]`. Where they are larger than `x` needs, it is padded with zeros."""
    x = padded_to(x.float(), data.shape, 0)
    finite = x.isfinite()
    if given is None:
        values = _scale_from_amax(block_max(torch.where(finite, x.abs(), 0), how.block), how)
    else:
        given = padded_to(scale_values(given).float(), scale.shape, 1)
        values = _scale_from_amax(given.abs(), how) if how.source == "amax" else _given_scale(given, how)
    as_bits(scale).copy_(as_bits(values))

    encoding = ENCODINGS[how.dtype]
    scaled = x * per_element(scale_values(values).reciprocal(), how.block, x.shape)
    codes = as_bits(scaled.clamp(-encoding.max_quantised, encoding.max_quantised).to(how.dtype))
    as_bits(data).copy_(torch.where(finite & ~scaled.isnan(), codes, encoding.nan_code))


def _scale_from_amax(amax: Tensor, how: Quantisation) -> Tensor:
    encoding = ENCODINGS[how.dtype]
    if how.scale_dtype != E8M0:
        # By a tensor: on a GPU torch divides by a number through its reciprocal, which rounds differently.
        return (amax / torch.full_like(amax, encoding.max_quantised)).clamp(min=MIN_FLOAT32_SCALE)
    bits = amax.view(torch.int32) + (ROUND_UP_CARRY if how.rounding == "up" else 0)
    byte = ((bits >> 23) - encoding.max_exponent).clamp(min=0)
    return torch.where(amax.isfinite(), byte, E8M0_NAN).to(torch.uint8).view(E8M0)


def _given_scale(scale: Tensor, how: Quantisation) -> Tensor:
    if how.scale_dtype == E8M0:
        return (scale.view(torch.int32) >> 23).to(torch.uint8).view(E8M0)
    return torch.where(scale.abs() < MIN_FLOAT32_SCALE, MIN_FLOAT32_SCALE, scale)
