"""Puts CUDA kernels together from this folder's files, and describes scales to them."""

import struct
from collections.abc import Mapping
from pathlib import Path

import torch

from gemm_backends._blocks import WHOLE
from gemm_backends._kernels.tiles import scale_walk
from gemm_backends._problem import Operand

PTX_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.bfloat16: "bf16", torch.float16: "f16"}
WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)  # as numbers.cuh counts them
_HEADERS = ("hopper.cuh", "numbers.cuh", "scales.cuh")


def assemble(constants: Mapping[str, int], generated: str, *files: str) -> str:
    """One text, since NVRTC is given no folder to look in."""
    headers, body = (
        "".join(Path(__file__).with_name(name).read_text() for name in names) for names in (_HEADERS, files)
    )
    return "".join(f"#define {name} {int(value)}\n" for name, value in constants.items()) + headers + generated + body


def mma(tokens: int, x_dtype: torch.dtype, w_dtype: torch.dtype) -> str:
    """A function for `sums = weights @ tokens`, or `+=` if `add`. Each register must be named in its instruction.

    Beside 16-bit tokens the weights are in registers, already in the tokens' type.
    """
    count, x = tokens // 2, PTX_TYPES[x_dtype]
    descriptors = {"x": count + 2}
    if x_dtype.itemsize > 1:
        shape, parameter, tail = f"k16.f32.{x}.{x}", "const u32 (&w)[4]", ", 0"
        inputs = [f'"r"(w[{i}])' for i in range(4)]
        weights = "{" + ", ".join(f"%{count + 3 + i}" for i in range(4)) + "}"
    else:
        shape, parameter, tail = f"k32.f32.{PTX_TYPES[w_dtype]}.{x}", "u32 w", ""
        inputs, weights, descriptors["w"] = ['"r"(w)'], "w", count + 3
    setup = "".join(
        f".reg .b64 {name}; mov.b64 {name}, {{%{low}, %{count + 1}}}; " for name, low in descriptors.items()
    )
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{tokens}{shape} {{{sums}}}, {weights}, x"
    return f"""
        inline __device__ void mma(float (&sums)[{count}], {parameter}, u32 tokens, int add) {{
          asm volatile("{{ .reg .pred p; setp.ne.s32 p, %{count}, 0; {setup}{instruction}, p, 1, 1{tail}; }}"
              : {outputs} : "r"(add), "n"(kSwizzledRows), "r"(tokens), {", ".join(inputs)});
        }}
    """


def scales_struct(operand: Operand, step: int) -> bytes:
    """The `Scales` of scales.cuh."""
    walk = scale_walk(operand, 1)
    steps_per_block = 2**31 - 1 if walk.block_k == WHOLE else walk.block_k // step
    is_e8m0 = operand.scale is not None and operand.scale.dtype.itemsize == 1
    return struct.pack("3q2i", walk.row_stride, walk.k_stride, walk.block_rows, steps_per_block, is_e8m0)
