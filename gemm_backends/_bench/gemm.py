"""Times `matmul` beside PyTorch, after checking every result against float64."""

import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

import gemm_backends as gb
from gemm_backends._bench.accuracy import checked_rows, is_accurate, row_error
from gemm_backends._bench.peers import torch_product
from gemm_backends._bench.timing import Calls, input_sets, time_candidates
from gemm_backends._blocks import RECIPES
from gemm_backends._device import describe

Size = tuple[int, int, int]

_WEIGHTS = ((4096, 7168), (7168, 2048), (28672, 4096))
SUITES: dict[str, list[Size]] = {
    "decode": [(m, n, k) for n, k in _WEIGHTS for m in (1, 16, 128)],
    "prefill": [*((m, n, k) for n, k in _WEIGHTS for m in (1024, 4096)), (8192, 8192, 8192)],
    "small": [(1, 256, 512), (16, 256, 512), (17, 15, 1368), (128, 512, 512)],
}


@dataclass
class Row:
    """One recipe at one size. A ratio above 1 means that we are faster."""

    suite: str
    m: int
    n: int
    k: int
    recipe: str
    route: str | None = None
    error: float | None = None
    correct: bool | None = None
    us: float | None = None
    tflops: float | None = None
    share_of_peak: float | None = None  # of the card's FP8 rate
    torch_us: float | None = None
    over_torch: float | None = None
    bf16_us: float | None = None
    over_bf16: float | None = None
    control: float | None = None  # BF16 timed a second time, over the first
    note: str = ""


@dataclass(frozen=True)
class Settings:
    device: torch.device
    recipes: Sequence[str]
    backend: str | None = None
    precision: str = "high"
    prepared: bool = False
    sustained_seconds: float = 0


def random_inputs(size: Size, device: torch.device) -> list[list[torch.Tensor]]:
    """Enough pairs of bf16 activations and weights to keep their FP8 forms out of the cache."""
    m, n, k = size
    generator = torch.Generator(device).manual_seed(0)
    return [
        [torch.randn(rows, k, dtype=torch.bfloat16, device=device, generator=generator) for rows in (m, n)]
        for _ in range(input_sets((m + n) * k, device))
    ]


def measure(suite: str, size: Size, settings: Settings) -> list[Row]:
    m, n, k = size
    device = settings.device
    inputs = random_inputs(size, device)
    bf16: Calls = [functools.partial(torch.mm, x, weight.T) for x, weight in inputs]
    candidates = {"bf16": bf16, "control": bf16}
    rows = [Row(suite, m, n, k, recipe) for recipe in settings.recipes]
    for row in rows:
        candidates |= checked_candidates(row, inputs, settings)

    times = time_candidates(candidates, device, settings.sustained_seconds)
    description = describe(device)
    for row in rows:
        row.bf16_us, row.control = times["bf16"] * 1e6, times["control"] / times["bf16"]
        peer = times.get(f"torch {row.recipe}")
        row.torch_us = peer and peer * 1e6
        if seconds := times.get(row.recipe):
            row.us, row.tflops = seconds * 1e6, 2 * m * n * k / seconds / 1e12
            row.share_of_peak = row.tflops / description.rates.fp8_tflops if description.card_name else None
            row.over_bf16, row.over_torch = times["bf16"] / seconds, peer and peer / seconds
    return rows


def checked_candidates(row: Row, inputs: list[list[torch.Tensor]], settings: Settings) -> dict[str, Calls]:
    """Ours and torch's, each only if it runs and is right. Fills in the row's route, error and note."""
    a_scaling, weight_scaling = RECIPES[row.recipe]
    operands = [(gb.quantize(x, a_scaling), gb.quantize(weight, weight_scaling)) for x, weight in inputs]
    a, weight = operands[0]
    checked = checked_rows(row.m)
    exact = (a.dequantize(torch.float64)[checked], weight.dequantize(torch.float64))
    found: dict[str, Calls] = {}
    notes = []

    ours = [(a, (gb.prepare(weight) if settings.prepared else weight).T) for a, weight in operands]
    calls = [
        functools.partial(gb.matmul, *pair, precision=settings.precision, backend=settings.backend) for pair in ours
    ]
    try:
        row.error = row_error(calls[0]()[checked], *exact)
        row.route = gb.explain_matmul(*ours[0], precision=settings.precision, backend=settings.backend).title
        row.correct = is_accurate(row.error, settings.precision, torch.bfloat16)
        if row.correct:
            found[row.recipe] = calls
        else:
            notes.append("WRONG RESULT, not timed")
    except gb.UnsupportedError as refusal:
        notes.append(str(refusal))

    fast = settings.precision == "fast"
    peers = [call for pair in operands if (call := torch_product(row.recipe, *pair, fast))]
    try:
        if peers and is_accurate(row_error(peers[0]()[checked], *exact), "fast" if fast else "high", torch.bfloat16):
            found[f"torch {row.recipe}"] = peers
        elif peers:
            notes.append("torch's result is wrong")
    except (RuntimeError, ValueError):
        notes.append("torch refuses")
    row.note = "; ".join(notes)
    return found


@dataclass(frozen=True)
class Summary:
    """Geometric means over one suite, and the worst shape."""

    suite: str
    recipe: str
    over_torch: float | None
    worst_over_torch: float | None
    over_bf16: float | None


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def summarise(rows: Sequence[Row]) -> list[Summary]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.suite, row.recipe), []).append(row)
    return [
        Summary(
            *key,
            geometric_mean(row.over_torch for row in group),
            min((row.over_torch for row in group if row.over_torch), default=None),
            geometric_mean(row.over_bf16 for row in group),
        )
        for key, group in groups.items()
    ]
