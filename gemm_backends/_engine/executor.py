"""Applies a plan's steps around a backend's kernel. The same code serves every backend."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts import relayout
from gemm_backends._engine.planner import EMPTY
from gemm_backends._engine.steps import finish_of
from gemm_backends._engine.unpacking import unpacking
from gemm_backends._formats.blocks import WHOLE
from gemm_backends._formats.encodings import E8M0, as_bits
from gemm_backends._formats.layouts import untiled
from gemm_backends._formats.views import as_matrix
from gemm_backends._runtime import vendor
from gemm_backends._spec.device import Device
from gemm_backends._spec.plan import OperandSteps, Plan, Steps
from gemm_backends._spec.problem import Epilogue, Matrix, Operand, Problem
from gemm_backends._spec.rebased import as_given
from gemm_backends.backends import Backend, Kernel
from gemm_backends.backends._offsets import fill_nan_if_bad
from gemm_backends.backends._triton import tiles

_Operands = Sequence[tuple[Tensor, Tensor | None]]


def bind(plan: Plan, backend: Backend, description: Device, device: torch.device) -> Kernel:
    """A function of the plan's problem as 2-D tensors, (a, a_scale, b, b_scale, bias, out), and of its `keywords`
    if it `needs_keywords`.

    `out` has the padded rows if the plan asks for `taller_out`.
    """
    problem, adapted, steps = plan.problem, plan.adapted, plan.steps
    if plan.route is EMPTY:
        return _bind_empty_sum(problem, description, device)
    if plan.packed:
        return _bind_unpacked(plan.packed, dataclasses.replace(plan, packed=None), backend, description, device)
    kernel = taking(plan)(backend.bind(plan.route, adapted, description, device))
    if runs_by_address(plan):
        return kernel

    adapt_a = functools.partial(_adapt_operand, steps.a, adapted.a, description)
    adapt_b = functools.partial(_adapt_operand, steps.b, adapted.b, description)
    plain = plain_product(plan)
    redo_if, redo_if_refilled = (_redoing(plain, b, description) for b in (problem.b, as_given(problem.b)))
    late = steps.epilogue
    finish = late and _finishing(problem, adapted.out, late, description)

    def run(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, **named: Tensor) -> None:
        if steps.gather:
            a, a_scale = _gather(a, a_scale, problem.a.block[0], named["rows"])
        fused_bias, late_bias = (None, bias) if late and late.bias else (bias, None)
        if steps.copy_bias and adapted.bias:
            fused_bias = adapted.bias.allocate(device).view(bias.shape).copy_(bias)
        target = adapted.out.allocate(device) if late else out
        flag = torch.zeros(1, dtype=torch.uint8, device=device) if steps.guard else None
        kernel(*adapt_a(a, a_scale, flag), *adapt_b(b, b_scale, flag), fused_bias, target, **named)
        if flag is not None:
            redo_if(flag, ((a, a_scale), (b, b_scale)), fused_bias, target)
        if steps.refill_guard and vendor.capturing(device):
            redo_if_refilled(named["flag"], ((a, a_scale), (b, named["given_scale"].view(E8M0))), fused_bias, target)
        if finish:
            finish(target, late_bias, out, named)

    return run


def _bind_unpacked(given: Problem, plan: Plan, backend: Backend, description: Device, device: torch.device) -> Kernel:
    kernel, has_keywords = bind(plan, backend, description, device), needs_keywords(plan)
    a_length, b_length = (side.data.shape[1] if side.is_packed else None for side in (given.a, given.b))

    def in_fp8(*tensors: Any) -> None:
        kernel(*tensors[:-1], **tensors[-1] if has_keywords else {})

    run = unpacking(in_fp8, (a_length, b_length), description, given.b.row_scale is not None)
    return lambda *tensors, **named: run(*tensors, named)


def plain_product(plan: Plan) -> Problem:
    """What a guard computes again: the kernel's share of the epilogue, from the operands as they were given."""
    given = plan.problem
    plain = Epilogue(plan.adapted.bias, gain=given.gain)
    a = plan.steps.gather or given.a
    return dataclasses.replace(given, a=a, out=plan.adapted.out, epilogue=plain, gathers=False)


def needs_keywords(plan: Plan) -> bool:
    given = plan.problem
    is_plain = given.kind == "dense" and not (given.gathers or given.epilogue.out_scale or plan.packed)
    return not is_plain or plan.steps.refill_guard or bool(plan.adapted.keywords)


def taking(plan: Plan) -> Callable[[Kernel], Kernel]:
    """Makes its kernel take all of the problem's keywords, though its route may take fewer."""
    taken = tuple(name for name in plan.adapted.keywords if name in plan.route.takes)
    if taken == plan.problem.keywords or not needs_keywords(plan):
        return lambda kernel: kernel
    offsets_are_fifth = plan.problem.kind == "grouped" and "offsets" not in taken

    def run(
        kernel: Kernel, a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, **named: Tensor
    ) -> None:
        fifth = named["offsets"] if offsets_are_fifth else bias
        kernel(a, a_scale, b, b_scale, fifth, out, **{name: named[name] for name in taken})

    return lambda kernel: functools.partial(run, kernel)


def runs_by_address(plan: Plan) -> bool:
    """Whether the bound plan only ever reads its tensors' addresses."""
    return plan.route.by_address and not plan.packed and plan.steps == Steps(taller_out=plan.steps.taller_out)


def _gather(data: Tensor, scale: Tensor | None, block_rows: int, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    def picked(matrix: Tensor, index: Tensor) -> Tensor:
        return as_bits(matrix).index_select(0, index).view(matrix.dtype)

    if scale is not None and block_rows != WHOLE:
        scale = picked(scale, rows if block_rows == 1 else rows // block_rows)
    return picked(data, rows), scale


def _adapt_operand(
    steps: OperandSteps, wanted: Operand, description: Device, data: Tensor, scale: Tensor | None, flag: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    data = _corner(data, wanted.data.in_items().shape)
    if steps.copy_data:
        data = relayout.copy_padded(data, wanted.data.allocate(data.device), description, flag)
    if scale is None or wanted.scale is None:
        return data, None
    if steps.scale_repeats is None:
        return data, scale if wanted.scale.tiling else _corner(scale, wanted.scale.shape)
    laid_out = wanted.scale.allocate(data.device)
    # A launch for each matrix of a stack, which the planner counts.
    for source, target in zip(scale, laid_out, strict=True) if wanted.scale.stack else ((scale, laid_out),):
        relayout.lay_out_scales(source, steps.scale_grid, target, steps.scale_repeats, description)
    return data, laid_out


def _corner(matrix: Tensor, shape: tuple[int, int]) -> Tensor:
    rows, columns = matrix.shape[-2:]
    return matrix if rows <= shape[0] and columns <= shape[1] else matrix[..., : shape[0], : shape[1]]


def _redoing(problem: Problem, weight: Operand, description: Device) -> Callable[..., None]:
    """A function that overwrites `out` with the product of the operands as given, if `flag` is set on the device."""

    @functools.cache
    def bound(a: Operand, b: Operand, bias: Matrix | None, out: Matrix) -> Callable[..., None]:
        from gemm_backends.backends._triton import gemm

        again = dataclasses.replace(problem, a=a, b=b, out=out).with_epilogue(bias=bias)
        return gemm.bind(again, tiles.gemm_tiles(again, description), description)

    def redo_if(flag: Tensor, operands: _Operands, bias: Tensor | None, out: Tensor) -> None:
        tensors, described = [], []
        for (data, scale), rows, operand in zip(operands, (problem.m, problem.n), (problem.a, weight), strict=True):
            data, scale = _corner(data, (rows, problem.k)), None if scale is None else untiled(scale)
            tensors += [data, scale]
            described.append(Operand(Matrix.of(data), None if scale is None else Matrix.of(scale), operand.block))
        bound(*described, None if bias is None else Matrix.of(bias[None]), Matrix.of(out))(
            *tensors, bias, out, flags=flag
        )

    return redo_if


def _finishing(problem: Problem, scratch: Matrix, late: Epilogue, description: Device) -> Callable[..., None]:
    """A function of (scratch, bias, out, named) that applies the executor's share of the epilogue."""
    if (finish := finish_of(problem, scratch, late)) is None:
        return lambda target, bias, out, _: _apply_epilogue(
            _corner(target, problem.out.shape), bias, late.accumulate, out
        )
    run, shape = finish.bind(description), finish.accumulator.shape
    if problem.out.stack:
        return lambda target, bias, out, named: run(
            as_matrix(target.contiguous()), bias, None, as_matrix(out), named["out_scale"]
        )
    return lambda target, bias, out, named: run(
        _corner(target, shape), bias, None if finish.groups is None else named["offsets"], out, named.get("out_scale")
    )


def _apply_epilogue(accumulator: Tensor, bias: Tensor | None, accumulate: bool, out: Tensor) -> None:
    """Torch adds in the promoted type, which is the scratch's float32, and rounds as it writes `out`."""
    if accumulate:
        torch.add(accumulator if bias is None else accumulator.add_(bias), out, out=out)
    elif bias is not None:
        torch.add(accumulator, bias, out=out)
    else:
        out.copy_(accumulator)


def _bind_empty_sum(problem: Problem, description: Device, device: torch.device) -> Kernel:
    zeros = Matrix.dense(torch.float32, (problem.m, problem.n)).stacked(problem.out.groups)
    finish = _finishing(problem, zeros, problem.epilogue, description)

    def run(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, **named: Tensor) -> None:
        accumulator = zeros.allocate(device).zero_()
        if problem.kind == "grouped":
            fill_nan_if_bad(named["offsets"], accumulator)
        finish(accumulator, bias, out, named)

    return run
