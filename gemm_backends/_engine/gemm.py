"""One GEMM, described once from example tensors, then planned and bound for every call like it."""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gemm_backends._casts.finish import quantisation_of
from gemm_backends._casts.quantiser import empty_result
from gemm_backends._engine import executor, known_answer, registry, runners, tuning, unpacking
from gemm_backends._engine.matrices import Side, describe_scales
from gemm_backends._engine.planner import make_plan, plan_like
from gemm_backends._engine.ranges import Ranges
from gemm_backends._engine.runners import Run as Run
from gemm_backends._engine.steps import operand_steps
from gemm_backends._formats.encodings import in_family
from gemm_backends._formats.format import WHOLE, Format
from gemm_backends._formats.stored import Stored
from gemm_backends._formats.views import can_view, overlaps_itself
from gemm_backends._runtime import compiling, vendor
from gemm_backends._runtime.cache import Bound, Cache
from gemm_backends._spec import rows
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import NotWhileCapturing, UnsupportedError
from gemm_backends._spec.plan import Plan
from gemm_backends._spec.problem import Epilogue, Gate, Kind, Matrix, Precision, Problem, Route
from gemm_backends.backends import Backend, Kernel

# Why a route that was offered could not be bound, by (problem, device, backend, route).
_refusals: Cache[str] = Cache()
_warned: Cache[bool] = Cache()

_WIDENED_FNUZ = (
    "FNUZ may hold codes with no OCP twin, so this runs at the BF16 rate or below. `prepare` converts a weight that "
    "has none, and `reencode(allow_lossy=True)` any"
)


class Output(NamedTuple):
    """The output's side of a GEMM."""

    shape: tuple[int, ...]  # of the result: with a gate, half as wide as the product
    dtype: torch.dtype  # that of `out_format`, if there is one
    bias: Tensor | None = None  # [N], or of a grouped one [G, N]
    out: Tensor | None = None  # never with `out_format`
    accumulate: bool = False  # never with a gate or `out_format`
    offsets: Tensor | None = None  # of a grouped one
    gate: Gate | None = None
    out_format: Format | None = None  # the result is then native codes and their scales, as `quantize` gives
    rows: Tensor | None = None  # contiguous int32 [M]: the row of `a` that each of the product's is
    along_k: bool = False  # the offsets cut K, and `shape` is [G, M, N]
    batched: bool = False  # both operands have one leading axis, which is all of those of `shape`. Never with a gate

    @property
    def kind(self) -> Kind:
        if self.offsets is None:
            return "batched" if self.batched else "dense"
        return "grouped_k" if self.along_k else "grouped"

    def named(self, weight: Stored) -> Mapping[str, Tensor]:
        """The last argument of a `Run`."""
        own = {name: tensor for name, tensor in (("offsets", self.offsets), ("rows", self.rows)) if tensor is not None}
        return {**own, **weight.named} if own else weight.named


class Gemm:
    def __init__(
        self, a: Side, b: Stored, b_flipped: bool, output: Output, precision: str, backend: str | None, device: Device
    ) -> None:
        out, bias, offsets, kind, form = output.out, output.bias, output.offsets, output.kind, output.out_format
        if out is not None and overlaps_itself(out):
            raise ValueError(f"out has shape {tuple(out.shape)} and strides {out.stride()}; wanted no overlap")
        self.a, self.b = a, Side.of_weight(b, b_flipped, kind, a.operand.data.shape[1])
        self.unpacks = self.a.unpacks, self.b.unpacks
        self.copies_offsets = offsets is not None and not offsets.is_contiguous()
        self.out_shape, self.backend, self.device = output.shape, backend, device
        self.out_given = out is not None
        *leading, n = output.shape
        is_stack = kind in ("batched", "grouped_k")
        shape = (math.prod(leading[:-1]), leading[-1], n) if is_stack else (math.prod(leading), n)
        self.out_is_matrix = out is not None and can_view(out, shape)

        form = form and form._replace(dtype=in_family(form.dtype, device.facts.encodings))
        if out is not None and self.out_is_matrix:
            target = (Matrix.of_stack if is_stack else Matrix.of)(out.view(shape))
        else:
            target = Matrix.dense(form.dtype if form else output.dtype, (shape[-2], n))
            target = target.stacked(shape[0] if is_stack else None)
        scales = None
        if form:
            scales = describe_scales(empty_result(output.shape, quantisation_of(form), device, "meta")[1], form.block)
        biases = None if bias is None else Matrix.of(bias if kind == "grouped" else bias[None])
        self.problem = Problem(
            *(target.shape[0], target.shape[1] * (2 if output.gate else 1), a.operand.data.shape[1]),
            *(a.operand, self.b.operand, target),
            epilogue=Epilogue(biases, output.accumulate, 1.0, output.gate, form, scales),
            precision=cast(Precision, precision),
            kind=kind,
            gathers=output.rows is not None,
        )
        problem, self.tuned = self.problem, None
        self.tuned_rows = tuning.tuned_rows(device, problem.n, problem.k)
        if problem.m in self.tuned_rows and kind in ("dense", "grouped"):
            self.tuned = tuning.lookup(device, problem)
        shares_plan = rows.has_ranges(problem) and problem.m not in self.tuned_rows and registry.knows_ranges(backend)
        self.ranges = Ranges(problem, device, backend, out is None) if shares_plan else None
        self.timed_rows = (
            rows.range_top(problem.m) if shares_plan else problem.m
        )  # those that its time is predicted for
        self._is_exact = False
        self._shared: tuple[Mapping[str, Backend], Plan | None] | None = None

    def for_own_rows(self) -> "Gemm":
        """Makes it take the route that is best for these very rows, even `with_rows` that are others."""
        self.timed_rows, self._is_exact = self.problem.m, True
        return self

    def plan(self, failure: Callable[[str, Route], str | None] | None = None) -> Plan:
        """Passes over the routes that have a `failure`: by default, those known to have failed."""
        backends = registry.backends()
        if self.backend is not None and self.backend not in backends:
            raise ValueError(f"backend is {self.backend!r}; wanted one of {list(backends)}")
        failure, owns_out = failure or self._known_failure, not self.out_given
        shared, plan = self._shared_plan(backends), None
        shared = None if shared and failure(shared.backend, shared.route) else shared
        if shared:
            is_own = shared.problem.m == self.problem.m
            plan = (
                shared if is_own else plan_like(shared, self.problem, self.device, backends[shared.backend], owns_out)
            )
        plan = plan or make_plan(
            *(self.problem, self.device, backends),
            pinned=self.backend,
            owns_out=owns_out,
            failure=failure,
            tuned=self.tuned,
        )
        notes = unpacking.notes(self.unpacks) + ("a: copy to merge the leading axes",) * self.a.copies
        notes += ("offsets: copy to contiguous memory",) * self.copies_offsets
        notes += ("out: work on a contiguous copy",) * (self.out_given and not self.out_is_matrix)
        remarks = (_WIDENED_FNUZ,) * _widens_fnuz(plan, self.device)
        elements = self.timed_rows * self.problem.k, self.problem.b.data.bytes
        seconds = (shared or plan).seconds + unpacking.seconds(elements, self.unpacks, self.device)
        return dataclasses.replace(plan, seconds=seconds, notes=notes, remarks=plan.remarks + remarks)

    def _shared_plan(self, backends: Mapping[str, Backend]) -> Plan | None:
        if self.ranges and not (self._shared and self._shared[0] is backends):
            plan = self.ranges.best(self.timed_rows) if self._is_exact else self.ranges.plan(self.problem.m)
            self._shared = backends, plan
        return self._shared and self._shared[1]

    @property
    def has_one_plan(self) -> bool:
        """For all counts of its range, however they are aligned."""
        return self.ranges is not None and self.ranges.has_one_plan(self.problem.m)

    def _known_failure(self, backend: str, route: Route) -> str | None:
        refusal = _refusals.entries.get((self.problem, self.device, backend, route.name))
        return refusal or known_answer.failure(self.device, backend, route)

    def bind(
        self, device: torch.device, revise: Callable[[Plan], Plan] = lambda plan: plan, resizable: bool = False
    ) -> Bound[Run]:
        """Binds the best plan that proves to work. `revise` may take steps off the executor's hands.

        If it is `resizable`, any `resize` takes the output's leading axes, of as many rows as share this plan.
        """
        failures: dict[tuple[str, str], str] = {}
        # A capture may take a kernel on the word of its kind, but the next eager call must check the kernel itself.
        lasting = self.device.provisional is None and (self.device.is_measured or not vendor.capturing(device))
        likely = self.ranges.for_likely_rows(functools.partial(self.ranges.bind, device)) if self.ranges else None
        while True:
            plan = revise(self.plan(lambda backend, route: failures.get((backend, route.name))))
            route = (plan.backend, plan.route.name)
            try:
                with compiling.alongside(likely):
                    run = self.bind_plan(plan, device)
                break
            except NotWhileCapturing as error:
                failures[route], lasting = str(error), False
            except UnsupportedError as error:
                if plan.route.choice:  # a tuned choice that is not there is no fault of its route
                    self.tuned = None
                    continue
                failures[route] = _refusals.put((self.problem, self.device, *route), str(error))
        if self.device.provisional and self.backend is None:
            failures["the vendor library", "every route"] = self.device.provisional
        _warn_once(self.device, failures, plan)
        resize = self._resizer(plan, device) if resizable and lasting and not failures else None
        return Bound(vendor.on_device(device, run), lasting, resize)

    def with_rows(self, leading: Sequence[int]) -> "Gemm | None":
        """The product of tensors like these, with other `leading` axes. None unless those rows may share its plan."""
        if self.ranges is None or (m := math.prod(leading)) in self.tuned_rows:
            return None
        if (form := self.problem.epilogue.out_format) and form.block[0] != 1 and math.prod(leading[:-1]) > 1:
            return None  # each matrix of the result has blocks of its own
        other = copy.copy(self)
        other.problem, other.out_shape = rows.with_rows(self.problem, m), (*leading, self.out_shape[-1])
        other.ranges = self.ranges._replace(problem=other.problem)
        return other

    def _resizer(self, plan: Plan, device: torch.device) -> Callable[[Sequence[int]], Run | None] | None:
        """For a plan that is one kernel, whose backend can bind it to other rows."""
        route, problem = plan.route, self.problem
        is_direct = executor.runs_by_address(plan) and not (self.a.copies or plan.steps.taller_out)
        if not (route.planned_rows and is_direct and self.unpacks == (None, None)) or problem.a.global_scale:
            return None
        backend: Any = registry.backends()[plan.backend]
        kernel_for, width = backend.bind_rows(route, plan.adapted, self.device, device), self.out_shape[-1]
        taking, runner = executor.taking(plan), self._runners(plan, device)
        # A single scale lies the same at every count.
        has_one_scale = route.a_scales and route.a_scales.block == problem.a.block == (WHOLE, WHOLE)

        def needs_steps(m: int) -> bool:
            if m % route.multiples[0] or not route.a_scales or has_one_scale:
                return m % route.multiples[0] > 0
            a, shapes = rows.with_rows(problem, m).a, ((m, problem.k), (m, plan.adapted.k))
            return operand_steps(a, *shapes, route, route.a_scales)[1] != plan.steps.a

        def resize(leading: Sequence[int]) -> Run | None:
            if (m := math.prod(leading)) in self.tuned_rows or needs_steps(m):
                return None
            return vendor.on_device(device, runner(taking(kernel_for(m)), (*leading, width)))

        return vendor.on_device(device, resize)

    def bind_plan(self, plan: Plan, device: torch.device) -> Run:
        """Raises `UnsupportedError` if the plan has no kernel, or fails its check."""
        backend = registry.backends()[plan.backend]
        with vendor.selected(device):
            known_answer.require(plan, backend, self.device, device)
            run = self._runners(plan, device)(executor.bind(plan, backend, self.device, device), self.out_shape)
        return unpacking.unpacking(run, self.unpacks, self.device)

    def _runners(self, plan: Plan, device: torch.device) -> Callable[[Kernel, tuple[int, ...]], Run]:
        """A function of the plan's kernel and the result's shape."""
        problem, taller, is_padded = self.problem, plan.steps.taller_out, plan.adapted.m != self.problem.m
        needs_matrices = self.a.copies or problem.a.global_scale or not executor.runs_by_address(plan)
        minds_offsets = problem.kind == "grouped" and (self.copies_offsets or is_padded or not self.device.is_gpu)
        has_keywords, form = executor.needs_keywords(plan), problem.epilogue.out_format

        def runner(kernel: Kernel, shape: tuple[int, ...]) -> Run:
            if needs_matrices:
                kernel = runners.with_matrices(kernel, self.a, self.b, problem)
            if minds_offsets:
                kernel = runners.with_offsets(kernel, math.prod(shape[:-1]), not self.device.is_gpu, is_padded)
            if self.out_given:
                return runners.into_given(kernel, self.out_is_matrix, has_keywords, problem)
            whole = plan.adapted.out.shape if taller else shape
            allocate = vendor.allocator(whole, problem.out.dtype, device)
            if form:
                scales = empty_result(shape, quantisation_of(form), self.device, "meta")[1]
                return runners.into_quantised(kernel, allocate, vendor.allocator_like(scales, device))
            return runners.into_new(kernel, allocate, has_keywords, shape if taller else None)

        return runner


def _widens_fnuz(plan: Plan, device: Device) -> bool:
    dtypes = (plan.adapted.a.data.dtype, plan.adapted.b.data.dtype)
    return any(in_family(dtype, "ocp") in set(device.facts.multiplies) - {dtype} for dtype in dtypes)


def _warn_once(device: Device, failures: dict[tuple[str, str], str], plan: Plan) -> None:
    """One warning for a call, and none for a route and reason that have had one, whatever the shape."""
    news = [(route, reason) for route, reason in failures.items() if (device, route, reason) not in _warned.entries]
    for route, reason in news:
        _warned.put((device, route, reason), True)
    if news:
        titles: dict[str, list[str]] = {}
        for (backend, name), reason in news:
            titles.setdefault(reason, []).append(f"{backend} ({name})")
        reasons = "; ".join(f"{', '.join(routes)}: {reason}" for reason, routes in titles.items())
        warnings.warn(f"gemm_backends passes over {reasons}. It runs {plan.title} instead", stacklevel=2)
