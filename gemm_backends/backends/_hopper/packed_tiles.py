"""The shapes that packed.cu comes in, and how long each should take. Plain arithmetic, which needs no GPU."""

import math
from typing import NamedTuple

from gemm_backends._formats.blocks import ceil_div, next_power_of_2
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem

STAGE_K = 256
MOST_SPLIT_TOKENS = 128
# Tokens, rows of the weight, and the CTAs that fit on an SM. Each is one compilation.
SHAPES = ((16, 128, 2), (32, 128, 2), (64, 128, 1), (128, 128, 1), (256, 128, 1))
_SPLITS = (1, 2, 3, 4, 6, 8)  # of K. Every card takes clusters of 8


class Tiles(NamedTuple):
    tokens: int
    rows: int
    ctas_per_sm: int
    split_k: int  # the CTAs of a cluster, which share one tile
    teams: int = 1  # of a CTA, which share one too

    def count(self, problem: Problem) -> int:
        """Of the tiles, at most, times their CTAs."""
        return problem.most_m_tiles(self.tokens) * ceil_div(problem.n, self.rows) * self.split_k

    def ctas(self, problem: Problem, device: Device) -> int:
        count = self.count(problem)
        return count if self.split_k * self.teams > 1 else min(count, device.multiprocessors * self.ctas_per_sm)


def ranked(problem: Problem, is_wide: bool, device: Device) -> list[tuple[float, Tiles]]:
    """The tiles that suit a problem, with their predicted seconds, quickest first."""
    fitting = min(max(16, next_power_of_2(problem.routing.rows)), 256)
    # Groups differ in size, and one that overflows a tile reads its weight again.
    heights = (fitting // 2, fitting, 2 * fitting if problem.groups else fitting)
    options = (
        Tiles(*shape, splits)
        for shape in SHAPES
        if shape[0] in heights
        for splits in _SPLITS
        if splits <= ceil_div(problem.k, STAGE_K) and (splits == 1 or shape[0] <= MOST_SPLIT_TOKENS)
    )
    return sorted((_microseconds(problem, tiles, is_wide, device) / 1e6, tiles) for tiles in options)


def _microseconds(problem: Problem, tiles: Tiles, is_wide: bool, device: Device) -> float:
    """docs/calibration.md names the terms."""
    costs = device.costs
    cost, stage = costs["hopper.packed"], costs[f"hopper.packed.{'wide' if is_wide else 'fp8'}"]
    ctas = problem.routing.likely_m_tiles(tiles.tokens) * ceil_div(problem.n, tiles.rows) * tiles.split_k
    share = getattr(costs["hopper.decode.sm_share"], str(tiles.split_k))
    most, height = math.ceil(ctas / device.multiprocessors / share), tiles.tokens / 128  # the first is on an SM
    work = tiles.rows / 128 * math.hypot(stage.convert_us, stage.mma_us * height)
    epilogue = cost.epilogue_us * height * tiles.rows / 128
    busy = most * (ceil_div(ceil_div(problem.k, STAGE_K), tiles.split_k) * work + epilogue)
    if tiles.split_k > 1:
        busy += ceil_div(most, tiles.ctas_per_sm) * (cost.split_us + epilogue)
    memory = (problem.operand_bytes + problem.out.bytes) / device.rates.bandwidth_gb_s / 1e3 / cost.bandwidth
    return float(cost.launch_us + (busy**cost.overlap + memory**cost.overlap) ** (1 / cost.overlap))
