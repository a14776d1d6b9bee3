"""Lays out a CUDA kernel's `struct Arguments`, and writes the C++ that fails to compile if the kernel's differs."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from gemm_backends._runtime.counts import Count, Recording


class Place(NamedTuple):
    """A pointer that is known only at launch."""

    address: int  # which of those that the launches are run with
    offset: int = 0  # in bytes


class TensorMap(NamedTuple):
    """A matrix that TMA copies in swizzled boxes 128 bytes wide. Its address and stride are multiples of 16 bytes."""

    place: Place
    rows: int
    row_bytes: int
    stride_bytes: int
    box_rows: int


class _WideCount(NamedTuple):
    of: Count


class I64(int):
    """A 64-bit member. A plain `int` has 32 bits."""

    def __new__(cls, value: int) -> Any:
        return _WideCount(value) if isinstance(value, Count) else int.__new__(cls, value)


# A struct's members by name, in order. A value's type gives the member's: a list is an array, None a null pointer.
Struct = dict[str, "Member | list[Member]"]
Member = Struct | TensorMap | Place | int | float | None

_LEAVES = {  # the name for CHECK_MEMBER of types.cuh, the format, and the alignment
    TensorMap: ("TensorMap", "128x", 64),
    Place: ("AnyPointer", "8x", 8),
    type(None): ("AnyPointer", "8x", 8),
    I64: ("i64", "q", 8),
    _WideCount: ("i64", "q", 8),
    int: ("int", "i", 4),
    Count: ("int", "i", 4),
    bool: ("int", "i", 4),
    float: ("float", "f", 4),
}


class Layout:
    def __init__(self, arguments: "Struct | Layout") -> None:
        if isinstance(arguments, Layout):
            vars(self).update(vars(arguments))
            return
        self.constants = bytearray()  # the whole struct, with zeros for what follows
        self.pointers: list[tuple[int, Place]] = []  # by offset
        self.tensor_maps: list[tuple[int, TensorMap]] = []
        self._counts: list[tuple[str, int, Count]] = []  # with their formats and offsets
        self._checks: list[str] = []
        self._add("a", arguments)
        self._checks.append(f"static_assert(sizeof(a) == {len(self.constants)});")
        self.checks = "\n".join(("inline __device__ void check_layout(Arguments& a) {", *self._checks, "}\n"))

    def filler(self, recording: Recording) -> Callable[[list[int]], "Layout"]:
        """For arguments that hold the recording's counts: a function from a replay's values to their layout."""
        index = recording.index
        numbers = [(code, offset, index(count)) for code, offset, count in self._counts]
        pointers = [(at, address, index(offset)) for at, (address, offset) in self.pointers]
        maps = [
            (at, address, index(offset), [*map(index, sizes)]) for at, ((address, offset), *sizes) in self.tensor_maps
        ]

        def fill(values: list[int]) -> Layout:
            own: Any = Layout(self)
            own.constants = self.constants.copy()
            for code, offset, number in numbers:
                struct.pack_into(code, own.constants, offset, values[number])
            own.pointers = [(at, (address, values[offset])) for at, address, offset in pointers]
            own.tensor_maps = [
                (at, ((address, values[offset]), values[rows], values[width], values[stride], values[box]))
                for at, address, offset, (rows, width, stride, box) in maps
            ]
            return own  # type: ignore[no-any-return]

        return fill

    def _add(self, path: str, value: Member | list[Member]) -> None:
        alignment = _alignment(value)
        self.constants += bytes(-len(self.constants) % alignment)
        if type(value) is dict:
            self._checks.append(f"{{ [[maybe_unused]] auto& [_{', _'.join(value)}] = {path}; }}")  # counts the members
            for name, member in value.items():
                self._add(f"{path}.{name}", member)
            self.constants += bytes(-len(self.constants) % alignment)
        elif type(value) is list:
            self._checks.append(f"static_assert(sizeof({path}) == {len(value)} * sizeof({path}[0]));")
            for index, member in enumerate(value):
                self._add(f"{path}[{index}]", member)
        else:
            (kind, code, _), offset = _LEAVES[type(value)], len(self.constants)
            self._checks.append(f"CHECK_MEMBER({path.removeprefix('a.')}, {kind}, {offset});")
            self.constants += (
                struct.pack(code, value) if isinstance(value, (int, float)) else bytes(struct.calcsize(code))
            )
            if type(value) is TensorMap:
                self.tensor_maps.append((offset, value))
            elif type(value) is Place:
                self.pointers.append((offset, value))
            elif isinstance(value, (Count, _WideCount)):
                self._counts.append((code, offset, value if isinstance(value, Count) else value.of))


def _alignment(value: Member | list[Member]) -> int:
    if isinstance(value, (dict, list)):
        return max(map(_alignment, value.values() if isinstance(value, dict) else value))
    return _LEAVES[type(value)][2]
