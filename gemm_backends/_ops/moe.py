"""`moe`: a routed layer of gated experts."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemm_backends._engine.matrices import weight_storage
from gemm_backends._formats.blocks import Scaling
from gemm_backends._formats.encodings import E8M0
from gemm_backends._formats.stored import Stored, signature
from gemm_backends._formats.tensor import ScaledTensor, check_scaled
from gemm_backends._formats.views import as_matrix, matrix_shape, overlaps_itself, span_bytes, views_as_matrix
from gemm_backends._ops import calls, dispatch, moe_gradient
from gemm_backends._ops.dispatch import active_modes, is_dynamo_compiling
from gemm_backends._ops.moe_checks import Options, check_tensors, checked_options
from gemm_backends._ops.moe_layer import Layer, MoePlan, Run, Weight
from gemm_backends._ops.moe_plan import bind_layer, explain_best
from gemm_backends._runtime import vendor
from gemm_backends._runtime.arrays import Array, any_foreign, borrowed, like
from gemm_backends._runtime.cache import Bound
from gemm_backends._runtime.probe import DeviceLike, describe
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError

# A `Run`'s arguments: x, ids, weights, the two `Stored`, the two biases and out.
_Arguments = tuple[Any, ...]


def moe(
    x: Array,
    gate_up: ScaledTensor,
    down: ScaledTensor,
    expert_ids: Array,
    expert_weights: Array,
    *,
    gate: str = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activations: Scaling = "auto",
    out: Array | None = None,
    precision: str = "high",
    backend: str | None = None,
) -> Tensor | Array:
    """For each token of `x [..., H]`, the weighted sum of its experts' outputs, in `x`'s type.

    An expert is `linear` with `gate_up[e] [2I, H]` and the `gate`, then `linear` with `down[e] [H, I]`. The biases are
    `[E, 2I]` and `[E, H]`. `expert_ids` (int32 or int64) and `expert_weights` are `[..., top_k]`. An id of -1 or E adds
    nothing. Any other id outside the experts raises `ValueError` on the CPU, and on a GPU makes its token NaN. The
    other arguments are those of `linear`.
    """
    if type(gate_up) is not ScaledTensor or type(down) is not ScaledTensor:
        gate_up, down = check_scaled("gate_up", gate_up), check_scaled("down", down)
    key, range_key, (up, back, flips) = None, None, _held(gate_up, down, precision)
    arguments = (x, expert_ids, expert_weights, up, back, gate_up_bias, down_bias, out)
    # A pair is left out of the shortcut, where (1.0, 32.0) would pass for (1, 32).
    if type(activations) is str and not (is_dynamo_compiling() or active_modes()) and forward_ad._current_level < 0:
        try:
            if not _needs_gradient(x, expert_weights, gate_up_bias, down_bias):
                key = _key("moe", arguments, flips, (gate, activations, precision, backend))
        except (AttributeError, TypeError, RuntimeError):  # a wrong argument, or a tensor with no address
            pass
        if key and (result := calls.replay(key, arguments)) is not None:
            return result
        range_key = key and _range_key("moe", arguments, key)
        if (result := calls.replay_resized(key, range_key, arguments, arguments)) is not None:
            return result
    tensors = {"expert_ids": expert_ids, "expert_weights": expert_weights}
    tensors |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "out": out}
    if any_foreign(x, *tensors.values()):
        with borrowed(x=x, **tensors) as own:
            given: dict[str, Any] = {"gate": gate, "activations": activations, "precision": precision}
            result = moe(**own, gate_up=gate_up, down=down, backend=backend, **given)
            return like(x, result) if out is None else out
    options = checked_options(gate, activations, precision, backend)
    check_tensors(x, gate_up, down, **tensors)
    differentiable = _needs_gradient(x, expert_weights, gate_up_bias, down_bias)
    if differentiable and out is not None:
        raise ValueError("x, expert_weights or a bias requires a gradient, which out= cannot pass on; wanted no out")

    if not (differentiable or dispatch.must_dispatch(x, up.like, back.like, *tensors.values())):
        if key is None:
            return _run(arguments, flips, options)
        return calls.remember(key, _bind(arguments, flips, options), range_key)(*arguments)
    block, name = (None, options.activations) if isinstance(options.activations, str) else (options.activations, "")
    shared = (x, expert_ids, expert_weights, gate_up_bias, down_bias, gate, block, name, precision, backend)
    shared += (*dispatch.weight_arguments(up, flips[0]), *dispatch.weight_arguments(back, flips[1]))  # type: ignore[assignment]
    if out is None:
        return _moe(*shared)
    _moe_into(out, *dispatch.without_e8m0(shared))
    return out


def explain_moe(
    x: Tensor,
    gate_up: ScaledTensor,
    down: ScaledTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activations: Scaling = "auto",
    out: Tensor | None = None,
    precision: str = "high",
    backend: str | None = None,
    device: DeviceLike = None,
) -> MoePlan:
    """The plan of `moe` with these very arguments. It never depends on the routing's values.

    Given a `device`, as `explain` takes it, the plan is for that one, and the tensors may be on the meta device.
    """
    gate_up, down = check_scaled("gate_up", gate_up), check_scaled("down", down)
    options = checked_options(gate, activations, precision, backend)
    check_tensors(x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, out)
    tensors = (x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, out)
    return explain_best(layer_of(*tensors, options, describe(x.device if device is None else device)))


def layer_of(
    x: Tensor,
    gate_up: ScaledTensor,
    down: ScaledTensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    out: Tensor | None,
    options: Options,
    device: Device,
) -> Layer:
    """For arguments that need no check."""
    up, back, flips = _held(gate_up, down, options.precision)
    return _layer((x, ids, weights, up, back, gate_up_bias, down_bias, out), flips, options, device)


def _held(gate_up: ScaledTensor, down: ScaledTensor, precision: str) -> tuple[Stored, Stored, tuple[bool, bool]]:
    up, up_flipped = weight_storage(gate_up, True, E8M0, precision)
    back, back_flipped = weight_storage(down, True, E8M0, precision)
    return up, back, (up_flipped, back_flipped)


def _needs_gradient(x: Tensor, weights: Tensor, *biases: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or weights.requires_grad or any(bias is not None and bias.requires_grad for bias in biases)
    )


def _key(name: str, arguments: _Arguments, flips: tuple[bool, bool], options: tuple[Any, ...]) -> tuple[Any, ...]:
    x, ids, weights, up, down, up_bias, down_bias, out = arguments
    return (
        name,
        signature(x),
        signature(ids),
        signature(weights),
        out is None or calls.out_signature(out, down.token or down.make_token()),
        up.token or up.make_token(),
        down.token or down.make_token(),
        up_bias is None or signature(up_bias),
        down_bias is None or signature(down_bias),
        flips,
        options,
    )


def _layer(arguments: _Arguments, flips: tuple[bool, bool], options: Options, device: Device) -> Layer:
    x, ids, weights, up, down, up_bias, down_bias, out = arguments
    if out is not None and overlaps_itself(out):
        raise ValueError(f"out has shape {tuple(out.shape)} and strides {out.stride()}; wanted no overlap")
    if out is None or not views_as_matrix(out):
        out = torch.empty(matrix_shape(x), dtype=(x if out is None else out).dtype, device="meta")

    # A prepared stack's K may be padded, and an operator is not told by how much.
    experts, hidden, width = len(up.like), x.shape[-1], up.shape[2 if flips[0] else 1]
    first = Weight(up, flips[0], (experts, width, hidden), up_bias)
    second = Weight(down, flips[1], (experts, hidden, width // 2), down_bias)
    return Layer(as_matrix(x), as_matrix(ids), as_matrix(weights), first, second, as_matrix(out), *options, device)


def _range_key(name: str, arguments: _Arguments, key: tuple[Any, ...]) -> calls.RangeKey:
    x, ids, weights, *_, out = arguments
    if x.shape[:-1] == ids.shape[:-1] == weights.shape[:-1] and all(routing := (*map(calls.in_range, (ids, weights)),)):
        return calls.range_key(name, x, out, (routing, key[5:]))
    return None


def _bind(arguments: _Arguments, flips: tuple[bool, bool], options: Options) -> Bound[Run]:
    """Its `resize` takes a call's arguments."""
    device, description = arguments[0].device, describe(arguments[0].device)
    with vendor.selected(device):
        bound = bind_layer(_layer(arguments, flips, options, description))

    def resize(arguments: _Arguments) -> Run | None:
        run = bound.resize and bound.resize(_layer(arguments, flips, options, description))
        return run and _for_arguments(run, arguments)

    return Bound(
        _for_arguments(bound.run, arguments), bound.lasting, bound.resize and vendor.on_device(device, resize), True
    )


def _for_arguments(run: Run, arguments: _Arguments) -> Run:
    x, ids, weights, *_, down_bias, out = arguments
    run = run if x.dim() == 2 else _with_matrices(run, x.shape)
    return vendor.on_device(x.device, run if out is None else _into_given(run, out, ids, weights, down_bias))


def _with_matrices(run: Run, shape: torch.Size) -> Run:
    def flattened(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        out = None if rest[-1] is None else as_matrix(rest[-1])
        return run(as_matrix(x), as_matrix(ids), as_matrix(weights), *rest[:-1], out).view(shape)

    return flattened


def _into_given(run: Run, out: Tensor, *read: Tensor | None) -> Run:
    """Only the last kernel writes `out`. Of the caller's wide tensors, it may `read` the routing and the last bias."""
    is_matrix, length, of_ids, of_weights, of_bias = views_as_matrix(out), *map(span_bytes, (out, *read))

    def into(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        out: Tensor = rest[-1]
        if out.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("out requires a gradient")  # which the checks then explain
        if not is_matrix:
            return out.copy_(run(x, ids, weights, *rest[:-1], None))
        start = out.data_ptr()
        if (
            -of_ids < ids.data_ptr() - start < length
            or -of_weights < weights.data_ptr() - start < length
            or (of_bias and -of_bias < rest[-2].data_ptr() - start < length)
        ):
            return out.copy_(run(x, ids, weights, *rest[:-1], out.new_empty_strided(out.shape, out.stride())))
        run(x, ids, weights, *rest)
        torch.autograd.graph.increment_version(out)
        return out

    return into


def _run(arguments: _Arguments, flips: tuple[bool, bool], options: Options) -> Tensor:
    key = _key("moe operator", arguments, flips, options)
    if (result := calls.replay(key, arguments)) is None:
        range_key = _range_key("moe operator", arguments, key)
        if (result := calls.replay_resized(key, range_key, arguments, arguments)) is None:
            result = calls.remember(key, _bind(arguments, flips, options), range_key)(*arguments)
    return result  # type: ignore[no-any-return]


def _run_operator(shared: Sequence[Any], out: Tensor | None) -> Tensor:
    x, ids, weights, up_bias, down_bias, gate, block, name, precision, backend, *held = shared
    half = len(held) // 2
    (up, up_flipped), (down, down_flipped) = dispatch.weight_of(*held[:half]), dispatch.weight_of(*held[half:])
    options = Options(gate, name if block is None else (block[0], block[1]), precision, backend)
    return _run((x, ids, weights, up, down, up_bias, down_bias, out), (up_flipped, down_flipped), options)


def _run_into(out: Tensor, *shared: Any) -> None:
    _run_operator(dispatch.with_e8m0(shared), out)


_SHARED = ", ".join(
    (
        "Tensor x, Tensor ids, Tensor weights, Tensor? gate_up_bias, Tensor? down_bias, str gate, int[]? block",
        "str activations, str precision, str? backend",
        *(re.sub(r"(\w+)(?=,|$)", rf"{name}_\1", dispatch.WEIGHT_SCHEMA) for name in ("up", "down")),
    )
)
_moe = dispatch.define(
    f"moe({_SHARED}) -> Tensor", lambda *shared: _run_operator(shared, None), lambda x, *rest: x.new_empty(x.shape)
)
_moe_into = dispatch.define(f"moe_into(Tensor(a!) out, {_SHARED}) -> ()", _run_into, lambda *arguments: None)
moe_gradient.register("moe", _SHARED)
