"""Split-K: CTAs sum their own shares of K into float32 scratch memory, and a second kernel adds those in order.

No addition is atomic, so every run gives the same bits.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from gemm_backends._casts.grid import offsets, span, tiles_along, within
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._formats.encodings import as_bits
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Epilogue, Matrix, Problem
from gemm_backends.backends._triton import gemm
from gemm_backends.backends._triton.fusion import fused_epilogue, out_format_of
from gemm_backends.backends._triton.tiles import SUM_TILE, GemmTiles

_ROW_BYTES = 64  # so that the strides of the scratch memory are multiples of 16 at any size, and share one compilation


@jit_kernel
def sum_splits_kernel(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    split_stride: tl.tensor,
    row_stride: tl.tensor,
    bias_stride: tl.tensor,
    out_m_stride: tl.tensor,
    out_n_stride: tl.tensor,
    out_scale_m_stride: tl.tensor,
    out_scale_n_stride: tl.tensor,
    SPLITS: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_C: tl.constexpr,
    GAIN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    GATE: tl.constexpr,
    OUT_FORMAT: tl.constexpr,
) -> None:
    width = n if GATE is None else n // 2
    i, j = tl.program_id(0) // tiles_along(width, TILE_C), tl.program_id(0) % tiles_along(width, TILE_C)
    rows, columns = span(i, TILE_R, 1), span(j, TILE_C, 1)
    parts, inside = parts + offsets(rows, row_stride, columns, 1), within(rows, m, columns, width)
    acc, up = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    for _ in tl.static_range(SPLITS):
        acc += tl.load(parts, inside, other=0.0)
        if GATE is not None:
            up += tl.load(parts + width, inside, other=0.0)
        parts += split_stride
    fused_epilogue(
        acc, i.to(tl.int64) * TILE_R, m, j.to(tl.int64) * TILE_C, n, out, out_m_stride, out_n_stride, bias, bias_stride,
        None, None, out_scale, out_scale_m_stride, out_scale_n_stride, GAIN, GATE, OUT_FORMAT, ACCUMULATE,
        None if GATE is None else up,
    )  # fmt: skip


def parts_of(problem: Problem, splits: int) -> Problem:
    """The plain product into a stack of shares."""
    shares = Matrix.dense(torch.float32, (problem.m, problem.n), _ROW_BYTES).stacked(splits)
    return replace(problem, out=shares, epilogue=Epilogue())


def bind(problem: Problem, tile: GemmTiles, device: Device) -> Callable[..., None]:
    """For any problem of `gemm` that has no bias for each group."""
    plain, epilogue = parts_of(problem, tile.splits), problem.epilogue
    multiply = gemm.bind(plain, tile, device)
    grid = (ceil_div(problem.m, SUM_TILE[0]) * ceil_div(problem.out.shape[1], SUM_TILE[1]),)
    numbers = (
        *(problem.m, problem.n, plain.out.group_stride, plain.out.strides[0]),
        problem.bias.strides[1] if problem.bias else 0,
        *(*problem.out.strides, *(epilogue.out_scale.strides if epilogue.out_scale else (None, None))),
        *(tile.splits, *SUM_TILE, problem.gain, problem.accumulate, epilogue.gate, out_format_of(problem, device)),
    )

    def launch(
        a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, out: Tensor, out_scale: Any = None, **named: Tensor
    ) -> None:
        parts = plain.out.allocate(out.device)
        multiply(a, a_scale, b, b_scale, None, parts, **named)
        sum_splits_kernel[grid](parts, bias, as_bits(out), None if out_scale is None else as_bits(out_scale), *numbers)

    return launch
