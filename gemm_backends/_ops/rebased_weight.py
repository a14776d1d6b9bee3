"""`prepare`'s share of re-basing: a weight under one scale for each row, and what gives its own bytes back."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_backends import _rebased, _vendor
from gemm_backends._blocks import SCALINGS, ceil_div, round_up
from gemm_backends._device import Device, describe
from gemm_backends._encodings import E8M0, ENCODINGS, as_bits
from gemm_backends._ops.dispatch import define
from gemm_backends._problem import Matrix, Operand
from gemm_backends._stored import Stored

_MX = SCALINGS["mxfp8"]
_LARGEST_TOP = 127  # one. A row's scale stands in for its smaller ones, and must not overflow where they would not.
_BYTES_PER_CHANGE = 9  # its place and its code
_NORMS_ALIGNMENT = 16


class Restored(Stored):
    """The weight as it was given. Each use of `data` makes it anew, so that nothing gets the rounded codes unasked."""

    def __init__(self, codes: Tensor, tops: Tensor, scale: Tensor, changes: list[tuple[Tensor, Tensor]]) -> None:
        """`changes` has each matrix's places, counted through the whole stack, and its own codes there."""
        self.like, self.scale, self.block = codes, scale, _MX
        self._tops = as_bits(tops)
        self._places, self._originals = (torch.cat(parts) for parts in zip(*changes, strict=True))
        self._firsts = (0, *itertools.accumulate(len(places) for places, _ in changes))

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return _restore(self.like, self._tops, as_bits(self.scale), self._places, self._originals)

    def part(self, leading: tuple[int | slice, ...]) -> Tensor:
        if not leading or self.like.is_meta:
            return super().part(leading)
        (index,) = leading
        chosen = range(len(self.like))[index]
        start, count = (chosen, 1) if isinstance(chosen, int) else (chosen.start, len(chosen))
        own = slice(self._firsts[start], self._firsts[start + count])
        places = self._places[own] - start * self.like[0].numel()
        return _restore(self.like[index], self._tops[index], as_bits(self.scale)[index], places, self._originals[own])


def _operand(data: Tensor, scale: Tensor) -> Operand:
    return Operand(Matrix.of(data), Matrix.of(scale), _MX)


def _matrices(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Those of each weight of a stack in turn, or of the only one."""
    return zip(*tensors, strict=True) if tensors[0].dim() == 3 else (tensors,)


def _run_restore(codes: Tensor, tops: Tensor, scale: Tensor, places: Tensor, originals: Tensor) -> Tensor:
    from gemm_backends._kernels import rebase

    data = codes.new_empty(codes.shape)
    with _vendor.selected(codes.device):
        for matrices in _matrices(codes, scale, data, tops):
            rebase.shift_back(_operand(*matrices[:2]), describe(codes.device), *matrices)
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
    """For a weight or a stack of them, each laid out as `held`. Meta tensors are taken to pass.

    Has no `forms` if a weight needs more than `room` bytes beside its codes and scales, or if some input could make the
    rounding matter. That includes an input on the other side, except for a stack, which has no gradient.
    """
    *leading, n, k = data.shape
    start, stop = _rebased.scale_rows(held.shape)
    pitch = round_up(stop, _NORMS_ALIGNMENT) if leading else stop
    if room < pitch or not _rebased.norms_fit(k, held.shape[1]):
        return Attempt(None)
    codes = held.stacked(leading[0] if leading else None).allocate(data.device)
    as_bits(codes).zero_()
    tops = torch.zeros((*leading, pitch, 1), dtype=torch.uint8, device=data.device)[..., :stop, :].detach()
    scale = as_bits(scale).clone(memory_format=torch.contiguous_format).view(E8M0)
    inner, nothing = codes[..., :n, :k].detach(), (tops.new_empty(0, dtype=torch.int64), tops.new_empty(0))
    changes = [nothing] if data.is_meta else []
    for index, matrices in enumerate(() if data.is_meta else _matrices(data, scale, codes, tops)):
        from gemm_backends._kernels import rebase

        given, own_scale, own_codes, own_tops = matrices
        given, norms = as_bits(given).contiguous().view(data.dtype), own_tops[start:, 0].view(torch.bfloat16)
        rebase.rebase_weight(_operand(given, own_scale), device, given, own_scale, own_codes, own_tops, norms)
        if not norms[-ceil_div(k, _rebased.GROUP) :].float().sum().sqrt() <= _rebased.MAX_WEIGHT_LOSS:
            return Attempt(None, harmed=not leading)
        changed = as_bits(_run_restore(own_codes[:n, :k], own_tops, own_scale, *nothing)) != as_bits(given)
        if _BYTES_PER_CHANGE * int(changed.count_nonzero()) > room - pitch or own_tops[:n].max() > _LARGEST_TOP:
            return Attempt(None)
        places = changed.view(-1).nonzero()[:, 0]
        if not leading and not _transposed_loss(own_codes, places // k) <= _rebased.MAX_WEIGHT_LOSS:
            return Attempt(None)
        changes.append((places + index * n * k, as_bits(given)[changed]))
    prepared = Stored(codes, tops.view(E8M0), SCALINGS["rowwise"], (n, k), rounded=True)
    return Attempt((Restored(inner, tops, scale, changes), prepared))


def _transposed_loss(codes: Tensor, changed_rows: Tensor) -> Tensor:
    """The weight's loss in `linear`'s gradient, which sums along N. A code is off by at most half the least one."""
    least = torch.finfo(codes.dtype).smallest_normal / 2 ** ENCODINGS[codes.dtype].mantissa_bits
    norms = torch.linalg.vector_norm(codes.to(torch.bfloat16), dim=1, dtype=torch.float32)
    return (least / 2 / norms[changed_rows]).norm()  # type: ignore[no-any-return]
