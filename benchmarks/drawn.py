"""Shapes drawn at random, which no dispatch rule was fitted to: `linear` beside BF16, and `matmul` beside DeepGEMM."""

import random
from collections.abc import Callable

import candidates
from grouped import beside_deep_gemm
from harness.suites import Size
from record import RECIPES, Row
from session import GRAPHS, Axis, Benchmark, Session, by_size, drawn_sizes

import gemm_backends as gb

WIDTH = Axis(2560, 28672, 128)


def shapes(name: str, count: int, m: Axis, k: Axis = WIDTH) -> Callable[[int], dict[str, Size]]:
    """By the seed. The name keeps two tables from drawing the same weights."""
    return lambda seed: by_size(sorted(drawn_sizes(random.Random(f"{name} {seed}"), count, m, WIDTH, k)))


def beside_bf16(session: Session, size: Size) -> Row:
    inputs = session.inputs(size)
    timed = {"BF16": candidates.bf16(inputs)}
    for recipe, (_, scaling) in RECIPES.items():
        timed[recipe] = candidates.auto_linear(inputs, [gb.quantize(weight, scaling) for _, weight in inputs])
    return session.time_graphs(timed)


mid_rows = Benchmark(f"{GRAPHS}; us", shapes("mid_rows", 24, Axis(48, 640)), beside_bf16)
any_rows = Benchmark(f"{GRAPHS}; us", shapes("any_rows", 24, Axis(1, 8192)), beside_bf16)
deep_gemm_drawn = Benchmark(
    f"{GRAPHS}; us",
    # It reads the activations' scales in columns of whole 16 bytes, and would be timed laying others out.
    shapes("deep_gemm_drawn", 16, Axis(4, 8192, 4), Axis(2560, 32768, 128)),
    lambda session, size: beside_deep_gemm(session, (size, None)),
    needs=("sgl-deep-gemm",),
)
