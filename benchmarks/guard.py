"""MXFP8 on a real model's tensors, on sm_90: how often the guard trips, and the error of every product.

Each product is repeated up to prefill size, and cut to 16 rows for decode. An error is the worse of those with and
without a prepared weight.
"""

import torch
from candidates import OUTLIER_ERROR, require
from harness.accuracy import row_error
from model_tensors import recorded_layers
from record import Row
from session import Benchmark, Session
from torch import Tensor

import gemm_backends as gb
from gemm_backends._formats.blocks import ceil_div, padded_to, round_up
from gemm_backends._runtime import launches
from gemm_backends.backends._hopper import rebase

PREFILL_ROWS, DECODE_ROWS = 4096, 16
# Each as the two operands, with the summed axis last.
PRODUCTS = {
    "forward": lambda layer: (layer.x, layer.weight),
    "input gradient": lambda layer: (layer.grad, layer.weight.T),
    "weight gradient": lambda layer: (layer.grad.T, layer.x.T),
}


def quantised(x: Tensor, least_rows: int = 0) -> gb.ScaledTensor:
    x = padded_to(x, (len(x), round_up(x.shape[1], rebase.CODES)), 0)
    return gb.quantize(x.repeat(max(1, ceil_div(least_rows, len(x))), 1), "mxfp8")


def flagged_rows(a: gb.ScaledTensor, w: gb.ScaledTensor) -> int:
    problem = gb.explain_matmul(a, w.T).problem
    at = rebase.Scratch.of(problem)
    scratch = torch.empty(at.end, dtype=torch.uint8, device=a.device)
    operands, unused = (
        (tensor.data_ptr() for tensor in (a.data, w.data, a.scale, w.scale)),
        [0] * (len(launches.GIVEN) - 4),
    )
    run = launches.load(rebase.passes(problem).launches, a.device)
    run((*operands, *unused, scratch.data_ptr()), torch.cuda.current_stream().cuda_stream)
    return int(scratch[at.flags :][: problem.m].sum())


def one_product(x: Tensor, weight: Tensor) -> Row:
    a, w = quantised(x), quantised(weight)
    found: Row = {"with a flag": flagged_rows(a, w) > 0}
    exact = a.dequantize(torch.float64), w.dequantize(torch.float64)
    large = quantised(x, PREFILL_ROWS), quantised(weight, PREFILL_ROWS)
    for size, (left, right) in {"prefill": large, "decode": (a[:DECODE_ROWS], w)}.items():
        results = (gb.matmul(left, b.T, out_dtype=torch.float32, backend="hopper") for b in (right, gb.prepare(right)))
        found[size] = max(row_error(y[: len(x), : len(weight)], exact[0][: len(y)], exact[1]) for y in results)
        require(found[size] <= OUTLIER_ERROR, f"a product at {size} size", found[size])
    return found


def measure(session: Session, case: tuple[str, str]) -> Row:
    layers = recorded_layers(session.model, session.device)
    chosen = (layer for name, layer in layers.items() if (name == "lm_head") == (case[0] == "lm_head"))
    found = [one_product(*PRODUCTS[case[1]](layer)) for layer in chosen]
    errors = {size: max(row[size] for row in found) for size in ("prefill", "decode")}
    return {"with a flag": sum(row["with a flag"] for row in found), "products": len(found)} | errors


CASES = {f"{layers}, {kind}": (layers, kind) for layers in ("the blocks", "lm_head") for kind in PRODUCTS}
guard = Benchmark("the worst row against float64", CASES, measure, needs=("transformers",), rehearsed=False)
