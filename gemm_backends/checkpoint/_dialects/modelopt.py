"""NVIDIA's Model Optimizer."""

from dataclasses import replace

from gemm_backends._blocks import SCALINGS
from gemm_backends.checkpoint._dialects.scheme import Dialect, Scheme, is_layer
from gemm_backends.checkpoint._json import Fields
from gemm_backends.checkpoint._source import Source

_ALGORITHMS = {
    "FP8": Scheme(SCALINGS["tensorwise"]),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(SCALINGS["rowwise"], dynamic=True),
    "FP8_PB": Scheme(SCALINGS["128x128"]),
    "FP8_PB_WO": Scheme(SCALINGS["128x128"], weight_only=True),
    "MXFP8": Scheme(SCALINGS["mxfp8"], dynamic=True),
}
_TRANSPOSED_EXPERTS = ("llama4", "llama4_text", "gpt_oss")


def read(settings: Fields, source: Source) -> Dialect:
    if settings.get("quant_algo", str).upper() == "MIXED_PRECISION":
        layers = settings.part("quantized_layers")
        schemes = {name: _scheme(layers.part(name)) for name in layers.values}
    else:
        schemes = {"": _scheme(settings)}
    transposes = source.config.values.get("model_type") in _TRANSPOSED_EXPERTS

    def scheme_of(key: str) -> Scheme | None:
        owner = key
        while owner and owner not in schemes:
            owner = owner.rpartition(".")[0]
        return replace(schemes[owner], transposed=transposes and not is_layer(key)) if owner in schemes else None

    return Dialect("modelopt", scheme_of)


def _scheme(settings: Fields) -> Scheme:
    if (scheme := _ALGORITHMS.get(settings.get("quant_algo", str).upper())) is None:
        raise settings.wrong("quant_algo", f"one of {list(_ALGORITHMS)}")
    return scheme
