"""`warmup`: the first-use work of a device and of a model's layers, done at a time of the caller's choice."""

import contextlib
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gemm_backends._ops.mlp_training import train_mlp
from gemm_backends._ops.warmup import warm_device
from gemm_backends._runtime import compiling, vendor
from gemm_backends._runtime.probe import describe, resolve
from gemm_backends._spec import rows
from gemm_backends.nn._checks import autocast_dtype
from gemm_backends.nn._experts import Experts
from gemm_backends.nn._fused_calls import shared_products
from gemm_backends.nn._fused_training import call_options, trained_mlp
from gemm_backends.nn._linear import Linear
from gemm_backends.nn._quantized import QuantizedLinear
from gemm_backends.nn._quantized_experts import QuantizedExperts
from gemm_backends.nn._weight import QuantizedWeight

_MAX_ROWS = 8192
_USUAL_TOP_K = (8, 4, 2)
_TOP_K_NAMES = ("top_k", "num_experts_per_tok")  # of a host's block or router. A config's first is the sampler's


class _Use(NamedTuple):
    """One way in which a layer is called."""

    kind: object  # equal for those that have the same plans
    device: torch.device
    call: Callable[[int], object]  # takes a row count
    counts: Callable[[int], list[int]]  # worth a call, up to a given one


def warmup(
    device: torch.device | str | int | None = None,
    *,
    model: Module | None = None,
    max_rows: int | None = None,
    top_k: int | None = None,
) -> None:
    """Does what a graph capture forbids: makes the vendor library's handles, and checks untried routes and kernels.

    With a `model` it also plans its converted layers for up to `max_rows` rows or tokens (8192), and compiles their
    kernels side by side. Those are the layers on `device`, or by default on any GPU. `top_k` is that of its experts,
    if the model does not say. It synchronises, and changes nothing in the model.
    """
    if isinstance(device, Module):
        raise TypeError(f"device is a {type(device).__name__}; wanted a device, and the module as model=")
    if not (model is None or isinstance(model, Module)):
        raise TypeError(f"model has type {type(model).__name__}; wanted a torch.nn.Module")
    most, top_k = _checked_count("max_rows", max_rows, model) or _MAX_ROWS, _checked_count("top_k", top_k, model)
    chosen = resolve(device)
    found = () if model is None else _uses(model, top_k, _Zeros())
    uses = {(use.kind, use.device): use for use in found if device is None or use.device == chosen}.values()
    devices = dict.fromkeys(use.device for use in uses) or [chosen]
    for each in devices:
        warm_device(each)
    calls = ([functools.partial(_run, use, count) for count in use.counts(most)] for use in uses)
    # A backward pass then runs in this thread, and so in the batch.
    with torch.autograd.set_multithreading_enabled(False):
        compiling.side_by_side(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*calls))))
    for each in devices:
        if each.type == "cuda":
            torch.cuda.synchronize(each)
    if uses:
        gc.collect()  # or the plans' objects bring on a full collection in some later call


def _checked_count(name: str, value: Any, model: Module | None) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; wanted an integer or None")
    if value < 1:
        raise ValueError(f"{name} is {value}; wanted 1 or more")
    if model is None:
        raise ValueError(f"{name} is given but model is None; wanted the model whose layers it is for")
    return operator.index(value)


def _run(use: _Use, count: int) -> None:
    with vendor.selected(use.device):
        use.call(count)


def _served_counts(most: int) -> list[int]:
    """Each plan's, with both ends of its range: Triton's tiles follow the size, and it specialises on multiples of 16.

    The largest is first, so that its memory serves the others. Then come one of each range, which find most kernels.
    """
    spans, step = list(rows.ranges(most)), rows.ALIGNED_ROWS
    picks = [(own[-1], own[-1] - 1, own[0], own[0] + step - 1, own[-1] // step * step) for own in spans]
    planned = (count for own in spans for count in rows.planned_counts(own))
    even = (own[-1] - less for own in spans for less in (2, 4, 8))  # times an expert layer's top k, these are aligned
    counts = (most, *itertools.chain.from_iterable(zip(*picks, strict=True)), *planned, *even, *range(1, step))
    return [count for count in dict.fromkeys(counts) if 0 < count <= most]


def _trained_counts(most: int) -> list[int]:
    """Fewer, since each count is planned: it is the K of the weight's gradient."""
    tops = [own[-1] for own in rows.ranges(most)]
    return list(dict.fromkeys((most, *tops, *(top - 1 for top in tops if top > 1 and top.bit_count() == 1))))


def _octave_counts(most: int) -> list[int]:
    """For a use that is rare, or whose GEMMs are another's."""
    tops = (most, *(2**power for power in range(most.bit_length())))
    return [count for count in dict.fromkeys((*tops, *(top - 1 for top in tops))) if count]


class _Zeros:
    """Inputs, which share one block of memory for each type and device."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def __call__(self, count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        block = self._blocks.get((dtype, device))
        if block is None or len(block) < count * width:
            with torch.inference_mode(False):
                block = self._blocks[dtype, device] = torch.zeros(count * width, dtype=dtype, device=device)
        return block[: count * width].view(count, width)


def _uses(model: Module, top_k: int | None, zeros: _Zeros) -> Iterator[_Use]:
    for parent in (None, *model.modules()):
        with torch.no_grad():
            joined = found.layers if parent is not None and (found := shared_products(parent)) else ()
        for layer in (model,) if parent is None else parent.children():
            if isinstance(layer, (QuantizedLinear, Linear)):
                for use in _use(layer, layer.weight, layer.in_features, zeros):
                    yield use._replace(kind=(use.kind, "apart"), counts=_octave_counts) if layer in joined else use
            elif isinstance(layer, (QuantizedExperts, Experts)):
                stack = layer.down_proj
                for choices in (top_k,) if top_k else _top_k(layer, parent, model):
                    for dtype in dict.fromkeys((stack.dtype, torch.float32)):  # routers give either
                        routing = functools.partial(_routing, len(stack), choices, dtype, stack.device, zeros)
                        for use in _use(layer, stack, layer.hidden_size, zeros, routing, (choices, dtype)):
                            yield use if dtype == stack.dtype else use._replace(counts=_octave_counts)
            else:
                yield from _fused_use(layer, zeros)
                yield from _trained_mlp_use(layer, zeros)


def _fused_use(module: Module, zeros: _Zeros) -> Iterator[_Use]:
    """Its layers have their own uses too, for when a hook, a gradient or a compiler keeps them apart."""
    with torch.no_grad():
        found = shared_products(module)
    if found is None:
        return
    weight = found.layers[0].weight

    @torch.no_grad()
    def call(count: int) -> None:
        found.run(zeros(count, weight.shape[1], autocast_dtype(weight) or weight.dtype, weight.device))

    forms = [(layer.extra_repr(), layer.weight.dtype, _holding(layer.weight)) for layer in found.layers]
    yield _Use((*forms, found.variant), weight.device, call, _served_counts)


def _trained_mlp_use(module: Any, zeros: _Zeros) -> Iterator[_Use]:
    """For the gate's kernels. The casts and the GEMMs are those of its layers."""
    if not hasattr(type(module), "_dataflow") or (mlp := trained_mlp(module, module._dataflow)) is None:
        return
    weight, given = mlp.parameters[0], [each for each in mlp.parameters if each is not None]
    if any(type(each) is not torch.nn.Parameter for each in given) or weight.device.type not in ("cpu", "cuda"):
        return
    form = weight.shape[-1], autocast_dtype(weight) or weight.dtype, weight.device
    if (options := call_options(mlp, zeros(1, *form))) is None:
        return
    trained = [each for each in given if each.requires_grad]

    def call(count: int) -> None:
        x = zeros(count, *form).detach().requires_grad_(torch.is_grad_enabled())
        y = train_mlp(options, x, *mlp.parameters)
        if y.requires_grad:
            torch.autograd.grad(y, (x, *trained), zeros(count, y.shape[-1], y.dtype, y.device))

    forms = [None if each is None else (each.shape, each.dtype, each.requires_grad) for each in mlp.parameters]
    yield _Use((options, *forms), weight.device, call, _trained_counts)


def _top_k(layer: Any, parent: Module | None, model: Module) -> tuple[int, ...]:
    near = (layer, *(() if parent is None else (parent, *parent.children())))
    for holder in (*near, getattr(layer, "config", None), getattr(model, "config", None)):
        for name in _TOP_K_NAMES if isinstance(holder, Module) else _TOP_K_NAMES[1:]:
            if type(value := getattr(holder, name, None)) is int and value > 0:
                return (value,)
    return tuple(usual for usual in _USUAL_TOP_K if 4 * usual <= layer.num_experts)[:2] or (min(2, layer.num_experts),)


def _routing(
    experts: int, top_k: int, dtype: torch.dtype, device: torch.device, zeros: _Zeros, count: int
) -> tuple[Tensor, Tensor]:
    ids = torch.arange(count * top_k, device=device).view(count, top_k) % experts
    return ids, zeros(count, top_k, dtype, device)


def _use(
    layer: Any,
    weight: Tensor,
    width: int,
    zeros: _Zeros,
    others: Callable[[int], tuple[Tensor, ...]] = lambda count: (),
    variant: object = None,
) -> Iterator[_Use]:
    """None for a layer that is not on a GPU now, or is sharded. It calls `forward` as it is written, without hooks."""
    device, parameters = weight.device, list(layer.parameters(recurse=False))
    if device.type not in ("cpu", "cuda") or not describe(device).is_gpu or not weight.numel():
        return
    if any(type(each) not in (torch.nn.Parameter, QuantizedWeight) for each in parameters):
        return
    trained = [each for each in parameters if each.requires_grad and isinstance(layer, (Linear, Experts))]

    def call(count: int) -> None:
        x = zeros(count, width, autocast_dtype(weight) or weight.dtype, device)
        learns = bool(trained) and torch.is_grad_enabled()
        with contextlib.nullcontext() if learns else torch.no_grad():
            x = x.detach().requires_grad_() if learns else x
            y = type(layer).forward(layer, x, *others(count))
            if learns:
                torch.autograd.grad(y, (x, *trained), zeros(count, y.shape[-1], y.dtype, device))

    forms = [(each.shape, each.dtype, each.requires_grad, _holding(each)) for each in parameters]
    counts = _trained_counts if isinstance(layer, (Linear, Experts)) else _served_counts
    yield _Use((type(layer), layer.extra_repr(), *forms, variant), device, call, counts)


def _holding(parameter: Tensor) -> object:
    held = parameter.scaled._prepared if isinstance(parameter, QuantizedWeight) else None
    return held and (held.holding, *held.named)
