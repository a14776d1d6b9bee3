"""The CUDA emulator passes kernels that are right on a real GPU, and catches faults that are planted in them."""

import pytest
import torch
from support import cuda_emulator
from support.cuda_emulator import KernelFault
from support.operands import bits, pair, poison, randn
from support.oracle import assert_product

import gemm_backends as gb
from gemm_backends._runtime import cuda_source, probe
from gemm_backends._runtime.arguments import Place
from gemm_backends._runtime.launches import Function, Launch
from gemm_backends.backends._hopper import decode_tiles, prefill_tiles
from gemm_backends.backends._hopper.designs import DESIGNS

# Each laps the ring of stages, and has clusters and ragged edges.
CASES = {
    "decode": ("blockwise", (19, 76, 3600), decode_tiles.Tiles(16, 64, 3, 2)),
    "widened": ("mxfp8", (35, 76, 3584), decode_tiles.Tiles(32, 64, 2, 2)),
    "prefill": ("blockwise", (259, 136, 912), prefill_tiles.Tiles(128, 2)),
    "rebased": ("mxfp8", (259, 136, 528), prefill_tiles.Tiles(128, 2)),
}


def check(route, device):
    recipe, (m, n, k), tiles = CASES[route]
    (a, w), bias = pair(m, n, k, recipe, device), randn(n, device=device)
    if route == "rebased":  # the last row gets a flag: its huge blocks meet zeros
        bits(a.scale)[-1, ::4], bits(w.data)[:, torch.arange(k) % 128 < 32] = 160, 0
    out = poison((m, n), bias.bfloat16())
    problem = gb.explain_matmul(a, w.T, bias=bias, out=out, backend="hopper").adapted
    kernel = DESIGNS[route].bind(problem, tiles, probe.describe(device), out.device)
    kernel(a.data, a.scale, w.data, w.scale, bias, out)
    assert_product(out, a, w.T, bias)


@pytest.mark.parametrize("route", CASES)
def test_each_route_is_right(hopper_kernels, route):
    check(route, hopper_kernels)


def test_a_weight_is_prepared_as_for_a_real_card(hopper_kernels):
    assert gb.prepare(pair(1, 264, 400, "mxfp8", hopper_kernels)[1])._prepared.holding == "rebased"


@pytest.mark.parametrize(
    "route, right, wrong, report",
    [
        ("prefill", "wgmma_wait(0);", "", "wgmmas under way|accumulators were overwritten"),
        ("prefill", "tma_store_wait();\n  __syncwarp();", "__syncwarp();", "row error"),
        ("prefill", "arrive_expecting(bytes", "arrive_expecting(16 + bytes", r"(?s)deadlock.*16 bytes"),
        ("decode", "if (a.split_k > 1) cluster_barrier();", "", "which has ended"),
        ("rebased", "cta_barrier();\n  shared_memory", "shared_memory", "is not initialised"),
    ],
    ids=["no wait for wgmma", "no wait for TMA stores", "too many bytes", "early exit", "early change of parts"],
)
def test_a_planted_fault_is_caught(emulate, monkeypatch, route, right, wrong, report):
    emulate("sm_90", triton=False, cuda=True)

    def planted(folder, includable=cuda_source.includable):
        return {name: text.replace(right, wrong) for name, text in includable(folder).items()}

    monkeypatch.setattr(cuda_source, "includable", planted)
    with pytest.raises(AssertionError, match=report):
        for _ in range(8):  # a race needs the right schedule
            check(route, "cpu")
            torch.manual_seed(torch.initial_seed() + 1)


def run(body, out, folder):
    (file := folder / "kernel.cu").write_text(f"""#include "types.cuh"
        struct Arguments {{ int* out; }};
        extern "C" __global__ void kernel(const __grid_constant__ Arguments a) {{ {body} }}""")
    launch = Launch(Function(cuda_source.Source(file), "kernel", 96), 1, {"out": Place(0)})
    cuda_emulator.load([launch], out.device)((out.data_ptr(),), 0)
    return out


def test_warp_intrinsics_beside_threads_that_have_returned(tmp_path):
    body = """if (threadIdx.x >= 40) return;
        __syncthreads();
        const int i = threadIdx.x, x = 3 - i;
        const int results[] = {__shfl_up_sync(~0u, i, 2), __popc(__ballot_sync(~0u, i % 2)), __reduce_add_sync(~0u, x),
            __reduce_min_sync(~0u, x), __reduce_max_sync(~0u, x), __reduce_max_sync(~0u, unsigned(x)), min(x, 9u)};
        for (int j = 0; j < 7; ++j) a.out[7 * i + j] = results[j];"""
    out = run(body, torch.zeros(40, 7, dtype=torch.int32), tmp_path)
    assert out[1].tolist() == [1, 16, -400, -28, 3, -1, 2] and out[39].tolist() == [37, 4, -260, -36, -29, -29, 9]


@pytest.mark.parametrize(
    "body, report",
    [('asm volatile("trap;");', "does not know"), ("*reinterpret_cast<uint4*>(a.out + 2) = {};", "misaligned")],
)
def test_what_cannot_run_is_reported(body, report, tmp_path):
    with pytest.raises(KernelFault, match=report):
        run(body, torch.zeros(8, dtype=torch.int32), tmp_path)
