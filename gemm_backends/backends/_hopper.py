"""`hopper`: our own sm_90 kernel for products with few rows, in which reading the weight is most of the work."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_backends import _vendor
from gemm_backends._blocks import block_name
from gemm_backends._encodings import ANY_OUTPUT_AND_BIAS, WIDE_DTYPES, dtype_name, in_family
from gemm_backends._errors import UnsupportedError
from gemm_backends._kernels.cuda import decode, decode_tiles, source, widen_tokens
from gemm_backends._kernels.cuda.decode_tiles import Tiles
from gemm_backends.backends import PROTOCOL_VERSION, Device, Kernel, Problem, Route

_ALIGNMENT_BYTES = 16  # what a tensor map asks of addresses and strides
_MAX_STRIDE_BYTES = 2**40 - 1
_MAX_EXTENT = 2**30  # so that a byte's place in a row has 32 bits
_CHOICES = 12
# Scaling a sum for every 32 of K takes longer than a BF16 product once there are many rows.
_AS_GIVEN, _WIDENED = "decode", "widened"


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
        names = [_AS_GIVEN] * (a.scale is None or problem.precision != "exact")
        names += [_WIDENED] * widen_tokens.applies(problem)
        if not names:
            return "precision='exact' rules out FP8 tensor cores, whose sums are narrower than float32"
        if decode_tiles.scale_step(problem) is None:
            blocks = f"{block_name(a.block)} x {block_name(b.block)}"
            return f"it needs blocks that span a multiple of 32 along K; found {blocks}"
        routes = []
        for name in names:
            seconds, tiles = _ranked(name, problem, device)[0]
            counts = [tiles.count(problem)]
            if name == _WIDENED:
                seconds += widen_tokens.seconds(problem, device)
                counts.append(widen_tokens.block_count(problem))
            if max(problem.m, problem.n, problem.k, *counts) <= _MAX_EXTENT:
                routes.append(_route(name, seconds))
        return routes or f"it takes sizes, and counts of tiles, up to {_MAX_EXTENT}"

    def choices(self, route: Route, problem: Problem, device: Device) -> Sequence[tuple[int, ...]]:
        return [tiles for _, tiles in _ranked(route.name, problem, device)[:_CHOICES]]

    def bind(self, route: Route, problem: Problem, device: Device, torch_device: torch.device) -> Kernel:
        options = (tiles for _, tiles in _ranked(route.name, problem, device) if route.choice in ((), tiles))
        tiles = next(options, None)
        if tiles is None:
            raise UnsupportedError(f"it has no tiles {route.choice} for this size")
        try:
            return bind_tiles(route.name, problem, tiles, torch_device)
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(str(error)) from error


def _ranked(name: str, problem: Problem, device: Device) -> list[tuple[float, Tiles]]:
    return decode_tiles.ranked(widen_tokens.widened(problem) if name == _WIDENED else problem, device)


def _route(name: str, seconds: float) -> Route:
    return Route(
        name,
        seconds,
        operand_alignment=_ALIGNMENT_BYTES,
        max_stride_bytes=_MAX_STRIDE_BYTES,
        outputs=ANY_OUTPUT_AND_BIAS,
        accumulates=WIDE_DTYPES,
        by_address=True,
        family="ocp",
    )


def bind_tiles(name: str, problem: Problem, tiles: Tiles, device: torch.device) -> Kernel:
    current_stream = _vendor.stream_getter(device)
    multiply = decode.bind(widen_tokens.widened(problem) if name == _WIDENED else problem, tiles, device).run
    widen = widen_tokens.bind(problem, device).run if name == _WIDENED else None
    value_bytes, scale_bytes = widen_tokens.result_bytes(problem)
    allocate = functools.partial(torch.empty, value_bytes + scale_bytes, dtype=torch.uint8, device=device)

    def kernel(
        a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> None:
        assert b_scale is not None  # only activations can be wide
        stream, x, x_scale = current_stream(), a.data_ptr(), 0 if a_scale is None else a_scale.data_ptr()
        if widen:
            scratch = allocate()
            wide = scratch.data_ptr()
            widen((x, x_scale, wide, wide + value_bytes), stream)
            x, x_scale = wide, wide + value_bytes
        bias_address = 0 if bias is None else bias.data_ptr()
        multiply((x, b.data_ptr(), x_scale, b_scale.data_ptr(), bias_address, out.data_ptr()), stream)

    return kernel
