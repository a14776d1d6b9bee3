"""The tuning file: the measured winner for each product, by card and software. docs/tuning.md gives the format."""

import functools
import importlib.metadata
import json
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import filelock
import pydantic

from gemm_backends._formats.blocks import block_name
from gemm_backends._formats.encodings import dtype_name
from gemm_backends._runtime import cache
from gemm_backends._runtime.files import CACHE_VARIABLE, cache_folder, replace_file
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import Operand, Problem
from gemm_backends._spec.spelling import user_path

FILE_VARIABLE = "GEMM_BACKENDS_TUNING"
MAX_BYTES = 64 * 2**20
_FORMAT, _VERSION = "gemm_backends tuning", 1


@dataclass(frozen=True)
class Winner:
    backend: str
    route: str
    choice: tuple[pydantic.StrictInt, ...]
    us: Annotated[float, pydantic.Field(strict=True, gt=0, lt=1e12)]


_Cards = dict[str, dict[str, Winner]]


class _File(pydantic.BaseModel, defer_build=True):
    cards: _Cards


def file_path() -> Path:
    if given := os.environ.get(FILE_VARIABLE):
        return user_path(given)
    # Release 0.1.0 also took a relative XDG_CACHE_HOME, which platformdirs ignores. A file stored there stays in use.
    stored = Path(os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache"), "gemm_backends", "tuning.json")
    return stored if not os.environ.get(CACHE_VARIABLE) and os.path.isfile(stored) else cache_folder() / "tuning.json"


def lookup(device: Device, problem: Problem) -> Winner | None:
    """The file is read once in a process, and again after `store`."""
    cards = _remembered(file_path())
    return cards.get(card_key(device), {}).get(product_key(problem)) if cards else None


def tuned_rows(device: Device, n: int, k: int) -> frozenset[int]:
    """Each M that has a winner at this N and K, in whatever formats."""
    path = _path_under(*map(os.environ.get, (FILE_VARIABLE, CACHE_VARIABLE, "XDG_CACHE_HOME", "HOME")))
    return _rows_by_weight(path, card_key(device)).get(f"{n}x{k}", frozenset()) if _remembered(path) else frozenset()


@functools.lru_cache(maxsize=8)
def _path_under(*variables: str | None) -> Path:
    """Every plan asks, and finding the folder would take a tenth of its time."""
    return file_path()


@functools.lru_cache(maxsize=8)
def _rows_by_weight(path: Path, card: str) -> dict[str, frozenset[int]]:
    found: dict[str, frozenset[int]] = {}
    for size in filter(None, (re.match(r"(\d{1,20})x(\d+x\d+),", key) for key in _remembered(path).get(card, ()))):
        found[size[2]] = found.get(size[2], frozenset()) | {int(size[1])}
    return found


def check_writable() -> None:
    """Raises now what `store` would raise after the timing."""
    _update({})


def store(device: Device, winners: dict[Problem, Winner]) -> None:
    """Adds to the file, or raises `ValueError` and leaves it as it was. Safe between processes."""
    _update({card_key(device): {product_key(problem): winner for problem, winner in winners.items()}})
    _remembered.cache_clear()
    _rows_by_weight.cache_clear()
    _path_under.cache_clear()
    cache.clear_all()


def _update(news: _Cards) -> None:
    path = Path(os.path.realpath(file_path()))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise ValueError(f"the tuning file '{path}' is not a regular file")
        with filelock.FileLock(f"{path}.lock"):
            cards = _read(path)
            for card, winners in news.items():
                cards.setdefault(card, {}).update(winners)
            tree = {"format": _FORMAT, "version": _VERSION, "cards": cards}
            text = json.dumps(tree, indent=1, sort_keys=True, default=vars)
            if len(text) >= MAX_BYTES:
                raise ValueError(f"the tuning file '{path}' would grow past {MAX_BYTES // 2**20} MiB")
            if news:
                replace_file(path, f"{text}\n".encode())
    except OSError as error:
        message = f"the tuning file '{path}' cannot be written: {error.strerror}. Set {FILE_VARIABLE} to another"
        raise ValueError(message) from error
    except ValueError as error:
        raise ValueError(f"{error}. It is left as it is: delete it, or set {FILE_VARIABLE} to another") from error


@functools.lru_cache(maxsize=8)
def _remembered(path: Path) -> _Cards:
    try:
        return _read(path)
    except ValueError as error:
        warnings.warn(f"gemm_backends runs untuned: {error}", stacklevel=2)
        return {}


def _read(path: Path) -> _Cards:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        tree = json.loads(content)
        if not isinstance(tree, dict) or tree.get("format") != _FORMAT:
            raise ValueError("it was not written by `gemm-backends tune`")
        if tree.get("version") != _VERSION:
            raise ValueError(f"its version is {tree.get('version')!r:.40}; this release reads {_VERSION}")
        return _File.model_validate(tree).cards
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = f"it is damaged at {list(first['loc'])!r:.400}: {first['msg']}"
    except RecursionError:
        reason = "it is nested too deeply; a tuning file has five levels"
    except (OSError, ValueError) as error:
        reason = str(error)
    raise ValueError(f"the tuning file '{path}' cannot be used: {reason}")


def card_key(device: Device) -> str:
    versions = {**device.libraries, **{name: installed_version(name) for name in ("triton", "gemm_backends")}}
    return ", ".join([device.name, *(f"{name} {version}" for name, version in versions.items() if version)])


@functools.cache
def installed_version(package: str) -> str | None:
    """By import name: Triton comes under several distribution names, one for each kind of torch build."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        names = importlib.metadata.packages_distributions().get(package)
        return importlib.metadata.version(names[0]) if names else None


def product_key(problem: Problem) -> str:
    bias = [f"{dtype_name(problem.bias.dtype)} bias"] if problem.bias else []
    gate, form = problem.epilogue.gate, problem.epilogue.out_format
    out = dtype_name(problem.out.dtype) + (f" {block_name(form.block)} {dtype_name(form.scale_dtype)}" if form else "")
    parts = [f"{problem.m}x{problem.n}x{problem.k}", _form(problem.a), _form(problem.b), out]
    extras = ["accumulate"] * problem.accumulate + [f"{gate} gate"] * bool(gate) + ["gathered"] * problem.gathers
    extras += [f"{problem.groups} groups"] * (problem.kind == "grouped")
    return ", ".join([*parts, *bias, *extras, problem.precision])


def _form(operand: Operand) -> str:
    scales = f" {block_name(operand.block)} {dtype_name(operand.scale.dtype)}" if operand.scale else ""
    data = operand.data
    # Most routes must copy such an operand, so a winner among aligned ones says nothing of it.
    unaligned = data.strides[1] != 1 or data.alignment < 16 or data.strides[0] * data.dtype.itemsize % 16
    return dtype_name(data.dtype) + scales + " unaligned" * bool(unaligned)
