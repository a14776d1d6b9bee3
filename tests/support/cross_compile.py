"""Compiles, for an architecture that is not here, the Triton kernels that a set of calls would launch on it.

python -m support.cross_compile gfx950 [CASE ...]

Prints a line of JSON for each kernel.
"""

import json
import sys

import torch

import gemm_backends as gb
from gemm_backends._casts import gate, rebase, relayout, unpack
from gemm_backends._casts.experts.passes import Passes
from gemm_backends._casts.finish import Finish
from gemm_backends._casts.routing.bound import bind_spread
from gemm_backends._engine.gemm import Output
from gemm_backends._formats.format import FORMATS
from gemm_backends._ops.gemm import multiply
from gemm_backends._ops.quantize_both import quantize_both
from gemm_backends._runtime import probe
from gemm_backends.backends import Matrix
from gemm_backends.backends._lt import rescale
from gemm_backends.backends._triton import gemm, tiles
from gemm_backends.backends._widen import widen
from support import dry_gpu, machine_code
from support.four_bit import four_bit
from support.moe import quantisation, route
from support.oracle import BLOCKS, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, RECIPES, grid


def main(architecture, *wanted):
    launches = dry_gpu.pass_for(architecture)
    for case, call in cases(probe.describe("cpu")).items():
        launches.clear()
        if case in wanted or not wanted:
            call()
        for launch in (launch for launch in launches if not launch.in_check):
            print(json.dumps({"case": case} | machine_code.report(launch)), flush=True)


def cases(device):
    fnuz = device.facts.encodings == "fnuz"
    (e4m3, e5m2), foreign = ((E4M3_FNUZ, E5M2_FNUZ), E4M3) if fnuz else ((E4M3, E5M2), E4M3_FNUZ)

    def operand(rows, scaling, dtype=e4m3):
        scale = torch.empty(grid((rows, 1024), BLOCKS[scaling]), dtype=E8M0 if scaling == "mxfp8" else torch.float32)
        return gb.ScaledTensor(torch.empty(rows, 1024, dtype=dtype), scale, scaling)

    def operands(m, recipe, dtype=e4m3):
        return operand(m, RECIPES[recipe][0], dtype), operand(4096, RECIPES[recipe][1]).T

    def product(m, recipe, dtype=e4m3, **options):
        return lambda: gb.matmul(*operands(m, recipe, dtype), backend="triton", **options)

    def grouped(m, recipe):
        weights, offsets = gb.stack([operand(256, RECIPES[recipe][1])] * 4), torch.empty(4, dtype=torch.int32)
        return lambda: gb.grouped_matmul(operand(m, RECIPES[recipe][0]), weights.T, offsets, backend="triton")

    def fused(m, recipe, gate, scaling):
        a, weights = operand(64, RECIPES[recipe][0]), gb.stack([operand(256, RECIPES[recipe][1])] * 4)
        offsets, rows, form = *(torch.zeros(count, dtype=torch.int32) for count in (4, m)), FORMATS.get(scaling)
        output = Output((m, 128), torch.bfloat16, torch.empty(4, 256), None, False, offsets, gate, form, rows)
        return lambda: multiply(a._stored, False, weights._stored, False, output, "high", "triton")

    def unaligned():
        a = gb.ScaledTensor(torch.empty(100, 200, dtype=e4m3), torch.empty(100, 2), "1x128")
        problem = gb.explain_matmul(a, a.T, backend="triton").problem
        kernel = gemm.bind(problem, tiles.gemm_tiles(problem, device), device)
        kernel(a.data, a.scale, a.data, a.scale, None, problem.out.allocate("cpu"))

    def along_k():
        a, output = operand(512, "1x128")._stored, Output((4, 512, 512), torch.float32, along_k=True)
        multiply(a, False, a, False, output._replace(offsets=torch.empty(4, dtype=torch.int32)), "high", "triton")

    def finished(gate, scaling):
        def call():
            weights, offsets = gb.stack([operand(256, "rowwise")] * 4), torch.empty(4, dtype=torch.int32)
            options = {"bias": torch.empty(4, 256), "gate": gate, "out_scaling": scaling}
            problem = gb.explain_grouped_matmul(operand(256, "rowwise"), weights.T, offsets, **options).problem
            scratch, scales = Matrix.dense(torch.float32, (256, 256)), problem.epilogue.out_scale
            acc, out, scale = (matrix.allocate("cpu") for matrix in (scratch, problem.out, scales))
            Finish(scratch, problem.epilogue, problem.out, 4).bind(device)(acc, options["bias"], offsets, out, scale)

        return call

    def layer(dtype):
        return lambda: gb.linear(torch.empty(16, 1024, dtype=dtype), operand(4096, "128x128"), activations="none")

    def packed(name, m, activations):
        weight, x = four_bit((16384, 256), name), torch.empty(m, 256, dtype=torch.bfloat16)
        return lambda: gb.linear(x, weight, activations=activations, backend="triton")

    def unpacked():
        nv, mx = four_bit((64, 256), "nvfp4"), four_bit((64, 256), "mxfp4")
        unpack.to_fp8(nv.data, nv.scale, None, 256, device)
        unpack.to_bf16(nv.data, nv.scale, 16, device)
        unpack.to_rowwise(mx.data, mx.scale, torch.empty(64, 1, dtype=torch.uint8), device)

    def cast(scaling, columns=1024, **options):
        return lambda: gb.quantize(torch.empty(256, columns, dtype=torch.bfloat16), scaling, **options)

    def both(scaling):
        return lambda: quantize_both(torch.empty(256, 1024, dtype=torch.bfloat16), BLOCKS[scaling], E4M3)

    def experts():
        passes, x = Passes(device, torch.device("cpu"), False), torch.empty(256, 256, dtype=torch.bfloat16)
        order, h = torch.empty(256, dtype=torch.int32), x.view(256, 2, 128)
        runs = passes.find_runs(order[:4], order, order, x[0])
        passes.cast_rows(h, "silu"), passes.cast_stack(x[None], False, True, True)
        passes.sum_runs(passes.cast_tokens(x, runs, (32, 128), True)[1], runs, torch.bfloat16)
        found = passes.gate_backward(h, h[:, 0], runs, "silu", False, (True, True, True, True, False))
        passes.slot_gradients(found.dots, order, order, 4, torch.float32)

    def mlp_gate():
        g = torch.empty(256, 256, dtype=torch.bfloat16)
        gate.forward(g, g, "gelu", False), gate.backward(g, g, g, "silu")

    def lay_out():
        tiling = device.limits.scale_layouts["tiled_128x4"].tiling((256, 32))
        relayout.lay_out_scales(
            torch.empty(256, 8, dtype=E8M0), (256, 32), torch.empty_strided(*tiling, dtype=E8M0), (1, 4), device
        )

    def convert():
        flag = None if fnuz else torch.empty(1, dtype=torch.uint8)
        relayout.copy_padded(torch.empty(250, 1024, dtype=foreign), torch.empty(256, 1024, dtype=e4m3), device, flag)

    def widened():
        a, b = operands(256, "mxfp8")
        widen.bind(gb.explain_matmul(a, b).problem, device)(a.data, a.scale, b.T.data, b.T.scale)

    def rebased():
        a, b = operands(256, "mxfp8")
        problem, w = gb.explain_matmul(a, b).problem, b.T
        codes, tops, norms = rebase.bind_weight(problem.b, device)(w.data, w.scale)
        rebase.shift_back(problem.b, device, codes, w.scale, w.data, tops)
        flags = rebase.rebase_activations(problem.a, device, a.data, a.scale, norms, a.data, torch.empty(256))
        stack = norms.expand(4, 1, -1), a.data, torch.empty(256), torch.empty(4, dtype=torch.int32)
        rebase.rebase_activations(problem.a, device, a.data, a.scale, *stack)
        redo = gemm.bind(problem, tiles.guarded_gemm_tiles(problem, device), device, flags_rows=True)
        redo(a.data, a.scale, w.data, w.scale, None, torch.empty(256, 4096), flags)

    def rescaled():
        a, b = operands(256, "rowwise")
        sums = torch.empty(256, 4096)
        rescale.bind(gb.explain_matmul(a, b).problem)(sums, a.scale, b.T.scale, None, sums.bfloat16())

    def routing():
        x, ids = torch.empty(4096, 1024, dtype=torch.bfloat16), torch.empty(4096, 2, dtype=torch.int64)
        route(x[:16], ids[:16], 8, "1x128", device)
        bind_spread(x, ids, 8, quantisation("mxfp8", device), device, spreads=False)(x, ids)

    return {
        "rowwise": product(4096, "rowwise", bias=torch.empty(4096)),
        "blockwise": product(4096, "blockwise"),
        "mxfp8": product(4096, "mxfp8"),
        "decode": product(16, "tensorwise", e5m2),
        "unaligned": unaligned,
        "grouped": grouped(4096, "blockwise"),
        "grouped decode": grouped(16, "mxfp8"),
        "experts' first": fused(4096, "mxfp8", "silu", "mxfp8"),
        "experts' first decode": fused(16, "blockwise", "gelu", None),
        "gated": lambda: gb.linear(operand(4096, "1x128"), operand(4096, "128x128"), gate="gpt_oss", backend="triton"),
        "grouped along K": along_k,
        "foreign": product(4096, "rowwise", foreign),
        "exact": product(128, "blockwise", precision="exact"),
        "bfloat16": layer(torch.bfloat16),
        "float32": layer(torch.float32),
        "finish": finished("silu", "1x128"),
        "finish in two passes": finished("gelu", (3, 5)),
        "cast": cast("mxfp8"),
        "cast in two passes": cast("tensorwise", dtype=e5m2),
        "cast to mxfp4": cast("mxfp4"),
        "cast to nvfp4": cast("nvfp4"),
        "mxfp4 decode": packed("mxfp4", 16, "none"),
        "nvfp4 prefill": packed("nvfp4", 4096, "none"),
        **{f"{name} in hardware": packed(name, 4096, name) for name in device.facts.four_bit},
        "unpack": unpacked,
        "cast both ways": both("rowwise"),
        "experts": experts,
        "an MLP's gate": mlp_gate,
        "routing": routing,
        "lay out": lay_out,
        "convert": convert,
        "widen": widened,
        "rebase": rebased,
        "rescale": rescaled,
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
