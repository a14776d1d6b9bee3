"""The device function by which a program of a grouped product finds its rows. cuda/groups.cuh has the same rule."""

import triton
import triton.language as tl


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def find_group(
    ends: tl.tensor, groups: tl.tensor, m: tl.tensor, across: tl.tensor, HEIGHT: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's group, that group's first and end rows, and the program's place among the group's tiles.

    Each group is cut into bands of HEIGHT rows, with `across` tiles each. The rows past the last offset are group
    `groups`, and a program that is left over gets a place beyond theirs. An offset counts as the largest so far,
    within 0 to `m`.
    """
    band, limit = tl.program_id(0) // across, tl.minimum(m, 2**31 - 1).to(tl.int32)
    group, start, first_band = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for base in range(0, groups, CHUNK):
        index = base + tl.arange(0, CHUNK)
        previous = tl.minimum(tl.load(ends + index - 1, (index > 0) & (index < groups), other=0), limit)
        starts = tl.maximum(tl.associative_scan(previous, 0, _larger), start)
        stops = tl.maximum(tl.minimum(tl.load(ends + index, index < groups, other=0), limit), starts)
        next_bands = first_band + tl.cumsum(tl.where(stops > starts, (stops - starts - 1) // HEIGHT + 1, 0))
        passed = (next_bands <= band) & (index < groups) & (group == base)
        start, first_band = tl.max(tl.where(passed, stops, start)), tl.max(tl.where(passed, next_bands, first_band))
        group += tl.sum(passed.to(tl.int32))
    end = tl.where(group < groups, tl.minimum(tl.load(ends + group, group < groups), limit), m)
    return group, start, end, tl.program_id(0) - first_band * across
