"""A linear layer whose three products run in FP8, as autograd and torch's tracers see it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_backends._formats.views import as_matrix
from gemm_backends._ops import training_passes as passes
from gemm_backends._ops.checks import check_no_tangent
from gemm_backends._ops.dispatch import LIBRARY, active_modes, define, is_dynamo_compiling, is_recording, must_dispatch
from gemm_backends._ops.linear import bias_gradient
from gemm_backends._ops.replayed import replayed
from gemm_backends._ops.saved_input import share
from gemm_backends._runtime import replay

PLAIN = (Tensor, torch.nn.Parameter)


def train_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    """`x [..., K] @ weight [N, K].T + bias` as `dtype`, for checked arguments. Differentiable once, in all three."""
    check_no_tangent("an FP8 layer", x=x, weight=weight, bias=bias)
    if is_recording():
        return _whole_operator(x, weight, bias, recipe, dtype, backend)  # type: ignore[no-any-return]
    options = (recipe, backend, dtype, is_direct(x, weight, bias))
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(x, weight, bias, options, None)  # type: ignore[no-any-return]
    return _forward(x, weight, bias, False, *options)[0]  # type: ignore[no-any-return]


def train_again(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, dtype: torch.dtype, backend: str | None
) -> Tensor | None:
    """`train_linear` for a plain, dense x and a weight that trains, if a call with these layouts has been recorded.

    That call was checked, and its tensors were real.
    """
    if active_modes() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return None
    found = replay.find(passes.forward, (recipe, backend, dtype, True, True), (x, weight, bias))
    return found and _apply_natively(x, weight, bias, (recipe, backend, dtype, True), found)  # type: ignore[return-value]


def is_direct(*tensors: Tensor | None) -> bool:
    """`not must_dispatch`, in a third of its time where all is plain."""
    if is_dynamo_compiling() or active_modes() or torch._C._is_tracing():
        return not must_dispatch(*tensors)
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN or tensor.is_meta or tensor.is_neg()):
            return not must_dispatch(*tensors)
    return True


def run_pass(function: Callable[..., Any], options: tuple[Any, ...], direct: bool, *tensors: Tensor | None) -> Any:
    return replayed(function, (*options, True), *tensors) if direct else function((*options, False), *tensors)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saves_x: bool,
    recipe: str,
    backend: str | None,
    dtype: torch.dtype,
    direct: bool,
) -> Any:
    if bias is not None and bias.dtype != dtype:  # the libraries fuse no wider one
        bias = bias.to(dtype)
    return run_pass(passes.forward, (recipe, backend, dtype, saves_x), direct, x, weight, bias)


class _Linear(torch.autograd.Function):
    """Saves the transpose of x in FP8. The weight is quantised again for backward, which takes no memory meanwhile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any, found: Any) -> Tensor:
        (recipe, backend, _, direct), (for_x, for_weight, _, _, _) = options, ctx.needs_input_grad
        results = _forward(x, weight, bias, for_weight, *options) if found is None else found[0](found[1])
        result, data, scale, weight_scale = results
        if for_weight and direct:  # a compiler finds the repetition itself
            data, scale = share(x, recipe, data, scale)
        ctx.save_for_backward(data, scale, weight if for_x else None, weight_scale)
        _describe_call(ctx, x, weight, bias, recipe, backend)
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, *ctx.saved_tensors), None, None


_apply_natively = super(torch.autograd.Function, _Linear).apply  # type: ignore[misc]  # `apply` adds only functorch


def _describe_call(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, backend: str | None) -> None:
    wanted = ctx.needs_input_grad
    ctx.options = (recipe, backend, x.shape, x.dtype if wanted[0] else None, weight.dtype if wanted[1] else None)
    ctx.bias_dtype = bias.dtype if bias is not None and wanted[2] else None


def check_first_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph is True, but the gradients of an FP8 layer cannot be differentiated")


def _gradients(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    """Of x, the weight and the bias."""
    check_first_order()
    options, bias_dtype, found = ctx.options, ctx.bias_dtype, (None, None)
    if options[3] or options[4]:
        found = run_pass(passes.backward, options, is_direct(grad, *saved), grad, *saved)
    return *found, bias_dtype and summed_rows(grad, bias_dtype)


def summed_rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return as_matrix(grad).sum(0) if dtype == grad.dtype else bias_gradient(grad, dtype)  # torch adds in float32


def _save_wide(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """x is saved as it is, so that a recorded model which only serves does not quantise it a second way."""
    x, weight, bias, recipe, _, backend = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
    _describe_call(ctx, x, weight, bias, recipe, backend)


def _backward_from_wide(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    flipped = None if x is None else passes.casts(x, ctx.options[0], torch.float8_e4m3fn, True, False).flipped
    data, scale = (None, None) if flipped is None else (flipped.data, flipped.scale)
    return *_gradients(ctx, grad, data, scale, weight, None), *[None] * (len(ctx.needs_input_grad) - 3)


# A recorded graph keeps only the forward pass of a `torch.autograd.Function`, but an operator keeps its gradient.
_whole_operator = define(
    "train_linear(Tensor x, Tensor weight, Tensor? bias, str recipe, ScalarType dtype, str? backend=None) -> Tensor",
    lambda x, weight, bias, recipe, dtype, backend=None: _forward(x, weight, bias, False, recipe, backend, dtype, True)[
        0
    ],
    lambda x, weight, bias, recipe, dtype, backend=None: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype),
)
torch.library.register_autograd(
    "gemm_backends::train_linear", _backward_from_wide, setup_context=_save_wide, lib=LIBRARY
)
