"""The products and expert layers of a checkpoint, for `tune`."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gemm_backends._formats.blocks import RECIPES, SCALINGS, block_name
from gemm_backends._formats.encodings import WIDE_DTYPES
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._spec.errors import CheckpointError, printable
from gemm_backends._tools.bench.layers import LayerSize
from gemm_backends.checkpoint._dialects.scheme import Scheme, beside, is_layer
from gemm_backends.checkpoint._layers import by_names, left_wide
from gemm_backends.checkpoint._read import Checkpoint
from gemm_backends.checkpoint._source import sub_configs

ROWS = (1, 16, 256, 4096)
_EXPERT = re.compile(r"((?:.*\.)?(?:experts|block_sparse_moe(?=\.\w+put_linear)))\.(?:(\d+)\.)?(\w+)(?:\.weight)?")
_DOWN = ("down_proj", "w2", "output_linear")
# Siblings that a converted model runs as one GEMM.
_QKV = (("q_proj", "k_proj", "v_proj"), ("to_q", "to_k", "to_v"), ("wq", "wk", "wv"), ("query", "key", "value"))
_GATED = (("gate_proj", "up_proj"), ("w1", "w3"))
_TOP_K = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


class Job(NamedTuple):
    """A product as (m, n, k), or an expert layer."""

    size: tuple[int, int, int] | LayerSize
    recipe: str
    bias: bool
    gate: str | None = None  # an expert layer always has one
    groups: int | None = None
    follows_gate: bool = False  # the GEMM in front may quantise its input


def model_jobs(path: str | os.PathLike[str], rows: Sequence[int], recipes: Sequence[str] | None) -> list[Job]:
    """Of its quantised weights, by default in their own recipes, or else of those that `convert` would quantise."""
    found = Checkpoint(path).checked()
    jobs = [job for job in _jobs(found, rows, recipes) if min(job.size) > 0]
    if not jobs:
        raise CheckpointError(f"{found.source.path} has no linear or expert layer to tune")
    return list(dict.fromkeys(jobs))


def _jobs(found: Checkpoint, rows: Sequence[int], recipes: Sequence[str] | None) -> Iterator[Job]:
    stacks: dict[str, list[str]] = defaultdict(list)
    keys = dict.fromkeys(found.weights or _wide_weights(found))
    for key in keys:
        if expert := _EXPERT.fullmatch(key):
            stacks[expert[1]] += [key] * (expert[3] in _DOWN)
        elif len(found.entries[key].spec.shape) == 2:
            for name in recipes or _recipes(found, key):
                yield from (job for m in rows for job in _linear_jobs(found, key, keys, m, name))
        else:
            warnings.warn(f"tune passes over {printable(key)}, a stack that is not named as experts are", stacklevel=2)
    for layer, downs in stacks.items():
        if not downs:
            warnings.warn(
                f"tune passes over {printable(layer)}, which has no weight named one of {_DOWN}", stacklevel=2
            )
            continue
        key, (hidden, inner) = downs[0], _sides(found, downs[0])
        if _setting(found, ("hidden_size",)) == inner:  # stored as [K, N]
            hidden, inner = inner, hidden
        count = found.entries[key].spec.shape[0] if len(found.entries[key].spec.shape) > 2 else len(downs)
        has_bias = any(name in found.entries for name in (beside(key, "bias"), f"{key}_bias"))
        top_k, gate = _top_k(found, count), _gate(found)
        for name in recipes or _recipes(found, key):
            yield from (Job(LayerSize(m, top_k, count, hidden, inner), name, has_bias, gate) for m in rows)


def _linear_jobs(found: Checkpoint, key: str, keys: Collection[str], m: int, recipe: str) -> Iterator[Job]:
    """The layer alone, and if it is the first of siblings, their shared GEMM."""
    (n, k), has_bias = _sides(found, key), beside(key, "bias") in found.entries
    parent, dot, leaf = key.removesuffix(".weight").rpartition(".")
    yield Job((m, n, k), recipe, has_bias, follows_gate=leaf in _DOWN)
    for names in (*_QKV, *_GATED):
        siblings, gate = [f"{parent}{dot}{name}.weight" for name in names], _GATES.get(str(_activation(found)))
        if key != siblings[0] or recipe not in RECIPES or any(each not in keys for each in siblings):
            continue
        widths, depths = zip(*(_sides(found, each) for each in siblings), strict=True)
        if set(depths) == {k} and (names in _QKV or (gate and set(widths) == {n})):
            joined = "rowwise" if recipe == "tensorwise" else recipe  # each part keeps its own scale
            yield Job((m, sum(widths), k), joined, has_bias, gate if names in _GATED else None)


def _wide_weights(found: Checkpoint) -> list[str]:
    specs = {key: entry.spec for key, entry in found.plain.items() if entry.spec.dtype in WIDE_DTYPES}
    layout = by_names(specs, found.source.config.values)
    kept = left_wide(layout, (), ())
    stacked = [key for key, spec in specs.items() if len(spec.shape) == 3 and _EXPERT.fullmatch(key)]
    return [key for key in layout.places if key not in kept and is_layer(key)] + stacked


def _sides(found: Checkpoint, key: str) -> tuple[int, int]:
    *_, n, k = found.entries[key].spec.shape
    return (k, n) if key in found.weights and found.weights[key].scheme.transposed else (n, k)


def _recipes(found: Checkpoint, key: str) -> Iterable[str]:
    if key not in found.weights:
        return RECIPES
    scheme = found.weights[key].scheme
    if not (names := _named(scheme)):
        message = f"tune passes over weights in {block_name(scheme.block)} blocks, which are no recipe's"
        warnings.warn(message, stacklevel=2)
    return names


def _named(scheme: Scheme) -> list[str]:
    if name := scheme.four_bit:
        return [name] * (scheme.block == FOUR_BIT_FORMATS[name].block)
    return [name for name, (_, scaling) in RECIPES.items() if SCALINGS[scaling] == scheme.block]


def _setting(found: Checkpoint, names: Sequence[str]) -> Any:
    """Of the model, or else of its text model."""
    config = found.source.config.values
    parts = (config, *(part for path, part in sub_configs(config) if path[-1] != "vision_config"))
    return next((part[name] for part in parts for name in names if part.get(name) is not None), None)


def _top_k(found: Checkpoint, experts: int) -> int:
    top_k = _setting(found, _TOP_K)
    if type(top_k) is not int or not 1 <= top_k <= experts:
        raise CheckpointError(
            f"{found.source.path} has {experts} experts, and its config gives {top_k!r:.40} for how many a token "
            f"takes; wanted {_TOP_K[0]} from 1 to {experts}. Or name the layer's sizes with `moe`"
        )
    return top_k


def _activation(found: Checkpoint) -> Any:
    return _setting(found, ("hidden_act", "hidden_activation")) or "silu"


def _gate(found: Checkpoint) -> str:
    if _setting(found, ("model_type",)) == "gpt_oss":
        return "gpt_oss"
    name = _activation(found)
    if not isinstance(name, str) or name not in _GATES:
        raise CheckpointError(
            f"{found.source.path}: its experts' activation is {name!r:.40}; wanted one of {list(_GATES)}"
        )
    return _GATES[name]
