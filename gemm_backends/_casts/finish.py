"""The part of an epilogue that a GEMM kernel left undone: bias, gate and quantising, from a float32 accumulator."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from gemm_backends._casts import cast_tiles
from gemm_backends._casts.quantize_torch import Quantisation, quantize_into
from gemm_backends._formats.blocks import WHOLE, Block, Shape, effective_block, grid_shape
from gemm_backends._formats.format import Format
from gemm_backends._runtime import first_use
from gemm_backends._spec.device import Device
from gemm_backends._spec.problem import GPT_OSS_LIMIT, GPT_OSS_SLOPE, Epilogue, Gate, Matrix

# finish(accumulator, bias, offsets, out, out_scale). It may overwrite the accumulator.
Finisher = Callable[[Tensor, Tensor | None, Tensor | None, Tensor, Tensor | None], None]


def activation(g: Tensor, gate: Gate) -> Tensor:
    """Without gpt_oss's clamp."""
    if gate == "gpt_oss":
        return g * torch.sigmoid(GPT_OSS_SLOPE * g)
    if gate == "silu":
        return functional.silu(g)
    return functional.gelu(g, approximate="tanh" if gate == "gelu_tanh" else "none")


def gate_gradients(g: Tensor, u: Tensor, grad: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """Of g and u, from that of their `gated` product. All are float32. Differentiable, as `silu_backward` is not."""
    g_grad = u_grad = grad
    if gate == "gpt_oss":
        g_grad, u_grad = grad * ~(g > GPT_OSS_LIMIT), grad * ~(u.abs() > GPT_OSS_LIMIT)
        g, u = g.clamp(max=GPT_OSS_LIMIT), u.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1
    # Each function is g times a share of it.
    if gate == "gelu":
        share, slope = (1 + torch.erf(g / math.sqrt(2))) / 2, torch.exp(-g * g / 2) / math.sqrt(2 * math.pi)
    elif gate == "gelu_tanh":
        factor, cubic = 2 * math.sqrt(2 / math.pi), 0.044715 * g * g
        share = torch.sigmoid(factor * g * (1 + cubic))
        slope = share * (1 - share) * factor * (1 + 3 * cubic)
    else:
        factor = GPT_OSS_SLOPE if gate == "gpt_oss" else 1
        share = torch.sigmoid(factor * g)
        slope = share * (1 - share) * factor
    return g_grad * u * (share + g * slope), u_grad * (g * share)


def gated(values: Tensor, gate: Gate | None) -> Tensor:
    """The gate function of the first half of the columns, times the second half. Differentiable."""
    if gate is None:
        return values
    g, u = values.tensor_split(2, -1)
    if gate == "gpt_oss":
        # Not `clamp`, whose gradient at the limit itself depends on torch's version.
        g, u = g.masked_fill(g > GPT_OSS_LIMIT, GPT_OSS_LIMIT), u.masked_fill(u > GPT_OSS_LIMIT, GPT_OSS_LIMIT)
        u = u.masked_fill(u < -GPT_OSS_LIMIT, -GPT_OSS_LIMIT) + 1
    return activation(g, gate) * u


def quantisation_of(form: Format) -> Quantisation:
    return Quantisation(form.block, form.dtype, form.scale_dtype)


@dataclass(frozen=True)
class Finish:
    accumulator: Matrix
    epilogue: Epilogue
    out: Matrix
    groups: int | None = None  # of the rows, if each has a bias of its own

    @property
    def matrices(self) -> int:
        """Among which the rows are divided, so that no block of scales spans two."""
        return (self.epilogue.out_scale and self.epilogue.out_scale.groups) or 1

    @property
    def shape(self) -> Shape:
        """Of one of those."""
        return self.out.shape[0] // self.matrices, self.out.shape[1]

    @property
    def block(self) -> Block:
        form = self.epilogue.out_format
        return effective_block(form.block, self.shape) if form else (WHOLE, WHOLE)

    def tiles(self, device: Device) -> cast_tiles.CastTiles:
        return cast_tiles.cast_tiles(self.shape, self.block, False, self.epilogue.out_format is not None, device)

    def programs(self, tile: cast_tiles.CastTiles) -> int:
        return self.matrices * math.prod(grid_shape(self.shape, (tile.rows, tile.columns)))

    def passes(self, tile: cast_tiles.CastTiles) -> int:
        """A block that no tile holds needs its maximum first."""
        return 2 if self.epilogue.out_format and not tile.holds_blocks else 1

    def bind(self, device: Device) -> Finisher:
        if not device.has_triton or 0 in (*self.out.shape, self.groups):
            return self.in_torch
        if self.programs(self.tiles(device)) * self.tiles(device).warps > device.facts.max_grid_warps:
            return self.in_torch
        from gemm_backends._casts import finish_checks, finish_triton

        kernel = finish_triton.bind(self, self.tiles(device), device)
        return first_use.checked(
            kernel, self.in_torch, functools.partial(finish_checks.of_finish, self, device), device
        )

    def in_torch(
        self, accumulator: Tensor, bias: Tensor | None, offsets: Tensor | None, out: Tensor, out_scale: Tensor | None
    ) -> None:
        if bias is not None and offsets is not None:
            owners = torch.searchsorted(offsets, torch.arange(len(out), device=out.device), right=True)
            bias = torch.cat([bias, bias.new_zeros(1, bias.shape[1])])[owners]
        values = gated(accumulator if bias is None else accumulator.add_(bias), self.epilogue.gate)
        if self.epilogue.out_format is None or out_scale is None:
            out.copy_(values + out if self.epilogue.accumulate else values)
            return
        shape, how = (self.matrices, *self.shape), quantisation_of(self.epilogue.out_format)
        scales = out_scale if out_scale.dim() == 3 else out_scale[None]
        quantize_into(how, values.reshape(shape), None, out.view(shape), scales)
