"""The same products in PyTorch, with the operands laid out in advance as it wants them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gemm_backends._tensor import ScaledTensor

# cuBLASLt reads 128x128 scales in fours along K. Torch does not pad them, so it misreads any other count.
SCALES_READ_TOGETHER = 4


def torch_product(recipe: str, a: ScaledTensor, weight: ScaledTensor, fast: bool) -> Callable[[], Tensor] | None:
    """A `torch._scaled_mm` call, which may yet refuse the shape. None where it cannot be given the scales."""
    if recipe == "mxfp8" or (recipe == "blockwise" and weight.scale.shape[1] % SCALES_READ_TOGETHER):
        return None
    if recipe == "blockwise":
        a_scale, b_scale = a.scale.T.contiguous().T, weight.scale.contiguous().T
    else:
        a_scale, b_scale = a.scale.contiguous(), weight.scale.T.contiguous()
    return functools.partial(
        torch._scaled_mm,
        *(a.data.contiguous(), weight.data.contiguous().T, a_scale, b_scale),
        out_dtype=torch.bfloat16,
        use_fast_accum=fast and recipe != "blockwise",
    )
