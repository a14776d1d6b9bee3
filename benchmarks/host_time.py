"""Host time of a repeated eager call at 16x256x512, where the GPU is never the bottleneck.

python benchmarks/host_time.py
"""

import random
import statistics
import time
from collections.abc import Callable

import torch

import gemm_backends as gb
from gemm_backends._bench.peers import torch_product
from gemm_backends._blocks import RECIPES
from gemm_backends._cli.info import environment, print_environment
from gemm_backends._cli.output import number, print_table

CALLS, ROUNDS = 300, 15  # few enough calls that the launch queue never fills


def microseconds(candidates: dict[str, Callable[[], object]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name in random.sample(list(candidates), len(candidates)):
            call = candidates[name]
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(recipe: str) -> tuple[str, ...]:
    x, weight = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (16, 256))
    scaling = RECIPES[recipe][0]
    a, w = gb.quantize(x, scaling), gb.quantize(weight, RECIPES[recipe][1])
    backend = gb.explain_matmul(a, w.T).backend
    candidates = {
        "matmul": lambda: gb.matmul(a, w.T, backend=backend),
        "quantize": lambda: gb.quantize(x, scaling),
        "linear": lambda: gb.linear(x, w),
    }
    # Torch has no MXFP8 on Hopper, so that is set beside its quickest call.
    per_tensor = (gb.quantize(tensor, "tensorwise") for tensor in (x, weight))
    peer = torch_product(recipe, a, w, fast=False) or torch_product("tensorwise", *per_tensor, fast=False)
    candidates |= {"torch": peer, "bf16": lambda: torch.nn.functional.linear(x, weight)}
    us = microseconds(candidates)
    ratio = us["matmul"] / us["torch"]
    times = (number(us.get(name), ".1f") for name in ("matmul", "torch", "quantize", "linear", "bf16"))
    return recipe, backend, number(ratio, ".2f"), *times


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: this benchmark needs a GPU")
    print_environment(environment("cuda"))
    print_table(
        (
            "recipe",
            "backend",
            "matmul / torch",
            "matmul, us",
            "torch._scaled_mm, us",
            "quantize, us",
            "linear, us",
            "BF16, us",
        ),
        [measure(recipe) for recipe in RECIPES],
    )


if __name__ == "__main__":
    main()
