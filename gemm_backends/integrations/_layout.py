"""Learns what a checkpoint's matrices are from its own model, built on the meta device."""

import contextlib
import importlib
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.nn import Module
from torch.nn.modules import module as hooks

from gemm_backends.checkpoint._layers import Layout, Place, by_names
from gemm_backends.checkpoint._safetensors import Spec
from gemm_backends.nn import Linear, QuantizedLinear
from gemm_backends.nn._policy import is_plain_linear, roles_in

_MAX_DEPTH = 10_000  # layers
_SPARE_PARTS, _PARTS_PER_TENSOR = 10_000, 10  # modules, parameters and buffers


def lay_out(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> Layout:
    """By names, where the model's library is not installed or cannot build it."""
    layout = by_names(specs, config)
    if layout.host is None or not _is_plausible(config):
        return layout
    with contextlib.suppress(Exception):  # a model's constructor may raise anything
        host = importlib.import_module(f"gemm_backends.integrations.{layout.host}")
        with _building(_SPARE_PARTS + _PARTS_PER_TENSOR * len(specs)):
            layout = host.lay_out(host.build(config), layout)
    return layout


def places_in(model: Module) -> dict[str, Place]:
    """By the name of each parameter."""
    modules = dict(model.named_modules(remove_duplicate=False))
    roles, parameters = roles_in(model), dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    found = {}
    for key, parameter in parameters.items():
        name, _, leaf = key.rpartition(".")
        place = found[key] = Place(name, wide=roles.get(name))
        kind = type(modules[name])
        if not issubclass(kind, torch.nn.Linear) or leaf != "weight":
            place.barred = f"it belongs to a module of type {kind.__name__}"
        elif uses[id(parameter)] > 1:
            place.barred = "its weight is tied to another module's"
        elif not (is_plain_linear(kind) or kind in (Linear, QuantizedLinear)):
            place.wide = place.wide or f"it is a {kind.__name__}, which may do more than torch.nn.Linear"
    return found


def _is_plausible(config: Mapping[str, Any]) -> bool:
    """Configs and constructors make lists with an entry for each layer, before there is a module to count."""
    for key, value in config.items():
        deep = str(key).endswith(("layers", "layer", "blocks", "depth", "depths"))
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and not _is_plausible(each):
                return False
            if deep and isinstance(each, int) and each > _MAX_DEPTH:
                return False
    return True


@contextlib.contextmanager
def _building(parts: int) -> Iterator[None]:
    """On the meta device, and quietly. It stops a model that has far more `parts` than its checkpoint could fill."""
    made, level = itertools.count(), logging.root.manager.disable

    def count(*_: object) -> None:
        if next(made) > parts:
            raise OverflowError(f"the model has over {parts} parts")

    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            # Some constructors would fetch a kernel, or another model's config.
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            torch.device("meta"),
            hooks.register_module_module_registration_hook(count),
            hooks.register_module_parameter_registration_hook(count),
            hooks.register_module_buffer_registration_hook(count),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
