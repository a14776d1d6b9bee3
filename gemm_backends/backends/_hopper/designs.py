"""The ways in which this folder's kernels make up a GEMM. Each is a route of the `hopper` backend."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gemm_backends._formats.blocks import WHOLE
from gemm_backends._formats.format import FORMATS
from gemm_backends._runtime import launches, vendor
from gemm_backends._runtime.launches import GIVEN, Launch
from gemm_backends._spec import rebased
from gemm_backends._spec.device import Device
from gemm_backends._spec.packed import is_too_large_to_unpack
from gemm_backends._spec.problem import Problem
from gemm_backends._spec.rows import with_rows, without_rows
from gemm_backends.backends import Kernel
from gemm_backends.backends._hopper import (
    arrange_tokens,
    decode,
    decode_tiles,
    expand_weight,
    one_row,
    packed,
    packed_tiles,
    prefill,
    prefill_tiles,
    rebase,
    row_pair,
    source,
    widen_tokens,
)
from gemm_backends.backends._hopper.prefill_tiles import Rows

MAX_EXTENT = 2**29  # so that a byte's place in a row has 32 bits, with a tile to spare

_EVERY_KEYWORD = ("offsets", "norms", "flag", "given_scale", "rows", "out_scale")
_OUT_FORMATS = (FORMATS["1x128"], FORMATS["mxfp8"])

_Tiles = TypeVar("_Tiles")


class Design(ABC, Generic[_Tiles]):
    """Its methods are for problems that have a `scale_step`."""

    @abstractmethod
    def applies(self, problem: Problem) -> bool: ...

    @abstractmethod
    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, _Tiles]]:
        """The tiles that can be launched, with the GEMM's predicted seconds, quickest first."""

    @abstractmethod
    def launches(self, problem: Problem, tiles: _Tiles, device: Device) -> list[Launch]: ...

    def scratch_bytes(self, problem: Problem) -> int:
        return 0

    def terms(self, problem: Problem) -> dict[str, Any]:
        """The fields of its `Route` that the designs do not share."""
        # Keywords cost host time: they are for a kernel that needs one, and then picking some would cost more.
        takes = _EVERY_KEYWORD if problem.kind == "grouped" or problem.b.given_scale else ()
        return {"takes": takes, "gates": True, "group_biases": True}

    def bind(self, problem: Problem, tiles: _Tiles, description: Device, device: torch.device) -> Kernel:
        """Raises RuntimeError if a kernel cannot be compiled or loaded."""
        return self._kernel(self.launches(problem, tiles, description), self.scratch_bytes(problem), device)

    def bind_rows(
        self, problem: Problem, tiles: _Tiles, description: Device, device: torch.device
    ) -> Callable[[int], Kernel]:
        """The same as a function of M. `launches` and `scratch_bytes` are given a `Count` for it."""

        def describe(m: int) -> launches.Described:
            own = with_rows(problem, m)
            return self.launches(own, tiles, description), self.scratch_bytes(own)

        described = launches.for_any_rows(describe, problem.m, (id(self), tiles, without_rows(problem), description))
        return lambda m: self._kernel(*described(m), device)

    @staticmethod
    def _kernel(described: Sequence[Launch], scratch_bytes: int, device: torch.device) -> Kernel:
        run = vendor.with_scratch(scratch_bytes, device, launches.load(described, device))
        current_stream = vendor.stream_getter(device)

        def kernel(
            a: Tensor,
            a_scale: Tensor | None,
            b: Tensor,
            b_scale: Tensor,
            bias: Tensor | None,
            out: Tensor,
            offsets: Tensor | None = None,
            norms: Tensor | None = None,
            flag: Tensor | None = None,
            given_scale: Tensor | None = None,
            rows: Tensor | None = None,
            out_scale: Tensor | None = None,
            global_scale: Tensor | None = None,
            row_scale: Tensor | None = None,
        ) -> None:
            addresses = (  # in the order of `Places`
                a.data_ptr(),
                b.data_ptr(),
                0 if a_scale is None else a_scale.data_ptr(),
                b_scale.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                out.data_ptr(),
                0 if offsets is None else offsets.data_ptr(),
                0 if norms is None else norms.data_ptr(),
                0 if flag is None else flag.data_ptr(),
                0 if given_scale is None else given_scale.data_ptr(),
                0 if rows is None else rows.data_ptr(),
                0 if out_scale is None else out_scale.data_ptr(),
                0 if global_scale is None else global_scale.data_ptr(),
                0 if row_scale is None else row_scale.data_ptr(),
            )
            run(addresses, current_stream())

        return kernel


def _launchable(options: list[tuple[float, Any]], problem: Problem, seconds: float = 0) -> list[tuple[float, Any]]:
    """`seconds` is the time of the design's other kernels."""
    return [(own + seconds, tiles) for own, tiles in options if tiles.count(problem) <= MAX_EXTENT]


class _Decode(Design[decode_tiles.Tiles]):
    def applies(self, problem: Problem) -> bool:
        return problem.kind != "grouped_k" and (problem.a.is_wide or problem.precision != "exact")

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, decode_tiles.Tiles]]:
        return _launchable(decode_tiles.ranked(problem, device), problem)

    def launches(self, problem: Problem, tiles: decode_tiles.Tiles, device: Device) -> list[Launch]:
        return [decode.launch(problem, tiles, GIVEN)]


class _OneRow(Design[row_pair.Tiles]):
    def applies(self, problem: Problem) -> bool:
        return one_row.applies(problem)

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, row_pair.Tiles]]:
        return one_row.ranked(problem, device)

    def launches(self, problem: Problem, tiles: row_pair.Tiles, device: Device) -> list[Launch]:
        return [one_row.launch(problem, tiles)]


class _Widened(Design[decode_tiles.Tiles]):
    """Promoting for every 32 of K takes the decode kernel longer than a BF16 GEMM, once there are many rows."""

    def applies(self, problem: Problem) -> bool:
        return problem.kind != "grouped_k" and widen_tokens.applies(problem)

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, decode_tiles.Tiles]]:
        if widen_tokens.cta_count(problem) > MAX_EXTENT:
            return []
        options = decode_tiles.ranked(widen_tokens.widened(problem), device)
        return _launchable(options, problem, widen_tokens.seconds(problem, device))

    def launches(self, problem: Problem, tiles: decode_tiles.Tiles, device: Device) -> list[Launch]:
        widen, at = widen_tokens.launch(problem)
        return [widen, decode.launch(widen_tokens.widened(problem), tiles, at)]

    def scratch_bytes(self, problem: Problem) -> int:
        return sum(widen_tokens.result_bytes(problem))


def _prefill_fuses(problem: Problem) -> dict[str, bool]:
    quantises = problem.epilogue.out_format in _OUT_FORMATS and prefill_tiles.stores_by_tma(problem)
    # It copies pieces of 16 bytes, and a row's last one could otherwise reach past the end of the memory.
    gathers = problem.k % 16 == 0 and max(problem.a.data.strides[0], problem.a.data.shape[0]) < MAX_EXTENT
    return {"gates": True, "quantises_out": quantises, "gathers": gathers, "group_biases": True}


class _Prefill(Design[prefill_tiles.Tiles]):
    def applies(self, problem: Problem) -> bool:
        return not problem.a.is_wide and problem.precision != "exact"

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, prefill_tiles.Tiles]]:
        return _launchable(prefill_tiles.ranked(problem, Rows.ALL, device), problem)

    def terms(self, problem: Problem) -> dict[str, Any]:
        return {"takes": ("offsets", "norms", "rows", "out_scale"), **_prefill_fuses(problem)}

    def launches(self, problem: Problem, tiles: prefill_tiles.Tiles, device: Device) -> list[Launch]:
        return [prefill.launch({Rows.ALL: problem}, tiles, device, [GIVEN])]


class _Rebased(Design[prefill_tiles.Tiles]):
    """The prefill kernel in two parts: at the FP8 rate for the rows that re-basing left unharmed, then the others."""

    def applies(self, problem: Problem) -> bool:
        # Re-basing a stack in the call would copy every weight, those that no row meets too.
        return rebased.refusal(problem) is None and (problem.kind == "dense" or problem.b.norms is not None)

    def terms(self, problem: Problem) -> dict[str, Any]:
        own = {"multiples": (1, 1, rebase.CODES), "rebases": True, "quantises": True, "takes": _EVERY_KEYWORD}
        return own | _prefill_fuses(problem)

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, prefill_tiles.Tiles]]:
        if rebase.most_ctas(problem) > MAX_EXTENT:
            return []
        options = prefill_tiles.ranked(self.parts(problem)[Rows.UNFLAGGED], Rows.UNFLAGGED, device)
        return _launchable(options, problem, rebase.seconds(problem, device))

    @staticmethod
    def parts(problem: Problem) -> dict[Rows, Problem]:
        weight, given = rebased.weight_form(problem.b), rebased.as_given(problem.b)
        problem = dataclasses.replace(problem, gathers=False)  # the pass in front does
        return {
            Rows.UNFLAGGED: dataclasses.replace(problem, a=rebase.tokens(problem, rebased.GROUP), b=weight),
            Rows.FLAGGED: dataclasses.replace(problem, a=rebase.tokens(problem, 32), b=given),
        }

    def launches(self, problem: Problem, tiles: prefill_tiles.Tiles, device: Device) -> list[Launch]:
        passes = rebase.passes(problem)
        at = (passes.unflagged, passes.flagged)
        return [*passes.launches, prefill.launch(self.parts(problem), tiles, device, at, passes.flags)]

    def scratch_bytes(self, problem: Problem) -> int:
        return rebase.Scratch.of(problem).end


@dataclasses.dataclass
class _Packed(Design[packed_tiles.Tiles]):
    """For a four-bit weight."""

    is_wide: bool  # whether the tokens are multiplied in 16 bits

    def applies(self, problem: Problem) -> bool:
        return packed.takes_wide(problem) if self.is_wide else packed.takes_fp8(problem)

    def terms(self, problem: Problem) -> dict[str, Any]:
        own = {"multiples": (1, 1, packed.K_MULTIPLE), "quantises": not self.is_wide}
        takes = ("offsets", "norms", "rows", "global_scale", "row_scale")
        return own | {"takes": takes, "gates": True, "gathers": True, "group_biases": True}

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, packed_tiles.Tiles]]:
        return _launchable(packed_tiles.ranked(problem, self.is_wide, device), problem)

    def launches(self, problem: Problem, tiles: packed_tiles.Tiles, device: Device) -> list[Launch]:
        return packed.launches(problem, tiles, self.is_wide, device)

    def scratch_bytes(self, problem: Problem) -> int:
        return arrange_tokens.result_bytes(problem, self.is_wide)


class _Expanded(_Prefill):
    """With many rows, converting an MXFP4 weight once costs less than converting it for each tile."""

    def applies(self, problem: Problem) -> bool:
        a, fits = problem.a, not is_too_large_to_unpack(problem.b)
        if not (problem.b.row_scale and fits and a.data.dtype in source.PTX_TYPES and super().applies(problem)):
            return False
        return decode_tiles.scale_step(expand_weight.expanded(problem)) in (WHOLE, decode_tiles.STAGE_K)

    def terms(self, problem: Problem) -> dict[str, Any]:
        own = {"multiples": (1, 1, packed.K_MULTIPLE), "takes": ("offsets", "norms", "rows", "out_scale", "row_scale")}
        return own | _prefill_fuses(problem)

    def ranked(self, problem: Problem, device: Device) -> list[tuple[float, prefill_tiles.Tiles]]:
        options = prefill_tiles.ranked(expand_weight.expanded(problem), Rows.ALL, device)
        return _launchable(options, problem, expand_weight.seconds(problem, device))

    def launches(self, problem: Problem, tiles: prefill_tiles.Tiles, device: Device) -> list[Launch]:
        multiply = prefill.launch({Rows.ALL: expand_weight.expanded(problem)}, tiles, device, [expand_weight.AT])
        return [expand_weight.launch(problem), multiply]

    def scratch_bytes(self, problem: Problem) -> int:
        return problem.routing.groups * problem.n * expand_weight.expanded(problem).b.data.strides[0]


FP8_DESIGNS: dict[str, Design[Any]] = {
    "decode": _Decode(),
    "one_row": _OneRow(),
    "widened": _Widened(),
    "prefill": _Prefill(),
    "rebased": _Rebased(),
}
FOUR_BIT_DESIGNS: dict[str, Design[Any]] = {
    "packed": _Packed(True),
    "packed_fp8": _Packed(False),
    "expanded": _Expanded(),
}
DESIGNS = FP8_DESIGNS | FOUR_BIT_DESIGNS
