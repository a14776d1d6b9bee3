"""Argument checks that the products and `explain` share. Those of types and shapes can be traced."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemm_backends._formats.encodings import WIDE_DTYPES, check_dtype
from gemm_backends._formats.tensor import check_device, check_tensor

PRECISIONS = ("exact", "high", "fast")


def check_options(precision: object, backend: object) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; wanted one of {list(PRECISIONS)}")
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; wanted a backend's name or None")


def check_output(
    shape: Sequence[int],
    device: torch.device,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    default_dtype: torch.dtype,
) -> torch.dtype:
    """Checks everything on the output's side of a product, and returns the output's type."""
    if bias is not None:
        check_wide("bias", bias, shape[-1:], device)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, WIDE_DTYPES)
    if out is None:
        return default_dtype if out_dtype is None else out_dtype
    check_wide("out", out, shape, device)
    if out_dtype is not None and out_dtype != out.dtype:
        raise ValueError(f"out_dtype is {out_dtype} but out holds {out.dtype}; wanted them equal")
    return out.dtype


def check_no_tangent(function: str, **tensors: Tensor | None) -> None:
    """Kernels and operators would drop it in silence."""
    for name, tensor in tensors.items() if forward_ad._current_level >= 0 else ():
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(f"{name} carries a forward-mode tangent; {function} is differentiable backward only")


def check_writable(out: Tensor) -> None:
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, but writing to it is not differentiable; wanted a detached tensor")
    if not torch.compiler.is_compiling() and out.is_neg():
        raise ValueError("out is lazily negated; wanted a tensor whose memory holds its values")


def check_wide(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    check_tensor(name, tensor)
    check_dtype(f"{name}.dtype", tensor.dtype, WIDE_DTYPES)
    check_device(name, tensor.device, "the weight", device)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; wanted {tuple(shape)}")
