"""`linear`: activations, wide or already quantised, times a scaled weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from gemm_backends._casts.finish import gated
from gemm_backends._engine.gemm import Output, Run
from gemm_backends._engine.matrices import weight_storage
from gemm_backends._formats.blocks import (
    SCALINGS,
    Block,
    Scaling,
    default_scale_dtype,
    four_bit_format,
    grid_shape,
    parse_block,
)
from gemm_backends._formats.encodings import E2M1, E8M0
from gemm_backends._formats.format import ALL_FORMATS, Format
from gemm_backends._formats.layouts import untiled
from gemm_backends._formats.stored import NAMED, Stored, signature
from gemm_backends._formats.tensor import ScaledTensor, check_device, check_scaled, check_tensor, format_of, wrap
from gemm_backends._formats.views import as_matrix
from gemm_backends._ops import calls, dispatch
from gemm_backends._ops.calls import replay
from gemm_backends._ops.checks import check_no_tangent, check_options, check_writable
from gemm_backends._ops.dispatch import LIBRARY, active_modes, is_dynamo_compiling
from gemm_backends._ops.epilogue import (
    FORMAT_SCHEMA,
    Fusion,
    as_scaled,
    check_epilogue,
    fake_quantised,
    fusion_of,
    gate_gradient,
    in_four_bits,
    returning_scaled,
    with_format,
)
from gemm_backends._ops.gemm import Options, gemm
from gemm_backends._ops.linear_plan import bind_linear
from gemm_backends._ops.prepare_four_bit import held_weight
from gemm_backends._ops.quantize import check_wide_input, checked_given, given_scale_dtype, quantize
from gemm_backends._ops.quantize_four_bit import checked_static
from gemm_backends._runtime.arrays import Array, any_foreign, borrowed, like
from gemm_backends._runtime.cache import Bound
from gemm_backends._runtime.probe import describe

# The type of the activations' scales, by the name of what is done to them. Under "auto" it may be any.
_PARTNERS = {"auto": E8M0, "none": None, **{name: form.scale_dtype for name, form in ALL_FORMATS.items()}}


def linear(
    x: Array,
    weight: ScaledTensor,
    bias: Array | None = None,
    *,
    activations: Scaling = "auto",
    input_scale: Array | None = None,
    out_dtype: torch.dtype | None = None,
    out: Array | None = None,
    precision: str = "high",
    backend: str | None = None,
    gate: str | None = None,
    out_scaling: Scaling | None = None,
) -> Tensor | Array:
    """`x [..., K] @ weight [N, K].T + bias`, in `x`'s type. Differentiable in `x` and `bias`.

    `activations` is the scaling that `x` is quantised to, "none" to keep it wide, or "auto" for the faster of "none"
    and scales for each row that span as much of K as the weight's. "auto" may keep a small batch wide.
    `input_scale` replaces the measured scale of `x`. The other arguments are those of `matmul`. The result is of
    `x`'s kind, which may be another library's array. A `ScaledTensor` `x` is used as it is, and gives bfloat16.

    With a `gate` ("silu", "gelu", "gelu_tanh" or "gpt_oss") the result is `[..., N / 2]`: that function of the first
    half of the columns, times the second half.
    """
    if type(weight) is not ScaledTensor:
        weight = check_scaled("weight", weight)
    key = range_key = None
    fusion = None if gate is None and out_scaling is None else fusion_of(gate, out_scaling)
    if type(x) is ScaledTensor:
        check_scaled_input(x, activations, input_scale)
        return _linear_of_scaled(x, weight, bias, out, (out_dtype, False, precision, backend, fusion))
    # A pair is left out of the shortcut, where (1.0, 32.0) would pass for (1, 32).
    if type(activations) is str and not (is_dynamo_compiling() or active_modes()) and forward_ad._current_level < 0:
        try:
            if not ((x.requires_grad or (bias is not None and bias.requires_grad)) and is_grad_enabled()):
                given = None if input_scale is None else input_scale.detach()
                partner = _PARTNERS[activations] if given is None else given_scale_dtype(given)
                held, flipped = weight_storage(weight, True, partner, precision)
                key = (
                    "linear",
                    signature(x),
                    out is None or calls.out_signature(out, held.token or held.make_token()),
                    given is None or (signature(given), weight.block),
                    bias is None or signature(bias),
                    held.token or held.make_token(),
                    flipped,
                    activations,
                    out_dtype,
                    precision,
                    backend,
                    fusion,
                )
        except (AttributeError, KeyError, TypeError, RuntimeError):  # a wrong argument, or a tensor with no address
            pass
        if key:
            arguments = (x, given, held.data, held.scale, bias, out, held.named)
            if (result := replay(key, arguments)) is not None:
                return result
            range_key = calls.range_key("linear", x, out, key[3:])
            if (result := calls.replay_resized(key, range_key, x, arguments)) is not None:
                return result
    if any_foreign(x, bias, input_scale, out):
        with borrowed(x=x, bias=bias, input_scale=input_scale, out=out) as own:
            options: dict[str, Any] = {"out_dtype": out_dtype, "precision": precision, "backend": backend}
            result = linear(
                **own, weight=weight, activations=activations, gate=gate, out_scaling=out_scaling, **options
            )
            return out if out is not None else result if out_scaling is not None else like(x, result)
    mode, given, output = check_linear(
        x, weight, bias, activations, input_scale, out, (out_dtype, False, precision, backend, fusion)
    )
    held, flipped = weight_storage(weight, True, partner_of(mode, given), precision)
    differentiable = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    check_no_tangent("linear", x=x, bias=bias)
    if out is not None:
        check_writable(out)
    if differentiable:
        _check_differentiable(output, fusion)
    if in_four_bits(fusion):
        settings: dict[str, Any] = {
            "precision": precision,
            "backend": backend,
            "gate": gate,
            "activations": activations,
        }
        wide = linear(x, weight, bias, input_scale=input_scale, out_dtype=torch.float32, **settings)
        return quantize(wide, str(out_scaling))

    is_direct = not (differentiable or dispatch.must_dispatch(x, given, held.like, bias, out))
    if is_direct and key and signature(given) == signature(input_scale):  # which the shortcut passes on as it is
        bound = _bind(x, mode, given, held, flipped, output, precision, backend)
        run = calls.remember(key, returning_scaled(bound, output.out_format), range_key)
        return run(x, given, held.data, held.scale, bias, out, held.named)
    block, name = (None, mode) if isinstance(mode, str) else (mode, "")
    shared = (x, given, bias, block, name, gate, precision, backend, *dispatch.weight_arguments(held, flipped))
    if form := output.out_format:
        quantised = with_format(run_linear) if is_direct else _linear_quantised
        return as_scaled(quantised(output.shape, form.dtype, form.block, form.scale_dtype, *shared), form)
    if is_direct:
        return run_linear(output.shape, output.dtype, *shared, out=out)
    if out is None:
        return _linear(output.shape, output.dtype, *shared)
    _linear_into(out, *dispatch.without_e8m0(shared))
    return out


def _check_differentiable(output: Output, fusion: Fusion) -> None:
    if output.out is not None or output.out_format or in_four_bits(fusion):
        name = "out_scaling" if output.out is None else "out"
        raise ValueError(f"{name} is given but x or bias requires a gradient; wanted no {name}, or torch.no_grad()")


def check_scaled_input(x: ScaledTensor, activations: Scaling, input_scale: object) -> None:
    if input_scale is not None:
        raise ValueError("input_scale is given but x is a ScaledTensor, which has its scales; wanted None")
    if activations in ("auto", "none") or four_bit_format(activations) == format_of(x):
        return
    if x.dtype == E2M1 or four_bit_format(activations) or parse_block("activations", activations) != x.block:
        raise ValueError(f"activations is {activations!r} but x is {x.dtype} in blocks of {x.block}; wanted 'auto'")


def check_linear_of_scaled(x: ScaledTensor, b: ScaledTensor, bias: Any, _: None, out: Any, options: Options) -> Output:
    """`b` is the weight's transpose."""
    return _check_product(x.shape, x.device, torch.bfloat16, b.T, bias, out, options)


def _linear_of_scaled(x: ScaledTensor, weight: ScaledTensor, bias: Any, out: Any, options: Options) -> Any:
    if isinstance(bias, Tensor):
        check_no_tangent("linear", bias=bias)
    if not (isinstance(bias, Tensor) and bias.requires_grad and torch.is_grad_enabled()):
        return gemm(check_linear_of_scaled, x, weight.T, bias, None, out, options)
    output = check_linear_of_scaled(x, weight.T, bias, None, out, options)
    _check_differentiable(output, options[4])
    product = _linear_of_scaled(x, weight, None, None, (torch.float32, False, options[2], options[3], None))
    return gated(product + bias, output.gate).to(output.dtype)


def _check_product(
    shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    weight: ScaledTensor,
    bias: Any,
    out: Any,
    options: Options,
) -> Output:
    """For an `x` of this shape, device and type."""
    out_dtype, _, precision, backend, fusion = options
    check_options(precision, backend)
    check_device("x", device, "weight", weight.device)
    weight_shape = weight.shape
    if len(weight_shape) != 2 or weight_shape[1] != shape[-1]:
        raise ValueError(f"weight has shape {tuple(weight_shape)}; wanted [N, {shape[-1]}] for x {tuple(shape)}")
    return check_epilogue((*shape[:-1], weight_shape[0]), device, bias, out, out_dtype, dtype, fusion)


def check_linear(
    x: Tensor,
    weight: ScaledTensor,
    bias: Tensor | None,
    activations: Scaling,
    input_scale: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> tuple[Block | str, Tensor | None, Output]:
    """Returns the activations' name or block, their given scale, and the output's description."""
    check_wide_input("x", x, min_axes=1)
    output = _check_product(x.shape, x.device, x.dtype, weight, bias, out, options)

    if isinstance(activations, str) and (form := four_bit_format(activations)):
        if input_scale is not None and not form.has_global_scale:
            raise ValueError(f"input_scale is given but activations is {activations!r}, whose scales are measured")
        if input_scale is not None:
            check_tensor("input_scale", input_scale)
            input_scale = checked_static("input_scale", input_scale, x if x.dim() > 1 else x[None])
        return activations, input_scale, output
    if isinstance(activations, str) and activations not in SCALINGS:
        if activations not in ("auto", "none"):
            raise ValueError(
                f"activations is {activations!r}; wanted 'auto', 'none', one of {list(ALL_FORMATS)} or a pair"
            )
        if input_scale is None:
            return activations, None, output
        if activations == "none":
            raise ValueError("input_scale is given but activations is 'none'; wanted a scaling or 'auto'")
        if format_of(weight) == ALL_FORMATS["nvfp4"]:
            raise ValueError(
                "input_scale is given with an NVFP4 weight but activations is 'auto'; wanted 'nvfp4' if it is x's "
                "global scale, or 'tensorwise' if it is a scale for FP8, which is six times as large"
            )
        check_tensor("input_scale", input_scale)
        block = SCALINGS["tensorwise"] if input_scale.numel() == 1 else (1, weight.block[1])
    else:
        block = parse_block("activations", activations)
    mode = activations if isinstance(activations, str) and activations != "auto" else block
    if input_scale is None:
        return mode, None, output
    check_tensor("input_scale", input_scale)
    one_scale = block == SCALINGS["tensorwise"] and input_scale.numel() == 1
    like = x.new_empty((0, 0)) if one_scale else x if x.dim() > 1 else x[None]
    return mode, checked_given("input_scale", input_scale, like, block), output


def partner_of(mode: Block | str, given: Tensor | None) -> torch.dtype | None:
    """For `weight_storage`, from the activations that `check_linear` found."""
    if given is not None:
        return given_scale_dtype(given)
    return _PARTNERS[mode] if isinstance(mode, str) else default_scale_dtype(mode)


def _bind(x: Tensor, *rest: Any) -> Bound[Run]:
    arguments: list[Any] = [*rest, describe(x.device)]
    return bind_linear(x, *arguments)


def run_linear(
    shape: Sequence[int], dtype: torch.dtype, *shared: Any, out: Tensor | None = None, form: Format | None = None
) -> Any:
    x, given, bias, block, name, gate, precision, backend, *arguments = shared
    (weight, flipped), mode = dispatch.weight_of(*arguments), name if block is None else (block[0], block[1])
    tensors = (x, given, weight.data, weight.scale, bias, out, weight.named)
    others = (
        signature(given),
        signature(bias),
        weight.make_token(),
        flipped,
        mode,
        dtype,
        gate,
        form,
        precision,
        backend,
    )
    key = ("linear operator", signature(x), signature(out), *shape, others)
    if (result := replay(key, tensors)) is not None:
        return result
    range_key = calls.range_key("linear operator", x, out, (shape[-1], others))
    if (result := calls.replay_resized(key, range_key, x, tensors)) is not None:
        return result
    output = Output(tuple(shape), dtype, bias, out, gate=gate, out_format=form)
    return calls.remember(key, _bind(x, mode, given, weight, flipped, output, precision, backend), range_key)(*tensors)


def _run_into(out: Tensor, *shared: Any) -> None:
    run_linear(out.shape, out.dtype, *dispatch.with_e8m0(shared), out=out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, x, given, bias, ctx.x_block, ctx.name, ctx.gate, ctx.precision, ctx.backend, *weight = inputs
    data, scale, ctx.block, ctx.flipped, ctx.holding, ctx.length, *named = weight
    ctx.k, ctx.x_dtype, ctx.bias_dtype = x.shape[-1], x.dtype, None if bias is None else bias.dtype
    whole = named[NAMED.index("global_scale")]
    ctx.save_for_backward(data, scale, whole, *((x, given, bias, *named) if ctx.gate else ()))


def _before_gate(ctx: Any, grad: Tensor) -> Tensor:
    """Computes the gate's input again, which would be four times the size of a 16-bit result to keep."""
    data, scale, _, x, given, bias, *named = ctx.saved_tensors
    options = (ctx.x_block, ctx.name, None, ctx.precision, ctx.backend)
    weight = (data, scale, ctx.block, ctx.flipped, ctx.holding, ctx.length, *named)
    values = _linear((*grad.shape[:-1], 2 * grad.shape[-1]), torch.float32, x, given, bias, *options, *weight)
    return gate_gradient(values, grad, ctx.gate).to(grad.dtype)


def _saved_weight(ctx: Any, n: int) -> Stored:
    """Without a prepared one's padding."""
    data, scale, whole, *_ = ctx.saved_tensors
    block = (ctx.block[0], ctx.block[1])
    if ctx.length is not None:
        return held_weight(data.view(E2M1), scale, whole, (ctx.k, n) if ctx.flipped else (n, ctx.k), block)._stored
    if ctx.flipped:
        return Stored(data, scale, block)
    down, across = grid_shape((n, ctx.k), block)
    return Stored(data[:n, : ctx.k], untiled(scale)[:down, :across], block)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Treats the quantisation of x as the identity, and keeps the gradient wide."""
    _, _, for_x, _, for_bias, *others = ctx.needs_input_grad
    grad = _before_gate(ctx, grad) if ctx.gate else grad
    n, x_grad = grad.shape[-1], None
    if for_x:
        transpose = wrap(_saved_weight(ctx, n), transposed=not ctx.flipped)
        x_grad = linear(grad, transpose, activations="none", out_dtype=ctx.x_dtype, precision=ctx.precision)
    return None, None, x_grad, None, bias_gradient(grad, ctx.bias_dtype) if for_bias else None, *[None] * len(others)


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return as_matrix(grad).sum(0, dtype=torch.float32).to(dtype)


_SHARED = (
    "Tensor x, Tensor? input_scale, Tensor? bias, int[]? block, str activations, str? gate, str precision, "
    f"str? backend, {dispatch.WEIGHT_SCHEMA}"
)
_linear = dispatch.define(
    f"linear(SymInt[] shape, ScalarType dtype, {_SHARED}) -> Tensor",
    run_linear,
    lambda shape, dtype, x, *rest: x.new_empty(shape, dtype=dtype),
)
_linear_quantised = dispatch.define(
    f"linear_quantised(SymInt[] shape, {FORMAT_SCHEMA}, {_SHARED}) -> (Tensor, Tensor)",
    with_format(run_linear),
    with_format(fake_quantised),
)
_linear_into = dispatch.define(f"linear_into(Tensor(a!) out, {_SHARED}) -> ()", _run_into, lambda *arguments: None)
torch.library.register_autograd("gemm_backends::linear", _backward, setup_context=_save, lib=LIBRARY)
