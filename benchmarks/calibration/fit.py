"""Fits a card's numbers to its timings, for the quality of the pick. It needs no GPU, and draws no random numbers."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from calibration.candidates import Way, handicap, quickest, ways
from calibration.cases import Timed, headline
from gemm_backends._spec.calibration import DEFAULT, Model, entries
from gemm_backends._spec.device import Device

Numbers = dict[tuple[str, str], float]  # by model and name

_HELD = ("hopper.decode.sm_share", "cuda_most_values", "overlapped_most_values")  # thresholds, which have no gradient
_SHARES = ("compute", "bandwidth", "copy_share")  # at most 1
# Each round makes the logarithms linear, and may move those of the numbers this far.
_RADII = (0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.06, 0.04, 0.02, 0.01)
_SOFTNESS = (0.04, 0.04, 0.03, 0.03, 0.02, 0.02, 0.015, 0.01, 0.007, 0.005)  # how near a rival shares in a pick
_NUDGE, _STEPS = 0.01, 300
# The loss is the mean regret, plus these.
_LARGE_REGRET = 5  # times its square
_WRONG_TIME = 1.0  # times the mean squared error of the logarithms
_MOVED = 2e-4  # times the squared change of each number's logarithm
_SLOWER_HEADLINE = 0.5  # times each lead, in a headline case, of a candidate that is slower than the old pick
_NOISE, _MARGIN = 1.005, 0.005  # what does not count as slower, and the lead that the others must have
_UNTIMED = 1.3  # a candidate that was not worth timing is taken to be at least this much slower than the best


class Regret(NamedTuple):
    """How much longer the picks take than the quickest candidates, as shares."""

    mean: float
    worst: float
    untimed: int  # picks, which the other two leave out

    @staticmethod
    def of(timings: Sequence[Timed], picks: Sequence[str]) -> "Regret":
        known = [regret(each, pick) for each, pick in zip(timings, picks, strict=True) if pick in each.us]
        return Regret(statistics.mean(known), max(known), len(picks) - len(known))

    def __str__(self) -> str:
        return f"mean {self.mean:.2%}, worst {self.worst:.1%}" + f", {self.untimed} untimed" * bool(self.untimed)


def regret(timed: Timed, pick: str) -> float:
    scores = {name: us * handicap(name, timed.case) for name, us in timed.us.items()}
    return scores[pick] / min(scores.values()) - 1


def predicted(timed: Timed, device: Device) -> dict[str, float]:
    return {name: us for way in ways(timed.case, device) for name, us in way.predicted(device).items()}


def picked(timed: Timed, device: Device) -> str:
    return quickest(predicted(timed, device), timed.case)


def defaults() -> Numbers:
    return {(model, name): value for model, own in entries()[DEFAULT]["models"].items() for name, value in own.items()}


class _Watched(dict[str, Model]):
    """Notes which models are read."""

    read: set[str]

    def __getitem__(self, name: str) -> Model:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str) -> Model | None:
        self.read.add(name)
        return super().get(name)


def with_numbers(device: Device, numbers: Numbers) -> Device:
    """The defaults stand for any that are missing."""
    costs, changed = _Watched(), dataclasses.replace(device)
    costs.read = set()
    for (model, name), value in (defaults() | numbers).items():
        setattr(costs.setdefault(model, Model()), name, value)
    vars(changed)["costs"] = costs
    return changed


class _Table:
    """A row for each candidate of each route that was timed."""

    def __init__(self, timings: Sequence[Timed], device: Device) -> None:
        self.device, start, published = device, with_numbers(device, {}), set(headline())
        self.ways: list[tuple[Way, list[str], int, set[str]]] = []  # with its rows' names, first row and models
        rows = []
        for index, timed in enumerate(timings):
            least = min(us * handicap(name, timed.case) for name, us in timed.us.items())
            for way in ways(timed.case, start):
                start.costs.read = set()
                guesses = way.predicted(start)
                if timed.us.keys().isdisjoint(guesses):
                    continue
                self.ways.append((way, list(guesses), len(rows), start.costs.read))
                for name, guess in guesses.items():
                    us = timed.us.get(name) or max(guess, _UNTIMED * least)
                    margin = handicap(name, timed.case)
                    lost = us * margin / least - 1
                    loss = lost + _LARGE_REGRET * min(lost, 1) ** 2
                    slower = timed.case in published and us > _NOISE * timed.us[timed.pick]
                    rows.append((index, math.log(us), name in timed.us, math.log(margin), loss, slower))
        case, self.measured, self.timed, self.handicaps, self.losses, slower = torch.tensor(rows, dtype=torch.float64).T
        self.case, self.cases, self.slower = case.long(), len(timings), slower.bool()

    def logarithms(self, numbers: Numbers, known: Tensor | None = None, changed: str | None = None) -> Tensor:
        """Of the predictions. If they are `known` but for one `changed` model, only its readers are asked."""
        device = with_numbers(self.device, numbers)
        values = [0.0] * len(self.case) if known is None else known.tolist()
        for way, names, first, models in self.ways:
            if changed is None or changed in models:
                us = way.predicted(device)
                values[first : first + len(names)] = [math.log(us[name]) for name in names]
        return torch.tensor(values, dtype=torch.float64)

    def loss(self, logarithms: Tensor, softness: float) -> Tensor:
        scores, zeros = logarithms + self.handicaps, torch.zeros(self.cases, dtype=torch.float64)

        def least(values: Tensor) -> Tensor:
            """Of each row's case."""
            return zeros.scatter_reduce(0, self.case, values, "amin", include_self=False)[self.case]

        weights = ((least(scores.detach()) - scores) / softness).exp()
        picked = zeros.index_add(0, self.case, weights * self.losses) / zeros.index_add(0, self.case, weights)
        leads = (least(scores.masked_fill(self.slower, math.inf)) - scores + _MARGIN)[self.slower].relu()
        errors = ((logarithms - self.measured) ** 2 * self.timed).sum() / self.timed.sum()
        return picked.mean() + _SLOWER_HEADLINE * leads.sum() + _WRONG_TIME * errors


def fit(timings: Sequence[Timed], device: Device, rounds: int = len(_RADII)) -> Numbers:
    """Starts from the defaults, whatever an earlier fit found. Returns the numbers on which the timings bear."""
    table, start = _Table(timings, device), defaults()
    numbers = {key: value for key, value in start.items() if value and set(key).isdisjoint(_HELD)}
    for radius, softness in zip(_RADII[:rounds], _SOFTNESS, strict=False):
        here = table.logarithms(numbers)
        slopes = {
            key: (table.logarithms(numbers | {key: value * math.exp(_NUDGE)}, here, key[0]) - here) / _NUDGE
            for key, value in numbers.items()
        }
        if radius == _RADII[0]:
            numbers = {key: value for key, value in numbers.items() if (slopes[key] * table.timed).any()}
        jacobian = torch.stack([slopes[key] for key in numbers], 1)
        moved, room = torch.tensor(
            [(math.log(v / start[key]), -math.log(v) if key[1] in _SHARES else radius) for key, v in numbers.items()],
            dtype=torch.float64,
        ).T
        step = torch.zeros_like(moved, requires_grad=True)
        optimiser = torch.optim.Adam([step], lr=radius / 80)
        for _ in range(_STEPS):
            optimiser.zero_grad()
            (table.loss(here + jacobian @ step, softness) + _MOVED * ((moved + step) ** 2).sum()).backward()
            optimiser.step()
            step.data = step.data.minimum(room).clamp(-radius, radius)
        # Rounding also keeps the last bits of one machine's arithmetic from growing into another result.
        factors = step.exp().tolist()
        numbers = {key: float(f"{v * factor:.3g}") for (key, v), factor in zip(numbers.items(), factors, strict=True)}
    return numbers
