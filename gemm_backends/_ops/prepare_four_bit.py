"""How a four-bit weight is held: its own bytes and compact scales, in dense rows that every kernel can load whole."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gemm_backends._formats import four_bit
from gemm_backends._formats.blocks import Block, Shape, grid_shape, round_up
from gemm_backends._formats.encodings import E2M1, as_bits
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._formats.nibbles import packed_length
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.tensor import ScaledTensor, format_of, parts_of, wrap
from gemm_backends._ops.rowwise_weight import rowwise_tensors
from gemm_backends._spec.device import Device

_ROW_MULTIPLES = (128, 32)  # of elements: a whole step along K, or at least 16 bytes of codes
_SCALE_MULTIPLE = 4  # bytes, which are a word


def prepare_four_bit(weight: ScaledTensor, most_extra_share: float, rebasing: Device | None) -> ScaledTensor:
    """Rows are padded if that adds no more than the share. One that is packed along N is only copied.

    `rebasing` is the device, if its quickest MXFP8 route re-bases.
    """
    given = weight._stored
    *leading, rows, length = given.shape

    def widths(length: int) -> tuple[int, int]:
        return packed_length(length), grid_shape((rows, length), given.block)[1]

    def fits(codes: int, scales: int) -> bool:
        return codes + scales <= (1 + most_extra_share) * sum(widths(length))

    longer = () if weight._transposed else (round_up(length, multiple) for multiple in _ROW_MULTIPLES)
    padded = next((n for n in longer if fits(*widths(n))), length)
    codes, scales = widths(padded)
    if not weight._transposed and fits(codes, round_up(scales, _SCALE_MULTIPLE)):
        scales = round_up(scales, _SCALE_MULTIPLE)
    data, scale = (torch.zeros((*leading, rows, n), dtype=torch.uint8, device=weight.device) for n in (codes, scales))
    whole = None if given.global_scale is None else given.global_scale.new_empty(given.global_scale.shape)
    held = held_weight(data.view(E2M1), scale.view(given.scale.dtype), whole, (rows, length), given.block)
    held = held.T if weight._transposed else held
    _copy(held, weight)
    if rebasing and held._prepared and format_of(held) == FOUR_BIT_FORMATS["mxfp4"]:
        room = (1 + most_extra_share) * (given.data.nbytes + given.scale.nbytes) - data.nbytes - scale.nbytes
        held._prepared.named = rowwise_tensors(held._prepared, room, rebasing)
    return held


def held_weight(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    shape: Shape,
    block: Block,
    rowwise: Mapping[str, Tensor] | None = None,
) -> ScaledTensor:
    """A prepared weight of `shape`, from its padded tensors."""
    named = dict(rowwise or {}) if global_scale is None else {"global_scale": global_scale}
    own = data[..., : packed_length(shape[1])], scale[..., : grid_shape(shape, block)[1]]
    length = shape[1] if own[0].shape == data.shape else 2 * data.shape[-1]
    prepared = Stored(data, scale, block, shape, named=named, length=length)
    return wrap(four_bit.of_parts(*own, block, shape[1], global_scale), prepared=prepared)


def refill_four_bit(held: ScaledTensor, weight: ScaledTensor, device: Device) -> bool:
    """Returns False, with nothing changed, if their parts differ in shape, or if only `held` is exact by rows."""
    if [part.shape for part in parts_of(held).values()] != [part.shape for part in parts_of(weight).values()]:
        return False
    if (own := held._prepared) and "row_scale" in own.named:
        data, scale = (torch.zeros_like(as_bits(part)).view(part.dtype) for part in (own.data, own.scale))
        padded = Stored(data, scale, own.block, length=own.length)
        _copy(held_weight(padded.data, padded.scale, None, (held.shape[-2], held.shape[-1]), own.block), weight)
        if not (rowwise := rowwise_tensors(padded, math.inf, device)):
            return False
        for name, tensor in rowwise.items():
            own.named[name].copy_(tensor)
    _copy(held, weight)
    return True


def _copy(held: ScaledTensor, weight: ScaledTensor) -> None:
    for target, source in zip(parts_of(held).values(), parts_of(weight).values(), strict=True):
        shared = not target.is_meta and target.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
        as_bits(target).copy_(as_bits(source).clone() if shared else as_bits(source))
    shown = held._stored
    torch.autograd.graph.increment_version((shown.data, shown.scale))
    if shown.shape[-1] % 2:  # the spare nibble is padding too
        as_bits(shown.data)[..., -1] &= 15
