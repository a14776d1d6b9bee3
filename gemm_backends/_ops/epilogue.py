"""The public side of an epilogue: the arguments `gate` and `out_scaling`, a quantised result, a gate's gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts.finish import gate_gradients, quantisation_of
from gemm_backends._casts.quantiser import empty_result
from gemm_backends._engine.gemm import Output, Run
from gemm_backends._formats.blocks import Block, four_bit_format, parse_block, parse_format
from gemm_backends._formats.encodings import in_family
from gemm_backends._formats.format import Format
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.tensor import ScaledTensor, wrap
from gemm_backends._ops.checks import check_output, check_wide
from gemm_backends._runtime.cache import Bound
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.problem import GATES, Gate

# The arguments `gate` and `out_scaling` as part of a key. None if neither is given.
Fusion = tuple[Any, Block | str | None] | None

FORMAT_SCHEMA = "ScalarType dtype, int[] out_block, ScalarType scale_dtype"


def fusion_of(gate: object, out_scaling: object) -> Fusion:
    if out_scaling is None:
        return None if gate is None else (gate, None)
    return gate, out_scaling if isinstance(out_scaling, str) else parse_block("out_scaling", out_scaling)


def check_epilogue(
    product: Sequence[int],
    device: torch.device,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    default_dtype: torch.dtype,
    fusion: Fusion,
    groups: Sequence[int] = (),
) -> Output:
    """Checks everything on the output's side of a `product` of that shape. `groups` leads the bias's shape."""
    (gate, scaling), shape = fusion or (None, None), tuple(product)
    if bias is not None:
        check_wide("bias", bias, (*groups, shape[-1]), device)
    if gate is not None:
        if not isinstance(gate, str) or gate not in GATES:
            raise ValueError(f"gate is {gate!r}; wanted one of {list(GATES)} or None")
        if shape[-1] % 2:
            raise ValueError(f"gate is {gate!r} but N is {shape[-1]}; wanted N / 2 gate rows, then as many up rows")
        shape = (*shape[:-1], shape[-1] // 2)
    if scaling is None:
        return Output(shape, check_output(shape, device, None, out, out_dtype, default_dtype), bias, out, gate=gate)

    form = four_bit_format(scaling) or parse_format("out_scaling", scaling)
    if out is not None or out_dtype is not None:
        name = "out_dtype" if out is None else "out"
        raise ValueError(f"out_scaling and {name} are both given; wanted one, as the result is a new ScaledTensor")
    if len(shape) < 2:
        raise ValueError(f"out_scaling is given but the result has shape {shape}; wanted x with two or more axes")
    if form.bits != 8:  # see `in_four_bits`
        return Output(shape, torch.float32, bias, gate=gate)
    return Output(shape, form.dtype, bias, gate=gate, out_format=form)


def in_four_bits(fusion: Fusion) -> bool:
    """Whether the result is. No epilogue writes those, so the caller quantises the float32 result."""
    return fusion is not None and four_bit_format(fusion[1]) is not None


def as_scaled(parts: tuple[Tensor, Tensor], form: Format) -> ScaledTensor:
    return wrap(Stored(parts[0], parts[1], form.block))


def returning_scaled(bound: Bound[Run], form: Format | None) -> Bound[Run]:
    return bound if form is None else bound.wrapped(lambda run: lambda *given: as_scaled(run(*given), form))


def with_format(run: Callable[..., Any]) -> Callable[..., Any]:
    """The operator whose arguments start with a shape and `FORMAT_SCHEMA`, from the one with a shape and a type."""

    def quantised(shape: Sequence[int], dtype: torch.dtype, block: Any, scale_dtype: torch.dtype, *shared: Any) -> Any:
        return run(shape, dtype, *shared, form=Format(dtype, (block[0], block[1]), scale_dtype))

    return quantised


def fake_quantised(shape: Sequence[int], dtype: torch.dtype, first: Tensor, *_: Any, form: Format) -> Any:
    description = None if first.device.type == "meta" else describe(first.device)
    native = form._replace(dtype=in_family(dtype, description.facts.encodings if description else None))
    return empty_result(shape, quantisation_of(native), description, first.device)


def gate_gradient(values: Tensor, grad: Tensor, gate: Gate) -> Tensor:
    """Of the float32 `values` that the gate was given, from its result's."""
    g, u = values.unflatten(-1, (2, values.shape[-1] // 2)).unbind(-2)
    return torch.cat(gate_gradients(g, u, grad.float(), gate), -1)
