"""FP8 layers that stand in for `torch.nn.Linear`, and `convert`, which puts them into a model."""

from gemm_backends.nn import functional
from gemm_backends.nn._convert import Conversion, convert, explain
from gemm_backends.nn._dequantize import dequantize
from gemm_backends.nn._experts import Experts
from gemm_backends.nn._fusion import unfuse
from gemm_backends.nn._linear import Linear
from gemm_backends.nn._quantized import QuantizedLinear
from gemm_backends.nn._quantized_experts import QuantizedExperts
from gemm_backends.nn._weight import QuantizedWeight

__all__ = [
    "Conversion",
    "Experts",
    "Linear",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedWeight",
    "convert",
    "dequantize",
    "explain",
    "functional",
    "unfuse",
]
