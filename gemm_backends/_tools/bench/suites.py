"""The suites' sizes, how a grouped one's rows are routed, and random inputs."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from .timing import input_sets

Size = tuple[int, int, int]

_WEIGHTS = ((4096, 7168), (7168, 2048), (28672, 4096))
SUITES: dict[str, list[Size]] = {
    "decode": [(m, n, k) for n, k in _WEIGHTS for m in (1, 16, 128)],
    "prefill": [*((m, n, k) for n, k in _WEIGHTS for m in (1024, 4096)), (8192, 8192, 8192)],
    "small": [(1, 256, 512), (16, 256, 512), (17, 15, 1368), (128, 512, 512)],
}


class Groups(NamedTuple):
    number: int
    uneven: bool = False

    def offsets(self, m: int, device: torch.device) -> Tensor:
        """Equal shares, or a seeded draw in which the groups' popularity is log-normal."""
        if not self.uneven:
            ends = [m * (group + 1) // self.number for group in range(self.number)]
        else:
            generator = torch.Generator().manual_seed(0)
            popularity = torch.randn(self.number, generator=generator).exp()
            owners = torch.multinomial(popularity, m, replacement=True, generator=generator)
            ends = list(itertools.accumulate(owners.bincount(minlength=self.number).tolist()))
        return torch.tensor(ends, dtype=torch.int32, device=device)


# M, N and K, with M for all the groups together.
GROUPED = [
    ((32768, 4096, 7168), Groups(8)),
    ((8192, 4096, 7168), Groups(32)),
    ((8192, 7168, 2048), Groups(32)),
    ((32768, 1536, 2048), Groups(128, uneven=True)),
    ((256, 1536, 2048), Groups(128, uneven=True)),
]


def spans(offsets: Tensor) -> list[tuple[int, slice]]:
    """Each group that has rows, with them. This synchronises."""
    bounds = itertools.pairwise([0, *offsets.tolist()])
    return [(group, slice(start, end)) for group, (start, end) in enumerate(bounds) if end > start]


def random_inputs(
    size: Size, device: torch.device, offsets: Tensor | None = None, sets: int | None = None
) -> list[list[Tensor]]:
    """Pairs of bf16 activations and weights: by default enough to keep their FP8 forms out of the cache."""
    m, n, k = size
    generator = torch.Generator(device).manual_seed(0)
    weight, weights_read = ((n, k), 1) if offsets is None else ((len(offsets), n, k), len(spans(offsets)))
    return [
        [torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator) for shape in ((m, k), weight)]
        for _ in range(sets or input_sets((m + n * weights_read) * k, device))
    ]
