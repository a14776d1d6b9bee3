"""Bounded caches of planned calls."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_V = TypeVar("_V")

MAX_ENTRIES = 16384  # per cache; an entry holds descriptors and no device memory

_caches: list["Cache[Any]"] = []


@dataclass(frozen=True)
class Bound(Generic[_V]):
    run: _V
    lasting: bool = True  # False for a makeshift during a capture, which later calls must not inherit
    # Binds the same plan to another row count of its range, or returns None. The plan's maker says what it takes.
    resize: Callable[..., _V | None] | None = None
    spans_range: bool = False  # `resize` is for counts of any alignment. See `planned_rows`

    def wrapped(self, wrap: Callable[[_V], _V]) -> "Bound[_V]":
        """With `wrap` around its function, at every row count."""
        inner = self.resize

        def resize(*example: Any) -> _V | None:
            run = inner and inner(*example)
            return None if run is None else wrap(run)

        return Bound(wrap(self.run), self.lasting, inner and resize, self.spans_range)


class Cache(Generic[_V]):
    """Drops its oldest entry when full. A hit is one dictionary lookup, with no lock and no bookkeeping."""

    def __init__(self) -> None:
        self.entries: dict[Any, _V] = {}
        self._lock = threading.Lock()
        _caches.append(self)

    def put(self, key: Any, value: _V) -> _V:
        with self._lock:
            while len(self.entries) >= MAX_ENTRIES:
                del self.entries[next(iter(self.entries))]
            self.entries[key] = value
        return value

    def drop(self, key: Any) -> None:
        with self._lock:
            self.entries.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self.entries.clear()


def clear_all() -> None:
    for cache in _caches:
        cache.clear()
