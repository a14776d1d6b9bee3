"""Reads a `forward`'s source, to prove that its layers can share a GEMM.

No check at run time could: a tensor has no version in inference mode, and a write through `.data` or by a kernel
leaves none. Code that is not understood here proves nothing, and runs as it was written.
"""

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_VIEWS = ("view", "reshape", "transpose", "permute", "unflatten", "contiguous")
_EFFECTS = (ast.Call, ast.NamedExpr)
_HEADS = "hidden_shape = (*input_shape, -1, self.head_dim)"


class GatedMlp(NamedTuple):
    """All that it does is `down(activation(gate(x)) * up(x))`. The activation is a function, or an attribute's name."""

    layers: tuple[str, str]  # gate and up
    down: str
    activation: Any


class Siblings(NamedTuple):
    """It calls these layers in turn on one variable. In between it only takes views and passes `others` the results."""

    layers: tuple[str, ...]
    others: tuple[str, ...]
    code: CodeType  # under its decorators. It names each of the layers once
    takes_strides: bool  # the results need not be contiguous


@functools.cache
def gated_mlp(forward: FunctionType) -> GatedMlp | None:
    if (found := _definition(forward)) is None or len(found.args.args) != 2 or forward.__code__.co_kwonlyargcount:
        return None
    if sum(isinstance(node, _EFFECTS) for node in ast.walk(found)) != 4:  # the pattern's own calls
        return None
    values: dict[str, ast.expr] = {}
    for statement in _statements(found):
        match statement:
            case ast.Assign([ast.Name(name)], value):
                values[name] = _Inlined(values).visit(value)
            case ast.Return(ast.expr() as value) if "self" not in values:
                return _as_gated(_Inlined(values).visit(value), found.args.args[1].arg, forward)
            case _:
                break
    return None


class _Inlined(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.get(node.id, node)


def _as_gated(result: ast.expr, x: str, forward: FunctionType) -> GatedMlp | None:
    match result:
        case ast.Call(last, [ast.BinOp(left, ast.Mult(), right)], []) if down := _attribute(last):
            for gated, other in ((left, right), (right, left)):
                match gated:
                    case ast.Call(function, [inner], []) if (gate := _layer(inner, x)) and (up := _layer(other, x)):
                        return GatedMlp((gate, up), down, _attribute(function) or _global(function, forward))
    return None


def _global(node: ast.expr, forward: FunctionType) -> Any:
    match node:
        case ast.Name(name) if name in forward.__code__.co_names:
            return forward.__globals__.get(name)
        case ast.Attribute(owner, name) if inspect.ismodule(module := _global(owner, forward)):
            return getattr(module, name, None)
    return None


@functools.cache
def siblings(forward: FunctionType) -> Siblings | None:
    """The first two or more."""
    forward = inspect.unwrap(forward)
    if (found := _definition(forward)) is None:
        return None
    statements = _statements(found)
    uses = [name for node in ast.walk(found) if (name := _attribute(node))]
    for start in range(len(statements)):
        run = _Run()
        for statement in statements[start:]:
            if not run.takes(statement) or not run.layers:
                break
        if len(run.layers) > 1 and all(uses.count(name) == 1 for name in run.layers):
            # transformers' attention functions are written for fused projections too, whose heads are such slices.
            source = ast.unparse(found)
            into_heads = all(f"self.{name}({run.x}).view(hidden_shape)" in source for name in run.layers)
            strides = into_heads and _HEADS in source and forward.__module__.startswith("transformers.")
            return Siblings(tuple(run.layers), tuple(run.others), forward.__code__, strides)
    return None


class _Run:
    """Follows statements in Python's order of evaluation, for as long as nothing can write to the layers' input."""

    def __init__(self) -> None:
        self.x: str | None = None
        self.layers: list[str] = []
        self.others: list[str] = []
        self._results: set[str] = set()  # the variables that hold what came from the layers
        self._passed: list[str] = []  # `others`, if another layer follows

    def takes(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                targets = target.elts if isinstance(target, ast.Tuple) else [target]
                names = {each.id for each in targets if isinstance(each, ast.Name)}
                if all(map(self._follows, value.elts if isinstance(value, ast.Tuple) else [value])):
                    self._results |= names
                    return len(names) == len(targets) and not names & {self.x, "self"}
            case ast.Return(ast.expr() as value):
                all(map(self._follows, value.elts if isinstance(value, ast.Tuple) else [value]))
        return False

    def _follows(self, node: ast.expr) -> bool:
        """Whether it is harmless, and gives a layer's result or something made of that alone."""
        match node:
            case ast.Name(variable):
                return variable in self._results
            case ast.Call(function, [ast.Name(x)], []) if (name := _attribute(function)) and x not in self._results:
                if self.x not in (None, x):
                    return False
                self.x, self.others = x, list(self._passed)
                self.layers.append(name)
                return True
            case ast.Call(function, [inner], []) if name := _attribute(function):
                is_harmless = self._follows(inner)
                self._passed.append(name)
                return is_harmless
            case ast.Call(ast.Attribute(inner, method), sizes, []) if method in _VIEWS:
                calls = (each for size in sizes for each in ast.walk(size) if isinstance(each, _EFFECTS))
                return self._follows(inner) and not any(calls)
        return False


def _attribute(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def _layer(node: ast.expr, x: str) -> str | None:
    match node:
        case ast.Call(function, [ast.Name(name)], []) if name == x:
            return _attribute(function)
    return None


def _statements(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


def _definition(function: Any) -> ast.FunctionDef | None:
    """Of a method. None without a source that compiles to the very code that runs: its file may have been edited."""
    if not isinstance(function, FunctionType) or function.__code__.co_varnames[:1] != ("self",):
        return None
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has given them
            tree = ast.parse(source)
            compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    if code not in _nested(compiled):
        return None
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    starts = {(node.decorator_list[0].lineno if node.decorator_list else node.lineno): node for node in definitions}
    return starts.get(code.co_firstlineno)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _nested(each)
