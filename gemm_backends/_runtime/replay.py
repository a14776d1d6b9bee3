"""Repeats a function of tensors as one native call: the same launches, at the addresses of other tensors.

Unlike a captured graph, a replay holds no memory and takes any tensors of the same layouts.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES
from gemm_backends._formats.views import span_bytes
from gemm_backends._runtime import compiling, recording, vendor
from gemm_backends._runtime.cache import Cache
from gemm_backends._runtime.recording import Buffer, Recording

Results = Sequence[Tensor | None]
Replay = Callable[[list[int]], Results]  # takes the given tensors' addresses

_ALIGNMENT_BYTES = 512  # that of torch's allocator
_ATTEMPTS = 3  # a call may still compile or check a kernel, which spoils its recording
_MOST_LAYOUTS = 16  # for one set of shapes


@dataclass(slots=True)
class _Layout:
    fits: Callable[..., bool]
    replay: Replay | None = None
    attempts: int = 0


_layouts: Cache[list[_Layout]] = Cache()


def run(function: Callable[..., Results], options: Any, tensors: Results, may_record: Callable[..., bool]) -> Any:
    """`function(options, *tensors)`, which writes only to new tensors, and returns some of them.

    The tensors are real and on one device, and nothing but their layouts and the hashable `options` decides what it
    launches. Its second call is recorded, if `may_record(device)`, and the later ones are replayed.
    """
    if found := find(function, options, tensors):
        return found[0](found[1])
    given = [tensor for tensor in tensors if tensor is not None]
    key, device = _key(function, options, tensors), given[0].device
    layouts = _layouts.entries.get(key) or _layouts.put(key, [])
    layout = next((each for each in layouts if each.fits(*given)), None)
    if layout is None:
        layouts[:] = [_Layout(guard(given)), *layouts[: _MOST_LAYOUTS - 1]]
    elif layout.attempts < _ATTEMPTS and not (layout.replay or _is_makeshift(device)) and _aligned_addresses(given):
        layout.attempts += 1
        if may_record(device):
            results, layout.replay = record(functools.partial(function, options, *tensors), given)
            return results
    return function(options, *tensors)


def find(function: Callable[..., Results], options: Any, tensors: Results) -> tuple[Replay, list[int]] | None:
    """The replay that `run` would make, if any, and its argument."""
    given = [tensor for tensor in tensors if tensor is not None]
    for layout in _layouts.entries.get(_key(function, options, tensors), ()):
        if layout.replay and layout.fits(*given) and (addresses := _aligned_addresses(given)):
            return layout.replay, addresses
    return None


def _key(function: object, options: object, tensors: Results) -> object:
    return function, options, *[None if tensor is None else tensor.shape for tensor in tensors]


def _aligned_addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    addresses = [tensor.data_ptr() for tensor in tensors]
    return None if math.gcd(*addresses) % MAX_ALIGNMENT_BYTES else addresses


def _is_makeshift(device: torch.device) -> bool:
    """Whether a call now might not launch what later ones would."""
    return vendor.capturing(device) or compiling.is_batched() or threading.get_ident() in recording.active


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Torch's own test for tensors like these: in class, type, device, shape, strides, `requires_grad` and dispatch."""
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)  # type: ignore[arg-type,call-arg]
    return guards.check


def record(function: Callable[[], Results], given: Sequence[Tensor]) -> tuple[Results, Replay | None]:
    """The function's results, and its replay if it has one."""
    notes = Recording(given, vendor.stream_getter(given[0].device)())
    results = notes.run(function)
    owned = [notes.holder(each.data_ptr()) if each is not None and each.numel() else None for each in results]
    kept = [each for each in owned if each]
    are_new = len(set(kept) - set(notes.given)) == len(kept) and all(buffer.steps for buffer in kept)
    are_whole = all(buffer.start == each.data_ptr() for each, buffer in zip(results, owned, strict=True) if buffer)  # type: ignore[union-attr]
    return results, _replay(notes, results, owned) if are_new and are_whole and not notes.is_spoiled else None


def _replay(notes: Recording, results: Results, owned: Sequence[Buffer | None]) -> Replay:
    from gemm_backends._runtime import _native

    device, kept = notes.device, [each for each in owned if each]
    places = {buffer: (index, 0) for index, buffer in enumerate(notes.given)}
    packed, scratch_bytes = pack([each for each in notes.made if each.steps and each not in kept], kept)
    places |= {buffer: (len(notes.given) + host, offset) for buffer, (host, offset) in packed.items()}
    steps = [
        (step, [at and (places[at[0]][0], places[at[0]][1] + at[1]) for at in addresses])
        for step, addresses in notes.steps
    ]
    launch = vendor.with_scratch(scratch_bytes, device, _native.Program(steps).run)
    allocators = [_allocator(each, buffer) for each, buffer in zip(results, owned, strict=True)]
    written, current_stream = [index for index, buffer in enumerate(owned) if buffer], vendor.stream_getter(device)

    def replay(addresses: list[int]) -> Results:
        made: list[Any] = [allocate() for allocate in allocators]
        launch((*addresses, *[made[index].data_ptr() for index in written]), current_stream())
        return made

    return vendor.on_device(device, replay)


def _allocator(result: Tensor | None, buffer: Buffer | None) -> Callable[[], Tensor | None]:
    if result is None:
        return type(None)
    if buffer is None or buffer.size == span_bytes(result):
        return vendor.allocator_like(result, result.device)
    shape, strides = result.shape, result.stride()  # the kernel also writes padding
    allocate = vendor.allocator((buffer.size // result.itemsize,), result.dtype, result.device)
    return lambda: allocate().as_strided_(shape, strides)


def pack(temporaries: Sequence[Buffer], results: Sequence[Buffer]) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """Each buffer's host and its offset there. The hosts are the results, and last a scratch of the returned size.

    Temporaries that are not in use together share memory, and a result lends its own until it is first written.
    """
    places = {result: (host, 0) for host, result in enumerate(results)}
    guests: list[list[tuple[int, Buffer]]] = [[] for _ in range(len(results) + 1)]
    for buffer in sorted(temporaries, key=lambda each: -each.size):
        for host, result in enumerate((*results, None)):
            offset = _first_gap(buffer, guests[host])
            if result is None or (buffer.steps.stop <= result.steps.start and offset + buffer.size <= result.size):
                guests[host].append((offset, buffer))
                places[buffer] = (host, offset)
                break
    return places, max((offset + buffer.size for offset, buffer in guests[-1]), default=0)


def _first_gap(buffer: Buffer, others: Sequence[tuple[int, Buffer]]) -> int:
    offset = 0
    for start, other in sorted(others, key=lambda each: each[0]):
        is_beside = other.steps.start < buffer.steps.stop and buffer.steps.start < other.steps.stop
        if is_beside and start < offset + buffer.size:
            offset = max(offset, start + other.size + -other.size % _ALIGNMENT_BYTES)
    return offset
