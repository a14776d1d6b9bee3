"""The error measure of the accuracy promise."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .suites import spans

if TYPE_CHECKING:
    from gemm_backends._formats.tensor import ScaledTensor

# What a row's error may be before the output is rounded. "fast" promises nothing, so it only has to be sane.
ALLOWED_ERROR = {"exact": 1e-4, "high": 1e-3, "fast": 1e-1}
_CHECKED_ROWS = 256


def checked_rows(m: int, most: int = _CHECKED_ROWS) -> Tensor:
    """The rows of a result that are compared with float64: all of a short one, else an even spread."""
    return torch.linspace(0, m - 1, min(m, most), dtype=torch.float64).long()


def row_error(result: Tensor, a: Tensor, weight: Tensor, bias: Tensor | None = None) -> float:
    """The worst row of `result` against `a @ weight.T + bias`, for float64 operands.

    The 2-norm of the row's difference, over the larger of its norm and the norm it would have with no cancellation.
    """
    wanted = a @ weight.T + (0 if bias is None else bias.double())
    size = torch.maximum(wanted.norm(dim=-1), (a.square() @ weight.square().sum(0)).sqrt())
    difference = (result.double() - wanted).norm(dim=-1)
    errors = torch.where(difference == 0, 0, difference / size)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def product_error(
    result: Tensor,
    a: Tensor | ScaledTensor,
    weight: ScaledTensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
) -> float:
    """The same over the `checked_rows` of a product, or of each of its groups. Rows past those must be zeros."""
    parts = [(weight, slice(0, len(result)))] if offsets is None else [(weight[g], own) for g, own in spans(offsets)]
    if result[parts[-1][1].stop if parts else 0 :].any():
        return torch.inf
    errors = [0.0]
    for matrix, own in parts:
        rows = checked_rows(own.stop - own.start)
        errors.append(row_error(result[own][rows], float64(a[own])[rows], float64(matrix), bias))
    return max(errors)


def float64(operand: Tensor | ScaledTensor) -> Tensor:
    return operand.double() if isinstance(operand, Tensor) else operand.dequantize(torch.float64)


def is_accurate(error: float, precision: str, dtype: torch.dtype) -> bool:
    return error <= ALLOWED_ERROR[precision] + torch.finfo(dtype).eps / 2
