"""`bind_quantiser` as a quick function of the number of rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from gemm_backends._casts import quantize_rows
from gemm_backends._casts.miniature import Layout
from gemm_backends._casts.quantiser import Quantise, empty_result
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.views import as_matrix, views_as_matrix
from gemm_backends._runtime import launches, vendor
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix
from gemm_backends._spec.rows import matrix_with_rows, range_top

_Fill = Callable[[Tensor, Tensor | None, Tensor, Tensor], None]  # takes x, what is given, the codes and the scales
_FillFor = Callable[[int, Matrix], _Fill]  # takes the rows, and their scales
_MOST_VALUES = 2**28  # which fit any grid. More take longer on the GPU than binding does


def quantiser_for_rows(
    x: Tensor, how: Quantisation, description: Device, next_starts_early: bool, device: torch.device
) -> Callable[[int], Quantise | None] | None:
    """For the counts in the range of `x`'s rows. They lie as its do, and share one scale or measure their own.

    Where this or its function returns None, `bind_quantiser` must serve.
    """
    if not (x.numel() and views_as_matrix(x) and x.stride(-1) == 1):
        return None
    rows = Matrix.of(as_matrix(x))
    scales, k = Matrix.of(empty_result(rows.shape, how, description, "meta")[1]), rows.shape[1]
    fill_for: _FillFor | None
    if quantize_rows.applies(how, matrix_with_rows(rows, range_top(rows.shape[0])), description, next_starts_early):
        fill_for = _in_cuda(how, rows, scales, next_starts_early, device)
    elif not (fill_for := _in_triton(how, rows, description)):
        return None

    def bind(m: int) -> Quantise | None:
        own = matrix_with_rows(scales, m, how.block[0])
        try:
            fill = fill_for(m, own)
        except (ImportError, RuntimeError):
            return None
        allocate_data = vendor.allocator((m, k), how.dtype, device, (k, 1))
        allocate_scale = vendor.allocator(own.shape, own.dtype, device, own.strides)

        def run(x: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
            data, scale = allocate_data(), allocate_scale()
            fill(x, None if given is None else given[None], data, scale)
            return data, scale

        return run

    return bind


def _in_cuda(how: Quantisation, x: Matrix, scales: Matrix, next_starts_early: bool, device: torch.device) -> _FillFor:
    def describe(m: int) -> launches.Described:
        return [quantize_rows.launch(how, matrix_with_rows(x, m), matrix_with_rows(scales, m), next_starts_early)], 0

    key = (how, matrix_with_rows(x, 0), matrix_with_rows(scales, 0), next_starts_early)
    described, current_stream = launches.for_any_rows(describe, x.shape[0], key), vendor.stream_getter(device)

    def bind(m: int, _: Matrix) -> _Fill:
        run = launches.load(described(m)[0], device)
        return lambda x, _, data, scale: run((x.data_ptr(), data.data_ptr(), scale.data_ptr()), current_stream())

    return bind


def _in_triton(how: Quantisation, x: Matrix, description: Device) -> _FillFor | None:
    """With the tiles of the range's top, which hold any block of fewer rows. An untried GPU checks each count's own."""
    top, k = range_top(x.shape[0]), x.shape[1]
    if not (description.has_triton and description.is_measured) or top * k > _MOST_VALUES:
        return None
    from gemm_backends._casts.quantize_triton import Cast

    example = torch.empty_strided((1, top, k), (0, *x.strides), dtype=x.dtype, device="meta")
    cast = Cast.of(how, example, *empty_result(example.shape, how, description, "meta"), description)
    is_one_row = cast.x.shape[1] < top  # as a tensorwise cast may take them

    def with_rows(own: Layout, m: int) -> Layout:
        return Layout(own.dtype, (1, 1, m * k) if is_one_row else (1, m, k), (0, *own.strides[1:]))

    def bind(m: int, scales: Matrix) -> _Fill:
        layouts = (
            with_rows(cast.x, m),
            with_rows(cast.data, m),
            Layout(scales.dtype, (1, *scales.shape), (0, *scales.strides)),
        )
        return Cast(cast.how, *layouts, cast.tile, cast.measure, cast.splits).bind(description)

    return bind
