"""What stands between a caller's tensors and a plan's kernel: their shapes, the offsets, and the output's memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_backends._engine.matrices import Side, shaped_as
from gemm_backends._formats.views import span_bytes
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.problem import Problem
from gemm_backends.backends import Kernel
from gemm_backends.backends._offsets import check_offsets, fill_nan_if_bad

# run(a, a_scale, b, b_scale, bias, out, named) takes tensors as the caller holds them. It returns the output,
# or its codes and scales.
Run = Callable[..., Any]


def with_matrices(kernel: Kernel, a_side: Side, b_side: Side, problem: Problem) -> Kernel:
    out_scale, target = problem.epilogue.out_scale, problem.out
    has_global_scale = problem.a.global_scale is not None

    def run(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, **named: Tensor) -> None:
        # Steps and backends may use torch operators, which autograd must not follow.
        a, bias = a.detach() if a.requires_grad else a, bias.detach() if bias is not None else None
        if has_global_scale:
            named["a_global_scale"] = a_side.global_scales(named["a_global_scale"], a)
        if out_scale:
            named["out_scale"] = shaped_as(named["out_scale"], out_scale)
        kernel(*a_side.matrices(a, a_scale), *b_side.matrices(b, b_scale), bias, shaped_as(out, target), **named)

    return run


def with_offsets(kernel: Kernel, m: int, checked: bool, is_padded: bool) -> Kernel:
    def run(*tensors: Any, offsets: Tensor, **named: Tensor) -> None:
        if checked:
            check_offsets(offsets, m)
        kernel(*tensors, offsets=offsets.contiguous(), **named)
        if is_padded:  # the kernel took an offset in the padding for a good one
            fill_nan_if_bad(offsets, tensors[-1][:m])

    return run


def into_new(kernel: Kernel, allocate: Callable[[], Tensor], has_keywords: bool, cut: tuple[int, ...] | None) -> Run:
    def run(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, _: None, named: Any) -> Tensor:
        out = allocate()
        if has_keywords:
            kernel(a, a_scale, b, b_scale, bias, out, **named)
        else:
            kernel(a, a_scale, b, b_scale, bias, out)
        return out if cut is None else out.resize_(cut)

    return run


def into_quantised(kernel: Kernel, allocate: Callable[[], Tensor], allocate_scale: Callable[[], Tensor]) -> Run:
    def run(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, _: None, named: Any) -> tuple[Tensor, Tensor]:
        out, scale = allocate(), allocate_scale()
        kernel(a, a_scale, b, b_scale, bias, out, out_scale=scale, **named)
        return out, scale

    return run


def _overlaps(tensor: Tensor, start: int, length: int) -> bool:
    return -span_bytes(tensor) < tensor.data_ptr() - start < length


def into_given(kernel: Kernel, is_matrix: bool, has_keywords: bool, problem: Problem) -> Run:
    further = ("offsets",) * bool(problem.groups and problem.bias) + ("rows",) * problem.gathers + problem.global_scales
    spans: list[int] = []  # in bytes, and the same in every call, as the shapes and strides are
    increment_version = torch._C._increment_version  # type: ignore[attr-defined]

    def run(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, named: Any) -> Tensor:
        if out.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("out requires a gradient")  # which the checks then explain
        small = named.get("offsets") if has_keywords and bias is None else bias
        if not spans:
            spans[:] = [span_bytes(out), *(-span_bytes(tensor) for tensor in (a, a_scale, b, b_scale, small))]
        # The kernel must not overwrite what it has yet to read. A loop here would cost more than allocating does.
        (length, of_a, of_a_scale, of_b, of_b_scale, of_small), start = spans, out.data_ptr()
        if is_matrix and not (
            of_a < a.data_ptr() - start < length
            or of_b < b.data_ptr() - start < length
            or of_b_scale < b_scale.data_ptr() - start < length
            or (of_a_scale and of_a_scale < a_scale.data_ptr() - start < length)
            or (of_small and of_small < small.data_ptr() - start < length)  # type: ignore[union-attr]
            or (further and any(_overlaps(named[name], start, length) for name in further))
        ):
            if has_keywords:
                kernel(a, a_scale, b, b_scale, bias, out, **named)
            else:
                kernel(a, a_scale, b, b_scale, bias, out)
            increment_version((out,))
            return out
        target = out.new_empty_strided(out.shape, out.stride()).copy_(out) if is_matrix else out.contiguous()
        kernel(a, a_scale, b, b_scale, bias, target, **named if has_keywords else {})
        return out.copy_(target)

    return run
