"""The part of `warmup` that needs no model."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from gemm_backends._casts.routing.bound import check_kinds
from gemm_backends._engine import known_answer, registry
from gemm_backends._engine.planner import every_plan
from gemm_backends._formats.blocks import RECIPES, SCALINGS
from gemm_backends._formats.encodings import E4M3_OF_FAMILY, WIDE_DTYPES, encodings_of
from gemm_backends._formats.format import FOUR_BIT_FORMATS, Format
from gemm_backends._ops.quantize import quantize_native
from gemm_backends._ops.quantize_both import quantize_both
from gemm_backends._runtime import vendor
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.limits.schema import Version
from gemm_backends._spec.plan import Plan
from gemm_backends._spec.problem import Matrix, Operand, Problem
from gemm_backends.backends._triton.backend import TritonBackend

# M and the number of groups, for each height of the portable product's tiles.
_HEIGHTS = ((16, None), (32, 1), (64, None), (4096, None))


def warm_device(real: torch.device) -> None:
    """Makes the vendor library's handles, and checks untried routes and kernels. That may synchronise."""
    description, backends = describe(real), registry.backends()
    with vendor.selected(real):
        if vendor.capturing(real):
            raise RuntimeError("warmup was called during a graph capture; wanted it before")
        for name, version in description.libraries.items():
            if isinstance(version, Version):
                spares = description.limits.libraries[name].spare_handles
                vendor.handles(name, real, spares).provide(vendor.stream_getter(real)())
        plans = native_plans(description)
        if description.has_triton and not description.is_measured:
            _check_quantisers(description, real)
            check_kinds(description, real)
            plans = itertools.chain(plans, _portable_plans(description))
        for plan in plans:
            with contextlib.suppress(UnsupportedError):  # a product that wants the route will say so
                known_answer.require(plan, backends[plan.backend], description, real, by_kind=True)


def native_plans(description: Device) -> Iterator[Plan]:
    """A plan on each route of each backend, for each recipe and each pair of the device's own encodings.

    Then one on each four-bit route of its vendor library.
    """
    native = encodings_of(description.facts.encodings)
    for scalings, dtypes in itertools.product(RECIPES.values(), itertools.product(native, native)):
        yield from every_plan(Problem.nominal(*map(Format.of, dtypes, scalings)), description, registry.backends())
    libraries = {name: registry.backends()[name] for name in description.libraries}
    for weight in (FOUR_BIT_FORMATS[name] for name in description.facts.four_bit):
        for a in (weight, Format.of(native[0], "mxfp8")):
            plans = every_plan(Problem.nominal(a, weight), description, libraries)
            yield from (plan for plan in plans if plan.adapted.is_packed)


def _portable_plans(description: Device) -> Iterator[Plan]:
    """For layers with e4m3 weights: FP8 and bfloat16 activations in every tile, and the rest in the cautious one."""
    e4m3, triton = E4M3_OF_FAMILY[description.facts.encodings], {"triton": registry.backends()["triton"]}
    for scalings, (m, groups) in itertools.product(RECIPES.values(), _HEIGHTS):
        a, b = (Format.of(e4m3, scaling) for scaling in scalings)
        large = Problem.nominal(a, b, groups=groups)
        problem = replace(large, m=m, a=Operand.dense((m, large.k), a), out=Matrix.dense(torch.bfloat16, (m, large.n)))
        yield from _in_each_tile(every_plan(problem, description, triton), description)
        for dtype in WIDE_DTYPES:
            wide = replace(problem, a=Operand(Matrix.dense(dtype, (m, large.k)), None, SCALINGS["rowwise"]))
            plans = every_plan(wide, description, triton)
            wanted = (plan for plan in plans if dtype == torch.bfloat16 or plan.route.name == "cautious")
            yield from _in_each_tile(wanted, description)


def _in_each_tile(plans: Iterable[Plan], description: Device) -> Iterator[Plan]:
    for plan in plans:
        for choice in ((), *TritonBackend().listed_choices(plan.route, plan.adapted, description)):
            yield replace(plan, route=replace(plan.route, choice=choice))


def _check_quantisers(description: Device, device: torch.device) -> None:
    """A first call checks its kernel."""
    x = torch.zeros((32, 128), dtype=torch.bfloat16, device=device)
    for scaling, dtype in itertools.product(("rowwise", "mxfp8"), encodings_of(description.facts.encodings)):
        quantize_native(x, SCALINGS[scaling], dtype)
        quantize_both(x, SCALINGS[scaling], dtype)
