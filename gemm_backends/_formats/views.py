"""Views of tensors of any rank as matrices."""

import math
from collections.abc import Sequence

from torch import Tensor


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    return math.prod(tensor.shape[:-1]), tensor.shape[-1]


def dense_strides(shape: Sequence[int]) -> list[int]:
    """Those that torch gives a new tensor."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return strides


def can_view(tensor: Tensor, shape: Sequence[int]) -> bool:
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


def views_as_matrix(tensor: Tensor) -> bool:
    """Whether all axes but the last merge into one without a copy."""
    return can_view(tensor, matrix_shape(tensor))


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(matrix_shape(tensor))


def span_bytes(tensor: Tensor | None) -> int:
    """From a tensor's first byte to just past its last."""
    if tensor is None or tensor.numel() == 0:
        return 0
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether an axis steps into the memory of the finer ones, as after `expand` or `unfold`."""
    reach = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (length - 1) * stride
    return False
