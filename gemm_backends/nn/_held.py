"""The memory behind an inference layer's weight: prepared for its device, and filled again in place."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gemm_backends._formats.encodings import as_bits, fill_scales_with_nan, in_family
from gemm_backends._formats.tensor import ScaledTensor, parts_of, with_parts
from gemm_backends._ops.flat_weight import Layout, flatten, unflatten
from gemm_backends._ops.prepare import prepare_for, refill
from gemm_backends._runtime import vendor
from gemm_backends._runtime.probe import describe

Move = Callable[[Tensor], Tensor]  # what `Module._apply` is given


class HeldWeight:
    """All aliases of a weight share one. Pickles of whole models name this class, so it must stay in this module.

    It shows OCP on every vendor, and raises `ValueError` for FNUZ that has no exact twin.
    """

    value: ScaledTensor | None  # None while torch traces with stand-ins for the `tensors`
    tensors: dict[str, Tensor]
    layout: Layout
    on_fnuz: bool
    joint: Any = None  # the `Joint` that its codes lie in
    settled = False  # once it is too late to move it into one
    _retired: tuple[object, ...] = ()

    @functools.cached_property
    def mirrors(self) -> WeakIdKeyDictionary:
        """The tensors that state dicts still hold of it, each with the name of its part."""
        return WeakIdKeyDictionary()

    def __init__(self, weight: ScaledTensor) -> None:
        # Tensors made in inference mode could never be saved for `linear`'s backward.
        with torch.inference_mode(False):
            self._hold(_prepared(as_ocp(weight)))

    @staticmethod
    def of_tensors(tensors: Mapping[str, Tensor], layout: Layout, on_fnuz: bool) -> "HeldWeight":
        held = HeldWeight.__new__(HeldWeight)
        held.tensors, held.layout, held.on_fnuz = dict(tensors), layout, on_fnuz
        real = all(type(tensor) is Tensor and not torch._is_functional_tensor(tensor) for tensor in tensors.values())
        held.value = unflatten(tensors, layout) if real else None
        return held

    def _hold(self, value: ScaledTensor) -> None:
        self.value, (self.tensors, self.layout) = value, flatten(value)
        self.on_fnuz = value.device.type != "meta" and describe(value.device).facts.encodings == "fnuz"
        if value.device.type == "cuda" and (held := value._prepared):
            for tensor in (
                held.data,
                held.scale,
                *held.named.values(),
            ):  # or mode="reduce-overhead" copies them in every call
                torch._dynamo.mark_static_address(tensor, guard=False)

    def refill(self, weight: ScaledTensor) -> None:
        """Takes the values of a `weight` of the same shape, into the same memory if it has the same types too."""
        old, self.settled = self.value, True
        assert old is not None  # nothing writes to a weight while it is traced
        with torch.inference_mode(False), vendor.selected(old.device):
            weight = as_ocp(weight.to(old.device))
            if old.device.type != "meta" and refill(old, weight, describe(old.device)):
                self._hold(old)
                for mirror, part in self.mirrors.items():
                    as_bits(mirror).data.copy_(as_bits(getattr(old, part)))
                if self.joint:
                    self.joint.follow()
                return
            new = _prepared(weight)
            # It may have run in a graph, which must now give NaN.
            if (held := old._prepared) and (held.token or self.joint):
                as_bits(held.data).fill_(0x80 if held.data.dtype != in_family(held.data.dtype, "ocp") else 0xFF)
                for scales in (held.scale, *held.named.values()) if held.length is not None else ():
                    fill_scales_with_nan(scales)  # E2M1 has none
                self._retired += (old, self.joint)
            self.joint = None
            self._hold(new)
            self.mirrors.clear()

    def refill_part(self, part: str, tensor: Tensor) -> None:
        old = self.value
        assert old is not None
        self.refill(with_parts(old, parts_of(old) | {part: tensor}))

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldWeight, (self.value,)


def as_ocp(weight: ScaledTensor) -> ScaledTensor:
    return weight.reencode(in_family(weight.dtype, "ocp"))


def _prepared(weight: ScaledTensor) -> ScaledTensor:
    if weight.device.type == "meta" or 0 in weight.shape:
        return with_parts(weight, parts_of(weight))
    with vendor.selected(weight.device):
        return prepare_for(weight, describe(weight.device), refillable=True)


def destination(move: Move, device: torch.device) -> torch.device:
    return move(torch.empty(0, dtype=torch.uint8, device=device)).device


def moved(move: Move, tensor: Tensor) -> Tensor:
    """As integers, which a cast to another float type leaves alone."""
    if destination(move, tensor.device) == tensor.device:
        return tensor
    return move(tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)).view(tensor.dtype)
