"""What a benchmark is, and the three clocks with which one times its candidates."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compare import Noise
from harness import timing
from harness.suites import Size, random_inputs
from harness.timing import Calls
from record import Row, Rows
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = 0  # of the drawn shapes
STEPS = 3  # in a round of eager steps
HOST_ROUNDS = 45

GRAPHS = f"graph replays over rotating inputs, shuffled and rested; median of {timing.ROUNDS} rounds"
EAGER = f"{STEPS} eager steps by the GPU's clock, shuffled and rested; median of {timing.ROUNDS} rounds"
HOST = f"repeated eager calls by the host's clock, shuffled; median of {HOST_ROUNDS} rounds"

Call = Callable[[], object]
Timer = Callable[[], float]


@dataclass(frozen=True)
class Session:
    """Times are microseconds for a call. A candidate named BF16 is timed twice, the second time as the control."""

    device: torch.device
    peers: bool = True
    rehearsal: bool = False  # only calls each candidate, so that its kernels are compiled
    model: str = MODEL
    books: Path | None = None
    seed: int = SEED

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def inputs(self, size: Size, offsets: Tensor | None = None) -> list[list[Tensor]]:
        return random_inputs(size, self.device, offsets, sets=1 if self.rehearsal else None)

    def capture(self, candidates: Mapping[str, Calls]) -> dict[str, Timer]:
        kind = timing.Replay if self.on_gpu and not self.rehearsal else timing.Loop
        return {name: kind(calls).seconds for name, calls in _with_control(candidates).items()}

    def time(self, timers: Mapping[str, Timer], rounds: int = timing.ROUNDS, rests: bool = True) -> Row:
        rounds, rest = (1, 0) if self.rehearsal else (rounds, timing.REST_SECONDS * (rests and self.on_gpu))
        return {name: 1e6 * seconds for name, seconds in timing.medians(timers, rounds, rest).items()}

    def time_graphs(self, candidates: Mapping[str, Calls]) -> Row:
        return self.time(self.capture(candidates))

    def time_steps(self, steps: Mapping[str, Call]) -> Row:
        """With no graph, so that host time counts where the GPU has to wait."""

        def seconds(step: Call) -> float:
            step()  # so that the host is as far ahead as it would be in a loop
            return timing.gpu_seconds(step, STEPS) if self.on_gpu else timing.Loop([step]).seconds()

        return self.time({name: functools.partial(seconds, step) for name, step in _with_control(steps).items()})

    def time_host(self, calls: Mapping[str, Call], repeats: int = 100) -> Row:
        """`repeats` must be so few that the launch queue never fills."""

        def seconds(call: Call) -> float:
            loop = timing.Loop([call])
            if self.on_gpu:
                torch.cuda.synchronize()
            return loop.seconds(1 if self.rehearsal else repeats)

        timers = {name: functools.partial(seconds, call) for name, call in _with_control(calls).items()}
        return self.time(timers, HOST_ROUNDS, rests=False)


def _with_control(candidates: Mapping[str, Any]) -> dict[str, Any]:
    return dict(candidates) | ({"control": candidates["BF16"]} if "BF16" in candidates else {})


@dataclass(frozen=True)
class Benchmark:
    """Makes one table: `measure` gives a row for each case, and `summarise` may condense those."""

    method: str
    cases: Mapping[str, Any] | Callable[[int], Mapping[str, Any]]  # or a function that draws them from a seed
    measure: Callable[[Session, Any], Row]
    summarise: Callable[[Rows], Rows] = dict
    needs: tuple[str, ...] = ()  # optional distributions, without which it is left out
    rehearsed: bool = True
    noise: Noise | None = None  # of a table that is compared with a baseline
    on_cpu: bool = False

    def cases_in(self, session: Session) -> Mapping[str, Any]:
        return self.cases(session.seed) if callable(self.cases) else self.cases

    def method_in(self, session: Session) -> str:
        return f"{self.method}; seed {session.seed}" if callable(self.cases) else self.method


class Axis(NamedTuple):
    """The lengths to draw from. Both ends are multiples too."""

    least: int
    most: int
    multiple: int = 1


def drawn_sizes(generator: random.Random, count: int, m: Axis, n: Axis, k: Axis) -> list[Size]:
    """Even in the logarithm."""

    def draw(least: int, most: int, multiple: int) -> int:
        return round(math.exp(generator.uniform(math.log(least), math.log(most))) / multiple) * multiple

    return [(draw(*m), draw(*n), draw(*k)) for _ in range(count)]


def label(size: Iterable[int]) -> str:
    return "x".join(map(str, size))


def by_size(sizes: Iterable[Size]) -> dict[str, Size]:
    return {label(size): size for size in sizes}


def mean_and_worst(speeds: Rows) -> Rows:
    """A row for each column, with its geometric mean and its least value."""
    titles = dict.fromkeys(title for row in speeds.values() for title in row)
    columns = {title: [row[title] for row in speeds.values() if title in row] for title in titles}
    return {title: {"mean": statistics.geometric_mean(own), "worst": min(own)} for title, own in columns.items()}


def regrouped(rows: Rows) -> Rows:
    """For cases that each measure several rows, and name their figures "row: column"."""
    result: Rows = {}
    for name, value in (item for row in rows.values() for item in row.items()):
        title, _, column = name.rpartition(": ")
        result.setdefault(title, {})[column] = value
    return result
