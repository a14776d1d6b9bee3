"""compressed-tensors, as llm-compressor writes it."""

import re

from gemm_backends._blocks import SCALINGS, Block
from gemm_backends.checkpoint._dialects.scheme import Dialect, Scheme, layer_of
from gemm_backends.checkpoint._json import Fields
from gemm_backends.checkpoint._source import Source

_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision")


def read(settings: Fields, source: Source) -> Dialect:
    if settings.part("transform_config"):
        raise settings.wrong("transform_config", "none, since the weights are right only with the transforms")
    groups = settings.part("config_groups")
    names: dict[str, Scheme] = {}
    patterns: list[tuple[re.Pattern[str], Scheme]] = []
    for group in map(groups.part, groups.values):
        if not group.part("weights"):
            continue
        settings.choice("format", _FORMATS)
        scheme = _scheme(group.part("weights"), group.part("input_activations"))
        for target in map(str, group.get("targets", list)):
            try:
                if target.startswith("re:"):
                    patterns.append((re.compile(target.removeprefix("re:")), scheme))
                else:
                    names[target] = scheme
            except re.error as error:
                raise group.wrong("targets", f"valid patterns ({error})") from error
    schemes = {*names.values(), *(scheme for _, scheme in patterns)}
    # The other targets are classes, which a checkpoint does not record.
    by_class = next(iter(schemes)) if len(schemes) == 1 else names.get("Linear")

    def scheme_of(key: str) -> Scheme | None:
        layer = layer_of(key)
        return names.get(layer) or next((scheme for pattern, scheme in patterns if pattern.match(layer)), by_class)

    return Dialect("compressed-tensors", scheme_of)


def _scheme(weights: Fields, inputs: Fields) -> Scheme:
    for arguments in filter(None, (weights, inputs)):
        arguments.choice("type", ("float",))
        arguments.choice("num_bits", (8,))
        arguments.choice("symmetric", (True,), True)
    return Scheme(_block(weights), weight_only=not inputs, dynamic=inputs.get("dynamic", bool, False))


def _block(weights: Fields) -> Block:
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "group":
        return 1, weights.size("group_size")
    if strategy == "block":
        rows, columns = weights.sizes("block_structure", 2)
        return rows, columns
    return SCALINGS["tensorwise" if strategy == "tensor" else "rowwise"]
