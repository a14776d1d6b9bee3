"""A whole routed layer, for a backend that can run one without sorting its tokens."""

from dataclasses import dataclass

from gemm_backends._spec.problem import Gate, Matrix, Operand


@dataclass(frozen=True)
class ExpertLayer:
    """The arguments of `moe`, as matrices. `x` stays wide, and no size is zero.

    A backend that has `layer_seconds(layer, device)`, which is None if it cannot, also has `bind_layer(layer, device,
    torch_device)`. That gives a kernel of (x, gate_up, its scales, down, its scales, ids, weights, both biases, out,
    both global scales), which reads only their addresses.
    """

    x: Matrix  # [tokens, hidden]
    gate_up: Operand  # stacks, which may be padded
    down: Operand
    ids: Matrix  # [tokens, top_k]
    weights: Matrix
    gate_up_bias: Matrix | None  # [experts, 2 * intermediate]
    down_bias: Matrix | None
    out: Matrix
    intermediate: int
    gate: Gate
