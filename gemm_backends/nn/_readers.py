"""Finds the layers whose weight another module's `forward` reads itself, from that code's instructions."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch.nn import Linear, Module, ModuleDict, ModuleList, Sequential

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CONTAINERS = (ModuleList, ModuleDict, Sequential)

Path = tuple[str, ...]


class _Reads(NamedTuple):
    paths: frozenset[Path]  # every run of attributes from `self`
    others: frozenset[Path]  # those from anything else
    names: frozenset[str]


def read_by(module: Module, harmless: frozenset[str]) -> Iterator[Module]:
    """The modules whose `.weight` its `forward` uses for more than the `harmless` attributes.

    Where it reads the weight of something that cannot be named, such as a loop's variable, every linear layer that it
    mentions counts.
    """
    kind: type = type(module)
    reads = _reads(kind)

    def owner(path: Path) -> Path | None:
        at = path.index("weight") if "weight" in path else None
        return None if at is None or harmless.intersection(path[at + 1 : at + 2]) else path[:at]

    for path in reads.paths:
        if (before := owner(path)) and (found := _follow(module, before)) is not None:
            yield found
    if any(owner(path) is not None for path in reads.others):
        for path in reads.paths:
            found = _follow(module, path) if "weight" not in path else None
            if isinstance(found, (Linear, *_CONTAINERS)):
                yield from found.modules()
        if isinstance(module, _CONTAINERS) or reads.names & {"children", "modules", "getattr"}:
            yield from module.modules()


def _follow(module: Module, path: Path) -> Module | None:
    """The last submodule on the path, without running any property."""
    found = None
    for name in path:
        child = (module if found is None else found)._modules.get(name)
        if child is None:
            break
        found = child
    return found


@functools.lru_cache(maxsize=1024)
def _reads(kind: type) -> _Reads:
    """Of `forward`, the methods and properties that it leads to, and the functions beside them that those call."""
    paths: set[Path] = set()
    others: set[Path] = set()
    names: set[str] = set()
    seen: set[Any] = set()
    pending = [(method, True) for method in _methods(kind, "forward")]
    while pending:
        function, is_method = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        own = function.__code__.co_varnames[0] if is_method and function.__code__.co_argcount else None
        for code in _nested(function.__code__):
            names.update(code.co_names)
            for root, path in _runs(code):
                (paths if root is not None and root == own else others).add(path)
            for name in code.co_names:
                pending += [(method, True) for method in _methods(kind, name)]
                helper = function.__globals__.get(name)
                if inspect.isfunction(helper) and helper.__module__ == function.__module__:
                    pending.append((inspect.unwrap(helper), False))
    return _Reads(frozenset(paths), frozenset(others), frozenset(names))


def _methods(kind: type, name: str) -> Iterator[Any]:
    """In every base but `Module`, as `super()` may lead there."""
    for base in kind.__mro__:
        member = None if base is Module else vars(base).get(name)
        member = member.fget if isinstance(member, property) else member
        if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
            yield function


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _runs(code: CodeType) -> Iterator[tuple[str | None, Path]]:
    """Each run of attribute loads, with the variable that it starts from, if it does."""
    root: str | None = None
    path: Path = ()
    for instruction in dis.get_instructions(code):
        operation, value = instruction.opname, instruction.argval
        if operation in _ATTRIBUTE:
            path += (value,)
        elif operation != "EXTENDED_ARG":
            if path:
                yield root, path
            is_variable = "LOAD_FAST" in operation or operation == "LOAD_DEREF"
            # From Python 3.13 one instruction may name two variables.
            root, path = (value[-1] if isinstance(value, tuple) else value) if is_variable else None, ()
