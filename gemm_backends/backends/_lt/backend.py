"""`cublaslt` and `hipblaslt`: the vendor libraries' own FP8 kernels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._formats.blocks import WHOLE, block_name, ceil_div, effective_block, grid_shape
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.rows import with_rows
from gemm_backends.backends import PROTOCOL_VERSION, Device, Kernel, Problem, Route
from gemm_backends.backends._lt import four_bit, rescaled
from gemm_backends.backends._lt.library import CHOICES, Library, find_library

_SCALAR = "tensorwise"  # the product that the rescaled route runs with no scales
_RESCALED = "rescaled"


class LtBackend:
    protocol_version = PROTOCOL_VERSION

    def __init__(self, name: str) -> None:
        self.name = name

    def unavailable(self, device: Device) -> str | None:
        library = find_library(self.name, device)
        return library if isinstance(library, str) else None

    def routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        library = self._library_for(problem, device)
        if isinstance(library, str):
            return library
        a, b = problem.a, problem.b
        seconds = {
            name: _seconds(library, name, problem)
            for name in library.target.products
            if library.fits_scales(name, problem)
        }
        # Finer scales never make a product quicker, whatever the speed table's rows, each fitted alone, may predict.
        counts = {name: library.scale_count(name, problem) for name in seconds}
        least = max((seconds[name] for name in seconds if counts[name] == min(counts.values())), default=0)
        offers = [
            library.route(name, problem, (a.data.dtype, b.data.dtype), max(least, seconds[name])) for name in seconds
        ]
        # What the library cannot add itself is added to a float32 result, so a route that has one is complete.
        complete = any(isinstance(offer, Route) and torch.float32 in dict(offer.outputs) for offer in offers)
        if not complete and (offer := _rescaled_route(library, problem)):
            offers.append(offer)
        if not offers:
            return (
                f"it has no mode for {block_name(a.block)} x {block_name(b.block)} scales on {device.architecture}, "
                f"only {library.describe_modes()}"
            )
        return [offer for offer in offers if isinstance(offer, Route)] or str(offers[0])

    def batched_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        library = self._library_for(problem, device)
        if isinstance(library, str):
            return library
        types, offers = (problem.a.data.dtype, problem.b.data.dtype), list[Route | str]()
        for name, product in library.target.products.items():
            if product.batches and library.fits_scales(name, problem):
                refusal = library.broken_batch_rule(name, problem) or _misplaced_scales(library, name, problem)
                offers.append(refusal or library.route(name, problem, types, _seconds(library, name, problem)))
        if offer := _rescaled_route(library, problem):
            offers.insert(0, library.broken_batch_rule(_SCALAR, problem) or offer)
        if not offers:
            return f"it has no batches with {block_name(problem.a.block)} x {block_name(problem.b.block)} scales"
        return [offer for offer in offers if isinstance(offer, Route)] or str(offers[0])

    def four_bit_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        library = self._library_for(problem, device)
        if isinstance(library, str):
            return library
        if problem.kind != "dense":
            return "it has no grouped four-bit product"
        types = problem.a.data.dtype, problem.b.data.dtype
        offers = [
            library.route(name, problem, types, _seconds(library, name, problem))
            for name in library.target.products
            if library.fits_scales(name, problem)
        ]
        if problem.global_scales:
            offers = [each for offer in offers for each in four_bit.with_global_scales(library, offer, problem)]
        if not offers:
            return f"it has no four-bit product for these operands on {device.architecture}"
        return [offer for offer in offers if isinstance(offer, Route)] or str(offers[0])

    def _library_for(self, problem: Problem, device: Device) -> Library | str:
        library = find_library(self.name, device)
        if isinstance(library, str):
            return library
        if problem.a.scale is None:
            return f"it needs both operands {'quantised' if problem.is_packed else 'in FP8'}"
        if problem.precision == "exact":
            return "precision='exact' rules out FP8 tensor cores, which accumulate in less than float32"
        return library

    def choices(self, route: Route, problem: Problem, device: Device) -> Sequence[tuple[int, ...]]:
        return CHOICES

    def bind(self, route: Route, problem: Problem, device: Device, torch_device: torch.device) -> Kernel:
        library = find_library(self.name, device)
        if isinstance(library, str):
            raise UnsupportedError(library)
        if problem.b.global_scale:
            return four_bit.bind(library, route, problem, torch_device)
        if route.name == _RESCALED:
            return _bind_rescaled(library, problem, torch_device, route.choice)
        return library.bind(route.name, problem, torch_device, route.choice)

    def bind_rows(
        self, route: Route, problem: Problem, device: Device, torch_device: torch.device
    ) -> Callable[[int], Kernel]:
        return lambda m: self.bind(route, with_rows(problem, m), device, torch_device)


def _seconds(library: Library, name: str, problem: Problem) -> float:
    count = problem.out.groups or 1
    flops, tiles = 2 * problem.m * problem.n * problem.k, ceil_div(problem.m, 128) * ceil_div(problem.n, 128)
    moved_bytes = problem.a.data.bytes + problem.b.data.bytes + problem.out.bytes
    if problem.a.is_packed and problem.b.is_packed:  # every card that has four bits is at least twice as quick in them
        flops //= 2
    return library.device.route_seconds(
        library.name, name, 0, count * flops, moved_bytes, problem.k, count * tiles, problem.m
    )


def _misplaced_scales(library: Library, name: str, problem: Problem) -> str | None:
    """Neither library has a stride for a batch's scales."""
    batches, formats = library.target.products[name].batches, library.scale_formats(name)
    assert batches and formats
    if batches.scales == "shared":
        # A copy, to another type or address, would have a scale for each matrix.
        as_given = all(
            side.scale
            and (side.scale.dtype, side.scale.group_stride) == (wanted.dtype, 0)
            and side.scale.alignment >= library.target.alignment_bytes
            for side, wanted in zip((problem.a, problem.b), formats, strict=True)
        )
        return None if as_given else f"its {name} product takes one scale for the whole batch"
    for side, rows, wanted in zip((problem.a, problem.b), (problem.m, problem.n), formats, strict=True):
        grid = grid_shape((rows, problem.k), wanted.block)
        if wanted.layout.shape(grid) != grid:
            return f"its batched {name} product needs whole tiles of scales"
        if side.scale and side.scale.tiling and side.scale.group_stride != math.prod(grid):
            return f"its batched {name} product needs each matrix's scales to follow the last one's"
    return None


def _rescaled_route(library: Library, problem: Problem) -> Route | str | None:
    """For scales that do not change along K: the library's unscaled float32 GEMM, then our epilogue."""
    a, b, device = problem.a, problem.b, library.device
    scalar = library.target.products.get(_SCALAR)
    if not (device.has_triton and scalar and torch.float32 in scalar.outputs) or any(
        effective_block(operand.block, (1, problem.k))[1] != WHOLE for operand in (a, b)
    ):
        return None
    elements = (problem.out.groups or 1) * problem.m * problem.n
    flops, acc_bytes = 2 * elements * problem.k, elements * torch.float32.itemsize
    seconds = device.route_seconds(library.name, _SCALAR, 0, flops, a.data.bytes + b.data.bytes + acc_bytes)
    seconds += device.pass_seconds(acc_bytes + problem.out.bytes)
    route = library.route(_SCALAR, problem, (a.data.dtype, b.data.dtype), seconds)
    if isinstance(route, str):
        return route
    return dataclasses.replace(rescaled.terms(route, _RESCALED), a_scales=None, b_scales=None)


def _bind_rescaled(library: Library, problem: Problem, device: torch.device, choice: tuple[int, ...]) -> Kernel:
    a, b = (dataclasses.replace(side, scale=None) for side in (problem.a, problem.b))
    run = rescaled.bind(library, _SCALAR, dataclasses.replace(problem, a=a, b=b), problem, device, choice)

    def kernel(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Tensor | None, out: Tensor) -> None:
        run((a, None, b, None), a_scale, b_scale, bias, out)

    return kernel
