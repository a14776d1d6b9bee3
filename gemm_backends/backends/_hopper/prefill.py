"""Compiles prefill.cu for a problem, and describes the problem to it."""

from collections.abc import Mapping, Sequence

import torch

from gemm_backends._formats.blocks import WHOLE
from gemm_backends._runtime import cuda_source
from gemm_backends._runtime.arguments import I64, Place, Struct
from gemm_backends._runtime.launches import Function, Launch, Places
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Problem
from gemm_backends.backends._hopper import source
from gemm_backends.backends._hopper.decode_tiles import STAGE_K, halves, scale_step
from gemm_backends.backends._hopper.prefill_tiles import Rows, Tiles, is_aligned, stores_by_tma

_SHARED_BYTES = 227 * 1024
_BOX_ROWS, _FEW_ROWS = 16, 32
_EPILOGUE_BYTES = 3136  # in the kernel's `Shared`, with their barriers


def _step(problem: Problem) -> int:
    step = scale_step(problem)
    assert step is not None  # or no route was offered
    return STAGE_K if step == WHOLE else step


def _has_columns_of_scales(problem: Problem) -> bool:
    """Whether the activations have a float32 scale for each row and stage, and a stage's lie side by side."""
    a = problem.a
    is_dense = a.scale is not None and (a.scale.dtype, a.scale.strides[0]) == (torch.float32, 1)
    return is_dense and a.block == (1, STAGE_K) and scale_step(problem) == STAGE_K and not problem.gathers


def _part_constants(problem: Problem, tiles: Tiles, rows: Rows) -> dict[str, int]:
    step, span = _step(problem), tiles.span(problem, rows)
    scale_bytes = 4 * STAGE_K // step * (tiles.rows + (tiles.columns if span == 1 else 16))
    boxes_bytes = 4 * tiles.warpgroups(problem) * _BOX_ROWS * 128 * stores_by_tma(problem)
    room = _SHARED_BYTES - boxes_bytes - _EPILOGUE_BYTES
    constants = {
        "STAGES": room // (STAGE_K * (tiles.rows + tiles.columns) + scale_bytes + 16),
        "ROWS": rows,
        "ALONG_K": scale_step(problem) != WHOLE,
        "SCALE_STEP": step,
        "X_IN_COLUMNS": _has_columns_of_scales(problem),
        "W_SPAN": span,
        "W_REFILLABLE": rows == Rows.FLAGGED and problem.b.given_scale is not None,
    }
    for name, operand in (("X", problem.a), ("W", problem.b)):
        constants[f"{name}_STEPS"] = source.steps_per_block(operand, step)
        constants[f"{name}_E8M0"] = operand.has_e8m0_scales
        constants[f"{name}_PACKED"] = source.is_packed(operand, problem.k)
    return constants


def _function(parts: Mapping[Rows, Problem], tiles: Tiles) -> Function:
    """The `parts` are all rows, or the unflagged and then the flagged, and differ only in their weights and scales.

    M never changes it, and N only through the output's alignment or a single block of weight rows.
    """
    problem = next(iter(parts.values()))
    out_format, threads = problem.epilogue.out_format, 128 * (tiles.warpgroups(problem) + 1)
    constants = {
        **source.gemm_macros(problem),
        "GROUPED_K": problem.kind == "grouped_k",
        "GATHERS": problem.gathers,
        "OUT_BLOCK": out_format.block[1] if out_format else 0,
        "E5M2": False,
        "PARTS": len(parts),
        "X_E5M2": problem.a.data.dtype == torch.float8_e5m2,
        "W_E5M2": problem.b.data.dtype == torch.float8_e5m2,
        "TILE_ROWS": tiles.rows,
        "TILE_COLUMNS": tiles.columns,
        "STACKED": tiles.is_stacked(problem),
        "WIDTH": tiles.width(problem),
        "SPLITS": tiles.can_split(problem),
        "ABREAST": tiles.across > 1,
        "CLUSTER": tiles.cluster,
        "SHARED_BYTES": _SHARED_BYTES,
        "OUT_TYPE": 0 if out_format else cuda_source.WIDE_TYPES.index(problem.out.dtype),
        "TMA_STORE": stores_by_tma(problem),
        "IN_PAIRS": is_aligned(problem.out) and problem.out.dtype == torch.float32,
        "ACCUMULATE": problem.accumulate,
    }
    of_parts = [_part_constants(part, tiles, rows) for rows, part in parts.items()]
    lists = {name: ", ".join(str(int(part[name])) for part in of_parts) for name in of_parts[0]}
    wgmma = source.wgmma(tiles.width(problem), problem.a.data.dtype, problem.b.data.dtype, in_registers=False)
    code = source.of("prefill.cu", {**constants, **lists, "WGMMA_FUNCTIONS": wgmma})
    return Function(code, "prefill", threads, _SHARED_BYTES)


def launch(
    parts: Mapping[Rows, Problem], tiles: Tiles, device: Device, at: Sequence[Places], flags: Place | None = None
) -> Launch:
    """`at` has each part's places. The operands' addresses and row strides must be multiples of 16 bytes."""
    problems = list(parts.values())
    problem, box_rows = problems[0], tiles.columns // max(tiles.down, halves(problems[0]))
    out_map = source.tensor_map(at[0].out, problem.out, (problem.m, problem.n // halves(problem)), _BOX_ROWS)
    x, w, out, out_scale = problem.a.data, problem.b.data, problem.out, problem.epilogue.out_scale
    x_map = source.tensor_map(
        at[0].a, x, (x.shape[0] if problem.gathers else problem.m, problem.k), tiles.rows // tiles.across
    )
    few_rows = _FEW_ROWS if problem.kind == "grouped" else (problem.m - 1) % x_map.box_rows + 1
    w_maps = [
        source.tensor_map(own.b, part.b.data, (part.b.data.shape[0], part.k), box_rows)
        for part, own in zip(problems, at, strict=True)
    ]
    arguments: Struct = {
        "x": [x_map, x_map._replace(box_rows=few_rows)],
        "w": [own._replace(box_rows=rows) for own in w_maps for rows in (box_rows, (problem.n - 1) % box_rows + 1)],
        **({"out_map": out_map} if stores_by_tma(problem) else {}),
        "x_scale": [own.a_scale for own in at],
        "w_scale": [own.b_scale for own in at],
        "x_scales": [source.scales_struct(part.a, _step(part)) for part in problems],
        "w_scales": [source.scales_struct(part.b, _step(part)) for part in problems],
        **source.gemm_members(problem),
        "few_rows": few_rows,
        "split_k": tiles.split_k,
        "flags": flags,
        "out_group_stride": I64(out.group_stride),
        "codes": {"x": at[0].a, "w": at[0].b, "x_stride": I64(x.strides[0]), "w_stride": I64(w.strides[0])},
        "rows": at[0].rows,
        "out_scale": {
            "data": at[0].out_scale,
            "row_stride": I64(out_scale.strides[0] if out_scale else 0),
            "column_stride": I64(out_scale.strides[1] if out_scale else 0),
        },
    }
    cluster = tiles.cluster * tiles.split_k
    return Launch(_function(parts, tiles), tiles.clusters(problem, device) * cluster, arguments, cluster)
