"""What planning `moe` speaks of: the layer, a candidate way to run it, and the plan that `explain_moe` shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gemm_backends._engine import registry, tuning
from gemm_backends._engine.matrices import example_with_rows
from gemm_backends._formats.blocks import SCALINGS, Block
from gemm_backends._formats.stored import Stored
from gemm_backends._runtime.cache import Bound
from gemm_backends._spec.device import Device
from gemm_backends._spec.plan import Plan
from gemm_backends._spec.problem import Gate
from gemm_backends._spec.rows import ALIGNED_ROWS, range_top

# run(x, ids, weights, gate_up, down, gate_up_bias, down_bias, out) takes tensors laid out as a `Layer`'s, and the two
# weights' `Stored`. It returns `out`, or for None a new matrix. Their device is current.
Run = Callable[..., Tensor]


class Weight(NamedTuple):
    held: Stored
    flipped: bool
    shape: tuple[int, ...]  # [E, N, K]
    bias: Tensor | None

    @property
    def block(self) -> Block:
        """Along N and K, as it was given."""
        rows, columns = SCALINGS["mxfp8"] if self.held.holding == "rebased" else self.held.block
        return (columns, rows) if self.flipped else (rows, columns)


@dataclass(frozen=True)
class Layer:
    """A checked call, with its tokens along one axis. The tensors are examples: plans rest on their layouts alone."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Weight
    down: Weight
    out: Tensor  # on the meta device, if the call allocates it
    gate: Gate
    activations: Block | str
    precision: str
    backend: str | None
    device: Device

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def inner_dtype(self) -> torch.dtype:
        """Of a wide intermediate and the experts' outputs. They can pass float16's range where the sum does not."""
        if self.x.dtype != torch.float16:
            return self.x.dtype
        return torch.float32 if self.precision == "exact" else torch.bfloat16

    @cached_property
    def has_range(self) -> bool:
        """Whether it shares its plan with other numbers of tokens. A few tokens, or tuned ones, have their own."""
        (tokens, top_k), (_, hidden, intermediate) = self.ids.shape, self.down.shape
        tensors = (self.x, self.ids, self.weights, self.out)
        if tokens <= ALIGNED_ROWS or not intermediate or any(not own.numel() or own.stride(1) != 1 for own in tensors):
            return False
        slots, shapes = {tokens * top_k, range_top(tokens) * top_k}, (self.gate_up.shape[1:], (hidden, intermediate))
        return registry.knows_ranges(self.backend) and not any(
            slots & tuning.tuned_rows(self.device, *shape) for shape in shapes
        )

    def planned(self) -> "Layer":
        """The one whose plan it takes."""
        if not self.has_range or (count := range_top(len(self.x))) == len(self.x):
            return self
        x, ids, weights, out = (example_with_rows(own, count) for own in (self.x, self.ids, self.weights, self.out))
        return replace(self, x=x, ids=ids, weights=weights, out=out)

    @property
    def size(self) -> str:
        (tokens, top_k), (experts, hidden, intermediate) = self.ids.shape, self.down.shape
        return f"T = {tokens}, top {top_k} of {experts} experts, H x I = {hidden} x {intermediate}"


@dataclass(frozen=True)
class MoePlan:
    """How an expert layer will run. `str()`, `routes` and `gemms`, the plans of any grouped GEMMs, are public."""

    title: str
    routes: str
    steps: tuple[str | Plan, ...]
    seconds: float

    @property
    def gemms(self) -> tuple[Plan, ...]:
        return tuple(step for step in self.steps if isinstance(step, Plan))

    def __str__(self) -> str:
        numbered = (f"{number}. {step}".replace("\n", "\n ") for number, step in enumerate(self.steps, 1))
        return "\n".join((self.title, *numbered))

    def __repr__(self) -> str:
        return f"MoePlan(routes={self.routes!r})"


class Candidate(Protocol):
    """One way to run a layer."""

    @property
    def seconds(self) -> float: ...

    @property
    def quantised(self) -> int:
        """How many of the two GEMMs have quantised activations."""

    def routes(self) -> str: ...

    def steps(self) -> tuple[str | Plan, ...]: ...

    def bind(self) -> Bound[Run]:
        """Raises `UnsupportedError` to leave the call to the next best. Any `resize` takes a `Layer`."""
