"""Notes what a function allocates and launches on one device, so that `replay` can do the same without it.

The native module reports each launch, and `vendor` each allocation that goes round torch's dispatcher. Any other work
spoils the recording: an operator of torch's that computes, a launch that only Triton can make, or other memory.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gemm_backends._formats.views import span_bytes

if TYPE_CHECKING:
    from gemm_backends._runtime import _native

_aten = torch.ops.aten
_ALLOCATING = (_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided)

active: dict[int, "Recording"] = {}  # by thread. Callers test it before they call anything here


@dataclass(eq=False)
class Buffer:
    start: int
    size: int
    is_freed: Callable[[], bool] = bool
    steps: range = range(0)  # from the first that uses it to the last


class Recording:
    def __init__(self, given: Sequence[Tensor], stream: int) -> None:
        self.device, self._stream = given[0].device, stream
        self.given = [Buffer(tensor.data_ptr(), span_bytes(tensor)) for tensor in given]
        self.made: list[Buffer] = []
        self.steps: list[tuple[_native.Step, list[tuple[Buffer, int] | None]]] = []
        self.is_spoiled = False

    def run(self, function: Callable[[], Any]) -> Any:
        from gemm_backends._runtime import _native

        watcher = self._launched  # which the native module does not keep alive
        active[threading.get_ident()] = self
        torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        _native.watch(watcher)
        try:
            torch.empty(0, device=self.device)
            self.is_spoiled |= not self.made  # a caller has turned dispatch modes off
            return function()
        finally:
            _native.watch(None)
            torch._C._pop_torch_dispatch_stack(None)
            del active[threading.get_ident()]

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        memory = _memory(arguments[0]) if arguments else None
        result = operator(*arguments, **keywords or {})
        if operator.overloadpacket in _ALLOCATING:
            self.allocated(result)
        elif operator.is_view or operator is _aten.resize_.default:  # though `reshape` and its like may copy
            self.is_spoiled |= any(_memory(view) != memory for view in (result if type(result) is list else [result]))
        else:
            self.is_spoiled = True
        return result

    def allocated(self, tensor: Tensor) -> None:
        if tensor.device == self.device:
            storage = tensor.untyped_storage()
            self.made.append(Buffer(storage.data_ptr(), storage.nbytes(), StorageWeakRef(storage).expired))

    def holder(self, address: int) -> Buffer | None:
        """None, and spoiled, unless just one buffer has this address."""
        near = [each for each in self.given + self.made if 0 <= address - each.start < each.size]
        found = [each for each in near if not each.is_freed()]
        self.is_spoiled |= len(found) != 1
        return found[0] if len(found) == 1 else None

    def _launched(self, step: "_native.Step", addresses: list[int], stream: int) -> None:
        self.is_spoiled |= stream != self._stream
        index, buffers = len(self.steps), [self.holder(address) if address else None for address in addresses]
        for buffer in filter(None, buffers):
            buffer.steps = range(buffer.steps.start if buffer.steps else index, index + 1)
        places = [(each, at - each.start) if each else None for each, at in zip(buffers, addresses, strict=True)]
        self.steps.append((step, places))


def _memory(value: object) -> int | None:
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else None  # type: ignore[attr-defined]


def allocated(tensor: Tensor) -> None:
    if recording := active.get(threading.get_ident()):
        recording.allocated(tensor)


def borrowed(address: int, size: int) -> None:
    """Scratch memory, which the next launch alone uses."""
    if recording := active.get(threading.get_ident()):
        steps, index = recording.steps, len(recording.steps)
        recording.made.append(Buffer(address, size, lambda: len(steps) > index))


def spoil(*_: object, **__: object) -> None:
    """For a launch that the native module does not make."""
    if active and (recording := active.get(threading.get_ident())):
        recording.is_spoiled = True
