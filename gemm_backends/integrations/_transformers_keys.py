"""Where transformers' loader puts a checkpoint's keys, and what it can load as FP8."""

import copy
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

from gemm_backends._spec.errors import CheckpointError
from gemm_backends.checkpoint._dialects.scheme import layer_of
from gemm_backends.checkpoint._layers import Layout, Obstacle, Place
from gemm_backends.checkpoint._piece import Piece
from gemm_backends.checkpoint._safetensors import Entry, Spec
from gemm_backends.checkpoint._stored import Quantised, Stored
from gemm_backends.checkpoint._writers import WRITERS
from gemm_backends.integrations._layout import places_in
from gemm_backends.nn import Linear, QuantizedLinear

_EXPERT = re.compile(r"(.+)\.\d+\.\w+\.weight")
_REARRANGED = "transformers rearranges it as it loads"
_LOSES_SCALES = Obstacle("transformers parts it from its scales as it renames them", silent=True)


def build(config: Mapping[str, Any]) -> Any:
    """From transformers' own classes only: a checkpoint's code is never run."""
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    for name in config.get("architectures") or ():
        kind: Any = getattr(transformers, name, None)
        if transformers.PreTrainedModel in getattr(kind, "__mro__", ()):
            return kind._from_config(parsed, attn_implementation="eager")
    return transformers.AutoModel.from_config(parsed, attn_implementation="eager", trust_remote_code=False)


def _routes(model: Any, keys: Iterable[str], transforms: list[Any]) -> Iterator[tuple[str, str, Any, str | None]]:
    """Each key in the loader's order, its first parameter, and any converter with the pattern that it matched."""
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    own = {name: True for name, _ in tensors}
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if target not in own and key in own:
            target, pattern = key, None
        yield key, target, by_pattern.get(pattern), pattern


def targets(model: Any, stored: Stored, transforms: list[Any]) -> set[str]:
    """The parameters that a checkpoint's quantised weights go to."""
    found = set()
    for key, target, converter, _ in _routes(model, stored.entries, copy.deepcopy(transforms)):
        if key in stored.weights:
            first, *_ = patterns = converter.target_patterns if converter else [""]
            found |= {target.replace(first, pattern) for pattern in patterns}
    return found


def arranged(model: Any, stored: Stored) -> Stored:
    """Under the model's own names, stacked and split by the loader's converters."""
    result, gathered = Stored(stored.path, {}, notes=stored.notes), dict[str, Any]()
    entries = stored.entries

    def add(name: str, entry: Entry | Quantised) -> None:
        if other := result.plain.get(name) or result.weights.get(name):
            raise CheckpointError(f"{entry.where} and {other.where} both stand for {name}")
        (result.plain if isinstance(entry, Entry) else result.weights)[name] = entry  # type: ignore[assignment]

    for key, target, converter, pattern in _routes(model, entries, get_model_conversion_mapping(model)):
        if converter is None:
            add(target, entries[key])
        else:
            gathered.setdefault(target, (converter, []))[1].append((key, pattern))

    def converted(target: str) -> dict[str, Tensor]:
        converter, sources = copy.deepcopy(gathered[target][0]), gathered[target][1]
        for key, pattern in sources:
            converter.add_tensor(target, key, pattern, entries[key].load)
        try:
            made = converter.convert(target, model=model, config=model.config)
        except RuntimeError as error:
            raise stored.error(sources[0][0], f"and its like do not make up {target}: {error}") from None
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    for target, (converter, sources) in gathered.items():
        where = entries[sources[0][0]].where
        if (
            len(converter.target_patterns) == 1
            and "*" not in target
            and all(key in stored.weights for key, _ in sources)
        ):
            add(target, Quantised(where, lambda target=target: converted(target)[target]))  # type: ignore[misc]
            continue
        for name, tensor in converted(target).items():
            load = functools.partial(lambda held: held, tensor)
            spec = Spec(tensor.dtype, tuple(tensor.shape))
            add(name, Quantised(where, load) if isinstance(tensor, Piece) else Entry(where, spec, load))
    return result


def lay_out(model: Any, named: Layout) -> Layout:
    """Follows the keys as the loader renames, stacks and splits them. One with no place keeps that of its name."""
    own, modules = places_in(model), dict(model.named_modules(remove_duplicate=False))
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    # Those that shift names along act only once they have seen the first, which a list of wide layers may lack.
    ungrouped = [each for each in renamings if type(each).__name__ != "GroupWeightRename"]
    steps = {pattern: each.operations for each in converters for pattern in each.source_patterns}
    known = dict.fromkeys([*own, *(key + writer.scale_suffix for key in own for writer in WRITERS.values())], True)

    def loaded_as(key: str) -> tuple[str, str | None]:
        found: tuple[str, str | None] = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        return found

    def place_of(key: str) -> Place:
        target, pattern = loaded_as(key)
        if target not in own and key in own:  # it then takes the key as it is, and skips any dequantising
            return replace(own[key], obstacles=dict.fromkeys(WRITERS, _LOSES_SCALES))
        if target not in own:
            return named.places[key]
        place, kinds = replace(own[target], obstacles={}), [type(step) for step in steps.get(pattern, ())]
        stacks = kinds in ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate])
        place.stack = expert[1] if kinds and "experts" in place.module and (expert := _EXPERT.fullmatch(key)) else None
        if stacks and place.stack and place.module.endswith(".experts"):
            place = Place(place.module, stack=place.stack, joined=len(kinds) > 1)
        elif kinds:
            place.wide, place.obstacles = _REARRANGED, dict.fromkeys(WRITERS, Obstacle(_REARRANGED))
        elif not place.barred:
            for format, writer in WRITERS.items():
                if loaded_as(key + writer.scale_suffix)[0] != target + writer.scale_suffix:
                    place.obstacles[format] = _LOSES_SCALES
        if len(ungrouped) < len(renamings):
            alone = loading.rename_source_key(key, ungrouped, [], model.base_model_prefix, known)[0]
            place.mistaken_for = layer_of(alone) if alone != target else None
        if not place.barred and (obstacle := _unswapped(model, modules, place)):
            place.obstacles.setdefault("fp8", obstacle)
        return place

    swapped = [
        name for name, module in modules.items() if isinstance(module, torch.nn.Linear) or _is_stack(name, module)
    ]
    replaced = {
        method.value: Obstacle(f"transformers replaces {name} with layers that the file lacks")
        for name in {type(module).__name__ for module in modules.values()}
        for method in MODULES_TO_PATCH_FOR_QUANTIZATION.get(name, {}).get("quantization_methods", ())
    }
    if any(name.endswith(".experts") and not _is_stack(name, module) for name, module in modules.items()):
        replaced["fp8"] = Obstacle("on a GPU, transformers' fp8 loader cannot hold this model's experts")
    places = {key: place_of(key) for key in sorted(named.places, key=loading.dot_natural_key)}  # the loader's order
    owners = {id(getattr(module, "config", None)): name for name, module in reversed(modules.items())}  # the outermost
    parts = {path: owners[id(part)] for path, part in configs_in(model.config) if path and id(part) in owners}
    return replace(named, places=places, model=type(model).__name__, modules=swapped, obstacles=replaced, parts=parts)


def configs_in(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """`config` and those of its sub-models, each after the keys that lead to it."""
    yield path, config
    for key, part in vars(config).items():
        if isinstance(part, transformers.PreTrainedConfig):
            yield from configs_in(part, (*path, key))


def _is_stack(name: str, module: torch.nn.Module) -> bool:
    return name.endswith(".experts") and not any(isinstance(each, torch.nn.Linear) for each in module.modules())


def _unswapped(model: Any, modules: Mapping[str, Any], place: Place) -> Obstacle | None:
    """On a GPU the fp8 loader swaps in a layer of its own, which holds the bare codes as its `weight`."""
    layer = modules[place.module]
    if not should_convert_module(place.module, list(model._keep_in_fp32_modules or ())):
        return Obstacle("on a GPU, transformers' fp8 loader keeps it in float32", silent=True)
    built = vars(layer).get("_plain_class", type(layer))
    if not place.stack and built not in (torch.nn.Linear, Linear, QuantizedLinear):
        return Obstacle(f"on a GPU, transformers' fp8 loader does not replace a {built.__name__}", silent=True)
    parent, _, leaf = place.module.rpartition(".")
    kind: Any = type(modules[parent])
    if leaf in _weights_read(kind):
        return Obstacle(f"{kind.__name__} reads its weight, and in fp8 on a GPU would get the codes")
    return None


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """The children whose weights' values or types a class's methods use."""
    methods = (each for name, each in vars(kind).items() if inspect.isfunction(each) and "init" not in name)
    try:
        source = "".join(map(inspect.getsource, methods))
    except OSError:
        return frozenset()
    return frozenset(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:device|shape|size))", source))
