"""`hopper`: our own sm_90 kernels, one for GEMMs with few rows and one for those with many."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gemm_backends._formats.blocks import block_name
from gemm_backends._formats.encodings import ANY_OUTPUT_AND_BIAS, WIDE_DTYPES, dtype_name, in_family
from gemm_backends._runtime.cache import Cache
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.expert_layer import ExpertLayer
from gemm_backends._spec.rows import with_rows
from gemm_backends.backends import PROTOCOL_VERSION, Device, Kernel, Problem, Route
from gemm_backends.backends._hopper import decode_tiles, few_tokens, packed, source
from gemm_backends.backends._hopper.designs import DESIGNS, FOUR_BIT_DESIGNS, FP8_DESIGNS, MAX_EXTENT, Design

_ALIGNMENT_BYTES = 16  # what a tensor map asks of addresses and strides
_MAX_STRIDE_BYTES = 2**40 - 1
_CHOICES = 12

_chosen: Cache[tuple[int, ...]] = Cache()


class HopperBackend:
    name = "hopper"
    protocol_version = PROTOCOL_VERSION

    def unavailable(self, device: Device) -> str | None:
        return device.lacks_nvrtc if device.facts.hopper_kernels else f"it has no kernels for {device.architecture}"

    def routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        a, b = problem.a, problem.b
        for operand in (a, b):
            # Converting FNUZ safely needs Triton.
            if in_family(operand.data.dtype, "ocp" if device.has_triton else None) not in source.PTX_TYPES:
                return f"it does not take {dtype_name(operand.data.dtype)}"
        if decode_tiles.scale_step(problem) is None:
            blocks = f"{block_name(a.block)} x {block_name(b.block)}"
            return f"it needs blocks that span a multiple of 32 along K; found {blocks}"
        designs = {name: design for name, design in FP8_DESIGNS.items() if design.applies(problem)}
        if not designs:
            if problem.kind == "grouped_k":
                return "along K it takes only FP8 operands, and not precision='exact'"
            return "precision='exact' rules out FP8 tensor cores, whose accumulators are narrower than float32"
        return _routes(designs, problem, device)

    def grouped_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        for dtype in (problem.a.data.dtype, problem.b.data.dtype):
            if dtype not in source.PTX_TYPES:
                return f"its grouped kernels do not take {dtype_name(dtype)}"
        if problem.n * problem.routing.groups > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows of weights in all"
        return self.routes(problem, device)

    def grouped_k_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        out = problem.out
        if (out.groups or 0) * out.group_stride // out.strides[0] > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows of outputs in all"
        return self.grouped_routes(problem, device)

    def four_bit_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        designs = {name: design for name, design in FOUR_BIT_DESIGNS.items() if design.applies(problem)}
        if problem.kind not in ("dense", "grouped") or not designs:
            return packed.WANTED
        if not packed.reads_scales(problem):
            return "it needs a four-bit weight's scales in rows that start at multiples of 4 bytes"
        if problem.n * problem.routing.groups > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows of weights in all"
        return _routes(designs, problem, device)

    def layer_seconds(self, layer: ExpertLayer, device: Device) -> float | None:
        return few_tokens.seconds(layer, device)

    def bind_layer(self, layer: ExpertLayer, device: Device, torch_device: torch.device) -> Kernel:
        with _as_refusal():
            return few_tokens.bind(layer, torch_device)

    def choices(self, route: Route, problem: Problem, device: Device) -> Sequence[tuple[int, ...]]:
        return [tiles for _, tiles in DESIGNS[route.name].ranked(problem, device)[:_CHOICES]]

    def bind(self, route: Route, problem: Problem, device: Device, torch_device: torch.device) -> Kernel:
        tiles = _tiles(route, problem, device)
        with _as_refusal():
            return DESIGNS[route.name].bind(problem, tiles, device, torch_device)

    def bind_rows(
        self, route: Route, problem: Problem, device: Device, torch_device: torch.device
    ) -> Callable[[int], Kernel]:
        return DESIGNS[route.name].bind_rows(problem, _tiles(route, problem, device), device, torch_device)


def _tiles(route: Route, problem: Problem, device: Device) -> tuple[int, ...]:
    """Those that were chosen, or else the best for the range of M."""
    planned = with_rows(problem, route.planned_rows) if route.planned_rows and not route.choice else problem
    if (found := _chosen.entries.get(key := (route.name, route.choice, planned, device))) is not None:
        return found
    for _, tiles in DESIGNS[route.name].ranked(planned, device):
        # A tuning file may hold a choice without the fields that have defaults.
        if not route.choice or tiles in (route.choice, (*route.choice, *tiles._field_defaults.values())):
            return _chosen.put(key, tiles)
    raise UnsupportedError(f"it has no tiles {route.choice} for this size")


def _routes(designs: Mapping[str, Design[Any]], problem: Problem, device: Device) -> Sequence[Route] | str:
    return [
        Route(
            name,
            ranked[0][0],
            operand_alignment=_ALIGNMENT_BYTES,
            max_stride_bytes=_MAX_STRIDE_BYTES,
            outputs=ANY_OUTPUT_AND_BIAS,
            accumulates=WIDE_DTYPES,
            family="ocp",
            by_address=True,
            adapts=True,
            starts_early=True,
            **design.terms(problem),
        )
        for name, design in designs.items()
        if max(problem.m, problem.n, problem.k) <= MAX_EXTENT and (ranked := design.ranked(problem, device))
    ] or f"it takes sizes, and counts of tiles, up to {MAX_EXTENT}"


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(str(error)) from error
