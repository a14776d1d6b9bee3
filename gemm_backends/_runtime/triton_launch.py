"""Launches Triton kernels again without Triton's search for the compiled one, which is most of a call's host time.

On NVIDIA the native module makes those launches, so that they can be recorded too.
"""

import itertools
import math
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
_Bind = Callable[[int, Sequence[Any]], _Again]  # takes the number of programs, and the other arguments

_SLOT_BYTES = 8
_SLOTS = {"*": "8x", "i32": "i4x", "i64": "q", "fp32": "f4x", "i1": "q", "u1": "q"}  # by Triton's name for a type
_SCRATCH_POINTERS = 2  # which Triton adds behind a kernel's own arguments

_loaded: dict[int, object] = {}  # Triton unloads a kernel that nothing holds, and a replay holds only its function
_variants: dict[int, dict[object, _Bind]] = {}  # of each kernel, by its id: they serve its launchers of every size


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
        variants, settings = _variants.setdefault(id(kernel), {}), (warps, *options.items(), tensors[0].device, key[1:])
        if variants and (bind := variants.get((settings, _specialised(kernel, len(tensors), others)))) and programs:
            compiled[key] = bind(programs, others)
            compiled[key](addresses)
            return
        found = kernel[(programs,)](*map(as_bits, tensors), *others, num_warps=warps, **options)
        if found is None:  # the interpreter compiles nothing
            return
        if bind := _native_binder(found, len(tensors), others):
            variants[settings, _specialised(kernel, len(tensors), others)] = bind
        compiled[key] = bind(programs, others) if bind and programs else _triton_launch(found, programs, others)

    return launch


def launch_natively(found: Any, grid: Sequence[int], arguments: Sequence[Any]) -> bool:
    """Makes one launch of a compiled kernel whose tensors may lie anywhere among its arguments, if that is possible."""
    kinds = list(found.src.signature.values())
    if not 0 < grid[0] == math.prod(grid) or len(kinds) != len(arguments):
        return False
    found[grid[0], 1, 1]  # which loads it
    if bind := _native_binder(found, 0, arguments):
        bind(grid[0], arguments)([value.data_ptr() for kind, value in _passed(kinds, arguments) if kind == "*"])
    return bind is not None


def _triton_launch(found: Any, programs: int, others: Sequence[Any]) -> _Again:
    run = found[programs, 1, 1]

    def again(addresses: list[int]) -> None:
        recording.spoil()
        run(*addresses, *others)

    return again


def _specialised(kernel: Any, tensors: int, others: Sequence[Any]) -> tuple[object, ...]:
    """What Triton can compile in of the other arguments: of an integer, its width and whether it is 1 or aligned."""
    return tuple(
        [
            (value == 1, value % 16 == 0, value >> 31) if type(value) is int and not parameter.is_constexpr else value
            for parameter, value in zip(kernel.params[tensors:], others, strict=False)
        ]
    )


def _native_binder(found: Any, tensors: int, others: Sequence[Any]) -> _Bind | None:
    """None for a kernel that needs more than a plain launch."""
    facts = found.metadata
    if facts.target.backend != "cuda" or facts.num_ctas > 1:
        return None
    kinds = list(found.src.signature.values())[tensors:]
    slots = ["*"] * tensors + [kind for kind, _ in _passed(kinds, others)]
    if facts.global_scratch_size or getattr(facts, "profile_scratch_size", 0) or not _SLOTS.keys() >= set(slots):
        return None
    parameters = found.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param")
    if parameters != len(slots) + _SCRATCH_POINTERS:  # this Triton adds other arguments of its own
        return None
    try:
        from gemm_backends._runtime import _native
    except ImportError:
        return None
    device, starts_early = torch.device("cuda", torch.cuda.current_device()), getattr(facts, "launch_pdl", False)
    kernel = _native.Kernel(found.function, device.index, 32 * facts.num_warps, facts.shared)
    starts, current_stream = [index * _SLOT_BYTES for index in range(parameters)], vendor.stream_getter(device)
    pointers = [(at, (index, 0)) for index, at in enumerate(itertools.compress(starts, map("*".__eq__, slots)))]
    pack = struct.Struct("=" + "".join(_SLOTS[kind] for kind in slots) + _SLOTS["*"] * _SCRATCH_POINTERS).pack
    _loaded[found.function] = found

    def bind(programs: int, others: Sequence[Any]) -> _Again:
        constants = pack(*[value for kind, value in _passed(kinds, others) if kind != "*"])
        launch = _native.Launch(kernel, programs, 0, constants, pointers, [], starts, starts_early)
        run = _native.Sequence([launch]).run
        return lambda addresses: run(addresses, current_stream())

    return bind


def _passed(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The arguments that were not compiled in. Every pointer's kind is "*"."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield "*" if kind.startswith("*") else kind, value
