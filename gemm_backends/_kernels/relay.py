"""Copies that pad or re-encode a matrix, or lay scales out anew: one Triton launch on a GPU, plain torch elsewhere."""

import torch
from torch import Tensor

from gemm_backends._blocks import Shape, padded_to
from gemm_backends._device import Device
from gemm_backends._encodings import E8M0, as_bits, scale_values, twin_codes
from gemm_backends._layouts import Tiling, untiled


def copy_padded(source: Tensor, target: Tensor, device: Device, flag: Tensor | None = None) -> Tensor:
    """Fills `target` with `source`, or with its `twin_codes`, and with zeros beyond it.

    `flag`, which needs Triton, is set to 1 if a FNUZ code has no twin. Stacks must have the same number of rows.
    """
    if target.dim() == 3:
        tall = as_bits(source).flatten(0, 1).view(source.dtype)
        copy_padded(tall, target.view(-1, target.shape[-1]), device, flag)
    elif device.has_triton:
        from gemm_backends._kernels import relay_triton

        relay_triton.copy_padded(source, target, flag)
    else:
        codes = source if source.dtype == target.dtype else twin_codes(source, target.dtype)
        as_bits(target).zero_()[: source.shape[0], : source.shape[1]] = as_bits(codes)
    return target


def lay_out_scales(source: Tensor, grid: Shape, target: Tensor, repeats: Shape, device: Device) -> Tensor:
    """Fills the first `grid` of `target` with `source`'s scales, each repeated. Either may be tiled.

    Beyond them float32 scales are ones, and E8M0 scales zero bytes, as the vendors ask.
    """
    fill = int(target.dtype != E8M0)
    if device.has_triton:
        from gemm_backends._kernels import relay_triton

        relay_triton.lay_out_scales(source, grid, target, repeats, fill)
        return target
    values = as_bits(untiled(source)) if source.dtype == target.dtype else scale_values(untiled(source))
    for axis, count in enumerate(repeats):
        values = values.index_select(axis, torch.arange(grid[axis], device=values.device) // count)
    as_bits(target).copy_(padded_to(values, Tiling.of(target).grid, fill).reshape(target.shape))
    return target
