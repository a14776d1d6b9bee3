"""The safetensors format, a tensor at a time.

The library cannot write a file that is larger than memory, and its older releases refuse whole files for one FP8 type.
"""

import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_backends._errors import CheckpointError
from gemm_backends.checkpoint import _json

_DTYPES = {
    **{f"I{8 * d.itemsize}": d for d in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"U{8 * d.itemsize}": d for d in (torch.uint8, torch.uint16, torch.uint32, torch.uint64)},
    **{f"F{8 * d.itemsize}": d for d in (torch.float16, torch.float32, torch.float64)},
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # before the header
_METADATA = "__metadata__"


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Entry(NamedTuple):
    """A tensor in a file, not yet read."""

    file: Path
    spec: Spec
    load: Callable[[], Tensor]


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors, in the file's order, and the metadata."""
    with path.open("rb") as file:
        status, length = os.fstat(file.fileno()), int.from_bytes(file.read(_LENGTH_BYTES), "little")
        start = _LENGTH_BYTES + length
        if file.peek(1)[:1] not in (b"{", b""):
            raise CheckpointError(f"{path} is not a safetensors file (a Git LFS pointer, perhaps)")
        _json.check_size(f"{path}: the header", length)
        if start > status.st_size:
            raise CheckpointError(f"{path} is truncated: it has {status.st_size} bytes, and its header needs {start}")
        header = _json.parse(f"{path}: the header", file.read(length))

    places = {key: header.part(key).sizes("data_offsets", 2, least=0) for key in header.values if key != _METADATA}
    entries, end = {}, 0
    for key in sorted(places, key=places.__getitem__):
        fields = header.part(key)
        spec = Spec(_DTYPES[fields.choice("dtype", tuple(_DTYPES))], fields.sizes("shape", least=0))
        if math.prod(filter(None, spec.shape)) >= 2**60:
            raise fields.wrong("shape", "one that a tensor can have")
        if places[key] != (end, end + spec.bytes):
            raise fields.wrong("data_offsets", f"{[end, end + spec.bytes]}, by its shape and the tensors before it")
        entries[key] = Entry(path, spec, functools.partial(_load, path, key, spec, start + end, _identity(status)))
        end += spec.bytes
        if start + end > status.st_size:
            raise CheckpointError(
                f"{path} is truncated: it has {status.st_size} bytes, and {key} ends at {start + end}"
            )
    metadata = header.part(_METADATA)
    return entries, {key: metadata.get(key, str) for key in metadata.values}


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _load(path: Path, key: str, spec: Spec, start: int, identity: tuple[int, int]) -> Tensor:
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(_bytes_of(tensor)) != spec.bytes or _identity(os.fstat(file.fileno())) != identity:
                raise CheckpointError(f"{path} has changed since it was opened, so {key} cannot be read")
    except OSError as error:
        raise CheckpointError(f"{path}: {key} cannot be read: {error.strerror}") from error
    return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def write(
    path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """`tensors` gives each of `specs` once, in any order."""
    header: dict[str, object] = {_METADATA: dict(metadata)}
    starts, end = {}, 0
    for key, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):  # which keeps each aligned
        if spec.dtype not in _NAMES:
            raise CheckpointError(f"{key} has dtype {spec.dtype}, which safetensors cannot hold")
        starts[key], end = end, end + spec.bytes
        header[key] = {"dtype": _NAMES[spec.dtype], "shape": spec.shape, "data_offsets": (starts[key], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for key, tensor in tensors:
            assert specs[key] == (tensor.dtype, tensor.shape), key
            file.seek(_LENGTH_BYTES + len(text) + starts.pop(key))
            file.write(_bytes_of(tensor.contiguous()))
    assert not starts, starts
