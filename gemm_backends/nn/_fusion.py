"""Lets a module's layers run together: quantised ones share GEMMs, and a gated MLP trains as one autograd node.

The module's class becomes a subclass of the same name, which joins quantised weights whenever they have got new memory.
"""

import functools
from typing import Any, TypeVar

from torch.nn import Module

from gemm_backends._ops.dispatch import is_dynamo_compiling
from gemm_backends.nn._checks import check_model
from gemm_backends.nn._dataflow import GatedMlp, Siblings, gated_mlp, siblings
from gemm_backends.nn._fused_calls import run_mlp, run_siblings
from gemm_backends.nn._fused_training import run_trained_mlp
from gemm_backends.nn._joint import join
from gemm_backends.nn._linear import Linear
from gemm_backends.nn._quantized import QuantizedLinear
from gemm_backends.nn._weight import QuantizedWeight

_M = TypeVar("_M", bound=Module)


def fuse(model: Module, kind: type[Module] = QuantizedLinear) -> None:
    """The modules whose layers are of this `kind`."""
    for module in model.modules():
        host: Any = type(module)
        children = module._modules
        if sum(type(child) is kind for child in children.values()) < 2:
            continue
        found = None if hasattr(host, "_dataflow") else _dataflow_of(host)
        if kind is Linear and not (isinstance(found, GatedMlp) and type(children.get(found.down)) is Linear):
            continue
        if found and all(type(children.get(name)) is kind for name in found.layers):
            module.__class__ = _fused(host)
            module.register_load_state_dict_post_hook(_join)  # type: ignore[no-untyped-call]
        _join(module)


def unfuse(model: _M) -> _M:
    """Makes each converted layer of `model` compute its own product, as it does under a hook. Returns `model`."""
    check_model(model)
    for module in model.modules():
        if hasattr(type(module), "_dataflow"):
            hooks = module._load_state_dict_post_hooks
            for key in [key for key, hook in hooks.items() if hook is _join]:
                del hooks[key]
            if host := vars(type(module)).get("_unfused"):
                module.__class__ = host
            else:  # something else, such as FSDP2, has made a subclass of ours
                vars(module)["_dataflow"] = None
    return model


def _dataflow_of(host: Any) -> GatedMlp | Siblings | None:
    is_plain = type(host) is type
    if not is_plain or any("__init_subclass__" in vars(base) for base in host.__mro__[:-1]):
        return None  # making a subclass may do more, such as register it
    found = gated_mlp(host.forward) or siblings(host.forward)
    if found is None:
        return None
    others = found.others if isinstance(found, Siblings) else (found.down, str(found.activation))
    return None if any(hasattr(host, name) for name in (*found.layers, *others)) else found  # which hides a child


@functools.cache
def _fused(host: Any) -> type:
    found, written = _dataflow_of(host), host.forward
    run: Any = _run_mlp if isinstance(found, GatedMlp) else run_siblings

    @functools.wraps(written)
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        if is_dynamo_compiling() or host.forward is not written or self._dataflow is None:
            return host.forward(self, *arguments, **named)
        return run(self, found, written, arguments, named)

    def apply(self: Any, *arguments: Any, **named: Any) -> Any:
        result = host._apply(self, *arguments, **named)
        _join(self)
        return result

    def set_state(self: Any, state: Any) -> None:
        host.__setstate__(self, state)
        _join(self)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (host,), *host.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {"forward": forward, "_apply": apply, "__setstate__": set_state, "__reduce_ex__": reduce}
    names = {name: getattr(host, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(host.__name__, (host,), members | names | {"_unfused": host, "_dataflow": found})


def _run_mlp(module: Any, found: GatedMlp, *call: Any) -> Any:
    trains = type(module._modules.get(found.layers[0])) is Linear
    return (run_trained_mlp if trains else run_mlp)(module, found, *call)


def _blank(host: type) -> Any:
    """Pickles name this function. The host's code may have changed since."""
    return object.__new__(_fused(host) if _dataflow_of(host) else host)


def _join(module: Any, _: object = None) -> None:
    """Also a hook after `load_state_dict`, which may assign new memory. Pickles name this function too."""
    if not hasattr(type(module), "_dataflow") or module._dataflow is None:
        return
    layers = [module._modules.get(name) for name in module._dataflow.layers]
    weights = [vars(layer).get("_parameters", {}).get("weight") for layer in layers if type(layer) is QuantizedLinear]
    if len(weights) == len(layers) and all(type(each) is QuantizedWeight and not each._views for each in weights):
        join([weight._held for weight in weights])
