"""Whether neighbouring `linear` calls should share a GEMM or their quantising, by the planner's predicted times."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_backends._engine.gemm import Output
from gemm_backends._engine.matrices import weight_storage
from gemm_backends._formats.blocks import SCALINGS, WHOLE, Block, Scaling, parse_block
from gemm_backends._formats.format import FORMATS, Format
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._ops.linear import partner_of
from gemm_backends._ops.linear_plan import LinearPlan, plan_linear
from gemm_backends._runtime.cache import Cache
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.problem import Gate
from gemm_backends._spec.rows import ALIGNED_ROWS, range_top

_APART_MUST_GAIN = 1.1  # the predictions leave out the host time of its further launches

_joined: Cache[tuple[bool]] = Cache()
_between: Cache[tuple[str | None]] = Cache()
_shared: Cache[tuple[Block | None]] = Cache()


class _Inputs(NamedTuple):
    rows: int
    dtype: torch.dtype
    backend: str | None

    def plan(
        self,
        weight: ScaledTensor,
        activations: Block | str = "auto",
        gate: Gate | None = None,
        form: Format | None = None,
    ) -> Any:
        n, k = weight.shape
        x = torch.empty((self.rows, k), dtype=self.dtype, device="meta")
        output = Output((self.rows, n // 2 if gate else n), (form or self).dtype, None, gate=gate, out_format=form)
        held = weight_storage(weight, True, partner_of(activations, None), "high")
        return plan_linear(x, activations, None, *held, output, "high", self.backend, describe(weight.device))


def is_better_joined(
    x: Tensor,
    whole: ScaledTensor,
    parts: Sequence[ScaledTensor],
    gate: Gate | None,
    activations: Scaling,
    backend: str | None,
) -> bool:
    """A library may take each part, and not the whole's scales or its gate."""
    if (rows := x.numel() // x.size(-1)) <= ALIGNED_ROWS and backend is None:
        return True
    inputs = _Inputs(range_top(rows), x.dtype, backend)
    mode = activations if isinstance(activations, str) else parse_block("activations", activations)
    key = (inputs, gate, mode, *map(_token, (whole, *parts)))
    return (_joined.entries.get(key) or _joined.put(key, (_gains(inputs, whole, parts, gate, mode),)))[0]


def _gains(
    inputs: _Inputs, whole: ScaledTensor, parts: Sequence[ScaledTensor], gate: Gate | None, mode: Block | str
) -> bool:
    try:
        plans = [inputs.plan(whole, mode, gate), *(inputs.plan(part, mode) for part in parts)]
    except UnsupportedError:
        return False
    joined, *apart = (plan.seconds if isinstance(plan, LinearPlan) else plan.gemm.plan().seconds for plan in plans)
    if gate:  # torch's two kernels, which move five such results
        apart.append(
            describe(whole.device).pass_seconds(5 * inputs.rows * parts[0].shape[0] * inputs.dtype.itemsize, 2)
        )
    return bool(joined <= _APART_MUST_GAIN * sum(apart))


def scaling_between(
    x: Tensor, first: ScaledTensor, gate: Gate, second: ScaledTensor, backend: str | None
) -> str | None:
    """The `out_scaling` for a gated product that feeds another. It is never coarser than "auto" would be there."""
    if (rows := x.numel() // x.size(-1)) <= ALIGNED_ROWS:
        return None
    inputs = _Inputs(range_top(rows), x.dtype, backend)
    key = (inputs, gate, _token(first), _token(second))
    return (_between.entries.get(key) or _between.put(key, (_best_between(inputs, first, gate, second),)))[0]


def _best_between(inputs: _Inputs, first: ScaledTensor, gate: Gate, second: ScaledTensor) -> str | None:
    try:
        if (how := (last := inputs.plan(second)).how) is None:
            return None
        scaling, width = "mxfp8" if how.block == SCALINGS["mxfp8"] else "1x128", how.block[1]
        if width != WHOLE and width % SCALINGS[scaling][1]:
            return None
        apart = inputs.plan(first, gate=gate).seconds + last.seconds
        quantising = inputs.plan(first, gate=gate, form=FORMATS[scaling])
        return scaling if quantising.seconds + inputs.plan(second, scaling).gemm.plan().seconds < apart else None
    except UnsupportedError:  # by a pinned backend
        return None


def shared_block(x: Tensor, whole: ScaledTensor, parts: Sequence[ScaledTensor], backend: str | None) -> Block | None:
    """The block to quantise `x` in for a product with each part, if that beats one product and copying its columns."""
    if (rows := x.numel() // x.size(-1)) <= ALIGNED_ROWS:
        return None
    inputs = _Inputs(range_top(rows), x.dtype, backend)
    key = (inputs, *map(_token, (whole, *parts)))
    return (_shared.entries.get(key) or _shared.put(key, (_best_shared(inputs, whole, parts),)))[0]


def _best_shared(inputs: _Inputs, whole: ScaledTensor, parts: Sequence[ScaledTensor]) -> Block | None:
    try:
        joint, (first, *others) = inputs.plan(whole), map(inputs.plan, parts)
    except UnsupportedError:
        return None
    if first.how is None or any(plan.how != first.how for plan in others):
        return None
    copying = describe(whole.device).pass_seconds(2 * inputs.rows * whole.shape[0] * inputs.dtype.itemsize, len(parts))
    apart = first.seconds + sum(plan.gemm.plan().seconds for plan in others)
    return first.how.block if apart < joint.seconds + copying else None


def _token(weight: ScaledTensor) -> object:
    held = weight._prepared or weight._stored
    return held.token or held.make_token()
