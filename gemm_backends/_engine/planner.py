"""Chooses a route. A pure function of descriptions, so it plans for any GPU on any machine."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

from gemm_backends._casts import unpack
from gemm_backends._engine.steps import adapt, steps_seconds
from gemm_backends._engine.tuning import Winner
from gemm_backends._formats.encodings import in_family
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.packed import is_too_large_to_unpack, unpacked
from gemm_backends._spec.plan import Plan, Steps
from gemm_backends._spec.problem import Problem, Route
from gemm_backends.backends import Backend

EMPTY = Route("empty", 0.0)  # no products to sum: the executor writes the result itself
_LAST_RESORT = 1000  # times a predicted time
_TUNED = -1.0  # ranks before any predicted time
# For each kind of problem, the method by which a backend offers routes, and what one without it lacks.
_OFFERS = {
    "dense": ("routes", "product"),
    "batched": ("batched_routes", "batched product"),
    "grouped": ("grouped_routes", "grouped product"),
    "grouped_k": ("grouped_k_routes", "product grouped along K"),
}


def make_plan(
    problem: Problem,
    device: Device,
    backends: Mapping[str, Backend],
    *,
    pinned: str | None = None,
    owns_out: bool = True,
    failure: Callable[[str, Route], str | None] = lambda backend, route: None,
    tuned: Winner | None = None,
) -> Plan:
    """The plan with the least predicted time, among all backends or the `pinned` one's routes, or else the `tuned` one.

    `failure(backend, route)` says why a route proved unable to run this problem, if it did. Such a route is passed
    over, unless it is the pinned backend's best: that raises.
    """
    rejected: dict[str, str] = {}
    failed: dict[str, str] = {}
    best: dict[str, tuple[float, Route, Problem, Problem, Steps]] = {}
    for name, backend in backends.items():
        if pinned not in (None, name):
            rejected[name] = f"backend={pinned!r} was asked for"
            continue
        offers = _offers(backend, problem, device)
        if isinstance(offers, str):
            rejected[name] = offers
            continue
        for route, seen in offers:
            is_tuned = tuned is not None and (name, route.name) == (tuned.backend, tuned.route)
            if not pinned and (reason := (None if is_tuned else route.withheld) or failure(name, route)):
                failed.setdefault(name, reason)
                continue
            try:
                adapted, steps = (seen, Steps()) if route is EMPTY else adapt(seen, route, owns_out)
            except UnsupportedError as error:
                rejected[name] = str(error)
                continue
            seconds = route.seconds + steps_seconds(seen, adapted, steps, device) + _unpacking(problem, seen, device)
            if tuned and is_tuned and _still_has(backend, route, tuned.choice, adapted, device):
                route, seconds = dataclasses.replace(route, choice=tuned.choice), _TUNED
            if name not in best or seconds < best[name][0]:
                best[name] = (seconds, route, seen, adapted, steps)

    if pinned in best and (reason := failure(pinned, best[pinned][1])):
        failed[pinned] = reason
        best.clear()
    rejected |= failed
    if not best:
        shape = f"{problem.size} on {device.name}"
        if pinned:
            raise UnsupportedError(f"backend {pinned!r} cannot run {shape}: {rejected[pinned]}")
        raise UnsupportedError(f"no backend can run {shape}: {rejected}")
    winner = min(best, key=lambda name: best[name][0])
    seconds, route, seen, adapted, steps = best[winner]
    for name, (other_seconds, *_) in best.items():
        slower = _why_slower(other_seconds, seconds)
        rejected[name] = f"{rejected[name]}; its other routes are {slower}" if name in rejected else slower
    rejected = {name: rejected[name] for name in backends if name != winner}
    remarks = [failed[winner]] if winner in failed else []
    if route.untried or (not device.is_measured and route is not EMPTY and hasattr(backends[winner], "portable")):
        remarks.append(f"untried on {device.architecture} hardware, so it must pass a known-answer check at first use")
    if tuned and seconds == _TUNED:
        seconds = tuned.us / 1e6
        remarks.append(f"chosen by the tuning file, at {tuned.us:.1f} us")
    packed = None if seen is problem else problem
    return Plan(winner, route, device.name, seen, adapted, steps, seconds, rejected, (), tuple(remarks), packed)


def plan_like(plan: Plan, problem: Problem, device: Device, backend: Backend, owns_out: bool) -> Plan | None:
    """On the route of a `plan` for more rows of the same range, if that can run `problem`. It keeps the plan's time."""
    if plan.route.planned_rows:  # its backend vouches for the whole range
        offers: list[tuple[Route, Problem]] | str = [(plan.route, unpacked(problem) if plan.packed else problem)]
    else:
        offers = _offers(backend, problem, device)
    for route, seen in () if isinstance(offers, str) else offers:
        packed = None if seen is problem else problem
        if (route.name, route.withheld, packed is None) == (plan.route.name, plan.route.withheld, plan.packed is None):
            with contextlib.suppress(UnsupportedError):
                adapted, steps = adapt(seen, route, owns_out)
                return dataclasses.replace(plan, route=route, problem=seen, adapted=adapted, steps=steps, packed=packed)
    return None


def _still_has(backend: Backend, route: Route, choice: tuple[int, ...], problem: Problem, device: Device) -> bool:
    """A portable tile is gone if the limits no longer list it. Other backends say so when they are bound."""
    try:
        if portable := getattr(backend, "portable", None):
            portable(dataclasses.replace(route, choice=choice), problem, device)
    except UnsupportedError:
        return False
    return True


def native_routes(problem: Problem, device: Device, backends: Mapping[str, Backend]) -> list[Route]:
    """The routes that read `b`'s encoding as it is."""
    offers = (_routes(backend, problem, device) for backend in backends.values())
    routes = (route for offer in offers if not isinstance(offer, str) for route in offer)
    dtype = problem.b.data.dtype
    return [route for route in routes if in_family(dtype, route.family) == dtype]


def every_plan(problem: Problem, device: Device, backends: Mapping[str, Backend]) -> Iterator[Plan]:
    """A plan for each route that can run `problem`."""
    for name, backend in backends.items():
        offers = _offers(backend, problem, device)
        for route, seen in () if isinstance(offers, str) else offers:
            with contextlib.suppress(UnsupportedError):
                adapted, steps = adapt(seen, route, True)
                seconds = (
                    route.seconds + steps_seconds(seen, adapted, steps, device) + _unpacking(problem, seen, device)
                )
                packed = None if seen is problem else problem
                yield Plan(name, route, device.name, seen, adapted, steps, seconds, {}, packed=packed)


def _offers(backend: Backend, problem: Problem, device: Device) -> list[tuple[Route, Problem]] | str:
    """Each route with the problem that it is for. Only `four_bit_routes` is ever shown a four-bit operand."""
    seen = unpacked(problem) if problem.is_packed else problem
    routes = _routes(backend, seen, device)
    offers = [] if isinstance(routes, str) else [(route, seen) for route in routes]
    offer = getattr(backend, "four_bit_routes", None)
    if offer and problem.is_packed and routes != [EMPTY] and backend.unavailable(device) is None:
        own = offer(problem, device)
        offers = ([] if isinstance(own, str) else [(route, problem) for route in own]) + offers
        routes = f"{own}; unpacked, {routes}" if isinstance(own, str) else routes
    return offers or str(routes)


def _unpacking(given: Problem, seen: Problem, device: Device) -> float:
    sides = () if seen is given else (given.a, given.b)
    seconds = sum(unpack.seconds(2 * side.data.bytes, 1, device) for side in sides if side.is_packed)
    return seconds * (_LAST_RESORT if sides and given.b.is_packed and is_too_large_to_unpack(given.b) else 1)


def _routes(backend: Backend, problem: Problem, device: Device) -> list[Route] | str:
    reason = backend.unavailable(device)
    if reason is not None:
        return reason
    method, lacking = _OFFERS[problem.kind]
    if (offer := getattr(backend, method, None)) is None:
        return f"it has no {lacking}"
    if 0 in (problem.m, problem.n, problem.k, problem.groups, problem.out.groups):
        return [EMPTY]
    routes = offer(problem, device)
    return routes if isinstance(routes, str) else list(routes) or "it offers no route for this problem"


def _why_slower(seconds: float, best_seconds: float) -> str:
    if best_seconds == _TUNED:
        return "not the winner in the tuning file"
    if seconds <= best_seconds or best_seconds <= 0:
        return "expected to be no faster"
    ratio = seconds / best_seconds
    return f"expected to take {ratio:.2f} times as long" if ratio < 10 else "expected to be much slower"
