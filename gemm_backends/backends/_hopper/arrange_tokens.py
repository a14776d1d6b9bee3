"""The pass in front of the packed kernel. See arrange_tokens.cu. `is_wide`: its result has 16 bits, and not 8."""

import torch

from gemm_backends._formats.blocks import ceil_div, round_up
from gemm_backends._runtime.arguments import I64, Place, Struct, TensorMap
from gemm_backends._runtime.cuda_source import WIDE_TYPES
from gemm_backends._runtime.launches import GIVEN, Function, Launch, in_scratch
from gemm_backends._spec.problem import Problem
from gemm_backends.backends._hopper import source
from gemm_backends.backends._hopper.packed_tiles import STAGE_K

_SHARE = 32  # values of a row, that a thread takes at a time
_FEW_ROWS, _MANY_ROWS, _THREADS = 256, 2048, 256


def _row_bytes(problem: Problem, is_wide: bool) -> int:
    return round_up(problem.k, STAGE_K) * (2 if is_wide else 1)


def result_bytes(problem: Problem, is_wide: bool) -> int:
    return problem.m * (_row_bytes(problem, is_wide) + (0 if is_wide else torch.float32.itemsize))


def launch(problem: Problem, is_wide: bool, box_tokens: int) -> tuple[Launch, TensorMap, Place]:
    """Also returns where the result and its scales lie."""
    a, row_bytes = problem.a, _row_bytes(problem, is_wide)
    # A warp takes a row where there are rows enough, as it then waits for no other.
    lanes = 32 if problem.m > _MANY_ROWS else min(round_up(ceil_div(problem.k, _SHARE), 32), 1024)
    rows = max(1, _THREADS // lanes) if problem.m > _FEW_ROWS else 1  # of a CTA
    data, scale = in_scratch(0), in_scratch(problem.m * row_bytes)
    macros = {
        "X_WIDE": a.is_wide,
        "X_TYPE": WIDE_TYPES.index(a.data.dtype) if a.is_wide else 0,
        "QUANTISES": a.is_wide and not is_wide,
        "GATHERS": problem.gathers,
        "E5M2": False,
    }
    arguments: Struct = {
        "data": GIVEN.a,
        "scale": GIVEN.a_scale,
        "rows": GIVEN.rows,
        "stride_bytes": I64(a.data.bytes_of(a.data.strides[0])),
        "scale_stride": I64(a.scale.strides[0] if a.scale and a.block[0] == 1 else 0),
        "m": problem.m,
        "k": problem.k,
        "lanes": lanes,
        "arranged": data,
        "new_scale": scale,
    }
    function = Function(source.of("arrange_tokens.cu", macros), "arrange_tokens", rows * lanes)
    result = TensorMap(data, problem.m, row_bytes, row_bytes, box_tokens)
    return Launch(function, ceil_div(problem.m, rows), arguments), result, scale
