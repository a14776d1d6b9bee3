"""The passes of `down(gate(g) * u)` in FP8, where g and u are two linear layers' results for one input.

Every operand has the casts that it has in `training_passes`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts import gate as gates
from gemm_backends._ops import training_passes as linear
from gemm_backends._spec.problem import Gate

# The recipe, the backend, the result's type, the gate, whether x, g with u, and the gate's result are saved; `direct`.
Forward = tuple[str, str | None, torch.dtype, Gate, bool, bool, bool, bool]
# The recipe, the backend, the gate, the shape and any wanted type of g's gradient, that of the weight's, and `direct`.
Down = tuple[str, str | None, Gate, Sequence[int], torch.dtype | None, torch.dtype | None, bool]
# The recipe, the backend, x's shape, the types of x's and the two weights' gradients if wanted, and `direct`.
GateUp = tuple[str, str | None, Sequence[int], torch.dtype | None, torch.dtype | None, torch.dtype | None, bool]


def forward(options: Forward, x: Tensor, *parameters: Any) -> tuple[Any, ...]:
    """From the three weights, then their biases. The result, and what is saved for `down` and for `gate_up`."""
    recipe, backend, dtype, gate, saves_x, saves_halves, saves_hidden, direct = options
    weights, biases = parameters[:3], parameters[3:]
    rows, flipped = linear.casts(x, recipe, torch.float8_e4m3fn, saves_x, direct)
    rest = recipe, (*x.shape[:-1], len(weights[0])), dtype, backend
    (g, g_scale), (u, u_scale) = (linear.times_weight(direct, rows, weights[i], None, biases[i], *rest) for i in (0, 1))
    del rows
    hidden = gates.forward(g, u, gate, saves_halves) if direct else gates.output_in_torch(g, u, gate)
    halves = (g, u) if saves_halves else (None, None)
    del g, u
    result, *of_down = linear.forward((recipe, backend, dtype, saves_hidden, direct), hidden, weights[2], biases[2])
    of_x = (None, None) if flipped is None else (flipped.data, flipped.scale)
    return result, *halves, *of_down, *of_x, *((g_scale, u_scale) if recipe == "tensorwise" else (None, None))


def down(
    options: Down, grad: Tensor, g: Any, u: Any, data: Any, scale: Any, known: Any, weight: Any
) -> tuple[Any, ...]:
    """The gradients of g, u and the last weight."""
    recipe, backend, gate, shape, dtype, weight_dtype, direct = options
    own = recipe, backend, shape, dtype, weight_dtype, direct
    of_hidden, of_weight = linear.backward(own, grad, data, scale, weight, known)
    if of_hidden is None:
        return None, None, of_weight
    return *(gates.backward if direct else gates.gradients_in_torch)(g, u, of_hidden, gate), of_weight


def gate_up(options: GateUp, of_g: Tensor, of_u: Tensor, data: Any, scale: Any, *weights: Any) -> tuple[Any, ...]:
    """From the two weights' scales, then the weights. For each layer, the gradients of x and of its weight."""
    recipe, backend, shape, dtype, *weight_dtypes, direct = options
    results: list[Tensor | None] = []
    for grad, weight_dtype, known, weight in zip((of_g, of_u), weight_dtypes, weights[:2], weights[2:], strict=True):
        own: Any = recipe, backend, shape, dtype, weight_dtype, direct
        results += linear.backward(own, grad, data, scale, weight, known) if dtype or weight_dtype else (None, None)
    return tuple(results)
