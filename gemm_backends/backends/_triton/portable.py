"""One use of the portable GEMM: how it is bound, and its known-answer check on a miniature of the problem."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from gemm_backends._casts.miniature import length_like, traits
from gemm_backends._formats.blocks import Block, Shape, effective_block, grid_shape, round_up
from gemm_backends._formats.encodings import dtype_name
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES
from gemm_backends._runtime.first_use import Check
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import RUN_MULTIPLE, Matrix, Operand, Problem, Stack
from gemm_backends._spec.rebased import norm_count
from gemm_backends.backends._answers import layout_of, mistake_in
from gemm_backends.backends._triton import packed_tiles, rebasing, tiles
from gemm_backends.backends._triton.tiles import FEW_OFFSETS, GemmTiles


@dataclass(frozen=True)
class Portable:
    problem: Problem
    tile: GemmTiles
    large: bool = False
    flags: int = 0  # how many it is given, or a number with the same traits, if it runs only when one is set
    flags_rows: bool = False  # there is one for each row
    redo: GemmTiles | None = None  # if set it is re-based first, and these are for the rows which that would harm

    @property
    def product(self) -> Problem:
        """What `tile` is for."""
        return rebasing.rowwise(self.problem) if self.redo else self.problem

    @property
    def holds_out_blocks(self) -> bool:
        return all(tiles.holds_out_blocks(self.problem, tile) for tile in (self.tile, self.redo) if tile)

    def parts(self) -> tuple["Portable", ...]:
        """Each has a check of its own."""
        return (self, self._redoing()) if self.redo else (self,)

    def _redoing(self) -> "Portable":
        assert self.redo is not None
        return Portable(self.problem, self.redo, flags=self.problem.m, flags_rows=True)

    def bind(self, device: Device) -> Callable[..., None]:
        if self.redo:
            multiply, redo = (each.bind(device) for each in (Portable(self.product, self.tile), self._redoing()))
            return rebasing.bind(self.problem, multiply, redo, device)
        if self.problem.kind == "grouped_k":
            from gemm_backends.backends._triton import gemm_grouped_k

            return gemm_grouped_k.bind(self.problem, self.tile, device)
        if self.problem.b.is_packed:
            from gemm_backends.backends._triton import gemm_packed

            return gemm_packed.bind(self.problem, self.tile, device)
        if self.large:
            from gemm_backends.backends._triton import gemm_large

            return gemm_large.bind(self.problem, self.tile, device)
        if self.tile.splits > 1:
            from gemm_backends.backends._triton import split_k

            return split_k.bind(self.problem, self.tile, device)
        from gemm_backends.backends._triton import gemm

        return gemm.bind(self.problem, self.tile, device, self.flags_rows)

    def check(self, description: Device, device: torch.device) -> Check:
        small, tile = self.miniature(), self.tile
        loops, long_offsets = (
            not packed_tiles.fits(self.problem, tile, description),
            tiles.has_long_offsets(self.product),
        )
        small = replace(small, tile=replace(tile, loops=loops, long_offsets=long_offsets))
        types = " x ".join(dtype_name(side.data.dtype) for side in (self.problem.a, self.problem.b))
        title = f"{types} in {tile.dot} tiles of {tile.m} x {tile.n} x {tile.k}, {tile.stages} stages"
        by_type = tile.dot in ("float8", "scaled") or self.problem.is_packed
        kind = (replace(tile, splits=1), self.large, self.redo is None, types if by_type else None)
        return Check(title, small, kind, functools.partial(small._mistake, description, device))

    def miniature(self) -> "Portable":
        """The same compiled kernel, on two tiles each way, with more steps in each split of K than it has stages."""
        given, tile = self.problem, self.tile
        a_block, b_block = (effective_block(side.block, side.data.shape) for side in (given.a, given.b))
        if given.is_packed:  # whose kernel treats a single block along K as it does many
            a_block, b_block = (a_block[0], given.a.block[1]), given.b.block
        m, n = length_like(given.m, max(tile.m, a_block[0])), length_like(given.n, max(tile.n, b_block[0]))
        runs = given.out.groups and length_like(given.out.groups, 1)
        k = length_like(
            given.k,
            max(
                tile.k * tile.unroll * tile.stages * tile.splits,
                a_block[1],
                b_block[1],
                2 * RUN_MULTIPLE if runs else 0,
            ),
        )
        if given.is_packed:  # whose kernel is given the count of bytes
            k = 2 * length_like(given.k // 2, k // 2)
        if (given.epilogue.out_scale or given.out).shape[1] == 1:  # with those strides, two columns would overlap
            n = given.n
        elif given.epilogue.gate:
            n = round_up(n, tile.n) if given.n % tile.n == 0 else _even_like(n, tile.n)
        groups = given.groups and length_like(given.groups, 1 if given.groups <= FEW_OFFSETS else FEW_OFFSETS)

        def operand(side: Operand, shape: Shape, block: Block) -> Operand:
            scale = side.scale and _resized(side.scale, grid_shape(shape, block), groups)
            whole = side.global_scale
            whole = whole and _resized(whole, (shape[0] if whole.shape[0] > 1 else 1, 1), groups)
            return Operand(_resized(side.data, shape, groups), scale, block, global_scale=whole)

        a_rows = length_like(given.a.data.shape[0], max(tile.m, a_block[0])) if given.gathers else m
        a, b = operand(given.a, (a_rows, k), a_block), operand(given.b, (n, k), b_block)
        if given.b.norms and self.redo:
            b = replace(b, norms=Matrix.dense(torch.bfloat16, (1, round_up(norm_count(k), 16))).stacked(groups))
        out = _resized(given.out, (m, n // 2 if given.epilogue.gate else n), runs)
        form, scales, bias = given.epilogue.out_format, given.epilogue.out_scale, given.bias
        scales = form and scales and _resized(scales, grid_shape(out.shape, form.block))
        given = given.with_epilogue(bias=bias and _resized(bias, (groups or 1, n)), out_scale=scales)
        flags = m if self.flags_rows else self.flags and length_like(self.flags, 1)
        return replace(self, problem=replace(given, m=m, n=n, k=k, a=a, b=b, out=out), flags=flags)

    def _mistake(self, description: Device, device: torch.device) -> str | None:
        flags = [torch.ones(self.flags, dtype=torch.uint8, device=device)] if self.flags else []
        kernel, own = self.bind(description), {}
        if self.redo and (norms := self.problem.b.norms):  # of zero, so that no row is flagged
            own["norms"] = norms.allocate(device).zero_()
        return mistake_in(lambda *tensors, **named: kernel(*tensors, *flags, **own, **named), self.problem, device)


def _even_like(length: int, tile: int) -> int:
    """With the same traits, and no multiple of `tile`."""
    if length % 2:
        return next(each for each in (length + 1, length + 3) if traits(each) == traits(length))
    return length if length % tile else length + 16


def _resized(matrix: Matrix, shape: Shape, groups: int | None = None) -> Matrix:
    shape, matrix = replace(matrix, shape=shape).in_items().shape, matrix.in_items()
    layout = layout_of(matrix.in_elements())
    leading = [groups] if matrix.stack and groups else []
    *outer, row, column = layout.resized((*leading, *shape)).strides
    # A stack's alignment counts its stride too, which Triton notes apart.
    aligned = matrix.alignment == math.gcd(matrix.group_stride * matrix.dtype.itemsize, MAX_ALIGNMENT_BYTES)
    alignment = MAX_ALIGNMENT_BYTES if aligned else matrix.dtype.itemsize
    return Matrix(
        matrix.dtype, shape, (row, column), alignment, stack=Stack(*leading, *outer) if leading else None
    ).in_elements()
