"""What the hosts' quantizers share: the config, the choice of layers, and filling those as their tensors arrive."""

import ctypes
import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from gemm_backends._formats.blocks import Scaling
from gemm_backends._spec.errors import CheckpointError
from gemm_backends.checkpoint._locate import is_index, weights_name
from gemm_backends.checkpoint._piece import Piece
from gemm_backends.checkpoint._place import Ready, keys_of, place, ready, wanted_shape, weight_names
from gemm_backends.checkpoint._read import Checkpoint
from gemm_backends.checkpoint._safetensors import Reader
from gemm_backends.checkpoint._stored import Stored, fitted
from gemm_backends.nn import _hosted
from gemm_backends.nn._checks import checked_activations, checked_backend, checked_recipe
from gemm_backends.nn._convert import Conversion, choose, follows, quantised_for, warn_if_little
from gemm_backends.nn._fusion import fuse
from gemm_backends.nn._holder import WeightHolder, weight_format
from gemm_backends.nn._policy import convertible_layers, matching
from gemm_backends.nn._state import SUFFIXES, Settings, plain
from gemm_backends.nn._stored_choice import follow_stored_choice
from gemm_backends.nn._weight import QuantizedWeight

# Writes a tensor to the folder of offloaded weights, under its key.
Offload = Callable[[str, Tensor], None]

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_LARGE = 2**18  # elements


class Method(str, enum.Enum):
    GEMM_BACKENDS = "gemm_backends"


class Config:
    """The arguments of each host's `GemmBackendsConfig`."""

    OPTIONS = ("activations", "skip", "backend")

    def __init__(
        self,
        recipe: str | None,
        *,
        activations: Scaling = "auto",
        skip: str | Iterable[str] = (),
        backend: str | None = None,
        quant_method: str = Method.GEMM_BACKENDS,  # which a host passes back from `to_dict`
    ) -> None:
        patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"skip is {skip!r}; wanted patterns of layers' names, such as '*.mlp.*'")
        self.quant_method = Method(quant_method)
        self.recipe = None if recipe is None else checked_recipe(recipe, True)
        self.activations = checked_activations(tuple(activations) if isinstance(activations, list) else activations)
        self.skip, self.backend = patterns, checked_backend(backend)

    def to_diff_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


def trim_heap() -> None:
    """glibc keeps freed memory, and the gaps that wide tensors leave between quantised ones add up."""
    if _trim:
        _trim(0)


def _trim_after(tensor: Tensor) -> None:
    if getattr(tensor, "scaled", tensor).device.type == "cpu" and tensor.numel() >= _LARGE:
        trim_heap()


def open_files(files: Sequence[str], said_quantised: bool) -> Stored | None:
    """Those that a host has found. None for wide pickles, which it reads itself."""
    first = Path(files[0]).absolute()
    stored = Stored(first.parent, {})
    if first.suffix == ".safetensors":
        reader = Reader()
        for file in files:
            stored.plain |= reader.header(Path(file))[0]
    coded = any(
        entry.spec.dtype.is_floating_point and entry.spec.dtype.itemsize == 1 for entry in stored.plain.values()
    )
    if not (said_quantised or coded):
        return stored if stored.plain else None
    indices = [path for path in first.parent.iterdir() if is_index(path.name)]
    own = [path for path in indices if weights_name(path.name) == weights_name(first.name)]
    is_whole = len(files) == 1 and "-of-" not in first.name
    if not (is_whole or own):
        raise CheckpointError(f"{first} is a shard of a quantised checkpoint; wanted safetensors, with their index")
    return Stored.of(Checkpoint(first if is_whole else own[0]).checked())


class Loading:
    """One model's load. `keys` are the parameters that must come to `take`."""

    def __init__(self, model: Module, config: Config, stored: Stored | None, coded: Collection[str]) -> None:
        """`coded` are the parameters that are stored quantised."""
        self.model, self.config, self.stored = model, config, stored
        self.is_quantised = bool(stored and stored.weights)
        if not (self.is_quantised or config.recipe):
            raise ValueError("the checkpoint has no quantised weights; wanted a recipe, such as 'blockwise'")
        if self.is_quantised and config.skip:
            raise ValueError("skip is given, but the checkpoint is already quantised; wanted none")
        layers = convertible_layers(model)
        ties = getattr(model, "all_tied_weights_keys", None) or {}  # which transformers makes only after loading
        left = {key.rpartition(".")[0] for pair in ties.items() for key in pair}
        left |= _skipped(config.skip, layers)
        if self.is_quantised:
            left |= {name for name, layer in layers.items() if any(key not in coded for key in keys_of(name, layer))}
        unwanted = {layers[name] for name in left if name in layers}
        only = "*" if self.is_quantised else None
        found, self._by_role = choose(model, config.recipe, True, only, lambda _, layer: layer not in unwanted)
        self.conversion: Conversion = found
        self.layers: dict[str, Any] = {name: layers[name] for name in found.converted}
        self.weights = {key for name, layer in self.layers.items() for key in keys_of(name, layer)}
        self.keys = {*coded, *(key for name, layer in self.layers.items() for key in keys_of(name, layer, biases=True))}
        self._arrived: dict[str, dict[str, Tensor]] = defaultdict(dict)

    @property
    def element_size(self) -> float:
        """Bytes, of the `weights`."""
        return weight_format(self.config.recipe).bits / 8 if self.config.recipe else 1

    def take(self, key: str, tensor: Tensor, offload: Offload | None) -> None:
        """`tensor` has the parameter's type and device. With `offload` it goes there, and the model gets none."""
        name, _, leaf = key.rpartition(".")
        layer = self.layers.get(name)
        if layer is None or key not in keys_of(name, layer, biases=True):
            self._put(key, tensor, offload)
            return
        if not isinstance(tensor, Piece) and tensor.shape != (shape := wanted_shape(layer, leaf)):
            raise CheckpointError(f"{key} has shape {tuple(tensor.shape)}; wanted the model's {tuple(shape)}")
        if key in self.weights and not self.is_quantised:
            scaled = quantised_for(layer, leaf, tensor, str(self.config.recipe))
            _trim_after(tensor)
            tensor = _hosted.held(scaled, tensor.dtype)
            del scaled
        arrived = self._arrived[name]
        arrived[leaf] = tensor
        if len(arrived) == len(keys_of(name, layer, biases=True)):
            self._fill(name, layer, self._arrived.pop(name), offload)
        _trim_after(tensor)

    def _fill(self, name: str, layer: Any, tensors: dict[str, Any], offload: Offload | None) -> None:
        weights = {leaf: tensors[leaf] for leaf in weight_names(layer)}
        if not self.is_quantised:
            made = Ready(list(weights.values()), Settings("auto", None))
        elif all(isinstance(each, Piece) for each in weights.values()):
            self._check_recipe(name, made := ready(layer, weights))
        else:
            for leaf, tensor in tensors.items():
                self._put(_key(name, leaf), tensor, offload)
            return
        for leaf in tensors.keys() - weights.keys():
            setattr(layer, leaf, Parameter(tensors[leaf]))
        if self.config.activations not in (
            "auto",
            made.settings.activations,
        ):  # which then decides how inputs are scaled
            made = made._replace(settings=Settings(self.config.activations, None, made.settings.input_scale_ub))
        place(layer, made)
        if self.config.backend is not None:
            layer.backend = self.config.backend
        if offload:
            state = layer.state_dict()
            for leaf in (
                *tensors,
                *(leaf + end for leaf in weights for end in SUFFIXES.values() if end and leaf + end in state),
            ):
                offload(_key(name, leaf), plain(state[leaf]).detach().contiguous())
            for leaf in tensors:
                own = getattr(layer, leaf)
                layer._parameters[leaf] = type(own)(own.to("meta"), False)
        for leaf in tensors:
            getattr(layer, leaf)._is_hf_initialized = True

    def _check_recipe(self, name: str, made: Ready) -> None:
        if (recipe := self.config.recipe) and not all(follows(weight.scaled, recipe) for weight in made.weights):
            raise ValueError(
                f"recipe is {recipe!r}, but {name} is already quantised in another, and would be rounded again; "
                "wanted no recipe, or `gemm-backends convert --allow-lossy` first"
            )

    def _put(self, key: str, tensor: Tensor, offload: Offload | None) -> None:
        """As a wide tensor."""
        name, _, leaf = key.rpartition(".")
        module = self.model.get_submodule(name)
        own = getattr(module, leaf)
        if isinstance(tensor, Piece):
            tensor = tensor.like(fitted(tensor, own.shape)).widened()
        elif tensor.shape != own.shape:
            raise CheckpointError(f"{key} has shape {tuple(tensor.shape)}; wanted the model's {tuple(own.shape)}")
        if offload:
            offload(key, tensor.contiguous())
            return
        value: Any = Parameter(tensor) if leaf in module._parameters else tensor
        value._is_hf_initialized = True
        setattr(module, leaf, value)

    def finish(self) -> None:
        """Once the host has given all that it has."""
        for name, arrived in self._arrived.items():
            missing = [key for key in keys_of(name, self.layers[name], True) if key.rpartition(".")[2] not in arrived]
            raise CheckpointError(f"{missing[0]} is missing, though the checkpoint has the rest of its layer")
        for layer in self.layers.values():
            if isinstance(layer, WeightHolder):
                layer.requires_grad_(False)
        follow_stored_choice(self.model, self._by_role)
        fuse(self.model)
        if self.stored:
            self.stored.report(stacklevel=2)
        if not self.is_quantised:
            warn_if_little(self.conversion, stacklevel=2)


def _key(name: str, leaf: str) -> str:
    return f"{name}.{leaf}".removeprefix(".")


def _skipped(patterns: Iterable[str], layers: Mapping[str, Module]) -> set[str]:
    """As hosts' own lists are read, a name without wildcards may also be a part of a layer's, such as "down_proj"."""
    found = set()
    for pattern in patterns:
        within = {name for name in layers if f".{pattern}." in f".{name}."}
        found |= within or matching("skip", [pattern], layers)
    return found


def footprint(own: Callable[..., int], model: Module, *arguments: Any, **options: Any) -> int:
    """A host's `get_memory_footprint` goes by the types that the parameters show."""
    weights = [each for each in model.parameters() if isinstance(each, QuantizedWeight)]
    shown = sum(each.numel() * each.element_size() for each in weights)
    held = sum(tensor.nbytes for each in weights for tensor in each._held.tensors.values())
    return own(model, *arguments, **options) - shown + held
