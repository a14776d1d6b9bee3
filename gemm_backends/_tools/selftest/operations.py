"""Every backend in every recipe that it offers, against float64 on the CPU; and the quantiser against the CPU's."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemm_backends._engine import registry
from gemm_backends._engine.planner import every_plan
from gemm_backends._formats.blocks import RECIPES, SCALINGS
from gemm_backends._formats.encodings import E4M3_OF_FAMILY, as_bits
from gemm_backends._formats.format import ALL_RECIPES, FOUR_BIT_FORMATS, Format
from gemm_backends._formats.tensor import ScaledTensor, parts_of
from gemm_backends._ops.explain import explain_grouped_matmul
from gemm_backends._ops.grouped import grouped_matmul
from gemm_backends._ops.linear import linear
from gemm_backends._ops.matmul import matmul
from gemm_backends._ops.prepare import prepare
from gemm_backends._ops.quantize import quantize
from gemm_backends._ops.warmup import warm_device
from gemm_backends._spec.device import Device
from gemm_backends._spec.limits.schema import Version
from gemm_backends._spec.problem import Problem
from gemm_backends._tools.bench.accuracy import float64, is_accurate, product_error, row_error
from gemm_backends._tools.selftest import Check, Status


@dataclass(frozen=True)
class _Case:
    size: tuple[int, int, int]
    out_dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    prepared: bool = False
    foreign: bool = False  # in the encoding of the other family
    groups: tuple[int, ...] = ()  # their sizes


def _cases(description: Device) -> dict[str, _Case]:
    side = 128 * math.isqrt(description.multiprocessors) + 144  # more tiles than SMs
    tall = 16 * description.multiprocessors
    return {
        "ragged, with a bias": _Case((17, 47, 168), bias=True),
        "decode, prepared": _Case((16, 272, 640), prepared=True),
        "prefill, to float32": _Case((max(side, 272), side, 640), torch.float32),
        "prefill, prepared": _Case((max(side, 272), side, 640), prepared=True),
        "the other encoding": _Case((16, 272, 640), foreign=True),
        "few rows": _Case((30, 72, 400), groups=(3, 0, 19, 1)),
        "many rows, prepared": _Case((tall + 143, tall + 8, 400), prepared=True, groups=(131, 0, tall + 5)),
    }


def checks(description: Device, device: torch.device) -> Iterator[Check]:
    native = E4M3_OF_FAMILY[description.facts.encodings]
    foreign = next(dtype for dtype in E4M3_OF_FAMILY.values() if dtype != native)
    for library, version in description.libraries.items():
        yield Check("loading", library, functools.partial(_loaded, version))
    for scaling in SCALINGS:
        yield Check("quantize", scaling, functools.partial(_quantiser, scaling, native, device))
    for recipe, scalings in RECIPES.items():
        for name, case in _cases(description).items():
            dtype = foreign if case.foreign else native
            formats = (Format.of(dtype, scaling) for scaling in scalings)
            problem = Problem.nominal(*formats, groups=len(case.groups) or None)
            problem = replace(problem, out=replace(problem.out, dtype=case.out_dtype))
            plans = every_plan(problem, description, registry.backends())
            for backend in dict.fromkeys(plan.backend for plan in plans):
                run = functools.partial(_grouped if case.groups else _product, backend, recipe, case, dtype, device)
                yield Check(backend + ", grouped" * bool(case.groups), f"{recipe}: {name}", run)
        yield Check("linear", f"{recipe}: quantised", functools.partial(_layer, *scalings, device))
        yield Check("linear", f"{recipe}: wide", functools.partial(_layer, "none", scalings[1], device))
        if device.type == "cuda":
            yield Check("graph", recipe, functools.partial(_captured, recipe, device))
    for name in FOUR_BIT_FORMATS:
        yield from _four_bit_checks(name, description, device)


def _four_bit_checks(name: str, description: Device, device: torch.device) -> Iterator[Check]:
    """Each backend's own kernels. Its others are given FP8, in which they have been checked."""
    form = FOUR_BIT_FORMATS[name]
    yield Check("quantize", name, functools.partial(_quantiser, name, form.dtype, device))
    for title, case in _cases(description).items():
        if case.foreign or (case.prepared and case.size[0] > 16):
            continue
        plans = every_plan(
            Problem.nominal(form, form, groups=len(case.groups) or None), description, registry.backends()
        )
        for backend in dict.fromkeys(plan.backend for plan in plans if not plan.packed):
            run = functools.partial(_grouped if case.groups else _product, backend, name, case, form.dtype, device)
            yield Check(backend + ", grouped" * bool(case.groups), f"{name}: {title}", run)
    for activations, kind in {"none": "wide", "mxfp8": "quantised", "rowwise": "rowwise"}.items():
        yield Check("linear", f"{name}: {kind}", functools.partial(_layer, activations, name, device))


def _uneven(rows: int, k: int) -> Tensor:
    """Random values whose size changes from block to block, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(rows)
    sizes = 2 ** (3 * torch.rand(rows, 1, generator=generator) + 2 * torch.arange(k).div(100).sin())
    return (torch.randn(rows, k, generator=generator) * sizes).bfloat16()


def _loaded(version: Version | str) -> tuple[Status, str]:
    return "ok" if isinstance(version, Version) else "failed", str(version)


def _verdict(result: Tensor, a: Tensor | ScaledTensor, weight: ScaledTensor, bias: Tensor | None) -> tuple[Status, str]:
    left, right = float64(a.to("cpu")), float64(weight.to("cpu"))
    return _judged(row_error(result.cpu(), left, right, None if bias is None else bias.cpu()), result.dtype)


def _judged(error: float, dtype: torch.dtype) -> tuple[Status, str]:
    return "ok" if is_accurate(error, "high", dtype) else "failed", f"error {error:.1e}"


def _operands(recipe: str, case: _Case, dtype: torch.dtype, device: torch.device) -> tuple[ScaledTensor, ...]:
    """The activations, the weight, and the weight as the product is given it."""
    (m, n, k), stack = case.size, [len(case.groups)] * bool(case.groups)
    a = quantize(_uneven(m, k).to(device), ALL_RECIPES[recipe][0], dtype=dtype)
    weight = quantize(
        _uneven(math.prod(stack) * n, k).view(*stack, n, k).to(device), ALL_RECIPES[recipe][1], dtype=dtype
    )
    return a, weight, (prepare(weight) if case.prepared else weight).T


def _product(backend: str, recipe: str, case: _Case, dtype: torch.dtype, device: torch.device) -> tuple[Status, str]:
    a, weight, b = _operands(recipe, case, dtype, device)
    bias = (64 * _uneven(1, case.size[1])[0]).to(device) if case.bias else None
    return _verdict(matmul(a, b, bias=bias, out_dtype=case.out_dtype, backend=backend), a, weight, bias)


def _grouped(backend: str, recipe: str, case: _Case, dtype: torch.dtype, device: torch.device) -> tuple[Status, str]:
    """On a GPU the result is that of a graph, replayed with other offsets than it was captured with, then bad ones."""
    a, weight, b = _operands(recipe, case, dtype, device)
    offsets, others = torch.tensor([case.groups, case.groups[::-1]], device=device).cumsum(1, dtype=torch.int32)
    result = grouped_matmul(a, b, offsets, backend=backend)
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            grouped_matmul(a, b, offsets, out=result, backend=backend)
        offsets.copy_(others)
        graph.replay()
    status, detail = _judged(product_error(result.cpu(), a.to("cpu"), weight.to("cpu"), offsets.cpu()), result.dtype)
    if device.type == "cuda":
        offsets[-1] = len(result) + 1
        graph.replay()
        if not result.isnan().all():
            status, detail = "failed", "an offset past the last row did not give NaN"
    return status, f"{explain_grouped_matmul(a, b, offsets, backend=backend).route.name} route, {detail}"


def _layer(activations: str, weight_scaling: str, device: torch.device) -> tuple[Status, str]:
    x, weight = _uneven(301, 648).to(device), quantize(_uneven(272, 648).to(device), weight_scaling)
    result = linear(x, prepare(weight), activations=activations)
    return _verdict(result, x if activations == "none" else quantize(x, activations), weight, None)


def _quantiser(scaling: str, dtype: torch.dtype, device: torch.device) -> tuple[Status, str]:
    x = _uneven(272, 640)
    x[0, :3], x[128:256, :128] = torch.tensor([torch.nan, torch.inf, -0.0]), 0
    got, wanted = quantize(x.to(device), scaling).to("cpu"), quantize(x, scaling, dtype=dtype)
    pairs = zip(parts_of(got).values(), parts_of(wanted).values(), strict=True)
    differing = sum(int((as_bits(ours) != as_bits(theirs)).sum()) for ours, theirs in pairs)
    return "failed" if differing else "ok", f"{differing} codes and scales differ from the CPU's"


def _captured(recipe: str, device: torch.device) -> tuple[Status, str]:
    scaling, weight_scaling = RECIPES[recipe]
    x, weight = _uneven(16, 640).to(device), quantize(_uneven(272, 640).to(device), weight_scaling)
    warm_device(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        result = matmul(quantize(x, scaling), weight.T)
    x.copy_(x.flip(0))
    graph.replay()
    return _verdict(result, quantize(x, scaling), weight, None)
