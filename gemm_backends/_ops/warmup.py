"""`warmup`: the first-use work, done at a time of the caller's choice."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from gemm_backends import _registry, _vendor
from gemm_backends._blocks import RECIPES
from gemm_backends._device import Device, describe, resolve
from gemm_backends._encodings import encodings_of
from gemm_backends._errors import UnsupportedError
from gemm_backends._limits.schema import Version
from gemm_backends._ops import known_answer
from gemm_backends._plan import Plan
from gemm_backends._planner import every_plan
from gemm_backends._problem import Form, Problem


def warmup(device: torch.device | str | int | None = None) -> None:
    """Does what a graph capture forbids: makes the vendor library's handles, and checks its untried routes.

    That may synchronise. Kernels are still compiled when a product first needs them, which a capture allows.
    """
    real = resolve(device)
    description, backends = describe(real), _registry.backends()
    with _vendor.selected(real):
        if _vendor.capturing(real):
            raise RuntimeError("warmup was called during a graph capture; wanted it before")
        for name, version in description.libraries.items():
            if isinstance(version, Version):
                spares = description.limits.libraries[name].spare_handles
                _vendor.handles(name, real, spares).provide(_vendor.stream_getter(real)())
        for plan in native_plans(description):
            with contextlib.suppress(UnsupportedError):  # a product that wants the route will say so
                known_answer.require(plan, backends[plan.backend], description, real)


def native_plans(description: Device) -> Iterator[Plan]:
    """A plan on each route of each backend, for each recipe and each pair of the device's own encodings."""
    native = encodings_of(description.facts.encodings)
    for scalings, dtypes in itertools.product(RECIPES.values(), itertools.product(native, native)):
        yield from every_plan(Problem.nominal(*map(Form.of, dtypes, scalings)), description, _registry.backends())
