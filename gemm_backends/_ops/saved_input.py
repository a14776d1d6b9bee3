"""Lets layers that read one input, as attention's three projections do, keep one FP8 copy of it for backward."""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

_last: tuple[Any, ...] = (lambda: None,) * 4  # x, its state, its codes and its scales, all but the state weakly


def share(x: Tensor, recipe: str, data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The data and scales to save. If the previous layer saved the same of `x`, its tensors take over this memory.

    So a change to `x` that torch cannot see reaches both layers' gradients, as it does with `torch.nn.Linear`.
    """
    global _last
    if x.is_inference():
        return data, scale
    index = x.get_device()
    state = (x._version, x.shape, index, recipe, torch._C._cuda_getCurrentRawStream(index) if x.is_cuda else 0)
    last_x, last_state, last_data, last_scale = _last
    if last_x() is x and last_state == state:
        held = _revived(last_data()), _revived(last_scale())
        if held[0] is not None and held[1] is not None:
            held[0].data, held[1].data = data, scale
            return held
    _last = (ref(x), state, ref(data), ref(scale))
    return data, scale


def _revived(tensor: Any) -> Any:
    """Torch must be told when Python takes back a tensor that only a graph was holding."""
    if tensor is not None:
        tensor._fix_weakref()
    return tensor
