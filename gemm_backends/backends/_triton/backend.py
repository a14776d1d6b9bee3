"""`triton`: our portable kernels, for any pair of blocks and encodings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gemm_backends._formats.blocks import round_up
from gemm_backends._formats.encodings import ANY_OUTPUT_AND_BIAS, WIDE_DTYPES, in_family
from gemm_backends.backends import PROTOCOL_VERSION, Device, Kernel, Problem, Route
from gemm_backends.backends._triton import choices, packed_tiles, rebasing, tiles
from gemm_backends.backends._triton.portable import Portable
from gemm_backends.backends._triton.tiles import VECTOR_BYTES

# What these kernels must gain over `hopper`'s, which overlap their neighbours and take less to compile and to launch.
BESIDE_HOPPER = 1.05
_MAX_DESCRIPTOR_STRIDE = 2**40 - 1
_LISTED = ("aligned", "fnuz", "rebased")  # the routes whose tiles the limits list


class TritonBackend:
    name = "triton"
    protocol_version = PROTOCOL_VERSION

    def unavailable(self, device: Device) -> str | None:
        return device.lacks_triton

    def routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        # Padding K can cut a block short, and so change the tiles.
        padded = replace(problem, k=round_up(problem.k, VECTOR_BYTES))

        def route(name: str, use: Portable, **terms: Any) -> Route:
            if problem.kind != "grouped_k":
                terms = {
                    "outputs": ANY_OUTPUT_AND_BIAS,
                    "accumulates": WIDE_DTYPES,
                    "gates": name != "cautious",
                } | terms
            if name not in ("large", "cautious"):
                terms = {"gathers": True, "group_biases": True, "quantises_out": use.holds_out_blocks} | terms
            takes = ("offsets", "rows", "out_scale", *["norms"] * (use.redo is not None))
            return Route(name, _seconds(name, use, device), takes=takes, **terms)

        aligned = {"multiples": (1, 1, VECTOR_BYTES), "operand_alignment": VECTOR_BYTES}
        usual = _default("aligned", padded, device)
        routes = [route("aligned", usual, **aligned), route("unaligned", _default("unaligned", problem, device))]
        if tiles.large_gemm_tiles(problem, device):
            terms = {"operand_alignment": VECTOR_BYTES, "max_stride_bytes": _MAX_DESCRIPTOR_STRIDE}
            routes.insert(0, route("large", _default("large", problem, device), **terms))  # first, to win a tie
        # Every finite OCP code has a FNUZ twin, so converting is exact, and brings FNUZ tensor cores into play.
        if usual.tile.dot == "float16" and (fnuz := _default("fnuz", _in_fnuz(padded), device)).tile.dot == "float8":
            routes.append(route("fnuz", fnuz, family="fnuz", **aligned))
        if rebasing.applies(problem, device):
            # Its last launch may overwrite the result, so the output's old values must not be part of that.
            use = _default("rebased", replace(padded, gathers=False), device)
            routes.append(route("rebased", use, accumulates=(), gathers=False, rebases=True, **aligned))
        if not device.is_measured:  # for when the others fail their checks
            cautious = route("cautious", _default("cautious", problem, device))
            routes.append(replace(cautious, seconds=2 * max(each.seconds for each in (cautious, *routes))))
        return routes

    grouped_routes = routes

    def four_bit_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        if problem.kind not in ("dense", "grouped") or not problem.b.is_packed:
            return "it streams only the weight of a dense or grouped product in four bits"

        def route(name: str, costs: str, tile: tiles.GemmTiles, **terms: Any) -> Route:
            return Route(
                name,
                device.portable_seconds(costs, *_packed_work(problem, tile, device), problem.k),
                outputs=ANY_OUTPUT_AND_BIAS,
                takes=("offsets", "rows", "out_scale", *problem.global_scales),
                **dict.fromkeys(("gates", "gathers", "group_biases"), True) | terms,  # type: ignore[arg-type]
                quantises_out=tiles.holds_out_blocks(problem, tile),
            )

        tile = packed_tiles.widening_tiles(problem, device)
        if not packed_tiles.fits(problem, tile, device):
            return "its four-bit kernel would need too long a grid"
        aligned = {"multiples": (1, 1, 2 * VECTOR_BYTES), "operand_alignment": VECTOR_BYTES}
        routes = [route("packed", "aligned", tile, **aligned), route("packed unaligned", "unaligned", tile)]
        if scaled := packed_tiles.scaled_tiles(problem, device):
            routes.insert(0, route("scaled", "aligned", scaled, **aligned))
        return routes

    def grouped_k_routes(self, problem: Problem, device: Device) -> Sequence[Route] | str:
        return "it needs both operands in FP8 for groups along K" if problem.a.is_wide else self.routes(problem, device)

    def portable(self, route: Route, problem: Problem, device: Device) -> Portable:
        if problem.is_packed:
            scaled = route.name == "scaled" and packed_tiles.scaled_tiles(problem, device)
            return Portable(problem, scaled or packed_tiles.widening_tiles(problem, device))
        use = _default(route.name, problem, device)
        return replace(use, tile=choices.chosen(route.choice, use.product, use.tile, device))

    def choices(self, route: Route, problem: Problem, device: Device) -> Sequence[tuple[int, ...]]:
        if route.name not in _LISTED:
            return []
        use = _default(route.name, problem, device)
        return list(choices.alternatives(use.product, use.tile, device))

    def listed_choices(self, route: Route, problem: Problem, device: Device) -> Sequence[tuple[int, ...]]:
        """Those that other sizes may take by default, and that `warmup` must therefore check."""
        return list(choices.listed(_default(route.name, problem, device).product, device)) * (route.name in _LISTED)

    def bind(self, route: Route, problem: Problem, device: Device, torch_device: torch.device) -> Kernel:
        return self.portable(route, problem, device).bind(device)


def _default(route: str, problem: Problem, device: Device) -> Portable:
    if route == "large" and (large := tiles.large_gemm_tiles(problem, device)):
        return Portable(problem, large, large=True)
    if route == "cautious":
        return Portable(problem, tiles.guarded_gemm_tiles(problem, device))
    if route == "rebased":
        redo = replace(tiles.best_tiles(problem, device, True, roomy=True), splits=1)
        return Portable(problem, tiles.best_tiles(rebasing.rowwise(problem), device, True), redo=redo)
    return Portable(problem, tiles.best_tiles(problem, device, route != "unaligned"))


def _seconds(route: str, use: Portable, device: Device) -> float:
    problem, splits = use.product, use.tile.splits
    seconds = device.portable_seconds(route, *_work(problem, use.tile, device, use.large), problem.k // splits)
    if splits > 1:
        seconds += device.pass_seconds(splits * problem.m * problem.n * torch.float32.itemsize)
    seconds += rebasing.seconds_around(use.problem, device) if use.redo else 0
    return seconds * (BESIDE_HOPPER if device.runs_hopper_kernels else 1)


def _work(problem: Problem, tile: tiles.GemmTiles, device: Device, large: bool) -> tuple[float, float, float]:
    """BF16 operations, FP8 operations and moved bytes."""
    count = tile.count(problem)
    runs = (problem.out.groups or 1) * tile.splits  # of K, each with tiles of its own
    longest = tile.k if device.facts.small_tiles else tiles.longest_dot(problem, device)
    # Idle SMs count as work. So do short steps along K, short tiles, and a scale for each column at every step.
    idle, steps = max(1.0, device.multiprocessors / (count * runs)), tiles.PROMOTION_INTERVAL / longest
    cost = device.costs["triton.tiles"]
    flops = 2 * count * tile.m * tile.n * (problem.k + runs * cost.epilogue_k) * idle * steps**cost.short_steps_compute
    flops *= getattr(cost, f"rows_{tile.m}", 1)
    flops *= cost.column_scales if tile.dot != "scaled" and not large and tiles.scales_columns(problem, tile) else 1
    # A grouped tile loads nothing while it finds its rows, which counts where K is short.
    moved_bytes = problem.operand_bytes + problem.out.bytes + bool(problem.groups) * count * tile.n * cost.epilogue_k
    moved_bytes *= idle**cost.idle_memory * steps**cost.short_steps_memory
    if tile.dot in ("float8", "scaled"):
        return 0.0, flops, moved_bytes
    # Codes are widened by way of float16, which slows a product that only streams them as much as any other.
    return flops * getattr(cost, tile.dot), 0.0, moved_bytes * cost.float16


def _packed_work(problem: Problem, tile: tiles.GemmTiles, device: Device) -> tuple[float, float, float]:
    """As `_work`. Converting a code in registers is taken to cost as much as loading it again."""
    count = tile.count(problem)
    cost, idle = device.costs["triton.tiles"], max(1.0, device.multiprocessors / count)
    flops = 2 * count * tile.m * tile.n * (problem.k + cost.epilogue_k) * idle * getattr(cost, f"rows_{tile.m}", 1)
    moved_bytes = (
        problem.operand_bytes * (1 if tile.dot == "scaled" else 2) + problem.out.bytes
    ) * idle**cost.idle_memory
    if tile.dot == "scaled":
        return 0.0, flops, moved_bytes
    return flops * getattr(cost, tile.dot) * packed_tiles.terms(problem, tile.dot), 0.0, moved_bytes


def _in_fnuz(problem: Problem) -> Problem:
    a, b = (
        replace(side, data=replace(side.data, dtype=in_family(side.data.dtype, "fnuz")))
        for side in (problem.a, problem.b)
    )
    return replace(problem, a=a, b=b)
