"""The `rebased` route: MXFP8 shifted under one scale for each row, so that a dot can be four blocks long.

As in the `rebase` backend, a last launch computes the flagged rows' tiles again from the operands as they were given.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemm_backends._formats.blocks import SCALINGS
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.problem import Matrix, Operand, Problem

_Kernel = Callable[..., None]


def applies(problem: Problem, device: Device) -> bool:
    """No call re-bases a stack, and nothing is gained where the tensor cores apply the scales."""
    return (
        rebased.refusal(problem) is None
        and (problem.kind == "dense" or (problem.kind == "grouped" and problem.b.norms is not None))
        and device.triton_multiplies(problem.a.data.dtype, problem.b.data.dtype)
        and not device.facts.scales_mxfp8
    )


def rowwise(problem: Problem) -> Problem:
    """The product between the passes."""
    a = Operand(rebased.codes_like(problem.a.data), Matrix.dense(torch.float32, (problem.m, 1)), SCALINGS["rowwise"])
    return replace(problem, a=a, b=rebased.weight_form(problem.b))


def seconds_around(problem: Problem, device: Device) -> float:
    """The passes, and the launch that seldom has work."""
    own = device.pass_seconds(device.costs["rebase"].token_bytes * problem.a.data.bytes, 3)
    return own + rebased.weight_seconds(problem.b, device) + rebased.redo_seconds(problem, device)


def bind(problem: Problem, multiply: _Kernel, redo: _Kernel, device: Device) -> _Kernel:
    from gemm_backends._casts import rebase

    if problem.groups and problem.b.norms is None:
        raise UnsupportedError("its rebased route cannot copy a stack")
    rebase_weight, codes = rebase.bind_weight(problem.b, device), rowwise(problem).a.data

    def kernel(
        a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, out: Tensor, norms: Any = None, **named: Any
    ) -> None:
        weight, tops, norms = rebase_weight(b, b_scale) if norms is None else (b, b_scale, norms)
        x, x_scale = codes.allocate(a.device), a.new_empty((problem.m, 1), dtype=torch.float32)
        flags = rebase.rebase_activations(problem.a, device, a, a_scale, norms, x, x_scale, named.get("offsets"))
        multiply(x, x_scale, weight, tops, bias, out, **named)
        redo(a, a_scale, b, b_scale, bias, out, flags, **named)

    return kernel
