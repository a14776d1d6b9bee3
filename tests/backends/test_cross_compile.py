"""Every Triton kernel compiles for the GPUs that are not here, and its products use the right tensor cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.forked import output_of
from support.interpreter import triton_version
from support.machines import skip_unless_triton_knows, triton_kernels

from gemm_backends._spec.limits.loader import current_limits

_FP16, _BF16 = r"mma\.sync.*\.f16\.f16", r"mma\.sync.*\.bf16\.bf16"
_ADA = (r"mma\.sync.*e4m3\.e4m3", r"mma\.sync.*e4m3\.e5m2", _FP16, _BF16, "tf32")
_BLACKWELL = ("tcgen05.*f8f6f4", "tcgen05.*f8f6f4", "tcgen05.*kind::f16", "tcgen05.*kind::f16", "tf32")
_RDNA4 = ("v_wmma.*_fp8_fp8", "v_wmma.*_f16$", "v_wmma.*_f16$", "v_wmma.*_bf16", None)
# The instruction for e4m3 x e4m3, e4m3 x e5m2, FP16, BF16 and float32. None: no matrix instruction.
INSTRUCTIONS = {
    "sm_80": (_FP16, _FP16, _FP16, _BF16, "tf32"),
    "sm_86": (_FP16, _FP16, _FP16, _BF16, "tf32"),
    "sm_89": _ADA,
    "sm_90": ("wgmma.*e4m3.e4m3", "wgmma.*e4m3.e5m2", r"wgmma.*\.f16\.f16", "wgmma.*bf16.bf16", "tf32"),
    "sm_100": _BLACKWELL,
    "sm_103": _BLACKWELL,
    "sm_107": _BLACKWELL,
    "sm_110": _BLACKWELL,
    "sm_120": _ADA,
    "sm_121": _ADA,
    "gfx90a": (r"v_mfma.*\df16", r"v_mfma.*\df16", r"v_mfma.*\df16", "v_mfma.*bf16", "v_mfma.*4f32"),
    "gfx942": ("v_mfma.*_fp8_fp8", "v_mfma.*_bf8_fp8", "v_mfma.*_f16", "v_mfma.*_bf16", "v_mfma.*4_f32"),
    "gfx950": ("v_mfma.*(f8f6f4|_fp8_fp8)", "v_mfma.*f8f6f4", "v_mfma.*_f16", "v_mfma.*_bf16", "v_mfma.*4_f32"),
    "gfx1200": _RDNA4,
    "gfx1201": _RDNA4,
    "gfx1250": ("v_wmma.*_f16$",) * 3 + ("v_wmma.*_bf16", "v_wmma.*4_f32"),
}
BEFORE_3_7 = {
    **{name: (INSTRUCTIONS[name][0], "v_mfma.*_f16", *INSTRUCTIONS[name][2:]) for name in ("gfx942", "gfx950")},
    "gfx1250": (None,) * 5,
    "sm_121": INSTRUCTIONS["sm_86"],
}
EVERY_KERNEL_ON = ("gfx942", "gfx950", "sm_89", "sm_100")
SAMPLE = ("blockwise", "decode", "grouped", "experts' first", "cast")  # for the others, without --thorough
KINDS = {
    "rowwise": 0,
    "blockwise": 0,
    "mxfp8": 0,
    "grouped": 0,
    "grouped decode": 0,
    "experts' first": 0,
    "experts' first decode": 0,
    "gated": 0,
    "grouped along K": 0,
    "unaligned": 0,
    "decode": 1,
    "foreign": 2,
    "rebase": 2,
    "exact": 2,
    "bfloat16": 3,
    "mxfp4 decode": 3,
    "nvfp4 prefill": 3,
    "float32": 4,
}
IN_MXFP8 = ("mxfp8", "grouped decode", "experts' first")
BLOCK_SCALED = "block_scale|_scale_f32"


def compiled(need, module, architecture, *cases):
    """What the module reports of each kernel, all of which are within the architecture's limits."""
    need(triton_version() >= (3, 6), "Triton 3.6 or later")
    skip_unless_triton_knows(architecture)
    kernels = [json.loads(line) for line in output_of(module, architecture, *cases).splitlines()]
    shared_bytes = current_limits().architectures[architecture].shared_memory_kib * 1024
    assert [kernel for kernel in kernels if kernel["shared"] > shared_bytes or kernel["threads"] > 1024] == []
    assert [kernel for kernel in kernels if kernel["shared pairs"] or kernel["spills"]] == []
    return kernels


def assert_instructions(architecture, kernel, kind):
    wanted = (INSTRUCTIONS | (BEFORE_3_7 if triton_version() < (3, 7) else {}))[architecture][kind]
    if kernel["case"] in IN_MXFP8 and current_limits().architectures[architecture].scales_mxfp8:
        wanted = BLOCK_SCALED
    found = kernel["instructions"]
    assert bool(found) == bool(wanted) and all(re.search(wanted, name) for name in found), kernel
    if kind == 0 and architecture.startswith("sm_"):
        assert kernel["copies vectors"] == (kernel["case"] != "unaligned"), kernel


def test_no_architecture_is_left_out():
    assert set(INSTRUCTIONS) == set(current_limits().architectures) - {"cpu", "unknown"}


@pytest.mark.parametrize("architecture", INSTRUCTIONS)
def test_kernels_compile_onto_the_matrix_units(need, request, thorough, architecture):
    thorough(architecture in ("sm_107", "sm_110"))  # which differ from sm_103 in little but their name
    whole = architecture in EVERY_KERNEL_ON or request.config.getoption("thorough")
    kernels = compiled(need, "support.cross_compile", architecture, *(() if whole else SAMPLE))
    products = [kernel for kernel in kernels if "gemm" in kernel["kernel"]]
    in_four_bits = {f"{name} in hardware" for name in current_limits().architectures[architecture].four_bit}
    assert {kernel["case"] for kernel in products} == ({*KINDS, *in_four_bits} if whole else set(KINDS) & set(SAMPLE))
    for kernel in products:
        case, found = kernel["case"], kernel["instructions"]
        if case in KINDS:  # OCP data is converted for FNUZ tensor cores; FNUZ data is widened everywhere else
            assert_instructions(
                architecture, kernel, 0 if (architecture, case) == ("gfx942", "foreign") else KINDS[case]
            )
        elif case.startswith("mxfp4") or architecture.startswith("sm_"):
            assert found and all(re.search(BLOCK_SCALED, each) for each in found), kernel

    if whole:
        assert {kernel["kernel"] for kernel in kernels} == triton_kernels(architecture)


@pytest.mark.parametrize("architecture", INSTRUCTIONS)
def test_every_listed_tile_compiles_onto_the_matrix_units(need, thorough, architecture):
    thorough(True)
    for kernel in compiled(need, "support.tile_sweep", architecture):
        assert_instructions(architecture, kernel, KINDS.get(kernel["case"], 0))


def test_rdna4_has_the_registers_for_its_mxfp8_tiles(need):
    """A scale for each of 128 columns took it 200 registers too many."""
    assert len(compiled(need, "support.tile_sweep", "gfx1201", "mxfp8")) > 1


@pytest.mark.parametrize(
    ("code", "count"),
    [
        (".L_x_1:\n LDL R2, [R1]\n QGMMA.64x8x32 R4\n STL [R1], R2\n @P0 BRA `(.L_x_1)\n LDL R3, [R1]", 2),
        (".LBB0_1:\n scratch_load_b32 v1\n.LBB0_2:\n v_mfma_f32 a0\n s_cbranch_scc1 .LBB0_2\n s_branch .LBB0_1", 0),
        (".LBB0_2: ; Loop\n v_wmma_f32 v0\n scratch_store_b32 v1\n s_cbranch_vccnz .LBB0_2", 1),
    ],
)
def test_spills_are_counted_only_in_the_main_loop(need, code, count):
    need(triton_version() >= (3, 6), "Triton 3.6 or later")
    from support.machine_code import loop_spills

    assert loop_spills(code) == count


def test_only_our_kernels_lose_the_hint_to_preload_arguments(need, tmp_path):
    need(triton_version() >= (3, 6), "Triton 3.6 or later")
    printed = subprocess.check_output(
        [sys.executable, "-m", "support.neighbour_kernel"],
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[1],
        text=True,
    )
    ours, theirs, restored = printed.split()
    assert (ours, restored) == ("False", "True")
    assert theirs == "True" or triton_version() > (3, 6)  # later ones leave the hint out by themselves
