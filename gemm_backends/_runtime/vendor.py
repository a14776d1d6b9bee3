"""The vendor library that torch has loaded, its handles, and torch's current device, stream and allocator."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from gemm_backends._formats.views import dense_strides
from gemm_backends._runtime import recording
from gemm_backends._spec.errors import NotWhileCapturing

if TYPE_CHECKING:
    from gemm_backends._runtime import _native

_P = ParamSpec("_P")
_R = TypeVar("_R")
Launcher = Callable[[tuple[int, ...], int], None]  # takes addresses, then a stream

# Symbols are looked up through the part of torch that links each library, so a second copy is never loaded.
_LINKED_BY = {"cublaslt": "libtorch_cuda.so", "hipblaslt": "libtorch_hip.so"}
WARM_UP_FIRST = "call gemm_backends.warmup() before capturing"
_recordings = recording.active


def library_path(name: str) -> Path:
    return Path(torch.__file__).parent / "lib" / _LINKED_BY[name]


@functools.cache
def library(name: str) -> "_native.Library":
    """Raises ImportError without the native module, and RuntimeError without the library. Initialises no GPU."""
    from gemm_backends._runtime import _native

    return _native.Library(name, str(library_path(name)))


class Handles:
    """A library's handles on one device, which must exist: hipBLASLt ends the process if it finds none.

    With `spares` None, one handle serves every stream. Otherwise each stream has its own, and since none can be made
    during a capture, which usually runs on a stream not seen before, that many are kept ready.
    """

    def __init__(self, name: str, device: torch.device, spares: int | None) -> None:
        self._name, self._device, self._wanted_spares = name, device, spares or 0
        self.per_stream = self._wanted_spares > 0
        self._by_stream: dict[int, _native.Handle] = {}
        self._spares: list[_native.Handle] = []
        self._lock = threading.Lock()

    def of(self, stream: int) -> "_native.Handle":
        """`stream` is the device's current one. Raises `NotWhileCapturing` if it has no handle and none is spare."""
        # A stream that has a handle never makes another, since a capture in any thread forbids that.
        return self._by_stream.get(stream if self._wanted_spares else 0) or self.provide(stream)

    def provide(self, stream: int) -> "_native.Handle":
        """The same, and outside a capture it replaces the spares that were used."""
        key = stream if self.per_stream else 0
        with self._lock:
            self._stock(self._wanted_spares + (key not in self._by_stream))
            if key not in self._by_stream:
                self._by_stream[key] = self._spare()
                self._spares.pop()
            return self._by_stream[key]

    def any(self) -> "_native.Handle":
        """For a question that launches nothing. A process that never runs the library's kernels has only this one."""
        with self._lock:
            if self._by_stream:
                return next(iter(self._by_stream.values()))
            self._stock(1)
            return self._spare()

    def _stock(self, count: int) -> None:
        from gemm_backends._runtime import _native

        with selected(self._device):
            while len(self._spares) < count and not (self.per_stream and capturing(self._device)):
                self._spares.append(_native.Handle(library(self._name), self.per_stream))

    def _spare(self) -> "_native.Handle":
        if not self._spares:
            raise NotWhileCapturing(f"{self._name} cannot make a handle during a capture; {WARM_UP_FIRST}")
        return self._spares[-1]


handles = functools.cache(Handles)


def version(name: str, device: torch.device, spares: int | None) -> list[int]:
    found = library(name)
    handle = handles(name, device, spares).any() if found.version_needs_handle else None
    return found.version(handle)


def capturing(device: torch.device) -> bool:
    """Whether `device`'s current stream is being captured into a graph."""
    with selected(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_blocking(stream: int) -> bool:
    """Whether a CUDA stream synchronises with the legacy default one."""
    from cuda.bindings import driver

    status, flags = driver.cuStreamGetFlags(stream)
    return bool(status) or not flags & int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` current."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def stream_getter(device: torch.device) -> Callable[[], int]:
    """A function that returns the address of `device`'s current stream, at a tenth of `current_stream`'s cost."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else int


def on_device(device: torch.device, function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, run with `device` current. Launches go to the current device, whatever their pointers say."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function
    current, index = torch._C._cuda_getDevice, device.index

    def guarded(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if current() == index:
            return function(*arguments, **keywords)
        with selected(device):
            return function(*arguments, **keywords)

    return guarded


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    """A function that returns a new empty tensor. On a GPU it goes round the dispatcher, as compiled code does."""
    shape = tuple(shape)
    strides = tuple(dense_strides(shape) if strides is None else strides)
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or not direct:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)

    def allocate() -> torch.Tensor:
        tensor: torch.Tensor = direct(shape, strides, dtype)
        if _recordings:
            recording.allocated(tensor)
        return tensor

    return on_device(device, allocate)


def allocator_like(example: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    return allocator(example.shape, example.dtype, device, example.stride())


def with_scratch(size: int, device: torch.device, launch: Launcher) -> Launcher:
    """`launch`, with the address of `size` borrowed bytes after its others, if any. `device` must be current.

    Torch's allocator orders their reuse by stream, and gives a capture memory that lasts as long as its graph. So no
    two streams, threads or graphs can share them. On a GPU, making a tensor would take three times as long.
    """

    def with_tensor(addresses: tuple[int, ...], stream: int) -> None:
        scratch = torch.empty(size, dtype=torch.uint8, device=device)
        launch((*addresses, scratch.data_ptr()), stream)

    def with_raw(addresses: tuple[int, ...], stream: int) -> None:
        address = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            if _recordings:
                recording.borrowed(address, size)
            launch((*addresses, address), stream)
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(address)

    return launch if not size else with_raw if device.type == "cuda" else with_tensor
