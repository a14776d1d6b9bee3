"""The quantiser in CUDA, for small and middling batches of rowwise and blockwise activations. See quantize_rows.cu."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.blocks import SCALINGS, WHOLE, ceil_div, next_power_of_2
from gemm_backends._runtime import cuda_source, launches, vendor
from gemm_backends._runtime.arguments import I64, Place, Struct
from gemm_backends._runtime.launches import Function, Launch
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix

_THREADS, _EIGHT = 256, 8  # a thread loads eight values at a time
# The threads that share a scale, by the most values under it.
_LANES = {128: 8, 1024: 32, 2048: 128, 8192: 256, 16384: 512, 32768: 1024}
_KINDS = [Quantisation(SCALINGS[name], torch.float8_e4m3fn, torch.float32) for name in ("rowwise", "1x128")]


def applies(how: Quantisation, x: Matrix, device: Device, next_starts_early: bool) -> bool:
    m, k = x.shape
    in_eights = x.strides[1] == 1 and not (k % _EIGHT or x.strides[0] % _EIGHT or x.alignment % 16)
    if not (device.runs_hopper_kernels and how in _KINDS and x.dtype.itemsize == 2 and in_eights):
        return False
    cost = device.costs["quantiser"]  # with more values, the Triton kernel is quicker
    most_values = cost.overlapped_most_values if next_starts_early else cost.cuda_most_values
    return 0 < m * k <= most_values and _span(how, k) <= max(_LANES)


def _span(how: Quantisation, k: int) -> int:
    return k if how.block[1] == WHOLE else how.block[1]


def _ctas(how: Quantisation, x: Matrix) -> int:
    (m, k), (threads, lanes, _) = x.shape, _shares(how, x)
    return ceil_div(m * ceil_div(k, _span(how, k)) * lanes, threads)


def _shares(how: Quantisation, x: Matrix) -> tuple[int, int, int]:
    """A CTA's threads, those that share a scale, and the eights that each holds."""
    span = _span(how, x.shape[1])
    lanes = next(lanes for most, lanes in _LANES.items() if span <= most)
    return _THREADS if lanes <= 32 else lanes, lanes, next_power_of_2(ceil_div(span, lanes * _EIGHT))


def launch(how: Quantisation, x: Matrix, scales: Matrix, next_starts_early: bool) -> Launch:
    threads, lanes, each = _shares(how, x)
    macros = {"THREADS": threads, "LANES": lanes, "EACH": each, "X_TYPE": cuda_source.WIDE_TYPES.index(x.dtype)}
    source = cuda_source.Source.of(Path(__file__).with_suffix(".cu"), {**macros, "E5M2": False})
    arguments: Struct = {
        **{name: Place(index) for index, name in enumerate(("x", "codes", "scales"))},
        "x_stride": I64(x.strides[0]),
        "scale_row_stride": I64(scales.strides[0]),
        "scale_k_stride": I64(scales.strides[1]),
        "m": x.shape[0],
        "k": x.shape[1],
        "next_starts_early": next_starts_early,
    }
    return Launch(Function(source, "quantize_rows", threads), _ctas(how, x), arguments)


def bind(
    how: Quantisation, x: Matrix, scales: Matrix, next_starts_early: bool, device: torch.device
) -> Callable[[Tensor, Tensor | None, Tensor, Tensor], None]:
    """For dense codes. It reads only the tensors' addresses. Raises RuntimeError if the kernel cannot be loaded."""
    run = launches.load([launch(how, x, scales, next_starts_early)], device)
    current_stream = vendor.stream_getter(device)
    return lambda x, _, data, scale: run((x.data_ptr(), data.data_ptr(), scale.data_ptr()), current_stream())
