"""Where the shared tests run: the CPU, and either a real GPU or several GPUs emulated in host memory."""

import dataclasses
import gc
import os
import sys
import zlib

import pytest
import torch
from support import interpreter, machines
from support.oracle import RECIPES

import gemm_backends as gb
from gemm_backends._cli import main
from gemm_backends._runtime import cache, nvrtc, probe
from gemm_backends.backends._hopper.designs import DESIGNS

HAS_GPU = torch.cuda.is_available()
CAN_EMULATE = not HAS_GPU and interpreter.install()


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", help="I/N runs the I-th of N equal parts of the selected tests.")
    parser.addoption("--require-tools", action="store_true", help="Fail, not skip, when an optional tool is missing.")
    parser.addoption("--thorough", action="store_true", help="Also run the slow cases that others mostly cover.")


def pytest_configure(config):
    os.environ.pop("GEMM_BACKENDS_LIMITS", None)
    os.environ["GEMM_BACKENDS_TUNING"] = os.path.join(os.devnull, "untuned.json")
    if "PYTEST_XDIST_WORKER" in os.environ or config.getoption("shard") != "1/1":
        torch.set_num_threads(1)
    chosen = config.getoption("gemm_device") or ""
    if chosen.startswith("cuda:") and HAS_GPU:
        torch.cuda.set_device(chosen)
    if not config.getoption("thorough"):
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # scalar CPU code builds more quickly
        if CAN_EMULATE:
            interpreter.enlarge_tiles()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[(index - 1) * len(items) // count : index * len(items) // count]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    gc.freeze()  # or every full collection walks through all of torch and the cases


@pytest.fixture(autouse=True)
def _seed(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def _return_memory():
    """The workers share one card, and what each keeps cached would starve the largest tests."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture
def need(request):
    """need(found, what) returns `found`, or skips the test for want of an optional tool."""

    def check(found, what):
        if not found:
            (pytest.fail if request.config.getoption("require_tools") else pytest.skip)(f"needs {what}")
        return found

    return check


@pytest.fixture
def kernel_cache(need, tmp_path, monkeypatch):
    """An empty folder for what NVRTC compiles."""
    need(nvrtc.unavailable() is None, "NVRTC, from the contracts extra")
    monkeypatch.setenv("GEMM_BACKENDS_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def thorough(request):
    """thorough(condition) leaves the case to a run with `--thorough`, if the condition holds."""

    def check(condition):
        if condition and not request.config.getoption("thorough"):
            pytest.skip("needs --thorough")

    return check


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command line. Returns its exit status (or message) and its output."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gemm-backends", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def emulate(monkeypatch, need):
    """A function from an architecture to a `Machine`, as which the CPU then passes."""

    def start(architecture, *, triton=True, fresh=True, cuda=False):
        if triton and HAS_GPU:
            pytest.skip("Triton's interpreter is off where there is a GPU")
        need(CAN_EMULATE or not triton, "Triton 3.6 or later, to emulate a GPU")
        return machines.Machine(architecture, monkeypatch, triton, fresh, cuda)

    yield start
    machines.forget()


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    """A function that puts YAML text, or bytes, in force as the user's limits file."""

    def write(content):
        path = tmp_path / f"limits{len(list(tmp_path.iterdir()))}.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setenv("GEMM_BACKENDS_LIMITS", str(path))
        cache.clear_all()
        return path

    yield write
    cache.clear_all()


@pytest.fixture
def prefer(monkeypatch):
    """A function that makes `hopper` take one of its routes wherever that applies, however small the product."""

    def choose(route):
        for design in (design for name, design in DESIGNS.items() if name != route):

            def slow(*arguments, ranked=design.ranked):
                return [(seconds + 1, tiles) for seconds, tiles in ranked(*arguments)]

            monkeypatch.setattr(design, "ranked", slow)
        cache.clear_all()

    yield choose
    cache.clear_all()


def _enter(request, place):
    """A place is "cpu", "cuda" or an architecture. Returns its torch device, and its `Machine` if it has one."""
    if place in ("cpu", "cuda"):
        return place, None
    if place == "gfx1250":
        request.getfixturevalue("monkeypatch").setenv("GEMM_BACKENDS_LIMITS", str(machines.GFX1250_MXFP8))
    return "cpu", request.getfixturevalue("emulate")(place, fresh=False)


_GPU = "cuda" if HAS_GPU else "sm_90"
_GPU_MARKS = [pytest.mark.gpu] if HAS_GPU else []


@pytest.fixture(params=["cpu", pytest.param(_GPU, marks=_GPU_MARKS)])
def device(request):
    return _enter(request, request.param)[0]


@pytest.fixture(params=[pytest.param(_GPU, marks=_GPU_MARKS)])
def any_gpu(request):
    """The real GPU, or failing that an emulated sm_90."""
    return _enter(request, request.param)[0]


@pytest.fixture(params=[pytest.param(_GPU, marks=_GPU_MARKS)])
def quick_gpu(request, emulate):
    """The same with no Triton, whose interpreter is slow."""
    return "cuda" if HAS_GPU else (emulate(request.param, triton=False, fresh=False), "cpu")[1]


@pytest.fixture
def gemms(monkeypatch):
    """gemms(model, x) gives the result, and the inputs of the products that its quantised layers made."""
    inputs = []
    for module in ("_fused_calls", "_quantized"):
        name = f"gemm_backends.nn.{module}.linear"
        monkeypatch.setattr(name, lambda x, *rest, **named: (inputs.append(x), gb.linear(x, *rest, **named))[1])

    def run(model, x):
        inputs.clear()
        return model(x), list(inputs)

    return run


@pytest.fixture
def hopper(any_gpu):
    """The same, for tests that change sm_90's limits."""
    if probe.describe(any_gpu).architecture != "sm_90":
        pytest.skip("needs sm_90")
    return any_gpu


@pytest.fixture(params=[pytest.param(_GPU, marks=_GPU_MARKS)])
def hopper_kernels(request, emulate):
    """A device on which the `hopper` backend runs: a real sm_90, or an emulated one that runs its kernels' text."""
    if not HAS_GPU:
        emulate(request.param, fresh=False, cuda=True)
        return "cpu"
    if probe.describe("cuda").architecture != "sm_90":
        pytest.skip("needs sm_90")
    return "cuda"


@dataclasses.dataclass
class Target:
    """A device with one backend pinned, so that a fallback cannot pass for it. None lets the planner choose."""

    device: str
    architecture: str
    backend: str | None
    machine: machines.Machine | None

    @property
    def is_library(self):
        return self.backend in ("cublaslt", "hipblaslt")

    @property
    def calls_fp8_library(self):
        return self.is_library or self.backend == "rebase"

    def has_only_fp8_sums(self, recipe):
        return self.calls_fp8_library or (self.backend == "hopper" and recipe != "mxfp8")

    def matmul(self, a, b, **options):
        return self._counted(gb.matmul, a, b, **options)

    def linear(self, x, weight, bias=None, **options):
        return self._counted(gb.linear, x, weight, bias, **options)

    def _counted(self, function, a, *arguments, **options):
        """Asserts that a backend which rests on the vendor library did call its stand-in."""
        if torch.compiler.is_compiling() or not (self.machine and (self.calls_fp8_library or self.backend == "widen")):
            return function(a, *arguments, backend=self.backend, **options)
        before = self.machine["products"]
        result = function(a, *arguments, backend=self.backend, **options)
        assert self.machine["products"] > before or 0 in (a.shape[-1], result.numel())
        return result


def _targets(config):
    """Each (place, backend) with the recipes that it must run. The others it refuses, which test_planner.py checks."""

    def on(place, architecture, everything):
        library, recipes = machines.library_of(architecture), machines.LIBRARY_RECIPES.get(architecture, ())
        if place == "cuda" and architecture == "gfx1250":
            recipes = recipes[:2]
        if recipes:
            yield place, library, recipes
        if recipes and (everything or place == "gfx942"):
            yield place, "widen", ("mxfp8",)
        if recipes and (place == "cuda" or place == "gfx942"):
            yield place, "rebase", ("mxfp8",)
        if (place, architecture) == ("cuda", "sm_90"):  # too many kernels to compile for the CPU
            yield from ((place, backend, RECIPES) for backend in ("hopper", "hopper.prefill"))
            yield place, "hopper.rebased", ("mxfp8",)
        if everything:
            yield from ((place, backend, RECIPES) for backend in ("triton", None))

    yield "cpu", "reference", RECIPES
    chosen = config.getoption("gemm_device") or ""
    if HAS_GPU:
        yield from on("cuda", probe.describe("cuda").architecture, True)
        yield "cuda", "reference", RECIPES
    elif chosen.startswith(("sm_", "gfx")):
        yield from on(chosen, chosen, True)
    else:
        for architecture in machines.FULLY_EMULATED:
            yield from on(architecture, architecture, architecture == "sm_90")


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs on every backend; if it takes `recipe` too, in every recipe of that backend."""
    if "target" not in metafunc.fixturenames:
        return
    with_recipe = "recipe" in metafunc.fixturenames
    cases = [
        pytest.param(
            *[(place, backend), recipe][: 1 + with_recipe],
            id="-".join(filter(None, (place, backend or "default", recipe))),
            # Each worker that meets an emulated route repeats its known-answer checks, which are slow there.
            marks=_GPU_MARKS if place == "cuda" else [pytest.mark.xdist_group(f"{place}-{backend}")],
        )
        for place, backend, recipes in _targets(metafunc.config)
        for recipe in (recipes if with_recipe else [None])
    ]
    metafunc.parametrize(["target", "recipe"][: 1 + with_recipe], cases, indirect=["target"])


@pytest.fixture
def target(request, thorough):
    place, backend = request.param
    thorough(place == "sm_90" and backend in (None, "widen") and not request.config.getoption("gemm_device"))
    device, machine = _enter(request, place)
    if backend and "." in backend:
        backend, route = backend.split(".")
        request.getfixturevalue("prefer")(route)
    # Not a skip, so that a broken build cannot pass.
    assert backend is None or backend in gb.available_backends(device)
    return Target(device, probe.describe(device).architecture, backend, machine)
