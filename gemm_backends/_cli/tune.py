"""`gemm-backends tune`."""

from typing import Annotated, Any

import typer

from gemm_backends._cli import options
from gemm_backends._cli.info import environment, print_environment
from gemm_backends._cli.output import as_json, number, print_table, shape_text, with_progress
from gemm_backends._engine import tuning
from gemm_backends._runtime.probe import resolve
from gemm_backends._spec.errors import printable
from gemm_backends._tools.tune import Tuned, list_jobs, run_jobs
from gemm_backends._tools.tune_model import ROWS


def tune(
    shape: options.Shapes = None,
    groups: options.Groups = None,
    moe: options.Layers = None,
    gate: options.Gate = None,
    model: Annotated[str | None, typer.Option(metavar="FOLDER", help="A checkpoint, for its layers.")] = None,
    rows: Annotated[list[int] | None, typer.Option(min=1, help=f"Tokens, for --model. Default: {ROWS}.")] = None,
    recipe: options.Recipes = None,
    precision: options.Precision = "high",
    input_dtype: options.WideType = "bfloat16",
    out_dtype: Annotated[Any, typer.Option(parser=str, metavar="TYPE", help="Default: the input's.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Tune the products that add a bias.")] = False,
    device: options.RealDevice = None,
    json: options.Json = False,
) -> None:
    """Time every way to run these products, and keep the winners. The exit status is 1 if a candidate was wrong."""
    real = resolve(device)
    if not (shape or moe) and model is None:
        raise ValueError("there is nothing to tune; wanted a --shape, a --moe or a --model")
    if rows and model is None:
        raise ValueError("--rows is given but no --model; wanted both, or no --rows")
    if bias and not (shape or moe):
        raise ValueError(
            "--bias is given, but a --model's layers have their own; wanted a --shape or a --moe, or no --bias"
        )
    options.check_groups(groups, shape)
    if gate and not moe:
        raise ValueError(f"--gate is {gate} but no --moe is given; wanted both, or no --gate")
    sizes, layers = list(map(options.parse_size, shape or ())), list(map(options.parse_layer, moe or ()))
    jobs = list_jobs(sizes, recipe or None, bias, groups, layers, gate or "silu", model, rows or None)
    with options.fitting_in_memory():
        results = run_jobs(jobs, real, precision, input_dtype, out_dtype, lambda each: with_progress(each, "Tuning"))
    if json:
        print(as_json(environment(real) | {"file": str(tuning.file_path()), "results": results}))
    else:
        print_environment(environment(real))
        headings = ("M x N x K", "recipe", "activations", "fused", "default", "us", "winner", "us", "wrong results")
        print_table(headings, map(_row, results))
        print(f"The winners are in {printable(str(tuning.file_path()))}.")
    if any(result.wrong for result in results):
        raise typer.Exit(1)


def _row(r: Tuned) -> tuple[str, ...]:
    times = (r.default, number(r.default_us, ".1f"), r.winner, number(r.us, ".1f"))
    size = shape_text(r.shape) + f" in {r.groups}" * bool(r.groups)
    return size, r.recipe, r.activations, r.fused, *times, ", ".join(r.wrong)
