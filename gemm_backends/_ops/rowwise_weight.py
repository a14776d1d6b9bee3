"""An MXFP4 weight that is exactly a rowwise FP8 one, which `prepare` finds out once.

An E2M1 code times 2^6 down to 2^-8 is an e4m3 number. So a row whose scales span at most 14 binades can be expanded
under one scale with no rounding, and is then what re-basing makes of an MXFP8 row.
"""

import itertools

import torch
from torch import Tensor

from gemm_backends._casts import unpack
from gemm_backends._formats.blocks import grid_shape, round_up
from gemm_backends._formats.encodings import E8M0, E8M0_NAN, as_bits
from gemm_backends._formats.format import FORMATS
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES, Stored
from gemm_backends._ops.rebased_weight import LARGEST_TOP
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Operand

_HEADROOM, _SPAN = 6, 14  # in binades
_MX = FORMATS["mxfp8"].block
_ONE = 127  # in E8M0


def rowwise_tensors(held: Stored, room: float, device: Device) -> dict[str, Tensor]:
    """`row_scale` and `norms`, or nothing if a row spans more or they need over `room` bytes. Meta tensors pass."""
    *leading, n, k = held.shape
    count, place = rebased.norm_count(k), held.data.device
    shapes = {
        "row_scale": (round_up(n, MAX_ALIGNMENT_BYTES), 1),
        "norms": (1, round_up(count, MAX_ALIGNMENT_BYTES // 2)),
    }
    named = {
        name: torch.zeros((*leading, *shape), dtype=dtype, device=place)
        for (name, shape), dtype in zip(shapes.items(), (torch.uint8, torch.bfloat16), strict=True)
    }
    if k % _MX[1] or len(leading) > 1 or sum(tensor.nbytes for tensor in named.values()) > room:
        return {}
    for index in () if held.data.is_meta else itertools.product(*map(range, leading)):
        data, scale, rows = held.data[index], held.scale[index][:, : k // _MX[1]], named["row_scale"][index][:n]
        if not (
            _fill_row_scales(data, scale, rows)
            and _fill_norms(data, scale, rows, named["norms"][index][0, :count], device)
        ):
            return {}
    return named


def _fill_row_scales(data: Tensor, scale: Tensor, rows: Tensor) -> bool:
    """A block of zeros is exact under any scale that is a number."""
    exponents = as_bits(scale).to(torch.int16)
    counts = (as_bits(data) & 0x77).unflatten(1, (-1, _MX[1] // 2)).amax(-1) != 0
    tops = torch.where(counts.any(1, keepdim=True), (exponents * counts).amax(1, keepdim=True), _ONE)
    exact = (~counts | (exponents >= tops - _SPAN)) & (exponents != E8M0_NAN)
    shared = tops - _HEADROOM
    rows.copy_(shared)
    return bool((exact & (shared >= 0) & (shared <= LARGEST_TOP)).all())


def _fill_norms(data: Tensor, scale: Tensor, rows: Tensor, norms: Tensor, device: Device) -> bool:
    """By re-basing the expanded weight, which then moves no code."""
    from gemm_backends._casts import rebase

    codes = unpack.to_rowwise(data, scale, rows, device)
    scales = rows.expand(grid_shape(codes.shape, _MX)).view(E8M0)
    operand = Operand(Matrix.of(codes), Matrix.of(scales), _MX)
    rebase.rebase_weight(operand, device, codes, scales, torch.empty_like(codes), torch.empty_like(rows), norms)
    return bool(norms[round_up(codes.shape[1], rebased.GROUP) :].float().sum().sqrt() <= rebased.MAX_WEIGHT_LOSS)
