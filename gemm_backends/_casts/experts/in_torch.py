"""The passes in plain torch, for the CPU and for GPUs without Triton. Each fills the results that it is given."""

import dataclasses

import torch
from torch import Tensor

from gemm_backends._casts.experts.data import BLOCK, SQUARES, GateGradients, Runs
from gemm_backends._casts.finish import gate_gradients, gated
from gemm_backends._casts.quantize_torch import Quantisation, quantize_into
from gemm_backends._formats.blocks import padded_to
from gemm_backends._formats.encodings import E8M0, as_bits, scale_values
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.tensor import wrap
from gemm_backends._spec.problem import Gate


def _cast(how: Quantisation, values: Tensor, result: Stored) -> None:
    """Scales are float32 even where they are powers of two."""
    scale = torch.empty(result.scale.shape, dtype=how.scale_dtype, device=values.device)
    quantize_into(dataclasses.replace(how, block=result.block), values[None], None, result.data[None], scale[None])
    result.scale.copy_(scale_values(scale))


def _cast_tiles(how: Quantisation, tiled: Tensor, result: Stored) -> None:
    _cast(dataclasses.replace(how, scale_dtype=E8M0), tiled.flatten(0, 1).T, result)


def _in_tiles(values: Tensor, runs: Runs, tokens: Tensor | None = None) -> Tensor:
    """`[tiles, BLOCK, C]`, from the rows' values or from the tokens'."""
    rows = runs.tiles[:, :1] + torch.arange(BLOCK, device=values.device)
    real = rows < runs.tiles[:, 1:]
    rows = torch.where(real, rows, 0)
    return torch.where(real[..., None], values[rows if tokens is None else tokens[rows]].float(), 0)


def cast_rows(how: Quantisation, gate: Gate | None, x: Tensor, result: Stored) -> None:
    _cast(how, x if gate is None else gated(x.flatten(1).float(), gate), result)


def cast_stack(
    how: Quantisation,
    paired_axis: int | None,
    stack: Tensor | Stored,
    data: Tensor | None,
    flipped: Tensor | None,
    scale: Tensor,
) -> None:
    for index, own_scale in enumerate(scale):
        matrix = stack[index] if isinstance(stack, Tensor) else wrap(stack)[index].dequantize()
        if paired_axis is not None:
            matrix = (
                matrix.unflatten(paired_axis, (-1, 2)).transpose(paired_axis, paired_axis + 1).reshape(matrix.shape)
            )
        codes = matrix.new_empty(matrix.shape, dtype=how.dtype)
        _cast(how, matrix, Stored(codes, own_scale, SQUARES))
        for target, bits in ((data, as_bits(codes)), (flipped, as_bits(codes).T)):
            if target is not None:
                as_bits(target)[index] = padded_to(bits, target.shape, 0)


def find_runs(offsets: Tensor, places: Tensor, weights: Tensor, runs: Runs) -> None:
    starts = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    counts = (offsets - starts + BLOCK - 1) // BLOCK
    ends, tiles = counts.cumsum(0), torch.arange(len(runs.tiles), device=offsets.device)
    owners = torch.searchsorted(ends, tiles, right=True).clamp(max=len(offsets) - 1)
    first = torch.minimum(starts[owners] + BLOCK * (tiles - (ends - counts)[owners]), offsets[owners])
    runs.ends.copy_(BLOCK * ends)
    runs.tiles.copy_(torch.stack([first, torch.minimum(first + BLOCK, offsets[owners])], 1))
    runs.weights[places] = weights.float()


def cast_tokens(how: Quantisation, x: Tensor, runs: Runs, result: Stored | None, sums: Tensor | None) -> None:
    tiled = _in_tiles(x, runs, runs.tokens)
    if result is not None:
        _cast_tiles(how, tiled, result)
    if sums is not None:
        torch.sum(tiled * _in_tiles(runs.weights[:, None], runs), 1, out=sums)


def gate_backward(
    how: Quantisation, gate: Gate, interleaved: bool, h: Tensor, grad: Tensor, runs: Runs, results: GateGradients
) -> None:
    output, weights = gated(h.flatten(1).float(), gate), runs.weights[:, None]
    g, u = h.float().unbind(1)
    of_g, of_u = gate_gradients(g, u, (grad * weights).float(), gate)
    if results.rows is not None:
        _cast(how, torch.cat([of_g, of_u], 1), results.rows)
    if results.dots is not None:
        terms = padded_to(grad * output, (len(h), BLOCK * len(results.dots)), 0)
        results.dots.copy_(terms.unflatten(1, (-1, BLOCK)).sum(2).T)
    if results.output is not None:
        _cast_tiles(how, _in_tiles(output * weights, runs), results.output)
    tiled = _in_tiles(torch.stack([of_g, of_u], 2 if interleaved else 1).flatten(1), runs)
    if results.transposed is not None:
        _cast_tiles(how, tiled, results.transposed)
    if results.sums is not None:
        torch.sum(tiled, 1, out=results.sums)


def sum_runs(sums: Tensor, runs: Runs, out: Tensor) -> None:
    owners = torch.searchsorted(runs.ends, torch.arange(0, runs.length, BLOCK, device=sums.device), right=True)
    for expert, total in enumerate(out):
        total.copy_(torch.where((owners == expert)[:, None], sums, 0).sum(0))


def slot_gradients(experts: int, dots: Tensor, places: Tensor, ids: Tensor, out: Tensor) -> None:
    totals = torch.where((ids >= 0) & (ids < experts), dots.sum(0)[places], 0)
    out.copy_(totals.masked_fill_((ids < -1) | (ids > experts), torch.nan))
