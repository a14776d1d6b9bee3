"""Launches of CUDA kernels as data, and the one native call that makes all those of a GEMM. See native/launch.h."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from gemm_backends._runtime import compiling, nvrtc
from gemm_backends._runtime.arguments import Layout, Place, Struct
from gemm_backends._runtime.cache import Cache
from gemm_backends._runtime.counts import Recording
from gemm_backends._runtime.cuda_source import Source
from gemm_backends._runtime.vendor import Launcher

if TYPE_CHECKING:
    from gemm_backends._runtime import _native


class Function(NamedTuple):
    source: Source
    name: str
    threads: int
    shared_bytes: int = 0
    prefers_shared: bool = True  # to the L1 cache, so that it can overlap a GEMM on an SM


class Places(NamedTuple):
    a: Place
    b: Place
    a_scale: Place
    b_scale: Place
    bias: Place
    out: Place
    offsets: Place  # of a grouped GEMM
    norms: Place  # of a re-based weight
    flag: Place  # of a refillable weight: one byte, set while its codes are as they were given
    given_scale: Place  # of a refillable weight
    rows: Place  # of `a`, if they are gathered
    out_scale: Place
    global_scale: Place  # of an NVFP4 weight
    row_scale: Place  # of an MXFP4 weight that is exact by rows


GIVEN = Places(*(Place(index) for index in range(len(Places._fields))))


def in_scratch(offset: int) -> Place:
    """Its address follows those of `GIVEN`."""
    return Place(len(GIVEN), offset)


class Launch(NamedTuple):
    function: Function
    ctas: int
    arguments: Struct | Layout
    cluster: int = 1

    @property
    def source(self) -> Source:
        """The function's, made to compile only if it takes these arguments."""
        return self.function.source._replace(checks=Layout(self.arguments).checks)


# The launches for a row count, with the bytes of scratch memory that they need.
Described = tuple[Sequence[Launch], int]


# For each key, the latest recordings: whether one serves a count, and its function.
_recorded: Cache[list[tuple[Callable[[int], object], Callable[[int], Described]]]] = Cache()
_MOST_RECORDINGS = 4


def for_any_rows(describe: Callable[[int], Described], rows: int, key: Hashable) -> Callable[[int], Described]:
    """`describe`, a pure function, made quick for the counts that take the same branches in it as `rows`.

    `key` is equal for equal functions.
    """
    earlier = _recorded.entries.get(key, [])
    if found := next((again for serves, again in earlier if serves(rows)), None):
        return found
    recording = Recording(rows)
    launches, scratch_bytes = describe(recording.count)  # type: ignore[arg-type]
    index, scratch = recording.index, recording.index(scratch_bytes)
    functions = [own._replace(threads=int(own.threads), shared_bytes=int(own.shared_bytes)) for own, *_ in launches]
    parts = [(index(each.ctas), Layout(each.arguments).filler(recording), index(each.cluster)) for each in launches]
    replay = recording.replayer()

    def again(rows: int) -> Described:
        if (values := replay(rows)) is None:
            return describe(rows)
        own = zip(functions, parts, strict=True)
        return [Launch(f, values[ctas], fill(values), values[size]) for f, (ctas, fill, size) in own], values[scratch]

    _recorded.put(key, [(replay, again), *earlier][:_MOST_RECORDINGS])
    return again


def load(launches: Sequence[Launch], device: torch.device) -> Launcher:
    """Raises RuntimeError if a function cannot be compiled or loaded."""
    from gemm_backends._runtime import _native

    bound = []
    for launch in launches:
        at = Layout(launch.arguments)
        try:
            kernel = _loaded(launch.function, at.checks, device.index)
        except compiling.Pending:  # the caller goes on binding, and so starts its other compilations
            continue
        bound.append(
            _native.Launch(kernel, launch.ctas, launch.cluster, bytes(at.constants), at.pointers, at.tensor_maps)
        )
    return _native.Sequence(bound).run if len(bound) == len(launches) else _not_yet


def _not_yet(addresses: tuple[int, ...], stream: int) -> None:
    raise compiling.Pending


@functools.cache
def _loaded(function: Function, checks: str, device_index: int) -> "_native.Kernel":
    from gemm_backends._runtime import _native

    source, name, threads, shared_bytes, prefers_shared = function
    cubin = nvrtc.cubin(source._replace(checks=checks))
    return _native.Kernel(cubin, name, device_index, threads, shared_bytes, prefers_shared)
