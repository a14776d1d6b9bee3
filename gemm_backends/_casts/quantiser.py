"""Allocates and fills the results of one kind of `quantize_triton` call."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemm_backends._casts import quantize_rows, quantize_torch
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.blocks import WHOLE, grid_shape
from gemm_backends._formats.views import as_matrix, can_view, views_as_matrix
from gemm_backends._runtime import first_use, vendor
from gemm_backends._runtime.cache import Cache
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix

# quantise(x, given amax or scale in the compact shape) returns (data, scale).
Quantise = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]

_warned: Cache[bool] = Cache()


def empty_result(
    shape: Sequence[int], how: Quantisation, description: Device | None, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Data and scales for an input of `shape`. The scales' strides suit the device's library where that is free."""
    data = torch.empty(shape, dtype=how.dtype, device=device)
    down, across = grid_shape(shape, how.block)
    if description and _wants_rows_first(how, description):
        return data, torch.empty((across, *shape[:-2], down), dtype=how.scale_dtype, device=device).movedim(0, -1)
    return data, torch.empty((*shape[:-2], down, across), dtype=how.scale_dtype, device=device)


def _wants_rows_first(how: Quantisation, device: Device) -> bool:
    limits = device.limits
    targets = (library.targets.get(device.architecture) for library in limits.libraries.values())
    return how.block[0] == 1 and any(
        (mode.block, mode.dtype) == (how.block, how.scale_dtype)
        and limits.scale_layouts[mode.layout].order == "column_major"
        for target in targets
        if target and target.enabled
        for mode in target.scale_modes.values()
    )


def _is_in_cuda(x: Tensor, how: Quantisation, device: Device, next_starts_early: bool) -> bool:
    return views_as_matrix(x) and quantize_rows.applies(how, Matrix.of(as_matrix(x)), device, next_starts_early)


def quantiser_seconds(x: Tensor, how: Quantisation, device: Device, next_starts_early: bool) -> float:
    """What quantising is predicted to add to the product that follows."""
    cost, moved_bytes = device.costs["quantiser"], x.numel() * (x.itemsize + 1)
    if next_starts_early and _is_in_cuda(x, how, device, True):
        return cost.cuda_latency_us / 1e6 + device.moving_seconds(moved_bytes)
    passes = 1 + (how.block == (WHOLE, WHOLE) and how.source == "measured")
    # A GEMM stalls behind a kernel that it cannot overlap.
    return device.pass_seconds(moved_bytes + (passes - 1) * x.nbytes, passes) + passes * cost.stall_us / 1e6


def warn_of_cuda(error: Exception, description: Device) -> None:
    """Once for each reason why a CUDA quantiser cannot be loaded."""
    if (key := (description, str(error))) not in _warned.entries:
        _warned.put(key, True)
        instead = "Triton's" if description.has_triton else "torch's"
        warnings.warn(f"gemm_backends passes over the CUDA quantiser: {error}. It runs {instead}", stacklevel=2)


def bind_quantiser(
    x: Tensor,
    how: Quantisation,
    description: Device,
    into: tuple[Matrix, Matrix] | None = None,
    next_starts_early: bool = False,
) -> Quantise:
    """For inputs laid out as `x`. `into` asks for padded results, which need `x` to be, or to stack into, a matrix.

    `next_starts_early` promises that each call is followed by a route that `starts_early`.
    """
    if into:
        data, scale = (matrix.allocate(torch.device("meta")) for matrix in into)
    else:
        data, scale = empty_result(x.shape, how, description, "meta")
    allocate_data, allocate_scale = (vendor.allocator_like(result, x.device) for result in (data, scale))
    # One-row blocks ignore the leading axes, and one tall matrix fills tiles better than many short ones.
    stack = into is not None or (how.block[0] == 1 and views_as_matrix(x))

    def grouped(tensor: Tensor) -> Tensor:
        groups, rows = math.prod(tensor.shape[:-2]), tensor.shape[-2]
        return tensor.reshape((1, groups * rows, tensor.shape[-1]) if stack else (groups, rows, tensor.shape[-1]))

    def fill_in_torch(x: Tensor, given: Tensor | None, data: Tensor, scale: Tensor) -> None:
        quantize_torch.quantize_into(how, grouped(x.detach()), given, grouped(data), grouped(scale))

    fill: Callable[[Tensor, Tensor | None, Tensor, Tensor], None] = fill_in_torch
    copies = False
    if _is_in_cuda(x, how, description, next_starts_early) and data.is_contiguous() and data.numel() == x.numel():
        try:
            matrices = Matrix.of(as_matrix(x)), Matrix.of(grouped(scale)[0])
            fill = quantize_rows.bind(how, *matrices, next_starts_early, x.device)
        except (ImportError, RuntimeError) as error:  # the others give the same bytes
            warn_of_cuda(error, description)
    if fill is fill_in_torch and description.has_triton and x.numel():
        from gemm_backends._casts import cast_checks, quantize_triton

        example = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        cast = quantize_triton.Cast.of(how, grouped(example), grouped(data), grouped(scale), description)
        if cast.fits(description):
            check_of = functools.partial(cast_checks.of_cast, cast, description)
            fill = first_use.checked(cast.bind(description), fill_in_torch, check_of, description)
            copies = not can_view(example, grouped(example).shape)

    def run(x: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
        data, scale = allocate_data(), allocate_scale()
        fill(grouped(x.detach()) if copies else x, None if given is None else grouped(given), data, scale)
        return data, scale

    return run
