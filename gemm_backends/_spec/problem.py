"""The plain data that planning works on: a problem, and a backend's route for it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import torch

from gemm_backends._formats.blocks import Block, Shape, grid_shape, refines, round_up
from gemm_backends._formats.encodings import E2M1, E4M3, E8M0, WIDE_DTYPES, Family, element_bits
from gemm_backends._formats.format import FOUR_BIT_FORMATS, Format
from gemm_backends._formats.layouts import ScaleLayout, Tiling
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES
from gemm_backends._spec.routing import Routing

Precision = Literal["exact", "high", "fast"]
Kind = Literal["dense", "batched", "grouped", "grouped_k"]
Gate = Literal["silu", "gelu", "gelu_tanh", "gpt_oss"]
GATES: tuple[Gate, ...] = get_args(Gate)
# "gpt_oss" is (clamp(u, -LIMIT, LIMIT) + 1) * g * sigmoid(SLOPE * g), with g at most LIMIT.
GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702
RUN_MULTIPLE = 128  # of the offsets of groups along K


class Stack(NamedTuple):
    """The leading axis of a grouped product's weights, of a batch, or of their scales."""

    length: int
    stride: int


@dataclass(frozen=True)
class Matrix:
    """How a 2-D tensor lies in memory. Strides are in elements; `alignment` is its address's, in bytes, up to 16.

    Four-bit elements lie side by side along its rows, so its tensor has half the columns.
    """

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    alignment: int = MAX_ALIGNMENT_BYTES
    tiling: Tiling | None = None  # of scales in a tiled layout, whose tensor has six axes; `strides` is then unused
    stack: Stack | None = None  # of several such matrices; `alignment` then holds for each

    @staticmethod
    def of(tensor: torch.Tensor, tiled: bool = False) -> "Matrix":
        alignment = math.gcd(tensor.data_ptr(), MAX_ALIGNMENT_BYTES)
        if tiled:
            return Matrix(tensor.dtype, Tiling.of(tensor).grid, (0, 0), alignment, Tiling.of(tensor))
        return Matrix(tensor.dtype, *_last_axes(tensor), alignment).in_elements()

    @staticmethod
    def of_stack(tensor: torch.Tensor) -> "Matrix":
        stack = Stack(len(tensor), tensor.stride(0) if len(tensor) > 1 else 0)
        alignment = math.gcd(tensor.data_ptr(), stack.stride * tensor.itemsize, MAX_ALIGNMENT_BYTES)
        return Matrix(tensor.dtype, *_last_axes(tensor), alignment, stack=stack).in_elements()

    @staticmethod
    def dense(dtype: torch.dtype, shape: Shape, row_alignment: int | None = None) -> "Matrix":
        """A new row-major matrix whose rows start at multiples of `row_alignment` bytes."""
        return Matrix(dtype, shape, (round_up(shape[1], max(1, (row_alignment or 1) * 8 // element_bits(dtype))), 1))

    def in_items(self) -> "Matrix":
        """As torch counts its tensor."""
        return self._across(1, 2)

    def in_elements(self) -> "Matrix":
        """The inverse of `in_items`."""
        return self._across(2, 1)

    def _across(self, times: int, over: int) -> "Matrix":
        if self.dtype != E2M1:
            return self
        columns, stride, group_stride = (n * times // over for n in (self.shape[1], self.strides[0], self.group_stride))
        stack = self.stack and Stack(self.stack.length, group_stride)
        return replace(self, shape=(self.shape[0], columns), strides=(stride, 1), stack=stack)

    def bytes_of(self, elements: int) -> int:
        return elements * element_bits(self.dtype) // 8

    def stacked(self, length: int | None) -> "Matrix":
        """A new stack of such matrices, one after another; this one alone for None."""
        if length is None:
            return self
        stack = Stack(length, self.shape[0] * max(self.strides[0], self.shape[1]))
        return replace(self, stack=stack, alignment=math.gcd(self.alignment, self.bytes_of(stack.stride)))

    @property
    def groups(self) -> int | None:
        return self.stack.length if self.stack else None

    @property
    def group_stride(self) -> int:
        return self.stack.stride if self.stack else 0

    @property
    def bytes(self) -> int:
        return self.bytes_of((self.groups or 1) * self.shape[0] * self.shape[1])

    def allocate(self, device: torch.device) -> torch.Tensor:
        own = self.in_items()
        shape, strides = own.tiling or (own.shape, own.strides)
        if own.stack:
            shape, strides = (own.stack.length, *shape), (own.stack.stride, *strides)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=device)


def _last_axes(tensor: torch.Tensor) -> tuple[Shape, Shape]:
    """Their lengths and strides. Torch leaves the stride of a one-element axis arbitrary."""
    rows, columns = tensor.shape[-2:]
    return (rows, columns), (tensor.stride(-2) if rows > 1 else columns, tensor.stride(-1) if columns > 1 else 1)


@dataclass(frozen=True)
class Operand:
    """One side of the product, seen as [rows, K]. `scale` is None for wide activations.

    `data` and `scale` of a prepared weight may be larger than the problem needs; the surplus data are zeros.
    """

    data: Matrix
    scale: Matrix | None
    block: Block
    norms: Matrix | None = None  # of a re-based weight, in one row. See `rebased`
    # Set if that may be overwritten in place. A launch in a captured graph goes on taking it for re-based, so when new
    # values cannot be, their codes stay as given, its one-byte `flag` is set, and its `scale` and `norms` become NaN.
    given_scale: Matrix | None = None
    harmed: bool = False  # re-basing this weight is known to flag every row
    global_scale: Matrix | None = None  # NVFP4's, in float32: [1, 1], or one for each row
    row_scale: Matrix | None = None  # E8M0 bytes, under which each row of this MXFP4 weight is exact in e4m3

    @property
    def is_packed(self) -> bool:
        return self.data.dtype == E2M1

    @property
    def four_bit_format(self) -> str | None:
        """Its name, if it has one."""
        form = self.scale and Format(self.data.dtype, self.block, self.scale.dtype)
        return next((name for name, own in FOUR_BIT_FORMATS.items() if own == form), None)

    @property
    def is_wide(self) -> bool:
        return self.data.dtype in WIDE_DTYPES

    @property
    def has_e8m0_scales(self) -> bool:
        return self.scale is not None and self.scale.dtype == E8M0

    @staticmethod
    def dense(shape: Shape, form: Format, groups: int | None = None) -> "Operand":
        data, scale = Matrix.dense(form.dtype, shape), Matrix.dense(form.scale_dtype, grid_shape(shape, form.block))
        whole = Matrix.dense(torch.float32, (1, 1)).stacked(groups) if form.has_global_scale else None
        return Operand(data.stacked(groups), scale.stacked(groups), form.block, global_scale=whole)


@dataclass(frozen=True)
class Epilogue:
    """`out = gain * accumulator + bias[1, n]`, added to what `out` holds if `accumulate`, and rounded once.

    With a `gate`, `out` is [m, n / 2]: that function of the first half of those columns, times the second half. With
    an `out_format`, `out` holds codes, quantised from the float32 values, and the kernel also writes `out_scale`.
    A `Route` says which parts its kernel fuses, and the executor does the rest.
    """

    bias: Matrix | None = None
    accumulate: bool = False
    gain: float = 1.0  # other than 1 only for a route that names a `family`
    gate: Gate | None = None
    out_format: Format | None = None
    # Set with `out_format`. If it is a stack, the rows are those of as many equal matrices, and no kernel fuses it.
    out_scale: Matrix | None = None


@dataclass(frozen=True)
class Problem:
    """`out[m, n] = epilogue(a[m, k] @ b[n, k].T)`.

    If its `kind` is "grouped", `b` is a stack: `offsets` on the device say which rows meet which matrix, and the other
    rows are zeros. Its bias is [groups, n], and no kernel accumulates. If `gathers`, `a` has any number of rows, and
    the GEMM's row i is its row `rows[i]`, for int32 `rows` on the device that are all in range.

    If it is "batched", both operands, their scales and `out` are stacks of one length, and share the bias.

    If it is "grouped_k", `out` is a stack: each matrix sums a run of K that ends at its offset, and is zeros if that is
    empty. The offsets are multiples of 128 that do not decrease, and no block of scales straddles one.
    """

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out: Matrix
    epilogue: Epilogue = Epilogue()
    precision: Precision = "high"
    kind: Kind = "dense"
    gathers: bool = False

    @property
    def bias(self) -> Matrix | None:
        return self.epilogue.bias

    @property
    def accumulate(self) -> bool:
        return self.epilogue.accumulate

    @property
    def gain(self) -> float:
        return self.epilogue.gain

    def with_epilogue(self, **changes: Any) -> "Problem":
        return replace(self, epilogue=replace(self.epilogue, **changes))

    @property
    def groups(self) -> int | None:
        return self.b.data.groups if self.kind == "grouped" else None

    @property
    def keywords(self) -> tuple[str, ...]:
        """The names of its tensors beyond a kernel's six."""
        of_weight = ("norms",) * bool(self.b.norms) + ("flag", "given_scale") * bool(self.b.given_scale)
        of_weight += ("row_scale",) * bool(self.b.row_scale)
        own = ("rows",) * self.gathers + ("out_scale",) * bool(self.epilogue.out_scale)
        return ("offsets",) * (self.kind in ("grouped", "grouped_k")) + own + of_weight + self.global_scales

    @property
    def global_scales(self) -> tuple[str, ...]:
        """The keywords that bring them."""
        return ("a_global_scale",) * bool(self.a.global_scale) + ("global_scale",) * bool(self.b.global_scale)

    @property
    def is_packed(self) -> bool:
        return self.a.is_packed or self.b.is_packed

    @cached_property
    def routing(self) -> Routing:
        return Routing(self.m, self.groups or 1)

    def most_m_tiles(self, height: int) -> int:
        """That a launch must allow for. The rows past the last offset are one more group."""
        return Routing(self.m, (self.groups or 0) + 1).most_m_tiles(height)

    @cached_property
    def operand_bytes(self) -> int:
        """Of the data that the product is likely to read."""
        return self.a.data.bytes + self.b.data.bytes // (self.groups or 1) * self.routing.busy

    @property
    def size(self) -> str:
        if self.kind == "batched":
            return f"M x N x K = {self.m} x {self.n} x {self.k}, in a batch of {self.out.groups},"
        count, along = (self.out.groups, " along K") if self.kind == "grouped_k" else (self.groups, "")
        groups = "" if count is None else f", in {count} group{'s' * (count != 1)}{along},"
        return f"M x N x K = {self.m} x {self.n} x {self.k}{groups}"

    @staticmethod
    def nominal(a: Format, b: Format, *, groups: int | None = None) -> "Problem":
        """A large product that needs no padding."""
        size = 4096
        operands = Operand.dense((size, size), a), Operand.dense((size, size), b, groups)
        out = Matrix.dense(torch.bfloat16, (size, size))
        return Problem(size, size, size, *operands, out, kind="dense" if groups is None else "grouped")


@dataclass(frozen=True)
class ScaleFormat:
    """The scales that a route reads. Coarser blocks are repeated, and E8M0 is converted to float32, to fit it."""

    block: Block
    dtype: torch.dtype
    layout: ScaleLayout

    def fits(self, operand: Operand, shape: Shape) -> bool:
        """Whether the scales of an operand of `shape` can be brought to this format exactly."""
        return (
            operand.scale is not None
            and self.dtype in (operand.scale.dtype, E4M3 if operand.global_scale else torch.float32)
            and refines(self.block, operand.block, shape)
        )

    def matrix(self, shape: Shape) -> Matrix:
        """New scales for data of `shape`."""
        grid = grid_shape(shape, self.block)
        tiling = self.layout.tiling(grid)
        strides = (0, 0) if tiling else self.layout.strides(grid)
        return Matrix(self.dtype, self.layout.shape(grid), strides, tiling=tiling)


@dataclass(frozen=True)
class Route:
    """One way for a backend to run a problem, and what it needs. The defaults ask for nothing.

    The planner adds whatever padding, copies and epilogue steps bring the problem to these terms.
    """

    name: str
    seconds: float  # predicted, without those steps
    multiples: tuple[int, int, int] = (1, 1, 1)  # of m, n and k
    # When set: rows are contiguous, and addresses and the distance between rows are multiples of this many bytes.
    # A stack's matrices are then rows of one tall matrix, of up to 2^30 rows with any gaps.
    operand_alignment: int | None = None
    out_alignment: int | None = None  # the same for the output and the bias
    max_stride_bytes: int | None = None
    a_scales: ScaleFormat | None = None
    b_scales: ScaleFormat | None = None
    # Pairs of an output type and the bias types that the kernel can add to it.
    outputs: tuple[tuple[torch.dtype, tuple[torch.dtype, ...]], ...] = tuple((t, ()) for t in WIDE_DTYPES)
    accumulates: tuple[torch.dtype, ...] = ()  # the output types that it can add to, rounding once
    # The kernel reads only the addresses of its tensors, so it may be given any view that starts at the same place.
    by_address: bool = False
    dense: bool = False  # the operands and the output have no gaps between their rows
    # The encodings that it reads. The other family's codes are converted, and the problem's `gain` makes up for it.
    family: Family | None = None
    # Set if the kernel has never been seen to work on this architecture: a name for what must pass a known-answer
    # check before its first use. The backend's routes with one name share one check.
    untried: str | None = None
    choice: tuple[int, ...] = ()  # one of the backend's `choices` for this route, set by tuning; empty for its default
    planned_rows: int = 0  # set for a backend with `bind_rows`: the M that the route was offered for. See `rows`
    adapts: bool = False  # it is as quick on a weight that `prepare` laid out for another route
    rebases: bool = False  # `prepare` can do the weight's share of its work. See `rebased`.
    quantises: bool = False  # in place of MXFP8 activations, the kernel also takes the wide ones that they come from
    takes: tuple[str, ...] = ()  # those of a problem's `keywords` that its kernel accepts and heeds
    withheld: str | None = None  # why it runs only when its backend is named, or the tuning file names it
    # The kernel in front may let it start early (programmatic dependent launch): it waits before it reads anything.
    starts_early: bool = False
    # What its kernel fuses, for this problem. The executor does the rest, which the problem given to `bind` then lacks.
    gates: bool = False
    quantises_out: bool = False  # after any gate, and so only if it also `gates` a problem that has one
    gathers: bool = False
    group_biases: bool = False  # the bias types in `outputs` hold for a grouped GEMM too
