"""Options and printing that the commands share."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="A torch device, or an architecture such as sm_90. Default: the GPU, else the CPU.")
]
BackendOption = Annotated[str | None, typer.Option(help="Use this backend only.")]
PrecisionOption = Annotated[str, typer.Option(help="exact, high or fast.")]
PreparedOption = Annotated[bool, typer.Option("--prepared", help="Pass the weight through `prepare` first.")]

_PIPED_WIDTH = 200  # rich would fold tables at 80 columns when it finds no terminal


def print_json(report: Any) -> None:
    print(json.dumps(_finite(report), indent=2))


def write_json(report: Any, path: Path) -> None:
    """Replaces the file whole, or not at all."""
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        draft.write_text(json.dumps(_finite(report), indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise ValueError(f"'{path}' cannot be written: {error.strerror}") from error


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(table)


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
