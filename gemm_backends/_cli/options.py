"""Reads the values of options that several commands have."""

import contextlib
import re
from collections.abc import Collection, Iterator

import torch

from gemm_backends._encodings import dtype_name


def parse_size(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"0*([1-9]\d*)[x,]0*([1-9]\d*)[x,]0*([1-9]\d*)", text.lower().replace(" ", ""))
    if not match:
        raise ValueError(f"--shape is {text!r}; wanted three positive sizes as MxNxK, such as 16x4096x7168")
    return int(match[1]), int(match[2]), int(match[3])


def parse_dtype(option: str, name: str | None, choices: tuple[torch.dtype, ...]) -> torch.dtype | None:
    by_name = {dtype_name(dtype): dtype for dtype in choices}
    check_names(option, None if name is None else [name], by_name)
    return None if name is None else by_name[name]


def check_names(option: str, given: list[str] | None, choices: Collection[str]) -> None:
    for name in given or ():
        if name not in choices:
            raise ValueError(f"{option} is {name!r}; wanted one of {list(choices)}")


@contextlib.contextmanager
def fitting_in_memory() -> Iterator[None]:
    """Reports running out of memory as a mistake in `--shape`."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise ValueError(f"a shape does not fit in memory: {str(error).splitlines()[0]}") from error
