"""Tiles of the Triton kernels, chosen from the architecture's list. Planning can use them without Triton."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from gemm_backends._formats.blocks import WHOLE, ceil_div, common_size, effective_block, next_power_of_2, unit
from gemm_backends._spec.device import Device
from gemm_backends._spec.limits.schema import Tile
from gemm_backends._spec.problem import Operand, Problem
from gemm_backends._spec.scale_walk import ScaleWalk, scale_walk

Dot = Literal["float8", "float16", "bfloat16", "float32", "scaled"]  # the last is `dot_scaled`

PROMOTION_INTERVAL = 128  # FP8 tensor cores keep about 14 bits, so they are promoted to float32 this often along K
FEW_OFFSETS, MANY_OFFSETS = 32, 256  # of a grouped product, in one load
VECTOR_BYTES = 16  # Triton loads this much at once when it knows that addresses, strides and K allow it
MX_BLOCK = 32
SUM_TILE = (4, 128)  # of the kernel that adds the splits of K
MOST_SPLITS = 16
_LEAST_SPLIT_K = 512
_SPARE_BYTES = 3072  # of shared memory, for barriers and scales
_LARGE_ROWS = 256  # `gemm_large` is for more
_SHORT_OFFSETS = 2**31 - 2**16  # below this 32 bits hold every offset, with room for the steps that are loaded ahead
_SCALED_COLUMNS = 64
_MIN_DOT_K = 16
_MIN_FP8_DOT_K = 32


@dataclass(frozen=True)
class GemmTiles:
    """`limits.schema.Tile` explains the fields that it has too."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    dot: Dot
    fold: bool  # blocks are too short along K for a dot of their own, so scales multiply the operands, in float32
    swap: bool
    panels: tuple[int, int] = (1, 1)
    unroll: int = 1
    scales_ahead: bool = False
    splits: int = 1  # of K
    # For a miniature, to be compiled as its original is: a CTA takes several tiles, and offsets have 64 bits.
    loops: bool = False
    long_offsets: bool = False
    options: tuple[tuple[str, int], ...] = ()

    @property
    def panel(self) -> tuple[int, int]:
        return self.m // self.panels[0], self.n // self.panels[1]

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, **dict(self.options)}

    def count(self, problem: Problem) -> int:
        """The tiles that the product is likely to have."""
        return problem.routing.likely_m_tiles(self.m) * ceil_div(problem.n, self.n)


def gemm_tiles(problem: Problem, device: Device) -> GemmTiles:
    """Unsplit, and with registers to spare for a CTA that takes one tile after another."""
    return replace(best_tiles(problem, device, is_vectorised(problem), roomy=True), splits=1)


def best_tiles(problem: Problem, device: Device, vectorised: bool, roomy: bool = False) -> GemmTiles:
    """The first listed for this many rows that fills the card. One that can quantise the output comes before others."""
    rows, found = problem.routing.rows, []
    for entry, tile in listed_tiles(problem, device, roomy) if vectorised else ():
        if rows <= (entry.max_rows or rows) and tile.count(problem) >= entry.min_fill * device.multiprocessors:
            splits = int(entry.split_fill * device.multiprocessors / tile.count(problem))
            tile = with_splits(problem, tile, splits)
            if problem.epilogue.out_format is None or holds_out_blocks(problem, tile):
                return tile
            found.append(tile)
    return found[0] if found else _small_tiles(problem, device, vectorised)


def listed_tiles(problem: Problem, device: Device, roomy: bool = False) -> Iterator[tuple[Tile, GemmTiles]]:
    """The architecture's entries that serve the problem's arithmetic, whatever its size."""
    dot, k, fold = _arithmetic(problem, device, exact=problem.precision == "exact")
    if fold or dot == "float32" or device.facts.small_tiles:
        return
    if dot == "float16" and not device.facts.converts:  # decoding both operands in software takes many registers
        k = min(k, 64)
    for entry in device.limits.tiles[device.facts.tiles].entries:
        if entry.grouped not in (None, problem.groups is not None):
            continue
        # A weight that is converted goes first, where tensor cores can take it from registers.
        swap, options = entry.swap or problem.a.scale is None, tuple(sorted(entry.options.items()))
        tile = GemmTiles(entry.m, entry.n, min(k, entry.k), entry.warps, 0, dot, fold, swap, entry.panels, entry.unroll)
        tile = replace(tile, scales_ahead=entry.scales_ahead, options=options)
        if problem.kind == "grouped_k":
            tile = replace(tile, panels=(1, 1), unroll=1)
        if tile.k <= MX_BLOCK and scales_columns(problem, tile):  # whose addresses and values wait in registers
            tile = replace(tile, n=min(tile.n, _SCALED_COLUMNS))
        is_plain = dot == "float8" and not (roomy or problem.kind == "grouped_k" or scales_columns(problem, tile))
        if ("scaled" if dot == "scaled" else "float8" if is_plain else "other") in entry.serves:
            yield entry, with_stages(problem, tile, entry.stages, device)


def with_stages(problem: Problem, tile: GemmTiles, stages: int, device: Device) -> GemmTiles:
    """Or with as many as shared memory holds. Two stages need only one buffer."""
    stage_bytes = tile.k * tile.unroll * (tile.m * problem.a.data.dtype.itemsize + tile.n)
    # An operand that is converted passes through shared memory once more.
    spare_bytes = 0 if tile.dot in ("float8", "scaled") else 2 * tile.k * (tile.m + tile.n)
    room = (device.facts.shared_memory_kib * 1024 - spare_bytes - _SPARE_BYTES) // stage_bytes
    return replace(tile, stages=min(stages, max(2, room)))


def with_splits(problem: Problem, tile: GemmTiles, most: int) -> GemmTiles:
    """A power of two. The kernel that adds the splits knows nothing of groups."""
    if problem.kind == "grouped_k" or (problem.groups and problem.bias):
        return tile
    splits = max(1, min(most, MOST_SPLITS, problem.k // _LEAST_SPLIT_K))
    return replace(tile, splits=1 << splits.bit_length() - 1)


def _small_tiles(problem: Problem, device: Device, vectorised: bool) -> GemmTiles:
    """For loads of single elements, or arithmetic in float32, both of which take many registers."""
    dot, k, fold = _arithmetic(problem, device, exact=problem.precision == "exact")
    m = min(64, max(16, next_power_of_2(problem.routing.rows)))
    if dot == "scaled":
        return GemmTiles(m, 128, k, 8, 2, dot, fold, swap=True)
    k = min(k, 32 if device.facts.small_tiles else 64)
    swap = dot != "float32" and (m < 64 or problem.a.scale is None)
    tile = GemmTiles(m, 64, k, 4 if vectorised else 8, 0, dot, fold, swap)
    tile = with_stages(problem, tile, 3 if vectorised else 2, device)
    return with_splits(problem, tile, vectorised * device.multiprocessors // tile.count(problem))


def is_vectorised(problem: Problem) -> bool:
    return all(
        side.data.strides[1] == 1
        and side.data.alignment >= VECTOR_BYTES
        and side.data.bytes_of(side.data.strides[0]) % VECTOR_BYTES == problem.k % VECTOR_BYTES == 0
        for side in (problem.a, problem.b)
    )


def has_long_offsets(problem: Problem) -> bool:
    matrices = (each for side in (problem.a, problem.b) for each in (side.data, side.scale) if each)
    lasts = ((each.shape[0] - 1) * each.strides[0] + (each.shape[1] - 1) * each.strides[1] for each in matrices)
    return max(problem.m, problem.n, problem.k, *lasts) >= _SHORT_OFFSETS


def cuts_k(operand: Operand) -> bool:
    return scale_walk(operand, 1).block_k != WHOLE


def has_one_row_of_scales(operand: Operand) -> bool:
    return effective_block(operand.block, operand.data.shape)[0] == WHOLE


def shares_weight_scales(problem: Problem, tile: GemmTiles) -> bool:
    """Whether all the rows of each of the weight's panels have the same."""
    columns = tile.panel[1]
    if problem.epilogue.gate and (tile.panels[1] == 1 or problem.n // 2 % columns):
        return has_one_row_of_scales(problem.b)
    return scale_walk(problem.b, columns).shared


def scales_columns(problem: Problem, tile: GemmTiles) -> bool:
    """Whether each dot meets a scale for every column of a wide accumulator, which takes many registers."""
    return not tile.swap and (cuts_k(problem.a) or cuts_k(problem.b)) and not shares_weight_scales(problem, tile)


def large_gemm_tiles(problem: Problem, device: Device) -> GemmTiles | None:
    """For `gemm_large`, or None where that cannot run."""
    tile = GemmTiles(128, 128, PROMOTION_INTERVAL, 8, 3, "float8", fold=False, swap=False)
    if (
        device.facts.tensor_descriptors
        and problem.kind == "dense"
        and device.facts.shared_memory_kib * 1024 >= tile.stages * tile.k * (tile.m + tile.n) + _SPARE_BYTES
        and _arithmetic(problem, device, exact=problem.precision == "exact")[:2] == (tile.dot, tile.k)
        # A scale for each of the weight's rows at every step takes twice the registers.
        and (accumulation_mode(problem, tile, device) != "scaled" or large_weight_walk(problem, tile).shared)
        and problem.m > _LARGE_ROWS
        and ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n) > device.multiprocessors  # each needs two
        and max(problem.m, problem.n, problem.k) <= 2**31 - tile.m  # a descriptor's coordinates have 32 bits
    ):
        return tile
    return None


def large_weight_walk(problem: Problem, tile: GemmTiles) -> ScaleWalk:
    """Under a gate, each half of a tile has its own scales, and the second starts at the middle of the weight."""
    if problem.epilogue.gate is None:
        return scale_walk(problem.b, tile.n)
    walk = scale_walk(problem.b, tile.n // 2)
    return walk._replace(shared=walk.block_rows >= problem.n or (walk.shared and problem.n % tile.n == 0))


def holds_out_blocks(problem: Problem, tile: GemmTiles) -> bool:
    """Whether each block of a quantised output lies within one accumulator. A group's tiles start at any row."""
    if (form := problem.epilogue.out_format) is None:
        return False
    rows, columns = (
        SUM_TILE if tile.splits > 1 else (tile.panel[0], tile.n // 2 if problem.epilogue.gate else tile.panel[1])
    )
    return unit(form.block, (rows if problem.groups is None else 1, columns)) == form.block


def accumulation_mode(problem: Problem, tile: GemmTiles, device: Device) -> str:
    """How a K step's products join the accumulator.

    "hardware": the tensor cores apply the scales. "folded": scaled operands go into the dot. "scaled": each step's
    partial result is scaled, and added in float32. Otherwise the epilogue scales the accumulator, and partial results
    are "promoted" to float32 by the kernel or by the "compiler", or stay in the tensor cores and are "fast".
    """
    if tile.dot == "scaled":
        return "hardware"
    if tile.fold:
        return "folded"
    # Wide activations can be large, so partial results are scaled down at every step.
    if problem.a.scale is None or cuts_k(problem.a) or cuts_k(problem.b):
        return "scaled"
    if tile.dot == "float8" and problem.precision == "fast":
        return "fast"
    return "compiler" if tile.dot == "float8" and device.facts.compiler_promotes else "promoted"


def guarded_gemm_tiles(problem: Problem, device: Device) -> GemmTiles:
    """For a GEMM that almost never runs: what counts is a quick launch, and the same few compilations.

    They ask the least of the compiler too: no FP8 instruction, and the shortest pipeline.
    """
    dot, k, fold = _arithmetic(problem, device, exact=True)
    return GemmTiles(64, 64, min(k, 32), 4, 2, dot, fold, swap=False)


def longest_dot(problem: Problem, device: Device) -> int:
    """That its blocks allow, along K."""
    return _arithmetic(problem, device, exact=problem.precision == "exact")[1]


def _arithmetic(problem: Problem, device: Device, exact: bool) -> tuple[Dot, int, bool]:
    """The dot's type, its length along K, and whether scales are folded into the operands."""
    a, b = problem.a, problem.b
    spans = (effective_block(operand.block, (1, problem.k))[1] for operand in (a, b))
    k = unit((1, common_size(*spans)), (1, PROMOTION_INTERVAL))[1]
    if k < _MIN_DOT_K and a.data.dtype == torch.bfloat16 and not exact:
        return "bfloat16", 64, True
    if k < _MIN_DOT_K or a.data.dtype == torch.float32:
        return "float32", min(k, 32) if k >= _MIN_DOT_K else 32, k < _MIN_DOT_K
    if k >= _MIN_FP8_DOT_K and not exact and device.triton_multiplies(a.data.dtype, b.data.dtype):
        is_mx = k < PROMOTION_INTERVAL and a.has_e8m0_scales and b.has_e8m0_scales and problem.kind != "grouped_k"
        return ("scaled", PROMOTION_INTERVAL, False) if is_mx and device.facts.scales_mxfp8 else ("float8", k, False)
    # Both 16-bit types hold every FP8 value exactly.
    return "bfloat16" if a.data.dtype == torch.bfloat16 else "float16", k, False
