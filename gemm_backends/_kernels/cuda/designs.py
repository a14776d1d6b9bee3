"""The ways in which this folder's kernels make up a product. Each is a route of the `hopper` backend."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gemm_backends import _rebased, _vendor
from gemm_backends._device import Device
from gemm_backends._kernels.cuda import decode, decode_tiles, prefill, prefill_tiles, rebase, widen_tokens
from gemm_backends._kernels.cuda.prefill_tiles import Rows
from gemm_backends._kernels.cuda.source import Run
from gemm_backends._problem import Problem

MAX_EXTENT = 2**29  # so that a byte's place in a row has 32 bits, with a tile to spare

_Tiles = TypeVar("_Tiles")
_Kernel = Callable[[Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor], None]


class Design(ABC, Generic[_Tiles]):
    """Its methods are for problems that have a `scale_step`."""

    @abstractmethod
    def applies(self, problem: Problem, device: Device) -> bool: ...

    @abstractmethod
    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, _Tiles]]:
        """The tiles that can be launched, with the product's predicted seconds, quickest first."""

    @abstractmethod
    def bind(self, problem: Problem, tiles: _Tiles, description: Device, device: torch.device) -> _Kernel:
        """Raises RuntimeError if a kernel cannot be compiled or loaded."""

    def terms(self, problem: Problem) -> dict[str, Any]:
        """The fields of its `Route` that the designs do not share."""
        return {}


def _by_address(run: Run, device: torch.device) -> _Kernel:
    """`run` takes the addresses of a and b, their scales, the bias or offsets and the output, then the stream."""
    current_stream = _vendor.stream_getter(device)

    def kernel(a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Any, bias: Tensor | None, out: Tensor) -> None:
        x_scale, addend = 0 if a_scale is None else a_scale.data_ptr(), 0 if bias is None else bias.data_ptr()
        run((a.data_ptr(), b.data_ptr(), x_scale, b_scale.data_ptr(), addend, out.data_ptr()), current_stream())

    return kernel


def _scratch(size: int, device: torch.device) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, size, dtype=torch.uint8, device=device)


def _launchable(options: list[tuple[float, Any]], problem: Problem, seconds: float = 0) -> list[tuple[float, Any]]:
    """`seconds` is the time of the design's other kernels."""
    return [(own + seconds, tiles) for own, tiles in options if tiles.count(problem) <= MAX_EXTENT]


class _Decode(Design[decode_tiles.Tiles]):
    def applies(self, problem: Problem, device: Device) -> bool:
        return problem.a.is_wide or problem.precision != "exact"

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, decode_tiles.Tiles]]:
        return _launchable(decode_tiles.ranked(problem, device), problem)

    def bind(self, problem: Problem, tiles: decode_tiles.Tiles, description: Device, device: torch.device) -> _Kernel:
        return _by_address(decode.bind(problem, tiles, device), device)


class _Widened(Design[decode_tiles.Tiles]):
    """Scaling a sum for every 32 of K takes the decode kernel longer than a BF16 product, once there are many rows."""

    def applies(self, problem: Problem, device: Device) -> bool:
        return widen_tokens.applies(problem)

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, decode_tiles.Tiles]]:
        options = decode_tiles.ranked(widen_tokens.widened(problem), device)
        fits = widen_tokens.block_count(problem) <= MAX_EXTENT
        return _launchable(options * fits, problem, widen_tokens.seconds(problem, device))

    def bind(self, problem: Problem, tiles: decode_tiles.Tiles, description: Device, device: torch.device) -> _Kernel:
        widen = widen_tokens.bind(problem, device)
        multiply = decode.bind(widen_tokens.widened(problem), tiles, device)
        value_bytes, scale_bytes = widen_tokens.result_bytes(problem)
        allocate = _scratch(value_bytes + scale_bytes, device)

        def run(addresses: tuple[int, ...], stream: int) -> None:
            a, b, a_scale, b_scale, bias, out = addresses
            scratch = allocate()
            wide = scratch.data_ptr()
            widen((a, a_scale, wide, wide + value_bytes), stream)
            multiply((wide, b, wide + value_bytes, b_scale, bias, out), stream)

        return _by_address(run, device)


class _Prefill(Design[prefill_tiles.Tiles]):
    def applies(self, problem: Problem, device: Device) -> bool:
        return not problem.a.is_wide and problem.precision != "exact"

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, prefill_tiles.Tiles]]:
        return _launchable(prefill_tiles.ranked(problem, Rows.ALL, device), problem)

    def bind(self, problem: Problem, tiles: prefill_tiles.Tiles, description: Device, device: torch.device) -> _Kernel:
        return _by_address(prefill.bind(problem, tiles, Rows.ALL, description, device), device)


class _Rebased(Design[prefill_tiles.Tiles]):
    """The prefill kernel twice: at the FP8 rate for the rows that re-basing left unharmed, and then for the others."""

    def applies(self, problem: Problem, device: Device) -> bool:
        # Re-basing a stack in the call would copy every weight, those that no row meets too.
        return _rebased.refusal(problem) is None and (problem.groups is None or problem.b.norms_at is not None)

    def terms(self, problem: Problem) -> dict[str, Any]:
        return {"multiples": (1, 1, rebase.CODES), "rebases": True, "quantises": True}

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, prefill_tiles.Tiles]]:
        options = prefill_tiles.ranked(self.parts(problem)[0], Rows.UNFLAGGED, device)
        return _launchable(
            options * (rebase.most_blocks(problem) <= MAX_EXTENT), problem, rebase.seconds(problem, device)
        )

    @staticmethod
    def parts(problem: Problem) -> tuple[Problem, Problem]:
        """The products for the unflagged and for the flagged rows."""
        return (
            dataclasses.replace(problem, a=rebase.tokens(problem, _rebased.GROUP), b=_rebased.weight_form(problem.b)),
            dataclasses.replace(problem, a=rebase.tokens(problem, 32)),
        )

    def bind(self, problem: Problem, tiles: prefill_tiles.Tiles, description: Device, device: torch.device) -> _Kernel:
        passes, allocate = rebase.bind(problem, device), _scratch(rebase.Scratch.of(problem).end, device)
        unflagged, flagged = (
            prefill.bind(part, tiles, rows, description, device)
            for part, rows in zip(self.parts(problem), (Rows.UNFLAGGED, Rows.FLAGGED), strict=True)
        )

        def run(addresses: tuple[int, ...], stream: int) -> None:
            a, b, a_scale, b_scale, bias, out = addresses
            scratch = allocate()
            x, shared_scales, scales, flags, weight, tops = passes(
                a, b, a_scale, b_scale, bias, scratch.data_ptr(), stream
            )
            unflagged((x, weight, shared_scales, tops, bias, out, flags), stream)
            flagged((x, b, scales, b_scale, bias, out, flags), stream)

        return _by_address(run, device)


DESIGNS: dict[str, Design[Any]] = {
    "decode": _Decode(),
    "widened": _Widened(),
    "prefill": _Prefill(),
    "rebased": _Rebased(),
}
