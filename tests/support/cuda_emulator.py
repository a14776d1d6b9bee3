"""Runs the CUDA kernels' own text on the CPU, with host code in place of each `asm`. See stand_ins/hopper.cpp.

GEMM_BACKENDS_SCHEDULE=<number> picks other random schedules. If libasan is in LD_PRELOAD, the kernels are built for it.
"""

import ctypes
import fcntl
import functools
import hashlib
import itertools
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from gemm_backends._runtime import cuda_source, recording
from gemm_backends._runtime.arguments import Layout

_STAND_INS = Path(__file__).parents[1] / "stand_ins"
_OPTIONS = ["-std=c++17", "-w", "-fPIC", "-shared", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"]
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    _OPTIONS += ["-g", "-fsanitize=address", "--param=asan-stack=0"]  # it cannot follow the fibers' stacks
_KERNEL_OPTIONS = ("-Og", "-finline-small-functions", "-fno-exceptions", "-fno-gnu-unique", "-Wl,-Bsymbolic")


class KernelFault(AssertionError):
    """Not a RuntimeError, which the library would take for a reason to try another route."""


# Statements by instruction. In both, TYPE stands for one of emu::Type.
_INSTRUCTIONS = {
    "mapa.shared::cluster.u32 %0, %1, %2;": "%0 = map_to_cta(%1, %2)",
    "{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }": (
        '%0 = threadIdx.x % 32 == __builtin_ctz(exchange("elect", ~0u, 0).live)'
    ),
    "barrier.sync 0;": "sync_cta(false)",
    "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;": "sync_cluster()",
    "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;": "sync_cluster()",
    "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];": (
        "const float* at = four_floats(%4); %0 = at[0], %1 = at[1], %2 = at[2], %3 = at[3]"
    ),
    "ld.global.L2::128B.u32 %0, [%1];": "%0 = *%1",
    "mbarrier.init.shared::cta.b64 [%0], %1;": "barrier_init(%0, %1)",
    "mbarrier.inval.shared::cta.b64 [%0];": "barrier_retire(%0)",
    "mbarrier.arrive.shared::cta.b64 _, [%0];": "barrier_arrive(%0, 0)",
    "mbarrier.arrive.shared::cluster.b64 _, [%0];": "barrier_arrive(%0, 0)",
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;": "barrier_arrive(%0, %1)",
    "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }": (
        "barrier_wait(%1, %2), %0 = 1"
    ),
    "cp.async.ca.shared.global [%0], [%1], 4;": "cp_async(%0, %1, 4, 4)",
    "cp.async.cg.shared.global [%0], [%1], 16, %2;": "cp_async(%0, %1, 16, %2)",
    "cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;": "cp_async(%0, %1, %2, %3)",
    "lop3.b32 %0, %1, %2, %3, 0xCA;": "%0 = %1 & %2 | ~%1 & %3",
    "prmt.b32 %0, %1, %2, %3;": "%0 = %3 & 0x8888 ? ~0u : __byte_perm(%1, %2, %3)",  # signs are not modelled
    "mul.rn.f16x2 %0, %0, %1;": "%0 = multiply_pairs(f16, %0, %1)",
    "ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];": (
        "const uint4 at = *static_cast<const uint4*>(%4); %0 = at.x, %1 = at.y, %2 = at.z, %3 = at.w"
    ),
    "ex2.approx.ftz.f32 %0, %1;": "%0 = exp2f(%1)",
    "rcp.approx.ftz.f32 %0, %1;": "%0 = 1 / %1",
    "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];": "emu::arrive_after_cp_async(%0)",
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];": (
        "emu::tma_load(%0, %1, %2, %3, %4)"
    ),
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    " [%0], [%1, {%2, %3}], [%4], %5;": "emu::tma_load(%0, %1, %2, %3, %4)",
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    " [%0], [%1, {%2, %3}], [%4], %5;": "emu::tma_load(%0, %1, %2, %3, %4, %5)",
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;": (
        "emu::tma_store(%0, %1, %2, %3)"
    ),
    "cp.async.bulk.wait_group.read 0;": "emu::tma_store_wait()",
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};": "emu::stmatrix(%0, {%1, %2, %3, %4})",
    "wgmma.commit_group.sync.aligned;": "emu::wgmma_commit()",
    **{f"wgmma.wait_group.sync.aligned {count};": f"emu::wgmma_wait({count})" for count in range(8)},
    "cvt.f32.f16 %0, %1;": "%0 = emu::decode(f16, %1)",
    "{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }": (
        "%0 = emu::decode(f16, %2), %1 = emu::decode(f16, %2 >> 16)"
    ),
    "fma.rn.TYPEx2 %0, %0, %1, %0;": (
        "auto of = [&](int i) { return fmaf(decode(TYPE, %0 >> i), decode(TYPE, %1 >> i), decode(TYPE, %0 >> i)); };"
        " %0 = emu::pack(TYPE, of(0), of(16))"
    ),
    "max.xorsign.abs.TYPEx2 %0, %0, %1;": (
        "auto of = [&](int at) { return max(fabsf(decode(TYPE, %0 >> at)), fabsf(decode(TYPE, %1 >> at))); };"
        " %0 = emu::pack(TYPE, of(0), of(16)) ^ (%0 ^ %1) & 0x80008000"
    ),
    "cvt.rn.TYPEx2.f32 %0, %1, %2;": "%0 = emu::pack(TYPE, %2, %1)",
    "cvt.rn.f16x2.TYPEx2 %0, %1;": "%0 = convert_pair(f16, TYPE, %1)",
    "{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.rn.f16x2.TYPEx2 %0, x; cvt.rn.f16x2.TYPEx2 %1, y; }": (
        "%0 = convert_pair(f16, TYPE, %2), %1 = convert_pair(f16, TYPE, %2 >> 16)"
    ),
    "{ .reg .b16 x, y; cvt.rn.satfinite.TYPEx2.f16x2 x, %1; cvt.rn.satfinite.TYPEx2.f16x2 y, %2;"
    " mov.b32 %0, {x, y}; }": "%0 = convert_pair(TYPE, f16, %1) | convert_pair(TYPE, f16, %2) << 16",
    "{ .reg .b16 x, y; cvt.rn.satfinite.TYPEx2.f32 x, %2, %1; cvt.rn.satfinite.TYPEx2.f32 y, %4, %3;"
    " mov.b32 %0, {x, y}; }": "%0 = emu::pack(TYPE, %1, %2) | emu::pack(TYPE, %3, %4) << 16",
    "mul.rn.f16x2 %0, %0, %2; mul.rn.f16x2 %1, %1, %2;": (
        "%0 = multiply_pairs(f16, %0, %2), %1 = multiply_pairs(f16, %1, %2)"
    ),
    "{ .reg .b16 low, high; .reg .b32 both; mov.b32 {low, high}, %1; mov.b32 both, {high, high};"
    " mul.rn.bf16x2 %0, %0, both; }": "%0 = multiply_pairs(bf16, %0, (%1 >> 16) * 0x10001)",
}
_HOST_CODE = {
    instruction.replace("TYPE", name): statement.replace("TYPE", name)
    for instruction, statement in _INSTRUCTIONS.items()
    for name in ("e4m3", "e5m2", "f16", "bf16")
}
# Memory is coherent here, registers are not counted, and launches do not overlap.
_NO_EFFECT = re.compile(r"((fence|wgmma\.fence|prefetch|cp\.async\.bulk\.prefetch|setmaxnreg|griddepcontrol)\.[^;]*;)?")
_MMA = re.compile(
    r"{ \.reg \.pred p; setp\.ne\.s32 p, (?P<add>%\d+), 0; (\.reg \.b64 \w+; mov\.b64 [^;]*; )+"
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k\d+\.f32\.(?P<a>\w+)\.(?P<b>\w+) {[^}]*}, "
    r"(left|(?P<registers>{[^}]*})), right, p, 1, 1(, 0)?; }"
)
_ASM = re.compile(r'\basm\b\s*(?:volatile\s*)?\(((?:\s*"[^"]*")+)([^;]*)\);')
_OPERAND = re.compile(r'"[=+]?\w"\s*(\(.*?\))(?=\s*(?:[,:]\s*["\:]|:?\s*$))', re.DOTALL)
_KERNEL = re.compile(r"(\w+)\(const __grid_constant__ (\w+) (\w+)\)")


def _wgmma(instruction, operands):
    found = _MMA.fullmatch(instruction)
    if not found:
        raise KernelFault(f"cuda_emulator.py does not know the instruction {instruction!r}")
    count = int(found["n"]) // 2
    if operands[:count] != [operands[0].replace("[0]", f"[{i}]") for i in range(count)]:
        raise KernelFault("wgmma's accumulators must be one whole array")
    halves = re.findall(r"mov\.b64 (\w+), {(%\d+), (%\d+)}", instruction)
    descriptors = {name: f"emu::u64({high}) << 32 | {low}" for name, low, high in halves}
    setup = f"const unsigned words[] = {found['registers']}; " if found["registers"] else ""
    left = "0, words" if setup else f"{descriptors['left']}, nullptr"
    return setup + found.expand(rf"emu::wgmma(&%0, \g<n>, \g<a>, \g<b>, {left}, {descriptors['right']}, \g<add>)")


def _host_statement(asm):
    instruction = " ".join("".join(re.findall(r'"([^"]*)"', asm[1])).split())
    if _NO_EFFECT.fullmatch(instruction):
        return "{}"
    operands = _OPERAND.findall(asm[2])
    statement = _HOST_CODE.get(instruction) or _wgmma(instruction, operands)
    return "{ using namespace emu; " + re.sub(r"%(\d+)", lambda number: operands[int(number[1])], statement) + "; }"


def _static_shared(declaration):
    holder, place = f"Static{declaration.start()}", declaration.start()
    names = re.findall(r"(\w+)\s*[,;]", re.sub(r"\[[^]]*]|<.*>", "", declaration[1]))
    memory = f"static_cast<{holder}*>(emu::static_shared({place}, sizeof({holder})))"
    return f"struct {holder} {{ {declaration[1]} }};" + "".join(f" auto& {name} = {memory}->{name};" for name in names)


def _preprocessed(text, headers):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in headers:
            Path(folder, name).write_text(content)
        version = ("-D__CUDACC_VER_MAJOR__=12", "-D__CUDACC_VER_MINOR__=8")
        return _compiler("-E", "-P", "-xc++", f"-I{folder}", *version, "-", text=text)


def _host_text(text):
    text = _ASM.sub(_host_statement, text)
    if left := re.search(r"\b(asm|__asm__)\b.*", text):
        raise KernelFault(f"cuda_emulator.py cannot read {left[0]!r}")
    text = re.sub(r"extern __shared__ [^;]*?(\w+) (\w+)\[\];", r"\1* const \2 = (\1*)emu::dynamic_shared();", text)
    text = re.sub(r"__shared__ ([^;]*;)", _static_shared, text)
    return '#include "hopper.h"\n' + _KERNEL.sub(r"\1(const \2& \3)", text)


def _compiler(*options, text=None):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = [os.environ.get("CXX", "c++"), *options]
    done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise KernelFault(f"the kernel does not compile for the CPU:\n{done.stderr[:4000]}")
    return done.stdout


@functools.cache
def _folder():
    """One for each version of the emulator, which later runs and other workers share."""
    root = Path(tempfile.gettempdir()) / f"cuda_emulator_{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    assert root.lstat().st_uid == os.getuid(), f"{root} is another user's"
    own = [path.read_text() for path in (Path(__file__), _STAND_INS / "hopper.h", _STAND_INS / "hopper.cpp")]
    folder = root / _digest(repr((own, _OPTIONS, _compiler("--version"))))
    folder.mkdir(exist_ok=True)
    return folder


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _built(name, text, *options):
    """`text` is a function, since it is seldom needed. Its result stays beside the library, for error messages."""
    source, partial, library = (_folder() / f"{name}.{suffix}" for suffix in ("cpp", "partial", "so"))
    with source.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            source.write_text(text())
            _compiler(*_OPTIONS, f"-I{_STAND_INS}", source, *options, "-o", partial)
            partial.rename(library)
    return ctypes.PyDLL(str(library))  # which holds the GIL: the runtime has one set of fibers


@functools.cache
def _runtime():
    runtime = _built("runtime", (_STAND_INS / "hopper.cpp").read_text, "-O2", "-fno-semantic-interposition")
    runtime.launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint32] * 4, ctypes.c_uint64]
    runtime.launch.restype = ctypes.c_char_p
    return runtime


@functools.cache
def _module(text, headers):
    text = _preprocessed(text, headers)  # so that a change to one file rebuilds only the kernels that include it
    return _built(_digest(text), lambda: _host_text(text), *_KERNEL_OPTIONS, "-fsanitize=alignment", _runtime()._name)


def check_syntax(source):
    """Unlike NVRTC, this also looks up the names in templates that nothing instantiates."""
    text = _host_text(_preprocessed(source.text, cuda_source.includable(source.file.parent).items()))
    _compiler("-std=c++17", "-fsyntax-only", f"-I{_STAND_INS}", "-xc++", "-", text=text)


def _tensor_map(address, rows, row_bytes, stride, box_rows):
    sizes_fit = 0 < rows <= 2**32 and 0 < row_bytes <= 2**32 and 0 <= stride < 2**40 and 0 < box_rows <= 256
    if not sizes_fit or not address or address % 16 or stride % 16:
        raise KernelFault(f"the driver makes no tensor map of {(rows, row_bytes, stride, box_rows)} at {address:#x}")
    return struct.pack("5Q88x", address, rows, row_bytes, stride, box_rows)


def load(launches, device):
    """Stands in for `launches.load`. The schedule follows from torch's seed, and differs from one run to the next."""
    runs = [_launch(each) for each in launches]

    def run(addresses, stream):
        recording.spoil()
        for each in runs:
            each(addresses)

    return run


def _launch(launch):
    (_, name, threads, shared_bytes, _), ctas, cluster = launch.function, launch.ctas, launch.cluster
    module = _module(launch.source.text, tuple(cuda_source.includable(launch.source.file.parent).items()))
    layout, seeds = Layout(launch.arguments), itertools.count(torch.initial_seed())

    def run(given):
        fits = 0 < ctas < 2**31 and 0 < cluster <= 8 and 0 < threads <= 1024 and shared_bytes <= 227 * 1024
        if not fits or ctas % cluster:
            raise KernelFault(f"{name} cannot be launched with {ctas=}, {cluster=}, {threads=}, {shared_bytes=}")
        packed = layout.constants.copy()
        for at, (index, offset) in layout.pointers:
            struct.pack_into("Q", packed, at, given[index] + offset)
        for at, ((index, offset), *sizes) in layout.tensor_maps:
            packed[at : at + 128] = _tensor_map(given[index] + offset, *sizes)
        arguments = torch.tensor(list(packed), dtype=torch.uint8, device="cpu")  # aligned for maps
        seed = next(seeds) + (int(os.environ.get("GEMM_BACKENDS_SCHEDULE", 0)) << 32)
        if fault := _runtime().launch(module[name], arguments.data_ptr(), ctas, cluster, threads, shared_bytes, seed):
            raise KernelFault(f"{name}: {fault.decode()}")

    return run
