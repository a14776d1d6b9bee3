"""One call of a gated MLP whose layers train. It runs as it was written if anything would otherwise be skipped."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.utils._device import DeviceContext

from gemm_backends._formats.encodings import WIDE_DTYPES
from gemm_backends._ops.dispatch import active_modes, is_dynamo_compiling
from gemm_backends._ops.mlp_training import Options, train_mlp, train_mlp_again
from gemm_backends._ops.training import PLAIN
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.problem import Gate
from gemm_backends.nn._checks import autocast_dtype
from gemm_backends.nn._dataflow import GatedMlp
from gemm_backends.nn._fused_calls import gate_named, is_bare
from gemm_backends.nn._linear import Linear

_FORWARD = Linear.forward
_GLOBAL_HOOKS = [
    getattr(modules, f"_global_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_was_watched: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()  # in its last call under saved-tensor hooks


class TrainedMlp(NamedTuple):
    recipe: str
    backend: str | None
    gate: Gate
    parameters: tuple[Any, ...]  # the weights of gate, up and down, then their biases


def run_trained_mlp(module: Any, found: GatedMlp, written: Any, arguments: Any, named: Any) -> Any:
    if len(arguments) == 1 and not named and type(x := arguments[0]) is Tensor and not _is_watched(module):
        mlp = trained_mlp(module, found)
        if mlp and not x.is_nested and (result := _product(mlp, x)) is not None:
            return result
    return written(module, *arguments, **named)


def _product(mlp: TrainedMlp, x: Tensor) -> Tensor | None:
    recipe, backend, gate, given = mlp
    dtype = autocast_dtype(x) or (x.dtype is given[0].dtype is given[1].dtype is given[2].dtype and x.dtype)
    if dtype and (result := train_mlp_again((recipe, backend, dtype, gate), x, *given)) is not None:
        return result
    options = call_options(mlp, x)
    return None if options is None else train_mlp(options, x, *given)


def _is_watched(module: Module) -> bool:
    """Whether a tracer, a mode or a global hook would miss the layers' calls.

    A checkpoint must save the same tensors when it runs again, though a mode may cover only one of the two passes.
    """
    if is_dynamo_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    is_watched = bool(active_modes()) or any(_GLOBAL_HOOKS) or _has_function_mode()
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        if torch._C._current_graph_task_id() != -1:
            return _was_watched.get(module, is_watched)
        _was_watched[module] = is_watched
    return is_watched


def _has_function_mode() -> bool:
    """Other than a default device."""
    count = torch._C._len_torch_function_stack()
    return count > 1 or (count == 1 and type(torch._C._get_function_stack_at(0)) is not DeviceContext)


def trained_mlp(module: Any, found: object) -> TrainedMlp | None:
    """None unless calling its layers and its activation would do no more than `train_mlp`."""
    if not isinstance(found, GatedMlp) or Linear.forward is not _FORWARD:
        return None
    child = module._modules.get
    gate, up, down = layers = child(found.layers[0]), child(found.layers[1]), child(found.down)
    for layer in layers:
        if type(layer) is not Linear or not is_bare(layer) or _has_backward_hooks(layer):
            return None
        if layer.recipe != gate.recipe or layer.backend != gate.backend:
            return None
    activation = (
        child(found.activation) or vars(module).get(found.activation) if type(found.activation) is str else None
    )
    if isinstance(activation, Module) and _has_backward_hooks(activation):
        return None
    if (function := gate_named(module, found.activation)) is None:
        return None
    parameters = gate.weight, up.weight, down.weight, gate.bias, up.bias, down.bias
    return TrainedMlp(gate.recipe, gate.backend, function, parameters)


def _has_backward_hooks(module: Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def call_options(mlp: TrainedMlp, x: Tensor) -> Options | None:
    """None unless the tensors are plain, on a GPU, and right: the layers' errors name their own arguments."""
    device, cast, given = x.device, autocast_dtype(x), mlp.parameters
    dtypes = WIDE_DTYPES if cast or x.dtype not in WIDE_DTYPES else (x.dtype,)
    for each in (x, *given[:3], *[bias for bias in given[3:] if bias is not None]):
        if type(each) not in PLAIN or each.dtype not in dtypes or each.device != device:
            return None
        if each.layout is not torch.strided or each.is_nested or each.is_neg() or not each.numel():
            return None
    gate, up, down = given[0].shape, given[1].shape, given[2].shape
    if gate != up or len(down) != 2 or not x.dim() or gate != (down[1], x.shape[-1]):
        return None
    for bias, shape in zip(given[3:], (gate, up, down), strict=True):
        if bias is not None and bias.shape != shape[:1]:
            return None
    if not (x.is_cuda or (x.is_cpu and describe(device).is_gpu)):
        return None
    return mlp.recipe, mlp.backend, cast or x.dtype, mlp.gate
