"""Compiles packed.cu and arrange_tokens.cu for a problem with a four-bit weight, and describes the problem to them."""

import math

import torch

from gemm_backends._formats.blocks import WHOLE, ceil_div, round_up
from gemm_backends._formats.encodings import E4M3
from gemm_backends._runtime.arguments import I64, Struct, TensorMap
from gemm_backends._runtime.cuda_source import WIDE_TYPES
from gemm_backends._runtime.launches import GIVEN, Function, Launch, in_scratch
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper import source
from gemm_backends.backends._hopper.decode_tiles import halves
from gemm_backends.backends._hopper.packed_tiles import MOST_SPLIT_TOKENS, STAGE_K, Tiles
from gemm_backends.backends._hopper.prefill_tiles import stores_by_tma

WANTED = (
    "it streams a four-bit weight against bfloat16, NVFP4 also against float16, and MXFP4 that `prepare` found exact "
    "by rows against rowwise FP8"
)
K_MULTIPLE = 32  # which are 16 bytes of the weight
_WORD = 4  # the fewest bytes of scales that can be copied
_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # of an SM, and for each CTA on it
_WIDTH = 128  # the most tokens in one FP8 wgmma, whose partial results need registers too
_PRODUCER_REGISTERS = 40
_SHARE = 32  # values of a row, that a thread arranges
_FEW_ROWS, _ARRANGING_THREADS = 2048, 256
_CHUNK_TOKENS, _OUT_BOX_TOKENS, _MOST_STAGES = 64, 16, 12
_STAGED = True
_OVERLAP = True
_X_STAGES = None


def takes_wide(problem: Problem) -> bool:
    """float16 cannot hold MXFP4's range."""
    form, dtype = problem.b.four_bit_format, problem.a.data.dtype
    return form is not None and (dtype == torch.bfloat16 or (dtype, form) == (torch.float16, "nvfp4"))


def takes_fp8(problem: Problem) -> bool:
    a, by_row = problem.a, problem.b.row_scale
    return (
        by_row is not None
        and (by_row.strides[0], math.gcd(by_row.alignment, by_row.shape[0], _WORD)) == (1, _WORD)
        and problem.precision != "exact"
        and a.data.dtype in (E4M3, torch.float8_e5m2)
        and a.scale is not None
        and a.scale.dtype == torch.float32
        and (walk := scale_walk(a, 1)).block_k == WHOLE
        and (walk.block_rows == 1 or (walk.shared and a.scale.shape[0] == 1))
    )


def reads_scales(problem: Problem) -> bool:
    """Whether the weight's lie in aligned words, as `prepare` leaves them."""
    scale, columns = problem.b.scale, ceil_div(problem.k, problem.b.block[1])
    return (
        scale is not None
        and scale.tiling is None
        and scale.strides[1] == 1
        and scale.shape[1] >= round_up(columns, _WORD)
        and math.gcd(scale.alignment, scale.strides[0]) % _WORD == 0
    )


def _token_bytes(problem: Problem, is_wide: bool) -> int:
    """Of an arranged row."""
    return round_up(problem.k, STAGE_K) * (2 if is_wide else 1)


def scratch_bytes(problem: Problem, is_wide: bool) -> int:
    return problem.m * (_token_bytes(problem, is_wide) + (0 if is_wide else torch.float32.itemsize))


def arranging_seconds(problem: Problem, is_wide: bool, device: Device) -> float:
    moved_bytes = problem.a.data.bytes + scratch_bytes(problem, is_wide)
    return float(moved_bytes / device.rates.bandwidth_gb_s / 1e9 / device.costs["hopper.packed"].arranging)


def _arranging(problem: Problem, is_wide: bool) -> Launch:
    a = problem.a
    each = _SHARE * (2 if problem.m > _FEW_ROWS else 1)
    lanes = min(round_up(ceil_div(problem.k, each), 32), 512)
    rows = max(1, _ARRANGING_THREADS // lanes) if problem.m > _FEW_ROWS // 8 else 1  # of a CTA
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
        "arranged": in_scratch(0),
        "new_scale": in_scratch(problem.m * _token_bytes(problem, is_wide)),
    }
    function = Function(source.of("arrange_tokens.cu", macros), "arrange_tokens", rows * lanes)
    return Launch(function, ceil_div(problem.m, rows), arguments)


def _stages_out(problem: Problem, tiles: Tiles) -> bool:
    return _STAGED and tiles.tokens >= _WIDTH and tiles.rows >= 128 and stores_by_tma(problem)


def _rings(problem: Problem, tiles: Tiles, boxes: int, scale_bytes: int) -> dict[str, int]:
    """The weight comes from memory and the tokens from the L2 cache, so the weight's ring reaches further ahead."""
    room = _SHARED_BYTES // tiles.ctas_per_sm - _RESERVED_BYTES
    slot_boxes = boxes if tiles.teams > 1 else max(1, min(boxes, 64 // tiles.tokens))
    x_slot, w_slot = slot_boxes * tiles.tokens * 128 + 16, tiles.rows * (128 + scale_bytes) + 16
    out_stages, tile_stages = 2 * halves(problem) * _stages_out(problem, tiles), 3
    free = room - tile_stages * (4 * (tiles.tokens + tiles.rows) + 48) - 160
    free -= out_stages * (_CHUNK_TOKENS * 2 * tiles.rows // halves(problem) + 16)
    x_stages = _X_STAGES or min(max(3, free * 2 // 5 // x_slot, 4 * (tiles.ctas_per_sm == 1)), 6)
    w_stages = min((free - x_stages * x_slot) // w_slot, _MOST_STAGES)
    if tiles.teams > 1:
        x_stages = w_stages = min(free // (x_slot + w_slot), 16) // tiles.teams * tiles.teams
    stages = {"X_STAGES": x_stages, "W_STAGES": w_stages, "OUT_STAGES": out_stages, "TILE_STAGES": tile_stages}
    return {"SLOT_BOXES": slot_boxes, **stages, "SHARED_BYTES": room}


def _registers(tiles: Tiles) -> int:
    """Of a consumer thread once the producers have given theirs up, or 0 if it has no need of more."""
    warpgroups = tiles.rows // 64 * tiles.teams
    each = 512 // (tiles.ctas_per_sm * (warpgroups + 1)) // 8 * 8
    return (
        0
        if each >= 96 + tiles.tokens
        else min((each * (warpgroups + 1) - _PRODUCER_REGISTERS) // warpgroups // 8 * 8, 232)
    )


def _function(problem: Problem, tiles: Tiles, is_wide: bool) -> Function:
    out, scale, scale_bytes = problem.out, problem.b.scale, STAGE_K // problem.b.block[1]
    assert scale is not None
    tokens = problem.a.data.dtype if is_wide or not problem.a.is_wide else E4M3
    width, rings = (
        tiles.tokens if is_wide else min(tiles.tokens, _WIDTH),
        _rings(problem, tiles, 4 if is_wide else 2, scale_bytes),
    )
    widths = {width, 64, 128} if tiles.tokens == 256 else {width}  # a last tile may need fewer
    has_pairs = out.strides[1] == 1 and math.gcd(out.alignment, 2 * out.strides[0], 2 * problem.n) % 4 == 0
    macros = {
        **source.gemm_macros(problem),
        **rings,
        "TOKENS": tiles.tokens,
        "WIDTH": width,
        "WARPGROUPS": tiles.rows // 64,
        "TEAMS": tiles.teams,
        "CTAS_PER_SM": tiles.ctas_per_sm,
        "REGISTERS": _registers(tiles),
        "MAY_SPLIT": tiles.tokens <= MOST_SPLIT_TOKENS,
        "OVERLAP": _OVERLAP and (is_wide or tiles.tokens <= _WIDTH),
        "X_WIDE": is_wide,
        "X_TYPE": WIDE_TYPES.index(tokens) if is_wide else 0,
        "E5M2": False,
        "NVFP4": problem.b.global_scale is not None,
        "SCALE_PIECE": math.gcd(scale_bytes, scale.alignment, scale.strides[0], round_up(scale.shape[1], _WORD)),
        "OUT_TYPE": WIDE_TYPES.index(out.dtype),
        "IN_PAIRS": has_pairs and out.dtype.itemsize == 2 and not (problem.accumulate or problem.epilogue.gate),
        "ACCUMULATE": problem.accumulate,
        "WGMMA_FUNCTIONS": "".join(
            source.wgmma(each, tokens if is_wide else E4M3, tokens, True) for each in sorted(widths)
        ),
    }
    return Function(source.of("packed.cu", macros), "packed", 2 * tiles.rows * tiles.teams + 128, rings["SHARED_BYTES"])


def both_launches(problem: Problem, tiles: Tiles, is_wide: bool, device: Device) -> list[Launch]:
    """`is_wide`: the tokens are multiplied in their own 16 bits, and not in FP8."""
    b, row_bytes, box_tokens = (
        problem.b,
        _token_bytes(problem, is_wide),
        min(problem.m, tiles.tokens, 64 if problem.groups else _WIDTH),
    )
    assert b.scale is not None
    out_map = source.tensor_map(GIVEN.out, problem.out, problem.out.shape, _OUT_BOX_TOKENS)
    by_row = b.global_scale or (None if is_wide else b.row_scale)
    arguments: Struct = {
        "x": TensorMap(in_scratch(0), problem.m, row_bytes, row_bytes, box_tokens),
        "w": source.tensor_map(GIVEN.b, b.data.in_items(), (problem.n, problem.k // 2), tiles.rows // halves(problem)),
        **({"out_map": out_map} if _stages_out(problem, tiles) else {}),
        "x_scale": in_scratch(problem.m * row_bytes),
        "w_scale": GIVEN.b_scale,
        "row_scale": GIVEN.global_scale if b.global_scale else GIVEN.row_scale,
        "w_scale_stride": I64(b.scale.strides[0]),
        "row_scale_stride": I64(by_row.strides[0] if by_row and by_row.shape[0] > 1 else 0),
        "row_scale_group_stride": I64(by_row.group_stride if by_row else 0),
        **source.gemm_members(problem),
        "box_tokens": box_tokens,
        "split_k": tiles.split_k,
    }
    multiply = Launch(_function(problem, tiles, is_wide), tiles.ctas(problem, device), arguments, tiles.split_k)
    return [_arranging(problem, is_wide), multiply]
