"""An expert layer as a sort, two grouped GEMMs and a sum, with each choice of activations and of feeding them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts.finish import quantisation_of
from gemm_backends._casts.miniature import Layout
from gemm_backends._casts.quantiser import bind_quantiser, quantiser_seconds
from gemm_backends._casts.routing import tiles
from gemm_backends._casts.routing.bound import Sorted, bind_combine, bind_sort, bind_spread, empty_rows
from gemm_backends._engine.executor import runs_by_address
from gemm_backends._engine.gemm import Gemm, Output
from gemm_backends._engine.matrices import Side
from gemm_backends._formats.blocks import WHOLE, Block, block_name, parse_format, partner_blocks
from gemm_backends._formats.encodings import in_family
from gemm_backends._formats.format import FORMATS, Format
from gemm_backends._formats.stored import Stored
from gemm_backends._ops.linear_plan import taken_wide
from gemm_backends._ops.moe_layer import Layer, Run, Weight
from gemm_backends._runtime import vendor
from gemm_backends._runtime.cache import Bound
from gemm_backends._spec.errors import UnsupportedError
from gemm_backends._spec.plan import Plan

_ROWWISE = FORMATS["rowwise"]


@dataclass(frozen=True)
class Grouped:
    """Sort, two grouped GEMMs, combine."""

    layer: Layer
    tokens: Format | None  # None keeps them wide
    first: Gemm
    second: Gemm
    seconds: float
    # A GEMM's activations, if its route takes them wide and quantises them itself.
    taken: tuple[Side | None, Side | None] = (None, None)
    resizable: bool = False  # it is the first choice for every number of tokens in its range

    @property
    def quantised(self) -> int:
        return (not self.first.problem.a.is_wide) + (not self.second.problem.a.is_wide)

    def routes(self) -> str:
        return ", ".join(dict.fromkeys(gemm.plan().title for gemm in (self.first, self.second)))

    def steps(self) -> tuple[str | Plan, ...]:
        cast = f"quantise each token to {block_name(self.tokens.block)}" if self.tokens else "keep the tokens wide"
        cast = "leave the tokens for the first GEMM to quantise" if self.taken[0] else cast
        feed = "the first GEMM gathers its rows" if self.first.problem.gathers else "write each to its rows"
        combine = "combine: add each token's weighted rows in float32, in slot order"
        return f"sort the slots by expert; {cast}; {feed}", self.first.plan(), self.second.plan(), combine

    def bind(self) -> Bound[Run]:
        place, plans = self.layer.x.device, list[Plan]()

        def revise(wide: Side | None, plan: Plan) -> Plan:
            plans.append(taken_wide(plan, wide) or plan)
            return plans[-1]

        first = self.first.bind(place, functools.partial(revise, self.taken[0]), self.resizable)
        chosen = plans[-1]
        second = self.second.bind(place, functools.partial(revise, self.taken[1]), self.resizable)
        if any(wide and not plan.adapted.a.is_wide for wide, plan in zip(self.taken, (chosen, plans[-1]), strict=True)):
            raise UnsupportedError("the route that was to quantise the activations cannot run")
        releases = chosen.route.starts_early and runs_by_address(chosen)
        way = replace(self, layer=None)  # type: ignore[arg-type]  # a cached plan must keep no tensor alive

        def resize(layer: Layer) -> Run | None:
            slots = (layer.ids.numel(),)
            if first.resize and second.resize and (up := first.resize(slots)) and (down := second.resize(slots)):
                return way._around(layer, up, down, releases)
            bound = (other := way.for_layer(layer)) and replace(other, resizable=False).bind()
            return bound.run if bound and bound.lasting else None

        run = self._around(self.layer, first.run, second.run, releases)
        return Bound(run, first.lasting and second.lasting, resize if self.resizable else None)

    def for_layer(self, layer: Layer) -> "Grouped | None":
        """For one that differs only in its number of tokens, within their range."""
        counts = len(layer.x), layer.ids.numel()
        first, second = (gemm.with_rows(counts[1:]) for gemm in (self.first, self.second))
        up, down = (wide and wide.with_rows(rows) for wide, rows in zip(self.taken, counts, strict=True))
        return replace(self, layer=layer, first=first, second=second, taken=(up, down)) if first and second else None

    def _around(self, layer: Layer, first: Run, second: Run, releases: bool) -> Run:
        """Puts the sort in front of the bound GEMMs, and the sum behind."""
        feed, gathers, target = self._bind_feed(layer, releases), self.first.problem.gathers, self.second.problem.out
        results = torch.empty((layer.ids.numel(), target.shape[1]), dtype=target.dtype, device="meta")
        combine = bind_combine(results, layer.ids, layer.weights, layer.out, layer.experts, layer.device, True)
        allocate = vendor.allocator_like(layer.out, layer.x.device)
        is_wide = self.first.problem.epilogue.out_format is None

        def run(x: Tensor, ids: Tensor, weights: Tensor, up: Stored, down: Stored, *rest: Any) -> Tensor:
            # Each stage's result takes the name of its input, which frees that.
            (offsets, rows, places), data, scale = feed(x, ids)
            named = {"offsets": offsets, "rows": rows, **up.named} if gathers else {"offsets": offsets, **up.named}
            data = first(data, scale, up.data, up.scale, rest[0], None, named)
            data, scale = (data, None) if is_wide else data
            data = second(data, scale, down.data, down.scale, rest[1], None, {"offsets": offsets, **down.named})
            out = allocate() if rest[2] is None else rest[2]
            combine(data, places, ids, weights, out)
            return out

        return run

    def _bind_feed(
        self, layer: Layer, releases: bool
    ) -> Callable[[Tensor, Tensor], tuple[Sorted, Tensor, Tensor | None]]:
        how = quantisation_of(self.tokens) if self.tokens else None
        spreads = not self.first.problem.gathers
        if spreads or (how and tiles.quantises_beside(Layout.of(layer.x), how, layer.ids.numel(), layer.experts)):
            return bind_spread(layer.x, layer.ids, layer.experts, how, layer.device, releases, spreads)
        sort = bind_sort(layer.ids, layer.experts, layer.device, releases)
        if how is None:
            return lambda x, ids: (sort(ids), x, None)
        quantise = bind_quantiser(layer.x, how, layer.device)

        def feed(x: Tensor, ids: Tensor) -> tuple[Sorted, Tensor, Tensor | None]:
            data, scale = quantise(x, None)  # first, since the sort's kernels can start behind it and it cannot
            return sort(ids), data, scale

        return feed


def _formats(layer: Layer) -> tuple[list[Format | None], list[Format | None]]:
    """Those that the tokens may have, and the intermediate, whose blocks must lie within one tile of the first GEMM."""

    def native(scaling: Block | str) -> Format:
        form = parse_format("activations", scaling)
        return form._replace(dtype=in_family(form.dtype, layer.device.facts.encodings))

    if layer.activations == "none" or (layer.activations == "auto" and not layer.device.is_gpu):
        return [None], [None]
    is_rebased, span = "norms" in layer.down.held.named, layer.down.block[1]
    is_mx = is_rebased or layer.down.held.scale.dtype != torch.float32
    # A re-based weight has one scale for each row, and so meets 1x128 blocks with no pass to re-base them.
    inner = [native("1x128")] * (not is_mx or is_rebased or span == WHOLE or span % 128 == 0)
    inner += [native("mxfp8")] * is_mx
    if layer.activations != "auto":
        named = native(layer.activations)
        return [named], [named if named.block[0] == 1 and 0 < named.block[1] <= 128 else inner[0]]
    # Under a scale that rows share, one large row would flush the others to zero.
    partners = partner_blocks(layer.gate_up.block, layer.gate_up.held.scale.dtype)
    tokens = [native((1, columns)) for _, columns in partners]
    tokens += [native("rowwise")] * ("row_scale" in layer.gate_up.held.named)
    # NVFP4 is not exact in FP8, so FP8 activations would gain nothing against it.
    first, second = (weight.held.global_scale is None for weight in (layer.gate_up, layer.down))
    return [*tokens * first, None], [*inner * second, None]


def _gemm(layer: Layer, data: Tensor, scale: Tensor | None, form: Format | None, weight: Weight, **more: Any) -> Gemm:
    width, offsets = weight.shape[1] // (2 if "gate" in more else 1), _integers(layer.experts)
    dtype = more["out_format"].dtype if more.get("out_format") else layer.inner_dtype
    output = Output((layer.ids.numel(), width), dtype, weight.bias, offsets=offsets, **more)
    side = Side.of(data, scale, form.block if form else (1, WHOLE))
    return Gemm(side, weight.held, weight.flipped, output, layer.precision, layer.backend, layer.device).for_own_rows()


def _integers(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int32, device="meta")


def _feeds(layer: Layer, form: Format | None) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None, float]]:
    """The first GEMM's operand, the rows that it gathers if it does, and the time that making the operand takes."""
    x, device, slots, how = layer.x, layer.device, layer.ids.numel(), quantisation_of(form) if form else None
    if tiles.can_spread(x.shape[1], how):
        data, scale = empty_rows((slots, x.shape[1]), x.dtype, how, device)
        yield data, scale, None, tiles.spread_seconds(slots, layer.experts, x.nbytes + data.nbytes, device)
        # A kernel for four bits copies its tokens in any case, and so gathers them for nothing.
        if tiles.sorts_in_one_launch(slots, layer.experts) and layer.gate_up.held.length is None:
            return
    if how is None:
        yield x, None, _integers(slots), 0.0
    else:
        data, scale = empty_rows((len(x), x.shape[1]), x.dtype, how, device)
        yield data, scale, _integers(slots), quantiser_seconds(x, how, device, False)


def grouped_candidates(layer: Layer, refusals: list[UnsupportedError]) -> Iterator[Grouped]:
    device, slots, (tokens, inner) = layer.device, layer.ids.numel(), _formats(layer)
    combined_bytes = slots * layer.x.shape[1] * layer.inner_dtype.itemsize + layer.out.nbytes
    shared = tiles.sort_seconds(slots, layer.experts, device) + device.pass_seconds(combined_bytes)

    def seconds_of(gemm: Gemm) -> float | None:
        try:
            return gemm.plan().seconds
        except UnsupportedError as error:
            refusals.append(error)
            return None

    def taking(x: Tensor, weight: Weight, **more: Any) -> Iterator[tuple[Gemm, Side, float]]:
        """The GEMM of an MXFP4 weight that is exact by rows, if its route quantises `x` to match."""
        if layer.activations in ("auto", _ROWWISE.block) and device.is_gpu and "row_scale" in weight.held.named:
            operand = empty_rows((len(x), x.shape[1]), x.dtype, quantisation_of(_ROWWISE), device)
            gemm, wide = _gemm(layer, *operand, _ROWWISE, weight, **more), Side.of(x, None, (1, WHOLE))
            if (seconds := seconds_of(gemm)) is not None and taken_wide(gemm.plan(), wide):
                yield gemm, wide, seconds + device.moving_seconds(gemm.problem.m * x.shape[1] * (x.itemsize - 1))

    def second_ways() -> Iterator[tuple[Format | None, Gemm, Side | None, float]]:
        shape = (slots, layer.down.shape[2])
        for between in inner:
            operand = empty_rows(shape, layer.inner_dtype, quantisation_of(between) if between else None, device)
            gemm = _gemm(layer, *operand, between, layer.down)
            if (seconds := seconds_of(gemm)) is not None:
                yield between, gemm, None, seconds
        for way in taking(torch.empty(shape, dtype=layer.inner_dtype, device="meta"), layer.down):
            yield None, *way

    feeds = [(form, feed) for form in tokens for feed in _feeds(layer, form)]

    @functools.cache
    def first_ways(between: Format | None) -> list[tuple[Format | None, Gemm, Side | None, float]]:
        epilogue, ways = {"gate": layer.gate, "out_format": between}, []
        for form, (data, scale, rows, feeding) in feeds:
            gemm = _gemm(layer, data, scale, form, layer.gate_up, **epilogue, rows=rows)
            if (seconds := seconds_of(gemm)) is not None:
                ways.append((form, gemm, None, feeding + seconds))
        return [*ways, *((None, *way) for way in taking(layer.x, layer.gate_up, **epilogue, rows=_integers(slots)))]

    for between, second, second_wide, later in second_ways():
        for form, first, first_wide, earlier in first_ways(between):
            yield Grouped(layer, form, first, second, shared + earlier + later, (first_wide, second_wide))
