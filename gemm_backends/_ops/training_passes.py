"""The forward and the backward pass of a linear layer in FP8: each operand is quantised along its product's K.

A pass that is `direct` has real tensors, and runs its kernels itself. Otherwise it is made of operators.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_backends._engine.gemm import Output
from gemm_backends._formats.blocks import RECIPES, SCALINGS
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.tensor import wrap
from gemm_backends._formats.views import as_matrix
from gemm_backends._ops.dispatch import define, weight_arguments
from gemm_backends._ops.gemm import multiply
from gemm_backends._ops.linear import run_linear
from gemm_backends._ops.matmul import matmul
from gemm_backends._ops.quantize import fake_quantize, measured, quantize_native
from gemm_backends._ops.quantize_both import ROW_BYTES, quantize_both, run_both, run_one
from gemm_backends._runtime.probe import describe

_E4M3 = torch.float8_e4m3fn
_LEAST_LEFT_WIDE = 2**22  # values. Smaller products are seldom re-based

# The recipe, the backend, the result's type, whether x is saved, and `direct`.
Forward = tuple[str, str | None, torch.dtype, bool, bool]
# The recipe, the backend, x's shape, the types of x's and the weight's gradients if they are wanted, and `direct`.
Backward = tuple[str, str | None, Sequence[int], torch.dtype | None, torch.dtype | None, bool]


class Casts(NamedTuple):
    rows: Stored | Tensor  # wide, if they are left to their product
    flipped: Stored | None


def casts(wide: Tensor, recipe: str, dtype: torch.dtype, both: bool, direct: bool) -> Casts:
    """The rows of `wide [..., C]` as one FP8 matrix, and if `both` their transpose as another."""
    block, matrix = SCALINGS[RECIPES[recipe][0]], as_matrix(wide)
    if not direct:
        return (
            Casts(*quantize_both(matrix, block, dtype)) if both else Casts(quantize_native(matrix, block, dtype), None)
        )
    if recipe == "mxfp8" and _is_worth_leaving(matrix):
        return Casts(matrix, Stored(*run_one(matrix.T, None, block, dtype), block) if both else None)
    if not both:
        return Casts(Stored(*run_one(matrix, None, block, dtype), block), None)
    results = run_both(matrix, None, block, dtype)
    return Casts(Stored(*results[:2], block), Stored(*results[2:], block))


def _is_worth_leaving(matrix: Tensor) -> bool:
    """Hopper's pass that re-bases MXFP8 rows is bound by arithmetic, so it takes little longer to quantise them too."""
    is_large = matrix.numel() >= _LEAST_LEFT_WIDE and matrix.is_contiguous() and len(matrix) % ROW_BYTES == 0
    return is_large and describe(matrix.device).runs_hopper_kernels


def forward(options: Forward, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """The result, any codes and scales of x's transpose, and a tensorwise weight's scale."""
    recipe, backend, dtype, saves_x, direct = options
    rows, flipped = casts(x, recipe, _E4M3, saves_x, direct)
    shape = (*x.shape[:-1], weight.shape[0])
    result, weight_scale = times_weight(direct, rows, weight, None, bias, recipe, shape, dtype, backend)
    saved = (None, None) if flipped is None else (flipped.data, flipped.scale)
    return result, *saved, weight_scale if recipe == "tensorwise" else None


def backward(
    options: Backward, grad: Tensor, x_flipped: Any, x_scale: Any, weight: Any, weight_scale: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the weight. The tensors that no wanted one needs may be None."""
    recipe, backend, x_shape, x_dtype, weight_dtype, direct = options
    dtype = torch.float8_e5m2 if recipe == "tensorwise" else _E4M3  # under one scale, a gradient needs e5m2's range
    rows, flipped = casts(grad, recipe, dtype, weight_dtype is not None, direct)
    of_x = of_weight = None
    if flipped is not None and weight_dtype is not None:  # first, so that a compiled step frees x before it goes on
        x = Stored(x_flipped, x_scale, flipped.block)
        if direct:
            output = Output((grad.shape[-1], x_shape[-1]), weight_dtype)
            of_weight = multiply(flipped, False, x, False, output, "high", backend)
        else:
            of_weight = matmul(wrap(flipped), wrap(x, transposed=True), out_dtype=weight_dtype, backend=backend)
    del flipped
    if x_dtype is not None:
        of_x, _ = times_weight(direct, rows, weight.T, weight_scale, None, recipe, x_shape, x_dtype, backend)
    return of_x, of_weight


def times_weight(
    direct: bool, a: Stored | Tensor, weight: Tensor, known: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    """`a @ weight.T + bias`, and the scales that the weight got. A `known` one saves measuring it."""
    if isinstance(a, Tensor):
        return _from_wide(a, weight, bias, *rest)
    if direct:
        return _run(a.data, a.scale, weight, known, bias, *rest)
    bias = None if bias is None else bias.detach()
    return _times_weight_operator(a.data, a.scale, weight.detach(), known, bias, *rest)


def _from_wide(a: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    recipe, shape, dtype, backend = rest
    scaling, weight_scaling = RECIPES[recipe]
    held = Stored(*run_one(weight, None, SCALINGS[weight_scaling], _E4M3), SCALINGS[weight_scaling])
    shared = (a.view(*shape[:-1], -1), None, bias, None, scaling, None, "high", backend, *weight_arguments(held, False))
    return run_linear(shape, dtype, *shared), held.scale


def _run(
    data: Tensor,
    scale: Tensor,
    weight: Tensor,
    known: Tensor | None,
    bias: Tensor | None,
    recipe: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    block, weight_block = (SCALINGS[scaling] for scaling in RECIPES[recipe])
    codes, weight_scale = run_one(weight, known, weight_block, _E4M3)
    a, b = Stored(data, scale, block), Stored(codes, weight_scale, weight_block)
    return multiply(a, False, b, False, Output(tuple(shape), dtype, bias), "high", backend), weight_scale


def _fake(data: Tensor, scale: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, recipe, shape, dtype, _ = rest
    how = measured(SCALINGS[RECIPES[recipe][1]], _E4M3)
    return data.new_empty(shape, dtype=dtype), fake_quantize(weight, None, *how)[1]


# One operator, or a compiler would quantise the weight for backward early, and hold it in between.
_times_weight_operator = define(
    "times_weight(Tensor a, Tensor a_scale, Tensor weight, Tensor? weight_scale, Tensor? bias, str recipe, "
    "SymInt[] shape, ScalarType dtype, str? backend) -> (Tensor, Tensor)",
    _run,
    _fake,
)
