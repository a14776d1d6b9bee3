"""A gated MLP whose nine products run in FP8, as one node of autograd."""

from typing import Any

import torch
from torch import Tensor

from gemm_backends._ops import mlp_passes as passes
from gemm_backends._ops.dispatch import active_modes
from gemm_backends._ops.saved_input import share
from gemm_backends._ops.training import check_first_order, is_direct, run_pass, summed_rows
from gemm_backends._runtime import replay
from gemm_backends._spec.problem import Gate

Options = tuple[str, str | None, torch.dtype, Gate]  # the recipe, the backend, the result's type and the gate


def train_mlp(options: Options, *tensors: Any) -> Tensor:
    """Of x, the weights of gate, up and down, and their biases, which are checked and real. Differentiable once."""
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        return _apply_natively(options, None, *tensors)  # type: ignore[no-any-return]
    return _forward((*options, False, False, False), tensors)[0]  # type: ignore[no-any-return]


def train_mlp_again(options: Options, *tensors: Any) -> Tensor | None:
    """`train_mlp` for weights that train, if a call with these layouts has been recorded. That call was checked."""
    if active_modes() or not torch.is_grad_enabled():
        return None
    found = replay.find(passes.forward, (*options, True, True, True, True), tensors)
    return found and _apply_natively(options, found, *tensors)  # type: ignore[return-value]


def _forward(options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Any:
    biases = [None if bias is None else bias.to(options[2]) for bias in tensors[4:]]  # the libraries fuse no wider one
    return run_pass(passes.forward, options, not active_modes(), *tensors[:4], *biases)


class _Mlp(torch.autograd.Function):
    """Saves what its three layers would, and g and u."""

    @staticmethod
    def forward(ctx: Any, options: Options, found: Any, *tensors: Any) -> Tensor:
        (x, gate, up, down), wanted = tensors[:4], ctx.needs_input_grad[2:]
        saves_x, saves_halves = wanted[1] or wanted[2], any(wanted[:3]) or any(wanted[4:6])
        results = found[0](found[1]) if found else _forward((*options, saves_x, saves_halves, wanted[3]), tensors)
        of_x = share(x, options[0], *results[6:8]) if saves_x else (None, None)
        weights = (gate, up) if wanted[0] else (None, None)
        ctx.save_for_backward(*results[1:6], down if saves_halves else None, *of_x, *results[8:], *weights)
        dtypes = [each.dtype if is_wanted else None for each, is_wanted in zip(tensors, wanted, strict=True)]
        ctx.call = options, x.shape, down.shape[1], saves_halves, dtypes
        return results[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """In two passes. A replay holds all its tensors to the end, and g and u must make room for the gradients."""
        check_first_order()
        (recipe, backend, dtype, gate), shape, width, has_halves, dtypes = ctx.call
        saved = ctx.saved_tensors
        direct = is_direct(grad, *saved)
        of_g = of_u = of_down = of_x = of_gate = of_up = None
        if has_halves or dtypes[3]:
            options = recipe, backend, gate, (*shape[:-1], width), dtype if has_halves else None, dtypes[3]
            of_g, of_u, of_down = run_pass(passes.down, options, direct, grad, *saved[:6])
        saved = saved[6:]
        if direct:
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        if any(dtypes[:3]):
            found = run_pass(passes.gate_up, (recipe, backend, shape, *dtypes[:3]), direct, of_g, of_u, *saved)
            of_x, of_gate, of_up = dtypes[0] and found[0].add_(found[2]), found[1], found[3]
        sources: tuple[Any, ...] = of_g, of_u, grad
        of_biases = [own and summed_rows(source, own) for source, own in zip(sources, dtypes[4:], strict=True)]
        return None, None, of_x, of_gate, of_up, of_down, *of_biases


_apply_natively = super(torch.autograd.Function, _Mlp).apply  # type: ignore[misc]  # `apply` adds only functorch
