"""Where the shared tests run: the CPU, and either a real GPU or an sm_90 emulated in host memory."""

import ctypes
import dataclasses
import os
import subprocess
import zlib
from pathlib import Path

import pytest
import torch
from support import interpreter

import gemm_backends as gb
from gemm_backends import _cache, _device, _vendor

HAS_GPU = torch.cuda.is_available()
CAN_EMULATE = not HAS_GPU and interpreter.install()
GPU_BACKENDS = ("cublaslt", "widen", "triton", None)


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", help="I/N runs the I-th of N equal parts of the selected tests.")


def pytest_configure(config):
    os.environ.pop("GEMM_BACKENDS_LIMITS", None)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[(index - 1) * len(items) // count : index * len(items) // count]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seed(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


def _forget():
    _cache.clear_all()
    _vendor.library.cache_clear()
    _vendor.handle.cache_clear()


@pytest.fixture(scope="session")
def stand_in_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("stand_in") / "libcublaslt_stand_in.so"
    source = Path(__file__).parent / "support" / "cublaslt_stand_in.cpp"
    subprocess.run(
        [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O2",
            "-fno-strict-aliasing",
            "-shared",
            "-fPIC",
            source,
            "-o",
            path,
        ],
        check=True,
    )
    return path


@pytest.fixture
def stand_in(stand_in_path, monkeypatch):
    """Makes CPU tensors pass for sm_90 ones. Yields a function from a name to one of the stand-in's counters."""

    def describe(device, limits, real=_device._describe_real):
        if device.type != "cpu":
            return real(device, limits)
        if limits not in described:  # with few multiprocessors, since the interpreter is slow to start a program
            described[limits] = dataclasses.replace(
                _device.describe_architecture("sm_90", limits), has_triton=CAN_EMULATE, multiprocessors=4
            )
        return described[limits]

    described = {}
    monkeypatch.setattr(_device, "_describe_real", describe)
    monkeypatch.setattr(_vendor, "library_path", lambda name: stand_in_path)
    _forget()
    library = ctypes.CDLL(str(stand_in_path))
    yield lambda name: ctypes.c_int64.in_dll(library, f"stand_in_{name}")
    ctypes.c_int64.in_dll(library, "stand_in_has_no_kernels").value = 0
    _forget()


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    """A function that puts YAML text, or bytes, in force as the user's limits file."""

    def write(content):
        path = tmp_path / f"limits{len(list(tmp_path.iterdir()))}.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setenv("GEMM_BACKENDS_LIMITS", str(path))
        _cache.clear_all()
        return path

    yield write
    _cache.clear_all()


def _enter(request, place):
    if place == "emulated":
        if not CAN_EMULATE:
            pytest.skip("emulating a GPU needs Triton 3.6 or later")
        request.getfixturevalue("stand_in")
    return "cuda" if place == "cuda" else "cpu"


_GPU = "cuda" if HAS_GPU else "emulated"
_GPU_MARKS = [pytest.mark.gpu] if HAS_GPU else []


@pytest.fixture(params=["cpu", pytest.param(_GPU, marks=_GPU_MARKS)])
def device(request):
    return _enter(request, request.param)


@pytest.fixture(params=[pytest.param(_GPU, marks=_GPU_MARKS)])
def any_gpu(request):
    """The real GPU, or failing that the emulated one."""
    return _enter(request, request.param)


@dataclasses.dataclass
class Target:
    """A device with one backend pinned, so that a fallback cannot pass for it. None lets the planner choose."""

    device: str
    backend: str | None

    def matmul(self, a, b, **options):
        return gb.matmul(a, b, backend=self.backend, **options)

    def linear(self, x, weight, bias=None, **options):
        return gb.linear(x, weight, bias, backend=self.backend, **options)


# What each backend must run. The others refuse, which test_planner.py checks.
_RECIPES = {"cublaslt": ("tensorwise", "rowwise", "blockwise"), "widen": ("mxfp8",)}
_ALL_RECIPES = ("tensorwise", "rowwise", "blockwise", "mxfp8")


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs on every backend; if it takes `recipe` too, in every recipe of that backend."""
    if "target" not in metafunc.fixturenames:
        return
    places = [("cpu", "reference"), *((_GPU, backend) for backend in GPU_BACKENDS), *[("cuda", "reference")] * HAS_GPU]
    with_recipe = "recipe" in metafunc.fixturenames
    cases = [
        pytest.param(
            *[(place, backend), recipe][: 1 + with_recipe],
            id="-".join(filter(None, (place, backend or "default", recipe))),
            marks=_GPU_MARKS if place == "cuda" else [],
        )
        for place, backend in places
        for recipe in (_RECIPES.get(backend, _ALL_RECIPES) if with_recipe else [None])
    ]
    metafunc.parametrize(["target", "recipe"][: 1 + with_recipe], cases, indirect=["target"])


@pytest.fixture
def target(request):
    place, backend = request.param
    device = _enter(request, place)
    if backend is not None and backend not in gb.available_backends(device):
        # On Hopper every backend must load, so that a broken build cannot pass as a run of skips.
        assert place == "cuda" and torch.cuda.get_device_capability() != (9, 0), f"{backend} is not available"
        pytest.skip(f"{backend} is not available on this GPU")
    return Target(device, backend)
