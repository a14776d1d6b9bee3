"""Launches Triton kernels again without Triton's search for the compiled one, which is most of a call's host time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gemm_backends._stored import MAX_ALIGNMENT_BYTES

Launch = Callable[[tuple[Tensor, ...], tuple[Any, ...]], None]


def launcher(kernel: Any, programs: int, warps: int) -> Launch:
    """For one device, and a kernel whose tensors come before its other arguments."""
    compiled: dict[object, Callable[..., None]] = {}

    def launch(tensors: tuple[Tensor, ...], others: tuple[Any, ...]) -> None:
        # All that Triton specialises on.
        key = (others, *[(tensor.dtype, tensor.data_ptr() % MAX_ALIGNMENT_BYTES) for tensor in tensors])
        if (again := compiled.get(key)) is not None:
            again(*tensors, *others)
        elif (found := kernel[(programs,)](*tensors, *others, num_warps=warps)) is not None:  # None when interpreted
            compiled[key] = found[programs, 1, 1]

    return launch
