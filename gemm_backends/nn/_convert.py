"""`convert`: turns a model's linear layers into FP8 ones."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.nn import Module

from gemm_backends._formats.blocks import Scaling
from gemm_backends._formats.encodings import WIDE_DTYPES
from gemm_backends._formats.tensor import ScaledTensor, format_of
from gemm_backends.nn import _hosted
from gemm_backends.nn._checks import check_model, checked_activations, checked_backend, checked_recipe
from gemm_backends.nn._experts import STACKS
from gemm_backends.nn._fusion import fuse
from gemm_backends.nn._holder import WeightHolder, quantised, weight_format
from gemm_backends.nn._linear import Linear
from gemm_backends.nn._policy import convertible_layers, is_plain_linear, matching, roles_in
from gemm_backends.nn._quantized import change_class, make_quantized, takes_same_scale
from gemm_backends.nn._stored_choice import follow_stored_choice
from gemm_backends.nn._weight import QuantizedWeight

_M = TypeVar("_M", bound=Module)
Filter = Callable[[str, Any], bool]
Patterns = str | Iterable[str]


@dataclass(frozen=True)
class Conversion:
    """The names of the layers that are converted, and of the other layers with the reason for each.

    `share` is the part of the model's parameters that the converted layers' weights make up, from 0 to 1.
    """

    converted: tuple[str, ...]
    skipped: Mapping[str, str]
    share: float = field(default=0.0, compare=False)

    def __str__(self) -> str:
        lines = [f"{len(self.converted)} converted, {len(self.skipped)} skipped: {self.share:.0%} of the parameters"]
        return "\n".join([*lines, *(f"  {name or '(the model)'}: {why}" for name, why in self.skipped.items())])


def convert(
    model: _M,
    recipe: str,
    *,
    inference: bool = False,
    only: Patterns | None = None,
    filter: Filter | None = None,
    activations: Scaling = "auto",
    backend: str | None = None,
) -> _M:
    """Makes `model`'s linear layers `Linear`, or for `inference` `QuantizedLinear`, in place. Returns `model`.

    Stacked experts likewise become `Experts` or `QuantizedExperts`.
    Each layer stays the same object, with its hooks and ties. Heads, routers, embedders and adapters stay wide, unless
    `only` names the layers by patterns. `filter(name, module)` narrows the choice, and `explain` gives it with reasons.
    `activations` and `backend` are `linear`'s.
    """
    _check_settings(recipe, inference, activations, backend)
    found, by_role = choose(model, recipe, inference, only, filter)
    layers: list[Any] = list(map(model.get_submodule, found.converted))
    for name, layer in zip(found.converted, layers, strict=True):
        has_scale = getattr(layer, "input_scale", None) is not None
        if has_scale and activations != "auto" and not takes_same_scale(activations, layer.activations):
            raise ValueError(f"activations is {activations!r} but {name or 'the model'} has an input_scale")
    warn_if_little(found, stacklevel=3)
    if inference:
        for each in model.parameters():
            if isinstance(each, QuantizedWeight):
                each._held.settled = True
        # Every weight is quantised before any layer changes, so that a failure leaves the model as it was.
        wide, held = [layer for layer in layers if not isinstance(layer, WeightHolder)], dict[Any, Any]()
        for layer in wide:
            held |= {
                weight: _hosted.held(quantised_for(layer, name, weight, recipe), weight.dtype)
                for name, weight in _weights(layer).items()
                if weight not in held
            }
        for layer in wide:
            weights = [held[weight] for weight in _weights(layer).values()]
            if isinstance(layer, torch.nn.Linear):
                make_quantized(layer, weights[0], "auto")
            else:
                _hosted.make_served(layer, *weights)
        follow_stored_choice(model, by_role)
        held.clear()  # which keeps the wide weights
        fuse(model)
    else:
        for layer in layers:
            if isinstance(layer, torch.nn.Linear):
                change_class(layer, Linear)
                layer.recipe = recipe  # type: ignore[assignment]
            else:
                _hosted.make_trained(layer, recipe)
        fuse(model, Linear)
    for layer in layers:
        if activations != "auto":
            layer.activations = activations
        if backend is not None:
            layer.backend = backend
    return model


def explain(
    model: Module,
    recipe: str,
    *,
    inference: bool = False,
    only: Patterns | None = None,
    filter: Filter | None = None,
    activations: Scaling = "auto",
    backend: str | None = None,
) -> Conversion:
    """What `convert` does with these arguments, or has done. It changes nothing."""
    _check_settings(recipe, inference, activations, backend)
    return choose(model, recipe, inference, only, filter)[0]


def quantised_for(layer: Module, name: str, wide: torch.Tensor, recipe: str) -> ScaledTensor:
    """What a layer holds for inference in place of its weight of that name."""
    if isinstance(layer, torch.nn.Linear):
        return quantised(wide, recipe)
    return _hosted.quantised_stack(name, wide, recipe, _hosted.known(layer))


def _weights(layer: Module) -> dict[str, Any]:
    if isinstance(layer, torch.nn.Linear):
        return {"weight": layer.weight}
    return {name: getattr(layer, name) for name in STACKS if hasattr(layer, name)}


def warn_if_little(found: Conversion, stacklevel: int) -> None:
    if found.share < 0.5:
        what = f"only {int(100 * found.share)}% of the parameters" if found.converted else "no layer"
        warnings.warn(f"found {what} to convert; gemm_backends.nn.explain says why", stacklevel=stacklevel)


def _check_settings(recipe: str, inference: bool, activations: Scaling, backend: str | None) -> None:
    checked_recipe(recipe, inference)
    checked_backend(backend)
    if checked_activations(activations) != "auto" and not inference:
        raise ValueError(f"activations is {activations!r}, but in training the recipe decides; wanted inference=True")


def choose(
    model: Module, recipe: str | None, inference: bool, only: Patterns | None, filter: Filter | None
) -> tuple[Conversion, list[Module]]:
    """With the layers that only their roles keep wide."""
    check_model(model)
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; wanted a function of a layer's name and the layer, or None")

    names = {module: name for name, module in model.named_modules()}
    aliases = convertible_layers(model)
    layers = list(dict.fromkeys(aliases.values()))
    roles = {aliases[name]: role for name, role in roles_in(model).items()} if only is None else {}
    named = aliases if only is None else matching("only", _patterns(only), aliases)
    chosen = {aliases[name] for name in named}
    skipped: dict[Module, str] = {}
    for layer in layers:
        if layer not in chosen:
            skipped[layer] = "`only` does not name it"
        elif filter is not None and not filter(names[layer], layer):
            skipped[layer] = "the filter leaves it out"
        elif isinstance(layer, WeightHolder):
            if not (inference and recipe and _has_recipe(layer, recipe)):
                skipped[layer] = "its weight is already quantised"
        elif reason := _refusal(layer, inference):
            skipped[layer] = reason
    # One that was converted for training stays so.
    wide = {layer for layer in roles if is_plain_linear(type(layer)) or (inference and type(layer) is Linear)}
    roles = {layer: role for layer, role in roles.items() if layer not in skipped and layer in wide}
    tied = _tied_to_others(names, set(layers) - skipped.keys(), roles) if inference else {}
    skipped |= roles | tied
    converted = tuple(names[layer] for layer in layers if layer not in skipped)
    share = _count({each for layer in layers if layer not in skipped for each in _weights(layer).values()}) / max(
        _count(model.parameters()), 1
    )
    found = Conversion(converted, {names[layer]: skipped[layer] for layer in layers if layer in skipped}, share)
    return found, [layer for layer in roles if layer not in tied]


def _has_recipe(layer: WeightHolder, recipe: str) -> bool:
    return all(follows(weight.scaled, recipe) for weight in layer._weights().values())


def follows(weight: ScaledTensor, recipe: str) -> bool:
    """A stack whose halves end within a block has finer rows of blocks."""
    wanted = weight_format(recipe)
    finer = weight.ndim > 2 and wanted.block[0] != 1 and weight.block[1] == wanted.block[1] and weight.block[0] != 1
    return format_of(weight).bits == wanted.bits and (weight.block == wanted.block or finer)


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() for each in parameters if not torch.nn.parameter.is_lazy(each))


def _patterns(only: Patterns) -> list[str]:
    patterns = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"only is {only!r}; wanted a pattern of layers' names such as '*.mlp.*', several, or None")
    return patterns


def _refusal(layer: Module, inference: bool) -> str | None:
    if not isinstance(layer, torch.nn.Linear):
        return _hosted.refusal(layer, inference)
    if not (is_plain_linear(type(layer)) or type(layer) is Linear):
        return f"it is a {type(layer).__name__}, which may do more than torch.nn.Linear"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    weight = layer.weight
    if weight.dtype not in WIDE_DTYPES:
        return f"its weight is {weight.dtype}"
    # After a forward pass, FSDP2 may show a whole parameter that it will swap for its shard again.
    if inference and (type(weight) is not torch.nn.Parameter or hasattr(layer, "_is_fsdp_managed_module")):
        return "its weight is distributed, or computed from other parameters"
    return None


def _tied_to_others(names: Mapping[Module, str], able: set[Any], wide: Collection[Module]) -> dict[Module, str]:
    """Quantising a weight that another module keeps would untie the two. Of the `able` layers, `wide` keep theirs."""
    keepers = defaultdict(list)
    for module, name in names.items():
        for key, parameter in module.named_parameters(recurse=False):
            if module not in able or module in wide:
                keepers[parameter].append((module, f"{name}.{key}".removeprefix(".")))
    others = {
        layer: [key for weight in _weights(layer).values() for module, key in keepers[weight] if module is not layer]
        for layer in able
    }
    return {layer: f"its weight is tied to {keys[0]}" for layer, keys in others.items() if keys}
