"""Compiles packed.cu for a problem with a four-bit weight, and describes the problem to it."""

import math

import torch

from gemm_backends._formats.blocks import WHOLE, ceil_div, round_up
from gemm_backends._formats.encodings import E4M3
from gemm_backends._runtime.arguments import I64, Struct
from gemm_backends._runtime.cuda_source import WIDE_TYPES
from gemm_backends._runtime.launches import GIVEN, Function, Launch
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper import arrange_tokens, source
from gemm_backends.backends._hopper.decode_tiles import halves
from gemm_backends.backends._hopper.packed_tiles import MOST_ARRANGED_TOKENS, MOST_SPLIT_TOKENS, STAGE_K, Tiles
from gemm_backends.backends._hopper.prefill_tiles import stores_by_tma

WANTED = (
    "it streams a four-bit weight against bfloat16, NVFP4 also against float16, and MXFP4 that `prepare` found exact "
    "by rows against rowwise FP8"
)
K_MULTIPLE = 32  # which are 16 bytes of the weight
_WORD = 4  # the fewest bytes of scales that can be copied
_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # of an SM, and for each CTA on it
_WIDTH = 128  # the most tokens in one FP8 wgmma, whose partial results need registers too
_PRODUCER_REGISTERS, _MOST_REGISTERS = {1: 40, 2: 48}, 232  # the former by their warpgroups
_CHUNK_TOKENS, _OUT_BOX_TOKENS, _OUT_STAGES, _TILE_STAGES = 64, 16, 4, 3
_IN_FLIGHT_BYTES = 96 * 1024  # of the weight, for each SM. More only lengthens the queues that the tokens stand in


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


def _stages_out(problem: Problem, tiles: Tiles) -> bool:
    return problem.epilogue.gate is not None and tiles.tokens >= _WIDTH and tiles.rows == 128 and stores_by_tma(problem)


def _rings(problem: Problem, tiles: Tiles, is_wide: bool) -> dict[str, int]:
    """The sizes of the rings in the kernel's `Shared`."""
    room, boxes = _SHARED_BYTES // tiles.ctas_per_sm - _RESERVED_BYTES, 4 if is_wide else 2
    slot_boxes = boxes if tiles.tokens <= MOST_ARRANGED_TOKENS else 1
    x_slot, w_slot = slot_boxes * tiles.tokens * 128 + 24, tiles.rows * (128 + STAGE_K // problem.b.block[1]) + 16
    out_stages = _OUT_STAGES * _stages_out(problem, tiles)
    free = room - _TILE_STAGES * (4 * (tiles.tokens + tiles.rows) + 48) - out_stages * (_CHUNK_TOKENS * 128 + 16) - 160
    w_stages = max(3, min(_IN_FLIGHT_BYTES, free // 2) // (tiles.rows * 128))
    w_stages = 3 if tiles.tokens > _WIDTH else w_stages
    x_stages = min((free - w_stages * w_slot) // x_slot, 8)
    if tiles.teams > 1:
        x_stages = w_stages = min(free // (x_slot + w_slot), 12) // tiles.teams * tiles.teams
    stages = {"X_STAGES": x_stages, "W_STAGES": w_stages, "OUT_STAGES": out_stages, "TILE_STAGES": _TILE_STAGES}
    return {"SLOT_BOXES": slot_boxes, **stages, "SHARED_BYTES": room}


def _registers(tiles: Tiles, consumers: int, producers: int) -> int:
    """Of a consumer thread once the producers have given theirs up, or 0 if it has no need of more.

    Those two are counts of warpgroups.
    """
    each = 512 // (tiles.ctas_per_sm * (consumers + producers)) // 8 * 8
    gained = (each - _PRODUCER_REGISTERS[producers]) * producers // consumers // 8 * 8
    return 0 if each >= 80 + tiles.tokens else min(each + gained, _MOST_REGISTERS)


def _function(problem: Problem, tiles: Tiles, is_wide: bool) -> Function:
    out, scale, rings = problem.out, problem.b.scale, _rings(problem, tiles, is_wide)
    assert scale is not None
    tokens = E4M3 if problem.a.is_wide and not is_wide else problem.a.data.dtype
    width, arranges = tiles.tokens if is_wide else min(tiles.tokens, _WIDTH), tiles.arranges(problem, is_wide)
    widths = {width, 64, 128} if tiles.tokens > _WIDTH else {width}  # a last tile may need fewer
    wgmmas = (source.wgmma(each, tokens if is_wide else E4M3, tokens, in_registers=True) for each in sorted(widths))
    has_pairs = out.strides[1] == 1 and math.gcd(out.alignment, 2 * out.strides[0], 2 * problem.n) % 4 == 0
    scale_bytes = (STAGE_K // problem.b.block[1], scale.alignment, scale.strides[0], round_up(scale.shape[1], _WORD))
    warpgroups = tiles.rows // 64 * tiles.teams, 1 + arranges
    macros: dict[str, float | str] = {
        **source.gemm_macros(problem),
        **rings,
        "TOKENS": tiles.tokens,
        "WIDTH": width,
        "WARPGROUPS": tiles.rows // 64,
        "TEAMS": tiles.teams,
        "CTAS_PER_SM": tiles.ctas_per_sm,
        "REGISTERS": _registers(tiles, *warpgroups),
        "PRODUCER_REGISTERS": _PRODUCER_REGISTERS[warpgroups[1]],
        "MAY_SPLIT": tiles.tokens <= MOST_SPLIT_TOKENS,
        "ARRANGES": arranges,
        "X_WIDE": is_wide,
        "X_TYPE": WIDE_TYPES.index(tokens) if is_wide else 0,
        "E5M2": False,
        "NVFP4": problem.b.global_scale is not None,
        "SCALE_PIECE": math.gcd(*scale_bytes),
        "OUT_TYPE": WIDE_TYPES.index(out.dtype),
        "IN_PAIRS": has_pairs and out.dtype.itemsize == 2 and not (problem.accumulate or problem.epilogue.gate),
        "ACCUMULATE": problem.accumulate,
        "WGMMA_FUNCTIONS": "".join(wgmmas),
    }
    return Function(source.of("packed.cu", macros), "packed", 128 * sum(warpgroups), rings["SHARED_BYTES"])


def launches(problem: Problem, tiles: Tiles, is_wide: bool, device: Device) -> list[Launch]:
    """`is_wide`: the tokens are multiplied in their own 16 bits, and not in FP8."""
    b, box_tokens = problem.b, min(problem.m, tiles.tokens, _CHUNK_TOKENS if problem.groups else _WIDTH)
    assert b.scale is not None
    if tiles.arranges(problem, is_wide):
        passes, x, x_scale = [], source.tensor_map(GIVEN.a, problem.a.data, (problem.m, problem.k), box_tokens), GIVEN.a
    else:
        arranging, x, x_scale = arrange_tokens.launch(problem, is_wide, box_tokens)
        passes = [arranging]
    by_row = b.global_scale or (None if is_wide else b.row_scale)
    out_map = source.tensor_map(GIVEN.out, problem.out, problem.out.shape, _OUT_BOX_TOKENS)
    arguments: Struct = {
        "x": x,
        "w": source.tensor_map(GIVEN.b, b.data.in_items(), (problem.n, problem.k // 2), tiles.rows // halves(problem)),
        **({"out_map": out_map} if _stages_out(problem, tiles) else {}),
        "x_scale": x_scale,
        "w_scale": GIVEN.b_scale,
        "row_scale": GIVEN.global_scale if b.global_scale else GIVEN.row_scale,
        "w_scale_stride": I64(b.scale.strides[0]),
        "row_scale_stride": I64(by_row.strides[0] if by_row and by_row.shape[0] > 1 else 0),
        "row_scale_group_stride": I64(by_row.group_stride if by_row else 0),
        **source.gemm_members(problem),
        "box_tokens": box_tokens,
        "split_k": tiles.split_k,
    }
    return [*passes, Launch(_function(problem, tiles, is_wide), tiles.ctas(problem, device), arguments, tiles.split_k)]
