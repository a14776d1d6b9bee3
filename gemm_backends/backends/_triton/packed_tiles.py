"""Tiles and arithmetic of the portable GEMM for a four-bit weight. Planning can use them without Triton."""

import torch

from gemm_backends._formats.blocks import WHOLE, ceil_div
from gemm_backends._formats.encodings import ENCODINGS
from gemm_backends._formats.format import FORMATS
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Operand, Problem
from gemm_backends.backends._triton.tiles import Dot, GemmTiles

_SPARE_BYTES = 8192  # of shared memory, for barriers and scales


def folds_scales(operand: Operand) -> bool:
    """Whether its block scales multiply its elements, and not the accumulator."""
    return operand.is_packed or bool(operand.scale and operand.block[1] != WHOLE)


def terms(problem: Problem, dot: Dot) -> int:
    """How many numbers of the dot's type stand for each activation. Two of BF16 keep 16 bits, and three all 24."""
    a = problem.a
    if a.data.dtype == torch.float32 or (folds_scales(a) and a.scale and a.scale.dtype == torch.float32):
        return 3 if problem.precision == "exact" or a.is_wide else 2
    return 2 if a.data.dtype == torch.float16 and dot == "bfloat16" else 1


def widening_tiles(problem: Problem, device: Device) -> GemmTiles:
    in_float16 = problem.a.data.dtype == torch.float16 and problem.b.global_scale is not None
    dot: Dot = "float16" if in_float16 else "bfloat16"
    rows, count = problem.routing.rows, terms(problem, dot)
    if device.facts.small_tiles:
        m, n, k, warps = 16 if rows <= 16 else 64, 64, 32, 4
    elif rows <= 32:
        m, n, k, warps = 16 if rows <= 16 else 32, 64, 128, 4
    elif rows <= 256 or count > 1:
        m, n, k, warps = 64, 64, 64, 4
    else:
        m, n, k, warps = 128, 128, device.limits.tiles[device.facts.tiles].four_bit_k, 8
    converted_bytes = k * (m * count + n) * 4  # which pass through shared memory once more
    return GemmTiles(m, n, k, warps, _stages(problem, (m, n, k), converted_bytes, device), dot, fold=True, swap=True)


def scaled_tiles(problem: Problem, device: Device) -> GemmTiles | None:
    """For `dot_scaled`, or None unless the tensor cores take these two formats as they are."""
    name, a = problem.b.four_bit_format, problem.a
    is_mxfp8 = a.data.dtype in ENCODINGS and not ENCODINGS[a.data.dtype].fnuz and a.block == FORMATS["mxfp8"].block
    mixes = name == "mxfp4" and is_mxfp8 and a.has_e8m0_scales
    if name not in device.facts.four_bit or problem.precision == "exact" or not (mixes or a.four_bit_format == name):
        return None
    if name == "nvfp4" and not device.architecture.startswith("sm_"):  # Triton's AMD compiler has only E8M0 scales
        return None
    m, n, k = 128 if problem.routing.rows > 32 else 32, 128, 128
    warps = device.limits.tiles[device.facts.tiles].four_bit_warps if m == 128 else 4
    return GemmTiles(m, n, k, warps, _stages(problem, (m, n, k), m * n, device), "scaled", fold=False, swap=True)


def fits(problem: Problem, tile: GemmTiles, device: Device) -> bool:
    """Whether the device can launch a CTA for each tile."""
    return problem.most_m_tiles(tile.m) * ceil_div(problem.n, tile.n) * tile.warps <= device.facts.max_grid_warps


def _stages(problem: Problem, tile: tuple[int, int, int], other_bytes: int, device: Device) -> int:
    m, n, k = tile
    stage_bytes = k * (m * problem.a.data.dtype.itemsize + n)
    return max(1, min(4, (device.facts.shared_memory_kib * 1024 - other_bytes - _SPARE_BYTES) // stage_bytes))
