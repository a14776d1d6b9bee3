"""Tells a checkpoint's linear layers from its other matrices, by their names, since a file does not say."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from gemm_backends._encodings import WIDE_DTYPES
from gemm_backends.checkpoint._dialects.scheme import layer_of
from gemm_backends.checkpoint._read import Checkpoint

_TABLES = ("*embed*", "*emb", "wte", "wpe", "shared", "relative_attention_bias")
_HEADS = ("lm_head", "head", "classifier", "score")
_ROUTERS = ("gate", "shared_expert_gate", "router")  # and whatever is inside one
# Output layers that transformers ties to an embedding, and so leaves out of the file.
_TIED_HEADS = (
    *("lm_head", "proj_out", "output_projection", "vocab_projector", "embed_out", "generator_lm_head"),
    *("decoder", "lm_head.decoder", "cls.predictions.decoder", "predictions.decoder"),
)
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")  # whose layers are no `Linear`, and hold [K, N]


def linear_layers(found: Checkpoint, matrices: list[str], skip: Sequence[str]) -> list[str]:
    """The keys among `matrices` to quantise."""
    path, config = found.source.path, found.source.config.values
    if config.get("model_type") in _CONV1D_MODELS:
        raise ValueError(f"{path} is a {config['model_type']}, whose layers are not torch.nn.Linear")
    for pattern in skip:
        if not any(fnmatchcase(layer_of(key), pattern) for key in matrices):
            raise ValueError(f"--skip is {pattern!r}, which matches no layer; wanted a pattern such as '*.mlp.*'")
    vocabulary = config.get("vocab_size")
    if vocabulary in (config.get("hidden_size"), config.get("intermediate_size")):
        vocabulary = None

    def is_linear(key: str) -> bool:
        layer, (dtype, shape) = layer_of(key), found.plain[key].spec
        names = layer.rstrip(".0123456789").split(".")
        return (
            dtype in WIDE_DTYPES
            and shape[0] != vocabulary
            and not any(fnmatchcase(names[-1], name) for name in (*_TABLES, *_HEADS))
            and set(names).isdisjoint(_ROUTERS)
            and not any(fnmatchcase(layer, pattern) for pattern in skip)
        )

    if not (keys := list(filter(is_linear, matrices))):
        raise ValueError(f"{path} has no linear layer to quantise")
    return keys


def unlisted_layers(wide: list[str], quantised: list[str]) -> list[str]:
    """Wide layers that a model may have under names that its file lacks. A loader must not take them for FP8."""
    # transformers calls PhiMoE's routers by this name.
    routers = [name.replace(".block_sparse_moe.gate", ".mlp.router") for name in wide]
    # Loaders also match an ignored name against the start or the end of a layer's.
    heads = [
        head for head in _TIED_HEADS if not any(name.startswith(head) or name.endswith(head) for name in quantised)
    ]
    known = set(wide)
    return [name for name in (*routers, *heads) if name not in known]
