"""`bind_quantiser` as a quick function of the number of rows, where the CUDA kernel does the work."""

from collections.abc import Callable

from torch import Tensor

from gemm_backends._casts import quantize_rows
from gemm_backends._casts.quantiser import Quantise, empty_result
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.views import as_matrix, views_as_matrix
from gemm_backends._runtime import launches, vendor
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix
from gemm_backends._spec.rows import matrix_with_rows


def quantiser_for_rows(
    x: Tensor, how: Quantisation, description: Device, next_starts_early: bool
) -> Callable[[int], Quantise | None] | None:
    """For inputs whose rows lie as `x`'s do. Where this or its function returns None, `bind_quantiser` must serve."""
    if not (views_as_matrix(x) and quantize_rows.applies(how, given := Matrix.of(as_matrix(x)), description)):
        return None
    scales, device = Matrix.of(empty_result(given.shape, how, description, "meta")[1]), x.device
    k, current_stream = given.shape[1], vendor.stream_getter(device)

    def describe(m: int) -> launches.Described:
        return [
            quantize_rows.launch(how, matrix_with_rows(given, m), matrix_with_rows(scales, m), next_starts_early)
        ], 0

    described = launches.for_any_rows(describe, given.shape[0])

    def bind(m: int) -> Quantise | None:
        try:
            launch = launches.load(described(m)[0], device)
        except (ImportError, RuntimeError):
            return None
        own = matrix_with_rows(scales, m)
        allocate_data = vendor.allocator((m, k), how.dtype, device, (k, 1))
        allocate_scale = vendor.allocator(own.shape, own.dtype, device, own.strides)

        def run(x: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
            data, scale = allocate_data(), allocate_scale()
            launch((x.data_ptr(), data.data_ptr(), scale.data_ptr()), current_stream())
            return data, scale

        return run

    return bind
