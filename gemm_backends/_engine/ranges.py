"""The plans that ranges of row counts share, and the kernels that a product's other ranges will want."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from gemm_backends._engine import registry
from gemm_backends._engine.planner import EMPTY, make_plan
from gemm_backends._formats.blocks import WHOLE
from gemm_backends._runtime.cache import Cache
from gemm_backends._runtime.compiling import Task
from gemm_backends._spec import rows
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.plan import Plan
from gemm_backends._spec.problem import Problem
from gemm_backends.backends import Backend

_LIKELY = [span[-1] for span in rows.ranges(8192)]

_plans: Cache[tuple[Mapping[str, Backend], Plan]] = Cache()  # with the backends that each was chosen among
_first_ranges: Cache[int] = Cache()  # by weight


class Ranges(NamedTuple):
    """A problem that `has_ranges`, at any number of rows."""

    problem: Problem
    device: Device
    pinned: str | None
    owns_out: bool

    def plan(self, m: int) -> Plan | None:
        """The one that `m` rows share, whatever has failed or been tuned."""
        return self.best(rows.range_top(m) if self.has_one_plan(m) else rows.planned_rows(m))

    def has_one_plan(self, m: int) -> bool:
        """Whether the best route for the top of m's range needs no count padded. Padding only slows its rivals."""
        if (plan := self.best(rows.range_top(m))) is None:
            return False
        return plan.route.multiples[0] == 1 and (not plan.route.a_scales or plan.route.a_scales.block[0] == WHOLE)

    def best(self, m: int) -> Plan | None:
        problem, backends = (
            self.problem if m == self.problem.m else rows.with_rows(self.problem, m),
            registry.backends(),
        )
        among, plan = _plans.entries.get(key := (problem, *self[1:]), (None, None))
        if among is backends:
            return plan
        try:
            plan = make_plan(problem, self.device, backends, pinned=self.pinned, owns_out=self.owns_out)
        except UnsupportedError:
            return None
        if hasattr(backends[plan.backend], "bind_rows") and plan.route is not EMPTY:
            plan = dataclasses.replace(plan, route=dataclasses.replace(plan.route, planned_rows=m))
        return _plans.put(key, (backends, plan))[1]

    def for_likely_rows(self, bind: Callable[[int], object]) -> Iterator[Task] | None:
        """`bind` at the top of each range, the larger ones first. None while the weight has met only one."""
        key, top = (self.problem.b, self.device), rows.range_top(self.problem.m)
        if (_first_ranges.entries.get(key) or _first_ranges.put(key, top)) == top:
            return None
        return (
            functools.partial(bind, m) for m in (*(m for m in _LIKELY if m > top), *(m for m in _LIKELY if m < top))
        )

    def bind(self, device: torch.device, m: int) -> None:
        """For the sake of its kernels."""
        if (plan := self.plan(m)) and compiles_when_bound(plan, self.device):
            registry.backends()[plan.backend].bind(plan.route, plan.adapted, self.device, device)
        elif m % rows.ALIGNED_ROWS == 0:  # a library that wins may lose where it needs padding
            self.bind(device, m - 1)


def compiles_when_bound(plan: Plan, device: Device) -> bool:
    """And does nothing else then, such as asking a library or checking an answer."""
    return bool(plan.route.planned_rows and not plan.route.untried) and plan.backend not in device.libraries
