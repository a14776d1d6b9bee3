"""An expert layer whose six GEMMs run in FP8, as two operators: a compiler then keeps just what forward returns."""

from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts.experts.data import PITCH, SQUARES
from gemm_backends._formats.blocks import grid_shape, round_up
from gemm_backends._formats.encodings import E4M3_OF_FAMILY
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.views import as_matrix
from gemm_backends._ops.checks import check_no_tangent
from gemm_backends._ops.dispatch import LIBRARY, define, is_recording
from gemm_backends._ops.expert_step import Gradients, Kept, Layer, Step, rows_dtype, with_down_bias
from gemm_backends._ops.replayed import replayed
from gemm_backends._ops.training import check_first_order
from gemm_backends._runtime import vendor
from gemm_backends._runtime.probe import describe


def train_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    biases: tuple[Tensor | None, Tensor | None],
    recipe: str,
    gate: str,
    interleaved: bool,
    keep_casts: bool,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    """`moe` of wide stacks, as `dtype`, for checked arguments. Differentiable once, in all that are not integers."""
    check_no_tangent("an FP8 layer", x=x, gate_up=gate_up, down=down, expert_weights=weights)
    check_no_tangent("an FP8 layer", gate_up_bias=biases[0], down_bias=biases[1])
    wanted = Gradients(*(each is not None and each.requires_grad for each in (x, gate_up, down, weights, *biases)))
    flips = wanted.flips if keep_casts and torch.is_grad_enabled() and not is_recording() else (False, False)
    if down.shape[2] == 0:  # one idle unit leaves just the bias
        gate_up, down = torch.nn.functional.pad(gate_up, (0, 0, 0, 2)), torch.nn.functional.pad(down, (0, 1))
        biases = None if biases[0] is None else torch.nn.functional.pad(biases[0], (0, 2)), biases[1]
    options = (gate, interleaved, recipe == "mxfp8", backend, dtype, flips)
    result: Tensor = _experts(as_matrix(x), gate_up, down, as_matrix(weights), *biases, as_matrix(ids), *options)[0]
    return result.view(x.shape)


def is_empty(x: Tensor, ids: Tensor, experts: int) -> bool:
    return 0 in (x.numel(), ids.numel(), experts)


def _forward(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The output, then the first GEMM's, then each stack's transposed codes and its scales, or else empty tensors."""
    up_bias, down_bias, ids, *options, dtype, flips = rest
    if is_empty(x, ids, len(down)):
        return tuple(torch.zeros_like(each) for each in _fake_forward(x, gate_up, down, weights, *rest))
    if up_bias is not None and options[1]:  # interleaved
        up_bias = up_bias.unflatten(1, (-1, 2)).mT.flatten(1)
    tensors = (x.contiguous(), gate_up, down, weights, up_bias, down_bias, ids)
    result, h, *casts = replayed(_forward_pass, (*options, dtype, *flips), *tensors)
    return result, h, *[x.new_empty(0) if each is None else each.contiguous() for each in casts]


def _forward_pass(options: tuple[Any, ...], x: Tensor, *tensors: Any) -> tuple[Tensor | None, ...]:
    gate_up, down, weights, up_bias, down_bias, ids = tensors
    layer = Layer(len(down), gate_up, down, up_bias, down_bias, *options[:-3])
    with vendor.selected(x.device):
        result, kept = Step(layer, x, ids, weights, options[-3]).forward(options[-2:])
    casts = [(None, None) if cast is None else (cast.data, cast.scale.mT) for cast in kept[1:]]
    return result, kept.h, *casts[0], *casts[1]


def _fake_forward(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, dtype, flips = rest
    codes = E4M3_OF_FAMILY["ocp" if x.device.type == "meta" else describe(x.device).facts.encodings]
    results = [
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty((weights.numel(), gate_up.shape[1]), dtype=rows_dtype(dtype)),
    ]
    for stack, flipped in zip((gate_up, down), flips, strict=True):
        count, rows, columns = stack.shape
        shape, grid = (count, columns, round_up(rows, PITCH)), (count, *grid_shape(stack.shape, SQUARES))
        results.append(x.new_empty(shape, dtype=codes) if flipped else x.new_empty(0))
        results.append(x.new_empty(grid, dtype=torch.float32) if flipped else x.new_empty(0))
    return tuple(results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, gate_up, down, weights, _, down_bias, ids, *ctx.options, _, flips = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.experts = down.shape[0]
    ctx.turned = [bool(stack.stride(1) < stack.stride(2)) for stack in (gate_up, down)]
    ctx.dtypes = [
        each.dtype if wanted else None for each, wanted in zip(inputs[:6], ctx.needs_input_grad, strict=False)
    ]
    stacks: list[Tensor | None] = []
    needed = Gradients(*ctx.needs_input_grad[:6]).flips
    for stack, cast, kept, wanted in zip((gate_up, down), (output[2:4], output[4:]), flips, needed, strict=True):
        stacks += cast if kept else (stack if wanted else None, None)
    ctx.save_for_backward(x, weights, down_bias, ids, output[1], *stacks)


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    check_first_order()
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    results = _experts_backward(grad, *ctx.saved_tensors, ctx.experts, *ctx.options, ctx.turned, *ctx.dtypes)
    found = [None if dtype is None else result for result, dtype in zip(results, ctx.dtypes, strict=True)]
    found[1:3] = [
        each.mT if turned and each is not None else each for each, turned in zip(found[1:3], ctx.turned, strict=True)
    ]
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _backward(
    grad: Tensor, x: Tensor, weights: Tensor, down_bias: Any, ids: Tensor, h: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """A stack comes as its transposed codes if it has scales, and else wide. Unwanted gradients are empty."""
    (*stacks, experts), options, turned = rest[:5], rest[5:-7], tuple(rest[-7])
    if is_empty(x, ids, experts):
        return tuple(torch.zeros_like(each) for each in _fake_backward(grad, x, weights, down_bias, ids, h, *rest))
    # What torch computes stays outside the pass, which could otherwise not be recorded.
    tensors, dtypes = [each.contiguous() for each in (grad, x, weights, ids)], Gradients(*rest[-6:])
    adds_bias = down_bias is not None and dtypes.weights is not None
    own = dtypes._replace(weights=torch.float32) if adds_bias else dtypes
    found = list(replayed(_backward_pass, (experts, options, own, turned), *tensors, h, *stacks))
    if adds_bias:
        found[3] = with_down_bias(found[3], tensors[0], down_bias, ids, h.dtype).to(dtypes.weights)
    return tuple([x.new_empty(0) if each is None else each for each in found])


def _backward_pass(settings: tuple[Any, ...], grad: Tensor, x: Tensor, *tensors: Any) -> Gradients:
    experts, options, dtypes, turned = settings
    weights, ids, h, gate_up, up_scale, down, down_scale = tensors
    casts = (
        None if scale is None else Stored(data, scale.mT, SQUARES)
        for data, scale in ((gate_up, up_scale), (down, down_scale))
    )
    with vendor.selected(x.device):
        step = Step(Layer(experts, gate_up, down, None, None, *options), x, ids, weights, h.dtype)
        return step.backward(grad, Kept(h, *casts), dtypes, turned)


def _fake_backward(
    grad: Tensor, x: Tensor, weights: Tensor, _: Any, ids: Tensor, h: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    experts, turned, hidden, width = rest[4], rest[-7], x.shape[1], h.shape[1]
    stacks = [
        (experts, *(shape[::-1] if flag else shape))
        for shape, flag in zip(((width, hidden), (hidden, width // 2)), turned, strict=True)
    ]
    shapes, dtypes = (x.shape, *stacks, weights.shape, (experts, width), (experts, hidden)), rest[-6:]
    return tuple(x.new_empty(shape if dtype else 0, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))


_OPTIONS = "str gate, bool interleaved, bool powers, str? backend"
_SIX_TENSORS = f"({', '.join(['Tensor'] * 6)})"
_experts = define(
    "experts(Tensor x, Tensor gate_up, Tensor down, Tensor weights, Tensor? gate_up_bias, Tensor? down_bias, "
    f"Tensor ids, {_OPTIONS}, ScalarType dtype, bool[] flips) -> {_SIX_TENSORS}",
    _forward,
    _fake_forward,
)
_experts_backward = define(
    "experts_backward(Tensor grad, Tensor x, Tensor weights, Tensor? down_bias, Tensor ids, Tensor h, Tensor? gate_up, "
    f"Tensor? gate_up_scale, Tensor? down, Tensor? down_scale, SymInt experts, {_OPTIONS}, bool[] turned, "
    f"{', '.join(f'ScalarType? {name}_dtype' for name in Gradients._fields)}) -> {_SIX_TENSORS}",
    _backward,
    _fake_backward,
)
torch.library.register_autograd("gemm_backends::experts", _differentiate, setup_context=_save, lib=LIBRARY)
