"""What the kernels that use row_pair.cuh share."""

import math
from typing import NamedTuple

import torch

from gemm_backends._formats.blocks import WHOLE, ceil_div
from gemm_backends._formats.encodings import element_bits
from gemm_backends._runtime.cuda_source import WIDE_TYPES
from gemm_backends._spec.problem import Matrix, Operand
from gemm_backends._spec.scale_walk import scale_walk
from gemm_backends.backends._hopper import source
from gemm_backends.backends._hopper.prefill_tiles import is_aligned

_PIECE_BITS, _MOST_K = 128, 2**22


class Tiles(NamedTuple):
    lanes: int  # that share a pair of rows
    batch: int
    threads: int

    @staticmethod
    def of(pieces: int, lanes: int, most: int, threads: int) -> "Tiles":
        """With the fewest batches of up to `most` loads."""
        steps = ceil_div(pieces, lanes)
        return Tiles(lanes, ceil_div(steps, ceil_div(steps, most)), threads)

    @property
    def threads_per_sm(self) -> int:
        return 768 if self.batch == 4 else 1024  # four loads need 80 registers


def piece(weight: Operand) -> int:
    """Of K, that a thread loads at once."""
    return _PIECE_BITS // element_bits(weight.data.dtype)


def busy_lanes(pieces: int) -> int:
    """The most of a warp's that a row keeps busy."""
    return max(8, math.gcd(pieces, 16)) if pieces < 256 else 32


def can_read(weight: Operand, k: int) -> bool:
    scale, walk = weight.scale, scale_walk(weight, 1)
    if scale is None or scale.tiling:
        return False
    if weight.global_scale:  # a piece's two scales are loaded as one
        is_even = math.gcd(scale.alignment, walk.row_stride) % 2 == 0
        whole_blocks = weight.four_bit_format is not None and walk.k_stride == 1 and is_even
    else:
        whole_blocks = walk.block_k == WHOLE or walk.block_k % piece(weight) == 0
    return (
        (weight.data.dtype in source.PTX_TYPES or weight.four_bit_format is not None)
        and is_aligned(weight.data.in_items())
        and (k <= _MOST_K and k % piece(weight) == 0 and walk.k_stride * k < 2**31)
        and whole_blocks
    )


def macros(x: Matrix, k: int, weight: Operand, tiles: Tiles) -> dict[str, int | str]:
    scale, walk = weight.scale, scale_walk(weight, 1)
    assert scale is not None
    return {
        "THREADS": tiles.threads,
        "CTAS_PER_SM": tiles.threads_per_sm // tiles.threads,
        "LANES": tiles.lanes,
        "BATCH": tiles.batch,
        "DEPTH": k,
        "X_TYPE": WIDE_TYPES.index(x.dtype),
        "E5M2": weight.data.dtype == torch.float8_e5m2,
        "E8M0": weight.has_e8m0_scales,
        "FOUR_BIT": weight.is_packed,
        "NVFP4": weight.global_scale is not None,
        "SCALE_K_STRIDE": walk.k_stride * scale.dtype.itemsize,
        "BLOCK_ROWS": "(1u << 31)" if weight.block[0] == WHOLE else walk.block_rows,
        "BLOCK_K": "(1ull << 32)" if walk.block_k == WHOLE else walk.block_k,
    }
