"""Has pydantic check a limits file against the schema, and words its findings."""

import dataclasses
import functools
import json
import reprlib
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from gemm_backends._spec.errors import LimitsError
from gemm_backends._spec.limits.schema import Limits, Unwanted

_Keys = Sequence[str | int]

# By pydantic's type of error.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text",
    "dict_type": "a mapping",
    "dataclass_type": "a mapping",
    "tuple_type": "a list",
    "too_long": "a list of {max_length}",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "a number from {ge:g}",
    "less_than_equal": "a number up to {le:g}",
    "literal_error": "{expected}",
}
_UNKNOWN_KEY = "unexpected_keyword_argument"
_OWN_ROUTES = ("triton", "triton.aligned", "triton.unaligned", "triton.large", "triton.fnuz", "triton.rebased", "widen")
_COMPILER_OPTIONS = {"sm_": ["maxnreg"], "gfx": ["kpack", "matrix_instr_nonkdim", "waves_per_eu"]}
_fields: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


@functools.cache
def _adapter() -> "pydantic.TypeAdapter[tuple[Limits]]":
    """Of a tuple, since a dataclass takes a config only from a type around it."""
    return pydantic.TypeAdapter(tuple[Limits], config={"strict": True, "extra": "forbid", "allow_inf_nan": False})


def validated(path: Path, tree: dict[str, Any]) -> Limits:
    try:
        # As JSON, because only there does strict mode take a mapping for a dataclass and a list for a tuple.
        (limits,) = _adapter().validate_json(json.dumps([tree], default=lambda blank: None), context=tree)
    except pydantic.ValidationError as error:
        # A mistyped key also leaves one missing, and is the better thing to report.
        first = min(error.errors(include_url=False), key=lambda finding: finding["type"] == "missing")
        raise _error(path, *_worded(first)) from None
    for keys, name, choices in _references(limits):
        if name not in choices:
            raise _error(path, keys, f"is {shown(name)}; wanted one of {choices}")
    return limits


def shown(value: object) -> str:
    short = reprlib.Repr()
    short.maxlevel, short.maxstring = 2, 60
    return "empty" if value is None else f"{short.repr(value):.200}"


def _error(path: Path, keys: _Keys, message: str) -> LimitsError:
    place = ".".join(repr(str(key)[:80])[1:-1] for key in keys)
    return LimitsError(f"{path}: {place}: {message:.1000}")


def _worded(finding: Any) -> tuple[_Keys, str]:
    keys = [key for key in finding["loc"][1:] if key != "[key]"]
    kind, context = finding["type"], finding.get("ctx", {})
    if kind == _UNKNOWN_KEY:
        return keys, f"unknown key; wanted one of {list(_fields(_not_null(_hint_at(keys[:-1]))))}"
    if kind == "missing" and isinstance(keys[-1], str):
        return keys, "is missing"
    if kind == "missing":
        keys = keys[:-1]
        wanted = f"a list of {len(typing.get_args(_not_null(_hint_at(keys))))}"
    elif kind == "value_error":
        if not isinstance(context["error"], Unwanted):  # a rule that spans several fields
            return keys, str(context["error"])
        wanted = str(context["error"])
    elif kind in _WANTED:
        wanted = _WANTED[kind].format(**context)
    else:
        return keys, f"is {shown(finding['input'])}: {finding['msg']}"
    return keys, f"is {shown(finding['input'])}; wanted {wanted}"


def needs_mapping(keys: _Keys) -> bool:
    """Whether the schema has a table or a record at this place, and takes no null for it."""
    hint = _hint_at(keys)
    return dataclasses.is_dataclass(hint) or typing.get_origin(hint) is dict


def _hint_at(keys: _Keys) -> Any:
    """The schema's type for a place, or None if it has no such place."""
    hint: Any = Limits
    for key in keys:
        hint = _not_null(hint)
        if dataclasses.is_dataclass(hint):
            hint = _fields(hint).get(str(key))
        elif typing.get_origin(hint) in (dict, tuple):
            hint = typing.get_args(hint)[typing.get_origin(hint) is dict]
        else:
            return None
    return hint


def _not_null(hint: Any) -> Any:
    return typing.get_args(hint)[0] if type(None) in typing.get_args(hint) else hint


def _references(limits: Limits) -> Iterator[tuple[_Keys, str, list[str]]]:
    """The names that stand for entries of inner tables: each one's place, itself, and what it may be."""
    for architecture, facts in limits.architectures.items():  # Triton refuses the other vendor's options
        listed = limits.tiles[facts.tiles]
        places: dict[_Keys, Iterable[str]] = {("tuned_options",): listed.tuned_options}
        places |= {("entries", index, "options"): entry.options for index, entry in enumerate(listed.entries)}
        for place, options in places.items():
            for prefix in filter(architecture.startswith, _COMPILER_OPTIONS):
                yield from ((("tiles", facts.tiles, *place), option, _COMPILER_OPTIONS[prefix]) for option in options)
    routes = list(_OWN_ROUTES)
    for name, library in limits.libraries.items():
        for architecture, target in library.targets.items():
            for product_name, product in target.products.items():
                keys = ("libraries", name, "targets", architecture, "products", product_name, "scale_modes")
                for index, mode in enumerate(product.scale_modes or ()):
                    yield (*keys, index), mode, list(target.scale_modes)
        products = sorted({product for target in library.targets.values() for product in target.products})
        for fault_name, fault in library.faults.items():
            for affected in fault.products or ():
                yield ("libraries", name, "faults", fault_name, "products"), affected, products
        routes += [name, *(f"{name}.{product}" for product in products)]
    for route in limits.speed.routes:
        yield ("speed", "routes", route), route, routes
