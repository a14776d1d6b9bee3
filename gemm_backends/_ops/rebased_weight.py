"""`prepare`'s share of re-basing: a weight under one scale for each row, and what gives its own bytes back."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemm_backends import _rebased, _vendor
from gemm_backends._blocks import SCALINGS, ceil_div
from gemm_backends._device import Device, describe
from gemm_backends._encodings import E8M0, ENCODINGS, as_bits
from gemm_backends._ops.dispatch import define
from gemm_backends._problem import Matrix, Operand
from gemm_backends._stored import Stored

_MX = SCALINGS["mxfp8"]
_LARGEST_TOP = 127  # one. A row's scale stands in for its smaller ones, and must not overflow where they would not.
_BYTES_PER_CHANGE = 9  # its place and its code


class Restored(Stored):
    """The weight as it was given. Each use of `data` makes it anew, so that nothing gets the rounded codes unasked."""

    def __init__(self, codes: Tensor, tops: Tensor, scale: Tensor, places: Tensor, originals: Tensor) -> None:
        self.like, self.scale, self.block = codes, scale, _MX
        self._tops, self._places, self._originals = as_bits(tops), places, originals

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return _restore(self.like, self._tops, as_bits(self.scale), self._places, self._originals)


def _operand(data: Tensor, scale: Tensor) -> Operand:
    return Operand(Matrix.of(data), Matrix.of(scale), _MX)


def _run_restore(codes: Tensor, tops: Tensor, scale: Tensor, places: Tensor, originals: Tensor) -> Tensor:
    from gemm_backends._kernels import rebase

    data = codes.new_empty(codes.shape)
    with _vendor.selected(codes.device):
        rebase.shift_back(_operand(codes, scale), describe(codes.device), codes, scale, data, tops)
    as_bits(data).view(-1).index_copy_(0, places, originals)
    return data


_restore = define(
    "restore(Tensor codes, Tensor tops, Tensor scale, Tensor places, Tensor originals) -> Tensor",
    _run_restore,
    lambda codes, *rest: codes.new_empty(codes.shape),
)


class Attempt(NamedTuple):
    forms: tuple[Stored, Stored] | None  # the weight as it is shown, and as products take it
    harmed: bool = False  # the guard would refuse it in every product


def rebase_once(data: Tensor, scale: Tensor, held: Matrix, room: float, device: Device) -> Attempt:
    """Has no `forms` if they need more than `room` bytes beside the codes and scales, or if some input, on either side,
    could make the rounding matter. Meta tensors are taken to pass.
    """
    n, k = data.shape
    start, stop = _rebased.scale_rows(held.shape)
    room -= stop
    if room < 0 or not _rebased.norms_fit(k, held.shape[1]):
        return Attempt(None)
    codes = held.allocate(data.device)
    as_bits(codes).zero_()
    tops = torch.zeros((stop, 1), dtype=torch.uint8, device=data.device)
    scale = as_bits(scale).clone(memory_format=torch.contiguous_format).view(E8M0)
    inner, places, originals = codes[:n, :k].detach(), tops.new_empty(0, dtype=torch.int64), tops.new_empty(0)
    if not data.is_meta:
        from gemm_backends._kernels import rebase

        data, norms = as_bits(data).contiguous().view(data.dtype), tops[start:, 0].view(torch.bfloat16)
        rebase.rebase_weight(_operand(data, scale), device, data, scale, codes, tops, norms)
        if not norms[-ceil_div(k, _rebased.GROUP) :].float().sum().sqrt() <= _rebased.MAX_WEIGHT_LOSS:
            return Attempt(None, harmed=True)
        changed = as_bits(_run_restore(inner, tops, scale, places, originals)) != as_bits(data)
        if _BYTES_PER_CHANGE * int(changed.count_nonzero()) > room:
            return Attempt(None)
        places, originals = changed.view(-1).nonzero()[:, 0].clone(), as_bits(data)[changed]
        if not _transposed_loss(codes, places // k) <= _rebased.MAX_WEIGHT_LOSS or tops[:n].max() > _LARGEST_TOP:
            return Attempt(None)
    prepared = Stored(codes, tops.view(E8M0), SCALINGS["rowwise"], (n, k), rounded=True)
    return Attempt((Restored(inner, tops, scale, places, originals), prepared))


def _transposed_loss(codes: Tensor, changed_rows: Tensor) -> Tensor:
    """The weight's loss in `linear`'s gradient, which sums along N. A code is off by at most half the least one."""
    least = torch.finfo(codes.dtype).smallest_normal / 2 ** ENCODINGS[codes.dtype].mantissa_bits
    norms = torch.linalg.vector_norm(codes.to(torch.bfloat16), dim=1, dtype=torch.float32)
    return (least / 2 / norms[changed_rows]).norm()  # type: ignore[no-any-return]
