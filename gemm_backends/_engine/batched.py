"""A GEMM with a matrix of `b` for each of `a`: on a backend's batched route, or as groups of equal size."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gemm_backends._engine import unpacking
from gemm_backends._engine.gemm import Gemm, Output, Run
from gemm_backends._engine.matrices import Side
from gemm_backends._formats.encodings import as_bits
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.views import can_view
from gemm_backends._runtime import vendor
from gemm_backends._runtime.cache import Bound
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.plan import Plan

_MAX_GROUPED_ROWS = 2**31 - 1  # offsets are int32

_Reshape = Callable[[Tensor], Tensor]


class BatchedGemm:
    """Plans and binds as `Gemm` does. The leading axes of both operands broadcast to the output's."""

    notes: tuple[str, ...] = ()

    def __init__(
        self,
        a: Stored,
        a_flipped: bool,
        b: Stored,
        b_flipped: bool,
        output: Output,
        precision: str,
        backend: str | None,
        device: Device,
    ) -> None:
        self.leading, self.m = output.shape[:-2], output.shape[-2]
        self.count, options = math.prod(self.leading), (precision, backend, device)
        self.unpacks, self.device = (a.length, b.length), device
        a, b = unpacking.as_unpacked(a), unpacking.as_unpacked(b)
        if math.prod(b.like.shape[:-2]) == 1:
            self.of_a, self.of_b = _as_it_is, _only_matrix
            side = Side.of(a.data, a.scale, a.block, a_flipped)
            self.gemms = [Gemm(side, _reshaped(b, _only_matrix), b_flipped, output, *options)]
            return

        self.of_a = self.of_b = self._stacked
        copied = (name for name, side in (("a", a), ("b", b)) if self._copies(side.data) or self._copies(side.scale))
        self.notes = tuple(f"{name}: copy to one batch axis" for name in copied)
        a, b = _reshaped(a, self._stacked), _reshaped(b, self._stacked)
        batched = output._replace(batched=True)
        self.gemms = [Gemm(Side.of_weight(a, a_flipped, "batched"), b, b_flipped, batched, *options)]
        if self.count * self.m <= _MAX_GROUPED_ROWS:
            offsets = torch.empty(self.count, dtype=torch.int32, device="meta")
            grouped = output._replace(bias=self._for_each_group(output.bias), offsets=offsets)
            side = Side.of(a.data, a.scale, a.block, a_flipped)
            # As the batch is, so that their times compare.
            self.gemms.append(Gemm(side, b, b_flipped, grouped, *options).for_own_rows())

    def _copies(self, tensor: Tensor) -> bool:
        return not can_view(tensor.expand(*self.leading, *tensor.shape[-2:]), (self.count, *tensor.shape[-2:]))

    def _stacked(self, tensor: Tensor) -> Tensor:
        if tensor.shape[:-2] == (self.count,):
            return tensor
        matrix = tensor.shape[-2:]
        return as_bits(tensor).expand(*self.leading, *matrix).reshape(self.count, *matrix).view(tensor.dtype)

    def _for_each_group(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.expand(self.count, -1)

    def _ranked(self) -> list[tuple[Plan, Gemm]]:
        found, refusals = [], []
        for gemm in self.gemms:
            try:
                found.append((gemm.plan(), gemm))
            except UnsupportedError as refusal:
                refusals.append(refusal)
        if not found:
            raise refusals[0]
        return sorted(found, key=lambda pair: pair[0].seconds)

    def plan(self) -> Plan:
        plan, *others = (plan for plan, _ in self._ranked())
        rejected = dict(plan.rejected)
        for other in others:  # a backend that lacks this kind of route may have the other
            rejected |= {name: why for name, why in other.rejected.items() if _lacks(rejected.get(name))}
            rejected |= {other.backend: "expected to be no faster"} if other.backend != plan.backend else {}
        return dataclasses.replace(
            plan, notes=unpacking.notes(self.unpacks) + self.notes + plan.notes, rejected=rejected
        )

    def bind(self, device: torch.device) -> Bound[Run]:
        *better, last = (gemm for _, gemm in self._ranked())
        for gemm in better:
            try:
                return self._bind(gemm, device)
            except UnsupportedError:
                continue
        return self._bind(last, device)

    def _bind(self, gemm: Gemm, device: torch.device) -> Bound[Run]:
        bound, of_a, of_b, m = gemm.bind(device), self.of_a, self.of_b, self.m
        is_grouped = gemm.problem.kind == "grouped"
        # Made in each call, so that no stream or graph depends on memory that the call cache may drop.
        ends = (
            functools.partial(torch.arange, m, m * (self.count + 1), m)
            if m
            else functools.partial(torch.zeros, self.count)
        )

        def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, out: Any, named: Any) -> Any:
            named = _each(named, of_b)
            if is_grouped:
                bias, named["offsets"] = self._for_each_group(bias), ends(dtype=torch.int32, device=device)
            return bound.run(of_a(a), of_a(a_scale), of_b(b), of_b(b_scale), bias, out, named)

        return Bound(vendor.on_device(device, unpacking.unpacking(run, self.unpacks, self.device)), bound.lasting)


def _lacks(reason: str | None) -> bool:
    return reason in ("it has no batched product", "it has no grouped product")


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _only_matrix(tensor: Tensor) -> Tensor:
    return tensor.view(tensor.shape[-2:])


def _each(named: Mapping[str, Tensor], reshape: _Reshape) -> dict[str, Tensor]:
    return {name: reshape(tensor) for name, tensor in named.items()}


def _reshaped(side: Stored, reshape: _Reshape) -> Stored:
    data, scale = reshape(side.data), reshape(side.scale)
    return Stored(data, scale, side.block, side.extent, side.holding, _each(side.named, reshape))
