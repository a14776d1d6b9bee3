"""`QuantizedLinear`: the layer that serves from an FP8 weight."""

import threading
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from gemm_backends._formats.blocks import SCALINGS, Scaling
from gemm_backends._formats.encodings import WIDE_DTYPES, check_dtype
from gemm_backends._formats.tensor import ScaledTensor, check_scaled, check_tensor
from gemm_backends._ops.checks import check_output
from gemm_backends._ops.dispatch import is_dynamo_compiling
from gemm_backends._ops.linear import linear
from gemm_backends.nn import _hosts, _state
from gemm_backends.nn._checks import autocast_dtype, backend_repr, checked_activations, checked_backend, checked_recipe
from gemm_backends.nn._held import HeldWeight, Move, moved
from gemm_backends.nn._holder import WeightHolder, quantized_weight, scale_entry, shown_dtype
from gemm_backends.nn._policy import is_plain_linear
from gemm_backends.nn._weight import QuantizedWeight, parameter

_WITH_STATIC_SCALE = ("auto", "tensorwise", SCALINGS["tensorwise"], "nvfp4")  # values of `activations`


class _Sharing(threading.local):
    """Set while a module runs whose layers share a GEMM. It gives a layer's result for an input, or None."""

    results: Callable[[torch.nn.Module, Tensor], Tensor | None] | None = None


sharing = _Sharing()


class QuantizedLinear(WeightHolder, torch.nn.Linear):
    """A linear layer that holds its weight quantised, prepared for its device. `activations` is `linear`'s.

    The state dict is the same on every vendor: `weight` (OCP), `weight_scale` (compact, E8M0 as uint8), and `bias`,
    `input_scale`, `input_scale_ub` and `activations` if it has them. `dtype` is the bias's, and the one that the
    weight reads as. It is a `torch.nn.Linear`, which is how adapters and offloading hooks find their layers.
    """

    __module__ = "gemm_backends.nn"  # which pickles name

    _WEIGHTS = ("weight",)
    _SETTINGS = ("activations", "input_scale", "input_scale_ub")

    weight: QuantizedWeight  # type: ignore[assignment]
    backend: str | None = None  # `linear`'s, which is no part of the state dict
    input_scale_ub: float | None = None  # fbgemm's bound on a measured amax, at which the input therefore saturates

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: str,
        activations: Scaling = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        if dtype is not None:
            check_dtype("dtype", dtype, WIDE_DTYPES)
        plain = torch.nn.Linear(in_features, out_features, bias, device=device, dtype=dtype).requires_grad_(False)
        self.register_parameter("bias", plain.bias)
        self._hold(quantized_weight(plain.weight, checked_recipe(recipe, True)), activations)

    @classmethod
    def from_scaled(
        cls,
        weight: ScaledTensor,
        bias: Tensor | None = None,
        *,
        activations: Scaling = "auto",
        input_scale: Tensor | float | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedLinear":
        """A layer with a copy of `weight [N, K]`, in any blocks. That reads as `dtype`, by default the bias's."""
        if dtype is not None:
            check_dtype("dtype", dtype, WIDE_DTYPES)
        like, weight = weight if isinstance(weight, Tensor) else bias, check_scaled("weight", weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; wanted [N, K]")
        check_output(weight.shape[:1], weight.device, bias, None, None, torch.float32)
        layer = cls.__new__(cls)
        torch.nn.Module.__init__(layer)
        layer.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), False))
        layer._hold(parameter(HeldWeight(weight), dtype or shown_dtype(like)), activations)
        layer.input_scale = input_scale
        return layer

    def _hold(self, weight: QuantizedWeight, activations: Scaling) -> None:
        _hosts.watch()
        self._input_scale: Tensor | None = None
        self._parameters = {"weight": weight, **self._parameters}  # type: ignore[dict-item]
        self.activations = activations
        self.out_features, self.in_features = weight.shape

    def __setstate__(self, state: dict[str, Any]) -> None:
        _hosts.watch()
        held = state.pop("_held", None)  # where version 1 of the format has the weight, shared by tied layers
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if held is not None:
            weight = vars(held).setdefault("parameter", parameter(held, shown_dtype(self.bias)))
            self._parameters = {"weight": weight, **self._parameters}

    def __setattr__(self, name: str, value: Any) -> None:
        # A property would cost each call host time, and change what a pickle holds.
        if name == "activations":
            checked_activations(value)
            if self._input_scale is not None and not takes_same_scale(value, self.activations):
                wanted = "'nvfp4'" if self.activations == "nvfp4" else "'auto' or 'tensorwise'"
                raise ValueError(f"activations is {value!r} but input_scale is set; wanted {wanted}")
        elif name == "backend":
            checked_backend(value)
        elif name == "input_scale_ub" and value is not None:
            value = _state.read_bound(name, value)
        super().__setattr__(name, value)

    @property
    def weight_scale(self) -> Tensor:
        """As in the state dict, whose keys distributed checkpoints look up as attributes."""
        return scale_entry(self.weight)

    @property
    def weight_scale_2(self) -> Tensor:
        return scale_entry(self.weight, "global_scale")

    @property
    def input_scale(self) -> Tensor | None:
        """One static scale for the input, which saturates at 448 times that, or None to measure each input.

        For "nvfp4" activations it is their global scale.
        """
        return None if self._input_scale is None else self._input_scale.view(())

    @input_scale.setter
    def input_scale(self, value: Tensor | float | None) -> None:
        scale = None if value is None else self._checked_input_scale("input_scale", value, self.activations)
        self._take_input_scale(scale)

    def _take_input_scale(self, scale: Tensor | None) -> None:
        """Into the same memory, which a graph may read."""
        own, device = self._input_scale, self.weight.device
        if scale is not None and device.type == "meta":  # the weight may be offloaded
            device = scale.device
        with torch.inference_mode(False):
            if scale is not None and own is not None and own.device == device:
                own.copy_(scale)
            else:
                self._input_scale = None if scale is None else scale.to(device)

    @staticmethod
    def _checked_input_scale(name: str, value: Tensor | float, activations: Scaling) -> Tensor:
        if activations not in _WITH_STATIC_SCALE:
            raise ValueError(f"{name} is given but activations is {activations!r}; wanted 'auto' or 'tensorwise'")
        is_number = isinstance(value, (Real, float))
        scale = torch.tensor(float(value), dtype=torch.float64, device="cpu") if is_number else cast(Tensor, value)
        check_tensor(name, scale)
        if scale.numel() != 1 or scale.dtype not in (*WIDE_DTYPES, torch.float64):
            raise ValueError(f"{name} is {scale.dtype} of shape {tuple(scale.shape)}; wanted one float")
        with torch.inference_mode(False):
            scale = scale.detach().reshape(1, 1).to(torch.float32, copy=True)
            if not scale.is_meta and not 0 < float(scale) < torch.inf:
                raise ValueError(f"{name} is {float(scale)}; wanted a positive, finite number")
            return scale

    def forward(self, input: Tensor) -> Tensor:
        if not is_dynamo_compiling() and sharing.results and (result := sharing.results(self, input)) is not None:
            return result
        if isinstance(input, Tensor) and (dtype := autocast_dtype(input)) is not None:
            input = input.to(dtype)
        if self.input_scale_ub is not None:
            input = _saturated(input, self.input_scale_ub)
        own: Any = self._parameters  # as attributes they would cost a microsecond each
        weight, scale, bias = own["weight"], self._input_scale, own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if scale is not None:
            if scale.device != weight.device:  # an offloading hook moves only parameters and buffers
                scale = scale.to(weight.device)
            if weight._held.on_fnuz and self.activations != "nvfp4":
                scale = 2 * scale  # it is OCP's, and the same codes are worth half here
        return linear(input, weight, bias, activations=self.activations, input_scale=scale, backend=self.backend)

    def reset_parameters(self) -> None:
        raise RuntimeError("a QuantizedLinear cannot be initialised again; wanted gemm_backends.nn.dequantize first")

    def extra_repr(self) -> str:
        activations = "static" if self._input_scale is not None else repr(self.activations)
        bound = "" if self.input_scale_ub is None else f", input_scale_ub={self.input_scale_ub}"
        bound += backend_repr(self.backend)
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._scaling_repr()}, activations={activations}{bound}"

    def _apply(self, fn: Move, recurse: bool = True) -> "QuantizedLinear":
        if self._input_scale is not None:
            self._input_scale = moved(fn, self._input_scale)
        super()._apply(fn, recurse)
        return self

    def _settings(self) -> _state.Settings:
        static = self._input_scale
        input_scale = None if static is None or static.is_meta else float(static)
        return _state.Settings(self.activations, input_scale, self.input_scale_ub)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._input_scale is not None:
            destination[f"{prefix}input_scale"] = self.input_scale
        if self.input_scale_ub is not None:
            destination[f"{prefix}input_scale_ub"] = _state.bound_entry(self.input_scale_ub)

    def _read_settings(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        activations = super()._read_settings(state_dict, prefix)["activations"]
        input_scale, bound = state_dict.get(f"{prefix}input_scale"), state_dict.get(f"{prefix}input_scale_ub")
        if sent := self._sent_settings(state_dict, prefix):
            input_scale, bound = sent.input_scale if input_scale is None else input_scale, sent.input_scale_ub
        bound = self.input_scale_ub if bound is None else _state.read_bound(f"{prefix}input_scale_ub", bound)
        stated = sent.activations if sent else activations if f"{prefix}activations" in state_dict else "auto"
        if input_scale is not None and activations == "nvfp4" != stated:
            raise ValueError(f"{prefix}input_scale is one for FP8 activations, but the layer's are 'nvfp4'")
        if input_scale is not None:
            input_scale = self._checked_input_scale(f"{prefix}input_scale", input_scale, activations)
        elif self._input_scale is not None and not takes_same_scale(activations, self.activations):
            raise ValueError(f"{prefix}activations is {activations!r} but the layer has an input_scale")
        return {"activations": activations, "input_scale": input_scale, "input_scale_ub": bound}

    def _take_settings(self, settings: Mapping[str, Any]) -> list[str]:
        vars(self).update(
            activations=settings["activations"], input_scale_ub=settings["input_scale_ub"]
        )  # both checked
        if settings["input_scale"] is not None:
            self._take_input_scale(settings["input_scale"])
            return []
        return [] if self._input_scale is None else ["input_scale"]


def takes_same_scale(activations: Scaling, others: Scaling) -> bool:
    """Whether an `input_scale` for the `others` means the same for these. NVFP4's is a sixth of FP8's."""
    return activations in _WITH_STATIC_SCALE and (activations == "nvfp4") == (others == "nvfp4")


def change_class(layer: Any, ours: type) -> None:
    """Remembers a host's own subclass, which its loaders may treat differently, and `make_plain` gives back."""
    if type(layer) is not torch.nn.Linear and is_plain_linear(type(layer)):
        layer._plain_class = type(layer)
    layer.__class__ = ours


def make_quantized(layer: Any, weight: QuantizedWeight, activations: Scaling) -> None:
    """Changes a linear layer of any of the three classes in place."""
    layer._parameters.pop("weight", None)
    vars(layer).pop("recipe", None)
    layer.requires_grad_(False)
    change_class(layer, QuantizedLinear)
    layer._hold(weight, activations)


def make_plain(layer: Any, weight: torch.nn.Parameter) -> None:
    """Changes a linear layer of any of the three classes in place."""
    layer.__class__ = vars(layer).pop("_plain_class", torch.nn.Linear)
    layer.weight = weight
    for name in ("recipe", "backend", "activations", "_input_scale", "input_scale_ub"):
        vars(layer).pop(name, None)


def _saturated(input: Tensor, bound: float) -> Tensor:
    check_tensor("input", input)
    check_dtype("input.dtype", input.dtype, WIDE_DTYPES)
    bound = min(bound, torch.finfo(input.dtype).max)
    return input.clamp(-bound, bound).add(input, alpha=0)  # an infinity becomes NaN, as in every quantiser of ours
