"""Plans `linear`: whether and how the activations are quantised, and the product that follows."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts import four_bit
from gemm_backends._casts.four_bit_torch import Packing
from gemm_backends._casts.quantiser import Quantise, bind_quantiser, empty_result, quantiser_seconds
from gemm_backends._casts.quantiser_for_rows import quantiser_for_rows
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._engine.executor import runs_by_address
from gemm_backends._engine.gemm import Gemm, Output, Run
from gemm_backends._engine.matrices import Side, example_with_rows
from gemm_backends._engine.ranges import compiles_when_bound
from gemm_backends._engine.steps import operand_steps
from gemm_backends._formats.blocks import SCALINGS, block_name, grid_shape, parse_format, partner_blocks
from gemm_backends._formats.encodings import in_family
from gemm_backends._formats.format import FOUR_BIT_FORMATS, WHOLE, Block
from gemm_backends._formats.four_bit import of_parts
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.views import as_matrix, views_as_matrix
from gemm_backends._ops.quantize import given_scale_dtype
from gemm_backends._runtime import compiling, vendor
from gemm_backends._runtime.cache import Bound
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.plan import OperandSteps, Plan
from gemm_backends._spec.problem import Matrix
from gemm_backends._spec.rows import ALIGNED_ROWS

_SMALL_BATCH, _SMALL_WEIGHT = 64, 2**22  # rows, and elements


def quantising_must_gain(m: int, n: int, k: int) -> float:
    """Wide activations are more accurate, and save a launch whose host time the predictions leave out.

    With many rows of a large weight, their kernel often takes longer than predicted, and microseconds are at stake.
    """
    return 1.1 if m <= _SMALL_BATCH or n * k <= _SMALL_WEIGHT else 1.02


@dataclass(frozen=True)
class LinearPlan:
    how: Quantisation | None  # None keeps x wide
    gemm: Gemm
    seconds: float
    stacks: bool  # x's leading axes can be merged before it is quantised
    wide: Side | None = None  # x, if a route that `quantises` may be given it
    resizable: bool = True  # other rows of the range need no check of their own, and have the same plan
    rivals: tuple[Gemm, ...] = ()  # the products of the other ways to treat x

    def explain(self) -> Plan:
        plan = self.gemm.plan()
        if self.how is None:
            return dataclasses.replace(plan, notes=("x: stays wide", *plan.notes))
        note = f"x: quantise to {block_name(self.how.block)}"
        if taken_wide(plan, self.wide):
            note = f"{note}, in the kernel that {'re-bases' if plan.route.rebases else 'arranges'} it"
        elif self._written_by_quantiser(plan):
            plan, note = _without_a_steps(plan), f"{note}, straight into the padded layout"
        return dataclasses.replace(plan, notes=(note, *plan.notes))

    def bind(self, x: Tensor, place: torch.device | None = None) -> Bound[Run]:
        """Its function takes x and any `input_scale` in the place of the first operand. Its `resize` takes an x.

        `place` is the device, if `x` is only an example.
        """
        how, device = self.how, self.gemm.device
        into = fused = None
        early = False

        def revise(plan: Plan) -> Plan:
            nonlocal into, fused, early
            if how is None:
                return plan
            into, fused = self._written_by_quantiser(plan), taken_wide(plan, self.wide)
            plan = fused or (_without_a_steps(plan) if into else plan)
            early = _starts_early(plan)
            return plan

        place = place or x.device
        bound, is_one_kernel = self.gemm.bind(place, revise, self.resizable), how is None or fused is not None
        for_rows = None
        if how and bound.resize and not (fused or into):
            for_rows = quantiser_for_rows(x, how, device, early, place)
        # Scales for each row ignore the leading axes, which then need not be merged in every call.
        is_plain = how and how.source == "measured" and how.block[0] == 1 and x.dim() > 1 and views_as_matrix(x)

        def behind_quantiser(multiply: Run, x: Tensor) -> Run:
            assert how is not None
            quantise = for_rows and for_rows(x.shape[:-1].numel())
            quantise = quantise or bind_quantiser(as_matrix(x) if self.stacks else x, how, device, into, early)
            run = _measuring(quantise, multiply) if is_plain else _quantising(quantise, multiply, self.stacks, device)
            return vendor.on_device(place, run)

        def resize(x: Tensor) -> Run | None:
            leading = x.shape[:-1]
            if how and how.source == "measured" and not _stacks(x, how):
                return None
            if bound.resize and (is_one_kernel or not into) and (multiply := bound.resize(leading)):
                return multiply if is_one_kernel else behind_quantiser(multiply, x)
            if (gemm := self.gemm.with_rows(leading)) is None:
                return None
            wide = self.wide and self.wide.with_rows(leading.numel())
            other = dataclasses.replace(self, gemm=gemm, wide=wide, resizable=False).bind(x)
            return other.run if other.lasting else None

        spans_range = self.resizable and all(gemm.has_one_plan for gemm in (self.gemm, *self.rivals))
        run = bound.run if is_one_kernel else behind_quantiser(bound.run, x)
        return Bound(run, bound.lasting, resize if self.resizable else None, spans_range)

    def _written_by_quantiser(self, plan: Plan) -> tuple[Matrix, Matrix] | None:
        """The adapted `a`, if the quantiser can produce it itself and so save the executor's steps."""
        given, wanted = plan.problem.a, plan.adapted.a
        if not (self.stacks and given.scale and wanted.scale) or plan.steps.a == OperandSteps():
            return None
        same_scaling = (wanted.block, wanted.scale.dtype) == (given.block, given.scale.dtype)
        plain = wanted.data.dtype == given.data.dtype and not wanted.scale.tiling
        if same_scaling and plain and wanted.scale.shape == grid_shape(wanted.data.shape, wanted.block):
            return wanted.data, wanted.scale
        return None


@dataclass(frozen=True)
class FourBitPlan:
    """For activations that are named as a four-bit format."""

    name: str
    gemm: Gemm

    def explain(self) -> Plan:
        plan = self.gemm.plan()
        return dataclasses.replace(plan, notes=(f"x: quantise to {self.name}", *plan.notes))

    def bind(self, x: Tensor) -> Bound[Run]:
        """Its function takes x and any global scale in the place of the first operand."""
        bound = self.gemm.bind(x.device)
        multiply = bound.run
        pack = four_bit.bind_packer(
            torch.atleast_2d(x), Packing(FOUR_BIT_FORMATS[self.name]), self.gemm.device, x.device
        )

        def run(x: Tensor, given: Tensor | None, b: Tensor, b_scale: Tensor, bias: Any, out: Any, named: Any) -> Any:
            data, scale, *whole = pack(torch.atleast_2d(x), None, given)
            return multiply(
                data, scale, b, b_scale, bias, out, {"a_global_scale": whole[0], **named} if whole else named
            )

        return Bound(vendor.on_device(x.device, run), bound.lasting)


def packed_side(x: Tensor, name: str, shares_global_scale: bool = False) -> Side:
    """What quantising `x` to four bits gives."""
    form, shape = FOUR_BIT_FORMATS[name], torch.atleast_2d(x).shape
    data, scale, *second = four_bit.empty_result(shape, form, "meta")
    whole = None if not second else second[0].new_empty((1, 1)) if shares_global_scale else second[0]
    return Side.of_stored(of_parts(data, scale, form.block, shape[-1], whole), False)


def _measuring(quantise: Quantise, multiply: Run) -> Run:
    def run(x: Tensor, _: None, b: Tensor, b_scale: Tensor, bias: Any, out: Any, named: Any) -> Any:
        data, scale = quantise(x, None)
        return multiply(data, scale, b, b_scale, bias, out, named)

    return run


def _quantising(quantise: Quantise, multiply: Run, stacks: bool, device: Device) -> Run:
    sees_values = not device.is_gpu

    def run(x: Tensor, given: Tensor | None, *rest: Any) -> Any:
        if sees_values and given is not None and given.numel() == 1 and float(given) == 0:
            raise ValueError("input_scale is 0, under which no value has a code; wanted a positive number")
        if stacks:
            x, given = as_matrix(x), None if given is None else as_matrix(given)
        return multiply(*quantise(x, given), *rest)

    return run


def _stacks(x: Tensor, how: Quantisation) -> bool:
    return how.block[0] == 1 or x.shape[:-2].numel() == 1


def _starts_early(plan: Plan) -> bool:
    return plan.route.starts_early and runs_by_address(plan)


def _without_a_steps(plan: Plan) -> Plan:
    return dataclasses.replace(plan, steps=dataclasses.replace(plan.steps, a=OperandSteps()))


def taken_wide(plan: Plan, x: Side | None) -> Plan | None:
    """The plan with `x` in the place of its quantised form, if the route's kernel takes that as it lies."""
    if x is None or x.copies or not plan.route.quantises or plan.steps.redoes:
        return None
    wide, steps = operand_steps(x.operand, x.operand.data.shape, plan.adapted.a.data.shape, plan.route, None)
    if steps.copy_data:
        return None
    return dataclasses.replace(plan, adapted=dataclasses.replace(plan.adapted, a=wide))


def _beats_any_wide(plan: LinearPlan) -> bool:
    """Even at the card's peak rate in 16 bits, so that wide activations need no plan."""
    gemm = plan.gemm
    least = 2 * gemm.timed_rows * gemm.problem.n * gemm.problem.k / gemm.device.rates.bf16_tflops / 1e12
    return gemm.ranges is not None and _with_margin(plan) < least


def _with_margin(plan: LinearPlan) -> float:
    size = plan.gemm.timed_rows, plan.gemm.problem.n, plan.gemm.problem.k
    return plan.seconds * (1 if plan.how is None else quantising_must_gain(*size))


def plan_linear(
    x: Tensor,
    activations: Block | str,
    input_scale: Tensor | None,
    weight: Stored,
    flipped: bool,
    output: Output,
    precision: str,
    backend: str | None,
    device: Device,
) -> LinearPlan | FourBitPlan:
    """`activations` is a scaling, "none" or "auto". `input_scale` is in the compact shape, or one element."""
    if isinstance(activations, str) and activations in FOUR_BIT_FORMATS:
        side = packed_side(x, activations, input_scale is not None and not any(input_scale.stride()[:-2]))
        return FourBitPlan(activations, Gemm(side, weight, flipped, output, precision, backend, device))
    wide = Side.of(x, None, (1, WHOLE))

    def candidate(scaling: Block | str | None) -> LinearPlan:
        if scaling is None:
            gemm = Gemm(wide, weight, flipped, output, precision, backend, device)
            return LinearPlan(None, gemm, gemm.plan().seconds, stacks=False)

        dtype, block, scale_dtype = parse_format("activations", scaling)
        scale_dtype = scale_dtype if input_scale is None else given_scale_dtype(input_scale)
        source = "measured" if input_scale is None else "static"
        how = Quantisation(block, in_family(dtype, device.facts.encodings), scale_dtype, source=source)  # type: ignore[arg-type]
        stacks = _stacks(x, how) or (input_scale is not None and input_scale.numel() == 1)
        # Planned on just what `quantize` would return, so that the result has the bits of `matmul`'s.
        data, scale = empty_result((x.shape[:-1].numel(), x.shape[-1]) if stacks else x.shape, how, device, "meta")
        gemm = Gemm(Side.of(data, scale, block), weight, flipped, output, precision, backend, device)
        plan, offered = gemm.plan(), wide if input_scale is None else None
        planned = example_with_rows(x, gemm.timed_rows)
        if taken_wide(plan, offered):  # the route's own pass then reads more
            seconds = device.moving_seconds(planned.numel() * (x.itemsize - 1))
        else:
            seconds = quantiser_seconds(planned, how, device, _starts_early(plan))
        resizable = stacks and (block == SCALINGS["tensorwise"] or (block[0] == 1 and input_scale is None))
        return LinearPlan(how, gemm, plan.seconds + seconds, stacks, offered, resizable)

    if activations not in ("auto", "none"):
        return candidate(activations)
    if activations == "none" or not device.is_gpu or weight.global_scale is not None:
        return candidate(None)
    plans, refusals = list[LinearPlan](), []
    shown = SCALINGS["mxfp8"] if weight.holding == "rebased" else weight.block[::-1] if flipped else weight.block
    # Under a scale that rows share, one large row would flush the others to zero.
    blocks = [(1, columns) for _, columns in partner_blocks(shown, weight.scale.dtype)]
    for block in (*blocks, *[SCALINGS["rowwise"]] * ("row_scale" in weight.named), None):
        if block is None and any(map(_beats_any_wide, plans)):
            break
        try:
            plans.append(candidate(block))
        except UnsupportedError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    best = min(plans, key=_with_margin)
    return dataclasses.replace(best, rivals=tuple(plan.gemm for plan in plans if plan is not best))


def bind_linear(x: Tensor, activations: Block | str, scale: Tensor | None, *rest: Any) -> Bound[Run]:
    """Takes `plan_linear`'s arguments. While it waits for a kernel, those of the other ranges of rows compile too."""
    plan = plan_linear(x, activations, scale, *rest)
    if not (isinstance(plan, LinearPlan) and plan.resizable and plan.gemm.ranges and views_as_matrix(x)):
        return plan.bind(x)
    weight, flipped, output, *options = rest

    def bind_for(m: int) -> None:
        example, own = example_with_rows(x, m), output._replace(shape=(m, output.shape[-1]), out=None)
        other = plan_linear(example, activations, scale, weight, flipped, own, *options)
        if isinstance(other, LinearPlan) and compiles_when_bound(other.gemm.plan(), other.gemm.device):
            other.bind(example, x.device)
        elif m % ALIGNED_ROWS == 0:  # a library that wins may lose where it needs padding
            bind_for(m - 1)

    with compiling.alongside(plan.gemm.ranges.for_likely_rows(bind_for)):
        return plan.bind(x)
