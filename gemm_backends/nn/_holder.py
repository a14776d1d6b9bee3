"""What the layers that serve from quantised weights share: moving those, and their place in the state dict."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from gemm_backends._formats.blocks import (
    SCALINGS,
    Scaling,
    block_name,
    effective_block,
    grid_shape,
    parse_block,
    round_up,
)
from gemm_backends._formats.encodings import CODE_DTYPES, E2M1, E8M0, as_bits
from gemm_backends._formats.format import ALL_FORMATS, ALL_RECIPES, Block, Format
from gemm_backends._formats.tensor import ScaledTensor, check_tensor, format_of
from gemm_backends._ops.quantize import quantize
from gemm_backends._ops.scales import pad_scales, unpad_scales
from gemm_backends.nn import _hosts, _state
from gemm_backends.nn._held import HeldWeight, Move, as_ocp
from gemm_backends.nn._weight import QuantizedWeight, parameter


class WeightHolder(torch.nn.Module):
    """Each of its `_WEIGHTS` is a `QuantizedWeight`, which is saved as codes under its name, and `<name>_scale`.

    NVFP4's global scale is `<name>_scale_2`.
    """

    _WEIGHTS: ClassVar[tuple[str, ...]]
    _SETTINGS: ClassVar[tuple[str, ...]] = ("activations",)  # its other keys that are no parameters

    activations: Scaling

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._WEIGHTS and not isinstance(value, QuantizedWeight):
            raise TypeError(
                f"a {type(self).__name__}'s {name} cannot be replaced by a {type(value).__name__}, nor sharded; change "
                "it through load_state_dict, and give it to fully_shard among the ignored_params"
            )
        super().__setattr__(name, value)

    def _weights(self) -> dict[str, QuantizedWeight]:
        return {name: getattr(self, name) for name in self._WEIGHTS}

    @property
    def recipe(self) -> str | None:
        """None if the weights' blocks are no recipe's."""
        kinds = {(weight.block, format_of(weight.scaled).bits) for weight in self._weights().values()}
        forms = ((name, weight_format(name)) for name in ALL_RECIPES)
        return next((name for name, form in forms if {(form.block, form.bits)} == kinds), None)

    def _scaling_repr(self) -> str:
        return f"recipe={self.recipe!r}" if self.recipe else f"block={getattr(self, self._WEIGHTS[0]).block}"

    def _apply(self, fn: Move, recurse: bool = True) -> "WeightHolder":
        for weight in self._weights().values():
            weight._move(fn)
        with self._without_weights():
            super()._apply(fn, recurse)
        return self

    @contextlib.contextmanager
    def _without_weights(self) -> Iterator[None]:
        """For torch's own handling of the other parameters."""
        weights = {name: self._parameters[name] for name in self._WEIGHTS}
        self._parameters.update(dict.fromkeys(weights))
        try:
            yield
        finally:
            self._parameters.update(weights)

    def _settings(self) -> _state.Settings:
        return _state.Settings(self.activations, None)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _hosts.watch()
        for name, weight in self._weights().items():
            with torch.inference_mode(False):
                data = weight.scaled.data
                codes = _state.codes(_compact(as_bits(data)), data.dtype, *self._settings())
                destination[prefix + name] = _state.linked(codes, weight._held, "data")
            scales = {part: scale_entry(weight, part) for part in _scale_parts(weight)}
            destination.update({prefix + name + _state.SUFFIXES[part]: scale for part, scale in scales.items()})
            codes.scaled_by = _state.ScaledBy(scales, weight.block, data.dtype, weight.scaled._stored.length)
            if _passes_for_another(weight.block, weight.shape):
                destination[f"{prefix}{name}_block"] = _state.activations_entry(weight.block)
            if (length := weight.scaled._stored.length) and length % 2:  # which the packed codes do not show
                destination[f"{prefix}{name}_length"] = _state.length_entry(length)
        with self._without_weights():
            super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.activations != "auto":
            destination[f"{prefix}activations"] = _state.activations_entry(self.activations)

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        # The hooks may rename or change our own keys, so they run before those are read, and not again after.
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(*arguments)
        self._load_state_dict_pre_hooks = {}
        try:
            self._load(*arguments)
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _load(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes nothing if any entry for this layer is bad."""
        loaded, errors = {}, len(error_msgs)
        try:
            for name, present in self._weights().items():
                data, scale, whole = (
                    _state.plain(state_dict.get(prefix + name + end)) for end in _state.SUFFIXES.values()
                )
                if data is not None or scale is not None or whole is not None:
                    _check_block(f"{prefix}{name}_block", state_dict, present)
                    _check_length(f"{prefix}{name}_length", state_dict, present)
                    loaded[name] = as_ocp(_loaded_weight(prefix + name, data, scale, whole, present))
            settings = self._read_settings(state_dict, prefix)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
            return
        ends = (*_state.SUFFIXES.values(), "_block", "_length")
        own_keys = (*(name + end for name in self._WEIGHTS for end in ends), *self._SETTINGS)
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in own_keys}
        with self._without_weights():
            arguments = (others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
            super()._load_from_state_dict(*arguments)
        if len(error_msgs) > errors:
            return
        for name, present in self._weights().items():
            if (weight := loaded.get(name)) is None:
                missing_keys += [prefix + name + _state.SUFFIXES[part] for part in ("data", *_scale_parts(present))]
            elif weight.device != present.device and local_metadata.get("assign_to_params_buffers", False):
                present.data = parameter(HeldWeight(weight), present.dtype)
            else:
                if present.is_meta and weight.device != present.device:
                    warnings.warn(f"{prefix}{name} stays on the meta device; pass assign=True to load it", stacklevel=2)
                present._held.refill(weight)
        missing_keys += [prefix + key for key in self._take_settings(settings)]

    def _sent_settings(self, state_dict: Mapping[str, Any], prefix: str) -> _state.Settings | None:
        """Those that came with the codes, through a distributed checkpoint."""
        data = state_dict.get(prefix + self._WEIGHTS[0])
        return data.received[0] if isinstance(data, _state.Codes) and data.received else None

    def _read_settings(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """The `_SETTINGS` that the layer is to have, checked."""
        activations, key = self.activations, f"{prefix}activations"
        if sent := self._sent_settings(state_dict, prefix):
            activations = activations if sent.activations == "auto" else sent.activations
        elif state_dict.get(key) is not None:
            activations = _state.read_activations(key, state_dict[key])
        return {"activations": activations}

    def _take_settings(self, settings: Mapping[str, Any]) -> list[str]:
        """Returns the keys that were missing."""
        self.activations = settings["activations"]
        return []


def _passes_for_another(block: Block, shape: torch.Size) -> bool:
    """Whether its scales have the shape of a named format's, whose blocks end elsewhere."""
    named = [form.block for form in ALL_FORMATS.values() if grid_shape(shape, form.block) == grid_shape(shape, block)]
    return bool(named) and all(effective_block(each, shape) != effective_block(block, shape) for each in named)


def _check_block(key: str, state_dict: Mapping[str, Any], present: QuantizedWeight) -> None:
    if state_dict.get(key) is None:
        return
    block = parse_block(key, _state.read_activations(key, state_dict[key]))
    if effective_block(block, present.shape) != effective_block(present.block, present.shape):
        raise ValueError(
            f"{key} is {block_name(block)}, and the layer's is {block_name(present.block)}; wanted the same"
        )


def _check_length(key: str, state_dict: Mapping[str, Any], present: QuantizedWeight) -> None:
    if state_dict.get(key) is not None and (length := _state.read_length(key, state_dict[key])) != present.shape[-1]:
        raise ValueError(f"{key} is {length}, and the layer's rows have {present.shape[-1]} elements; wanted the same")


def _scale_parts(weight: QuantizedWeight) -> tuple[str, ...]:
    return ("scale",) if weight.scaled.global_scale is None else ("scale", "global_scale")


def scale_entry(weight: QuantizedWeight, part: str = "scale") -> Tensor:
    if (own := getattr(weight.scaled, part)) is None:
        raise AttributeError(part)
    with torch.inference_mode(False):  # a copy, since a re-based weight needs its own to give its codes back
        scale = as_bits(own).clone(memory_format=torch.contiguous_format)
        return _state.linked(scale if own.dtype == E8M0 else scale.view(own.dtype), weight._held, part)


def weight_format(recipe: str) -> Format:
    return ALL_FORMATS[ALL_RECIPES[recipe][1]]


def quantised(wide: Tensor, recipe: str) -> ScaledTensor:
    return quantize(wide, ALL_RECIPES[recipe][1], dtype=weight_format(recipe).dtype)


def quantized_weight(wide: Tensor, recipe: str) -> QuantizedWeight:
    return parameter(HeldWeight(quantised(wide, recipe)), wide.dtype)


def shown_dtype(like: Tensor | None) -> torch.dtype:
    return torch.get_default_dtype() if like is None else like.dtype


def _compact(tensor: Tensor) -> Tensor:
    """With no padding in its storage, which `torch.save` would write out."""
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)


def _loaded_weight(key: str, data: Any, scale: Any, whole: Any, present: QuantizedWeight) -> ScaledTensor:
    if data is None:
        raise ValueError(f"{key}_scale comes without {key}; wanted both")
    check_tensor(f"{key}", data)
    if data.dtype not in CODE_DTYPES:
        raise TypeError(f"{key} has dtype {data.dtype}; wanted FP8 or FP4 (load plain weights first, then convert)")
    if scale is None:
        raise ValueError(f"{key} comes without {key}_scale; wanted both")
    check_tensor(f"{key}_scale", scale)
    own = present.scaled
    if (data.dtype == E2M1) != (own.dtype == E2M1):
        raise TypeError(f"{key} has dtype {data.dtype}, and the layer holds {own.dtype}; wanted a layer of its recipe")
    if data.shape != (shape := own.data.shape if own.dtype == E2M1 else own.shape):
        raise ValueError(f"{key} has shape {tuple(data.shape)}; wanted {tuple(shape)}")
    if (whole is None) != (own.global_scale is None):
        raise ValueError(f"{key}_scale_2 is {'missing' if whole is None else 'given'}; wanted it for NVFP4 alone")
    try:
        scale = _unpadded(scale, own.shape, own.block).to(data.device)
        whole = whole.to(data.device) if isinstance(whole, Tensor) else whole
        return ScaledTensor(data, scale, own.block, global_scale=whole, length=own._stored.length)
    except (TypeError, ValueError) as error:
        hint = "; give padded or swizzled scales to unpad_scales first" if present.block == SCALINGS["mxfp8"] else ""
        raise ValueError(f"{key}_scale does not fit {block_name(present.block)} blocks: {error}{hint}") from error


def _unpadded(scale: Tensor, shape: torch.Size, block: Block) -> Tensor:
    """Swizzled scales can have the padded shape too. Then their padding does not lie where row-major ones have it."""
    rows, columns = grid = grid_shape(shape, block)
    if (
        block != SCALINGS["mxfp8"]
        or scale.shape[-2:] == grid
        or scale.shape != (round_up(rows, 128), round_up(columns, 4))
    ):
        return scale
    readings, blank = [], []
    for layout in ("padded_128x4", "tiled_128x4"):
        readings.append(as_bits(unpad_scales(scale.flatten(), grid, layout)))
        used = pad_scales(scale.new_ones(grid, dtype=torch.uint8), layout).flatten().bool()
        blank.append(scale.is_meta or len(as_bits(scale).flatten()[~used].unique()) == 1)
    if not (scale.is_meta or blank == [True, False] or torch.equal(*readings)):
        raise ValueError("its padding does not show whether it is 'padded_128x4' (row-major) or 'tiled_128x4'")
    return readings[0]
