"""Compiles decode.cu for a problem, and describes the problem to it."""

import torch

from gemm_backends._formats.blocks import WHOLE
from gemm_backends._runtime import cuda_source
from gemm_backends._runtime.arguments import I64, Struct
from gemm_backends._runtime.launches import Function, Launch, Places
from gemm_backends._spec import rebased
from gemm_backends._spec.problem import Problem
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper import source
from gemm_backends.backends._hopper.decode_tiles import MIN_DIRECT_TOKENS, STAGE_K, Tiles, halves, is_direct, scale_step

_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # of an SM, and for each CTA on it
_MAX_STAGES = 12


def _pieces(tiles: Tiles, step_k: int, wide: bool, threads: int) -> tuple[int, int, int]:
    """A piece's length along K and its tokens, and how many are under way at once: what the registers allow."""
    if tiles.tokens <= 32:
        roomy = tiles.tokens == 16 and threads * tiles.ctas_per_sm <= 512
        return min(step_k, 64) if wide else step_k, tiles.tokens, 4 if roomy else 2
    if wide:
        return step_k, 64, 2 if (tiles.tokens, tiles.rows) == (128, 64) else 1
    if tiles.tokens >= 128 and (tiles.rows, step_k) == (128, STAGE_K):
        return step_k, tiles.tokens, 1
    return step_k, 64, 2


def _ring(problem: Problem, tiles: Tiles, step: int) -> tuple[int, int]:
    """The most stages that fit, and the shared memory to ask for."""
    steps, x = 1 if step == WHOLE else STAGE_K // step, problem.a

    def size(stages: int) -> int:  # of the kernel's `Shared`
        scales = 4 * steps * (tiles.rows + (tiles.tokens if x.scale else 4)) + 16
        ring = stages * (STAGE_K * (tiles.rows + tiles.tokens * x.data.dtype.itemsize) + 16)
        return ring + scales * (1 if step == WHOLE else stages) + 4 * (2 * tiles.rows + tiles.tokens)

    room = _SHARED_BYTES // tiles.ctas_per_sm - _RESERVED_BYTES
    stages = next(stages for stages in range(_MAX_STAGES, 0, -tiles.teams(problem)) if size(stages) <= room)
    # Enough to keep any more than `ctas_per_sm` off an SM. What is left lets `widen_tokens` overlap.
    return stages, max(size(stages), _SHARED_BYTES // (tiles.ctas_per_sm + 1))


def _function(problem: Problem, tiles: Tiles, step: int) -> Function:
    x, w, wide = problem.a, problem.b, problem.a.is_wide
    step_k, threads = STAGE_K if step == WHOLE else step, 2 * tiles.rows * tiles.teams(problem) + 128
    # 16-bit wgmma may accumulate in place. Pieces are then for rare scales only.
    direct = is_direct(problem) and tiles.tokens >= MIN_DIRECT_TOKENS
    length, width, depth = (32, 32, 1) if direct else _pieces(tiles, step_k, wide, threads)
    stages, shared_bytes = _ring(problem, tiles, step)
    # One E8M0 scale for a row of the weight, beside four in a stage of the tokens.
    repeated = step == 32 and w.has_e8m0_scales and scale_walk(w, 1).block_k == WHOLE
    gated = problem.epilogue.gate is not None  # a tile's rows then lie far apart, and seldom share a scale
    types = ((x if wide else w).data.dtype, x.data.dtype)
    macros = {
        **source.gemm_macros(problem),
        "REFILLABLE": w.given_scale is not None,
        "TOKENS": tiles.tokens,
        "WARPGROUPS": tiles.rows // 64,
        "TEAMS": tiles.teams(problem),
        "CTAS_PER_SM": tiles.ctas_per_sm,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
        "ALONG_K": step != WHOLE,
        "SCALE_STEP": step_k,
        "CHUNK": length,
        "WIDTH": width,
        "DEPTH": depth,
        "DIRECT": direct,
        "X_WIDE": wide,
        "X_TYPE": cuda_source.WIDE_TYPES.index(x.data.dtype) if wide else 0,
        "X_E5M2": x.data.dtype == torch.float8_e5m2,
        "X_SCALED": x.scale is not None,
        "X_PACKED": x.scale is not None if wide else source.is_packed(x, problem.k),
        "W_E5M2": w.data.dtype == torch.float8_e5m2,
        "W_PACKED": repeated or source.is_packed(w, problem.k),
        "W_REPEATED": repeated,
        "W_UNIFORM": not wide and step != WHOLE and scale_walk(w, problem.n if gated else tiles.rows).shared,
    }
    wgmmas = "".join(source.wgmma(tokens, *types, wide) for tokens in sorted({width, tiles.tokens}))
    return Function(source.of("decode.cu", {**macros, "WGMMA_FUNCTIONS": wgmmas}), "decode", threads, shared_bytes)


def launch(problem: Problem, tiles: Tiles, at: Places) -> Launch:
    """The operands' addresses and row strides must be multiples of 16 bytes."""
    step, a, b, out = scale_step(problem), problem.a, problem.b, problem.out
    assert step is not None  # or no route was offered
    tile_tokens = tiles.used_tokens(problem)
    arguments: Struct = {
        "x": source.tensor_map(at.a, a.data, (a.data.shape[0], problem.k), tile_tokens),
        "w": source.tensor_map(at.b, b.data, (b.data.shape[0], problem.k), tiles.rows // halves(problem)),
        "x_scale": at.a_scale,
        "w_scale": at.b_scale,
        "x_scales": source.scales_struct(a, step),
        "w_scales": source.scales_struct(b, step),
        **source.gemm_members(problem),
        "tile_tokens": tile_tokens,
        "split_k": tiles.split_k,
        "out_type": cuda_source.WIDE_TYPES.index(out.dtype),
        "accumulate": problem.accumulate,
        "out_in_fours": out.strides[1] == 1 and out.strides[0] % 4 == 0 and out.alignment >= 4 * out.dtype.itemsize,
    }
    if b.given_scale is not None:
        arguments["given"] = {
            "flag": at.flag,
            "x": at.a,
            "w": at.b,
            "scale": at.given_scale,
            "x_stride": I64(a.data.strides[0]),
            "w_stride": I64(b.data.strides[0]),
            "scale_stride": I64(scale_walk(rebased.as_given(b), 1).row_stride),
        }
    return Launch(_function(problem, tiles, step), tiles.count(problem), arguments, tiles.split_k)
