"""`QuantizedLinear`: the layer that serves from an FP8 weight."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gemm_backends._blocks import RECIPES, SCALINGS, Block, Scaling, block_name, grid_shape, parse_block, round_up
from gemm_backends._encodings import ENCODINGS, WIDE_DTYPES, as_bits, check_dtype
from gemm_backends._ops.checks import check_output
from gemm_backends._ops.linear import linear
from gemm_backends._ops.scales import unpad_scales
from gemm_backends._tensor import ScaledTensor, check_scaled, check_tensor
from gemm_backends.nn._checks import autocast_dtype, checked_recipe
from gemm_backends.nn._held import HeldWeight, Move, moved

_OWN_KEYS = ("weight", "weight_scale", "input_scale")
_WITH_STATIC_SCALE = ("auto", "tensorwise", SCALINGS["tensorwise"])  # values of `activations`


class QuantizedLinear(torch.nn.Module):
    """A linear layer that holds its weight in FP8, prepared for its device. `activations` is `linear`'s.

    The state dict is the same on every vendor: `weight` (OCP), `weight_scale` (compact, E8M0 as uint8), and `bias` and
    `input_scale` if it has them. `dtype` is the bias's.
    """

    __module__ = "gemm_backends.nn"  # which pickles name

    bias: torch.nn.Parameter | None
    activations: Scaling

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
        super().__init__()
        if dtype is not None:
            check_dtype("dtype", dtype, WIDE_DTYPES)
        plain = torch.nn.Linear(in_features, out_features, bias, device=device, dtype=dtype).requires_grad_(False)
        self.register_parameter("bias", plain.bias)
        self._hold(HeldWeight.of(plain.weight, checked_recipe(recipe)), activations)

    @classmethod
    def from_scaled(
        cls,
        weight: ScaledTensor,
        bias: Tensor | None = None,
        *,
        activations: Scaling = "auto",
        input_scale: Tensor | float | None = None,
    ) -> "QuantizedLinear":
        """A layer with `weight [N, K]`, in any blocks, exactly as it is."""
        check_scaled("weight", weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; wanted [N, K]")
        check_output(weight.shape[:1], weight.device, bias, None, None, torch.float32)
        layer = cls.__new__(cls)
        torch.nn.Module.__init__(layer)
        layer.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), False))
        layer._hold(HeldWeight(weight), activations)
        layer.input_scale = input_scale
        return layer

    def _hold(self, held: HeldWeight, activations: Scaling) -> None:
        self._input_scale: Tensor | None = None
        self._held, self.activations = held, activations
        self.out_features, self.in_features = held.value.shape

    def __setattr__(self, name: str, value: Any) -> None:
        # A property would cost each call host time, and change what a pickle holds.
        if name == "activations":
            if value not in ("auto", "none"):
                parse_block(name, value)
            if self._input_scale is not None and value not in _WITH_STATIC_SCALE:
                raise ValueError(f"activations is {value!r} but input_scale is set; wanted 'auto' or 'tensorwise'")
        super().__setattr__(name, value)

    @property
    def weight(self) -> ScaledTensor:
        """No tensor, so that torch's functions refuse it rather than use the codes without their scales."""
        return self._held.value

    @property
    def weight_scale(self) -> Tensor:
        """As in the state dict, whose keys distributed checkpoints look up as attributes."""
        return _compact(as_bits(self.weight.scale))

    @property
    def recipe(self) -> str | None:
        """None if the weight's blocks are no recipe's."""
        return next((name for name, (_, scaling) in RECIPES.items() if SCALINGS[scaling] == self.weight.block), None)

    @property
    def input_scale(self) -> Tensor | None:
        """One static scale for the input, which saturates at 448 times that, or None to measure each input."""
        return None if self._input_scale is None else self._input_scale.view(())

    @input_scale.setter
    def input_scale(self, value: Tensor | float | None) -> None:
        self._input_scale = (
            None if value is None else self._checked_input_scale("input_scale", value, self.weight.device)
        )

    def _checked_input_scale(self, name: str, value: Tensor | float, device: torch.device) -> Tensor:
        if self.activations not in _WITH_STATIC_SCALE:
            raise ValueError(f"{name} is given but activations is {self.activations!r}; wanted 'auto' or 'tensorwise'")
        scale = torch.tensor(float(value), device="cpu") if isinstance(value, (Real, float)) else value
        check_tensor(name, scale)
        if scale.numel() != 1 or scale.dtype not in (*WIDE_DTYPES, torch.float64):
            raise ValueError(f"{name} is {scale.dtype} of shape {tuple(scale.shape)}; wanted one float")
        with torch.inference_mode(False):
            scale = scale.detach().reshape(1, 1).to(torch.float32, copy=True)
            if not scale.is_meta and not 0 < float(scale) < torch.inf:
                raise ValueError(f"{name} is {float(scale)}; wanted a positive, finite number")
            return scale.to(device)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and (dtype := autocast_dtype(input)) is not None:
            input = input.to(dtype)
        scale = self._input_scale
        if scale is not None and self._held.on_fnuz:
            scale = 2 * scale  # it is OCP's, and the same codes are worth half here
        return linear(input, self._held.value, self.bias, activations=self.activations, input_scale=scale)

    def extra_repr(self) -> str:
        scales = f"recipe={self.recipe!r}" if self.recipe else f"block={self.weight.block}"
        activations = "static" if self._input_scale is not None else repr(self.activations)
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {scales}, activations={activations}"

    def _apply(self, fn: Move, recurse: bool = True) -> "QuantizedLinear":
        self._held.move(fn)
        if self._input_scale is not None:
            self._input_scale = moved(fn, self._input_scale)
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        data = self.weight.data
        destination[f"{prefix}weight"] = _compact(as_bits(data)).view(data.dtype)
        destination[f"{prefix}weight_scale"] = self.weight_scale
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._input_scale is not None:
            destination[f"{prefix}input_scale"] = self.input_scale

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        # The hooks may rename or change our own keys, so they run before those are read, and not again after.
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(*arguments)
        self._load_state_dict_pre_hooks = {}
        try:
            self._load(*arguments)
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _load(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes nothing if any entry for this layer is bad."""
        data, scale, input_scale = (state_dict.get(prefix + key) for key in _OWN_KEYS)
        assign = local_metadata.get("assign_to_params_buffers", False)
        device = data.device if assign and isinstance(data, Tensor) else self.weight.device
        try:
            held = None
            if data is not None or scale is not None:
                held = HeldWeight(_loaded_weight(prefix, data, scale, self.weight).to(device)).value
            if input_scale is not None:
                input_scale = self._checked_input_scale(f"{prefix}input_scale", input_scale, device)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
            return
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in _OWN_KEYS}
        errors = len(error_msgs)
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if len(error_msgs) > errors:
            return
        if held is not None:
            if device.type == "meta" and not data.is_meta:  # type: ignore[union-attr]
                warnings.warn(f"{prefix}weight stays on the meta device; pass assign=True to load it", stacklevel=2)
            self._held.set(held)
        else:
            missing_keys += [prefix + key for key in _OWN_KEYS[:2]]
        if input_scale is not None:
            self._input_scale = input_scale
        elif self._input_scale is not None:
            missing_keys.append(f"{prefix}input_scale")


def _compact(tensor: Tensor) -> Tensor:
    """With no padding in its storage, which `torch.save` would write out."""
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)


def _loaded_weight(prefix: str, data: Any, scale: Any, present: ScaledTensor) -> ScaledTensor:
    if data is None:
        raise ValueError(f"{prefix}weight_scale comes without {prefix}weight; wanted both")
    check_tensor(f"{prefix}weight", data)
    if data.dtype not in ENCODINGS:
        raise TypeError(f"{prefix}weight has dtype {data.dtype}; wanted FP8 (load plain weights first, then convert)")
    if scale is None:
        raise ValueError(f"{prefix}weight comes without {prefix}weight_scale; wanted both")
    check_tensor(f"{prefix}weight_scale", scale)
    if data.shape != present.shape:
        raise ValueError(f"{prefix}weight has shape {tuple(data.shape)}; wanted {tuple(present.shape)}")
    try:
        return ScaledTensor(data, _unpadded(scale, data.shape, present.block).to(data.device), present.block)
    except (TypeError, ValueError) as error:
        hint = "; give swizzled scales to unpad_scales first" if present.block == SCALINGS["mxfp8"] else ""
        raise ValueError(
            f"{prefix}weight_scale does not fit {block_name(present.block)} blocks: {error}{hint}"
        ) from error


def _unpadded(scale: Tensor, shape: torch.Size, block: Block) -> Tensor:
    rows, columns = grid_shape(shape, block)
    padded = block == SCALINGS["mxfp8"] and scale.shape == (round_up(rows, 128), round_up(columns, 4))
    return unpad_scales(scale, (rows, columns), "padded_128x4") if padded else scale
