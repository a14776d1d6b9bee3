"""The path of a checked GEMM of two scaled operands, of any kind: to a cached plan, or through an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._engine.batched import BatchedGemm
from gemm_backends._engine.gemm import Gemm, Output, Run
from gemm_backends._engine.matrices import Side, weight_storage
from gemm_backends._formats.encodings import E2M1
from gemm_backends._formats.format import WHOLE, Format
from gemm_backends._formats.four_bit import of_parts
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES, Stored, signature
from gemm_backends._formats.tensor import ScaledTensor, check_scaled
from gemm_backends._ops import calls, dispatch
from gemm_backends._ops.calls import replay
from gemm_backends._ops.checks import check_writable
from gemm_backends._ops.dispatch import active_modes, is_dynamo_compiling
from gemm_backends._ops.epilogue import (
    FORMAT_SCHEMA,
    Fusion,
    as_scaled,
    fake_quantised,
    fusion_of,
    in_four_bits,
    returning_scaled,
    with_format,
)
from gemm_backends._ops.quantize import quantize
from gemm_backends._runtime.arrays import any_foreign, borrowed
from gemm_backends._runtime.cache import Bound
from gemm_backends._runtime.probe import describe

Options = tuple[torch.dtype | None, bool, str, str | None, Fusion]  # out_dtype, accumulate, precision and backend


def gemm(check: Callable[..., Output], a: Any, b: Any, bias: Any, offsets: Any, out: Any, options: Options) -> Any:
    """`check` takes the other arguments. A call that is like an earlier one is not checked again."""
    if type(a) is not ScaledTensor or type(b) is not ScaledTensor:
        a, b = check_scaled("a", a), check_scaled("b", b)
    key, range_key, left = None, None, a._stored
    right, flipped = weight_storage(b, False, left.scale.dtype, options[2])
    named = right.named if offsets is None else {"offsets": offsets, **right.named}
    if left.length is not None and left.named:
        named = {"a_global_scale": left.named["global_scale"], **named}
    if not (is_dynamo_compiling() or active_modes()):
        try:
            key = (
                check,
                left.token or left.make_token(),
                out is None or calls.out_signature(out, right.token or right.make_token()),
                a._transposed,
                right.token or right.make_token(),
                flipped,
                bias is None or signature(bias),
                offsets is None or signature(offsets),
                options,
            )
        except (AttributeError, TypeError, RuntimeError):  # a wrong argument, or a tensor with no address
            pass
        else:
            arguments = (left.data, left.scale, right.data, right.scale, bias, out, named)
            if (result := replay(key, arguments)) is not None:
                return result
            if not a._transposed and (scales := _scales_in_range(left)):
                range_key = calls.range_key(check, left.data, out, (scales, key[3:]))
                if (result := calls.replay_resized(key, range_key, left.data.shape[:-1], arguments)) is not None:
                    return result
    if any_foreign(bias, offsets, out):
        with borrowed(bias=bias, offsets=offsets, out=out) as own:
            result = gemm(check, a, b, own["bias"], own["offsets"], own["out"], options)
        return result if out is None else out

    output, (precision, backend) = check(a, b, bias, offsets, out, options), options[2:4]
    if (fusion := options[4]) and in_four_bits(fusion):
        wide = gemm(check, a, b, bias, offsets, None, (torch.float32, *options[1:4], fusion_of(fusion[0], None)))
        return quantize(wide, str(fusion[1]))
    if out is not None:
        check_writable(out)
    if not dispatch.must_dispatch(left.like, left.scale, right.like, right.scale, bias, offsets, out):
        bound = _bind(left, a._transposed, right, flipped, output, precision, backend, resizable=bool(range_key))
        run = calls.remember(key, returning_scaled(bound, output.out_format), range_key)
        return run(left.data, left.scale, right.data, right.scale, bias, out, named)
    shared = (
        *dispatch.as_arguments(left),
        left.block,
        a._transposed,
        left.length,
        left.global_scale,
        None if bias is None else bias.detach(),
        offsets,
    )
    shared += (output.gate, precision, backend, *dispatch.weight_arguments(right, flipped))  # type: ignore[assignment]
    if form := output.out_format:
        return as_scaled(_matmul_quantised(output.shape, form.dtype, form.block, form.scale_dtype, *shared), form)
    if out is None:
        return _matmul(output.shape, output.dtype, *shared)
    _matmul_into(out, output.accumulate, *dispatch.without_e8m0(shared))
    return out


def _scales_in_range(a: Stored) -> object:
    """Their part of a range's key, for a plain FP8 operand that has one scale, or dense ones for each row."""
    scale, leading = a.scale, a.like.shape[:-1]
    if type(a) is not Stored or a.extent or a.length is not None:
        return None
    if a.block[0] == 1 and scale.shape[:-1] == leading:
        by_rows = scale.is_contiguous()
        if not (by_rows or scale.movedim(-1, 0).is_contiguous()):
            return None
    elif not (by_rows := a.block == (WHOLE, WHOLE) and scale.numel() == 1):
        return None
    scales = (by_rows, type(scale), scale.dtype, scale.is_neg(), scale.data_ptr() % MAX_ALIGNMENT_BYTES)
    return len(leading), a.block, scales


def describe_gemm(
    a: Stored, a_flipped: bool, b: Stored, b_flipped: bool, output: Output, *rest: Any
) -> Gemm | BatchedGemm:
    """A `Gemm`, or a `BatchedGemm` if `b` has leading axes and no offsets. `rest` are their last three arguments."""
    if output.offsets is None and b.like.dim() > 2:
        return BatchedGemm(a, a_flipped, b, b_flipped, output, *rest)
    return Gemm(Side.of_stored(a, a_flipped), b, b_flipped, output, *rest)


def _bind(a: Stored, a_flipped: bool, *rest: Any, resizable: bool = False) -> Bound[Run]:
    arguments: list[Any] = [*rest, describe(a.like.device)]
    product, device = describe_gemm(a, a_flipped, *arguments), a.like.device
    if not (resizable and isinstance(product, Gemm)):
        return product.bind(device)
    bound = product.bind(device, resizable=True)

    def resize(leading: Sequence[int]) -> Run | None:
        if bound.resize and (run := bound.resize(leading)):
            return run
        again = (other := product.with_rows(leading)) and other.bind(device)
        return again.run if again and again.lasting else None

    return Bound(bound.run, bound.lasting, resize, product.has_one_plan)


def multiply(a: Stored, a_flipped: bool, b: Stored, b_flipped: bool, output: Output, *options: Any) -> Any:
    """For real tensors that need no check. With an `out_format` it returns the codes and the scales."""
    shape, dtype, bias, out, accumulate, offsets, gate, out_format, rows, along_k, _ = output
    tokens = a.token or a.make_token(), a_flipped, b.token or b.make_token(), b_flipped
    tensors = signature(bias), signature(offsets), signature(out), rows is None or signature(rows)
    named = b.named if offsets is rows else output.named(b)
    if a.length is not None and a.named:
        named = {"a_global_scale": a.named["global_scale"], **named}
    return calls.run_cached(
        ("multiply", tokens, tensors, shape, dtype, accumulate, gate, out_format, along_k, options),
        (a.data, a.scale, b.data, b.scale, bias, out, named),
        _bind,
        *(a, a_flipped, b, b_flipped, output, *options),
    )


def _run(
    shape: Sequence[int],
    dtype: torch.dtype,
    *shared: Any,
    out: Any = None,
    accumulate: bool = False,
    form: Format | None = None,
) -> Any:
    a, a_scale, (rows, columns), a_flipped, length, whole, bias, offsets, gate, precision, backend, *weight = shared
    output = Output(tuple(shape), dtype, bias, out, accumulate, offsets, gate, form)
    block = (rows, columns)
    first = Stored(a, a_scale, block) if length is None else of_parts(a.view(E2M1), a_scale, block, length, whole)
    return multiply(first, a_flipped, *dispatch.weight_of(*weight), output, precision, backend)


def _run_into(out: Tensor, accumulate: bool, *shared: Any) -> None:
    _run(out.shape, out.dtype, *dispatch.with_e8m0(shared), out=out, accumulate=accumulate)


_SHARED = (
    "Tensor a, Tensor a_scale, int[] a_block, bool a_flipped, SymInt? a_length, Tensor? a_global_scale, "
    "Tensor? bias, Tensor? offsets, str? gate, "
    f"str precision, str? backend, {dispatch.WEIGHT_SCHEMA}"
)
_matmul = dispatch.define(
    f"matmul(SymInt[] shape, ScalarType dtype, {_SHARED}) -> Tensor",
    _run,
    lambda shape, dtype, a, *rest: a.new_empty(shape, dtype=dtype),
)
_matmul_quantised = dispatch.define(
    f"matmul_quantised(SymInt[] shape, {FORMAT_SCHEMA}, {_SHARED}) -> (Tensor, Tensor)",
    with_format(_run),
    with_format(fake_quantised),
)
_matmul_into = dispatch.define(
    f"matmul_into(Tensor(a!) out, bool accumulate, {_SHARED}) -> ()", _run_into, lambda *_: None
)
