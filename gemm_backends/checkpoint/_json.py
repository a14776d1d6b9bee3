"""Reads the JSON in a checkpoint, which may hold anything."""

import json
from pathlib import Path
from typing import Any, TypeVar

from gemm_backends._errors import CheckpointError

_T = TypeVar("_T")

MAX_JSON_BYTES = 100_000_000  # for a config, an index or a header. It is safetensors' own limit.


def check_size(where: object, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise CheckpointError(f"{where} has {size} bytes; wanted at most {MAX_JSON_BYTES}")


def parse(where: object, text: bytes | str) -> "Fields":
    try:
        return Fields(str(where), json.loads(text, object_pairs_hook=_without_repeats))  # which skips a BOM
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"it has two values for {key}")
    return found


def read_file(path: Path) -> "Fields":
    """Empty if there is no such file."""
    if not path.exists() and not path.is_symlink():
        return Fields(str(path), {})
    if not path.is_file():
        raise CheckpointError(f"{path} is not a regular file")
    check_size(path, path.stat().st_size)
    return parse(path, path.read_bytes())


class Fields:
    """A JSON object whose errors name its file and the way to it. Null counts as missing."""

    def __init__(self, where: str, values: object) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{where} is {values!r:.80}; wanted an object")
        self.where, self.values = where, values

    def __bool__(self) -> bool:
        return bool(self.values)

    def wrong(self, key: str, wanted: str) -> CheckpointError:
        found = "missing" if self.values.get(key) is None else f"{self.values[key]!r:.80}"
        return CheckpointError(f"{self.where}: {key} is {found}; wanted {wanted}")

    def part(self, key: str) -> "Fields":
        value = self.values.get(key)
        return Fields(f"{self.where}: {key}", {} if value is None else value)

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not kind:
            raise self.wrong(key, f"a value of type {kind.__name__}")
        return value

    def choice(self, key: str, choices: tuple[Any, ...], default: object = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if value not in choices:
            raise self.wrong(key, f"one of {list(choices)}")
        return value

    def size(self, key: str) -> int:
        if not 0 < self.get(key, int) < 2**31:
            raise self.wrong(key, "a positive size")
        return self.get(key, int)

    def sizes(self, key: str, count: int | None = None, least: int = 1) -> tuple[int, ...]:
        values = self.get(key, list)
        if count not in (None, len(values)) or not all(type(size) is int and least <= size < 2**62 for size in values):
            raise self.wrong(key, f"{count or 'a list of'} sizes of {least} or more")
        return tuple(values)
