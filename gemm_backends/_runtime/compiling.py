"""Compiles kernels side by side, in threads: NVRTC and most of Triton's compiler release the GIL.

Code that needs a kernel asks `compiled` for it, and knows nothing of the others. Within a batch that starts the
compilation and raises `Pending`, so that the batch can go on to find the next kernel, and try again later.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
Task = Callable[[], object]
_KERNELS_OF_A_WEIGHT = 24  # over all its ranges of rows, and seldom more


class Pending(BaseException):
    """No `Exception`, so that nothing takes it for a kernel's failure."""


class _Batch:
    def __init__(self, threads: int) -> None:
        self.pool = ThreadPoolExecutor(threads, "gemm_backends compiler")
        self.started: dict[Hashable, Future[Any]] = {}
        self.missed: list[Future[Any]] = []  # by the task that is running

    def start(self, key: Hashable, compile_: Callable[[], _T]) -> "Future[_T]":
        if key not in self.started:
            self.started[key] = self.pool.submit(compile_)
        return self.started[key]

    def attempt(self, task: Task) -> list["Future[Any]"]:
        """Returns what it lacked."""
        self.missed = []
        with contextlib.suppress(Pending):
            task()
        return self.missed


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)
_likely: ContextVar[Iterable[Task] | None] = ContextVar("likely", default=None)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _batched(threads: int) -> Iterator[_Batch]:
    batch = _Batch(threads)
    token = _batch.set(batch)
    try:
        yield batch
    finally:
        _batch.reset(token)
        batch.pool.shutdown(cancel_futures=True)


def compiled(key: Hashable, compile_: Callable[[], _T]) -> _T:
    """The result of `compile_`, which may run in another thread, and should leave it in a cache."""
    if batch := _batch.get():
        if not (future := batch.start(key, compile_)).done():
            batch.missed.append(future)
            raise Pending
        return future.result()
    # A process that keeps torch to few threads shares its cores with others.
    tasks, threads = _likely.get(), min(cores(), 2 * torch.get_num_threads() - 1)
    if tasks is None or threads == 1:
        return compile_()
    # Queueing lengthens this wait, which pays only if it leaves nothing for a later one.
    most = max(threads, _KERNELS_OF_A_WEIGHT) if 2 * threads >= _KERNELS_OF_A_WEIGHT else threads
    with _batched(threads) as batch:
        wanted = batch.start(key, compile_)
        for task in tasks:
            if len(batch.started) >= most:
                break
            with contextlib.suppress(Exception):  # a guess must not fail the call that waits
                batch.attempt(task)
        wait(batch.started.values())  # or those that are queued would be cancelled
        return wanted.result()


@contextlib.contextmanager
def alongside(tasks: Iterable[Task] | None) -> Iterator[None]:
    """Should the body have to wait for a kernel, idle cores compile those that the first of the `tasks` ask for.

    An outer caller knows better, and its tasks stay.
    """
    token = _likely.set(tasks if (outer := _likely.get()) is None else outer)
    try:
        yield
    finally:
        _likely.reset(token)


def is_batched() -> bool:
    return _batch.get() is not None


def is_incomplete() -> bool:
    """Whether the running task has gone on without a kernel. What it binds must then not be kept."""
    return bool((batch := _batch.get()) and batch.missed)


def side_by_side(tasks: Iterable[Task]) -> None:
    """Runs each in this thread, as often as it takes to get through, while others compile what they lack."""
    fresh, waiting = deque(tasks), dict[Future[Any], list[Task]]()
    with _batched(cores()) as batch:
        while fresh or waiting:
            if not fresh:
                wait(waiting, return_when=FIRST_COMPLETED)
            # Those that waited come first, since they lead to further kernels.
            for future in [future for future in waiting if future.done()]:
                fresh.extendleft(reversed(waiting.pop(future)))
            if missed := batch.attempt(task := fresh.popleft()):
                waiting.setdefault(missed[-1], []).append(task)
