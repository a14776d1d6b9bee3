"""`prepare`'s share of re-basing: a weight under one scale for each row, and what gives its own bytes back."""

import itertools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_backends._formats.blocks import SCALINGS, ceil_div, round_up
from gemm_backends._formats.encodings import E8M0, E8M0_NAN, ENCODINGS, as_bits
from gemm_backends._formats.stored import Holding, Stored
from gemm_backends._ops.dispatch import define
from gemm_backends._runtime import vendor
from gemm_backends._runtime.probe import describe
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Operand

_MX = SCALINGS["mxfp8"]
LARGEST_TOP = 127  # one. A row's scale stands in for its smaller ones, and must not overflow where they would not.
_BYTES_PER_CHANGE = 9  # its place and its code
_ALIGNMENT = 16

# The lists of changes that a graph reads, and that a refill therefore cannot replace with longer ones.
_captured: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Changes(NamedTuple):
    """The codes that shifting back does not restore. An entry whose difference is zero is a spare."""

    places: Tensor  # counted through the whole stack
    differences: Tensor  # bytes, to be added modulo 256
    firsts: tuple[int, ...] = ()  # of each matrix of a stack, and the end


class Restored(Stored):
    """The weight as it was given. Each use of `data` makes it anew, so that nothing gets the rounded codes unasked."""

    def __init__(self, rebased: Stored, scale: Tensor, changes: Changes) -> None:
        """It keeps the re-based form's tensors, which a graph may read even once no call does."""
        assert rebased.extent is not None
        self.like = rebased.data[..., : rebased.extent[0], : rebased.extent[1]].detach()
        self.tops, self.beside, self.scale, self.block, self.changes = rebased.scale, rebased.named, scale, _MX, changes

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return _restore(self.like, as_bits(self.tops), as_bits(self.scale), *self.changes[:2])

    def part(self, leading: tuple[int | slice, ...]) -> Tensor:
        if not (leading and self.changes.firsts) or self.like.is_meta:
            return super().part(leading)
        (index,), (places, differences, firsts) = leading, self.changes
        chosen = range(len(self.like))[index]
        start, count = (chosen, 1) if isinstance(chosen, int) else (chosen.start, len(chosen))
        own = slice(firsts[start], firsts[start + count])
        matrices = self.like[index], as_bits(self.tops)[index], as_bits(self.scale)[index]
        return _restore(*matrices, places[own] - start * self.like[0].numel(), differences[own])


def _operand(data: Tensor, scale: Tensor) -> Operand:
    return Operand(Matrix.of(data), Matrix.of(scale), _MX)


def _matrices(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Those of each weight of a stack in turn, or of the only one."""
    return zip(*tensors, strict=True) if tensors[0].dim() == 3 else (tensors,)


def _run_restore(codes: Tensor, tops: Tensor, scale: Tensor, places: Tensor, differences: Tensor) -> Tensor:
    from gemm_backends._casts import rebase

    data = codes.new_empty(codes.shape)
    with vendor.selected(codes.device):
        for matrices in _matrices(codes, scale, data, tops):
            rebase.shift_back(_operand(*matrices[:2]), describe(codes.device), *matrices)
    as_bits(data).view(-1).index_add_(0, places, differences)
    if vendor.capturing(codes.device):
        _captured.add(places.untyped_storage())
    return data


_restore = define(
    "restore(Tensor codes, Tensor tops, Tensor scale, Tensor places, Tensor differences) -> Tensor",
    _run_restore,
    lambda codes, *rest: codes.new_empty(codes.shape),
)


class Attempt(NamedTuple):
    forms: tuple[Restored, Stored] | None  # the weight as it is shown, and as products take it
    harmed: bool = False  # the guard would refuse it in every product


def rebase_once(data: Tensor, scale: Tensor, held: Matrix, room: float, device: Device, refillable: bool) -> Attempt:
    """For a weight or a stack of them, each laid out as `held`. Meta tensors are taken to pass.

    Has no `forms` if a weight needs more than `room` bytes beside its codes and scales, or if some input could make the
    rounding matter. That includes an input on the other side, except for a stack, whose gradient restores it.
    """
    *leading, n, k = data.shape
    count, rows = rebased.norm_count(held.shape[1]), round_up(held.shape[0], _ALIGNMENT)
    pitch = rows + round_up(2 * count, _ALIGNMENT)  # the bytes of the rows' scales and the norms
    if room < pitch or not rebased.norms_fit(k, held.shape[1]):
        return Attempt(None)

    def zeros(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.zeros((*leading, *shape), dtype=dtype, device=data.device)

    codes, tops = held.stacked(leading[0] if leading else None).allocate(data.device), zeros(rows, 1)
    as_bits(codes).zero_()
    named = {"norms": zeros(1, (pitch - rows) // 2, dtype=torch.bfloat16)}
    if refillable := refillable and not leading:  # a grouped GEMM reads no flag
        named |= {
            "flag": zeros(1),
            "given_scale": zeros(held.shape[0], round_up(held.shape[1], rebased.GROUP) // _MX[1]),
        }
    own = named["given_scale"][:n, : scale.shape[1]] if refillable else zeros(*scale.shape[-2:])
    scale = own.copy_(as_bits(scale)).view(E8M0).detach()
    nothing = (tops.new_empty(0, dtype=torch.int64), tops.new_empty(0))
    changes = [nothing] if data.is_meta else []
    for index, matrices in enumerate(() if data.is_meta else _matrices(data, scale, codes, tops, named["norms"])):
        from gemm_backends._casts import rebase

        given, own_scale, own_codes, own_tops, norms = matrices
        given, norms = as_bits(given).contiguous().view(data.dtype), norms[0, :count]
        rebase.rebase_weight(_operand(given, own_scale), device, given, own_scale, own_codes, own_tops, norms)
        if not norms[-ceil_div(k, rebased.GROUP) :].float().sum().sqrt() <= rebased.MAX_WEIGHT_LOSS:
            return Attempt(None, harmed=not leading)
        lost = as_bits(given) - as_bits(_run_restore(own_codes[:n, :k], own_tops, own_scale, *nothing))
        if _BYTES_PER_CHANGE * int(lost.count_nonzero()) > room - pitch or own_tops[:n].max() > LARGEST_TOP:
            return Attempt(None)
        places = lost.view(-1).nonzero()[:, 0]
        if not leading and not _transposed_loss(own_codes, places // k) <= rebased.MAX_WEIGHT_LOSS:
            return Attempt(None)
        changes.append((places + index * n * k, lost.view(-1)[places]))
    prepared = Stored(codes, tops.view(E8M0), SCALINGS["rowwise"], (n, k), "rebased", named)
    firsts = (0, *itertools.accumulate(len(places) for places, _ in changes)) if leading else ()
    places, differences = (torch.cat(parts) for parts in zip(*changes, strict=True))
    return Attempt((Restored(prepared, scale, Changes(places, differences, firsts)), prepared))


def refill_rebased(shown: Restored, held: Stored, data: Tensor, scale: Tensor, room: float, device: Device) -> bool:
    """Overwrites a refillable weight. Once it has held codes as given it always does, as a graph may expect that.

    A stack cannot hold them so. It is then left as it was, and the result is False.
    """
    attempt = rebase_once(data, scale, Matrix.of(held.data), room, device, True)
    places, differences, _ = shown.changes
    if attempt.forms and held.holding == "rebased":
        restored, prepared = attempt.forms
        count = len(restored.changes.places)
        if places.untyped_storage() not in _captured:
            shown.changes = restored.changes
        elif count <= len(places):
            places[:count], differences[:count], differences[count:] = *restored.changes[:2], 0
        if count <= len(shown.changes.places):
            shown.changes = shown.changes._replace(firsts=restored.changes.firsts)
            as_bits(shown.scale).copy_(as_bits(scale))
            for own, new in zip(
                *((each.data, each.scale, *each.named.values()) for each in (held, prepared)), strict=True
            ):
                as_bits(own).copy_(as_bits(new))
            return True
    if data.dim() > 2:
        return False
    hold_as_given(shown, held, data, scale, attempt.harmed)
    return True


def hold_as_given(shown: Restored, held: Stored, data: Tensor, scale: Tensor, harmed: bool) -> None:
    """Overwrites a refillable weight with codes that are not re-based, and sets the flag that says so."""
    as_bits(shown.like).copy_(as_bits(data))
    as_bits(shown.scale).copy_(as_bits(scale))
    as_bits(shown.tops).fill_(E8M0_NAN)
    shown.beside["norms"].fill_(torch.nan), shown.beside["flag"].fill_(1), shown.changes.differences.zero_()
    vars(held).update(vars(unshifted(held.data, shown, "harmed" if harmed else "plain")), token=None)


def unshifted(codes: Tensor, shown: Restored, holding: Holding) -> Stored:
    """What GEMMs take of a refillable weight whose codes are as given."""
    n, k = shown.like.shape
    return Stored(codes, shown.beside["given_scale"].view(E8M0), _MX, (n, k), holding)


def _transposed_loss(codes: Tensor, changed_rows: Tensor) -> Tensor:
    """The weight's loss in `linear`'s gradient, which sums along N. A code is off by at most half the least one."""
    least = torch.finfo(codes.dtype).smallest_normal / 2 ** ENCODINGS[codes.dtype].mantissa_bits
    norms = torch.linalg.vector_norm(codes.to(torch.bfloat16), dim=1, dtype=torch.float32)
    return (least / 2 / norms[changed_rows]).norm()  # type: ignore[no-any-return]
