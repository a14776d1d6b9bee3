"""Reads the shipped limits, lays the user's file over them, and checks the result against the schema."""

import dataclasses
import functools
import os
import re
import types
import typing
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import yaml

from gemm_backends._encodings import dtype_name
from gemm_backends._errors import LimitsError
from gemm_backends._limits.schema import FORMAT_VERSION, Limits, NamesEntryOf, OneOf, Range, Version

OVERLAY_VARIABLE = "GEMM_BACKENDS_LIMITS"
_FILE_NAME = "vendor_limits.yaml"


def shipped_path() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / _FILE_NAME
    return in_wheel if in_wheel.exists() else package.parent / _FILE_NAME


def overlay_path() -> str | None:
    return os.environ.get(OVERLAY_VARIABLE) or None


def current_limits() -> Limits:
    """The limits in force. Each file is read once."""
    return _cached(overlay_path())


@functools.lru_cache(maxsize=8)
def _cached(overlay: str | None) -> Limits:
    return load_limits(shipped_path(), Path(overlay).expanduser() if overlay else None)


def load_limits(base: Path, overlay: Path | None = None) -> Limits:
    tree = _read(base)
    limits = _build(base, tree)
    # The base is valid by itself, so whatever fails from here on is the overlay's doing.
    return _build(overlay, _merge(tree, _read(overlay))) if overlay else limits


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"key {key.value!r} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _read(path: Path) -> dict[Any, Any]:
    try:
        # Given bytes, PyYAML finds the encoding from a byte order mark.
        tree = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise LimitsError(f"{path}: cannot be read: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise LimitsError(f"{path}:{line} not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise LimitsError(f"{path}: not valid YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}") from error
    if tree is None:
        return {}
    if not isinstance(tree, dict):
        raise LimitsError(f"{path}: holds {tree!r}; wanted a mapping")
    version = tree.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise LimitsError(f"{path}: format_version: is {version!r}; this release reads {FORMAT_VERSION}")
    return tree


def _merge(base: Any, overlay: Any) -> Any:
    """Mappings merge key by key; any other value replaces the old one."""
    if not (isinstance(base, dict) and isinstance(overlay, dict)):
        return overlay
    return base | {key: _merge(base.get(key), value) for key, value in overlay.items()}


def _build(path: Path, tree: dict[Any, Any]) -> Limits:
    limits: Limits = _Place(path).convert(tree, Limits)
    routes = ["triton", "triton.aligned", "triton.unaligned", "triton.large", "triton.fnuz", "widen"]
    for name, library in limits.libraries.items():
        known = sorted({product for target in library.targets.values() for product in target.products})
        routes += [name, *(f"{name}.{product}" for product in known)]
        for fault_name, fault in library.faults.items():
            for product in fault.products or ():
                if product not in known:
                    place = _Place(path, ("libraries", name, "faults", fault_name, "products"))
                    place.refuse(product, f"one of {known}")
    for route in limits.speed.routes:
        if route not in routes:
            _Place(path, ("speed", "routes", route)).refuse(route, f"one of {routes}")
    return limits


_type_hints = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


@dataclasses.dataclass(frozen=True)
class _Place:
    """A position in a file: converts the value there to its schema type, or says what is wrong with it."""

    path: Path
    keys: tuple[Any, ...] = ()
    records: tuple[dict[Any, Any], ...] = ()  # the enclosing ones, innermost first

    def fail(self, message: str) -> NoReturn:
        raise LimitsError(f"{self.path}: {'.'.join(map(str, self.keys))}: {message}")

    def refuse(self, value: object, wanted: str) -> NoReturn:
        self.fail(f"is {value!r}; wanted {wanted}")

    def at(self, key: object) -> "_Place":
        return _Place(self.path, (*self.keys, key), self.records)

    def convert(self, value: Any, hint: Any) -> Any:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is Annotated:
            return self._constrained(value, *arguments)
        if origin in (typing.Union, types.UnionType):  # always `X | None`
            return None if value is None else self.convert(value, arguments[0])
        if origin is Literal:
            if not any(value == choice and type(value) is type(choice) for choice in arguments):
                self.refuse(value, f"one of {list(arguments)}")
            return value
        if origin is tuple:
            return self._sequence(value, arguments)
        if origin is dict or dataclasses.is_dataclass(hint):
            if not isinstance(value, dict):
                self.refuse(value, "a mapping")
            if origin is not dict:
                return self._record(value, hint)
            return {self.at(k).convert(k, arguments[0]): self.at(k).convert(v, arguments[1]) for k, v in value.items()}
        return self._scalar(value, hint)

    def _scalar(self, value: Any, hint: type) -> Any:
        if hint is Version:
            if not (isinstance(value, str) and re.fullmatch(r"\d+\.\d+\.\d+", value)):
                self.refuse(value, "a version of three numbers, such as 13.1.0")
            return Version(*map(int, value.split(".")))
        if type(value) is not hint and (hint, type(value)) != (float, int):
            self.refuse(value, {bool: "true or false", int: "an integer", float: "a number", str: "text"}[hint])
        return value

    def _constrained(self, value: Any, hint: type, rule: OneOf | NamesEntryOf | Range) -> Any:
        if isinstance(rule, OneOf):
            names = [choice if isinstance(choice, str) else dtype_name(choice) for choice in rule.choices]
            if value not in names:
                self.refuse(value, f"one of {names}")
            return rule.choices[names.index(value)]
        value = self._scalar(value, hint)
        if isinstance(rule, NamesEntryOf):
            tables = (record.get(rule.table) for record in self.records)
            table = next((table for table in tables if isinstance(table, dict)), {})
            if value not in table:
                self.refuse(value, f"an entry of {rule.table}: {list(table)}")
        elif not rule.low <= value <= rule.high or (rule.nonzero and value == 0):
            self.refuse(value, f"a number from {rule.low} to {rule.high:g}{', other than 0' if rule.nonzero else ''}")
        return value

    def _sequence(self, value: Any, hints: tuple[Any, ...]) -> tuple[Any, ...]:
        any_length = hints[-1] is ...
        if not isinstance(value, list) or not (any_length or len(value) == len(hints)):
            self.refuse(value, "a list" if any_length else f"a list of {len(hints)}")
        return tuple(self.at(i).convert(item, hints[0 if any_length else i]) for i, item in enumerate(value))

    def _record(self, value: dict[Any, Any], record: Any) -> Any:
        hints = _type_hints(record)
        for key in value:
            if key not in hints:
                self.at(key).fail(f"unknown key; wanted one of {list(hints)}")
        for field in dataclasses.fields(record):
            if field.name not in value and field.default is dataclasses.MISSING:
                self.at(field.name).fail("is missing")
        inner = _Place(self.path, self.keys, (value, *self.records))
        fields = {key: inner.at(key).convert(value[key], hint) for key, hint in hints.items() if key in value}
        try:
            return record(**fields)
        except ValueError as error:  # a rule that spans several fields
            self.fail(str(error))
