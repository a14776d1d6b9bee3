"""The JSON file of figures: tables of numbers, each with where and how it was measured."""

import json
from pathlib import Path
from typing import Any, TypedDict

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT / "docs" / "figures.json"

FOUR_BIT = ("mxfp4", "nvfp4")
RECIPES = {
    "tensorwise": ("tensorwise", "tensorwise"),
    "rowwise": ("rowwise", "rowwise"),
    "blockwise": ("1x128", "128x128"),
    "mxfp8": ("mxfp8", "mxfp8"),
}

Row = dict[str, float]
Rows = dict[str, Row]


class Table(TypedDict):
    card: str
    versions: dict[str, str]
    commit: str | None
    method: str
    peers: bool
    figures: Rows


def load(path: Path) -> dict[str, Table]:
    try:
        tables = json.loads(path.read_bytes())["tables"]
        return {name: Table(**{key: table[key] for key in Table.__annotations__}) for name, table in tables.items()}
    except OSError as error:
        raise SystemExit(f"error: '{path}' cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SystemExit(f"error: '{path}' is not a file of figures: {error!r}") from error


def update(path: Path, tables: dict[str, Table], **others: Any) -> None:
    """Replaces these tables whole, so that none mixes two runs, and keeps the rest of the file."""
    content = {"tables": load(path) | tables} if path.exists() else {"tables": tables}
    content = (json.loads(path.read_bytes()) if path.exists() else {}) | content | others
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")
    draft.replace(path)
