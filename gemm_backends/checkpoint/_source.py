"""Finds a checkpoint's files, and lists what they hold."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import torch

from gemm_backends._blocks import Block
from gemm_backends._errors import CheckpointError
from gemm_backends._tensor import ScaledTensor
from gemm_backends.checkpoint import _json, _pickled, _safetensors
from gemm_backends.checkpoint._safetensors import Entry, Spec

CONFIG, INDEX, MODELOPT_CONFIG = "config.json", "model.safetensors.index.json", "hf_quant_config.json"
OTHER_FORMATS = ("pytorch_model*", "tf_model*", "flax_model*", "rust_model*")  # of the same weights
_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_DOWNLOADED = ["*/*", *OTHER_FORMATS, "*.gguf", "*.onnx", "*.pt", "*.pth", "*.tflite"]


@dataclass
class Source:
    path: Path  # a file or a folder
    folder: Path  # where its configs are
    config: _json.Fields
    entries: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # of all the headers
    files: set[Path] = field(default_factory=set)  # the weights' and the index
    blocks: dict[str, Block] = field(default_factory=dict)  # of pickled weights, which state their own

    def where(self, key: str) -> str:
        return f"{self.entries[key].file if key in self.entries else self.path}: {key}"


def open_source(name: str | os.PathLike[str]) -> Source:
    if not isinstance(name, (str, os.PathLike)):
        raise TypeError(f"path has type {type(name).__name__}; wanted a path, or a Hugging Face model's name")
    try:
        path = _located(name).absolute()
        folder = path if path.is_dir() else path.parent
        source = Source(path, folder, _json.read_file(folder / CONFIG))
        main = _main_file(path) if path.is_dir() else path
        source.files.add(main)
        if not main.is_file():
            raise CheckpointError(f"{main} is not a regular file")
        if main.name.endswith(".index.json"):
            _add_shards(source, main)
        elif main.suffix in _PICKLES:
            _add_pickled(source, main)
        else:
            source.entries, source.metadata = _safetensors.read_header(main)
    except OSError as error:
        raise CheckpointError(f"{error.filename or name} cannot be read: {error.strerror}") from error
    return source


def _located(name: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(name))
    if name and path.exists():
        return path
    if not (isinstance(name, str) and _HUB_NAME.fullmatch(name)) or path.suffix in (".safetensors", *_PICKLES):
        raise CheckpointError(
            f"'{name}' does not exist; wanted a file, a folder or a Hugging Face name, as owner/model"
        )
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(
            f"{name} does not exist here; to download it, install the package's 'hub' extra"
        ) from None
    try:
        return Path(snapshot_download(name, ignore_patterns=_NOT_DOWNLOADED))
    except Exception as error:  # its HTTP library's errors have no stable base
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{name} does not exist here, and cannot be downloaded: {reason}") from error


def is_shard(path: Path) -> bool:
    """Whether its name says that it is one of several."""
    return bool(re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors$", path.name))


def _main_file(folder: Path) -> Path:
    for pattern in ("model.safetensors", INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1 or any(map(is_shard, found)):
            raise CheckpointError(f"{folder} has {found[0].name} but no {INDEX}; wanted that, or a single file")
        if found:
            return found[0]
    raise CheckpointError(f"{folder} has no safetensors file; to read a pickle, name that file")


def _add_shards(source: Source, index: Path) -> None:
    places, shards = _json.read_file(index).part("weight_map"), {}
    if not places:
        raise CheckpointError(f"{index}: weight_map is missing or empty")
    for key in places.values:
        name = places.get(key, str)
        if name not in shards:
            # Links are followed, since Hugging Face's cache is made of them.
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
                raise places.wrong(key, "a file inside the folder")
            if not (shard := index.parent / name).is_file():
                raise CheckpointError(f"{shard} is missing; {index.name} says that it holds {key}")
            shards[name], metadata = _safetensors.read_header(shard)
            source.metadata |= metadata
            source.files.add(shard)
        if key not in shards[name]:
            raise CheckpointError(f"{index.parent / name}: {key} is missing, though {index.name} says that it is here")
    for name, entries in shards.items():
        for key, entry in entries.items():
            if places.values.get(key, name) == name and source.entries.setdefault(key, entry) is not entry:
                raise CheckpointError(f"{source.where(key)} is also in {name}, and {index.name} names neither")


def _add_pickled(source: Source, file: Path) -> None:
    def add(key: str, tensor: torch.Tensor) -> None:
        if key in source.entries:
            raise CheckpointError(f"{source.where(key)} is there twice")
        source.entries[key] = Entry(file, Spec(tensor.dtype, tuple(tensor.shape)), tensor.detach().clone)

    for key, value in _pickled.tensors(file):
        if isinstance(value, ScaledTensor):
            source.blocks[key] = value.block
            add(key, value.data)
            add(f"{key}_scale", value.scale)
        else:
            add(key, value)
