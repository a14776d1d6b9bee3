"""What the training layers compute, as functions, for hosts that have layer classes of their own."""

import torch
from torch import Tensor

from gemm_backends._formats.encodings import WIDE_DTYPES, check_dtype
from gemm_backends._formats.tensor import QuantizedTensor, check_device, check_tensor
from gemm_backends._ops.checks import check_options
from gemm_backends._ops.dispatch import is_dynamo_compiling
from gemm_backends._ops.flops import PRODUCTS
from gemm_backends._ops.quantize import check_wide_input
from gemm_backends._ops.training import train_again, train_linear
from gemm_backends.nn._checks import autocast_dtype, checked_recipe
from gemm_backends.nn._experts import experts
from gemm_backends.nn._sharded import sharded_linear

__all__ = ["PRODUCTS", "experts", "linear"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str, backend: str | None = None) -> Tensor:
    """`x [..., K] @ weight [N, K].T + bias` for a wide `weight`, with its three products in FP8 by `recipe`."""
    check_tensor("weight", weight)
    if isinstance(weight, QuantizedTensor):
        raise TypeError("weight is quantised, and would be rounded again; wanted a wide one, or gemm_backends.linear")
    if bias is not None:
        check_tensor("bias", bias)
    check_options("high", backend)
    return _linear("x", x, weight, bias, checked_recipe(recipe), backend)


def _linear(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, backend: str | None) -> Tensor:
    """`name` is what the caller knows `x` by."""
    if not is_dynamo_compiling() and type(x) is Tensor and torch.is_grad_enabled() and not x.is_nested:
        own = autocast_dtype(x) or (x.dtype is weight.dtype and x.dtype)
        if own and (result := train_again(x, weight, bias, recipe, own, backend)) is not None:
            return result
    check_wide_input(name, x, min_axes=1)
    check_dtype("weight.dtype", weight.dtype, WIDE_DTYPES)
    if weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; wanted [..., K] for a weight {tuple(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; wanted ({weight.shape[0]},)")
    dtype: torch.dtype | None = autocast_dtype(x)
    for each, tensor in ((name, x), ("bias", bias)):
        if tensor is not None:
            check_device(each, tensor.device, "the weight", weight.device)
            if dtype is None and tensor.dtype != weight.dtype:
                raise TypeError(f"{each} has dtype {tensor.dtype}; wanted the weight's {weight.dtype}, or autocast")
    sharded = hasattr(weight, "device_mesh") or hasattr(x, "device_mesh")
    return (sharded_linear if sharded else train_linear)(x, weight, bias, recipe, dtype or x.dtype, backend)
