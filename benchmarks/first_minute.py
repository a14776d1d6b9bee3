"""What a process pays before its calls are steady: a new row count, an empty cache, and `warmup`."""

import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from harness.suites import Groups
from record import RECIPES, Row
from session import Benchmark, Session

import gemm_backends as gb
from gemm_backends._runtime import cache

N, K, MOST_ROWS = 4096, 7168, 4096
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 768, 128, 8
_DRAWS, _DRAWS_AFTER_WARMUP = 400, 1000
_STALL_SECONDS = 0.05

ByRows = Callable[[int], Callable[[], object]]  # makes a call's arguments, which is not timed


def _seconds(call_of: ByRows, counts: Iterable[int]) -> list[float]:
    """Of the host, with the GPU idle."""
    times = []
    for count in counts:
        call = call_of(count)
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _wide(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 8


def _bound(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    return lambda: function(*arguments)


def _routing(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = _wide(count, EXPERTS).topk(TOP_K)
    return ids, weights


def _calls(name: str, recipe: str) -> ByRows:
    scaling, weight_scaling = RECIPES[recipe]

    def weight(*shape: int) -> gb.ScaledTensor:
        return gb.prepare(gb.quantize(_wide(*shape), weight_scaling))

    x = _wide(MOST_ROWS, HIDDEN if name == "moe" else K)
    if name == "moe":
        stacks = weight(EXPERTS, 2 * INTERMEDIATE, HIDDEN), weight(EXPERTS, HIDDEN, INTERMEDIATE)
        return lambda m: _bound(gb.moe, x[:m], *stacks, *_routing(m))
    if name == "grouped_matmul":
        stack = weight(8, N, K).T
        return lambda m: _bound(gb.grouped_matmul, gb.quantize(x[:m], scaling), stack, Groups(8).offsets(m, x.device))
    w = weight(N, K)
    if name == "matmul":
        return lambda m: _bound(gb.matmul, gb.quantize(x[:m], scaling), w.T)
    return lambda m: _bound(gb.linear, x[:m], w)


@torch.no_grad()
def at_new_counts(session: Session, name: str) -> Row:
    """Its rehearsal leaves the kernels on disk. Nothing is planned beforehand."""
    cache.clear_all()
    counts = random.Random(name).sample(range(1, MOST_ROWS + 1), _DRAWS)
    calls = {recipe: _calls(name, recipe) for recipe in RECIPES}
    if name == "linear":
        x, weight = _wide(MOST_ROWS, K), _wide(N, K)
        calls["BF16"] = lambda m: _bound(torch.nn.functional.linear, x[:m], weight)
    return {title: 1e3 * statistics.median(_seconds(call_of, counts)) for title, call_of in calls.items()}


def _empty_caches(folder: str) -> None:
    # The last is the driver's, in which NVRTC also keeps its results.
    os.environ.update(GEMM_BACKENDS_CACHE=folder, TRITON_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)


@torch.no_grad()
def every_count(recipe: str, ready: Callable[[], None] = lambda: None) -> Row:
    call_of = _calls("linear", recipe)
    ready()
    times = _seconds(call_of, range(1, MOST_ROWS + 1))
    return {"s": sum(times), "stalls": sum(each > _STALL_SECONDS for each in times), "longest, s": max(times)}


@torch.no_grad()
def warmed_up(case: str, ready: Callable[[], None] = lambda: None) -> Row:
    recipe, kind = case.split()
    made: dict[str, Any] = {"recipe": recipe, "device": "cuda", "dtype": torch.bfloat16}
    if kind == "experts":
        layer: Any = gb.nn.QuantizedExperts(EXPERTS, HIDDEN, INTERMEDIATE, **made)
    else:
        layer = gb.nn.QuantizedLinear(K, N, bias=False, **made)
    x, routing = _wide(1, MOST_ROWS, HIDDEN if kind == "experts" else K), _routing(MOST_ROWS)
    ready()
    start = time.perf_counter()
    gb.warmup(model=layer, max_rows=MOST_ROWS, top_k=TOP_K)
    seconds = time.perf_counter() - start

    def call_of(m: int) -> Callable[[], object]:
        return (
            _bound(layer, x[0, :m], *(each[:m] for each in routing)) if kind == "experts" else _bound(layer, x[:, :m])
        )

    times = _seconds(call_of, random.Random(0).sample(range(1, MOST_ROWS + 1), _DRAWS_AFTER_WARMUP))
    return {"warmup, s": seconds, "median call, ms": 1e3 * statistics.median(times), "slowest, ms": 1e3 * max(times)}


def _in_a_new_process(function: Callable[[str], Row]) -> Callable[[Session, str], Row]:
    def measure(session: Session, case: str) -> Row:
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, context.Pool(1, _empty_caches, (folder,)) as pool:
            return pool.apply(function, (case,))

    return measure


def _titles(*cases: str) -> dict[str, str]:
    return {case: case for case in cases}


new_counts = Benchmark(
    f"host time of the first call at each of {_DRAWS} random row counts; median, ms",
    _titles("linear", "matmul", "grouped_matmul", "moe"),
    at_new_counts,
)
empty_cache = Benchmark(
    "host time of every row count in turn, in a new process with every cache empty",
    _titles("rowwise", "blockwise", "mxfp8"),  # a tensorwise weight has the kernels of a rowwise one
    _in_a_new_process(every_count),
    rehearsed=False,
)
after_warmup = Benchmark(
    f"host time at {_DRAWS_AFTER_WARMUP} random row counts, in a new process with every cache empty",
    _titles("blockwise linear", "mxfp8 linear", "mxfp4 linear", "blockwise experts"),
    _in_a_new_process(warmed_up),
    rehearsed=False,
)
