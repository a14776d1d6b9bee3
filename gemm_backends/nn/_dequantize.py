"""`dequantize`: turns converted layers back into plain ones."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gemm_backends._formats.encodings import check_dtype
from gemm_backends.nn import _hosted
from gemm_backends.nn._checks import check_model
from gemm_backends.nn._experts import Experts
from gemm_backends.nn._fusion import unfuse
from gemm_backends.nn._holder import WeightHolder
from gemm_backends.nn._linear import Linear
from gemm_backends.nn._quantized import QuantizedLinear, make_plain
from gemm_backends.nn._quantized_experts import QuantizedExperts
from gemm_backends.nn._stored_choice import forget_stored_choice
from gemm_backends.nn._weight import SHOWN_DTYPES

_M = TypeVar("_M", bound=Module)


def dequantize(model: _M, *, dtype: torch.dtype | None = None) -> _M:
    """Makes `model`'s converted layers plain again, in place, and returns it. If it fails, nothing has changed.

    A quantised weight becomes a trainable parameter with its values, as `dtype` or else the type that it reads as.
    """
    check_model(model)
    if dtype is not None:
        check_dtype("dtype", dtype, SHOWN_DTYPES)
    layers: dict[str, Any] = {
        name: m for name, m in model.named_modules() if isinstance(m, (Linear, Experts, WeightHolder))
    }
    for name, layer in layers.items():
        if isinstance(layer, torch.nn.Linear) and type(layer) not in (Linear, QuantizedLinear):
            raise ValueError(f"{name or 'the model'} is a {type(layer).__name__}, which has no plain form")
        # accelerate's hook calls `_old_forward`, which can be changed. Any other keeps the method to itself.
        hooked = "forward" in vars(layer)
        if hooked and ("_old_forward" not in vars(layer) or any(each.is_meta for each in layer.parameters())):
            raise ValueError(f"{name or 'the model'} is offloaded, or its forward is replaced; remove its hooks first")
    weights = (layer.weight for layer in layers.values() if isinstance(layer, QuantizedLinear))
    with torch.inference_mode(False):
        values: dict[Tensor, Parameter] = {
            weight: Parameter(weight.dequantize(dtype or weight.dtype)) for weight in dict.fromkeys(weights)
        }
        stacks = {
            each: _hosted.wide_parameters(each, dtype) for each in layers.values() if isinstance(each, QuantizedExperts)
        }
    for layer in layers.values():
        was_frozen = isinstance(layer, WeightHolder)
        if isinstance(layer, torch.nn.Linear):
            make_plain(layer, values.get(layer.weight, layer.weight))  # type: ignore[arg-type]
        else:
            _hosted.make_plain(layer, stacks.get(layer, {}))
        if was_frozen:
            layer.to(dtype).requires_grad_()
        if "_old_forward" in vars(layer):
            layer._old_forward = type(layer).forward.__get__(layer)
    for module in model.modules():
        forget_stored_choice(module)
        if forget := getattr(vars(module).get("hf_quantizer"), "forget_gemm_backends", None):
            forget(module)
    return unfuse(model)
