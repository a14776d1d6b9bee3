"""An inference layer's weight: prepared for its device, and kept out of reach of a module's casts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_backends._blocks import RECIPES, SCALINGS
from gemm_backends._device import describe
from gemm_backends._encodings import in_family
from gemm_backends._ops.prepare import prepare
from gemm_backends._ops.quantize import quantize
from gemm_backends._tensor import ScaledTensor

Move = Callable[[Tensor], Tensor]  # what `Module._apply` is given


class HeldWeight:
    """Layers with tied weights share one. Pickles of whole models name this class, so it must stay in this module."""

    def __init__(self, weight: ScaledTensor) -> None:
        self.set(weight)

    @staticmethod
    def of(wide: Tensor, recipe: str) -> "HeldWeight":
        return HeldWeight(quantize(wide, SCALINGS[RECIPES[recipe][1]], dtype=torch.float8_e4m3fn))

    def set(self, weight: ScaledTensor) -> None:
        """It shows OCP on every vendor. Raises `ValueError` for FNUZ that has no exact twin."""
        # Tensors made in inference mode could never be saved for `linear`'s backward.
        with torch.inference_mode(False):
            self.value = prepare(weight.reencode(in_family(weight._dtype, "ocp")))
        self.on_fnuz = weight.device.type != "meta" and describe(weight.device).facts.encodings == "fnuz"
        if self.value.device.type == "cuda" and (held := self.value._prepared):
            for tensor in (held.data, held.scale):  # or mode="reduce-overhead" copies them in every call
                torch._dynamo.mark_static_address(tensor, guard=False)

    def move(self, move: Move) -> None:
        weight = self.value
        if destination(move, weight.device) != weight.device:
            self.set(ScaledTensor(moved(move, weight.data), moved(move, weight.scale), weight.block))

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldWeight, (self.value,)


def destination(move: Move, device: torch.device) -> torch.device:
    return move(torch.empty(0, dtype=torch.uint8, device=device)).device


def moved(move: Move, tensor: Tensor) -> Tensor:
    """As integers, which a cast to another float type leaves alone."""
    if destination(move, tensor.device) == tensor.device:
        return tensor
    return move(tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)).view(tensor.dtype)
