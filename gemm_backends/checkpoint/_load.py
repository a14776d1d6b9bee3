"""`load_into`: puts a checkpoint into a model."""

import copy
import os
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gemm_backends._spec.errors import CheckpointError, printable
from gemm_backends.checkpoint._piece import Piece
from gemm_backends.checkpoint._place import Ready, keys_of, place, ready, weight_names
from gemm_backends.checkpoint._read import Checkpoint
from gemm_backends.checkpoint._stored import Stored
from gemm_backends.nn import QuantizedWeight, _hosts
from gemm_backends.nn._checks import check_model
from gemm_backends.nn._convert import choose
from gemm_backends.nn._fusion import fuse
from gemm_backends.nn._holder import WeightHolder
from gemm_backends.nn._policy import convertible_layers

_M = TypeVar("_M", bound=Module)


def load_into(model: _M, path: str | os.PathLike[str], *, device: torch.device | str | int = "cpu") -> _M:
    """Loads what `read(path)` has into `model`, whose layers become quantised ones where it is quantised.

    Whatever is on the meta device goes to `device`, and the rest stays where it is. A `CheckpointError` names what is
    missing or cannot be placed, and leaves `model` as it was. Returns `model`.
    """
    check_model(model)
    found, device = Stored.of(Checkpoint(path).checked()), torch.device(device)
    if arranged := getattr(_hosts.integration_of(model), "arranged", None):
        found = arranged(model, found)
    layers = _layers(model, found)
    targets, unsaved = _targets(model, found, layers)

    # All that can fail comes before the first change.
    values = _initialised(model, unsaved, found)
    for key, target in targets.items():
        value = found.plain[key].load()
        if isinstance(target, Parameter):  # a mask's buffer may well hold the most negative float
            _check_range(found.plain[key].where, value, target.dtype)
        if values.setdefault(target, value) is not value and not torch.equal(values[target].to(value.dtype), value):
            raise found.error(key, "differs from a tensor that the model ties it to")
    for target in filter(lambda target: target.is_meta, values):
        value = values[target].to(device, target.dtype)
        values[target] = Parameter(value, target.requires_grad) if isinstance(target, Parameter) else value
    made: dict[Any, Ready] = {}
    for name, layer in layers.items():
        new = _ready(found, name, layer, device)
        if not all(map(_same, new.weights, made.setdefault(layer, new).weights)):
            first = next(other for other, each in layers.items() if each is layer)
            raise found.error(keys_of(name, layer)[0], f"differs from {first}'s, and the model has one layer for both")

    for module in model.modules():
        for slots in (module._parameters, module._buffers):
            for name, old in slots.items():
                if old is not None and old.is_meta and old in values:
                    slots[name] = values[old].requires_grad_(old.requires_grad)  # type: ignore[assignment]
    with torch.no_grad():
        for target, value in values.items():
            if not target.is_meta:
                target.copy_(value)
    for layer, new in made.items():  # after the biases, which experts may reorder
        place(layer, new)
    fuse(model)
    found.report(stacklevel=3)
    return model


def _layers(model: Module, found: Stored) -> dict[str, Any]:
    """The layers that take the quantised weights, under each name that they have there."""
    modules, able = dict(model.named_modules(remove_duplicate=False)), convertible_layers(model)
    layers = {name: able[name] for key in found.weights if (name := key.rpartition(".")[0]) in able}
    chosen = set(layers.values())
    skipped = choose(model, None, True, "*", lambda _, layer: layer in chosen)[0].skipped
    reasons = {modules[name]: reason for name, reason in skipped.items()}
    for key in found.weights:
        name, reason = key.rpartition(".")[0], None
        layer = modules.get(name)
        if layer in reasons and not isinstance(layer, WeightHolder):
            reason = f"{reasons[layer]} (`gemm-backends convert --skip` leaves a layer wide)"
        elif name not in layers or key not in keys_of(name, layer):
            reason = "the model has no linear layer there" + f", but a {type(layer).__name__}" * (layer is not None)
        elif wide := next((other for other in keys_of(name, layer) if other not in found.weights), None):
            reason = f"{wide} is not FP8 too"
        if reason:
            raise found.error(key, f"is FP8 and cannot be placed: {reason}")
    for name, module in modules.items():
        if isinstance(module, WeightHolder) and module not in chosen:
            raise found.error(keys_of(name, module)[0], "is not there as FP8, which the model's layer wants")
    return layers


def _targets(model: Module, found: Stored, layers: dict[str, Any]) -> tuple[dict[str, Tensor], list[str]]:
    """The model's tensor for each plain key, and the names of its meta buffers that no checkpoint holds."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own |= model.named_buffers(remove_duplicate=False)
    targets = {key: own[key] for key in found.plain if key in own}
    for key, target in targets.items():
        dtype, shape = found.plain[key].spec
        if shape != target.shape:
            raise found.error(key, f"has shape {shape}; wanted the model's {tuple(target.shape)}")
        if target.is_floating_point() and isinstance(target, Parameter) and not dtype.is_floating_point:
            raise found.error(key, f"is {dtype}; wanted floats, as the model has")

    weights = (getattr(layer, leaf) for layer in layers.values() for leaf in weight_names(layer))
    covered, unsaved = {*targets.values(), *weights}, []
    for key, tensor in own.items():
        owner, _, name = key.rpartition(".")
        if tensor in covered:
            continue
        if name not in model.get_submodule(owner)._non_persistent_buffers_set:
            raise found.error(key, "is missing; the model has it, and ties it to nothing that is here")
        if tensor.is_meta:
            unsaved.append(key)
    unused = found.plain.keys() - own.keys()
    modules = dict(model.named_modules(remove_duplicate=False))
    for key in sorted(unused):
        owner, _, name = key.rpartition(".")
        if name in getattr(modules.get(owner), "_parameters", ()):  # which a layer built without a bias sets to None
            raise found.error(key, f"is there, but the model's layer was built without a {name}")
    if unused := {key for key in unused if not key.endswith("_extra_state")}:
        others = f"and {len(unused) - 1} more have" if len(unused) > 1 else "has"
        warnings.warn(printable(f"{found.plain[min(unused)].where} {others} no place in the model"), stacklevel=3)
    return targets, unsaved


def _same(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    return first is second or torch.allclose(first.dequantize(), second.dequantize(), rtol=0, atol=0, equal_nan=True)


def _check_range(where: str, value: Tensor, dtype: torch.dtype) -> None:
    if not (value.is_floating_point() and dtype.is_floating_point and value.numel() and value.itemsize > 1):
        return
    if torch.finfo(value.dtype).max > torch.finfo(dtype).max:
        largest = value.abs().nan_to_num_(0, 0).max()
        if not largest.to(dtype).float().isfinite():
            raise CheckpointError(f"{where} has values up to {float(largest):g}, which the model's {dtype} cannot hold")


def _initialised(model: Module, keys: list[str], found: Stored) -> dict[Tensor, Tensor]:
    """Values for buffers such as a rotary table, from a Hugging Face model's own initialiser."""
    values = {}
    for key in keys:
        owner, _, name = key.rpartition(".")
        # It is run over two fillings, which shows whether it writes the buffer at all.
        first, second = (_buffer_after_init(model, owner, name, fill) for fill in (0, 1))
        if not torch.equal(first, second):
            raise found.error(
                key,
                "is a buffer on the meta device that no checkpoint holds; build the model with "
                "real buffers, as accelerate.init_empty_weights does",
            )
        values[model.get_buffer(key)] = first
    return values


def _on_meta(module: Module) -> Module:
    def blank(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    twin = copy.copy(module)
    twin._modules = {key: child if child is None else _on_meta(child) for key, child in module._modules.items()}
    twin._parameters = {key: p if p is None else Parameter(blank(p), False) for key, p in module._parameters.items()}
    twin._buffers = {key: b if b is None else blank(b) for key, b in module._buffers.items()}
    return twin


def _buffer_after_init(model: Module, owner: str, name: str, fill: int) -> Tensor:
    twin = _on_meta(module := model.get_submodule(owner))  # the initialiser must not reach the model's own tensors
    twin._buffers = {
        key: b if b is None else torch.full_like(b, fill, device="cpu") for key, b in module._buffers.items()
    }
    while owner and not hasattr(model.get_submodule(owner), "_init_weights"):
        owner = owner.rpartition(".")[0]
    try:
        with torch.no_grad(), torch.device("cpu"):
            model.get_submodule(owner)._init_weights(twin)  # type: ignore[operator]
    except AttributeError:
        return torch.tensor(fill)
    return twin.get_buffer(name)


def _ready(found: Stored, name: str, layer: Any, device: torch.device) -> Ready:
    pieces = {}
    for leaf, key in zip(weight_names(layer), keys_of(name, layer), strict=True):
        own, piece = getattr(layer, leaf), found.weights[key].load()
        if not isinstance(piece, Piece):
            raise found.error(key, "is FP8 and cannot be placed: its host rearranges it across its blocks")
        pieces[leaf] = piece.like(piece.scaled.to(device if own.is_meta else own.device), own.dtype)
    return ready(layer, pieces)
