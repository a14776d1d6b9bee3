"""The shapes that prefill.cu comes in, and how long each should take. Plain arithmetic, which needs no GPU."""

import enum
import math
from typing import NamedTuple

from gemm_backends._formats.blocks import WHOLE, ceil_div
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper.decode_tiles import STAGE_K, scale_step

ROWS = 128
COLUMNS = (256, 224, 192, 160, 128)
_CLUSTERS = (2, 1)


class Rows(enum.IntEnum):
    """The rows of one part of a launch. The unflagged are re-based, so the weight's scales can wait for the end."""

    ALL = 0
    UNFLAGGED = 1
    FLAGGED = 2


class Tiles(NamedTuple):
    columns: int
    cluster: int  # CTAs, one below the other, that multicast the weight

    @property
    def width(self) -> int:
        """Of a warpgroup's share."""
        return self.columns // 2

    def count(self, problem: Problem) -> int:
        """Of the clusters' tiles, at most."""
        return problem.most_m_tiles(ROWS * self.cluster) * ceil_div(problem.n, self.columns) * (problem.out.groups or 1)

    def clusters(self, problem: Problem, device: Device) -> int:
        return min(self.count(problem), device.multiprocessors // self.cluster)

    def span(self, problem: Problem, rows: Rows) -> int:
        """The neighbouring columns that share a scale: eights from 16 up, 1, or 0 if the weight's scales come last."""
        if scale_step(problem) == WHOLE or rows == Rows.UNFLAGGED:
            return 0
        if scale_step(problem) != STAGE_K:
            return 1
        walk, up_row = scale_walk(problem.b, 1), problem.n // 2 if problem.epilogue.gate else 0
        span = self.width if walk.block_rows >= problem.n else math.gcd(walk.block_rows, self.width, up_row)
        return span if span >= 16 and span % 8 == 0 else int(walk.block_k != WHOLE)


def is_aligned(matrix: Matrix) -> bool:
    """Whether its rows are contiguous, in whole pieces of 16 bytes."""
    size, (stride, step) = matrix.dtype.itemsize, matrix.strides
    return step == 1 and math.gcd(matrix.alignment, stride * size, matrix.shape[1] * size) % 16 == 0


def stores_by_tma(problem: Problem) -> bool:
    """Whether the output can leave by TMA."""
    out = problem.out
    is_tall = out.group_stride % out.strides[0] == 0  # a stack's matrices are rows of one
    return is_aligned(out) and out.dtype.itemsize <= 2 and is_tall and not problem.accumulate


def ranked(problem: Problem, rows: Rows, device: Device) -> list[tuple[float, Tiles]]:
    """The tiles for a problem that has a `scale_step`, with their predicted seconds, quickest first."""
    widths = COLUMNS[:1] if problem.epilogue.out_format else COLUMNS  # a block must lie within one warp
    options = (
        Tiles(columns, cluster) for columns in widths for cluster in _CLUSTERS if cluster <= device.multiprocessors
    )
    timed = ((_microseconds(problem, tiles, rows, device) / 1e6, tiles) for tiles in options)
    return sorted(timed, key=lambda each: (each[0], -each[1].cluster))  # where they tie, a cluster gains about 1%


def _microseconds(problem: Problem, tiles: Tiles, rows: Rows, device: Device) -> float:
    """docs/calibration.md names the terms."""
    step, down, share = scale_step(problem), problem.routing.likely_m_tiles(ROWS), tiles.columns / max(COLUMNS)
    assert step is not None
    across, groups = ceil_div(problem.n, tiles.columns), problem.groups or 0
    count = ceil_div(down * across, tiles.cluster) if groups else ceil_div(down, tiles.cluster) * across
    # A group's only M-tile has its cluster abreast: nothing is multicast, and the last CTA may have no columns.
    abreast = groups > 0 and problem.routing.rows <= ROWS // 2
    count = problem.routing.busy * ceil_div(across, tiles.cluster) if abreast else count
    matrices = problem.out.groups or 1  # each with its share of K
    down, count = down * matrices, count * matrices
    waves = ceil_div(count, tiles.clusters(problem, device))
    busy = down * across / (waves * device.multiprocessors)
    kind = f"{'whole' if step == WHOLE else step}{'.columns' * (tiles.span(problem, rows) == 1)}"
    cost, factors, own = (device.costs[f"hopper.prefill{part}"] for part in ("", ".factors", f".{kind}"))
    stage = (own.fixed_us + own.columns_us * share) * (1 + cost.throttling * busy)  # the power cap lowers the clock
    stage *= factors.no_cluster if tiles.cluster == 1 or abreast else 1
    stage *= factors.half_empty if down % tiles.cluster and not groups else 1  # the last clusters have an idle CTA
    stage *= device.empty_rows_factor(problem.m)
    stage *= factors.half_tiles if abreast and step != 32 else 1
    stage *= factors.split_lines if problem.b.data.strides[0] % STAGE_K else 1
    stage *= factors.against_fast if (step, problem.precision) == (WHOLE, "fast") else 1
    epilogue = cost.epilogue_us * share
    epilogue *= 1 if stores_by_tma(problem) else factors.without_tma * (1 + problem.accumulate)
    arithmetic = waves * (epilogue + stage * ceil_div(problem.k, STAGE_K) / matrices)
    memory = (problem.operand_bytes + problem.out.bytes) / device.rates.bandwidth_gb_s / 1e3 / cost.bandwidth
    return float(cost.launch_us + (arithmetic**cost.overlap + memory**cost.overlap) ** (1 / cost.overlap))
