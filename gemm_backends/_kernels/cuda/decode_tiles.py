"""The shapes that decode.cu comes in, and how long each should take. Plain arithmetic, which needs no GPU."""

import math
from typing import NamedTuple

import torch

from gemm_backends._blocks import WHOLE, ceil_div
from gemm_backends._device import Device
from gemm_backends._encodings import E8M0
from gemm_backends._kernels.tiles import next_power_of_2
from gemm_backends._problem import Problem

STAGE_K = 128
MIN_DIRECT_TOKENS = 32  # with fewer, scaling the sums costs no more than scaling the weight
# Tokens, rows of the weight, and the blocks that fit on a multiprocessor. Each is one compilation.
_SHAPES = ((8, 64, 2), (16, 64, 2), (16, 128, 2), (32, 64, 2), (64, 64, 2), (128, 64, 1), (128, 128, 1))
_TOKENS = {8: (8, 16), 16: (16,), 32: (32,), 64: (32, 64), 128: (64, 128)}  # worth trying, by M rounded up
_SPLITS = (1, 2, 3, 4, 6, 8)  # 8 is the largest cluster that every card takes

# Microseconds, fitted to timings on an H200 and an H100. Predictions are typically within 10%.
_BANDWIDTH_SHARE = 0.887
_LAUNCH, _WAVE, _FULL_TILE, _CLUSTER = 0.23, 2.81, 2.06, 0.5
_CLUSTER_REACH = 0.85  # the share of the multiprocessors that clusters of more than two blocks get to use
# For one stage of 64 rows, by (x is wide, scale step): a fixed part, the part of 128 tokens, and the added latency
# when a block has its multiprocessor to itself.
_STAGE = {
    (False, WHOLE): (0.074, 0.155, 0.032),
    (False, 128): (0.064, 0.270, 0.043),
    (False, 32): (0.062, 0.728, 0.060),
    (True, WHOLE): (0.174, 0.190, 0.057),
    (True, 128): (0.174, 0.337, 0.057),
    (True, 32): (0.205, 0.305, 0.081),
}


class Tiles(NamedTuple):
    tokens: int
    rows: int
    blocks: int
    splits: int  # of K, each a block of one cluster

    def count(self, problem: Problem) -> int:
        return ceil_div(problem.m, self.tokens) * ceil_div(problem.n, self.rows) * self.splits


def scale_step(problem: Problem) -> int | None:
    """The length along K that no scale changes within: 32 or 128, WHOLE for all of it, or None if it is neither."""
    blocks = (side.block[1] for side in (problem.a, problem.b))
    spans = [span for span in blocks if span != WHOLE and span < problem.k]
    return next((step for step in (STAGE_K, 32) if all(span % step == 0 for span in spans)), None) if spans else WHOLE


def is_direct(problem: Problem) -> bool:
    """Whether the activations are wide, and the weight's scales constant along K or powers of two beside bf16."""
    a, b = problem.a, problem.b
    folds = a.data.dtype == torch.bfloat16 and b.scale is not None and b.scale.dtype == E8M0
    return a.data.dtype.itemsize > 1 and (folds or scale_step(problem) == WHOLE)


def ranked(problem: Problem, device: Device) -> list[tuple[float, Tiles]]:
    """The tiles that suit a problem which has a `scale_step`, with their predicted seconds, quickest first."""
    step = scale_step(problem)
    assert step is not None
    kind = (problem.a.data.dtype.itemsize > 1, step)
    widened = problem.a.data.dtype.itemsize > 1 and problem.a.scale is not None
    least = min(max(MIN_DIRECT_TOKENS if widened else 8, next_power_of_2(problem.m)), 128)
    shapes = [shape for shape in _SHAPES if shape[0] in _TOKENS[least]]
    if kind == (False, 32):  # one multiplying warpgroup cannot keep up with that many scales
        shapes = [shape for shape in shapes if shape != (128, 64, 1)]
    options = (
        Tiles(*shape, splits) for shape in shapes for splits in _SPLITS if splits <= ceil_div(problem.k, STAGE_K)
    )
    return sorted((_microseconds(problem, tiles, _STAGE[kind], device) / 1e6, tiles) for tiles in options)


def _microseconds(problem: Problem, tiles: Tiles, stage: tuple[float, float, float], device: Device) -> float:
    reach = device.multiprocessors * (1 if tiles.splits <= 2 else _CLUSTER_REACH)
    each = math.ceil(tiles.count(problem) / reach)
    waves = ceil_div(each, tiles.blocks)
    work = tiles.rows / 64 * (stage[0] + stage[1] * tiles.tokens / 128)
    busy = ceil_div(ceil_div(problem.k, STAGE_K), tiles.splits) * max(each * work, waves * (work + stage[2]))
    moved_bytes = (problem.n + problem.m * problem.a.data.dtype.itemsize) * problem.k
    memory = moved_bytes / device.rates.bandwidth_gb_s / 1e3 / _BANDWIDTH_SHARE
    finishing = _FULL_TILE * tiles.tokens * tiles.rows / 128**2 + _CLUSTER * (tiles.splits > 1)
    return _LAUNCH + waves * _WAVE + each * finishing + math.pow(memory**4 + busy**4, 1 / 4)
