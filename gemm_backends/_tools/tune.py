"""`tune`: times every way to run some products and expert layers, and keeps the winners."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from gemm_backends._engine import tuning
from gemm_backends._engine.gemm import Output
from gemm_backends._formats.blocks import RECIPES, block_name
from gemm_backends._formats.encodings import WIDE_DTYPES, check_dtype
from gemm_backends._formats.format import ALL_RECIPES, FORMATS
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._ops.moe import layer_of
from gemm_backends._ops.moe_checks import Options, checked_options
from gemm_backends._ops.moe_plan import contenders
from gemm_backends._ops.prepare import prepare
from gemm_backends._ops.quantize import quantize
from gemm_backends._runtime import vendor
from gemm_backends._runtime.probe import describe, resolve
from gemm_backends._spec.problem import Gate
from gemm_backends._tools.bench import timing
from gemm_backends._tools.bench.bounds import check_fits, check_layer_fits
from gemm_backends._tools.bench.layers import LayerSize, random_tokens
from gemm_backends._tools.bench.suites import Groups, spans
from gemm_backends._tools.tune_gemm import tune_gemm
from gemm_backends._tools.tune_model import ROWS, Job, model_jobs


@dataclass(frozen=True)
class Tuned:
    """What `tune` found for one product. `activations` is a scaling, or "none" for `linear` with a wide input."""

    shape: tuple[int, int, int]
    recipe: str
    activations: str
    default: str
    default_us: float | None  # None if it could not run, or was wrong
    winner: str
    us: float
    candidates: int
    wrong: tuple[str, ...]  # the candidates whose results were, and which were not timed
    groups: int | None = None
    fused: str = ""  # what an expert layer's first GEMM, or a model's gated one, also does


def tune(
    shapes: Iterable[Sequence[int]] = (),
    recipes: str | Iterable[str] | None = None,
    *,
    device: torch.device | str | int | None = None,
    precision: str = "high",
    input_dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype | None = None,
    bias: bool = False,
    groups: int | None = None,
    moe: Iterable[Sequence[int]] = (),
    gate: str = "silu",
    model: str | os.PathLike[str] | None = None,
    rows: Iterable[int] | None = None,
) -> list[Tuned]:
    """Times the backends and their algorithms at each (m, n, k), with prepared weights, after checking their results.

    The winners go into the tuning file, and serve this process and later ones. `recipes` is by default the FP8 ones.
    `input_dtype` is that of `linear`'s input and of any bias, and by default of the output. With `groups` the shapes
    are those of `grouped_matmul`. `moe` lists expert layers with this `gate`, each as (tokens, top_k, experts, hidden,
    intermediate). `model` is a checkpoint, whose layers are tuned for each count of tokens in `rows`.
    """
    jobs = list_jobs(shapes, recipes, bias, groups, moe, gate, model, rows)
    return run_jobs(jobs, device, precision, input_dtype, out_dtype)


def list_jobs(
    shapes: Iterable[Sequence[int]],
    recipes: str | Iterable[str] | None,
    bias: bool,
    groups: int | None,
    moe: Iterable[Sequence[int]],
    gate: str,
    model: str | os.PathLike[str] | None,
    rows: Iterable[int] | None,
) -> list[Job]:
    sizes = [(m, n, k) for m, n, k in (_checked_sizes("shape", shape, "m", "n", "k") for shape in shapes)]
    layers = [LayerSize(*_checked_sizes("layer", layer, *LayerSize._fields)) for layer in moe]
    names = list(RECIPES) if recipes is None else [recipes] if isinstance(recipes, str) else list(recipes)
    for name in names:
        if name not in ALL_RECIPES:
            raise ValueError(f"a recipe is {name!r}; wanted one of {list(ALL_RECIPES)}")
    if groups is not None and not (_is_size(groups) and sizes):
        raise ValueError(f"groups is {groups!r}; wanted None, or a positive integer and shapes")
    counts = ROWS if rows is None else list(rows) if isinstance(rows, Iterable) else []
    if rows is not None and not (model is not None and counts and all(map(_is_size, counts))):
        raise ValueError(f"rows is {rows!r}; wanted None, or a list of positive integers and a model")
    checked_options(gate, "auto", "high", None)
    jobs = [Job(size, name, bias, groups=groups) for size in sizes for name in names]
    jobs += [Job(layer, name, bias, gate) for layer in layers for name in names]
    if model is not None and names:
        jobs += model_jobs(model, list(map(operator.index, counts)), None if recipes is None else names)
    return list(dict.fromkeys(jobs))


def run_jobs(
    jobs: list[Job],
    device: torch.device | str | int | None,
    precision: str,
    input_dtype: torch.dtype,
    out_dtype: torch.dtype | None,
    watched: Callable[[list[Job]], Iterable[Job]] = iter,
) -> list[Tuned]:
    """Checks them all before it times one."""
    options = checked_options("silu", "auto", precision, None)
    check_dtype("input_dtype", input_dtype, WIDE_DTYPES)
    check_dtype("out_dtype", out_dtype or input_dtype, WIDE_DTYPES)
    real = resolve(device)
    if vendor.capturing(real):
        raise RuntimeError("tune was called during a graph capture; wanted it before")
    for job in jobs:
        if isinstance(job.size, LayerSize):
            check_layer_fits(job.size, real)
        else:
            check_fits(job.size, real, job.groups or 1)
    tuning.check_writable()
    found: list[Tuned] = []
    with vendor.selected(real), torch.no_grad():
        for job in watched(jobs):
            case = _Case(job.recipe, real, options, input_dtype, out_dtype or input_dtype, job.bias)
            if isinstance(job.size, LayerSize):
                found += _tune_layer(
                    job.size, case._replace(options=checked_options(str(job.gate), "auto", precision, None))
                )
            else:
                found += _tune_product(job.size, job, case)
    return found


def _is_size(size: object) -> bool:
    return hasattr(size, "__index__") and not isinstance(size, bool) and operator.index(size) > 0


def _checked_sizes(kind: str, sizes: Sequence[int], *names: str) -> list[int]:
    match sizes:
        case [*each] if len(each) == len(names) and all(map(_is_size, each)):
            numbers = [operator.index(size) for size in each]
            if operator.mul(*sorted(numbers)[-2:]) < 2**56:
                return numbers
    wanted = f"{'three' if len(names) == 3 else 'five'} positive sizes ({', '.join(names)})"
    raise ValueError(f"a {kind} is {sizes!r}; wanted a list of {kind}s, each {wanted} that fit")


class _Case(NamedTuple):
    recipe: str
    device: torch.device
    options: Options
    input_dtype: torch.dtype
    out_dtype: torch.dtype
    bias: bool


class _Draws:
    def __init__(self, case: _Case) -> None:
        self._case, self._generator = case, torch.Generator(case.device).manual_seed(0)

    def wide(self, *shape: int) -> Tensor:
        """With rows and stretches of K of unequal size, so that a misplaced scale shows."""
        device, generator = self._case.device, self._generator
        values = torch.randn(shape, device=device, generator=generator, dtype=self._case.input_dtype)
        values *= 2 ** torch.rand(*shape[:-1], 1, device=device, generator=generator)
        return values.mul_(2 ** torch.arange(shape[-1], device=device).div(50).sin() / 8)

    def weights(self, shape: tuple[int, ...], bytes_read: int) -> list[ScaledTensor]:
        count, scaling = timing.input_sets(bytes_read, self._case.device), ALL_RECIPES[self._case.recipe][1]
        return [prepare(quantize(self.wide(*shape), scaling)) for _ in range(count)]

    def bias(self, shape: tuple[int, ...]) -> Tensor | None:
        return self.wide(*shape[:-1]) if self._case.bias else None


def _tune_product(size: tuple[int, int, int], job: Job, case: _Case) -> Iterator[Tuned]:
    (m, n, k), draws, groups, gate = size, _Draws(case), job.groups, cast(Gate | None, job.gate)
    shape, offsets = ((groups, n, k), Groups(groups).offsets(m, case.device)) if groups else ((n, k), None)
    sets = [(draws.wide(m, k), weight) for weight in draws.weights(shape, (m + n * min(m, groups or 1)) * k)]
    plain = Output((m, n // 2 if gate else n), case.out_dtype, draws.bias(shape), offsets=offsets, gate=gate)
    between = "mxfp8" if case.recipe == "mxfp8" else "1x128"  # what a gated GEMM may quantise its result to
    outputs: dict[str, Output] = {gate or "": plain}
    if gate:
        outputs[f"{gate}, {between}"] = plain._replace(dtype=FORMATS[between].dtype, out_format=FORMATS[between])
    # "auto" gives an MXFP4 weight MXFP8 or rowwise activations.
    scalings = [ALL_RECIPES[case.recipe][0], *["mxfp8", "rowwise"] * (case.recipe == "mxfp4"), *["none"] * (not groups)]
    scalings += [between] * (job.follows_gate and case.recipe in RECIPES)
    for activations in dict.fromkeys(scalings):
        inputs = [(x if activations == "none" else quantize(x, activations), weight) for x, weight in sets]
        for fused, output in outputs.items():
            found = functools.partial(Tuned, size, case.recipe, activations, groups=groups, fused=fused)
            yield tune_gemm(inputs, output, case.options.precision, found)


def _tune_layer(size: LayerSize, case: _Case) -> Iterator[Tuned]:
    """Each GEMM that `moe` might choose under "auto", with one random routing."""
    draws, (_, ids, weights) = _Draws(case), random_tokens(size, case.device)[0]
    owners, order = ids.flatten().sort()
    offsets = torch.searchsorted(owners, torch.arange(size.experts, device=case.device), right=True, out_int32=True)
    rows, busy = (order // size.top_k).int(), len(spans(offsets))
    stacks = [draws.weights(shape, busy * shape[1] * shape[2]) for shape in size.weight_shapes]
    biases = [draws.bias(shape) for shape in size.weight_shapes]
    x, description = draws.wide(size.tokens, size.hidden), describe(case.device)
    layer = layer_of(x, stacks[0][0], stacks[1][0], ids, weights, biases[0], biases[1], None, case.options, description)
    for problem in contenders(layer):
        a, gate, form = problem.a, problem.epilogue.gate, problem.epilogue.out_format
        stage, gathered = 0 if gate else 1, rows if problem.gathers else None
        wide = draws.wide(*a.data.shape)
        operand = wide.to(a.data.dtype) if a.is_wide else quantize(wide, a.block)
        more = {"offsets": offsets, "gate": gate, "out_format": form, "rows": gathered}
        output = Output(problem.out.shape, problem.out.dtype, biases[stage], **more)  # type: ignore[arg-type]
        parts = ["gather"] * problem.gathers + [gate or ""] + ([block_name(form.block)] if form else [])
        what = (problem.m, problem.n, problem.k), case.recipe, "none" if a.is_wide else block_name(a.block)
        found = functools.partial(Tuned, *what, groups=size.experts, fused=", ".join(parts))
        yield tune_gemm([(operand, weight) for weight in stacks[stage]], output, case.options.precision, found)
