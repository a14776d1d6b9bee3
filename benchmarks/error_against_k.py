"""The worst row's error of each precision against K, with float32 output, at N = 512 and M = 512 or 16.

python benchmarks/error_against_k.py
"""

import itertools
import os
import tempfile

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
# At long K the planner may move rowwise scales onto this kernel, whose error is less, and so hide the rowwise one's.
OVERLAY = "libraries: {cublaslt: {targets: {sm_90: {products: {1x128_1x128: {enabled: false}}}}}}"


def draw(kind: str, rows: int, k: int, device: torch.device) -> torch.Tensor:
    x = torch.randn(rows, k, device=device)
    if kind == "outliers":  # one large column in every 128
        x[:, ::128] *= 30
    return x.abs() if kind == "all positive" else x


def measure(precision: str, recipe: str, kind: str, m: int, device: torch.device) -> tuple[str, ...]:
    """On the backend that a model-sized product takes at prefill, or at decode if `m` is small."""
    backend = gb.explain(4096 if m == ROWS else m, 4096, 4096, recipe, precision=precision, device=device).backend
    torch.manual_seed(0)
    errors, routes = [], []
    for k in LENGTHS:
        sides = zip((m, ROWS), RECIPES[recipe], strict=True)
        a, weight = (gb.quantize(draw(kind, rows, k, device), scaling) for rows, scaling in sides)
        options = {"precision": precision, "out_dtype": torch.float32, "backend": backend}
        exact = (operand.dequantize(torch.float64) for operand in (a, weight))
        errors.append(f"{row_error(gb.matmul(a, weight.T, **options), *exact):.1e}")
        routes.append(gb.explain_matmul(a, weight.T, **options).title)
    return precision, recipe, kind, str(m), ", ".join(dict.fromkeys(routes)), *errors


def main() -> None:
    device = resolve(None)
    cases = itertools.product(("exact", "high", "fast"), RECIPES, DATA, (ROWS, 16))
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as overlay:
        print(OVERLAY, file=overlay, flush=True)
        os.environ["GEMM_BACKENDS_LIMITS"] = overlay.name
        print_environment(environment(device))
        print_table(
            ("precision", "recipe", "data", "M", "route", *(f"K = {k}" for k in LENGTHS)),
            [measure(*case, device) for case in cases],
        )


if __name__ == "__main__":
    main()
