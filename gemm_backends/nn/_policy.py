"""Which linear layers stay wide unless they are named: one policy for models and for checkpoint files."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module

from gemm_backends.nn._hosted import holds_experts

HEAD, ROUTER, EMBEDDER = "it is an output head", "it is an expert router", "it is an embedder"

_HEADS = re.compile(r"(\w+_)?lm_heads?|head|(\w+_)?classifier|score|qa_outputs|seq_relationship|embed_out|unembed\w*")
_ROUTERS = re.compile(r"(\w+_)?router(_\w+)?|\w*expert_gate")
EMBEDDERS = re.compile(r"\w*embed\w*|\w*emb", re.IGNORECASE)
_BLOCK = re.compile(r"^(.*\.)?\d+\.(?=\D)")  # as "model.layers.3."
_FALCON = "transformers.models.falcon.modeling_falcon.FalconLinear"
_NUMBERED = re.compile(r"(^|\.)\d+(\.|$)")


def roles(layers: Mapping[str, Sequence[int]], names: Iterable[str], vocabularies: Collection[int]) -> dict[str, str]:
    """Why each of `layers`, given in order with its [N, K], stays wide. `names` has all modules or tensors."""
    mixtures = {parent for name in names for parent, part in _steps(name) if "expert" in part}
    found = {}
    for name, (n, k) in layers.items():
        # What holds numbered blocks is a model of its own, whatever it is called.
        local = _BLOCK.sub("", name)
        steps = _steps(name)[-1 - local.count(".") :]
        # An MLP's gate has the same name, and widens.
        gates = (parent in mixtures or (n < k and name.endswith("gate")) for parent, part in steps if part == "gate")
        if any(gates) or any(_ROUTERS.fullmatch(part) for _, part in steps):
            found[name] = ROUTER
        elif any(_HEADS.fullmatch(part) for part in (leaf_of(name), *(part for _, part in steps[-2:]))):
            found[name] = HEAD
        elif any(EMBEDDERS.fullmatch(part) for _, part in steps):
            found[name] = EMBEDDER
    # With no head by name, it is the last layer that gives a score for each token.
    if not any(_HEADS.fullmatch(leaf_of(name)) for name in layers):
        last = next(reversed(list(layers)), None)
        scoring = [name for name, (n, k) in layers.items() if n in vocabularies and n != k]
        found |= dict.fromkeys([name for name in scoring if name == last or not _NUMBERED.search(name)][-1:], HEAD)
    return found


def is_plain_linear(kind: type) -> bool:
    """Whether the class does what `torch.nn.Linear` does, and no more. Falcon's only adds the bias in a second step."""
    return kind is torch.nn.Linear or f"{kind.__module__}.{kind.__name__}" == _FALCON


def linear_layers(model: Module) -> dict[str, Any]:
    """Under each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, torch.nn.Linear)}


def convertible_layers(model: Module) -> dict[str, Any]:
    """Linear layers and stacks of experts, under each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, torch.nn.Linear) or holds_experts(layer)}


def roles_in(model: Module) -> dict[str, str]:
    """`roles` for a model's linear layers, with what its host says of them."""
    modules, layers = dict(model.named_modules(remove_duplicate=False)), linear_layers(model)
    tables = [module.num_embeddings for module in modules.values() if isinstance(module, torch.nn.Embedding)]
    shapes = {name: (layer.out_features, layer.in_features) for name, layer in layers.items()}
    found = roles(shapes, modules, sorted(tables)[-1:])
    heads = set(map(_head_of, modules.values()))
    found |= {name: HEAD for name, layer in layers.items() if layer in heads}
    for owner, module in modules.items():
        for part in getattr(type(module), "adapter_layer_names", ()):  # as peft's layers list them
            held = getattr(module, part, None)
            inside = held.named_modules(prefix=f"{owner}.{part}".lstrip(".")) if isinstance(held, Module) else ()
            found |= {name: "it belongs to an adapter" for name, _ in inside if name in layers}
        for kept in _kept_in_float32(module):
            for name in (name for name in layers if not owner or name.startswith(f"{owner}.")):
                if fnmatchcase(f".{name.removeprefix(owner)}.weight.", f"*.{kept}.*"):
                    found.setdefault(name, "its model keeps it in float32")
    return found


def leaf_of(name: str) -> str:
    """The last part of a name that is no index."""
    return re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]


def matching(option: str, patterns: Iterable[str], names: Collection[str], what: str = "linear layer") -> set[str]:
    """The names that any pattern matches. A pattern that matches none is a mistake."""
    found = set()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(name, pattern)}) and pattern != "*":
            raise ValueError(f"{option} is {pattern!r}, which matches no {what}; wanted a pattern such as '*.mlp.*'")
        found |= matches
    return found


def _steps(name: str) -> list[tuple[str, str]]:
    """Each part of a name, after its parent's name."""
    parts = name.split(".")
    return [(".".join(parts[:index]), part) for index, part in enumerate(parts)]


def _kept_in_float32(module: Module) -> list[str]:
    """transformers, which has both lists, goes by the first only in float16."""
    usual, strict = (getattr(module, f"_keep_in_fp32_modules{end}", None) or () for end in ("", "_strict"))
    if usual and hasattr(module, "_keep_in_fp32_modules_strict"):
        usual = usual if any(each.dtype == torch.float16 for each in module.parameters()) else ()
    return [*usual, *strict]


def _head_of(module: Any) -> object:
    try:
        return module.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
