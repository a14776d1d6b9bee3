"""The files that the package writes."""

import contextlib
import os
import uuid
from pathlib import Path

CACHE_VARIABLE = "GEMM_BACKENDS_CACHE"


def cache_folder() -> Path:
    if given := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(given))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gemm_backends"


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whole."""
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
