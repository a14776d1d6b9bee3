"""Descriptions of devices, real or named by architecture or card."""

import difflib
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from gemm_backends._formats.blocks import ceil_div
from gemm_backends._spec.calibration import Costs, costs_of
from gemm_backends._spec.limits.schema import Architecture, Card, Limits, Version
from gemm_backends._spec.spelling import architecture_name, card_spellings

_UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Device:
    """What planning knows of a device. Backends may rely on `name`, `architecture` and `is_gpu`."""

    name: str
    architecture: str  # "cpu", "sm_90", "gfx942", ...
    card_name: str | None  # None when the limits do not list this card
    multiprocessors: int
    has_triton: bool
    libraries: Mapping[str, Version | str]  # each one's version, or why it cannot be loaded
    limits: Limits
    lacks_nvrtc: str | None = None  # why our CUDA kernels cannot be compiled for it
    provisional: str | None = None  # why this holds only until the capture in progress ends

    @property
    def is_gpu(self) -> bool:
        return self.architecture != "cpu"

    @property
    def lacks_triton(self) -> str | None:
        """Why our Triton kernels cannot run on it."""
        if not self.is_gpu:
            return "it needs a GPU"
        since = self.facts.since_triton
        absent = f"{self.architecture} needs Triton {since} or later" if since else "Triton is not installed"
        return None if self.has_triton else absent

    @property
    def facts(self) -> Architecture:
        architectures = self.limits.architectures
        return architectures.get(self.architecture) or architectures[_UNKNOWN]

    @property
    def is_measured(self) -> bool:
        """Whether the package has been run and timed on this architecture."""
        return self.limits.sources[self.facts.source].measured

    @property
    def runs_hopper_kernels(self) -> bool:
        return self.facts.hopper_kernels and self.lacks_nvrtc is None

    def triton_multiplies(self, a: torch.dtype, b: torch.dtype) -> bool:
        """Whether our Triton kernels may give operands of these types to the FP8 tensor cores."""
        since = self.facts.mixes_since_triton
        return {a, b} <= set(self.facts.multiplies) and (a == b or since is None or triton_version() >= since)

    @functools.cached_property
    def rates(self) -> Card:
        """This card's peak rates, or those of its nearest relative."""
        return self.limits.cards[self._nearest_card or _UNKNOWN]

    @functools.cached_property
    def costs(self) -> Costs:
        """The cost models' numbers for the same card."""
        return costs_of(self.architecture, self._nearest_card, self.limits.speed)

    @property
    def _nearest_card(self) -> str | None:
        return self.card_name or _first_card(self.architecture, self.limits)

    def route_seconds(
        self,
        backend: str,
        route: str,
        bf16_flops: float,
        fp8_flops: float,
        moved_bytes: float,
        k: int = 0,
        tiles: int = 0,
        m: int = 0,
    ) -> float:
        """The predicted time of this much work, in `tiles` of 128 x 128 over `m` rows."""
        speed, rates = self.costs.get(f"{backend}.{route}") or self.costs[backend], self.rates
        arithmetic = (bf16_flops / rates.bf16_tflops + fp8_flops / rates.fp8_tflops) / 1e12 / speed.compute
        # With fewer tiles the library takes smaller ones, or splits K.
        fills_a_wave = tiles > self.multiprocessors * (2 / 3 if m > 128 else 1)
        if getattr(speed, "wave_k_us", 0) and fills_a_wave and self.is_measured:
            arithmetic = ceil_div(tiles, self.multiprocessors) * (speed.wave_us + speed.wave_k_us * k / 1024) / 1e6
            arithmetic *= self.empty_rows_factor(m)
        memory = moved_bytes / rates.bandwidth_gb_s / 1e9 / speed.bandwidth
        return speed.latency_us / 1e6 + max(arithmetic, memory, speed.serial_us / 1e6 * k / 1024)

    def empty_rows_factor(self, m: int) -> float:
        """On the time of a library's tiles of 128 rows: the rows past a tensor's end are slow to fetch."""
        empty = -m % 128
        return 1 + self.costs["speed"].empty_rows * empty / max(1, m + empty)

    def portable_seconds(self, route: str, bf16_flops: float, fp8_flops: float, moved_bytes: float, k: int) -> float:
        """The same for our Triton products, which are tuned only where they have been measured."""
        share = 1 if self.is_measured else self.costs["speed"].untuned_share
        return self.route_seconds("triton", route, bf16_flops / share, fp8_flops / share, moved_bytes, k)

    def pass_seconds(self, moved_bytes: float, launches: float = 1) -> float:
        """The predicted time of one elementwise kernel, or several."""
        return launches * self.costs["speed"].launch_us / 1e6 + self.moving_seconds(moved_bytes)

    def moving_seconds(self, moved_bytes: float) -> float:
        """The same without its launch."""
        return moved_bytes / self.rates.bandwidth_gb_s / 1e9 / self.costs["speed"].copy_share


@functools.lru_cache(maxsize=64)
def describe_named(text: str, limits: Limits) -> Device | None:
    """An architecture or a card that need not be at hand. None if `text` is neither."""
    if architecture := architecture_name(text):
        known = [*limits.architectures, *limits.device_names]
        if architecture not in known:
            similar = "".join(f", such as {name}" for name in difflib.get_close_matches(architecture, set(known), 1))
            raise ValueError(
                f"device is {text!r}; wanted an architecture that exists{similar}. A new one can be added to "
                "`device_names` in a limits file"
            )
        name, card = architecture, _first_card(architecture, limits)
    elif found := _typed_card(text, limits):
        name, architecture = found
        card = name if name in limits.cards else None
    else:
        return None
    return Device(
        name=name,
        architecture=architecture,
        card_name=card,
        multiprocessors=limits.cards[card or _first_card(architecture, limits) or _UNKNOWN].multiprocessors,
        has_triton=True,
        libraries={library: facts.default_version for library, facts in limits.libraries.items()},
        limits=limits,
    )


def _typed_card(text: str, limits: Limits) -> tuple[str, str] | None:
    """Its name in the limits, and its architecture. A bare "H100" is the first card that it could be."""
    cards = [(key, card) for key, card in limits.cards.items() if card.architecture not in (_UNKNOWN, "cpu")]
    listed = [(name, key, card.architecture) for key, card in cards for name in (key, *card.names)]
    listed += [(name, name, architecture) for architecture, names in limits.device_names.items() for name in names]
    for typed in filter(None, card_spellings(text)):
        for loosely in (False, True):
            for name, key, architecture in listed:
                if typed in card_spellings(name)[: None if loosely else 1]:
                    return key, architecture
    return None


def triton_version() -> tuple[int, ...]:
    """From the module, since its distribution has several names. Without Triton, lower than any."""
    try:
        import triton
    except ImportError:
        return ()
    return tuple(int(number) for number in re.findall(r"\d+", triton.__version__)[:3])


def match_card(device_name: str, architecture: str, limits: Limits) -> str | None:
    if "Laptop" in device_name:  # named after a card with twice its rates
        return None
    matches = [
        (len(name), key)
        for key, card in limits.cards.items()
        for name in card.names
        if card.architecture == architecture and re.search(rf"{re.escape(name)}(?!\d)", device_name)
    ]
    return max(matches)[1] if matches else None


def _first_card(architecture: str, limits: Limits) -> str | None:
    return next((name for name, card in limits.cards.items() if card.architecture == architecture), None)
