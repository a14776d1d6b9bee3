"""The backends: built in, registered by a call, or found through an entry point."""

import importlib.metadata
import threading
import warnings
from collections.abc import Mapping

from gemm_backends._runtime import cache
from gemm_backends._runtime.probe import DeviceLike, describe
from gemm_backends.backends import PROTOCOL_VERSION, Backend
from gemm_backends.backends._hopper.backend import HopperBackend
from gemm_backends.backends._lt.backend import LtBackend
from gemm_backends.backends._rebase.backend import RebaseBackend
from gemm_backends.backends._reference.backend import ReferenceBackend
from gemm_backends.backends._triton.backend import TritonBackend
from gemm_backends.backends._widen.backend import WidenBackend

ENTRY_POINT_GROUP = "gemm_backends.backends"
_LIBRARIES = (LtBackend("cublaslt"), LtBackend("hipblaslt"))

# Replaced, never changed, so that planning in other threads needs no lock. On a tie the earlier backend wins.
_backends: Mapping[str, Backend] = {
    backend.name: backend
    for backend in (
        *_LIBRARIES,
        HopperBackend(),
        RebaseBackend(*_LIBRARIES),
        WidenBackend(),
        TritonBackend(),
        ReferenceBackend(),
    )
}
_BUILT_IN = frozenset(_backends)
_entry_points_loaded = False
_lock = threading.RLock()  # a plugin may call back into this module while it is imported


def register_backend(backend: Backend) -> None:
    """Adds a backend, which from now on competes for every product. See `gemm_backends.backends.Backend`."""
    global _backends
    if isinstance(backend, type):
        raise TypeError(f"backend is the class {backend.__name__}; wanted an instance")
    members = ("name", "protocol_version", "unavailable", "routes", "bind")
    missing = [member for member in members if not hasattr(backend, member)]
    if missing:
        raise TypeError(f"backend {backend!r} lacks {', '.join(missing)}; see gemm_backends.backends.Backend")
    if not isinstance(backend.name, str) or not backend.name:
        raise TypeError(f"backend.name is {backend.name!r}; wanted a non-empty string")
    if backend.protocol_version != PROTOCOL_VERSION:
        raise ValueError(
            f"backend {backend.name!r} has protocol_version {backend.protocol_version!r}; wanted {PROTOCOL_VERSION}"
        )
    with _lock:
        if backend.name in _backends:
            owner = type(_backends[backend.name])
            raise ValueError(f"the backend name {backend.name!r} is taken by {owner.__module__}.{owner.__name__}")
        _backends = {**_backends, backend.name: backend}
    cache.clear_all()


def available_backends(device: DeviceLike = None) -> list[str]:
    """The names of the backends that can run on a torch device or an architecture."""
    description = describe(device)
    return [name for name, backend in backends().items() if backend.unavailable(description) is None]


def backends() -> Mapping[str, Backend]:
    global _entry_points_loaded
    with _lock:
        if not _entry_points_loaded:
            _entry_points_loaded = True
            for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
                _load(entry_point)
        return _backends


def knows_ranges(pinned: str | None) -> bool:
    """Whether a plan may be made for a range of rows. A plugin without `bind_rows` may offer a route for a single M."""
    plugins = (backend for name, backend in backends().items() if name not in _BUILT_IN and pinned in (None, name))
    return all(hasattr(backend, "bind_rows") for backend in plugins)


def _load(entry_point: importlib.metadata.EntryPoint) -> None:
    try:
        found = entry_point.load()
        register_backend(found() if callable(found) else found)
    except Exception as error:  # somebody else's broken package must not stop every product
        warnings.warn(f"gemm_backends ignores the backend plugin {entry_point.value}: {error!r}", stacklevel=2)
