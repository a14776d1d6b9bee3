"""Plans `moe`: the candidate with the least predicted time."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gemm_backends._engine import registry
from gemm_backends._engine.matrices import Side
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._formats.stored import Stored
from gemm_backends._ops.moe_four_bit import FourBit
from gemm_backends._ops.moe_grouped import Grouped, grouped_candidates
from gemm_backends._ops.moe_layer import Candidate, Layer, MoePlan, Run
from gemm_backends._runtime import vendor
from gemm_backends._runtime.cache import Bound
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.expert_layer import ExpertLayer
from gemm_backends._spec.plan import Plan
from gemm_backends._spec.problem import Matrix, Problem

_QUANTISING_MUST_GAIN = 1.02  # wide activations are more accurate
_NEAR_THE_BEST = 1.25


@dataclass(frozen=True)
class Unsorted:
    """A backend's own kernels for the whole layer."""

    layer: Layer
    described: ExpertLayer
    backend: Any
    seconds: float
    quantised: int = 0

    def routes(self) -> str:
        return f"{self.backend.name} (whole layer)"

    def steps(self) -> tuple[str | Plan, ...]:
        return (f"{self.backend.name} runs the whole layer with no sort; the tokens stay wide",)

    def for_layer(self, layer: Layer) -> "Unsorted | None":
        found = (own for own in _unsorted_candidates(layer) if own.backend is self.backend)
        return next((dataclasses.replace(own, seconds=self.seconds) for own in found), None)

    def bind(self) -> Bound[Run]:
        place = self.layer.x.device
        kernel = self.backend.bind_layer(self.described, self.layer.device, place)
        allocate = vendor.allocator_like(self.layer.out, place)

        def run(x: Tensor, ids: Tensor, weights: Tensor, up: Stored, down: Stored, *rest: Any) -> Tensor:
            out = allocate() if rest[2] is None else rest[2]
            kernel(
                x,
                up.data,
                up.scale,
                down.data,
                down.scale,
                ids,
                weights,
                rest[0],
                rest[1],
                out,
                up.global_scale,
                down.global_scale,
            )
            return out

        return Bound(run, self.layer.device.provisional is None)


def _unsorted_candidates(layer: Layer) -> Iterator[Unsorted]:
    if layer.activations not in ("auto", "none") or 0 in (*layer.ids.shape, *layer.down.shape):
        return
    stacks = layer.gate_up, layer.down
    sides = [Side.of_weight(stack.held, stack.flipped, "grouped", stack.shape[2]) for stack in stacks]
    if any(side.unpacks is not None for side in sides):
        return
    up, down = (side.operand for side in sides)
    up_bias, down_bias = (None if stack.bias is None else Matrix.of(stack.bias) for stack in stacks)
    x, ids, weights, out = map(Matrix.of, (layer.x, layer.ids, layer.weights, layer.out))
    described = ExpertLayer(x, up, down, ids, weights, up_bias, down_bias, out, layer.down.shape[2], layer.gate)
    for name, backend in registry.backends().items():
        if (
            layer.backend in (None, name)
            and hasattr(backend, "layer_seconds")
            and not backend.unavailable(layer.device)
        ):
            seconds = backend.layer_seconds(described, layer.device)
            if seconds is not None:
                yield Unsorted(layer, described, backend, seconds)


def candidates(layer: Layer) -> list[Candidate]:
    """The best first. Raises `UnsupportedError` if there is none."""
    if isinstance(layer.activations, str) and layer.activations in FOUR_BIT_FORMATS:
        return [FourBit.of(layer, layer.activations)]
    refusals: list[UnsupportedError] = []
    planned = layer.planned()
    ranked: list[Grouped | Unsorted] = [*grouped_candidates(planned, refusals), *_unsorted_candidates(planned)]
    ranked.sort(key=lambda each: each.seconds * _QUANTISING_MUST_GAIN**each.quantised)
    if ranked and isinstance(ranked[0], Grouped) and layer.has_range:
        ranked[0] = dataclasses.replace(ranked[0], resizable=True)
    found = [each if planned is layer else each.for_layer(layer) for each in ranked]
    if not any(found):
        raise refusals[0]
    return [each for each in found if each]


def contenders(layer: Layer) -> list[Problem]:
    """The grouped GEMMs of the candidates that are predicted to be near the best."""
    near = [each for each in candidates(layer) if isinstance(each, Grouped)]
    near = [each for each in near if each.seconds <= _NEAR_THE_BEST * near[0].seconds]
    return list(dict.fromkeys(gemm.problem for each in near for gemm in (each.first, each.second)))


def explain_best(layer: Layer) -> MoePlan:
    best = candidates(layer)[0]
    return MoePlan(f"{layer.size} on {layer.device.name}", best.routes(), best.steps(), best.seconds)


def bind_layer(layer: Layer) -> Bound[Run]:
    *others, last = candidates(layer)
    for index, candidate in enumerate(others):
        try:
            bound = candidate.bind()
        except UnsupportedError:
            continue
        # What a capture ruled out may be the best again after it.
        return dataclasses.replace(bound, lasting=False) if index and vendor.capturing(layer.x.device) else bound
    return last.bind()
