"""The dialects that we write: how each names and shapes a layer's scales, and its `quantization_config`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from gemm_backends._blocks import SCALINGS, WHOLE, block_name, paired_block
from gemm_backends._encodings import E8M0
from gemm_backends.checkpoint._dialects.scheme import layer_of
from gemm_backends.checkpoint._recode import Form

MXFP8 = Form(SCALINGS["mxfp8"], E8M0)


class Kind(NamedTuple):
    form: Form
    activations: Literal["wide", "dynamic", "static", "ragged"]  # the last is dynamic, with a short last block


class Writer(NamedTuple):
    scale_suffix: str
    input_scale: str
    single: tuple[int, ...]  # the shape of a lone scale
    settings: Callable[[Mapping[str, Kind], list[str]], dict[str, Any]]  # from the weights, and the layers left wide


def _fp8(weights: Mapping[str, Kind], ignored: list[str]) -> dict[str, Any]:
    kinds = {(kind.form, kind.activations == "static"): key for key, kind in weights.items()}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise ValueError(f"{first} and {second} differ in scheme, and fp8 has one; wanted --format compressed-tensors")
    (form, static), key = kinds.popitem()
    if WHOLE in form.block and form.block != SCALINGS["tensorwise"]:
        raise ValueError(
            f"{key} has {block_name(form.block)} scales, and fp8 has none; wanted --format compressed-tensors"
        )
    return {
        "quant_method": "mxfp8" if form == MXFP8 else "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if static else "dynamic",
        "weight_block_size": None if WHOLE in form.block else form.block,
        **({"scale_fmt": "ue8m0"} if form == MXFP8 else {}),
        "modules_to_not_convert": ignored,
    }


def _compressed_tensors(weights: Mapping[str, Kind], ignored: list[str]) -> dict[str, Any]:
    layers = defaultdict(list)
    for key, kind in weights.items():
        if kind.form.block[0] == WHOLE != kind.form.block[1] or kind.form.block[0] > 1 > kind.form.block[1]:
            raise ValueError(f"{key} has {block_name(kind.form.block)} scales, which no format has; wanted a --recipe")
        layers[kind].append(layer_of(key))
    groups = [
        {
            "targets": names if len(layers) > 1 else ["Linear"],
            "format": "mxfp8-quantized" if form == MXFP8 else "float-quantized",
            "weights": _arguments(form, dynamic=False),
            "input_activations": {
                "wide": None,
                "static": _arguments(Form(SCALINGS["tensorwise"], torch.float32), dynamic=False),
                "dynamic": _arguments(Form(paired_block(form.block), form.scale_dtype), dynamic=True),
                # It cannot cut an input into blocks with a short one.
                "ragged": _arguments(Form(SCALINGS["rowwise"], torch.float32), dynamic=True),
            }[activations],
        }
        for (form, activations), names in layers.items()
    ]
    formats = {str(group["format"]) for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
    }


def _arguments(form: Form, dynamic: bool) -> dict[str, Any]:
    rows, columns = form.block
    found: dict[str, Any] = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": dynamic}
    if columns == WHOLE:
        return found | {"strategy": "tensor" if rows == WHOLE else "token" if dynamic else "channel"}
    if rows > 1:
        return found | {"strategy": "block", "block_structure": form.block}
    return (
        found | {"strategy": "group", "group_size": columns} | ({"scale_dtype": "torch.uint8"} if form == MXFP8 else {})
    )


WRITERS = {
    "fp8": Writer("_scale_inv", "activation_scale", (), _fp8),
    "compressed-tensors": Writer("_scale", "input_scale", (1,), _compressed_tensors),
}
