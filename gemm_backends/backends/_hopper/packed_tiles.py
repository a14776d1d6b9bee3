"""The shapes that packed.cu comes in, and how long each should take. Plain arithmetic, which needs no GPU."""

import math
from typing import NamedTuple

from gemm_backends._formats.blocks import ceil_div, next_power_of_2
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem

STAGE_K = 256
MOST_ARRANGED_TOKENS, MOST_SPLIT_TOKENS = 32, 128
# Tokens, rows of the weight, and teams. Each is one compilation.
SHAPES = (
    (16, 256, 1),
    (16, 64, 4),
    (32, 256, 1),
    (32, 128, 1),
    (64, 128, 1),
    (128, 128, 1),
    (128, 64, 1),
    (256, 128, 1),
)
# The first gains nothing behind a pass, and the second's warps would lack the registers for FP8's partial results.
WIDE_SHAPES = ((16, 64, 2), (64, 256, 1))
_SPLITS = (1, 2, 3, 4, 6)  # of K


class Tiles(NamedTuple):
    tokens: int
    rows: int
    teams: int  # of warpgroups, which share a tile within a CTA
    split_k: int  # the CTAs of a cluster, which share one too

    @property
    def ctas_per_sm(self) -> int:
        """That fit. With two, the next kernel can start beside this one."""
        return 2 if (self.rows, self.teams) == (64, 2) else 1

    def count(self, problem: Problem) -> int:
        """Of the tiles, at most, times their CTAs."""
        return problem.most_m_tiles(self.tokens) * ceil_div(problem.n, self.rows) * self.split_k

    def ctas(self, problem: Problem, device: Device) -> int:
        count = self.count(problem)
        return count if self.split_k * self.teams > 1 else min(count, device.multiprocessors)

    def arranges(self, problem: Problem, is_wide: bool) -> bool:
        """Whether the kernel needs no pass in front."""
        return is_wide and self.tokens <= MOST_ARRANGED_TOKENS and not problem.gathers


def ranked(problem: Problem, is_wide: bool, device: Device) -> list[tuple[float, Tiles]]:
    """The tiles that suit a problem, with the predicted seconds of the GEMM and any pass, quickest first.

    `is_wide`: the tokens are multiplied in their own 16 bits, and not in FP8.
    """
    fitting = min(max(16, next_power_of_2(problem.routing.rows)), 256)
    # Groups differ in size, and one that overflows a tile reads its weight again.
    heights = (fitting // 2, fitting, 2 * fitting if problem.groups else fitting)
    options = (
        Tiles(*shape, splits)
        for shape in SHAPES + WIDE_SHAPES * is_wide
        if shape[0] in heights
        for splits in _SPLITS
        if splits <= ceil_div(problem.k, STAGE_K) and (splits == 1 or shape[0] <= MOST_SPLIT_TOKENS)
    )
    return sorted((_microseconds(problem, tiles, is_wide, device) / 1e6, tiles) for tiles in options)


def _microseconds(problem: Problem, tiles: Tiles, is_wide: bool, device: Device) -> float:
    """docs/calibration.md names the terms."""
    costs, bytes_per_us = device.costs, device.rates.bandwidth_gb_s * 1e3
    cost, stage = costs["hopper.packed"], costs[f"hopper.packed.{'wide' if is_wide else 'fp8'}"]
    ctas = problem.routing.likely_m_tiles(tiles.tokens) * ceil_div(problem.n, tiles.rows) * tiles.split_k
    if problem.groups and problem.routing.rows <= tiles.tokens // 2:  # hardly any overflows
        ctas = problem.routing.busy * ceil_div(problem.n, tiles.rows) * tiles.split_k
    waves = math.ceil(ctas / device.multiprocessors / getattr(costs["hopper.decode.sm_share"], str(tiles.split_k)))
    warpgroups, height = tiles.rows // 64, tiles.tokens / 128
    work = warpgroups * (stage.convert_us + stage.mma_us * height) + stage.alone_us / tiles.teams
    work += stage.tokens_us * height * ctas / (waves * device.multiprocessors)  # the SMs share the L2 cache
    epilogue = cost.epilogue_us * min(problem.routing.rows, tiles.tokens) * tiles.rows / 128**2
    busy = waves * (ceil_div(ceil_div(problem.k, STAGE_K), tiles.split_k) * work + epilogue + cost.tile_us)
    starts_beside = tiles.ctas_per_sm > 1 and waves == 1 and tiles.split_k <= 2 and tiles.arranges(problem, is_wide)
    fixed = cost.launch_us * (costs["hopper.packed.beside"].launch if starts_beside else 1)
    if tiles.split_k * tiles.teams > 1:
        fixed += waves * (cost.split_us + cost.split_tile_us * height * warpgroups / 2) + (waves - 1) * cost.launch_us
    if not tiles.arranges(problem, is_wide):
        moved_bytes = problem.m * problem.k * (problem.a.data.dtype.itemsize + 1 + is_wide)
        fixed += cost.arranging_us + moved_bytes / bytes_per_us / cost.arranging_bandwidth
    memory = (problem.operand_bytes + problem.out.bytes) / bytes_per_us / cost.bandwidth
    return float(fixed + (busy**cost.overlap + memory**cost.overlap) ** (1 / cost.overlap))
