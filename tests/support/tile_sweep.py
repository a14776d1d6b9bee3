"""Compiles each tile that the limits list for an architecture, for each kind of product that can take it.

python -m support.tile_sweep gfx950 [KIND ...]

Prints a line of JSON for each kernel.
"""

import json
import sys

import torch

from gemm_backends._formats.encodings import E4M3_OF_FAMILY
from gemm_backends._formats.format import FORMATS, Format
from gemm_backends._runtime import probe
from gemm_backends.backends import Epilogue, Matrix, Operand, Problem
from gemm_backends.backends._triton import tiles
from gemm_backends.backends._triton.portable import Portable
from support import dry_gpu, machine_code

# The operands' scalings, the groups, and the format of a gated output.
KINDS = {
    "rowwise": ("rowwise", "rowwise", None, None),
    "blockwise": ("1x128", "128x128", None, None),
    "weight gradient": ("1x128", "1x128", None, None),
    "mxfp8": ("mxfp8", "mxfp8", None, None),
    "exact": ("1x128", "128x128", None, None),
    "bfloat16": (None, "128x128", None, None),
    "experts' first blockwise": ("1x128", "128x128", 4, "1x128"),
    "gated": ("1x128", "128x128", None, "wide"),
    "gated rowwise": ("rowwise", "rowwise", 4, "mxfp8"),
    "experts' second": ("1x128", "128x128", 4, None),
}


def problem_of(kind, device, size=1024):
    *scalings, groups, out_scaling = KINDS[kind]
    e4m3, shape = E4M3_OF_FAMILY[device.facts.encodings], (size, size)
    a, b = (
        Operand.dense(shape, Format.of(e4m3, scaling), count)
        if scaling
        else Operand(Matrix.dense(torch.bfloat16, shape), None, (1, -1))
        for scaling, count in zip(scalings, (None, groups), strict=True)
    )
    out, epilogue = Matrix.dense(torch.bfloat16, shape), Epilogue()
    if out_scaling == "wide":
        out, epilogue = Matrix.dense(torch.bfloat16, (size, size // 2)), Epilogue(gate="silu")
    elif out_scaling:
        form = FORMATS[out_scaling]._replace(dtype=e4m3)
        result = Operand.dense((size, size // 2), form)
        out, epilogue = result.data, Epilogue(gate="silu", out_format=form, out_scale=result.scale)
    precision = "exact" if kind == "exact" else "high"
    return Problem(size, size, size, a, b, out, epilogue, precision, "grouped" if groups else "dense")


def launch(problem, tile, device):
    matrices = (problem.a.data, problem.a.scale, problem.b.data, problem.b.scale, None, problem.out)
    named = {"offsets": torch.empty(problem.groups, dtype=torch.int32)} if problem.groups else {}
    if problem.epilogue.out_scale:
        named["out_scale"] = problem.epilogue.out_scale.allocate("cpu")
    Portable(problem, tile).bind(device)(*(each and each.allocate("cpu") for each in matrices), **named)


def main(architecture, *kinds):
    launches, device = dry_gpu.pass_for(architecture), probe.describe("cpu")
    for kind in kinds or KINDS:
        problem = problem_of(kind, device)
        for tile in dict.fromkeys(tile for _, tile in tiles.listed_tiles(problem, device)):
            if problem.epilogue.out_format is None or tiles.holds_out_blocks(problem, tile):
                launches.clear()
                launch(problem, tile, device)
                title = f"{tile.m} x {tile.n} x {tile.k}, {tile.warps} warps, {tile.stages} stages"
                print(json.dumps({"case": kind, "tile": title} | machine_code.report(*launches)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
