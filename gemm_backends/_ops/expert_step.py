"""The two halves of an expert layer's training step, on real tensors that have been checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_backends._casts.experts.data import BANDS, ROWS, Runs
from gemm_backends._casts.experts.passes import Passes
from gemm_backends._casts.routing.bound import Sorted, bind_combine, bind_sort
from gemm_backends._engine.gemm import Output
from gemm_backends._formats.stored import Stored, signature
from gemm_backends._ops import calls
from gemm_backends._ops.gemm import multiply
from gemm_backends._runtime.cache import Bound
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.problem import Gate


class Gradients(NamedTuple):
    """Something for each of the layer's differentiable arguments."""

    x: Any = None
    gate_up: Any = None
    down: Any = None
    weights: Any = None
    gate_up_bias: Any = None
    down_bias: Any = None

    @property
    def pass_the_gate(self) -> bool:
        """Of flags that say which are wanted."""
        return bool(self.x or self.gate_up or self.gate_up_bias)

    @property
    def flips(self) -> tuple[bool, bool]:
        """Of the same: whether they need the transpose of `gate_up`, and of `down`."""
        return bool(self.x), self.pass_the_gate or bool(self.weights)


class Layer(NamedTuple):
    """A stack is a wide tensor, or `Stored` in any blocks. Backward reads it only for what is not `Kept`."""

    experts: int
    gate_up: Any
    down: Any
    gate_up_bias: Tensor | None  # never interleaved
    down_bias: Tensor | None
    gate: Gate
    interleaved: bool
    powers: bool  # every scale is a power of two
    backend: str | None


class Kept(NamedTuple):
    """What forward leaves to backward, which makes again whatever is None."""

    h: Any = None  # the first GEMM's output, [rows, 2 I]
    gate_up: Stored | None = None  # the stacks' transposes
    down: Stored | None = None


def rows_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of what the GEMMs write for a layer of `dtype`. Before it is weighted and summed, that could overflow float16."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


class Step:
    """For `x [tokens, H]`, and `ids` and `weights [tokens, top_k]`. No axis is empty, and their device is current."""

    def __init__(self, layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype) -> None:
        self.layer, self.x, self.ids, self.weights, self.dtype = layer, x, ids, weights, dtype
        self.description = describe(x.device)
        self.passes = Passes(self.description, x.device, layer.powers)
        self.order: Sorted = calls.run_cached(
            ("sort", signature(ids), layer.experts),
            (ids,),
            lambda: Bound(bind_sort(ids, layer.experts, self.description)),
        )

    def forward(self, flips: Sequence[bool]) -> tuple[Tensor, Kept]:
        """`flips` says which stacks' transposes to keep."""
        h, gate_up = self._project(flips[0])
        down, flipped = self.passes.cast_stack(self.layer.down, False, True, flips[1])
        gated = self.passes.cast_rows(h.unflatten(1, (2, -1)), self.layer.gate)
        results = self._times_stack(gated, down, bias=self.layer.down_bias)
        del gated, down
        return self._combine(results, self.weights, self.dtype), Kept(h, gate_up, flipped)

    def backward(self, grad: Tensor, kept: Kept, dtypes: Gradients, turned: Sequence[bool]) -> Gradients:
        """Those that have a type in `dtypes`. A stack that is `turned` gets its gradient's transpose."""
        layer, passes, grad = self.layer, self.passes, grad.contiguous()
        wanted, found = Gradients(*(dtype is not None for dtype in dtypes)), {}
        offsets, tokens, places = self.order
        runs = passes.find_runs(offsets, tokens, places.view(-1), self.weights.reshape(-1))
        if wanted.down or wanted.flips[1]:
            h, gate_up = self._project(wanted.x) if kept.h is None else kept[:2]
            h = h.unflatten(1, (2, -1))
            of_gate = h[:, 0]  # which stands in where no wanted result reads it
            if wanted.flips[1]:
                down = kept.down or passes.cast_stack(layer.down, False, False, True)[1]
                of_gate = self._times_stack(passes.cast_rows(grad, None), down, gathers=True)
                del down
            parts = (wanted.x, wanted.gate_up, wanted.down, wanted.weights, wanted.gate_up_bias)
            rows, transposed, output, dots, sums = passes.gate_backward(
                h, of_gate, runs, layer.gate, layer.interleaved, parts
            )
            del h, of_gate
        if wanted.weights:
            found["weights"] = self._weights_gradient(dots, grad, dtypes.weights)
        if wanted.gate_up_bias:
            found["gate_up_bias"] = passes.sum_runs(sums, runs, dtypes.gate_up_bias)
        if wanted.x:
            gate_up = gate_up or passes.cast_stack(layer.gate_up, layer.interleaved, False, True)[1]
            found["x"] = self._combine(self._times_stack(rows, gate_up), None, dtypes.x)
            del rows, gate_up
        if wanted.gate_up:
            inputs = passes.cast_tokens(self.x, runs, BANDS, False)[0]
            found["gate_up"] = self._along_tokens(transposed, inputs, runs, dtypes.gate_up, turned[0])
            del transposed, inputs
        if wanted.down or wanted.down_bias:
            gathered, sums = passes.cast_tokens(grad, runs, ROWS if wanted.down else None, wanted.down_bias)
        if wanted.down:
            found["down"] = self._along_tokens(gathered, output, runs, dtypes.down, turned[1])
        if wanted.down_bias:
            found["down_bias"] = passes.sum_runs(sums, runs, dtypes.down_bias)
        return Gradients(**found)

    def _project(self, flips: bool) -> tuple[Tensor, Stored | None]:
        """The first GEMM's output, with the gate's half first, and if wanted the weights' transposes."""
        layer, bias = self.layer, self.layer.gate_up_bias
        stack, flipped = self.passes.cast_stack(layer.gate_up, layer.interleaved, True, flips)
        return self._times_stack(self.passes.cast_rows(self.x, None), stack, bias, gathers=True), flipped

    def _times_stack(self, a: Any, stack: Any, bias: Tensor | None = None, gathers: bool = False) -> Tensor:
        offsets, tokens, _ = self.order
        shape, bias = (len(tokens), stack.data.shape[1]), None if bias is None else bias.detach()
        output = Output(shape, rows_dtype(self.dtype), bias, offsets=offsets, rows=tokens if gathers else None)
        if stack.data.shape[2] != (length := a.data.shape[1]):
            stack = Stored(stack.data[..., :length], stack.scale, stack.block)
        return self._multiply(a, stack, output)

    def _along_tokens(self, of_output: Any, inputs: Any, runs: Runs, dtype: torch.dtype, turned: bool) -> Tensor:
        a, b = (inputs, of_output) if turned else (of_output, inputs)
        shape = (self.layer.experts, len(a.data), len(b.data))
        return self._multiply(a, b, Output(shape, dtype, offsets=runs.ends, along_k=True))

    def _multiply(self, a: Stored, b: Stored, output: Output) -> Tensor:
        return multiply(a, False, b, False, output, "high", self.layer.backend)  # type: ignore[no-any-return]

    def _combine(self, results: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        ids, experts, out = self.ids, self.layer.experts, results.new_empty(self.x.shape, dtype=dtype)

        def bind() -> Bound[Callable[..., Tensor]]:
            combine = bind_combine(results, ids, weights, out, experts, self.description)
            return Bound(lambda *tensors: combine(*tensors) or tensors[-1])  # type: ignore[func-returns-value]

        key = ("combine", *map(signature, (results, ids, weights, out)), experts)
        return calls.run_cached(key, (results, self.order.places, ids, weights, out), bind)  # type: ignore[no-any-return]

    def _weights_gradient(self, dots: Any, grad: Tensor, dtype: torch.dtype) -> Tensor:
        ids, experts, bias = self.ids, self.layer.experts, self.layer.down_bias
        places, own = self.order.places.view(-1), dtype if bias is None else torch.float32
        total = self.passes.slot_gradients(dots, places, ids.reshape(-1), experts, own).view(ids.shape)
        return total if bias is None else with_down_bias(total, grad, bias, ids, self.dtype).to(dtype)


def with_down_bias(total: Tensor, grad: Tensor, bias: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The routing weights' float32 gradient, from what it would be in a layer of `dtype` without that bias."""
    with torch.autocast(grad.device.type, enabled=False):
        products = grad.to(rows_dtype(dtype)) @ bias.to(rows_dtype(dtype)).T
    of_bias = products.gather(1, ids.clamp(0, len(bias) - 1).long())
    return total + torch.where((ids >= 0) & (ids < len(bias)), of_bias, 0)
