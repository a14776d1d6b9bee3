"""Turns the caller's tensors, of any rank and orientation, into the matrices that plans speak of."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemm_backends._engine.unpacking import as_unpacked, streams
from gemm_backends._formats.blocks import WHOLE, Block, regrid
from gemm_backends._formats.encodings import E2M1, E8M0, as_bits
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES, Stored
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._formats.views import as_matrix, views_as_matrix
from gemm_backends._spec.problem import Kind, Matrix, Operand
from gemm_backends._spec.rows import matrix_with_rows


def weight_storage(
    tensor: ScaledTensor, as_weight: bool, partner: torch.dtype | None, precision: str
) -> tuple[Stored, bool]:
    """The tensors to multiply with, and whether they are [K, N]. `as_weight`: `tensor` is [N, K], not [K, N].

    `partner` is the type of the activations' scales, or None if they stay wide. Scales that `prepare` put in a second
    form serve one kernel for FP8 tensor cores, so a product that cannot reach it takes the scales as they were.
    """
    flipped, stored, prepared = tensor._transposed == as_weight, tensor._stored, tensor._prepared
    if flipped or prepared is None:
        return stored, flipped
    if prepared.holding not in ("plain", "harmed") and (
        precision == "exact" or (prepared.holding != "rebased" and partner not in (E8M0, prepared.scale.dtype))
    ):
        return stored, flipped
    return prepared, flipped


@dataclass(frozen=True)
class Side:
    """How one operand's tensors become [rows, K] matrices."""

    operand: Operand
    flipped: bool
    row_blocks: tuple[int, int] | None  # the old and new block height, if leading axes cut blocks short
    copies: bool
    unpacks: int | None = None  # the length of a four-bit one's rows, if it is unpacked before it becomes `operand`
    repeats_global: bool = False  # stacked matrices have global scales of their own, so each row is given one

    @staticmethod
    def of_stored(stored: Stored, flipped: bool) -> "Side":
        """A first operand."""
        if stored.length is not None and not streams(stored, flipped, stored.length):
            return replace(Side.of_stored(as_unpacked(stored), flipped), unpacks=stored.length)
        side = Side.of(stored.data, stored.scale, stored.block, flipped)
        if (whole := stored.global_scale) is None:
            return side
        is_single = whole.numel() > 0 and all(
            n == 1 or step == 0 for n, step in zip(whole.shape, whole.stride(), strict=True)
        )
        repeats = not is_single and whole.dim() > 2
        rows = 1 if is_single else side.operand.data.shape[0]
        matrix = Matrix.dense(whole.dtype, (rows, 1)) if repeats else replace(Matrix.of(whole), shape=(rows, 1))
        return replace(side, operand=replace(side.operand, global_scale=matrix), repeats_global=repeats)

    @staticmethod
    def of(data: Tensor, scale: Tensor | None, block: Block, flipped: bool = False) -> "Side":
        if flipped:
            data, scale, block = data.mT, None if scale is None else scale.mT, (block[1], block[0])
        row_blocks = None
        if scale is not None and math.prod(data.shape[:-2]) > 1:
            # Stacked matrices become one tall matrix, whose blocks must end where each of them does.
            rows = max(data.shape[-2], 1)
            height = rows if block[0] == WHOLE or block[0] >= rows else math.gcd(rows, block[0])
            if height < min(block[0], rows):
                row_blocks = (block[0], height)
            block = (height, block[1])
        copies = row_blocks is not None or not all(views_as_matrix(t) for t in (data, scale) if t is not None)
        data, scale = _flatten(data, scale, row_blocks)
        operand = Operand(Matrix.of(data), None if scale is None else Matrix.of(scale), block)
        return Side(operand, flipped, row_blocks, copies)

    @staticmethod
    def of_weight(weight: Stored, flipped: bool, kind: Kind, k: int | None = None) -> "Side":
        """A grouped GEMM's keeps its leading axis, as do both sides of a batch. A prepared one is never flipped.

        A four-bit one needs the product's `k`, and a caller that heeds `unpacks`.
        """
        assert weight.length is None or k is not None
        if weight.length is not None and not streams(weight, flipped, k or 0):
            return replace(Side.of_weight(as_unpacked(weight), flipped, kind), unpacks=weight.length)
        data, scale, block = weight.data, weight.scale, weight.block
        if flipped:
            data, scale, block = data.mT, scale.mT, (block[1], block[0])
        describe = Matrix.of_stack if kind in ("grouped", "batched") else Matrix.of
        scales = Matrix.of(scale, tiled=True) if weight.holding == "tiled" else describe(scale)
        named = {name: describe(tensor) for name, tensor in weight.named.items() if name != "flag"}
        operand = Operand(describe(data), scales, block, harmed=weight.holding == "harmed", **named)
        return Side(operand, flipped, None, False)

    def with_rows(self, rows: int) -> "Side":
        """For wide activations."""
        return replace(self, operand=replace(self.operand, data=matrix_with_rows(self.operand.data, rows)))

    def global_scales(self, whole: Tensor, data: Tensor) -> Tensor:
        """A first operand's, as `operand` describes them."""
        if self.repeats_global:
            return whole.expand(*data.shape[:-1], 1).reshape(-1, 1).contiguous()
        return whole if whole.dim() == 2 else whole.as_strided((1, 1), (1, 1))

    def matrices(self, data: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.operand.scale and self.operand.scale.tiling:
            return data, scale
        if self.flipped:
            data, scale = data.mT, None if scale is None else scale.mT
        return (data, scale) if self.operand.data.stack else _flatten(data, scale, self.row_blocks)


def describe_scales(scale: Tensor, block: Block) -> Matrix:
    """Of a quantised output of any rank. They are a stack where a block could otherwise span two of its matrices."""
    count = math.prod(scale.shape[:-2])
    if block[0] == 1 or count <= 1:
        return Matrix.of(as_matrix(scale))
    return Matrix.of_stack(scale.view(count, *scale.shape[-2:]))


def example_with_rows(x: Tensor, rows: int) -> Tensor:
    """An example of a matrix that is laid out as `x`'s rows are. Just `x`, if those are no matrix."""
    if not (x.numel() and views_as_matrix(x)):
        return x
    own = Matrix.of(as_matrix(x))
    offset, length = own.alignment % MAX_ALIGNMENT_BYTES // x.itemsize, (rows + x.shape[-1]) * max(1, *own.strides)
    return x.new_empty(offset + length, device="meta").as_strided((rows, x.shape[-1]), own.strides, offset)


def shaped_as(tensor: Tensor, matrix: Matrix) -> Tensor:
    return tensor.view(matrix.stack.length, *matrix.shape) if matrix.stack else as_matrix(tensor)


def _flatten(data: Tensor, scale: Tensor | None, row_blocks: tuple[int, int] | None) -> tuple[Tensor, Tensor | None]:
    if scale is not None and row_blocks:
        scale = regrid(scale, -2, *row_blocks, data.shape[-2])
    data = as_matrix(as_bits(data)).view(E2M1) if data.dtype == E2M1 else as_matrix(data)
    return data, None if scale is None else as_matrix(scale)
