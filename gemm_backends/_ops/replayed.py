"""Runs a pass of several kernels, and from its third call on as one native call. See _runtime/replay.py."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_backends._engine import registry
from gemm_backends._runtime import replay
from gemm_backends._runtime.probe import describe


def _may_record(device: torch.device) -> bool:
    """A recording would miss the launches of another's backend, and hipBLASLt has a handle for each stream."""
    ours = all(type(backend).__module__.startswith("gemm_backends.") for backend in registry.backends().values())
    description = describe(device)
    return ours and description.architecture.startswith("sm_") and description.provisional is None and _has_native()


@functools.cache
def _has_native() -> bool:
    try:
        from gemm_backends._runtime import _native  # noqa: F401
    except ImportError:
        return False
    return True


def replayed(function: Callable[..., Any], options: Any, *tensors: Tensor | None) -> Any:
    return replay.run(function, options, tensors, _may_record)
