"""Calls to time, one for each set of inputs. Each function checks the first call's result against float64."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from harness.accuracy import checked_rows, is_accurate, product_error, row_error
from harness.peers import bf16_product, torch_product
from harness.timing import Calls
from record import RECIPES
from torch import Tensor

import gemm_backends as gb

Inputs = list[list[Tensor]]  # pairs of bf16 activations and weights
Scaled = list[tuple[gb.ScaledTensor, gb.ScaledTensor]]

OUTLIER_ERROR = 8e-3  # the card's own for data with outliers, and the output's rounding
QUANTISATION_ERROR = 0.06  # of a layer with both operands in e4m3, with some room
CHECKED_COLUMNS = 1024  # at least one in every 32 of the widest result


def require(is_right: bool, what: object, error: float) -> None:
    if not is_right:
        raise ArithmeticError(f"{what} has an error of {error:.3g}")


def quantised(inputs: Inputs, recipe: str | tuple[str, str]) -> Scaled:
    left, right = RECIPES[recipe] if isinstance(recipe, str) else recipe
    return [(gb.quantize(x, left), gb.quantize(weight, right)) for x, weight in inputs]


def rows_of(matrix: gb.ScaledTensor, rows: Tensor) -> gb.ScaledTensor:
    """Of an FP8 matrix, each with scales of its own."""
    height, width = matrix.block
    scale = matrix.scale.view(torch.uint8) if matrix.scale.itemsize == 1 else matrix.scale
    data = matrix.data.view(torch.uint8)[rows].view(matrix.dtype)
    return gb.ScaledTensor(data, scale[rows // (height if height > 0 else matrix.shape[0])], (1, width))


def checked_columns(n: int) -> Tensor:
    """An even spread, since a whole weight can take gigabytes in float64."""
    return checked_rows(n, CHECKED_COLUMNS)


def checked(
    what: str,
    calls: Sequence[Callable[[], Tensor]],
    pairs: Scaled,
    offsets: Tensor | None = None,
    outliers: bool = False,
) -> Calls:
    result, (a, weight) = calls[0](), pairs[0]
    if offsets is None and not outliers:  # a sample could miss the outliers
        rows, columns = checked_rows(a.shape[0]), checked_columns(weight.shape[0])
        result, a, weight = result[rows][:, columns], rows_of(a, rows), rows_of(weight, columns)
    error = product_error(result, a, weight, offsets)
    is_right = error <= OUTLIER_ERROR if outliers else is_accurate(error, "high", torch.bfloat16)
    require(is_right, f"{what} with blocks of {pairs[0][1].block}", error)
    return calls


def check_layer(what: str, result: Tensor, x: Tensor, weight: Tensor) -> None:
    rows = checked_rows(len(x))
    error = row_error(result[rows], x[rows].double(), weight.double())
    require(error < QUANTISATION_ERROR, what, error)


def bf16(inputs: Inputs, offsets: Tensor | None = None) -> Calls:
    return [bf16_product(x, weight, offsets) for x, weight in inputs]


def matmul(pairs: Scaled, backend: str | None = None, prepare: bool = True, outliers: bool = False) -> Calls:
    calls = [partial(gb.matmul, a, (gb.prepare(w) if prepare else w).T, backend=backend) for a, w in pairs]
    return checked("matmul", calls, pairs, outliers=outliers)


def grouped_matmul(pairs: Scaled, offsets: Tensor) -> Calls:
    calls = [partial(gb.grouped_matmul, a, gb.prepare(w).T, offsets) for a, w in pairs]
    return checked("grouped_matmul", calls, pairs, offsets)


def linear(inputs: Inputs, pairs: Scaled, activations: str = "auto") -> Calls:
    """With named `activations`, `pairs` holds what the call makes of them, so the check is the strict one."""
    if activations == "auto":
        return auto_linear(inputs, [weight for _, weight in pairs])
    layers = zip(inputs, pairs, strict=True)
    calls = [partial(gb.linear, x, gb.prepare(w), activations=activations) for (x, _), (_, w) in layers]
    return checked("linear", calls, pairs, outliers=True)


def auto_linear(inputs: Inputs, weights: Sequence[gb.ScaledTensor]) -> Calls:
    calls = [partial(gb.linear, x, gb.prepare(w)) for (x, _), w in zip(inputs, weights, strict=True)]
    columns = checked_columns(weights[0].shape[0])
    values = rows_of(weights[0], columns).dequantize()
    check_layer(f"linear with blocks of {weights[0].block}", calls[0]()[:, columns], inputs[0][0], values)
    return calls


def in_torch(recipe: str, pairs: Scaled, offsets: Tensor | None = None) -> dict[str, Calls]:
    """Under its column's name, or nothing if torch refuses these operands."""
    calls = [call for pair in pairs if (call := torch_product(recipe, *pair, False, offsets))]
    try:
        return {f"torch {recipe}": checked("torch's product", calls, pairs, offsets)} if calls else {}
    except (RuntimeError, ValueError):
        return {}
