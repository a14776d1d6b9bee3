"""A decoder's two blocks as people write them, and what they must give."""

import copy

import torch
import torch.nn.functional as F

import gemm_backends as gb
from support.oracle import values

WIDTH = 128


class Projections(torch.nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(WIDTH, n, bias) for n in (256, 128, 128))
        self.norm = torch.nn.Identity()
        with torch.no_grad():
            self.k.weight *= 8  # so that one scale could not serve all three

    def forward(self, x):
        q = self.norm(self.q(x))
        k, v = self.k(x), self.v(x)
        return q, k, v


class Mlp(torch.nn.Module):
    def __init__(self, bias=False, activation=torch.nn.SiLU, width=WIDTH):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(width, width, bias) for _ in range(3))
        self.act = activation()
        with torch.no_grad():
            self.gate.weight *= 4

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class MetasMlp(Mlp):
    def forward(self, x):
        """In steps, with a function, and the other way round."""
        gate = F.silu(self.gate(x))
        return self.down(self.up(x) * gate)


def served(block, device, recipe="rowwise", **options):
    return gb.nn.convert(block.to(device, torch.bfloat16), recipe, inference=True, only="*", **options)


def exactly(block, x):
    """The block's own code, in float64 on the values of its weights and with none of its hooks."""
    twin = copy.copy(block)
    twin.__class__ = next(kind for kind in type(block).__mro__ if "_unfused" not in vars(kind))
    twin._modules = {name: _in_float64(child) for name, child in block._modules.items()}
    return twin.forward(x.double())


def _in_float64(layer):
    if not isinstance(layer, gb.nn.QuantizedLinear):
        return layer.forward
    weight, bias = values(layer.weight.scaled).to(layer.weight.device), layer.bias
    return lambda x: F.linear(x, weight, None if bias is None else bias.double())


def assert_near(found, wanted, tolerance=0.01):
    """The default allows for bfloat16's roundings, and not for FP8's."""
    for part, exact in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, wanted)), strict=True):
        assert part.shape == exact.shape and (part.double() - exact).norm() <= tolerance * exact.norm()
