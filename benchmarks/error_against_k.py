"""The worst row's error of each precision against K, with float32 output, at M = N = 512.

python benchmarks/error_against_k.py
"""

import itertools

import torch

import gemm_backends as gb
from gemm_backends._bench.accuracy import row_error
from gemm_backends._blocks import RECIPES
from gemm_backends._cli.info import environment, print_environment
from gemm_backends._cli.output import print_table
from gemm_backends._device import resolve

LENGTHS = (512, 2048, 16384, 65536)
ROWS = 512
DATA = ("normal", "all positive", "outliers")


def draw(kind: str, k: int, device: torch.device) -> torch.Tensor:
    x = torch.randn(ROWS, k, device=device)
    if kind == "outliers":  # one large column in every 128
        x[:, ::128] *= 30
    return x.abs() if kind == "all positive" else x


def measure(precision: str, recipe: str, kind: str, m: int, device: torch.device) -> tuple[str, ...]:
    """On the backend that a model-sized product with `m` rows would take."""
    backend = gb.explain(m, 4096, 4096, recipe, precision=precision, device=device).backend
    torch.manual_seed(0)
    errors = []
    for k in LENGTHS:
        a, weight = (gb.quantize(draw(kind, k, device), scaling) for scaling in RECIPES[recipe])
        options = {"precision": precision, "out_dtype": torch.float32, "backend": backend}
        exact = (operand.dequantize(torch.float64) for operand in (a, weight))
        errors.append(f"{row_error(gb.matmul(a, weight.T, **options), *exact):.1e}")
    return precision, recipe, kind, backend, *errors


def main() -> None:
    device = resolve(None)
    print_environment(environment(device))
    cases = itertools.product(("exact", "high", "fast"), RECIPES, DATA, (4096, 8))
    print_table(
        ("precision", "recipe", "data", "backend", *(f"K = {k}" for k in LENGTHS)),
        dict.fromkeys(measure(*case, device) for case in cases),
    )


if __name__ == "__main__":
    main()
