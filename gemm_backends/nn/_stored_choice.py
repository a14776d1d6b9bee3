"""Lets a converted model load the state of one in which other layers were chosen. Pickles name the two hooks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gemm_backends._formats.blocks import Block
from gemm_backends._formats.encodings import CODE_DTYPES, E2M1, WIDE_DTYPES
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends.nn import _hosted
from gemm_backends.nn._experts import STACKS
from gemm_backends.nn._policy import is_plain_linear, linear_layers, roles_in
from gemm_backends.nn._quantized import QuantizedLinear, make_plain, make_quantized
from gemm_backends.nn._quantized_experts import QuantizedExperts
from gemm_backends.nn._state import Codes, Entry, plain


def follow_stored_choice(model: Module, left_wide: Iterable[Module]) -> None:
    """`left_wide` are the layers that could have been quantised, but for their roles."""
    hooked = (getattr(hook, "hook", None) for hook in model._load_state_dict_pre_hooks.values())
    if not isinstance(model, QuantizedLinear) and _take_stored_forms not in hooked:
        model.register_load_state_dict_pre_hook(_take_stored_forms)
    for layer in left_wide:
        if _refuse_codes not in layer._state_dict_hooks.values():
            layer.register_state_dict_post_hook(_refuse_codes)


def forget_stored_choice(module: Module) -> None:
    for hooks in (module._load_state_dict_pre_hooks, module._state_dict_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_take_stored_forms, _refuse_codes):
                del hooks[key]


def _take_stored_forms(model: Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A head that was saved quantised becomes so, exactly.

    A layer that was saved wide beside quantised ones becomes plain, if the state is of version 1. That has no `Codes`,
    and left wide all stacked experts, and a layer whose parent read the weight.
    """
    layers = linear_layers(model)
    weights = {name: weight for name in layers if isinstance(weight := state.get(f"{prefix}{name}.weight"), Tensor)}
    scales = {name: state.get(f"{prefix}{name}.weight_scale") for name in weights}
    coded = [name for name, weight in weights.items() if weight.dtype in CODE_DTYPES and scales[name] is not None]
    blocks = [layer.weight.block for layer in layers.values() if isinstance(layer, QuantizedLinear)]
    if not (coded and blocks):
        return
    now_wide = [name for name in coded if is_plain_linear(type(layers[name]))]
    for name in roles_in(model).keys() & now_wide if now_wide else ():
        try:
            _quantise(
                model, layers[name], weights[name], scales[name], state.get(f"{prefix}{name}.weight_scale_2"), blocks[0]
            )
        except (TypeError, ValueError) as error:  # now, before torch copies the codes into it
            raise RuntimeError(
                f"{prefix}{name}.weight is FP8, and its layer cannot become quantised: {error}"
            ) from error
    if not any(isinstance(weights[name], Codes) for name in coded):
        for name, weight in weights.items():
            layer, is_wide = layers[name], weight.dtype in WIDE_DTYPES and scales[name] is None
            if is_wide and isinstance(layer, QuantizedLinear) and weight.shape == layer.weight.shape:
                make_plain(layer, Parameter(layer.weight.dequantize(layer.weight.dtype), requires_grad=False))
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedExperts):
                stacks = [state.get(f"{prefix}{name}.{leaf}") for leaf in STACKS]
                if all(getattr(stack, "dtype", None) in WIDE_DTYPES for stack in stacks):
                    _hosted.make_plain(layer, _hosted.wide_parameters(layer, None))


def _quantise(model: Module, layer: Any, data: Tensor, scale: Any, whole: Any, block: Block) -> None:
    old = layer.weight
    length = old.shape[1] if data.dtype == E2M1 else None
    weight = ScaledTensor(plain(data), plain(scale), block, global_scale=plain(whole), length=length)
    if weight.shape != old.shape or sum(each is old for _, each in model.named_parameters(remove_duplicate=False)) > 1:
        raise ValueError(f"wanted shape {tuple(old.shape)}, and a layer whose weight is not tied")
    make_quantized(layer, QuantizedLinear.from_scaled(weight.to(old.device), dtype=old.dtype).weight, "auto")


def _refuse_codes(layer: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    key = f"{prefix}weight"
    if type(state.get(key)) is Tensor:
        state[key] = state[key].as_subclass(_Values)


class _Values(Entry):
    """A wide layer's entry. A distributed checkpoint copies into it whatever it has under that key, codes too."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.copy_ and isinstance(args[0], _Values) and getattr(args[1], "dtype", None) in CODE_DTYPES:
                raise TypeError(
                    "FP8 codes cannot be loaded into a layer that was left wide; convert the model with only='*', or "
                    "with the names of the layers that were quantised when it was saved"
                )
            result = func(*args, **kwargs or {})
            return result.as_subclass(cls) if func in (Tensor.detach, Tensor.narrow) else result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # `Parameter` adopts a subclass by this mark, under `assign=True`
            self.__class__ = Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)
