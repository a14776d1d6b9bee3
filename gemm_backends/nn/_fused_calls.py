"""One call of a fused module. It runs as it was written if anything would otherwise be skipped, or could be stale."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from gemm_backends._formats.encodings import WIDE_DTYPES
from gemm_backends._ops.chains import is_better_joined, scaling_between, shared_block
from gemm_backends._ops.dispatch import active_modes, is_dynamo_compiling
from gemm_backends._ops.linear import linear
from gemm_backends._ops.quantize import quantize
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.problem import Gate
from gemm_backends.nn._checks import autocast_dtype
from gemm_backends.nn._dataflow import GatedMlp, Siblings
from gemm_backends.nn._joint import Joint
from gemm_backends.nn._quantized import QuantizedLinear, sharing
from gemm_backends.nn._weight import QuantizedWeight

_FUNCTIONS: dict[Any, Gate] = {torch.nn.functional.silu: "silu", torch.nn.functional.gelu: "gelu"}
_TORCH = Module.__call__.__code__.co_filename
_GELUS: dict[str, Gate] = {"none": "gelu", "tanh": "gelu_tanh"}
_CLASSES: dict[tuple[str, str], Gate] = {
    (torch.nn.SiLU.__module__, "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def run_siblings(module: Any, found: Siblings, written: Any, arguments: Any, named: Any) -> Any:
    children = module._modules
    layers = [children.get(name) for name in found.layers]
    joint = _joint_of(layers)
    if joint is None or not all(_is_all_bare(children.get(name)) for name in found.others):
        return written(module, *arguments, **named)
    sharing.results = _Results(layers, joint, found)
    try:
        return written(module, *arguments, **named)
    finally:
        sharing.results = None


def run_mlp(module: Any, found: GatedMlp, written: Any, arguments: Any, named: Any) -> Any:
    layers, down = [module._modules.get(name) for name in found.layers], module._modules.get(found.down)
    joint = _joint_of(layers) if len(arguments) == 1 and not named and down is not None else None
    if joint and (gate := _gate_of(module, found.activation, joint)) and (x := _input(arguments[0], joint)) is not None:
        is_ours = _own_weight(down) is not None
        if (result := _mlp(layers, joint, gate, down, x) if is_ours else _product(layers, joint, x, gate)) is not None:
            return result if is_ours else down(result)
    return written(module, *arguments, **named)


class Products(NamedTuple):
    """Just the GEMMs that a call of a module would share."""

    run: Callable[[Tensor], object]  # takes the layers' input
    layers: list[Any]
    variant: object  # what else their plans depend on


def shared_products(module: Any) -> Products | None:
    if not hasattr(type(module), "_dataflow") or (found := module._dataflow) is None:
        return None
    layers = [module._modules.get(name) for name in found.layers]
    if (joint := _joint_of(layers)) is None:
        return None
    if isinstance(found, Siblings):
        return Products(functools.partial(_siblings, layers, joint, found.takes_strides), layers, found.takes_strides)
    if (gate := _gate_of(module, found.activation, joint)) is None:
        return None
    if _own_weight(down := module._modules.get(found.down)) is None:
        return Products(functools.partial(_product, layers, joint, gate=gate), layers, gate)
    return Products(functools.partial(_mlp, layers, joint, gate, down), [*layers, down], gate)


class _Results:
    """Those of one call of the module. The first layer computes them all, and each of the others collects its own."""

    __slots__ = ("found", "joint", "layers", "left", "x")

    def __init__(self, layers: list[Any], joint: Joint, found: Siblings) -> None:
        self.layers, self.joint, self.found = layers, joint, found
        self.left: list[Tensor] = []
        self.x: Tensor | None = None

    def __call__(self, layer: Module, x: Tensor) -> Tensor | None:
        """From a layer's `forward`. None if that is to compute its own."""
        if not self.left:
            if layer is not self.layers[0] or not self._is_proven() or (cast := _input(x, self.joint)) is None:
                return None
            self.x, self.left = x, list(reversed(_siblings(self.layers, self.joint, self.found.takes_strides, cast)))
            if not self.left:
                return None
        elif x is not self.x or layer is not self.layers[-len(self.left)]:
            return None
        elif len(self.left) == 1:
            sharing.results = None
        return self.left.pop()

    def _is_proven(self) -> bool:
        """Whether the layer's caller is the code that was read, and no decorator, helper or child of it."""
        frame: Any = sys._getframe(3)
        while frame.f_code.co_filename == _TORCH:
            frame = frame.f_back
        return frame.f_code is self.found.code


def _siblings(layers: Sequence[Any], joint: Joint, takes_strides: bool, x: Tensor) -> Sequence[Tensor]:
    """Nothing if they are to run apart."""
    if not takes_strides and layers[0].activations == "auto":
        weights, backend = [layer._parameters["weight"]._held.value for layer in layers], layers[0].backend
        if block := shared_block(x, joint.weight, weights, backend):
            scaled, biases = quantize(x, block), (layer._parameters["bias"] for layer in layers)
            pairs = zip(weights, biases, strict=True)
            return [linear(scaled, weight, bias, out_dtype=x.dtype, backend=backend) for weight, bias in pairs]
    if (whole := _product(layers, joint, x)) is None:
        return ()
    # Autograd must not take them for views of one tensor, or a write to one would spoil the others for it.
    parts: Sequence[Tensor] = whole.unsafe_split_with_sizes(joint.sizes, -1)
    return parts if takes_strides else [part.contiguous() for part in parts]


def _mlp(layers: Sequence[Any], joint: Joint, gate: Gate, down: Any, x: Tensor) -> Any:
    weight, backend, scaling = down._parameters["weight"]._held.value, down.backend, None
    if down.activations == layers[0].activations == "auto" and backend == layers[0].backend:
        scaling = scaling_between(x, joint.weight, gate, weight, backend)
    if (hidden := _product(layers, joint, x, gate, scaling)) is None:
        return None
    bias = down._parameters["bias"]
    return linear(hidden, weight, bias, activations=down.activations, backend=backend, out_dtype=x.dtype)


def _product(
    layers: Sequence[Any], joint: Joint, x: Tensor, gate: Gate | None = None, scaling: str | None = None
) -> Any:
    """None if the layers are to run apart. The biases are joined in each call, as nothing tells of a write to one."""
    first, parts = layers[0], [layer._parameters["weight"]._held.value for layer in layers]
    activations, backend = first.activations, first.backend
    if not is_better_joined(x, joint.weight, parts, gate, activations, backend):
        return None
    bias = None if first._parameters["bias"] is None else torch.cat([layer._parameters["bias"] for layer in layers])
    try:
        return linear(x, joint.weight, bias, activations=activations, backend=backend, gate=gate, out_scaling=scaling)
    except UnsupportedError:  # for what the prediction leaves out, such as the bias or a capture
        return None


def _is_all_bare(module: Module | None) -> bool:
    return module is not None and is_bare(module) and all(map(_is_all_bare, module._modules.values()))


def is_bare(module: Module) -> bool:
    """Whether a call of it would run its class's `forward`, and nothing else."""
    own = module.__dict__
    return not (own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own or "_compiled_call_impl" in own)


def _own_weight(layer: Any) -> Any:
    """The memory of a layer that only calls `linear` on its input, with no gradient for its bias. Otherwise None."""
    if type(layer) is not QuantizedLinear or not is_bare(layer) or "bias" not in layer._parameters:
        return None
    weight: Any = layer._parameters["weight"]
    if layer._input_scale is not None or layer.input_scale_ub is not None or type(weight) is not QuantizedWeight:
        return None
    bias = layer._parameters["bias"]
    if weight._views or (bias is not None and bias.requires_grad and torch.is_grad_enabled()):
        return None
    return weight._held


def _joint_of(layers: Sequence[Any]) -> Joint | None:
    """Theirs, if one product with it does all that calling them would."""
    if is_dynamo_compiling() or _global_forward_hooks or _global_forward_pre_hooks or active_modes():
        return None
    if forward_ad._current_level >= 0:  # the layers refuse a tangent
        return None
    first = layers[0]
    held: Any = _own_weight(first)
    joint: Joint | None = held and held.joint
    if joint is None or len(joint.members) != len(layers):
        return None
    settings = first.activations, first.backend, first._parameters["bias"] is None
    for layer, member, version in zip(layers, joint.members, joint.versions, strict=True):
        if layer is not first:
            held = _own_weight(layer)
            if held is None or (layer.activations, layer.backend, layer._parameters["bias"] is None) != settings:
                return None
        if held.joint is not joint or held.tensors["scales"]._version != version or member() != held:
            return None
        if held.value._stored.lent:
            joint.take_lent_scales(held)
    return joint


def _input(x: Any, joint: Joint) -> Tensor | None:
    """As the layers would cast it. None if it needs a gradient, or is wrong: their errors name their own weights."""
    if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()) or x.is_nested:
        return None
    x = x if (dtype := autocast_dtype(x)) is None else x.to(dtype)
    return x if x.dim() > 1 and x.size(-1) == joint.width and x.dtype in WIDE_DTYPES else None


def _gate_of(module: Any, activation: Any, joint: Joint) -> Gate | None:
    if joint.sizes[0] != joint.sizes[1]:  # which broadcast, or fail
        return None
    activation = activation_of(module, activation)
    return None if isinstance(activation, Module) and not is_bare(activation) else gate_named(activation)


def activation_of(module: Any, activation: Any) -> Any:
    """The module or function that a `GatedMlp`'s is now."""
    if isinstance(activation, str):
        return module._modules.get(activation) or module.__dict__.get(activation)
    return activation


def gate_named(activation: Any) -> Gate | None:
    if not isinstance(activation, Module):
        return next((gate for function, gate in _FUNCTIONS.items() if function is activation), None)
    if type(activation) is torch.nn.GELU:
        return _GELUS.get(activation.approximate)
    return _CLASSES.get((type(activation).__module__, type(activation).__name__))
