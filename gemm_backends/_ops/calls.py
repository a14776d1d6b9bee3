"""The one cache of bound plans. A key starts with a name for its kind of call, and holds all that the plan rests on."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gemm_backends._formats.stored import MAX_ALIGNMENT_BYTES, signature, token_of
from gemm_backends._runtime import compiling
from gemm_backends._runtime.cache import Bound, Cache
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.rows import planned_rows, range_top

_Run = TypeVar("_Run", bound=Callable[..., Any])
RangeKey = tuple[object, int] | None  # with the number of rows

_plans: Cache[Callable[..., Any]] = Cache()
_find = _plans.entries.get
# Each plan's `resize`, by a key like a plan's that has a range of rows in the place of their number. Then by
# the `planned_rows` that it is for, or None for all.
_ranges: Cache[dict[int | None, Callable[..., Any]]] = Cache()
# The keys of the plans that those made, beyond decode sizes. Few are kept: they are cheap to make again, and Python's
# search for garbage stops a call for as long as it takes to walk the young ones, or if the heap grows, all of it.
_resized: deque[object] = deque()
_MOST_RESIZED, _DECODE_ROWS = 48, 128
_times_made: Cache[int] = Cache()  # by the key's hash

# By a weight's token: torch's own test for a tensor like the last `out` beside such a weight, and that one's token.
_last_outs: Cache[tuple[Callable[[Tensor], bool], object]] = Cache()
_NO_OUT = (lambda _: False, None)


def out_signature(out: Tensor, weight: object) -> object:
    """Stands for `signature(out)`, which alone would cost half of what allocating the output does."""
    is_alike, token = _last_outs.entries.get(weight, _NO_OUT)
    if not is_alike(out):
        token = token_of(signature(out))
        layout = {"dynamic_dims_sizes": [list(out.shape)], "dynamic_dims_strides": [list(out.stride())]}
        _last_outs.put(weight, (torch._C._dynamo.guards.TensorGuards(out, **layout).check, token))  # type: ignore[arg-type,call-arg]
    return token, out.data_ptr() % MAX_ALIGNMENT_BYTES


def replay(key: object, arguments: tuple[Any, ...]) -> Any:
    """The result of the plan under `key`. None if there is none, or if it needs what this stream lacks."""
    try:
        run = _find(key)
    except TypeError:  # a wrong argument, which the checks will name
        return None
    try:
        return run and run(*arguments)
    except UnsupportedError:
        return None


def in_range(tensor: Tensor) -> tuple[object, ...] | None:
    """As `signature`, but shared by tensors whose leading axes make contiguous rows of one range. Else None."""
    shape, strides = tensor.shape, tensor.stride()
    if strides[-1:] != (1,) or torch._C._is_tracing():
        return None
    rows, step = 1, 0
    for length, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if length != 1:
            step = step if rows > 1 else stride
            if stride != rows * step or not length:
                return None
            rows *= length
    layout = (range_top(rows), shape[-1], step, len(shape) > 1)
    return type(tensor), tensor.dtype, layout, tensor.device, tensor.is_neg(), tensor.data_ptr() % MAX_ALIGNMENT_BYTES


def range_key(name: object, x: Tensor, out: Tensor | None, others: object) -> RangeKey:
    """Of a call on the rows of `x`, whose `others` do not depend on their number. None if it has none."""
    rows, target = in_range(x), out is None or (out.shape[:-1] == x.shape[:-1] and in_range(out))
    return ((name, rows, target, others), x.shape[:-1].numel()) if rows and target else None


def replay_resized(key: object, range_key: RangeKey, example: object, arguments: tuple[Any, ...]) -> Any:
    """As `replay`, for a call that differs from an earlier one only in its rows. `example` is for `Bound.resize`."""
    try:
        if range_key is None or (known := _ranges.entries.get(range_key[0])) is None:
            return None
    except TypeError:
        return None
    resize = known.get(None) or known.get(planned_rows(range_key[1]))
    try:
        if resize is None or (run := resize(example)) is None:
            return None
        if not compiling.is_incomplete():
            _plans.put(key, run)
            if range_key[1] > _DECODE_ROWS and not _recurs(key):
                _resized.append(key)
            if len(_resized) > _MOST_RESIZED:
                _plans.drop(_resized.popleft())
        return run(*arguments)
    except UnsupportedError:
        return None


def _recurs(key: object) -> bool:
    """Whether its plan has been made and dropped twice. Then it stays, so that a loop over many shapes settles."""
    return _times_made.put(own := hash(key), _times_made.entries.get(own, 0) + 1) > 2


def remember(key: object, bound: Bound[_Run], range_key: RangeKey = None) -> _Run:
    if bound.lasting and key is not None and not compiling.is_incomplete():
        _plans.put(key, bound.run)
        if range_key and bound.resize:
            known = _ranges.entries.get(range_key[0]) or _ranges.put(range_key[0], {})
            known[None if bound.spans_range else planned_rows(range_key[1])] = bound.resize
    return bound.run


def run_cached(key: object, arguments: tuple[Any, ...], bind: Callable[..., Bound[Any]], *description: Any) -> Any:
    result = replay(key, arguments)
    return remember(key, bind(*description))(*arguments) if result is None else result
