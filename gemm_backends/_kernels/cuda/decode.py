"""Compiles decode.cu for a problem, and describes the problem to it."""

import functools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from gemm_backends import _nvrtc
from gemm_backends._blocks import WHOLE, ceil_div
from gemm_backends._kernels.cuda.decode_tiles import MIN_DIRECT_TOKENS, STAGE_K, Tiles, is_direct, scale_step
from gemm_backends._kernels.tiles import scale_walk
from gemm_backends._problem import Operand, Problem

if TYPE_CHECKING:
    from gemm_backends import _native

PTX_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.bfloat16: "bf16", torch.float16: "f16"}
_WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)  # as numbers.cuh counts them
_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # of a multiprocessor, and for each block on it
_MAX_STAGES = 12


@dataclass(frozen=True)
class Variant:
    """All that a compilation depends on."""

    tokens: int
    rows: int
    blocks: int
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    step: int
    x_packed: bool
    w_packed: bool
    direct: bool  # wide products may go straight into the sums: the weight's scales are constant, or fold into it

    @staticmethod
    def of(problem: Problem, tiles: Tiles) -> "Variant":
        a, b, step = problem.a, problem.b, scale_step(problem)
        assert step is not None  # or no route was offered
        x_packed, w_packed = (_is_packed(side, problem.k) for side in (a, b))
        direct = is_direct(problem) and tiles.tokens >= MIN_DIRECT_TOKENS
        return Variant(*tiles[:3], a.data.dtype, b.data.dtype, step, x_packed, w_packed, direct)

    @property
    def wide(self) -> bool:
        return self.x_dtype.itemsize > 1

    @property
    def pieces(self) -> tuple[int, int]:
        """The tokens in a piece of a stage, and how many pieces are under way at once: what the registers allow."""
        if self.direct:  # pieces are then for rare scales only
            return 32, 2
        if self.tokens <= 32:
            return self.tokens, 4 if self.tokens <= 16 and self.rows == 64 else 2
        if (self.tokens, self.rows) == (128, 64):
            return 64, 3
        return 32 if self.tokens == 64 and self.wide else 64, 2

    @property
    def threads(self) -> int:
        return 2 * self.rows + 128

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES // self.blocks - _RESERVED_BYTES

    @property
    def stages(self) -> int:
        scale_bytes = 4 * (self.rows + self.tokens)
        each = STAGE_K * (self.rows + self.tokens * self.x_dtype.itemsize) + 20
        each += 0 if self.step == WHOLE else scale_bytes * STAGE_K // self.step
        return min(_MAX_STAGES, (self.shared_bytes - 3 * scale_bytes) // each)

    def source(self) -> str:
        wide, step = self.wide, STAGE_K if self.step == WHOLE else self.step
        constants = {
            "TOKENS": self.tokens,
            "GROUPS": self.rows // 64,
            "BLOCKS": self.blocks,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "ALONG_K": self.step != WHOLE,
            "SCALE_STEP": step,
            "CHUNK": min(step, 64 if wide else STAGE_K),
            "WIDTH": self.pieces[0],
            "DEPTH": self.pieces[1],
            "DIRECT": self.direct,
            "X_WIDE": wide,
            "X_TYPE": _WIDE_TYPES.index(self.x_dtype) if wide else 0,
            "W_E5M2": self.w_dtype == torch.float8_e5m2,
            "X_PACKED": self.x_packed,
            "W_PACKED": self.w_packed,
        }
        headers, kernel = (
            "".join(Path(__file__).with_name(name).read_text() for name in names)
            for names in (("hopper.cuh", "numbers.cuh"), ("decode.cu",))
        )
        defines = "".join(f"#define {name} {int(value)}\n" for name, value in constants.items())
        return defines + headers + "".join(map(self._mma, sorted({self.pieces[0], self.tokens}))) + kernel

    def _mma(self, tokens: int) -> str:
        """`sums = weights @ tokens`, or `+=` if `add`. Each register must be named in the instruction's text."""
        count, x = tokens // 2, PTX_TYPES[self.x_dtype]
        if self.wide:
            shape, parameter, tail = f"k16.f32.{x}.{x}", "const u32 (&w)[4]", ", 0"
            inputs = [f'"r"(w[{i}])' for i in range(4)]
            weights = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        else:
            shape, parameter, tail = f"k32.f32.{PTX_TYPES[self.w_dtype]}.{x}", "u64 w", ""
            inputs, weights = ['"l"(w)'], f"%{count + 2}"
        sums = ", ".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
        instruction = f"wgmma.mma_async.sync.aligned.m64n{tokens}{shape} {{{sums}}}, {weights}, %{count + 1}"
        return f"""
            inline __device__ void mma(float (&sums)[{count}], {parameter}, u64 tokens, int add) {{
              asm volatile("{{ .reg .pred p; setp.ne.s32 p, %{count}, 0; {instruction}, p, 1, 1{tail}; }}"
                  : {outputs} : "r"(add), "l"(tokens), {", ".join(inputs)});
            }}
        """


def _is_packed(operand: Operand, k: int) -> bool:
    """Whether a stage's four scales of a row can be loaded as one word."""
    scale = operand.scale
    return (
        scale is not None
        and (scale.dtype.itemsize, scale_walk(operand, 1).block_k, scale.strides[1]) == (1, 32, 1)
        and not (scale.alignment % 4 or scale.strides[0] % 4 or ceil_div(k, 32) % 4)
    )


@functools.cache
def _kernel(variant: Variant, device_index: int) -> "_native.Kernel":
    from gemm_backends import _native

    return _native.Kernel(_nvrtc.cubin(variant.source()), "decode", device_index, variant.threads, variant.shared_bytes)


def bind(problem: Problem, tiles: Tiles, device: torch.device) -> "_native.Launch":
    """For operands whose addresses and row strides are multiples of 16 bytes. Raises RuntimeError if it cannot."""
    from gemm_backends import _native

    variant, out, bias = Variant.of(problem, tiles), problem.out, problem.bias
    constants, boxes = b"", []
    for operand, box_rows in ((problem.a, tiles.tokens), (problem.b, tiles.rows)):
        walk, data = scale_walk(operand, 1), operand.data
        steps_per_block = 2**31 - 1 if walk.block_k == WHOLE else walk.block_k // variant.step
        is_e8m0 = operand.scale is not None and operand.scale.dtype.itemsize == 1
        constants += struct.pack("3q2i", walk.row_stride, walk.k_stride, walk.block_rows, steps_per_block, is_e8m0)
        boxes.append((data.shape[0], problem.k * data.dtype.itemsize, data.strides[0] * data.dtype.itemsize, box_rows))
    in_fours = out.strides[1] == 1 and out.strides[0] % 4 == 0 and out.alignment >= 4 * out.dtype.itemsize
    constants += struct.pack(
        "3q8if",
        *(*out.strides, bias.strides[1] if bias else 0, problem.m, problem.n, problem.k, tiles.splits),
        *(_WIDE_TYPES.index(out.dtype), _WIDE_TYPES.index(bias.dtype) if bias else 0, problem.accumulate, in_fours),
        problem.gain,
    )
    return _native.Launch(
        _kernel(variant, device.index), tiles.count(problem), tiles.splits, boxes[0], boxes[1], constants
    )
