"""The shapes that decode.cu comes in, and how long each should take. Plain arithmetic, which needs no GPU."""

import math
from typing import NamedTuple

import torch

from gemm_backends._formats.blocks import WHOLE, ceil_div, next_power_of_2
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem

STAGE_K = 128
MIN_DIRECT_TOKENS = 32  # with fewer, promoting costs no more than scaling the weight
# Tokens, rows of the weight, and the CTAs that fit on an SM. Each is one compilation.
_SHAPES = ((16, 64, 2), (16, 64, 3), (16, 128, 2), (32, 64, 2), (64, 64, 2), (128, 64, 1), (128, 128, 1))
# Two of these hold counts that prefill's tiles would pad to 384. Scales that change along K cost more than that saves.
LONG_SHAPE, _LONG_COUNTS = (144, 128, 1), range(257, 289)
_TOKENS = {16: (16,), 32: (16, 32), 64: (32, 64), 128: (64, 128)}  # worth trying, by M rounded up
_SPLITS = (1, 2, 3, 4, 6, 8)  # of K. Every card takes clusters of 8


class Tiles(NamedTuple):
    tokens: int
    rows: int
    ctas_per_sm: int
    split_k: int  # the CTAs of a cluster, which share one tile

    def count(self, problem: Problem) -> int:
        """Of the CTAs to launch."""
        return problem.most_m_tiles(self.tokens) * ceil_div(problem.n, self.rows) * self.split_k

    def used_tokens(self, problem: Problem) -> int:
        """Of each tile. M is shared out evenly, unless it is in groups."""
        if problem.groups is not None:
            return min(problem.m, self.tokens)
        return ceil_div(problem.m, ceil_div(problem.m, self.tokens))

    def teams(self, problem: Problem) -> int:
        """Beside few wide tokens, converting the weight is most of the work, and two sets of warps share it."""
        return 2 if problem.a.is_wide and self[:3] == (16, 64, 2) else 1


def scale_step(problem: Problem) -> int | None:
    """The length along K that no scale changes within: 32 or 128, WHOLE for all of it, or None if it is neither."""
    blocks = (side.block[1] for side in (problem.a, problem.b))
    spans = [span for span in blocks if span != WHOLE and span < problem.k]
    return next((step for step in (STAGE_K, 32) if all(span % step == 0 for span in spans)), None) if spans else WHOLE


def halves(problem: Problem) -> int:
    """Of the weight's rows, which meet in one column of the output."""
    return 2 if problem.epilogue.gate else 1


def is_direct(problem: Problem) -> bool:
    """Whether the activations are wide, and the weight's scales constant along K or powers of two beside bf16."""
    a, b = problem.a, problem.b
    folds = a.data.dtype == torch.bfloat16 and b.has_e8m0_scales
    return a.is_wide and (folds or scale_step(problem) == WHOLE)


def ranked(problem: Problem, device: Device) -> list[tuple[float, Tiles]]:
    """The tiles that suit a problem which has a `scale_step`, with their predicted seconds, quickest first."""
    step = scale_step(problem)
    assert step is not None
    wide = problem.a.is_wide
    fewest = MIN_DIRECT_TOKENS if wide and problem.a.scale is not None else 16
    suitable = _TOKENS[min(max(16, next_power_of_2(problem.routing.rows)), 128)]
    if problem.groups is not None:  # groups differ in size, and one that overflows a tile reads its weight again
        suitable = suitable[-1:]
    shapes = [shape for shape in _SHAPES if shape[0] in {max(fewest, tokens) for tokens in suitable}]
    if step == WHOLE and not wide and problem.groups is None and problem.m in _LONG_COUNTS:
        shapes.append(LONG_SHAPE)
    options = (
        Tiles(*shape, splits) for shape in shapes for splits in _SPLITS if splits <= ceil_div(problem.k, STAGE_K)
    )
    moved_bytes = problem.operand_bytes * (1 + (step == 32) / 32) + problem.out.bytes
    memory = device.costs["hopper.decode.memory"]
    memory_us = moved_bytes / min(memory.bandwidth * device.rates.bandwidth_gb_s, memory.most_gb_s) / 1e3
    return sorted((_microseconds(problem, tiles, step, memory_us, device) / 1e6, tiles) for tiles in options)


def _microseconds(problem: Problem, tiles: Tiles, step: int, memory_us: float, device: Device) -> float:
    """docs/calibration.md names the terms."""
    costs, kind = device.costs, f"{'wide' if problem.a.is_wide else 'fp8'}.{'whole' if step == WHOLE else step}"
    cost, factors, stage = costs["hopper.decode"], costs["hopper.decode.factors"], costs[f"hopper.decode.{kind}"]
    ctas = problem.routing.likely_m_tiles(tiles.tokens) * ceil_div(problem.n, tiles.rows) * tiles.split_k
    mean = ctas / device.multiprocessors  # CTAs on an SM
    most = math.ceil(mean / getattr(costs["hopper.decode.sm_share"], str(tiles.split_k)))
    waves, tokens, height = ceil_div(most, tiles.ctas_per_sm), tiles.used_tokens(problem), tiles.tokens / 128
    multiply = tiles.rows / 64 * (stage.rows_us + stage.mma_us * height) + stage.tokens_us * height
    work = math.hypot(multiply, cost.load_us * (tiles.rows + tokens * problem.a.data.dtype.itemsize) / 128)
    latency = work + stage.alone_us * (tiles.teams(problem) == 1)
    busy = ceil_div(ceil_div(problem.k, STAGE_K), tiles.split_k) * max((mean + 2 * most) / 3 * work, waves * latency)
    busy += most * cost.group_us if problem.groups else 0
    epilogue = (cost.epilogue_us if tiles.split_k == 1 else cost.split_epilogue_us) * tokens * tiles.rows / 128**2
    fixed = cost.launch_us + most * (epilogue + cost.split_us * (tiles.split_k - 1))
    fixed += (waves - 1) * (cost.lone_wave_us if tiles.ctas_per_sm == 1 else cost.shared_wave_us)
    if most == tiles.ctas_per_sm > 1 and mean > most - 1:  # one wave fills some SMs, and leaves room on many
        fixed += cost.few_full_us * max(0, most - mean - factors.nearly_full)
    if kind == "fp8.whole":  # the one that is a close call with cuBLASLt
        fixed += most * cost.idle_tokens_us * (tiles.tokens - tokens) * tiles.rows / 128**2
    factor = factors.many_rows if problem.routing.rows > 128 else 1  # the weight is read several times
    factor *= factors.uneven if 1 < most < tiles.ctas_per_sm else 1  # CTAs may pile up on a few SMs
    factor *= factors.split_lines if problem.b.data.strides[0] % STAGE_K else 1  # each load touches two cache lines
    overlap = costs["hopper.decode.memory"].overlap
    return float(factor * (fixed + (memory_us**overlap + busy**overlap) ** (1 / overlap)))
