"""The GPUs that tests emulate in host memory, and what each one's library offers, by the vendors' contracts."""

import ctypes
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

import gemm_backends as gb
from gemm_backends._runtime import cache, launches, probe, vendor
from gemm_backends.backends._hopper.backend import HopperBackend
from support import cuda_emulator
from support.interpreter import triton_version
from support.oracle import E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ

# Each architecture with a vendor library, and the recipes that the library's backend must run there.
_PLAIN = ("tensorwise", "rowwise")
LIBRARY_RECIPES = {
    "sm_89": _PLAIN,
    "sm_90": (*_PLAIN, "blockwise"),
    **dict.fromkeys(("sm_100", "sm_103", "sm_107", "sm_110", "sm_120", "sm_121"), (*_PLAIN, "mxfp8")),
    **dict.fromkeys(("gfx942", "gfx1200", "gfx1201"), _PLAIN),
    **dict.fromkeys(("gfx950", "gfx1250"), (*_PLAIN, "mxfp8")),
}
# The whole suite runs on these. The others differ from one of them in little but their name.
FULLY_EMULATED = ("sm_90", "sm_89", "sm_100", "gfx942", "gfx950", "gfx1250")
GFX1250_MXFP8 = Path(__file__).with_name("gfx1250_mxfp8.yaml")


def library_of(architecture):
    return "hipblaslt" if architecture.startswith("gfx") else "cublaslt"


def library_multiplies(architecture, recipe, dtypes):
    if (architecture, recipe) == ("gfx1250", "mxfp8"):
        return set(dtypes) <= {E4M3, E4M3_FNUZ}
    return library_of(architecture) == "hipblaslt" or not set(dtypes) <= {E5M2, E5M2_FNUZ}


def triton_kernels(architecture):
    """The names of those that it can launch."""
    source = "".join(path.read_text() for path in Path(gb.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"@jit_kernel\ndef (\w+_kernel)\(", source))
    has_tma = architecture in ("sm_90", "sm_100", "sm_103", "sm_107", "sm_110")
    return names if has_tma else names - {"large_gemm_kernel"}


def triton_knows(architecture):
    return architecture not in ("sm_107", "sm_110") or triton_version() >= (3, 8)


def skip_unless_triton_knows(architecture):
    if not triton_knows(architecture):
        pytest.skip(f"this Triton cannot compile for {architecture}")


_BUILD = tempfile.TemporaryDirectory(prefix="stand_ins")


@functools.cache
def stand_in_path(library):
    path = Path(_BUILD.name) / f"lib{library}.so"
    source = Path(__file__).parents[1] / "stand_ins" / f"{library}.cpp"
    options = ("-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-Bsymbolic")
    subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", path], check=True)
    return path


def _describer(has_triton, has_cuda):
    def describe(device, limits, not_now=None, real=probe._describe_real):
        if device.type != "cpu":
            return real(device, limits, not_now)
        found = real.__wrapped__(device, limits, not_now)
        return dataclasses.replace(found, has_triton=has_triton, lacks_nvrtc=None if has_cuda else found.lacks_nvrtc)

    return functools.cache(describe)


_HOPPER_OFFERS = {name: getattr(HopperBackend, name) for name in ("routes", "four_bit_routes")}


def _routes_of_a_whole_card(backend, routes, problem, device):
    """Other backends' times ignore the few multiprocessors, so `hopper` would never be chosen, or prepared for."""
    return routes(backend, problem, dataclasses.replace(device, multiprocessors=device.rates.multiprocessors))


_describers = {}
_OWN_SETTINGS = {
    "cublaslt": ("stream_is_blocking",),
    "hipblaslt": ("always_splits", "stale_bias_type", "has_racy_kernels"),
}


class Machine:
    """Makes CPU tensors pass for a GPU's. A test sets `stream`, and the stand-in's variables as items."""

    def __init__(self, architecture, monkeypatch, has_triton, fresh, has_cuda=False):
        """Unless `fresh`, routes that passed their known-answer check in an earlier test are not checked again."""
        self.architecture, self.library, self.stream = architecture, library_of(architecture), 0
        self._stand_in = ctypes.CDLL(str(stand_in_path(self.library)))
        own = _OWN_SETTINGS[self.library]
        for name in ("version", "capturing", "has_no_kernels", "ignores_scales", "fails_to_launch", *own):
            self[name] = 0
        self["architecture"] = int("".join(filter(str.isdigit, architecture)))

        def on_cpu(module, name, emulated):
            real = getattr(module, name)
            monkeypatch.setattr(module, name, lambda device: emulated() if device.type == "cpu" else real(device))

        # Few multiprocessors, since the interpreter is slow to start a program.
        on_cpu(probe, "identify", lambda: (architecture, architecture, 4))
        on_cpu(vendor, "capturing", lambda: bool(self["capturing"]))
        on_cpu(vendor, "stream_getter", lambda: lambda: self.stream)
        monkeypatch.setattr(vendor, "is_blocking", lambda stream: bool(self["stream_is_blocking"]))
        describe = _describer(has_triton, has_cuda)
        monkeypatch.setattr(
            probe,
            "_describe_real",
            describe if fresh else _describers.setdefault((architecture, has_triton, has_cuda), describe),
        )
        monkeypatch.setattr(vendor, "library_path", stand_in_path)
        if has_cuda:
            monkeypatch.setattr(launches, "load", cuda_emulator.load)
            for name, routes in _HOPPER_OFFERS.items():
                monkeypatch.setattr(HopperBackend, name, functools.partialmethod(_routes_of_a_whole_card, routes))
        forget()

    def __getitem__(self, name):
        return ctypes.c_int64.in_dll(self._stand_in, f"stand_in_{name}").value

    def __setitem__(self, name, value):
        ctypes.c_int64.in_dll(self._stand_in, f"stand_in_{name}").value = value


def forget():
    cache.clear_all()
    vendor.library.cache_clear()
    vendor.handles.cache_clear()
