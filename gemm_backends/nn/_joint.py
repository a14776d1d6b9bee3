"""The weights of layers that read one input, laid end to end so that one GEMM serves them all."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._formats.blocks import SCALINGS, WHOLE
from gemm_backends._formats.cat import cat
from gemm_backends._formats.encodings import as_bits, fill_scales_with_nan
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES, Stored
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._ops.flat_weight import unflatten
from gemm_backends._ops.prepare import refill
from gemm_backends._ops.rebased_weight import hold_as_given
from gemm_backends._runtime import vendor
from gemm_backends._runtime.probe import describe
from gemm_backends.nn._held import HeldWeight

_SHARED = ("codes", "given_scale")  # a member's others are small, and stay its own


class Joint:
    """A prepared weight whose rows are its members' memory. Only they keep it alive, and a refill of one reaches it."""

    def __init__(self, whole: HeldWeight, members: Sequence[HeldWeight]) -> None:
        self.whole, self.members = whole, [weakref.ref(member) for member in members]
        self.weight, self.width = _value(whole), whole.layout.shape[1]
        self._lock = threading.Lock()
        self.sizes = [member.layout.shape[0] for member in members]
        self.versions = [member.tensors["scales"]._version for member in members]

    def watch(self, members: Sequence[HeldWeight]) -> None:
        """Once they lie in it."""
        self._aliases = [_aliases(_value(member)._stored.scale) for member in members]
        for member in members:
            member.joint, _value(member)._stored.lent = self, False

    def take_lent_scales(self, member: HeldWeight) -> None:
        """A write to a scale that was handed out need leave no trace, so it is copied for as long as anyone has it."""
        own, whole = _value(member)._stored, self.weight._stored
        index = [each() for each in self.members].index(member)
        # A captured copy has not run yet.
        own.lent = _aliases(own.scale) > self._aliases[index] or vendor.capturing(own.scale.device)
        if "given_scale" not in member.tensors:  # which is shared
            rows, height = _spans(self.sizes)[index], whole.block[0]
            as_bits(whole.scale)[rows.start // height : rows.stop // height].copy_(as_bits(own.scale))

    def follow(self) -> None:
        """After a member's refill, which has written its own rows."""
        with self._lock:
            members = [member for each in self.members if (member := each()) and member.joint is self]
            if len(members) == len(self.members):
                self._refill(members)
                self.versions = [member.tensors["scales"]._version for member in members]
            else:  # no call takes it now, and a graph that does must give NaN
                fill_scales_with_nan(self.whole.tensors["scales"])

    def _refill(self, members: list[HeldWeight]) -> None:
        """It leaves the shared memory alone, which another thread may be filling, unless re-basing has to end."""
        given, tensors = _joined(members), self.whole.tensors
        scratch = {name: torch.empty_like(tensors[name]) for name in _SHARED if name in tensors}
        scratch |= {name: tensors[name].clone() for name in ("places", "differences") if name in tensors}
        refill(twin := unflatten(tensors | scratch, self.whole.layout), given, describe(given.device))
        holdings = {_prepared(each).holding for each in (twin, self.weight, *map(_value, members))}
        if "rebased" in holdings and len(holdings) > 1:
            for each, rows in zip((self.whole, *members), (slice(None), *_spans(self.sizes)), strict=True):
                shown: Any = (value := _value(each))._stored
                hold_as_given(shown, _prepared(value), given.data[rows], given.scale[rows], "harmed" in holdings)
                each._hold(value)


def join(members: Sequence[HeldWeight]) -> None:
    """Moves the members into one `Joint`, if that changes none of their bytes and a GPU has room to do it.

    Only new ones move, since a graph may read any other where it is.
    """
    is_possible = len(set(members)) == len(members) and all(_can_join(member, members[0]) for member in members)
    for member in members:
        member.settled = True
    if not is_possible:
        return
    with torch.inference_mode(False), vendor.selected(_value(members[0]).device):
        try:
            whole = HeldWeight(_joined(members))
            joint = Joint(whole, members)
            names = [name for name in _SHARED if name in whole.tensors]
            parts = [{name: whole.tensors[name][rows] for name in names} for rows in _spans(joint.sizes)]
            if not all(_holds(member, whole, part) for member, part in zip(members, parts, strict=True)):
                return
        except torch.OutOfMemoryError:
            return
        for member, part in zip(members, parts, strict=True):
            member._hold(unflatten(member.tensors | {name: _apart(rows) for name, rows in part.items()}, member.layout))
        joint.watch(members)


def _value(held: HeldWeight) -> ScaledTensor:
    assert held.value is not None
    return held.value


def _aliases(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def _prepared(weight: ScaledTensor) -> Stored:
    assert weight._prepared is not None
    return weight._prepared


def _can_join(member: HeldWeight, first: HeldWeight) -> bool:
    if member.settled or member.value is None or (prepared := member.value._prepared) is None or prepared.token:
        return False
    (n, _), height = member.layout.shape, member.layout.block[0]
    kinds = {
        (own.device, own.dtype, own.block, own.scale.dtype, own.shape[1], own._stored.length)
        for own in (member.value, _value(first))
    }
    is_whole = len(prepared.data) == n and n % MAX_ALIGNMENT_BYTES == 0 and (height == WHOLE or n % height == 0)
    return len(kinds) == 1 and is_whole and prepared.length is None and describe(member.value.device).is_gpu


def _joined(members: Sequence[HeldWeight]) -> ScaledTensor:
    """A copy. Tensorwise weights keep their own scales, as one for each row."""
    values = [_value(member) for member in members]
    if values[0].block == SCALINGS["tensorwise"]:
        values = [ScaledTensor(each.data, each.scale.expand(each.shape[0], 1), "rowwise") for each in values]
    return cat(values)


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise((0, *itertools.accumulate(sizes)))]


def _holds(member: HeldWeight, whole: HeldWeight, part: dict[str, Tensor]) -> bool:
    """Whether the member's tensors are just those rows of the whole's."""
    if (member.layout.holding == "rebased") != (whole.layout.holding == "rebased"):
        return False
    own = {name: member.tensors[name] for name in _SHARED if name in member.tensors}
    return own.keys() == part.keys() and all(
        (own[name].dtype, own[name].stride()) == (rows.dtype, rows.stride())
        and rows.is_contiguous()
        and torch.equal(as_bits(own[name]), as_bits(rows))
        for name, rows in part.items()
    )


def _apart(rows: Tensor) -> Tensor:
    """The same memory in a storage of its own, so that whatever saves or compiles a layer sees none of its siblings."""
    start = rows.storage_offset() * rows.itemsize
    storage = rows.untyped_storage()[start : start + rows.nbytes]
    return as_bits(rows).new_empty(0).set_(storage).view(rows.dtype).view(rows.shape).detach()
