"""FP8 and MXFP8 matrix products in any scaling recipe and at any shape, behind one call."""

import pkgutil

# In a checkout that shadows an installed copy, this still finds the installed native module.
__path__ = pkgutil.extend_path(__path__, __name__)

from gemm_backends import checkpoint, nn
from gemm_backends._engine.registry import available_backends, register_backend
from gemm_backends._formats.cat import cat, stack
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._ops.explain import explain, explain_grouped_matmul, explain_linear, explain_matmul
from gemm_backends._ops.grouped import grouped_matmul
from gemm_backends._ops.linear import linear
from gemm_backends._ops.matmul import matmul
from gemm_backends._ops.moe import explain_moe, moe
from gemm_backends._ops.prepare import prepare
from gemm_backends._ops.quantize import quantize
from gemm_backends._ops.scaled_mm import scaled_mm
from gemm_backends._ops.scales import pad_scales, unpad_scales
from gemm_backends._spec.errors import CheckpointError, LimitsError, UnsupportedError
from gemm_backends._spec.plan import Plan
from gemm_backends._tools.tune import tune
from gemm_backends.nn._warmup import warmup

__all__ = [
    "CheckpointError",
    "LimitsError",
    "Plan",
    "ScaledTensor",
    "UnsupportedError",
    "available_backends",
    "cat",
    "checkpoint",
    "explain",
    "explain_grouped_matmul",
    "explain_linear",
    "explain_matmul",
    "explain_moe",
    "grouped_matmul",
    "linear",
    "matmul",
    "moe",
    "nn",
    "pad_scales",
    "prepare",
    "quantize",
    "register_backend",
    "scaled_mm",
    "stack",
    "tune",
    "unpad_scales",
    "warmup",
]
