"""The calls that are timed, and the file that holds their timings."""

import functools
import itertools
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gemm_backends._formats.blocks import RECIPES
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._tools.bench.suites import GROUPED, SUITES

FOLDER = Path(__file__).parent
_FINE = "1x128_1x128"  # the scalings of a weight's gradient in blockwise training
_TRAINING = ((8192, 14336, 4096), (8192, 4096, 14336), (14336, 4096, 8192))
_OTHER_WEIGHTS = ((2112, 7168), (24576, 1536), (2880, 2880), (576, 7168))
_FOUR_BIT = (((4096, 7168), (28672, 4096)), (1, 16, 128, 4096))  # weights, and rows
_EXPERTS = ((128, 8, 2048, 768), (128, 8, 4096, 1408), (8, 2, 4096, 14336))  # their count, top k, hidden, intermediate


class Case(NamedTuple):
    call: str  # "matmul", or "linear" from bf16 under activations="auto"
    recipe: str  # or two scalings, joined by "_"
    m: int
    n: int
    k: int
    groups: int | None = None
    uneven: bool = False
    prepared: bool = True
    precision: str = "high"

    @property
    def scalings(self) -> tuple[str, str]:
        if self.recipe in FOUR_BIT_FORMATS:
            return "rowwise", self.recipe
        a, b = RECIPES.get(self.recipe) or self.recipe.split("_")
        return "rowwise" if (self.call, a) == ("linear", "tensorwise") else a, b


class Timed(NamedTuple):
    case: Case
    pick: str  # the planner's, under the calibration that was in force
    us: dict[str, float]  # by candidate

    def line(self) -> str:
        return json.dumps(self, separators=(",", ":")) + "\n"


def read(path: Path) -> tuple[dict[str, Any], list[Timed]]:
    """The first line describes the machine, and each other is a `Timed`."""
    machine, *rows = map(json.loads, path.read_text().splitlines())
    return machine, [Timed(Case(*case), pick, us) for case, pick, us in rows]


def _of_experts(recipe: str, layers: Sequence[tuple[int, ...]], tokens: Sequence[int]) -> list[Case]:
    return [
        Case("matmul", recipe, count * top_k, *shape, experts, uneven=True)
        for experts, top_k, hidden, inner in layers
        for shape, count in itertools.product(((2 * inner, hidden), (hidden, inner)), tokens)
    ]


def headline() -> list[Case]:
    """The published figures' calls. Here a fit gives up a pick only for one that is quicker."""
    cases = []
    for recipe in RECIPES:
        cases += [Case(call, recipe, *size) for size in SUITES["decode"] for call in ("matmul", "linear")]
        cases += [Case("matmul", recipe, *size) for size in (*SUITES["prefill"], *_TRAINING)]
        cases += [Case("matmul", recipe, *size, *groups) for size, groups in GROUPED]
        cases += [Case("matmul", recipe, m, *weight) for weight in _OTHER_WEIGHTS for m in (7, 64, 333)]
    for size in SUITES["prefill"]:
        cases += [Case("linear", "mxfp8", *size), Case("matmul", "mxfp8", *size, prepared=False)]
        cases.append(Case("matmul", _FINE, *size))
    cases += [Case("linear", name, m, *weight) for name, weight, m in itertools.product(FOUR_BIT_FORMATS, *_FOUR_BIT)]
    cases += _of_experts("blockwise", _EXPERTS, (16, 256, 8192))
    return sorted(cases, key=lambda case: (case.recipe, case.n, case.k, case.groups or 0, case.prepared))


def _size(generator: random.Random, least: int, most: int, multiple: int = 1) -> int:
    return round(math.exp(generator.uniform(math.log(least), math.log(most))) / multiple) * multiple


def drawn(weights: int, seed: int = 0) -> list[Case]:
    """Three calls on each of so many weights, with sizes even in the logarithm. Any first part is a fair sample."""
    generator = random.Random(seed)
    size = functools.partial(_size, generator)

    cases = []
    for _ in range(weights):
        recipe, kind = generator.choice(list(RECIPES)), generator.random()
        n, k = size(768, 32768, 64), size(768, 16384, generator.choice((64, 128, 128)))
        if kind < 0.1:
            groups, n, k = generator.choice((8, 32, 128)), size(768, 3072, 128), size(768, 3072, 128)
            rows = (size(4, 256), size(256, 4096), size(2048, 16384))
            cases += [Case("matmul", recipe, m, n, k, groups, uneven=True) for m in rows]
            continue
        if kind < 0.15:
            case = Case("matmul", _FINE, 0, n, k)
        elif kind < 0.22:
            case = Case("matmul", "mxfp8", 0, n, k, prepared=False, precision=generator.choice(("high", "exact")))
        else:
            case = Case("matmul" if kind < 0.72 else "linear", recipe, 0, n, k)
        cases += [case._replace(m=m) for m in (size(1, 64), size(32, 320), size(160, 3072))]
    return cases


def middling(weights: int, small_weights: int) -> list[Case]:
    """`linear` with a model's weights between decode and prefill, where the tiles are many and the choice is close.

    Fixed costs decide it for the small ones.
    """
    cases = []
    for seed, count, widths, bands in (
        (2, weights, (2560, 28672), ((40, 128), (129, 320), (257, 1024))),
        (3, small_weights, (2048, 10240), ((40, 128), (129, 256), (257, 640))),
    ):
        generator = random.Random(seed)
        for _, recipe in zip(range(count), itertools.cycle(("rowwise", "blockwise", "mxfp8"))):
            n, k = (_size(generator, *widths, 128) for _ in range(2))
            cases += [Case("linear", recipe, _size(generator, *rows), n, k) for rows in bands]
    return cases


def above_two_tiles(weights: int, seed: int = 4) -> list[Case]:
    """Just over 256 rows, where the decode kernel's longest tile pads less than any of prefill's."""
    generator, cases = random.Random(seed), []
    for index in range(weights):
        n, k = (_size(generator, 2048, 28672, 128) for _ in range(2))
        call = ("matmul", "tensorwise") if index % 3 == 2 else ("linear", "rowwise")
        cases.append(Case(*call, _size(generator, 257, 288), n, k))
    return cases


def further(weights: int, seed: int = 1) -> list[Case]:
    """What `drawn` seldom meets: four bits, one wide row, and the two GEMMs of expert layers with few tokens."""
    generator, cases = random.Random(seed), []
    for index in range(weights):
        n, k = _size(generator, 1024, 32768, 128), _size(generator, 1024, 16384, 128)
        rows = (_size(generator, *limits) for limits in ((1, 16), (17, 64), (65, 256), (257, 2048)))
        cases += [Case("linear", "nvfp4" if index % 3 == 2 else "mxfp4", m, n, k) for m in rows]
        cases.append(Case("linear", generator.choice(list(RECIPES)), 1, n, k))
    cases += _of_experts("blockwise", _EXPERTS, (4, 64, 2048))
    return cases + [
        case for name in ("mxfp8", "mxfp4") for case in _of_experts(name, _EXPERTS[:1], (4, 16, 64, 256, 2048))
    ]
