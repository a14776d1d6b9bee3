"""`save`: writes a converted model as a checkpoint, and the part of that work which hosts' own saving shares."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gemm_backends._formats.blocks import SCALINGS, Scaling, four_bit_format, parse_block
from gemm_backends._formats.encodings import E2M1, WIDE_DTYPES, as_bits, dtype_name
from gemm_backends._formats.format import ALL_RECIPES, FOUR_BIT_FORMATS
from gemm_backends._formats.tensor import ScaledTensor, format_of, parts_of, with_parts
from gemm_backends._spec.spelling import user_path
from gemm_backends.checkpoint import _loaders, _recode, _safetensors
from gemm_backends.checkpoint._conversion import FORMATS, WIDE_FORMATS, Step
from gemm_backends.checkpoint._destination import Destination
from gemm_backends.checkpoint._dialects import own
from gemm_backends.checkpoint._dialects.scheme import beside, layer_of
from gemm_backends.checkpoint._layers import Layout, by_names
from gemm_backends.checkpoint._locate import DIFFUSERS, TRANSFORMERS
from gemm_backends.checkpoint._piece import WIDENED_FROM_STATIC, Piece, coarsest
from gemm_backends.checkpoint._safetensors import Spec
from gemm_backends.checkpoint._source import ACTIVATIONS, CONFIG, CONFIG_KEYS, split_config, sub_configs
from gemm_backends.checkpoint._stored import AS_VALUES
from gemm_backends.checkpoint._write import _shards, file_names
from gemm_backends.checkpoint._writers import MXFP8, WRITERS, Kind, measured
from gemm_backends.nn import QuantizedWeight, _hosted, _hosts
from gemm_backends.nn._checks import check_model
from gemm_backends.nn._holder import WeightHolder, quantised, weight_format
from gemm_backends.nn._state import SUFFIXES, Codes, Settings, bound_entry, plain

Parts = dict[tuple[str, ...], dict[str, Any]]  # each `quantization_config`, by the keys that lead to its config


class Contents(NamedTuple):
    """A model as its host stores it."""

    tensors: dict[str, Tensor]  # in which each quantised weight is a `Piece`
    config: dict[str, Any]
    lay_out: Callable[[Mapping[str, Spec], Mapping[str, Any]], Layout] = by_names
    files: Mapping[str, str] = {}  # the texts of the others, by name


def save(
    model: Module,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    allow_lossy: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a model that has quantised layers to the folder `path`, whole or not at all.

    The options and the files are those of `gemm-backends convert`. No weight is rounded again, but by "bf16".
    """
    check_model(model)
    if format is not None and format not in FORMATS:
        raise ValueError(f"format is {format!r}; wanted None or one of {list(FORMATS)}")
    if not _hosts.has_quantised_layers(model):
        raise ValueError("model has no quantised layer; wanted gemm_backends.nn.convert(..., inference=True) first")
    if adapted := next((name for name, each in model.named_modules() if hasattr(each, "adapter_layer_names")), None):
        raise ValueError(f"{adapted} has an adapter; wanted it merged or unloaded, and saved by its own library")
    host = _hosts.integration_of(model)
    contents = host.contents(model, model.state_dict()) if host else Contents(as_pieces(model, model.state_dict()), {})
    config, settings = split_config(contents.config)[0], Parts()
    if format in WIDE_FORMATS:
        tensors = {
            key: _widened(key, each, WIDE_FORMATS[format], allow_lossy) for key, each in contents.tensors.items()
        }
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype_name(WIDE_FORMATS[format]))
    else:
        tensors, settings = encode(contents, format, allow_lossy)
        parts = {(): config, **dict(sub_configs(config))}
        for part, own_settings in settings.items():
            parts[part][CONFIG_KEYS[0]] = own_settings
    _write(Path(os.path.realpath(user_path(path))), tensors, config, contents.files, overwrite)
    if host:
        host.keep_settings(model, settings)


def as_pieces(model: Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state dict of `model`, with one `Piece` for each quantised weight, as the layer's host would hold it."""
    state, notes = {key: _fetched(model, key, entry) for key, entry in state.items()}, dict[str, str]()
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}.".removeprefix(".")
        if not isinstance(layer, WeightHolder):
            continue
        for leaf, weight in layer._weights().items():
            key = prefix + leaf
            if (entry := state.get(key)) is None:
                continue
            if entry.dtype in (*WIDE_DTYPES, torch.float64):
                if isinstance(entry, Codes) or f"{key}_scale" in state:
                    raise ValueError(f"{key} holds FP8 codes cast to {entry.dtype}; cast the model, not its state_dict")
                continue
            if (scale := plain(state.pop(f"{key}_scale", None))) is None:
                raise ValueError(f"{key} has no {leaf}_scale")
            whole, length = plain(state.pop(f"{key}_scale_2", None)), weight.scaled._stored.length
            state.pop(f"{key}_length", None)
            scaled = ScaledTensor(plain(entry), scale, weight.block, global_scale=whole, length=length)
            static = state.get(f"{prefix}input_scale")
            if not isinstance(layer, torch.nn.Linear):  # whose rows may be copied, for which a GPU may have no room
                how, bias = _hosted.known(layer), f"{key}_bias"
                scaled = coarsest(_hosted.as_hosted(leaf, scaled.to("cpu"), how))
                if bias in state:
                    state[bias] = _hosted.hosted_bias(f"{leaf}_bias", state[bias], how)
            settings = layer._settings()._replace(input_scale=None if static is None else float(static))
            state[key] = Piece.of(scaled, torch.float32, settings, key, notes)
        for setting in layer._SETTINGS:
            state.pop(prefix + setting, None)
    if keys := _hosts.codes_in(state):
        raise ValueError(
            f"{keys[0]} holds FP8 codes, which would be loaded as values; save the converted model that this "
            "state_dict is from"
        )
    return {key: each if isinstance(each, Piece) else plain(each) for key, each in state.items()}


def _fetched(model: Module, key: str, entry: Any) -> Any:
    """From wherever accelerate has offloaded it."""
    if not (isinstance(entry, Tensor) and entry.is_meta):
        return entry
    name = key
    while name:
        name = name.rpartition(".")[0]
        module, local = model.get_submodule(name), key.removeprefix(f"{name}.")
        for part, end in SUFFIXES.items():
            found = _hosts.offloaded(module, local.removesuffix(end)) if local.endswith(end) else None
            if isinstance(found, QuantizedWeight):  # which PEFT's merging leaves in place of its parts
                return parts_of(found.scaled)[part]
            if found is not None and not end:
                return found
    raise ValueError(f"{key} is on the meta device")


def encode(contents: Contents, format: str | None, allow_lossy: bool) -> tuple[dict[str, Tensor], Parts]:
    """The tensors to be written, and their settings.

    With no `format`, a linear layer that transformers cannot load as FP8 goes as its float32 values. Experts would be
    too large for that, so they put the whole model into our own dialect.
    """
    tensors = dict(contents.tensors)
    pieces = {key: each for key, each in tensors.items() if isinstance(each, Piece)}
    specs = {
        key: Spec(_recode.E4M3 if key in pieces else each.dtype, tuple(each.shape))
        for key, each in tensors.items()
        if isinstance(each, Tensor)
    }
    layout = contents.lay_out(specs, contents.config)
    kinds = {key: kind for key, piece in pieces.items() if (kind := _kind(piece))}
    format, left = _format(format, pieces, kinds, layout)
    # Those that the host's own rearranging has already turned into values.
    notes = next((piece.notes for piece in pieces.values()), {})
    if not allow_lossy and (widened := [key for key, note in notes.items() if note == WIDENED_FROM_STATIC]):
        raise ValueError(f"the folder cannot hold the inputs' scale or bound of {widened[0]}; wanted allow_lossy=True")
    if experts := [key for key in left if pieces[key].ndim > 2 or layout.places[key].stack]:
        if layout.host == "transformers":
            warnings.warn(
                f"transformers cannot load {layer_of(experts[0])} as FP8 ({left[experts[0]]}), so only "
                "gemm_backends.integrations.transformers.from_pretrained loads this folder",
                stacklevel=4,
            )
        return _in_our_dialect(tensors, pieces, contents.config)

    kinds, recipes = {key: kind for key, kind in kinds.items() if key not in left}, {}
    for key, piece in pieces.items():
        _, static, bound = piece.settings
        lost = "input_scale" if key in left and static is not None else bound and "input_scale_ub"
        if lost and not allow_lossy:
            raise ValueError(
                f"the folder cannot hold {beside(piece.origin, lost)} for transformers; wanted allow_lossy=True"
            )
        if key in left:
            tensors[key] = _recode.dequantised(piece.scaled, torch.float32)
            recipes[key] = _recipe_that_restores(piece.scaled, tensors[key])
            continue
        exact = _recode.exactly(piece.scaled, kinds[key].form)
        assert exact is not None  # or it would have no kind
        exact = with_parts(exact, parts_of(exact) | {"scale": exact.scale.clone()})  # which two halves may share
        del tensors[key]  # four-bit codes go under another name
        tensors |= WRITERS[format].tensors(
            key,
            exact,
            None if static is None else torch.tensor(static, dtype=torch.float32),
            kinds[key].activations == "nvfp4",
        )
    if count := len(left) + len(notes):
        warnings.warn(f"transformers cannot load {count} weights as FP8, so they go as float32", stacklevel=4)
    if not kinds:
        return tensors, {}
    parts = _loaders.settings_by_part(format, kinds, layout, contents.config)
    # A dialect's own word for wide activations covers only its quantised weights.
    modes = {key: piece.settings.activations for key, piece in pieces.items()}
    implied = {key: "none" if kind.activations == "wide" else "auto" for key, kind in kinds.items()}
    named = {key: mode for key, mode in modes.items() if mode != implied.get(key, "auto")}
    extra = {ACTIVATIONS: named, AS_VALUES: {key: recipe for key, recipe in recipes.items() if recipe}}
    parts[()] |= {name: values for name, values in extra.items() if values}
    return tensors, parts


def _format(
    format: str | None, pieces: Mapping[str, Piece], kinds: Mapping[str, Kind], layout: Layout
) -> tuple[str, dict[str, str]]:
    """With the weights that cannot go in it, and why."""
    unheld = {key: "no dialect holds it exactly" for key in pieces if key not in kinds}
    # fp8 cannot say how inputs are scaled, beyond static or measured.
    usual = all(
        each.settings.activations == "auto" or each.settings.input_scale is not None for each in pieces.values()
    )
    if format is None:
        if not kinds:
            return "fp8", unheld
        formats = [name for name, writer in WRITERS.items() if not writer.refusal(kinds) and (usual or name != "fp8")]
        format, obstacles = _loaders.best_format(formats, kinds, layout)
        return format, unheld | {key: obstacle.cause for key, obstacle in obstacles.items()}
    if unheld or not kinds:
        raise ValueError(f"format is {format!r}, which cannot hold {min(unheld, default='these')} exactly; wanted None")
    if format == "mxfp8" and (other := next((key for key, kind in kinds.items() if kind.form != MXFP8), None)):
        raise ValueError(f"format is 'mxfp8' but {other} is not MXFP8; wanted another")
    format = "fp8" if format == "mxfp8" else format
    if refusal := WRITERS[format].refusal(kinds):
        raise ValueError(refusal.replace("--format ", "format="))
    if format == "fp8" and any(kind.activations == "wide" for kind in kinds.values()):
        raise ValueError("format is 'fp8', which cannot say that activations stay wide; wanted compressed-tensors")
    if obstacles := _loaders.obstacles(format, kinds, layout):
        key, obstacle = next(iter(obstacles.items()))
        trouble = f"{layer_of(key)} as FP8 in {format}: {obstacle.cause}"
        if all(obstacle.silent or layout.places[key].barred for key, obstacle in obstacles.items()):
            raise ValueError(f"transformers would misread {trouble}; wanted no format, or another")
        warnings.warn(f"transformers cannot load {trouble}", stacklevel=4)
    return format, {}


def _kind(piece: Piece) -> Kind | None:
    """None if no dialect holds the weight exactly."""
    weight, (activations, static, _) = piece.scaled, piece.settings
    given = format_of(weight)
    if given.dtype == E2M1:
        return _four_bit_kind(weight, activations, static)
    if four_bit_format(activations):  # which no dialect has beside an FP8 weight
        return None if static is not None else _kind(Piece.of(weight, piece.dtype, Settings("auto", None), "", {}))
    form = given if given == MXFP8 else given._replace(scale_dtype=torch.float32)
    if static is not None or activations == "none":
        kind = Kind(form, "wide" if activations == "none" else "static")
    else:
        block = weight.block if activations == "auto" else parse_block("activations", activations)
        named = activations != "auto" and block == SCALINGS["tensorwise"]
        kind = Kind(form, block if named else measured(block, weight.shape[-1]))
    held = not WRITERS["compressed-tensors"].refusal({"": kind})  # which has the most
    return kind if held and weight.dtype == _recode.E4M3 else None


def _four_bit_kind(weight: ScaledTensor, activations: Scaling, static: float | None) -> Kind | None:
    """Other readers keep the activations wide, unless they are static or MXFP4."""
    form, whole = format_of(weight), weight.global_scale
    if form not in FOUR_BIT_FORMATS.values() or weight.shape[-1] % 2:
        return None
    if whole is not None and not ((whole == whole[..., :1, :]) & whole.reciprocal().isfinite()).all():
        return None
    if static is not None:
        return Kind(form, "nvfp4" if activations == "nvfp4" else "static")
    return Kind(form, "mxfp4" if activations == "mxfp4" else "wide")


def _recipe_that_restores(weight: ScaledTensor, values: Tensor) -> str | None:
    recipe = next((name for name in ALL_RECIPES if weight_format(name) == format_of(weight)), None)
    again = recipe and quantised(values, recipe).dequantize()
    return recipe if isinstance(again, Tensor) and torch.equal(again, values) else None


def _in_our_dialect(
    tensors: dict[str, Tensor], pieces: Mapping[str, Piece], config: Mapping[str, Any]
) -> tuple[dict[str, Tensor], Parts]:
    for key, piece in pieces.items():
        data, (_, static, bound) = piece.scaled.data, piece.settings
        if data.dtype == E2M1 and piece.scaled.shape.numel() != 2 * data.numel():
            raise ValueError(f"{key} has shape {tuple(piece.shape)}; wanted an even K, since a file counts whole bytes")
        tensors[key] = as_bits(data).contiguous().view(torch.uint8 if data.dtype == E2M1 else data.dtype)
        tensors[f"{key}_scale"] = as_bits(piece.scaled.scale).clone(memory_format=torch.contiguous_format)
        if (whole := piece.scaled.global_scale) is not None:
            tensors[f"{key}_scale"] = tensors[f"{key}_scale"].view(piece.scaled.scale.dtype)
            tensors[f"{key}_scale_2"] = whole.clone(memory_format=torch.contiguous_format)
        if static is not None:
            tensors[beside(key, "input_scale")] = torch.tensor(static, dtype=torch.float32)
        if bound is not None:
            tensors[beside(key, "input_scale_ub")] = plain(bound_entry(bound))
    settings = own.settings({key: format_of(piece.scaled) for key, piece in pieces.items()})
    if named := {key: each.settings.activations for key, each in pieces.items() if each.settings.activations != "auto"}:
        settings[ACTIVATIONS] = named
    return tensors, {path: own.REFUSAL for path, _ in sub_configs(config)} | {(): settings}


def _widened(key: str, tensor: Tensor, dtype: torch.dtype, allow_lossy: bool) -> Tensor:
    if not isinstance(tensor, Piece):
        return tensor
    values = _recode.dequantised(weight := tensor.scaled.to("cpu"), dtype)
    if not allow_lossy and (error := _recode.relative_error(values, weight)):
        raise ValueError(f"{key} would be rounded again, by {error:.2%}; wanted allow_lossy=True, or format='float32'")
    return values


def _write(
    folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], files: Mapping[str, str], overwrite: bool
) -> None:
    def step(key: str, tensor: Tensor) -> Step:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{key} has type {type(tensor).__name__}, which safetensors cannot hold; wanted a tensor")
        return Step({key: Spec(tensor.dtype, tuple(tensor.shape))}, lambda: {key: tensor.detach().cpu()})

    shards = _shards([step(key, tensor) for key, tensor in tensors.items()])
    names, index = file_names(DIFFUSERS if "_diffusers_version" in config else TRANSFORMERS, "", len(shards))
    texts = {**files, CONFIG: json.dumps(config, indent=2) + "\n"}
    if index:
        places = {key: name for name, shard in zip(names, shards, strict=True) for step in shard for key in step.specs}
        total = sum(step.bytes for shard in shards for step in shard)
        texts[index] = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2) + "\n"
    destination = Destination(folder, list(map(Path, (*files, CONFIG, *names, *filter(None, [index])))), overwrite)
    with destination.draft(0o777) as draft:
        for name in (*(f"{name}.part" for name in names), *texts):
            (draft / name).touch(destination.mode(Path(name.removesuffix(".part")), 0o666))
        for name, shard in zip(names, shards, strict=True):
            specs = {key: spec for step in shard for key, spec in step.specs.items()}
            written = (item for step in shard for item in step.run().items())
            _safetensors.write(draft / f"{name}.part", specs, {"format": "pt"}, written)
        # Until these last lines, no loader would take the draft for a model.
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
        for name in names:
            (draft / f"{name}.part").rename(draft / name)
