"""Checks and times every way to run one GEMM, and stores the winner."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gemm_backends._casts.finish import gated
from gemm_backends._engine import registry, tuning
from gemm_backends._engine.gemm import Gemm, Output
from gemm_backends._engine.matrices import Side, weight_storage
from gemm_backends._engine.planner import every_plan
from gemm_backends._formats.blocks import WHOLE
from gemm_backends._formats.encodings import E8M0
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._runtime.first_use import FAILED_CHECK
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.plan import Plan
from gemm_backends._tools.bench import timing
from gemm_backends._tools.bench.accuracy import ALLOWED_ERROR, checked_rows, float64, is_accurate, product_error
from gemm_backends._tools.bench.suites import spans

_Result = TypeVar("_Result")
Inputs = Sequence[tuple[Tensor | ScaledTensor, ScaledTensor]]  # sets of activations and weights

_HOPELESS = 4.0  # times the default's predicted time
_WORTH_COMPILING = 1.25  # the same for other Triton tiles, which take seconds each, where predictions are fitted
_WORTH_IT = 0.98  # of the default's measured time; any less of a gain may be noise
_ROUNDS = 5
_GATE_GAIN = 4  # the most by which a gate magnifies a row's error
_E4M3_ERROR = 2**-4


def tune_gemm(inputs: Inputs, output: Output, precision: str, found: Callable[..., _Result]) -> _Result:
    """`found` takes the fields of `Tuned` from `default` on."""
    first, weight = inputs[0]
    device, description = weight.device, describe(weight.device)
    left: list[tuple[Tensor, Tensor | None]] = [
        (a, None) if isinstance(a, Tensor) else (a.data, a.scale) for a, _ in inputs
    ]
    side = Side.of(first, None, (1, WHOLE)) if isinstance(first, Tensor) else Side.of_stored(first._stored, False)
    of_a = [
        {} if isinstance(a, Tensor) or a.global_scale is None else {"a_global_scale": a.global_scale} for a, _ in inputs
    ]
    # As `linear` picks it under "auto", and `matmul` for these activations.
    partner = E8M0 if isinstance(first, Tensor) else first.scale.dtype
    right = [weight_storage(w, True, partner, precision)[0] for _, w in inputs]
    product = Gemm(side, right[0], False, output, precision, None, description)
    product.tuned = None
    default = product.plan()

    plans, calls, wrong = {}, {}, []
    for plan in _candidates(default, product):
        title = plan.title + "".join(f" {number}" for number in plan.route.choice)
        try:
            run = product.bind_plan(plan, device)
        except UnsupportedError as error:
            wrong += [title] * (FAILED_CHECK in str(error))
            continue
        each = [
            functools.partial(run, *a, b.data, b.scale, output.bias, None, {**own, **output.named(b)})
            for a, own, b in zip(left, of_a, right, strict=True)
        ]
        if _is_right(each[0](), first, weight, output, precision):
            plans[title], calls[title] = plan, each
        else:
            wrong.append(title)
    if not calls:
        raise UnsupportedError(f"no route gave a right result for {tuning.product_key(product.problem)}: tried {wrong}")

    times = {title: seconds * 1e6 for title, seconds in timing.time_candidates(calls, device, rounds=_ROUNDS).items()}
    best = min(times, key=lambda title: times[title] * (_WORTH_IT if title == default.title else 1))
    winner = tuning.Winner(plans[best].backend, plans[best].route.name, tuple(plans[best].route.choice), times[best])
    tuning.store(description, {product.problem: winner})
    return found(default.title, times.get(default.title), best, times[best], len(times), tuple(wrong))


def _is_right(result: Any, a: Tensor | ScaledTensor, weight: ScaledTensor, output: Output, precision: str) -> bool:
    offsets, form = output.offsets, output.out_format
    if offsets is None and output.gate is None:
        return is_accurate(product_error(result, a, weight, bias=output.bias), precision, output.dtype)
    result = ScaledTensor(result[0], result[1], form.block) if form else result
    allowed = ALLOWED_ERROR[precision] * (_GATE_GAIN if output.gate else 1)
    allowed += _E4M3_ERROR if form else torch.finfo(output.dtype).eps / 2
    tokens = None if output.rows is None else (float64(a), output.rows)
    for group, own in [(None, slice(0, a.shape[0]))] if offsets is None else spans(offsets):
        picked, matrix = checked_rows(own.stop - own.start), float64(weight if group is None else weight[group])
        rows = tokens[0][tokens[1][own][picked]] if tokens else float64(a[own])[picked]
        bias = 0 if output.bias is None else (output.bias if group is None else output.bias[group]).double()
        wanted = gated(rows @ matrix.T + bias, output.gate)
        uncancelled = gated((rows.square() @ matrix.square().T).sqrt(), output.gate)
        size = torch.maximum(wanted.norm(dim=1), uncancelled.norm(dim=1))
        if not ((float64(result[own])[picked] - wanted).norm(dim=1) <= allowed * size).all():
            return False
    return True


def _candidates(default: Plan, product: Gemm) -> Iterator[Plan]:
    backends = registry.backends()
    for plan in every_plan(product.problem, product.device, backends):
        if plan.seconds > _HOPELESS * default.seconds:
            continue
        yield plan
        if (
            plan.backend == "triton"
            and product.device.is_measured
            and plan.seconds > _WORTH_COMPILING * default.seconds
        ):
            continue
        choices = getattr(backends[plan.backend], "choices", None)
        for choice in choices(plan.route, plan.adapted, product.device)[1:] if choices else ():
            yield dataclasses.replace(plan, route=dataclasses.replace(plan.route, choice=choice))
