"""The gate functions with their derivatives, and the elementwise kernels of a gated MLP's training step."""

import math

import triton
import triton.language as tl

from gemm_backends._casts.grid import span
from gemm_backends._runtime.triton_jit import jit_kernel
from gemm_backends._spec.problem import GPT_OSS_LIMIT, GPT_OSS_SLOPE

_LIMIT, _SLOPE = tl.constexpr(GPT_OSS_LIMIT), tl.constexpr(GPT_OSS_SLOPE)
_ROOT_OF_HALF, _NORMAL_PEAK = tl.constexpr(0.5**0.5), tl.constexpr((2 * math.pi) ** -0.5)
_LOG2_E = tl.constexpr(math.log2(math.e))
_TANH_SLOPE, _CUBIC = tl.constexpr(2 * (2 / math.pi) ** 0.5), tl.constexpr(0.044715)


@triton.jit
def gate_terms(g: tl.tensor, u: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`GATE(g) * u` in float32, and its derivatives by g and by u."""
    if GATE == "gpt_oss":
        g_is_cut, u_is_cut = g > _LIMIT, tl.abs(u) > _LIMIT
        g, u = tl.where(g_is_cut, _LIMIT, g), tl.where(u_is_cut, tl.where(u < 0, -_LIMIT, _LIMIT), u) + 1.0
    if GATE == "gelu":
        share = 0.5 + 0.5 * tl.erf(g * _ROOT_OF_HALF)
        slope = share + g * _NORMAL_PEAK * tl.exp(-0.5 * g * g)
    else:  # the share is a sigmoid of g times `mean`, and `rate` is that product's derivative
        if GATE == "gelu_tanh":
            mean, rate = (1.0 + g * _CUBIC * g) * _TANH_SLOPE, (1.0 + g * (3 * _CUBIC) * g) * _TANH_SLOPE
        else:
            mean = _SLOPE if GATE == "gpt_oss" else 1.0
            rate = mean
        root = tl.math.rsqrt(1.0 + tl.exp2(g * (-mean * _LOG2_E)))  # in half the instructions of `exp` and a division
        share = root * root
        slope = share + g * share * (1.0 - share) * rate
    by_g, by_u = slope * u, g * share
    output = by_u * u
    if GATE == "gpt_oss":
        by_g, by_u = tl.where(g_is_cut, 0.0, by_g), tl.where(u_is_cut, 0.0, by_u)
    return output, by_g, by_u


@jit_kernel
def gate_kernel(
    g: tl.tensor, u: tl.tensor, out: tl.tensor, count: tl.tensor, GATE: tl.constexpr, TILE: tl.constexpr
) -> None:
    at = span(tl.program_id(0), TILE, 1)
    inside = at < count
    output, _, _ = gate_terms(_load(g + at, inside), _load(u + at, inside), GATE)
    tl.store(out + at, output.to(out.dtype.element_ty), inside)


@jit_kernel
def gate_backward_kernel(
    g: tl.tensor,
    u: tl.tensor,
    grad: tl.tensor,
    of_u: tl.tensor,
    count: tl.tensor,
    GATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """g's gradient takes the place of `grad`."""
    at = span(tl.program_id(0), TILE, 1)
    inside = at < count
    incoming = _load(grad + at, inside)
    _, by_g, by_u = gate_terms(_load(g + at, inside), _load(u + at, inside), GATE)
    tl.store(grad + at, (incoming * by_g).to(grad.dtype.element_ty), inside)
    tl.store(of_u + at, (incoming * by_u).to(of_u.dtype.element_ty), inside)


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)
