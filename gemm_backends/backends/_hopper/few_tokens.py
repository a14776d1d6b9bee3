"""Compiles few_tokens.cu for an expert layer, and describes the layer to it."""

import dataclasses
import math

import torch
from torch import Tensor

from gemm_backends._formats.blocks import ceil_div, next_power_of_2
from gemm_backends._runtime import launches, vendor
from gemm_backends._runtime.arguments import I64, Place, Struct
from gemm_backends._runtime.cuda_source import WIDE_TYPES
from gemm_backends._runtime.launches import Function, Launch
from gemm_backends._spec.device import Device
from gemm_backends._spec.expert_layer import ExpertLayer
from gemm_backends._spec.problem import Matrix
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends import Kernel
from gemm_backends.backends._hopper import row_pair, source
from gemm_backends.backends._hopper.prefill_tiles import is_aligned
from gemm_backends.backends._hopper.row_pair import Tiles

_MOST_SLOTS = 256
_MOST_CHOICES = 8
_X, _GATE_UP, _GATE_UP_SCALE, _DOWN, _DOWN_SCALE, _IDS, _WEIGHTS, _GATE_UP_BIAS, _DOWN_BIAS, _OUT = map(
    Place, range(10)
)
_GATE_UP_GLOBAL, _DOWN_GLOBAL, _SCRATCH = map(Place, range(10, 13))


def _first(layer: ExpertLayer) -> Tiles:
    pieces = layer.x.shape[1] // row_pair.piece(layer.gate_up)
    return Tiles.of(pieces, row_pair.busy_lanes(pieces), 4, 128)


def _second(layer: ExpertLayer) -> Tiles:
    """It has fewer rows, whose CTAs should all fit at once: so shorter batches."""
    pieces = layer.intermediate // row_pair.piece(layer.down)
    steps = ceil_div(pieces, lanes := row_pair.busy_lanes(pieces))
    return Tiles.of(pieces, lanes, 2 if steps % 2 == 0 and steps % 3 else 3, 256)


def _between(layer: ExpertLayer) -> Matrix:
    """Its rows have room for whole steps."""
    step_bytes = _second(layer).lanes * row_pair.piece(layer.down) * torch.float32.itemsize
    return Matrix.dense(torch.float32, (math.prod(layer.ids.shape), layer.intermediate), step_bytes)


def seconds(layer: ExpertLayer, device: Device) -> float | None:
    """Each slot reads its own expert."""
    slots, hidden = math.prod(layer.ids.shape), layer.x.shape[1]
    stacks = ((layer.gate_up, hidden), (layer.down, layer.intermediate))
    readable = is_aligned(layer.x) and all(row_pair.can_read(own, k) and not own.given_scale for own, k in stacks)
    if slots > _MOST_SLOTS or not readable:
        return None
    cost, elements = device.costs["hopper.few_tokens"], 3 * slots * hidden * layer.intermediate
    share = cost.four_bit if layer.gate_up.is_packed else 1
    return float(cost.latency_us / 1e6 + share * elements / device.rates.bandwidth_gb_s / 1e9 / cost.bandwidth)


def _strided(place: Place, matrix: Matrix | None) -> Struct:
    rows, columns = matrix.strides if matrix else (0, 0)
    dtype = matrix.dtype if matrix else torch.int32
    kind = WIDE_TYPES.index(dtype) if dtype.is_floating_point else dtype == torch.int64
    return {"data": place if matrix else None, "row_stride": I64(rows), "column_stride": I64(columns), "type": kind}


def _launch(layer: ExpertLayer, tiles: Tiles, is_first: bool) -> Launch:
    top_k = layer.ids.shape[1]
    between = _between(layer)
    choices, pairs = min(next_power_of_2(top_k), _MOST_CHOICES, tiles.threads // 32), tiles.threads // tiles.lanes
    if is_first:
        x, weight, bias, out = layer.x, layer.gate_up, layer.gate_up_bias, between
        at, columns_each = (_X, _GATE_UP, _GATE_UP_SCALE, _GATE_UP_BIAS, _SCRATCH, _GATE_UP_GLOBAL), pairs
    else:
        x, weight, bias, out = between, layer.down, layer.down_bias, layer.out
        at, columns_each = (_SCRATCH, _DOWN, _DOWN_SCALE, _DOWN_BIAS, _OUT, _DOWN_GLOBAL), 2 * pairs // choices
    codes, scale, walk, whole = weight.data.in_items(), weight.scale, scale_walk(weight, 1), weight.global_scale
    assert scale is not None
    by_expert_and_row = whole and dataclasses.replace(
        whole, strides=(whole.group_stride, whole.strides[0] * (whole.shape[0] > 1))
    )
    macros = {
        "GATE": source.gate_macro(layer.gate if is_first else None),
        **row_pair.macros(x, x.shape[1], weight, tiles),
        "CHOICES": 0 if is_first else choices,
        "DOWN_LANES": _second(layer).lanes,
        "DOWN_PIECE": row_pair.piece(layer.down),
        "COLUMNS": out.shape[1],
        "TOP_K": top_k,
        "BIASED": bias is not None,
    }
    arguments: Struct = {
        **dict(zip(("input", "codes", "scales"), at, strict=False)),
        "input_stride": I64(x.strides[0] * x.dtype.itemsize),
        "row_stride": I64(codes.strides[0]),
        "expert_stride": I64(codes.group_stride),
        "scale_row_stride": I64(walk.row_stride * scale.dtype.itemsize),
        "scale_expert_stride": I64(scale.group_stride * scale.dtype.itemsize),
        "global_scale": _strided(at[5], by_expert_and_row),
        "ids": _strided(_IDS, layer.ids),
        "weights": _strided(_WEIGHTS, layer.weights),
        "bias": _strided(at[3], bias),
        "out": at[4],
        "out_row_stride": I64(out.strides[0]),
        "out_column_stride": I64(out.strides[1]),
        "out_type": WIDE_TYPES.index(out.dtype),
        "experts": weight.data.groups,
    }
    function = Function(source.of("few_tokens.cu", macros), "gate_up" if is_first else "down", tiles.threads)
    return Launch(function, out.shape[0] * ceil_div(out.shape[1], columns_each), arguments)


def both_launches(layer: ExpertLayer) -> list[Launch]:
    return [_launch(layer, _first(layer), True), _launch(layer, _second(layer), False)]


def bind(layer: ExpertLayer, device: torch.device) -> Kernel:
    """Raises RuntimeError if a kernel cannot be compiled or loaded."""
    scratch_bytes = math.prod(layer.ids.shape) * _between(layer).strides[0] * torch.float32.itemsize
    run = vendor.with_scratch(scratch_bytes, device, launches.load(both_launches(layer), device))
    current_stream = vendor.stream_getter(device)

    def kernel(*tensors: Tensor | None) -> None:
        run(tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors]), current_stream())

    return kernel
