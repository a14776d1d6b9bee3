"""Every way to run a case, with the time that the cost models predict for it. It needs no GPU."""

import dataclasses
from dataclasses import dataclass

import torch

import gemm_backends as gb
from calibration.cases import Case
from gemm_backends._casts.quantiser import quantiser_seconds
from gemm_backends._casts.quantize_torch import Quantisation
from gemm_backends._engine import registry
from gemm_backends._engine.executor import runs_by_address
from gemm_backends._engine.planner import every_plan
from gemm_backends._engine.ranges import Ranges
from gemm_backends._engine.steps import steps_seconds
from gemm_backends._formats.blocks import WHOLE
from gemm_backends._ops.linear_plan import quantising_must_gain
from gemm_backends._spec.device import Device
from gemm_backends._spec.plan import Plan
from gemm_backends.backends import Matrix, Operand
from gemm_backends.backends._hopper.designs import DESIGNS
from gemm_backends.backends._triton.backend import BESIDE_HOPPER

_QUANTISED = "q "  # begins the name of a `linear` that quantises
_NEVER = ("float64", "unaligned", "cautious")  # routes that no case needs


@dataclass(frozen=True)
class Way:
    """A route. Each of its tiles is a candidate, named as "hopper decode 16 64 2 4"."""

    plan: Plan
    x: torch.Tensor | None = None  # on the meta device, if `linear` quantises it first

    def predicted(self, device: Device) -> dict[str, float]:
        """Microseconds, by candidate."""
        plan, route = self.plan, self.plan.route.name
        name = f"{_QUANTISED * (self.x is not None)}{plan.backend} {route}"
        around = steps_seconds(plan.problem, plan.adapted, plan.steps, device) + self._quantising_seconds(device)
        if plan.backend == "hopper":
            ranked = DESIGNS[route].ranked(plan.problem, device)
            return {" ".join(map(str, (name, *tiles))): 1e6 * (around + seconds) for seconds, tiles in ranked}
        backend = registry.backends()[plan.backend]
        routes = (backend.grouped_routes if plan.problem.groups else backend.routes)(plan.problem, device)
        seconds = next(each.seconds for each in routes if each.name == route)
        return {name: 1e6 * (around + seconds / (BESIDE_HOPPER if plan.backend == "triton" else 1))}

    def _quantising_seconds(self, device: Device) -> float:
        if self.x is None:
            return 0
        if self.plan.route.quantises:
            return device.moving_seconds(self.x.numel())
        a = self.plan.problem.a
        early = self.plan.route.starts_early and runs_by_address(self.plan)
        return quantiser_seconds(self.x, Quantisation(a.block, a.data.dtype, a.scale.dtype), device, early)


def ways(case: Case, device: Device) -> list[Way]:
    """In the planner's order, which settles ties, and as it sees the case: with the rows that stand for its range."""
    options = {"precision": case.precision, "prepared": case.prepared, "groups": case.groups}
    own = gb.explain(case.m, case.n, case.k, case.scalings, device=device.card_name, **options)
    shared = Ranges(own.packed or own.problem, device, None, True).plan(case.m)
    problem, case = shared.packed or shared.problem, case._replace(m=shared.problem.m)
    forms = [(problem, None)]
    if case.call == "linear":
        x = torch.empty(case.m, case.k, dtype=torch.bfloat16, device="meta")
        forms = [(problem, x), (dataclasses.replace(problem, a=Operand(Matrix.of(x), None, (1, WHOLE))), None)]
    return [
        Way(plan, x)
        for form, x in forms
        for plan in every_plan(form, device, registry.backends())
        if plan.route.name not in _NEVER and not plan.route.withheld
        if not form.is_packed or (plan.backend == "hopper" and not plan.packed)
    ]


def handicap(name: str, case: Case) -> float:
    """The speed that is given up for the accuracy of wide activations, and for `hopper`'s kernels."""
    quantising = quantising_must_gain(case.m, case.n, case.k) if name.startswith(_QUANTISED) else 1
    return quantising * (BESIDE_HOPPER if name.removeprefix(_QUANTISED).startswith("triton") else 1)


def quickest(us: dict[str, float], case: Case) -> str:
    return min(us, key=lambda name: us[name] * handicap(name, case))


def parse(name: str) -> tuple[bool, str, str, tuple[int, ...]]:
    """Whether it quantises, its backend, its route and its tiles."""
    backend, route, *tiles = name.removeprefix(_QUANTISED).split()
    return name.startswith(_QUANTISED), backend, route, tuple(map(int, tiles))
