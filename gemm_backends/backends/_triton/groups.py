"""How a CTA of a grouped GEMM finds its rows. `_hopper/groups.cuh` has the same rule.

The grid holds the most M-tiles that any offsets can make, and each CTA finds its own with a scan. Every CTA checks all
the offsets, so all agree on whether to write NaN instead, with no launch or flag for it.
"""

import triton
import triton.language as tl


@triton.jit
def find_group(
    tile: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    across: tl.tensor,
    HEIGHT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, that group's first and end rows, and the tile's place among the group's tiles.

    Each group is cut, from its own first row, into M-tiles of HEIGHT rows with `across` tiles each. The rows past the
    last offset are group `groups`, and a tile that is left over gets a place beyond theirs. If an offset is negative,
    decreases or passes `m`, all the rows are group `groups + 1`.
    """
    m_tile = tile // across
    group, first_tile = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for base in range(0, groups, CHUNK):
        index = base + tl.arange(0, CHUNK)
        starts = tl.load(ends + index - 1, (index > 0) & (index < groups), other=0)
        stops = tl.load(ends + index, index < groups, other=0)
        next_tiles = first_tile + tl.cumsum(tl.where(stops > starts, (stops - starts - 1) // HEIGHT + 1, 0))
        passed = (next_tiles <= m_tile) & (index < groups) & (group == base)
        bad = (index < groups) & ((stops < starts) | (stops > m))
        # Reductions of 32 bits, whose results ptxas knows to be the same in all of a warp. Otherwise it slows the MMAs.
        first_tile = tl.max(tl.where(passed, next_tiles, first_tile))
        group = tl.max(tl.where(bad, groups + 1, tl.where(passed, index + 1, group)))
    first_tile = tl.where(group > groups, 0, first_tile)
    start = tl.load(ends + group - 1, (group > 0) & (group <= groups), other=0)
    end = tl.where(group < groups, tl.load(ends + group, group < groups), m)
    return group, start, end, tile - first_tile * across


@triton.jit
def in_group(acc: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Zeros for the rows past the last offset, whatever their scales, and NaN for those of bad offsets."""
    return tl.where(group < groups, acc, tl.where(group == groups, 0.0, float("nan")))
