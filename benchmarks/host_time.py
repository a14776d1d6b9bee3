"""Host time of a repeated eager call at sizes where the GPU is not the bottleneck, and of first calls."""

import copy
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import candidates
import torch
from compare import Noise
from harness.suites import Groups, Size
from record import RECIPES, Row
from session import HOST, Benchmark, Call, Session
from torch import Tensor

import gemm_backends as gb

SMALL, LARGE = (16, 256, 512), (2048, 2048, 512)


class Case(NamedTuple):
    call: str
    size: Size = SMALL
    backend: str | None = None


def ours(case: Case, recipe: str, x: Tensor, weight: Tensor) -> dict[str, Call]:
    """As a user writes them, with `w.T` in the call. Those with `out=` are checked."""
    scaling, weight_scaling = RECIPES[recipe]
    if case.call == "quantize":
        return {recipe: lambda: gb.quantize(x, scaling)}
    if case.call == "layer":
        layer = gb.nn.QuantizedLinear.from_scaled(gb.quantize(weight, weight_scaling), weight[:, 0].clone())
        return {recipe: lambda: layer(x)}
    stored = torch.stack([weight] * 4) if case.call == "grouped_matmul" else weight
    a, w, backend = gb.quantize(x, scaling), gb.prepare(gb.quantize(stored, weight_scaling)), case.backend
    offsets, out = Groups(4).offsets(len(x), x.device), x.new_zeros(len(x), len(weight))
    plain, into_out = {
        "matmul": (lambda: gb.matmul(a, w.T, backend=backend), lambda: gb.matmul(a, w.T, out=out, backend=backend)),
        "linear": (lambda: gb.linear(x, w), lambda: gb.linear(x, w, out=out)),
        "grouped_matmul": (
            lambda: gb.grouped_matmul(a, w.T, offsets),
            lambda: gb.grouped_matmul(a, w.T, offsets, out=out),
        ),
    }[case.call]
    into_out()
    for result in (plain(), out):
        candidates.check_layer(f"{recipe} {case.call}", result, x, weight)
    return {recipe: plain, f"{recipe} out=": into_out}


@torch.no_grad()
def measure(session: Session, case: Case) -> Row:
    m, n, k = case.size
    x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=session.device) for rows in (m, n))
    plain = torch.nn.Linear(k, n, device=x.device, dtype=x.dtype)
    calls = {"BF16": (lambda: plain(x)) if case.call == "layer" else (lambda: torch.nn.functional.linear(x, weight))}
    for recipe in RECIPES:
        if not (case.backend and recipe == "mxfp8"):
            calls |= ours(case, recipe, x, weight)
    if session.peers and case.call == "matmul":
        peer = candidates.in_torch("tensorwise", candidates.quantised([[x, weight]], "tensorwise"))
        calls |= {name: own[0] for name, own in peer.items()}
    return session.time_host(calls)


def training_step(session: Session, size: Size) -> Row:
    m, n, k = size
    x = torch.randn(m, k, dtype=torch.bfloat16, device=session.device, requires_grad=True)
    plain = torch.nn.Linear(k, n, device=x.device, dtype=x.dtype)
    layers = {"BF16": plain} | {recipe: gb.nn.convert(copy.deepcopy(plain), recipe) for recipe in RECIPES}
    grad = torch.ones_like(plain(x))

    def step(layer: torch.nn.Module) -> object:
        return torch.autograd.grad(layer(x), (x, *layer.parameters()), grad)

    return session.time_host({name: partial(step, layer) for name, layer in layers.items()}, repeats=5)


def slowest_first_calls(cache: str) -> Row:
    """Seconds, over the recipes at decode and prefill sizes. It must come before any other use of the package."""
    # The last is the driver's cache, in which NVRTC also keeps its results.
    os.environ.update(GEMM_BACKENDS_CACHE=cache, TRITON_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)
    slowest: Row = {}

    def timed(function: Callable[..., Any], *arguments: object) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        torch.cuda.synchronize()
        slowest[function.__name__] = max(slowest.get(function.__name__, 0), time.perf_counter() - start)
        return result

    for m, (scaling, weight_scaling) in itertools.product((16, 128, 1024), RECIPES.values()):
        x, weight = (torch.randn(rows, 7168, dtype=torch.bfloat16, device="cuda") for rows in (m, 4096))
        w = timed(gb.prepare, timed(gb.quantize, weight, weight_scaling))
        timed(gb.linear, x, w)
        timed(gb.matmul, timed(gb.quantize, x, scaling), w.T)
    return slowest


def in_a_new_process(session: Session, case: None) -> Row:
    with tempfile.TemporaryDirectory() as cache, multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(slowest_first_calls, (cache,))


CASES = {
    "matmul": Case("matmul"),
    "linear": Case("linear"),
    "grouped_matmul in 4 groups": Case("grouped_matmul"),
    "linear at 64x4096x4096": Case("linear", (64, 4096, 4096)),
    "matmul at 2048x2048x512": Case("matmul", LARGE),
    "linear at 2048x2048x512": Case("linear", LARGE),
    "matmul on cublaslt": Case("matmul", backend="cublaslt"),
    "nn.QuantizedLinear with a bias": Case("layer"),
    "quantize": Case("quantize"),
}
host = Benchmark(f"{HOST}; us", CASES, measure, noise=Noise(0.03, 0.01))
# Not compared: autograd's hand-over between threads varies far more than the limit.
host_training = Benchmark(f"{HOST}; us", {"nn.Linear and its backward pass": SMALL}, training_step)
first_calls = Benchmark(
    "wall time with every cache empty",
    {"slowest": None},
    in_a_new_process,
    lambda rows: {call: {"s": seconds} for call, seconds in rows["slowest"].items()},
    rehearsed=False,
)
