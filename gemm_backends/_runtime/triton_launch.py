"""Launches Triton kernels again without Triton's search for the compiled one, which is most of a call's host time.

On NVIDIA the native module makes those launches, so that they can be recorded too.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._formats.encodings import as_bits
from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES
from gemm_backends._runtime import recording, vendor

Launch = Callable[[tuple[Tensor, ...], tuple[Any, ...]], None]
_Again = Callable[[list[int]], None]  # takes the tensors' addresses

_SLOT_BYTES = 8
_SLOTS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "i1": "q", "u1": "q"}  # by Triton's name for a type
_SCRATCH_POINTERS = 2  # which Triton adds behind a kernel's own arguments


def launcher(kernel: Any, programs: int, warps: int, **options: object) -> Launch:
    """For one device, and a kernel whose tensors come before its other arguments. It gets one-byte types as uint8."""
    compiled: dict[object, _Again] = {}

    def launch(tensors: tuple[Tensor, ...], others: tuple[Any, ...]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        # All that Triton specialises on.
        key = (others, *[tensor.dtype for tensor in tensors], *[at % MAX_ALIGNMENT_BYTES for at in addresses])
        if (again := compiled.get(key)) is not None:
            again(addresses)
            return
        found = kernel[(programs,)](*map(as_bits, tensors), *others, num_warps=warps, **options)
        if found is not None:  # the interpreter compiles nothing
            compiled[key] = _native_launch(found, programs, tensors, others) or _triton_launch(found, programs, others)

    return launch


def _triton_launch(found: Any, programs: int, others: Sequence[Any]) -> _Again:
    run = found[programs, 1, 1]

    def again(addresses: list[int]) -> None:
        recording.spoil()
        run(*addresses, *others)

    return again


def _native_launch(found: Any, programs: int, tensors: Sequence[Tensor], others: Sequence[Any]) -> _Again | None:
    """None for a kernel that needs more than a plain launch."""
    facts, count = found.metadata, len(tensors)
    if facts.target.backend != "cuda" or facts.num_ctas > 1 or not programs:
        return None
    constants = packed_arguments(found, count, others)
    if constants is None or facts.global_scratch_size or getattr(facts, "profile_scratch_size", 0):
        return None
    try:
        from gemm_backends._runtime import _native
    except ImportError:
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    kernel = _native.Kernel(found.function, device.index, 32 * facts.num_warps, facts.shared)
    starts = range(0, len(constants), _SLOT_BYTES)
    pointers = [(starts[index], (index, 0)) for index in range(count)]
    launch = _native.Launch(kernel, programs, 0, constants, pointers, [], starts, getattr(facts, "launch_pdl", False))
    run, current_stream = _native.Sequence([launch]).run, vendor.stream_getter(device)
    _loaded[found.function] = found
    return lambda addresses: run(addresses, current_stream())


_loaded: dict[int, object] = {}  # Triton unloads a kernel that nothing holds, and a replay holds only its function


def packed_arguments(found: Any, tensors: int, others: Sequence[Any]) -> bytes | None:
    """Those that were not compiled in, each in a slot, with null pointers. None if one has a type that has no slot."""
    numbers = list(_passed(list(found.src.signature.values())[tensors:], others))
    if any(kind not in _SLOTS for kind, _ in numbers):
        return None
    slots = b"".join(struct.pack(_SLOTS[kind], value) for kind, value in numbers)
    return bytes(_SLOT_BYTES * tensors) + slots + bytes(_SLOT_BYTES * _SCRATCH_POINTERS)


def _passed(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield kind, value
