"""The ranges of row counts that share a plan, and a problem at another row count."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from gemm_backends._formats.blocks import WHOLE, ceil_div, next_power_of_2, round_up
from gemm_backends._spec.problem import Matrix, Operand, Problem

ALIGNED_ROWS = 16  # the libraries take multiples of this as they are, and may need other counts padded
_FEW_ROWS = 256  # below this it shows that cuBLASLt also takes multiples of 4
_MOST_ROWS = 2**20  # above this every count has a plan of its own
_NO_COUNT = 2**62  # which no stride can equal, as a broadcast one would equal 0


def range_top(rows: int) -> int:
    """A range is up to a quarter as long as its counts. Up to 8192 rows it lies within one row of 128-row tiles."""
    if rows <= ALIGNED_ROWS or rows > _MOST_ROWS:
        return next_power_of_2(rows) if 0 < rows <= ALIGNED_ROWS else rows
    octave = next_power_of_2(rows)
    longest = 32 if rows <= 320 else 64 if rows <= 1024 else 128
    return round_up(rows, max(ALIGNED_ROWS, min(octave // 8, longest), octave // 64))


def planned_rows(rows: int) -> int:
    """The count whose plan `rows` takes: the largest in its range that is as well aligned, and no better."""
    top = range_top(rows)
    if rows == top or rows % ALIGNED_ROWS == 0:
        return top
    return top - 4 if rows % 4 == 0 and rows < _FEW_ROWS else top - 1


def planned_counts(span: range) -> list[int]:
    """Those of a range, the largest first."""
    return sorted({planned_rows(rows) for rows in span[-ALIGNED_ROWS:]}, reverse=True)


def ranges(most: int) -> Iterator[range]:
    """Those of 1 to `most` rows, the last cut short. Above the last shared plan, all are one range."""
    first = 1
    while first <= most:
        last = min(range_top(first), most) if first <= _MOST_ROWS else most
        yield range(first, last + 1)
        first = last + 1


def has_ranges(problem: Problem) -> bool:
    scales = problem.epilogue.out_scale
    return problem.kind in ("dense", "grouped") and not (scales and scales.stack) and problem.m > 0


def with_rows(problem: Problem, m: int) -> Problem:
    """For one that `has_ranges`. If it gathers, `a` grows in proportion."""
    a, late = problem.a, problem.epilogue
    rows = a.data.shape[0] * m // problem.m if problem.gathers else m
    whole = (
        a.global_scale
        if a.global_scale is None or a.global_scale.shape[0] == 1
        else matrix_with_rows(a.global_scale, rows)
    )
    a = Operand(
        matrix_with_rows(a.data, rows),
        a.scale and matrix_with_rows(a.scale, rows, a.block[0]),
        a.block,
        global_scale=whole,
    )
    if late.out_scale and late.out_format:
        late = replace(late, out_scale=matrix_with_rows(late.out_scale, m, late.out_format.block[0]))
    return replace(problem, m=m, a=a, out=matrix_with_rows(problem.out, m), epilogue=late)


def without_rows(problem: Problem) -> object:
    """Equal for problems that `with_rows` turns into each other."""
    return with_rows(problem, _NO_COUNT), Fraction(problem.a.data.shape[0], problem.m)


def matrix_with_rows(matrix: Matrix, rows: int, block_rows: int = 1) -> Matrix:
    """With a row for each block of `rows`. One that is dense down its columns stays so."""
    (old, columns), strides = matrix.shape, matrix.strides
    new = 1 if block_rows == WHOLE else ceil_div(rows, block_rows)
    strides = (1, new) if columns > 1 and strides == (1, old) else strides
    return Matrix(matrix.dtype, (new, columns), strides, matrix.alignment)
