"""The check that a route must pass before its first use on hardware where nobody has seen it work."""

import dataclasses
from collections.abc import Iterator

import torch

from gemm_backends._engine import executor
from gemm_backends._engine.planner import EMPTY
from gemm_backends._engine.steps import adapt
from gemm_backends._formats.blocks import WHOLE, Shape, round_up
from gemm_backends._formats.encodings import in_family
from gemm_backends._formats.format import Format
from gemm_backends._runtime import first_use
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.plan import Plan
from gemm_backends._spec.problem import Epilogue, Matrix, Operand, Problem, Route
from gemm_backends._spec.rebased import as_given
from gemm_backends.backends import Backend
from gemm_backends.backends._answers import mistake_in
from gemm_backends.backends._triton import tiles
from gemm_backends.backends._triton.portable import Portable

# M and N differ and span more than one tile of 128 rows. Neither they nor the counts of blocks along K (19 of 32, and
# 5 of 128) fill the tiles of any scale layout, so that no two layouts agree.
SIZE = (144, 176, 608)


def failure(description: Device, backend: str, route: Route) -> str | None:
    """Why an untried route failed its check, if it has had one."""
    return first_use.failure(description, (backend, route.untried))


def require(plan: Plan, backend: Backend, description: Device, device: torch.device, *, by_kind: bool = False) -> None:
    """Raises `UnsupportedError` unless the plan needs no check or passes them all. A check synchronises."""
    if (name := plan.route.untried) is not None:
        key = (backend.name, name)
        check = first_use.Check(name, key, key, lambda: _check(Trial.of(plan, backend, description, device)))
        first_use.require(check, description, device)
    if not description.is_measured and plan.route is not EMPTY:
        for portable in _portable_products(plan, backend, description):
            first_use.require(portable.check(description, device), description, device, by_kind=by_kind)


def _portable_products(plan: Plan, backend: Backend, description: Device) -> Iterator[Portable]:
    """The backend's, and those with which the executor may compute the product again from the operands as given."""
    if (of_backend := getattr(backend, "portable", None)) and (
        own := of_backend(plan.route, plan.adapted, description)
    ):
        yield from own.parts()
    given, steps = executor.plain_product(plan), plan.steps
    for weight in [given.b] * steps.guard + [as_given(given.b)] * steps.refill_guard:
        a, b = _unpadded(given.a, (given.m, given.k)), _unpadded(weight, (given.n, given.k))
        again = dataclasses.replace(given, a=a, b=b)
        yield Portable(again, tiles.gemm_tiles(again, description), flags=1)


def _unpadded(operand: Operand, shape: Shape) -> Operand:
    scale = operand.scale
    if scale and scale.tiling:
        scale = Matrix.dense(scale.dtype, scale.shape)
    return Operand(dataclasses.replace(operand.data, shape=shape), scale, operand.block)


def _sharing_scales(side: Operand) -> Operand:
    assert side.scale and side.scale.stack
    return dataclasses.replace(side, scale=dataclasses.replace(side.scale, stack=side.scale.stack._replace(stride=0)))


def _check(trial: "Trial") -> str | None:
    """A plain product for each output type, and one with the bias and accumulation that the route has for it."""
    route, refusals = trial.route, []
    size = tuple(map(round_up, SIZE, route.multiples))
    cases = dict.fromkeys(
        (out_dtype, *extras)
        for out_dtype, biases in route.outputs
        for extras in ((None, False), (next(iter(biases), None), out_dtype in route.accumulates))
    )
    for out_dtype, bias_dtype, accumulate in cases:
        try:
            mistake = trial.mistake(size, out_dtype, bias_dtype, accumulate)
        except UnsupportedError as refusal:  # of this case alone; real products like it will meet it too
            refusals.append(str(refusal))
            continue
        if mistake:
            return mistake
    if len(refusals) == len(cases):
        raise UnsupportedError(refusals[0])
    return None


@dataclasses.dataclass(frozen=True)
class Trial:
    """Runs one route, through the executor, on a problem whose answer is known."""

    backend: Backend
    route: Route
    forms: tuple[Format, Format]
    description: Device
    device: torch.device
    batch: int | None = None
    shares_scales: tuple[bool, ...] = (False, False)  # whether all the matrices of an operand's batch have the same

    @staticmethod
    def of(plan: Plan, backend: Backend, description: Device, device: torch.device) -> "Trial":
        """With the finest blocks that the plan's route takes, whatever the plan's own."""
        route, forms = dataclasses.replace(plan.route, choice=()), []
        for operand, wanted in ((plan.adapted.a, route.a_scales), (plan.adapted.b, route.b_scales)):
            if operand.is_wide and plan.adapted.b.is_packed:
                forms.append(Format(operand.data.dtype, operand.block, operand.data.dtype))
                continue
            operand = operand if operand.scale else plan.adapted.b
            assert operand.scale is not None  # the weight is always quantised
            # A block that covered the plan's K must cover the trial's.
            along_k = WHOLE if operand.block[1] >= plan.problem.k and not operand.is_packed else operand.block[1]
            block = wanted.block if wanted else (1, along_k)
            forms.append(Format(in_family(operand.data.dtype, route.family), block, operand.scale.dtype))
        batch = 2 if plan.problem.kind == "batched" else None
        shares = tuple(
            bool(batch and side.scale and not side.scale.group_stride) for side in (plan.adapted.a, plan.adapted.b)
        )
        return Trial(backend, route, (forms[0], forms[1]), description, device, batch, shares)

    def mistake(
        self, size: tuple[int, ...], out_dtype: torch.dtype, bias_dtype: torch.dtype | None, accumulate: bool
    ) -> str | None:
        """What is wrong with the product, if anything. Raises `UnsupportedError` if the backend has no kernel."""
        m, n, k = size
        # A FNUZ route gets OCP data, so that the conversion is checked with it.
        a, b = (
            Operand.dense(
                (rows, k), form._replace(dtype=in_family(form.dtype, self.route.family and "ocp")), self.batch
            )
            for rows, form in zip((m, n), self.forms, strict=True)
        )
        a, b = (
            _sharing_scales(side) if shares else side for side, shares in zip((a, b), self.shares_scales, strict=True)
        )
        a = dataclasses.replace(a, scale=None) if a.is_wide else a
        gain = 0.5 if self.route.family == "ocp" else 1.0  # as FNUZ data would bring
        bias = Matrix.dense(bias_dtype, (1, n)) if bias_dtype else None
        out, epilogue = Matrix.dense(out_dtype, (m, n)).stacked(self.batch), Epilogue(bias, accumulate, gain)
        problem = Problem(m, n, k, a, b, out, epilogue, kind="batched" if self.batch else "dense")
        adapted, steps = adapt(problem, self.route, owns_out=False)
        plan = Plan(self.backend.name, self.route, self.description.name, problem, adapted, steps, 0.0, {})
        return mistake_in(executor.bind(plan, self.backend, self.description, self.device), problem, self.device)
