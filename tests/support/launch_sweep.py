"""Makes seeded random calls as each architecture, and prints a line of JSON on the Triton launches of each.

python -m support.launch_sweep CALLS COMPILED ARCHITECTURE ...

The COMPILED largest tiles of each kind of kernel are compiled, for their shared memory.
"""

import collections
import json
import math
import random
import sys
from unittest import mock

import torch

import gemm_backends as gb
from gemm_backends._casts import gate, rebase, relayout, unpack
from gemm_backends._casts.experts.passes import Passes
from gemm_backends._casts.finish import Finish
from gemm_backends._engine.gemm import Output
from gemm_backends._formats.format import FORMATS
from gemm_backends._ops.gemm import multiply
from gemm_backends._ops.quantize_both import quantize_both
from gemm_backends._runtime import probe
from gemm_backends.backends import Matrix
from gemm_backends.backends._lt import rescale
from gemm_backends.backends._widen import widen
from support import dry_gpu
from support.fused import GATES
from support.moe import route
from support.oracle import BLOCKS, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, RECIPES, grid

WIDE = (torch.bfloat16, torch.float16, torch.float32)
ODD_BLOCKS = [(-1, 1), (128, 1), (32, 1), (1, 16), (1, 64), (1, 4096), (4096, 1), (256, 256), (-1, 32), (3, 5), (1, 1)]
CHECKED = {"gemm_kernel", "large_gemm_kernel", "cast_kernel", "measure_kernel", "maxima_kernel", "cast_both_kernel"}
CHECKED |= {
    "gate_kernel",
    "gate_backward_kernel",
    "pad_kernel",
    "scales_kernel",
    "pack_kernel",
    "unpack_kernel",
    "packed_gemm_kernel",
    "finish_kernel",
    "grouped_k_gemm_kernel",
    "sum_splits_kernel",
}
CHECKED |= {"spread_kernel", "count_kernel", "place_kernel", "combine_kernel"}
CHECKED |= {f"expert_{name}_kernel" for name in ("rows", "stack", "runs", "tokens", "gate", "sums", "slots")}


def sizes(count, most=2**28):
    """No two have a product above `most`. The tensors' memory is never touched."""
    while True:
        drawn = [max(1, 2 ** random.randint(0, 20) + random.choice((0, 0, 0, -1, 3, 16))) for _ in range(count)]
        if math.prod(sorted(drawn)[-2:]) <= most:
            return drawn


def matrix(rows, columns, dtype, leading=()):
    layout = random.choice(("rows", "rows", "columns", "offset"))
    if layout == "columns":
        return torch.empty(*leading, columns, rows, dtype=dtype).mT
    return torch.empty(*leading, rows, columns + (layout == "offset"), dtype=dtype)[..., -columns:]


def any_block():
    return random.choice(random.choice((list(BLOCKS.values()), ODD_BLOCKS)))


def operand(rows, k, block, dtype=E4M3, leading=()):
    scale_dtype = E8M0 if block == BLOCKS["mxfp8"] else torch.float32
    return gb.ScaledTensor(
        matrix(rows, k, dtype, leading), matrix(*grid((rows, k), block), scale_dtype, leading), block
    )


def product(device):
    (m, n, k), kind = sizes(3, 2**26), random.choice(("scaled", "scaled", "wide", "grouped"))
    own = (E4M3_FNUZ, E5M2_FNUZ) if device.facts.encodings == "fnuz" else (E4M3, E5M2)
    a_dtype, b_dtype = random.choices((*own, E4M3_FNUZ, E4M3), (6, 2, 1, 1), k=2)
    block = random.choice([*BLOCKS.values(), (1, 16), (1, 64), (128, 1)])
    options = {"backend": "triton", "precision": random.choice(("high", "high", "exact", "fast"))}
    bias = random.choice((None, torch.empty(n)))
    if kind == "wide":
        x = matrix(m, k, random.choice(WIDE))
        return gb.linear(x, operand(n, k, block, b_dtype), bias, activations="none", **options)
    a = operand(m, k, (1, block[1]), a_dtype)
    if kind == "scaled":
        return gb.matmul(a, operand(n, k, block, b_dtype).T, bias=bias, out_dtype=random.choice(WIDE), **options)
    groups = random.choice((1, 4, 16, 256) if n * k <= 2**20 else (1, 2))
    scale = torch.empty(grid((groups, n, k), block), dtype=a.scale.dtype)
    weights = gb.ScaledTensor(torch.empty(groups, n, k, dtype=b_dtype), scale, block)
    return gb.grouped_matmul(a, weights.T, torch.empty(groups, dtype=torch.int32), **options)


def cast(device):
    (rows, columns), block = sizes(2), any_block()
    x = matrix(rows, columns, random.choice(WIDE), random.choice(((), (), (3,))))
    known = random.choice(({}, {}, {}, {"amax": torch.empty(grid(x.shape, block))}))
    gb.quantize(x, block, **known)


def cast_to_four_bits(device):
    for name in ("mxfp4", "nvfp4"):
        gb.quantize(matrix(*sizes(2), random.choice(WIDE), random.choice(((), (3,)))), name)


def four_bit_products(device):
    for name in ("mxfp4", "nvfp4") * 2:
        m, n, k = sizes(3, 2**24)
        weight, x = gb.quantize(torch.empty(n, k), name), matrix(m, k, random.choice(WIDE))
        gb.linear(x, weight, activations=random.choice(("none", "mxfp8", "1x128", name)), backend="triton")
    gb.linear(torch.empty(16, 4096, dtype=torch.bfloat16), gb.quantize(torch.empty(4096, 4096), name), backend="triton")
    unpack.to_fp8(weight.data, weight.scale, None, k, device)


def cast_both(device):
    scaling = random.choice(("tensorwise", "rowwise", "1x128", "mxfp8"))
    quantize_both(matrix(*sizes(2), random.choice(WIDE)), BLOCKS[scaling], E4M3)


def routing(device):
    for tokens, top_k, experts, scaling in ((3, 5, 7, "mxfp8"), (200, 8, 128, None), (2**15 + 3, 6, 900, "rowwise")):
        x, ids = matrix(tokens, random.choice((40, 7168)), random.choice(WIDE)), matrix(tokens, top_k, torch.int64)
        route(x, ids, experts, scaling, device)
    route(torch.empty(5001, 2048), torch.empty(5001, 12, dtype=torch.int32)[:, :8], 64, "1x128", device, False)


def copies(device):
    rows, columns = sizes(2, 2**20)
    relayout.copy_padded(matrix(rows, columns, E4M3), torch.empty(rows + 5, columns + 16, dtype=E4M3_FNUZ), device)
    relayout.lay_out_scales(
        matrix(rows, columns, E8M0), (rows, columns), torch.empty(rows + 3, columns), (1, 1), device
    )


def fused_product(device):
    (m, half, k), groups = sizes(3, 2**22), random.choice(((), (), (4,)))
    scalings, rows = random.choice(list(RECIPES.values())), random.choice((None, torch.zeros(m, dtype=torch.int32)))
    a = operand(m if rows is None else sizes(1, 2**8)[0], k, BLOCKS[scalings[0]])
    b = (
        gb.stack([operand(2 * half, k, BLOCKS[scalings[1]])] * 4)
        if groups
        else operand(2 * half, k, BLOCKS[scalings[1]])
    )
    bias, offsets = torch.empty(*groups, 2 * half), torch.empty(4, dtype=torch.int32) if groups else None
    form = random.choice((None, FORMATS["mxfp8"], FORMATS["1x128"]))
    output = Output((m, half), WIDE[0], bias, None, False, offsets, random.choice(GATES), form, rows)
    multiply(a._stored, False, b._stored, False, output, "high", "triton")


def along_k(device):
    (m, n, k), offsets = sizes(3, 2**22), torch.empty(3, dtype=torch.int32)
    a, b = (operand(rows, k, BLOCKS["1x128"])._stored for rows in (m, n))
    multiply(a, False, b, False, Output((3, m, n), WIDE[0], offsets=offsets, along_k=True), "high", "triton")


def expert_passes(device):
    for tokens, top_k, count, hidden, inner in ((1, 1, 1, 24, 1), (2**14 + 3, 8, 300, 2880, 768)):
        own, dtype = Passes(device, torch.device("cpu"), tokens > 1), random.choice(WIDE)
        x, h = torch.empty(tokens, hidden, dtype=dtype), torch.empty(tokens * top_k, 2, inner, dtype=dtype)
        order, grad = torch.empty(len(h), dtype=torch.int32), torch.empty(len(h), inner, dtype=dtype)
        runs = own.find_runs(torch.empty(count, dtype=torch.int32), order, order, torch.empty(len(h)))
        own.cast_rows(x, None), own.cast_rows(h, random.choice(GATES))
        own.cast_stack(matrix(2 * inner, hidden, dtype, (count,)), random.random() < 0.5, True, True)
        own.cast_stack(operand(hidden, inner, any_block(), leading=(count,))._stored, False, False, True)
        own.sum_runs(own.cast_tokens(x, runs, (32, 128), True)[1], runs, dtype)
        dots = own.gate_backward(h, grad, runs, random.choice(GATES), False, (True,) * 5).dots
        own.slot_gradients(dots, order, order, count, dtype)


def mlp_gates(device):
    g, function = torch.empty(sizes(2, 2**22), dtype=random.choice(WIDE)), random.choice(("silu", "gelu", "gelu_tanh"))
    gate.forward(g, g, function, True), gate.backward(g, g, g, function)


def finishes(device):
    (m, n), groups = sizes(2, 2**22), random.choice((None, 3, 40))
    fusion = {"gate": random.choice(GATES), "out_scaling": random.choice((None, any_block()))}
    problem = gb.explain(m, 2 * n, 16, "rowwise", device="cpu", groups=groups, bias_dtype=WIDE[0], **fusion).problem
    scratch, epilogue = Matrix.dense(torch.float32, (m, 2 * n)), problem.epilogue
    acc, bias, out, scale = (e and e.allocate("cpu") for e in (scratch, problem.bias, problem.out, epilogue.out_scale))
    offsets = groups and torch.empty(groups, dtype=torch.int32)
    Finish(scratch, epilogue, problem.out, groups).bind(device)(acc, bias, offsets, out, scale)


def passes(device):
    """Those around a library's product."""
    m, n, k = sizes(3)
    problem = gb.explain(m, n, k, "mxfp8", device="cpu", backend="reference", a_dtype=E4M3, b_dtype=E4M3).problem
    a, a_scale, w, w_scale = (
        each.allocate("cpu") for side in (problem.a, problem.b) for each in (side.data, side.scale)
    )
    widen.bind(problem, device)(a, a_scale, w, w_scale)
    norms = rebase.bind_weight(problem.b, device)(w, w_scale)[2]
    rebase.rebase_activations(problem.a, device, a, a_scale, norms, a, torch.empty(m))
    rescale.bind(problem)(torch.empty(m, n), a_scale, w_scale, None, problem.out.allocate("cpu"))


def extremes(device):
    with mock.patch("gemm_backends._casts.quantize_torch.quantize_into"):  # which would touch the memory
        gb.quantize(torch.empty(2**15, 2**15, dtype=torch.bfloat16), (3, 3))
    gb.matmul(operand(1, 1, BLOCKS["tensorwise"]), operand(2**30, 1, BLOCKS["tensorwise"]).T, backend="triton")
    for k in (512, 1024, 2048, 8192):
        gb.quantize(torch.empty(4096, k).T, (-1, 1))
    # Kernels that the random calls may miss.
    large = gb.ScaledTensor(torch.empty(4096, 4096, dtype=E4M3), torch.empty(4096), "rowwise")
    gb.matmul(large, large.T, backend="triton")
    gb.matmul(large[:3], large[:48].T, backend="triton")  # in splits
    quantize_both(torch.empty(256, 256), BLOCKS["rowwise"], E4M3)


def demand(launch):
    """Its kind, and how much of its operands it holds at once."""
    named = launch.constants
    if "TILE_K" in named:
        return (launch.kernel, str(named.get("DOT"))), (named["TILE_M"] + named["TILE_N"]) * named["TILE_K"] * named[
            "stages"
        ]
    return launch.kernel, named.get("TILE_R", 1) * named.get("TILE_C", 1)


def sweep(architecture, calls, compiled):
    launches = dry_gpu.pass_for(architecture)
    device = probe.describe("cpu")
    random.seed(architecture)
    for call in [
        extremes,
        passes,
        copies,
        cast_both,
        routing,
        cast_to_four_bits,
        four_bit_products,
        *random.choices((product, cast, cast_both, copies), (8, 6, 1, 1), k=calls),
        *[finishes] * 3,
        *[fused_product] * 8,
        along_k,
        expert_passes,
        mlp_gates,
    ]:
        call(device)
    kinds = collections.defaultdict(dict)
    for launch in launches:
        kind, size = demand(launch)
        if launch.kernel in ("gemm_kernel", "large_gemm_kernel", "cast_kernel"):  # the others' tiles are fixed
            kinds[kind][size, launch.constants.get("ACC_MODE"), launch.threads] = launch
    heavy = [each[key] for each in kinds.values() for key in sorted(each, key=lambda key: -key[0])[:compiled]]
    checked = {launch.specialisation for launch in launches if launch.in_check}
    return {
        "launches": sorted({(launch.kernel, tuple(launch.grid), launch.threads) for launch in launches}),
        "shared": [(str(launch.constants), launch.compile().metadata.shared) for launch in heavy],
        "unchecked": [
            (launch.kernel, launch.specialisation)
            for launch in launches
            if launch.kernel in CHECKED and launch.specialisation not in checked
        ],
    }


def main(calls, compiled, *architectures):
    for name in architectures:
        print(json.dumps(sweep(name, int(calls), int(compiled))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
