"""The shapes that prefill.cu comes in, and how long each should take. Plain arithmetic, which needs no GPU."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from gemm_backends._formats.blocks import WHOLE, ceil_div
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Matrix, Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper.decode_tiles import STAGE_K, halves, scale_step

ROWS = 128
COLUMNS = (256, 224, 192, 160, 128)
# A dense product also has these rows and columns, so that its tiles can fill the SMs at any M and N.
FURTHER_SHAPES = (
    (64, 128),
    *((128, columns) for columns in (176, 144, 112, 96, 80, 64)),
    *((192, columns) for columns in (128, 112, 96, 80, 64)),
)
_SPLITS = (2, 3, 4)
_MOST_WIDTH = {128: 192, 192: 128}  # that the registers allow, by the rows of stacked warpgroups
_FULL_AREA, _LARGE_AREA, _MOST_SPLIT_AREA = ROWS * COLUMNS[0], ROWS * 160, ROWS * 192


class Rows(enum.IntEnum):
    """The rows of one part of a launch. The unflagged are re-based, so the weight's scales can wait for the end."""

    ALL = 0
    UNFLAGGED = 1
    FLAGGED = 2


class Tiles(NamedTuple):
    columns: int
    cluster: int  # CTAs that multicast an operand: the weight, or if they lie `across` the activations
    rows: int = ROWS
    split_k: int = 1  # CTAs that share one tile, as a cluster of another kind
    across: int = 1

    @property
    def down(self) -> int:
        return self.cluster // self.across

    def is_one_piece(self, problem: Problem) -> bool:
        """Whether each warpgroup has 64 rows, in one wgmma. A wide one reads less shared memory for its work."""
        return _is_plain(problem) and self.columns <= _MOST_WIDTH.get(self.rows, 0)

    def is_stacked(self, problem: Problem) -> bool:
        """Whether the warpgroups lie one above the other."""
        return problem.epilogue.gate is not None or self.is_one_piece(problem)

    def warpgroups(self, problem: Problem) -> int:
        return self.rows // 64 if self.is_stacked(problem) else 2

    def width(self, problem: Problem) -> int:
        """Of a wgmma."""
        return self.columns if self.is_one_piece(problem) else self.columns // 2

    def can_split(self, problem: Problem) -> bool:
        """One kernel then serves every `split_k`."""
        return self.cluster == 1 and _is_plain(problem) and self.rows * self.columns <= _MOST_SPLIT_AREA

    def count(self, problem: Problem) -> int:
        """Of the clusters' tiles, at most."""
        down = problem.most_m_tiles(self.rows * self.down)
        return down * ceil_div(problem.n, self.columns * self.across) * (problem.out.groups or 1)

    def clusters(self, problem: Problem, device: Device) -> int:
        count = self.count(problem)
        return count if self.split_k > 1 else min(count, device.multiprocessors // self.cluster)

    def span(self, problem: Problem, rows: Rows) -> int:
        """The neighbouring columns that share a scale: eights from 16 up, 1, or 0 if the weight's scales come last."""
        if scale_step(problem) == WHOLE or rows == Rows.UNFLAGGED:
            return 0
        if scale_step(problem) != STAGE_K:
            return 1
        walk, up_row = scale_walk(problem.b, 1), problem.n // 2 if problem.epilogue.gate else 0
        width, run = self.width(problem), self.columns // halves(problem)
        span = width if walk.block_rows >= problem.n else math.gcd(walk.block_rows, width, run, up_row)
        return span if span >= 16 and span % 8 == 0 else int(walk.block_k != WHOLE)


def _is_plain(problem: Problem) -> bool:
    return problem.kind == "dense" and not problem.gathers


def is_aligned(matrix: Matrix) -> bool:
    """Whether its rows are contiguous, in whole pieces of 16 bytes."""
    size, (stride, step) = matrix.dtype.itemsize, matrix.strides
    return step == 1 and math.gcd(matrix.alignment, stride * size, matrix.shape[1] * size) % 16 == 0


def stores_by_tma(problem: Problem) -> bool:
    """Whether the output can leave by TMA."""
    out = problem.out
    is_tall = out.group_stride % out.strides[0] == 0  # a stack's matrices are rows of one
    return is_aligned(out) and out.dtype.itemsize <= 2 and is_tall and not problem.accumulate


def _options(problem: Problem, rows: Rows, device: Device) -> Iterator[Tiles]:
    """Those that are worth a prediction."""
    clusters = [cluster for cluster in (2, 1) if cluster <= device.multiprocessors]
    widths = COLUMNS[:1] if problem.epilogue.out_format else COLUMNS  # a block must lie within one warp
    yield from (Tiles(columns, cluster) for columns in widths for cluster in clusters)
    if not _is_plain(problem) or problem.epilogue.out_format or Tiles(ROWS, 1).span(problem, rows) == 1:
        return
    for height, columns in (*((ROWS, columns) for columns in COLUMNS), *FURTHER_SHAPES):
        tiles, down = Tiles(columns, 1, height), ceil_div(problem.m, height)
        count, is_large = tiles.count(problem), height * columns >= _LARGE_AREA
        has_halves = height >= ROWS and columns >= 128 and columns % 32 == 0  # each of 64 or more, in sixteens
        suits_m = down == 1 if height < ROWS else height == ROWS or problem.m > ROWS
        suits_size = is_large or count <= 3 * device.multiprocessors
        if not (suits_m and suits_size and (has_halves or not problem.epilogue.gate)):
            continue
        if (height, columns) in FURTHER_SHAPES:
            yield from (tiles._replace(cluster=cluster) for cluster in clusters if cluster <= down)
        if down % 2 and problem.m > ROWS and is_large and 2 in clusters:
            yield tiles._replace(cluster=2, across=2)
        for split_k in _SPLITS if tiles.can_split(problem) else ():
            share = getattr(device.costs["hopper.decode.sm_share"], str(split_k))
            if count * split_k <= share * device.multiprocessors and split_k * STAGE_K <= problem.k:
                yield tiles._replace(split_k=split_k)


def ranked(problem: Problem, rows: Rows, device: Device) -> list[tuple[float, Tiles]]:
    """The tiles for a problem that has a `scale_step`, with their predicted seconds, quickest first."""
    timed = ((_microseconds(problem, tiles, rows, device) / 1e6, tiles) for tiles in _options(problem, rows, device))
    return sorted(timed, key=lambda each: (each[0], -each[1].cluster))  # where they tie, a cluster gains about 1%


def _goes_abreast(problem: Problem) -> bool:
    """A group's only M-tile has its cluster abreast: nothing is multicast, and the last CTA may have no columns."""
    return problem.groups is not None and problem.routing.rows <= ROWS // 2


def _stage_us(problem: Problem, tiles: Tiles, rows: Rows, slabs: int, device: Device) -> float:
    """With `slabs` of 64 rows to multiply. Its parts go with each operand's traffic through shared memory."""
    step, span = scale_step(problem), tiles.span(problem, rows)
    kind = f"{'whole' if step == WHOLE else step}{'.columns' * (span == 1)}"
    cost, factors, own = (device.costs[f"hopper.prefill{part}"] for part in ("", ".factors", f".{kind}"))
    multiply = own.rows_us * slabs / 2 * (tiles.columns // tiles.width(problem) + 1) / 3
    multiply += own.columns_us * (2 * slabs + 1) / 5 * tiles.columns / COLUMNS[0]
    multiply += cost.shared_scale_us * slabs * tiles.columns / span if span > 1 else 0
    loads = cost.load_us * (min(problem.routing.rows, tiles.rows) + tiles.columns) / 128
    stage, abreast = (multiply**4 + loads**4) ** 0.25, _goes_abreast(problem)
    if abreast and step != 32:  # the fewer a group's rows, the likelier that they are in half of a tile
        stage *= factors.half_tiles + (1 - factors.half_tiles) * (2 * problem.routing.rows / ROWS) ** 2
    stage *= factors.no_cluster if tiles.cluster == 1 or abreast else factors.across if tiles.across > 1 else 1
    stage *= factors.three_warpgroups if tiles.rows > ROWS else factors.one_piece if tiles.is_one_piece(problem) else 1
    stage *= factors.split_lines if problem.b.data.strides[0] % STAGE_K else 1
    return float(stage * (factors.against_fast if (step, problem.precision) == (WHOLE, "fast") else 1))


def _microseconds(problem: Problem, tiles: Tiles, rows: Rows, device: Device) -> float:
    """docs/calibration.md names the terms."""
    cost, factors = device.costs["hopper.prefill"], device.costs["hopper.prefill.factors"]
    share, slabs, matrices = tiles.rows * tiles.columns / _FULL_AREA, tiles.rows // 64, problem.out.groups or 1
    if problem.groups is None:
        slabs = slabs if scale_step(problem) == 32 else min(slabs, ceil_div(problem.m, 64))
        count = tiles.count(problem)
        busy = problem.m * problem.n * matrices * tiles.split_k / (count * 64 * slabs * tiles.columns)
    else:
        busy, across = tiles.cluster, ceil_div(problem.n, tiles.columns)
        count = ceil_div(problem.routing.likely_m_tiles(ROWS) * across, tiles.cluster)
        count = problem.routing.busy * ceil_div(across, tiles.cluster) if _goes_abreast(problem) else count
    # `busy` is the SMs' worth of arithmetic in a cluster, by which the power cap lowers the clock.
    throttling = cost.throttling * busy / device.multiprocessors
    stages = ceil_div(ceil_div(problem.k, STAGE_K), tiles.split_k) / matrices  # each has its share of K
    mainloop, epilogue = stages * _stage_us(problem, tiles, rows, slabs, device), cost.epilogue_us * share
    epilogue *= 1 if stores_by_tma(problem) else factors.without_tma * (1 + problem.accumulate)
    epilogue += (cost.split_us + cost.split_tile_us * share) * math.sqrt(tiles.split_k - 1)
    memory = (problem.operand_bytes + problem.out.bytes) / device.rates.bandwidth_gb_s / 1e3 / cost.bandwidth / count

    def wave(clusters: int) -> float:
        parts = mainloop * (1 + throttling * clusters), memory * clusters
        return float(epilogue + (parts[0] ** cost.overlap + parts[1] ** cost.overlap) ** (1 / cost.overlap))

    at_once = tiles.clusters(problem, device)
    whole, rest = divmod(count, at_once)
    # The kernels behind it start early on the SMs that it leaves free. A grouped one must first wait for its offsets.
    taken = at_once * tiles.cluster * tiles.split_k / device.multiprocessors if problem.groups is None else 1
    return float(cost.launch_us + cost.crowded_us * taken**4 + whole * wave(at_once) + (wave(rest) if rest else 0))
