"""The tiles that `tune` tries, and the numbers that stand for one in a tuning file."""

from collections.abc import Iterator
from dataclasses import replace

from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.problem import Problem
from gemm_backends.backends._triton import tiles
from gemm_backends.backends._triton.tiles import GemmTiles

_MOST_CTAS = 4  # for each SM, that splitting K may bring
_FEW_ROWS, _HEIGHT_RATIO = 128, 4


def numbers(tile: GemmTiles) -> tuple[int, ...]:
    """The compiler's options come last, in the order of their names."""
    shape = (tile.m, tile.n, tile.k, tile.warps, tile.stages, tile.splits, tile.unroll, *tile.panels)
    return (*shape, int(tile.swap), int(tile.scales_ahead), *(value for _, value in tile.options))


def alternatives(problem: Problem, default: GemmTiles, device: Device) -> dict[tuple[int, ...], GemmTiles]:
    """By their `numbers`, with the default first."""
    found = (default, *_near(problem, default, device), *_of_like_height(problem, device))
    quantises = problem.epilogue.out_format is not None
    return {numbers(tile): tile for tile in found if not quantises or tiles.holds_out_blocks(problem, tile)}


def listed(problem: Problem, device: Device) -> dict[tuple[int, ...], GemmTiles]:
    """Those that a product with these operands can take at some size, or under a gate."""
    found = (tile for roomy in (False, True) for _, tile in tiles.listed_tiles(problem, device, roomy))
    return {numbers(tile): tile for tile in found if problem.epilogue.out_format is None}


def chosen(choice: tuple[int, ...], problem: Problem, default: GemmTiles, device: Device) -> GemmTiles:
    if not choice:
        return default
    if tile := alternatives(problem, default, device).get(choice) or listed(problem, device).get(choice):
        return tile
    raise UnsupportedError(f"it has no tile {choice} for this product")


def _near(problem: Problem, tile: GemmTiles, device: Device) -> Iterator[GemmTiles]:
    """With one thing changed."""
    yield from _splits(problem, tile, device)
    for stages in (max(1, tile.stages - 1), tile.stages + 1):
        yield tiles.with_stages(problem, tile, stages, device)
    options = dict(tile.options)
    for name, values in device.limits.tiles[device.facts.tiles].tuned_options.items():
        yield from (replace(tile, options=tuple(sorted((options | {name: value}).items()))) for value in values)


def _of_like_height(problem: Problem, device: Device) -> Iterator[GemmTiles]:
    """Whatever sizes they are listed for."""
    rows = max(16, problem.routing.rows)
    for _, tile in tiles.listed_tiles(problem, device):
        if min(rows, _FEW_ROWS) < tile.m * _HEIGHT_RATIO and tile.m <= rows * _HEIGHT_RATIO:
            yield from _splits(problem, tile, device)


def _splits(problem: Problem, tile: GemmTiles, device: Device) -> Iterator[GemmTiles]:
    """They share one compiled GEMM."""
    most = max(1, _MOST_CTAS * device.multiprocessors // tile.count(problem))
    for power in range(min(most, tiles.MOST_SPLITS).bit_length()):
        yield tiles.with_splits(problem, tile, 1 << power)
