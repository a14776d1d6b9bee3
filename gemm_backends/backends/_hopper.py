"""`hopper`: our own sm_90 kernel for products with few rows, in which reading the weight is most of the work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_backends import _vendor
from gemm_backends._blocks import block_name
from gemm_backends._encodings import ANY_OUTPUT_AND_BIAS, WIDE_DTYPES, dtype_name, in_family
from gemm_backends._errors import UnsupportedError
from gemm_backends._kernels.cuda import decode, decode_tiles
from gemm_backends.backends import PROTOCOL_VERSION, Device, Kernel, Problem, Route

_ALIGNMENT_BYTES = 16  # what a tensor map asks of addresses and strides
_MAX_STRIDE_BYTES = 2**40 - 1
_MAX_EXTENT = 2**30  # so that a byte's place in a row has 32 bits
_CHOICES = 12


class HopperBackend:
    name = "hopper"
    protocol_version = PROTOCOL_VERSION

    def unavailable(self, device: Device) -> str | None:
        return device.lacks_nvrtc if device.facts.hopper_kernels else f"it has no kernels for {device.architecture}"

    def routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        a, b = problem.a, problem.b
        for operand in (a, b):
            # Converting FNUZ safely needs Triton.
            if in_family(operand.data.dtype, "ocp" if device.has_triton else None) not in decode.PTX_TYPES:
                return f"it does not take {dtype_name(operand.data.dtype)}"
        if a.scale is not None and problem.precision == "exact":
            return "precision='exact' rules out FP8 tensor cores, whose sums are narrower than float32"
        if decode_tiles.scale_step(problem) is None:
            blocks = f"{block_name(a.block)} x {block_name(b.block)}"
            return f"it needs blocks that span a multiple of 32 along K; found {blocks}"
        seconds, tiles = decode_tiles.ranked(problem, device)[0]
        if max(problem.m, problem.n, problem.k, tiles.count(problem)) > _MAX_EXTENT:
            return f"it takes sizes, and counts of tiles, up to {_MAX_EXTENT}"
        return [
            Route(
                "decode",
                seconds,
                operand_alignment=_ALIGNMENT_BYTES,
                max_stride_bytes=_MAX_STRIDE_BYTES,
                outputs=ANY_OUTPUT_AND_BIAS,
                accumulates=WIDE_DTYPES,
                by_address=True,
                family="ocp",
            )
        ]

    def choices(self, route: Route, problem: Problem, device: Device) -> Sequence[tuple[int, ...]]:
        return [tiles for _, tiles in decode_tiles.ranked(problem, device)[:_CHOICES]]

    def bind(self, route: Route, problem: Problem, device: Device, torch_device: torch.device) -> Kernel:
        options = (tiles for _, tiles in decode_tiles.ranked(problem, device) if route.choice in ((), tiles))
        tiles = next(options, None)
        if tiles is None:
            raise UnsupportedError(f"it has no tiles {route.choice} for this size")
        try:
            launch = decode.bind(problem, tiles, torch_device).run
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(str(error)) from error
        stream = _vendor.stream_getter(torch_device)

        def kernel(
            a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor | None, bias: Tensor | None, out: Tensor
        ) -> None:
            launch(
                a.data_ptr(),
                0 if a_scale is None else a_scale.data_ptr(),
                b.data_ptr(),
                0 if b_scale is None else b_scale.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                out.data_ptr(),
                stream(),
            )

        return kernel
