"""The checks of `moe`'s arguments. They can be traced."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemm_backends._casts.routing.tiles import MAX_SLOTS
from gemm_backends._formats.blocks import Block, Scaling, parse_block
from gemm_backends._formats.encodings import WIDE_DTYPES, check_dtype
from gemm_backends._formats.format import ALL_FORMATS
from gemm_backends._formats.tensor import ScaledTensor, check_device, check_tensor
from gemm_backends._ops.checks import check_no_tangent, check_options, check_writable
from gemm_backends._ops.quantize import check_wide_input
from gemm_backends._spec.problem import GATES, Gate


class Options(NamedTuple):
    gate: Gate
    activations: Block | str
    precision: str
    backend: str | None


def checked_options(gate: str, activations: Scaling, precision: str, backend: str | None) -> Options:
    check_options(precision, backend)
    if gate not in GATES:
        raise ValueError(f"gate is {gate!r}; wanted one of {list(GATES)}")
    if not isinstance(activations, str):
        return Options(gate, parse_block("activations", activations), precision, backend)
    if activations not in ("auto", "none") and activations not in ALL_FORMATS:
        raise ValueError(f"activations is {activations!r}; wanted 'auto', 'none', one of {list(ALL_FORMATS)} or a pair")
    return Options(gate, activations, precision, backend)


def check_tensors(
    x: Tensor,
    gate_up: ScaledTensor,
    down: ScaledTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    out: Tensor | None,
) -> None:
    check_wide_input("x", x, min_axes=1)
    for name, weight in (("gate_up", gate_up), ("down", down)):
        check_device("x", x.device, name, weight.device)
    experts, hidden, intermediate = _layer_sizes(tuple(x.shape), tuple(gate_up.shape), tuple(down.shape))
    _check_ids(expert_ids, x, experts)
    check_tensor("expert_weights", expert_weights)
    for name, tensor, shape in (
        ("expert_weights", expert_weights, tuple(expert_ids.shape)),
        ("gate_up_bias", gate_up_bias, (experts, 2 * intermediate)),
        ("down_bias", down_bias, (experts, hidden)),
        ("out", out, tuple(x.shape)),
    ):
        if tensor is None:
            continue
        check_tensor(name, tensor)
        check_dtype(f"{name}.dtype", tensor.dtype, WIDE_DTYPES)
        check_device(name, tensor.device, "x", x.device)
        if tuple(tensor.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; wanted {shape}")
        check_no_tangent("moe", **{name: tensor})
    check_no_tangent("moe", x=x)
    if out is not None:
        check_writable(out)


def _layer_sizes(x: tuple[int, ...], gate_up: tuple[int, ...], down: tuple[int, ...]) -> tuple[int, int, int]:
    hidden = x[-1]
    if len(gate_up) != 3 or gate_up[2] != hidden or gate_up[1] % 2:
        hint = " (pass [E, H, 2I] weights as `gate_up.T`)" if len(gate_up) == 3 and gate_up[1] == hidden else ""
        raise ValueError(
            f"gate_up has shape {gate_up}; wanted [E, 2I, {hidden}] for x {x}: each expert's I gate rows, then its I "
            f"up rows{hint}"
        )
    wanted = (gate_up[0], hidden, gate_up[1] // 2)
    if down != wanted:
        hint = " (pass [E, I, H] weights as `down.T`)" if down == (wanted[0], wanted[2], hidden) else ""
        raise ValueError(f"down has shape {down}; wanted {wanted}, which is [E, H, I] for gate_up {gate_up}{hint}")
    return wanted


def _check_ids(ids: Tensor, x: Tensor, experts: int) -> None:
    check_tensor("expert_ids", ids)
    check_dtype("expert_ids.dtype", ids.dtype, (torch.int32, torch.int64))
    check_device("expert_ids", ids.device, "x", x.device)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        wanted = ", ".join([f"{length}" for length in x.shape[:-1]] + ["top_k"])
        raise ValueError(f"expert_ids has shape {tuple(ids.shape)}; wanted [{wanted}] for x {tuple(x.shape)}")
    if not torch.compiler.is_compiling() and max(ids.numel(), experts) > MAX_SLOTS:
        raise ValueError(f"expert_ids has {ids.numel()} slots for {experts} experts; wanted at most 2^30 of each")
