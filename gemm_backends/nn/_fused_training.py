"""One call of a gated MLP whose layers train. It runs as it was written if anything would otherwise be skipped."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad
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
from gemm_backends.nn._fused_calls import activation_of, gate_named, is_bare
from gemm_backends.nn._linear import Linear

_FORWARD = Linear.forward
_GLOBAL_HOOKS = [
    getattr(modules, f"_global_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_was_fused: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()  # in its last call under saved-tensor hooks


class TrainedMlp(NamedTuple):
    recipe: str
    backend: str | None
    gate: Gate
    parameters: tuple[Any, ...]  # the weights of gate, up and down, then their biases


def run_trained_mlp(module: Any, found: GatedMlp, written: Any, arguments: Any, named: Any) -> Any:
    if len(arguments) == 1 and not named and type(x := arguments[0]) is Tensor and not _is_transformed():
        mlp = _unwatched(module, found)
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


def _is_transformed() -> bool:
    is_traced = is_dynamo_compiling() or torch._C._is_tracing()
    return is_traced or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _unwatched(module: Module, found: GatedMlp) -> TrainedMlp | None:
    """`trained_mlp`, unless a mode or a global hook would miss the layers' calls.

    A checkpoint must save the same tensors when it runs again, though a mode or a hook may cover only one pass.
    """
    is_saving = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    if is_saving and torch._C._current_graph_task_id() != -1 and module in _was_fused:
        return trained_mlp(module, found, heeds_hooks=False) if _was_fused[module] else None
    mlp = None if active_modes() or any(_GLOBAL_HOOKS) or _has_function_mode() else trained_mlp(module, found)
    if is_saving:
        _was_fused[module] = mlp is not None
    return mlp


def _has_function_mode() -> bool:
    """Other than a default device."""
    count = torch._C._len_torch_function_stack()
    return count > 1 or (count == 1 and type(torch._C._get_function_stack_at(0)) is not DeviceContext)


def trained_mlp(module: Any, found: object, heeds_hooks: bool = True) -> TrainedMlp | None:
    """None unless calling its layers and its activation would do no more than `train_mlp`."""
    if not isinstance(found, GatedMlp) or Linear.forward is not _FORWARD:
        return None
    child = module._modules.get
    gate, up, down = layers = child(found.layers[0]), child(found.layers[1]), child(found.down)
    for layer in layers:
        if type(layer) is not Linear or layer.recipe != gate.recipe or layer.backend != gate.backend:
            return None
    activation = activation_of(module, found.activation)
    for each in (*layers, activation) if heeds_hooks else ():
        if isinstance(each, Module) and (not is_bare(each) or each._backward_hooks or each._backward_pre_hooks):
            return None
    if (function := gate_named(activation)) is None:
        return None
    parameters = gate.weight, up.weight, down.weight, gate.bias, up.bias, down.bias
    return TrainedMlp(gate.recipe, gate.backend, function, parameters)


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
