"""The tensors behind an operand, and the tokens by which cached calls recognise them."""

import functools
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from gemm_backends._formats.blocks import Block, Shape

MAX_ALIGNMENT_BYTES = 16  # no route asks for more, so plans do not tell larger alignments apart


def signature(tensor: Tensor | None) -> tuple[object, ...] | None:
    """Everything about a tensor that a plan may depend on."""
    if tensor is None:
        return None
    return (
        type(tensor),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.device,
        tensor.is_neg(),
        tensor.data_ptr() % MAX_ALIGNMENT_BYTES,
    )


@functools.lru_cache(maxsize=16384)
def token_of(description: tuple[object, ...]) -> object:
    return object()


# How a prepared weight is held. "relaid" and "tiled" scales have another block, type or order than the ones shown. A
# "rebased" weight has a few codes rounded. A "harmed" one is plain, and re-basing it would flag every row.
Holding = Literal["plain", "relaid", "tiled", "rebased", "harmed"]
# A weight's further tensors. A re-based one has `norms`, and the next two if it may be overwritten in place.
# An MXFP4 one has `row_scale` and `norms` if it is exactly a rowwise FP8 one.
NAMED = ("norms", "flag", "given_scale", "global_scale", "row_scale")


class Stored:
    """Data, scales and block as they lie in memory. Only `refill` changes one, for all that hold it.

    `extent` is set for a prepared weight: the logical (rows, columns), beyond which `data` holds zeros. Its `scale`
    may be padded too. `length` is set for four-bit data: the elements in a row, which is packed.
    """

    extent: Shape | None = None
    holding: Holding = "plain"
    named: Mapping[str, Tensor] = {}
    length: int | None = None
    token: object = None
    lent: bool | None = None  # whether `scale` has been handed out. None unless something keeps a copy of it

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        block: Block,
        extent: Shape | None = None,
        holding: Holding = "plain",
        named: Mapping[str, Tensor] = named,
        length: int | None = None,
    ) -> None:
        self.data = self.like = data  # `like` has the shape, type and device of `data`, which a subclass may work out
        self.scale, self.block, self.extent, self.holding, self.named = scale, block, extent, holding, named
        if length is not None:
            self.length = length

    @property
    def shape(self) -> torch.Size:
        """In elements."""
        return self.like.shape if self.length is None else torch.Size((*self.like.shape[:-1], self.length))

    @property
    def global_scale(self) -> Tensor | None:
        return self.named.get("global_scale")

    def part(self, leading: tuple[int | slice, ...]) -> Tensor:
        """`data[leading]`, for an index of the leading axes."""
        return self.data[(*leading, ...)]

    def make_token(self) -> object:
        """An object shared by all `Stored` of equal signatures. Comparing these is what keeps a cached call cheap."""
        signatures = map(signature, (self.like, self.scale, *self.named.values()))
        self.token = token_of((type(self).__name__, self.block, self.extent, self.holding, self.length, *signatures))
        return self.token
