"""The casts of a training step in CUDA: of a matrix, of its transpose, or of both. See quantize_tiles.cu."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._formats.blocks import WHOLE, ceil_div
from gemm_backends._formats.format import FORMATS
from gemm_backends._runtime import cuda_source, launches, vendor
from gemm_backends._runtime.arguments import I64, Place, Struct
from gemm_backends._runtime.launches import Function, Launch
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix

_TILE, _PATCH, _THREADS = 128, 8, 256
_BAND = 4  # rows of tiles
_MEASURE_CTAS_PER_SM = 4
_MOST_PARTS = 16  # of a line's maximum that a cast reads. More are joined first
_MOST_TILES = 2**23
_SCALES = {(form.block, form.scale_dtype) for form in FORMATS.values()}
_X, _GIVEN, _FIRST_RESULT = Place(0), Place(1), 2

# The codes and the scales of x, then perhaps of its transpose. Their rows are dense, and may be padded with zeros.
Results = Sequence[Matrix]


def _is_turned(x: Matrix) -> bool:
    return x.strides[1] != 1


def applies(how: Quantisation, x: Matrix, results: Results, device: Device) -> bool:
    axis = 0 if _is_turned(x) else 1
    lengths = (x.shape[axis], x.strides[1 - axis], *(data.shape[1] for data in results[::2]))
    is_aligned = x.strides[axis] == 1 and x.alignment % 16 == 0 and math.gcd(*lengths) % _PATCH == 0
    tiles = math.prod(ceil_div(extent, _TILE) for extent in x.shape)
    is_known = (how.block, how.scale_dtype) in _SCALES and how.rounding == "up"
    return device.runs_hopper_kernels and is_known and is_aligned and 0 < tiles <= _MOST_TILES


def describe(
    how: Quantisation, x: Matrix, results: Results, given: torch.dtype | None, device: Device
) -> tuple[list[Launch], int]:
    """The launches, and the bytes of scratch memory whose address comes last. Only one scale in all may be `given`."""
    turned = _is_turned(x)
    rows, columns = x.shape[::-1] if turned else x.shape
    tiles = ceil_div(rows, _TILE), ceil_div(columns, _TILE)
    sides = [side ^ turned for side in range(len(results) // 2)]  # of the kernel, which reads along rows
    one_scale, block, count = how.block[0] != 1, max(how.block[1], 0), math.prod(tiles)
    measures, scratch = how.block[1] == WHOLE and given is None, _FIRST_RESULT + len(results)
    measure_ctas = min(count, _MEASURE_CTAS_PER_SM * device.multiprocessors) if one_scale else count
    maxima_bytes = 4 * measures * (measure_ctas if one_scale else count * _TILE)  # of one side
    joins = measures and not one_scale and max(tiles[1 - side] for side in sides) > _MOST_PARTS

    def result(side: int) -> Struct:
        is_wanted = side in sides
        index = sides.index(side) * 2 if is_wanted else 0
        data, scale = results[index : index + 2]
        return {
            "codes": Place(_FIRST_RESULT + index),
            "scales": Place(_FIRST_RESULT + index + 1),
            "maxima": Place(scratch, index // 2 * maxima_bytes) if measures else None,
            "line_stride": I64(scale.strides[0]),
            "block_stride": I64(scale.strides[1]),
            "lines": data.shape[0] * is_wanted,
            "length": data.shape[1],
            "blocks": scale.shape[1],
            "parts": is_wanted * (1 if joins else tiles[1 - side]),
        }

    arguments: Struct = {
        "x": _X,
        "stride_bytes": I64(x.strides[turned] * x.dtype.itemsize),
        "rows": rows,
        "columns": columns,
        "down": tiles[0],
        "across": tiles[1],
        "found": Place(scratch) if measures else _GIVEN,
        "maxima": Place(scratch) if measures else None,
        "count": measure_ctas if measures else 1,
        "found_type": cuda_source.WIDE_TYPES.index(given or torch.float32),
        "is_scale": how.source == "scale",
        "band": min(_BAND, tiles[0]),
        "results": [result(0), result(1)],
    }
    macros = {
        "X_TYPE": cuda_source.WIDE_TYPES.index(x.dtype),
        "E5M2": how.dtype == torch.float8_e5m2,
        "BLOCK": block,
        "ONE_SCALE": one_scale,
        "STRAIGHT": 0 in sides,
        "FLIPPED": 1 in sides,
    }
    source = cuda_source.Source.of(Path(__file__).with_suffix(".cu"), macros)
    grids = {
        "measure_tiles": measures * measure_ctas,
        "join_maxima": joins * sum(tiles[side] for side in sides) * _TILE // 32,
        "cast_tiles": count,
    }
    return [
        Launch(Function(source, name, _THREADS, prefers_shared=False), ctas, arguments)
        for name, ctas in grids.items()
        if ctas
    ], maxima_bytes * len(sides)


def bind(
    how: Quantisation, x: Matrix, results: Results, given: torch.dtype | None, description: Device, device: torch.device
) -> Callable[..., None]:
    """A function of x, what is given and the results. Raises RuntimeError if a kernel cannot be loaded."""
    described, scratch_bytes = describe(how, x, results, given, description)
    run = vendor.with_scratch(scratch_bytes, device, launches.load(described, device))
    current_stream = vendor.stream_getter(device)

    def fill(*tensors: Tensor | None) -> None:
        run(tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors]), current_stream())

    return fill
