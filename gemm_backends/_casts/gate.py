"""`gate(g) * u` and its gradients, each in one pass and in float32. The tensors have one shape and one type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_backends._casts.finish import activation, gate_gradients
from gemm_backends._casts.finish_checks import misrounded
from gemm_backends._casts.miniature import Draws, Layout, length_like
from gemm_backends._formats.blocks import ceil_div
from gemm_backends._runtime import first_use, vendor
from gemm_backends._runtime.cache import Cache
from gemm_backends._runtime.probe import describe
from gemm_backends._runtime.triton_launch import Launch, launcher
from gemm_backends._spec.problem import Gate

_TILE, _WARPS = 1024, 4  # 16 bytes of a 16-bit tensor for each thread
_launches: Cache[Launch] = Cache()


def output_in_torch(g: Tensor, u: Tensor, gate: Gate) -> Tensor:
    return (activation(g.float(), gate) * u).to(g.dtype)


def gradients_in_torch(g: Tensor, u: Tensor, grad: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    of_g, of_u = gate_gradients(g.float(), u.float(), grad.float(), gate)
    return of_g.to(g.dtype), of_u.to(g.dtype)


def forward(g: Tensor, u: Tensor, gate: Gate, keeps_g: bool) -> Tensor:
    """Unless it `keeps_g`, the result may take its place."""
    g, u = g.contiguous(), u.contiguous()
    out = torch.empty_like(g) if keeps_g else g
    return out if _ran("gate_kernel", gate, (g, u, out)) else output_in_torch(g, u, gate)


def backward(g: Tensor, u: Tensor, grad: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """The gradients of g and u. The first may take the place of `grad`."""
    g, u, grad = g.contiguous(), u.contiguous(), grad.contiguous()
    results = grad, torch.empty_like(grad)
    return results if _ran("gate_backward_kernel", gate, (g, u, *results)) else gradients_in_torch(g, u, grad, gate)


def _ran(name: str, gate: Gate, tensors: tuple[Tensor, ...]) -> bool:
    """Launches the kernel, unless torch must do its work."""
    device, warps = tensors[0].device, ceil_div(tensors[0].numel(), _TILE) * _WARPS
    description = describe(device)
    if not description.has_triton or not 0 < warps <= description.facts.max_grid_warps:
        return False
    if not (description.is_measured or first_use.passes(_check(name, gate, tensors), description, device)):
        return False
    with vendor.selected(device):
        _launch(name, gate, tensors)
    return True


def _launch(name: str, gate: Gate, tensors: tuple[Tensor, ...]) -> None:
    from gemm_backends._casts import gate_triton

    count = tensors[0].numel()
    key = name, (programs := ceil_div(count, _TILE)), tensors[0].device
    launch = _launches.entries.get(key) or _launches.put(key, launcher(getattr(gate_triton, name), programs, _WARPS))
    launch(tensors, (count, gate, _TILE))


def _check(name: str, gate: Gate, tensors: Sequence[Tensor]) -> first_use.Check:
    shape, device = (length_like(tensors[0].numel(), _TILE),), tensors[0].device
    layouts = [Layout.of(each)._replace(shape=shape, strides=(1,)) for each in tensors]

    def run() -> str | None:
        draws = Draws()
        here, there = zip(*(each.filled(lambda n: draws.codes(n) / 2, device) for each in layouts), strict=True)
        g, u, grad = (each.float() for each in here[:3])
        wanted = (output_in_torch(g, u, gate),) if name == "gate_kernel" else gradients_in_torch(g, u, grad, gate)
        _launch(name, gate, there)
        mistakes = (misrounded(out, None, (1, 1), own.double()) for out, own in zip(there[2:], wanted, strict=True))
        return next(filter(None, mistakes), None)

    return first_use.Check("an MLP's gate", (name, gate, *(each.traits for each in layouts)), (name, gate), run)
