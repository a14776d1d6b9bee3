"""Compiles CUDA C++ for sm_90a, and keeps the result on disk."""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch

from gemm_backends._runtime import compiling, cuda_source
from gemm_backends._runtime.files import cache_folder, replace_file

_OPTIONS = (
    b"--gpu-architecture=sm_90a",
    b"--std=c++17",
    b"--device-as-default-execution-space",  # for lambdas
    b"--no-source-include",  # or it could read files that the cache's key does not cover
)
_DIGEST_BYTES = 32

_unstored: dict[Path, bytes] = {}  # what the cache could not take


@functools.cache
def _version() -> tuple[int, int] | str:
    """That of the copy that torch links, else of a wheel's or the toolkit's; or why there is none."""
    _preload(Path(torch.__file__).parent / "lib" / "libcaffe2_nvrtc.so")  # cuda-bindings prefers a copy that is loaded
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except ImportError as error:
        return f"it needs the cuda-bindings package to reach NVRTC ({error})"
    except RuntimeError as error:
        return f"NVRTC, which CUDA builds of torch bring, cannot be loaded ({str(error).strip()})"
    # NVRTC 13.0 does not look for its builtins in its own folder, and pathfinder helps only a copy that it loads.
    folder = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or "").parent
    _preload(folder / f"libnvrtc-builtins.so.{major}.{minor}")
    return major, minor


def _preload(library: Path) -> None:
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(library))


def unavailable() -> str | None:
    version = _version()
    return version if isinstance(version, str) else None


@functools.lru_cache(maxsize=16)
def _digest(headers: tuple[tuple[str, str], ...]) -> bytes:
    return hashlib.sha256(repr(headers).encode()).digest()


def cubin(source: cuda_source.Source) -> bytes:
    """Raises RuntimeError if it does not compile. A damaged entry is replaced, and an unwritable cache ignored."""
    if reason := unavailable():
        raise RuntimeError(reason)
    text, headers = source.text, cuda_source.includable(source.file.parent)
    name = hashlib.sha256(_digest(tuple(headers.items())) + repr((text, _OPTIONS, _version())).encode()).hexdigest()
    path = cache_folder() / "kernels" / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return _unstored.get(path) or compiling.compiled(name, functools.partial(_compile_into, path, text, headers))


def _compile_into(path: Path, text: str, headers: Mapping[str, str]) -> bytes:
    code = _compile(text, headers)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, hashlib.sha256(code).digest() + code)
    except OSError:
        _unstored[path] = code
    return code


def _compile(text: str, headers: Mapping[str, str]) -> bytes:
    from cuda.bindings import nvrtc

    names, contents = ([each.encode() for each in part] for part in (headers, headers.values()))
    status, program = nvrtc.nvrtcCreateProgram(text.encode(), b"variant.cu", len(names), contents, names)
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise RuntimeError(f"NVRTC failed: {log[:-1].decode(errors='replace')}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
