"""Times the candidates of each case, through the public calls."""

import contextlib
import dataclasses
import functools
import json
import math
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

import gemm_backends as gb
from calibration.candidates import handicap, parse, quickest, ways
from calibration.cases import Case, Timed, headline
from gemm_backends._cli.info import environment
from gemm_backends._engine import registry
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._runtime import cache, probe
from gemm_backends._spec.device import Device
from gemm_backends._tools.bench.suites import GROUPED, Groups
from gemm_backends._tools.bench.timing import input_sets
from gemm_backends.backends import PROTOCOL_VERSION, Kernel, Problem, Route

Calls = Sequence[Callable[[], torch.Tensor]]  # one for each set of inputs

# What is worth timing, as times the least prediction: a route's best tile, and its other tiles.
_FAR_ROUTE, _FAR_TILE, _MOST_TILES = 1.8, 1.25, 9
_PUBLISHED = frozenset(headline())  # where Triton is timed though it loses, since other cards take its numbers
_ROUNDS, _OUT_OF_THE_RACE = 3, 1.2  # a candidate that is this far behind after one round has no more
_GRAPH_US = 1000
_REST_SECONDS = {False: 0.0003, True: 0.0025}  # by whether there are rows enough to meet the power cap
_MOST_ERROR = 0.1  # against the default's result, which may have quantised where the candidate has not


class _Forced:
    """A backend that offers one candidate of another's."""

    name, protocol_version, candidate = "forced", PROTOCOL_VERSION, ""

    def unavailable(self, device: Device) -> str | None:
        return None if self.candidate else "no candidate is being timed"

    def routes(self, problem: Problem, device: Device) -> list[Route]:
        _, name, route, tiles = parse(self.candidate)
        backend = registry.backends()[name]
        offer = "four_bit_routes" if problem.is_packed else "grouped_routes" if problem.groups else "routes"
        routes = getattr(backend, offer)(problem, device)
        return (
            []
            if isinstance(routes, str)
            else [dataclasses.replace(each, choice=tiles) for each in routes if each.name == route]
        )

    grouped_routes = four_bit_routes = routes

    def bind(self, route: Route, problem: Problem, device: Device, torch_device: torch.device) -> Kernel:
        return registry.backends()[parse(self.candidate)[1]].bind(route, problem, device, torch_device)


@contextlib.contextmanager
def _forcing(candidate: str) -> Iterator[None]:
    if _Forced.name not in registry.backends():
        gb.register_backend(_Forced())
    _Forced.candidate = candidate
    cache.clear_all()
    try:
        yield
    finally:
        _Forced.candidate = ""


def _shortlist(case: Case, description: Device) -> dict[str, float]:
    """With their predicted microseconds."""
    routes = [way.predicted(description) for way in ways(case, description)]
    least = min(us * handicap(name, case) for route in routes for name, us in route.items())
    return {
        name: us
        for route in routes
        for rank, (name, us) in enumerate(list(route.items())[:_MOST_TILES])
        if us * handicap(name, case) <= least * (_FAR_TILE if rank else _FAR_ROUTE)
        or (name.startswith("triton") and case in _PUBLISHED and us < min(8 * least, _GRAPH_US))
    }


@functools.lru_cache(maxsize=1)
def _weights(shape: tuple[int, ...], scaling: str, prepared: bool, sets: int, device: torch.device) -> list:
    wide = torch.randn(shape, dtype=torch.bfloat16, device=device)
    if not prepared:
        return [gb.quantize(wide, scaling) for _ in range(sets)]
    weight = gb.quantize(wide, scaling)
    return [gb.prepare(weight) for _ in range(sets)]


def _offsets(case: Case) -> torch.Tensor:
    """Those of the published expert layers are as in their benchmark: each row picks a group at random."""
    if case not in _PUBLISHED or ((case.m, case.n, case.k), (case.groups, case.uneven)) in GROUPED:
        return Groups(case.groups, case.uneven).offsets(case.m, torch.device("cpu"))
    owners = torch.randint(case.groups, (case.m,), generator=torch.Generator().manual_seed(0))
    return owners.bincount(minlength=case.groups).cumsum(0).int()


def _caller(case: Case, device: torch.device, rotate: bool) -> Callable[[str | None], Calls]:
    """A function from a candidate, or None for the default, to its calls."""
    shape = (case.n, case.k) if case.groups is None else (case.groups, case.n, case.k)
    read = case.n * case.k * min(case.groups or 1, case.m) // (2 if case.recipe in FOUR_BIT_FORMATS else 1)
    most, sets = (input_sets(size, device) if rotate else 1 for size in (read, read + case.m * case.k))
    weights = _weights(shape, case.scalings[1], case.prepared, most, device)[:sets]
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device=device)
    pairs = [(x.clone() if case.call == "linear" else gb.quantize(x, case.scalings[0]), w) for w in weights]
    offsets = [_offsets(case).to(device)] if case.groups else []

    def calls(candidate: str | None) -> Calls:
        options = {"precision": case.precision, "backend": candidate and _Forced.name}
        if case.call == "linear":
            activations = "auto" if candidate is None else case.scalings[0] if parse(candidate)[0] else "none"
            return [functools.partial(gb.linear, a, w, activations=activations, **options) for a, w in pairs]
        multiply = gb.grouped_matmul if case.groups else gb.matmul
        return [functools.partial(multiply, a, w.T, *offsets, **options) for a, w in pairs]

    return calls


class Graphs:
    """Captures into one pool of memory, since making and freeing a pool for each takes longer than timing it."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._keeps_the_pool = self.timer([lambda: torch.zeros(1, device="cuda")], _GRAPH_US)

    def timer(self, calls: Calls, predicted_us: float) -> Callable[[], float]:
        """A function that returns the microseconds of one call."""
        graph, count = torch.cuda.CUDAGraph(), len(calls) * math.ceil(_GRAPH_US / predicted_us / len(calls))
        results: list[torch.Tensor | None] = [None] * len(calls)  # held, so that the outputs rotate too
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool)
            try:
                for index in range(count):
                    results[index % len(calls)] = None
                    results[index % len(calls)] = calls[index % len(calls)]()
            finally:
                graph.capture_end()
        graph.replay()
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def microseconds() -> float:
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) * 1e3 / count

        return microseconds


def time_case(case: Case, description: Device, device: torch.device, graphs: Graphs) -> Timed:
    predicted, calls_of = _shortlist(case, description), _caller(case, device, rotate=True)
    wanted, timers = calls_of(None)[0]().float(), {}
    for name, us in predicted.items():
        with _forcing(name):
            calls = calls_of(name)
            try:
                error = float(torch.dist(calls[0]().float(), wanted) / wanted.norm())
            except gb.UnsupportedError as refusal:
                print(f"{case}: {name} is left out: {refusal}")
                continue
            if not error <= _MOST_ERROR:
                raise RuntimeError(f"{name} differs from the default by {error:.2g} of its norm")
            timers[name] = graphs.timer(calls, us)
    samples: dict[str, list[float]] = {name: [] for name in timers}
    racing, shuffler = list(timers), random.Random(0)
    for _ in range(_ROUNDS):
        for name in shuffler.sample(racing, len(racing)):
            time.sleep(_REST_SECONDS[case.m > 64])
            samples[name].append(timers[name]())
        least = min(min(times) * handicap(name, case) for name, times in samples.items())
        racing = [name for name in racing if min(samples[name]) <= _OUT_OF_THE_RACE * least]
    medians = {name: float(f"{statistics.median_low(times):.4g}") for name, times in samples.items()}
    return Timed(case, quickest(predicted, case), medians)


def _compile(claims: Path | None, deadline: float, case: Case) -> None:
    """Runs candidates once, to fill the caches on disk. With `claims`, only kinds that no other process has begun."""
    if time.monotonic() > deadline:
        return
    device = probe.resolve(None)
    calls_of = functools.cache(lambda: _caller(case, device, rotate=False))
    for name in _shortlist(case, probe.describe(device)):
        quantises, backend, route, tiles = parse(name)
        rows = (case.m > 16, case.m > 256, case.m % 16 == 0) if backend == "triton" else tiles[:3] + tiles[4:]
        kind = (case.call, case.recipe, case.groups is None, case.prepared, quantises, backend, route, rows)
        with contextlib.suppress(FileExistsError, gb.UnsupportedError):
            if claims:
                (claims / repr(kind)).touch(exist_ok=False)
            calls = calls_of()(name)
            with _forcing(name):
                calls[0]()
    torch.cuda.empty_cache()  # the processes share one card


def compile_ahead(cases: Sequence[Case], deadline: float) -> None:
    """On every core. The first pass shares the kernels out, and the second meets those that it missed."""
    with tempfile.TemporaryDirectory() as claims, multiprocessing.get_context("spawn").Pool() as pool:
        for folder in (Path(claims), None):
            compile_case = functools.partial(_compile, folder, deadline)
            work = pool.map_async(compile_case, cases, chunksize=1 if folder else 3, error_callback=print)
            work.wait(max(0, deadline - time.monotonic()))


def measure(cases: Sequence[Case], folder: Path, seconds: float) -> Path:
    """Writes each case's timings as they come, for about so many seconds in all."""
    start = time.monotonic()
    compile_ahead(cases, start + seconds / 3)
    print(f"compiled for {time.monotonic() - start:.0f} s")
    device = probe.resolve(None)
    description = probe.describe(device)
    if not (description.is_gpu and description.card_name):
        raise SystemExit(f"the device is {description.name}; wanted a GPU that is listed under `cards` in the limits")
    graphs, path = Graphs(), folder / f"{description.card_name.replace(' ', '-')}.jsonl"
    with path.open("w", buffering=1) as file:
        file.write(json.dumps({"card": description.card_name, "environment": environment(device)}) + "\n")
        for index, case in enumerate(cases):
            if time.monotonic() > start + seconds:
                break
            try:
                file.write(time_case(case, description, device, graphs).line())
            except Exception as error:  # Triton's errors have no narrower base
                print(f"{case} is left out: {error!r:.300}")
            if index % 50 == 0:
                print(f"{index + 1} cases after {time.monotonic() - start:.0f} s")
    return path
