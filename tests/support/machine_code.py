"""Reads what Triton compiled: its resources, its matrix instructions, and the spills in its main loop."""

import re
import subprocess
import tempfile

import triton

MATRIX_INSTRUCTION = re.compile(r"\b(?:v_mfma|v_wmma|mma\.sync|wgmma\.mma_async|tcgen05\.mma)[\w.:]*")
_MULTIPLIES = re.compile(r"v_mfma|v_wmma|MMA\b")
_SPILL = re.compile(r"\b(?:LDL|STL)\b|scratch_(?:load|store)|Folded (?:Spill|Reload)")
_LABEL, _BRANCH = re.compile(r"(\.L\w+):"), re.compile(r"(?:BRA|s_c?branch)\b.*?(\.L\w+)|s_cbranch\w+ (\.L\w+)")


def report(launch):
    kernel = launch.compile()
    assembly = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    return {
        "kernel": launch.kernel,
        "shared": kernel.metadata.shared,
        "threads": kernel.metadata.num_warps * kernel.metadata.target.warp_size,
        "shared pairs": shared_pairs(assembly),
        "instructions": sorted(set(MATRIX_INSTRUCTION.findall(assembly))),
        "copies vectors": bool(re.search(r"cp\.async\.(cg|bulk)", assembly)),
        "spills": loop_spills(assembly if "amdgcn" in kernel.asm else _sass(kernel.asm["cubin"])),
    }


def loop_spills(code):
    """The loads and stores of spilled registers in the shortest loop that multiplies matrices, or else in any."""
    lines = code.splitlines()
    labels = {found[1]: at for at, line in enumerate(lines) if (found := _LABEL.match(line.strip()))}
    jumps = [(labels[found[found.lastindex]], at) for at, line in enumerate(lines) if (found := _BRANCH.search(line))]
    loops = ["\n".join(lines[start:end]) for start, end in jumps if start < end]
    main = sorted(filter(_MULTIPLIES.search, loops), key=len)[:1]
    return max((len(list(filter(_SPILL.search, loop.splitlines()))) for loop in main or loops), default=0)


def shared_pairs(ptx):
    """FP8 pairs that are the low half of a word and are also read as integers, for which ptxas leaves garbage."""
    pairs = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.\w+\s+(%rs\d+)", ptx))
    packed = set(re.findall(r"mov\.b32\s+%r\d+,\s*\{(%rs\d+),\s*%rs\d+\}", ptx))
    others = re.findall(r"(?:cvt\.[us]\d+\.[us]\d+|sh[lr]\.\w+|and\.\w+|x?or\.\w+|st\.\S+)\s[^,;]*,([^;]*);", ptx)
    return len(pairs & packed & set(re.findall(r"%rs\d+", " ".join(others))))


def _sass(cubin):
    """Nothing for a kernel with no stack, which is quicker to find out, or for one that went only as far as PTX."""
    if not cubin.startswith(b"\x7fELF"):
        return ""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin), file.flush()
        tools = triton.knobs.nvidia
        if " STACK:0 " in subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True):
            return ""
        return subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL)
