"""Four-bit data as e4m3 or as BF16, exactly: one Triton launch on a GPU, plain torch elsewhere."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from gemm_backends._casts.miniature import Draws, Layout, mismatch, surplus, traits
from gemm_backends._formats import nibbles
from gemm_backends._formats.blocks import grid_shape, per_element
from gemm_backends._formats.encodings import E4M3, as_bits, scale_values
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._runtime.first_use import Check, checked
from gemm_backends._spec.device import Device

TILE = (32, 256)  # in elements
MOST_SHIFT = 32  # only a block of zeros can lie further from its row's scale


def to_fp8(data: Tensor, scale: Tensor, whole: Tensor | None, length: int, device: Device) -> tuple[Tensor, Tensor]:
    """New, dense codes and their scales. A global scale `whole` goes into those, which then are float32 and dense."""
    codes = torch.empty((*data.shape[:-1], length), dtype=E4M3, device=data.device)
    _fill(data, None, None, codes, 0, device)
    if whole is None:
        return codes, scale
    return codes, torch.mul(scale.float(), whole, out=whole.new_empty(scale.shape))


def to_rowwise(data: Tensor, scale: Tensor, row_scale: Tensor, device: Device) -> Tensor:
    """MXFP4 as e4m3 codes under `row_scale`, E8M0 bytes under which that is exact."""
    codes = torch.empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=E4M3, device=data.device)
    _fill(data, scale, row_scale[..., : data.shape[-2], :], codes, FOUR_BIT_FORMATS["mxfp4"].block[1], device)
    return codes


def to_bf16(data: Tensor, scale: Tensor, block: int, device: Device) -> Tensor:
    """Each code times its block's scale, but not any global one. `block` is a power of two that divides the tile."""
    values = torch.empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=torch.bfloat16, device=data.device)
    _fill(data, scale, None, values, block, device)
    return values


def seconds(elements: int, result_bytes: int, device: Device) -> float:
    return device.pass_seconds(elements * (result_bytes + 0.5) * device.costs["unpack"].copies)


def _fill(data: Tensor, scale: Tensor | None, rows: Tensor | None, target: Tensor, block: int, device: Device) -> None:
    if data.is_meta or not target.numel():
        return
    fill, groups = _fill_in_torch, math.prod(data.shape[:-2])
    if device.has_triton:
        from gemm_backends._casts.unpack_triton import fill as launch

        kernel = functools.partial(launch, hardware=E4M3 in device.facts.converts)
        fill = checked(kernel, fill, functools.partial(_check, kernel), device)
    stacks = [
        None if each is None else as_bits(each).reshape(groups, *each.shape[-2:]).view(each.dtype)
        for each in (data, scale, rows, target)
    ]
    fill(*stacks, block)  # type: ignore[arg-type,call-arg]


def _fill_in_torch(data: Tensor, scale: Tensor | None, rows: Tensor | None, target: Tensor, block: int) -> None:
    for group, matrix in enumerate(data):  # which keeps the temporaries to the size of one
        codes = nibbles.as_e4m3(matrix, target.shape[-1])
        if scale is not None:
            factors = scale_values(scale[group])
            if rows is not None:
                factors = torch.exp2((as_bits(scale[group]).float() - rows[group]).clamp_(-MOST_SHIFT, MOST_SHIFT))
            codes = (codes.float() * per_element(factors, (1, block), codes.shape)).to(target.dtype)
        as_bits(target[group]).copy_(as_bits(codes))


def _check(
    kernel: Callable[..., None], data: Tensor, scale: Tensor | None, tops: Tensor | None, target: Tensor, block: int
) -> Check:
    source, result = Layout.of(data), Layout.of(target)
    scales, row_scales = (None if each is None else Layout.of(each) for each in (scale, tops))

    def run() -> str | None:
        groups, rows, length = target.shape
        cuts = max(0, groups - 2), surplus(rows, TILE[0]), surplus(length, TILE[1], max(block, 2))
        small, draws = result.shortened(cuts), Draws()
        codes = source.resized((*small.shape[:2], nibbles.packed_length(small.shape[2])))
        grid = scales and scales.resized((small.shape[0], *grid_shape(small.shape, (1, block))))
        pairs = (
            codes.filled(draws.bytes, data.device),
            grid and grid.filled(lambda count: draws.scales(count, exact=True), data.device),
            row_scales
            and row_scales.resized((*small.shape[:2], 1)).filled(
                lambda count: 119 + draws.bytes(count) % 8, data.device
            ),
            small.filled(draws.codes, data.device),
        )
        return mismatch(*(functools.partial(each, block=block) for each in (_fill_in_torch, kernel)), *pairs)  # type: ignore[arg-type]

    variant = (
        "unpack",
        block,
        traits(*data.shape),
        *(each and each.traits for each in (source, result, scales, row_scales)),
    )
    return Check("a copy that unpacks four bits", variant, ("unpack", scales and scales.dtype, result.dtype), run)
