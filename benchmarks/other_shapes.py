"""Shapes outside the suite, with prepared weights: `matmul` beside torch's best route to the same product.

Where `torch._scaled_mm` does not take the operands as they are, torch pads them for it, or dequantises them for
`torch.mm`. Those steps are compiled, and a weight is padded in advance.
"""

import functools
import random

import candidates
import torch
from harness.peers import SCALES_READ_TOGETHER
from harness.suites import Size
from record import RECIPES, Row
from session import GRAPHS, Axis, Benchmark, Session, by_size, drawn_sizes
from torch import Tensor
from torch.nn.functional import pad

import gemm_backends as gb

FIXED = [(m, n, k) for n, k in ((2112, 7168), (24576, 1536), (2880, 2880), (576, 7168)) for m in (7, 64, 333)]
# N and K are multiples of 64, as in models.
DRAWN = drawn_sizes(random.Random(587093), 8, Axis(1, 512), Axis(512, 32768, 64), Axis(512, 16384, 64))


def padded(data: Tensor, scale: Tensor, rows: int, k: int) -> tuple[Tensor, Tensor]:
    """From bytes. The scales come out transposed and dense."""
    extra = rows - len(data)
    wider = pad(data, (0, k - data.shape[1], 0, extra))
    return wider, pad(scale.T, (0, extra, 0, k // 128 - scale.shape[1]), value=1.0).contiguous()


def widened(data: Tensor, exponents: Tensor) -> Tensor:
    scale = (exponents.int() << 23).view(torch.float32)
    return (data.float().unflatten(1, (-1, 32)) * scale[..., None]).bfloat16().flatten(1)


# For each size: one dynamic kernel for them all can be ten times slower, from run to run.
compiled_padded, compiled_widened = (torch.compile(step, dynamic=False, fullgraph=True) for step in (padded, widened))


def padded_product(a: gb.ScaledTensor, weight: gb.ScaledTensor) -> functools.partial[Tensor]:
    (m, k), dtype = a.shape, a.data.dtype
    rows, length = m + -m % 4, k + -k % (128 * SCALES_READ_TOGETHER)
    w, w_scale = padded(weight.data.view(torch.uint8), weight.scale, len(weight.data), length)
    w, w_scale = w.view(dtype).T, w_scale.T.contiguous().T

    def product(data: Tensor, scale: Tensor) -> Tensor:
        x, x_scale = compiled_padded(data, scale, rows, length)
        return torch._scaled_mm(x.view(dtype), w, x_scale.T, w_scale, out_dtype=torch.bfloat16)[:m]

    return functools.partial(product, a.data.view(torch.uint8).contiguous(), a.scale.contiguous())


def widened_product(a: gb.ScaledTensor, weight: gb.ScaledTensor) -> functools.partial[Tensor]:
    def product(x: tuple[Tensor, Tensor], w: tuple[Tensor, Tensor]) -> Tensor:
        return torch.mm(compiled_widened(*x), compiled_widened(*w).T)

    sides = ((side.data, side.scale.view(torch.uint8)) for side in (a, weight))
    return functools.partial(product, *sides)


DETOURS = {"blockwise": padded_product, "mxfp8": widened_product}


@torch._dynamo.config.patch(recompile_limit=256)
def measure(session: Session, size: Size) -> Row:
    inputs = session.inputs(size)
    timed = {"BF16": candidates.bf16(inputs)}
    for recipe in RECIPES:
        pairs, peer = candidates.quantised(inputs, recipe), f"torch {recipe}"
        timed |= {recipe: candidates.matmul(pairs)} | candidates.in_torch(recipe, pairs)
        if peer not in timed:
            timed[peer] = candidates.checked(peer, [DETOURS[recipe](*pair) for pair in pairs], pairs)
    us = session.time_graphs(timed)
    return {recipe: us[f"torch {recipe}"] / us[recipe] for recipe in RECIPES} | {
        "mxfp8 x BF16": us["BF16"] / us["mxfp8"]
    }


other_shapes = Benchmark(f"{GRAPHS}; speed", by_size(FIXED + DRAWN), measure)
