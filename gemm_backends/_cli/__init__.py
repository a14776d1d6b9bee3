"""The `gemm-backends` command."""

import sys

import typer

from gemm_backends._cli.bench import bench
from gemm_backends._cli.convert import convert
from gemm_backends._cli.explain import explain
from gemm_backends._cli.info import info
from gemm_backends._cli.inspect import inspect
from gemm_backends._cli.selftest import selftest
from gemm_backends._cli.tune import tune
from gemm_backends._errors import UnsupportedError

app = typer.Typer(
    help="FP8 and MXFP8 matrix products: what runs where, why and how fast, and the checkpoints that hold them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (info, explain, bench, selftest, tune, inspect, convert):
    app.command()(_command)


def main() -> None:
    try:
        app(prog_name="gemm-backends")
    except (ValueError, UnsupportedError, OSError) as error:
        sys.exit(f"error: {error}")
