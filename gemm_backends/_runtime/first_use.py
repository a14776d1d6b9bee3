"""The verdicts of known-answer checks, which a kernel needs before it runs where nobody has seen it work."""

import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch

from gemm_backends._runtime import vendor
from gemm_backends._spec.device import Device
from gemm_backends._spec.errors import NotWhileCapturing, UnsupportedError

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])

FAILED_CHECK = "it failed its known-answer check"  # begins the verdict on a kernel that ran, and was wrong

# Why each check failed, or None. They grow with the kernels that are compiled, not with the shapes that are seen.
_verdicts: dict[tuple[Device, Hashable], str | None] = {}
_sound_kinds: dict[tuple[Device, Hashable], bool] = {}


class Check(NamedTuple):
    title: str
    variant: Hashable  # all that sets the compiled kernel apart
    # What it shares with variants that have the same instructions and pipeline. `warmup` cannot know which will be
    # needed, and a capture cannot check one, so there those that have passed speak for the rest.
    kind: Hashable
    run: Callable[[], str | None]  # says what is wrong with the answer. It synchronises


def failure(description: Device, variant: Hashable) -> str | None:
    """Why the variant failed its check, if it has had one."""
    return _verdicts.get((description, variant))


def require(check: Check, description: Device, device: torch.device, *, by_kind: bool = False) -> None:
    """Raises `UnsupportedError` unless the kernel passes, or has. `by_kind` asks for no more than a capture does."""
    key, kind = (description, check.variant), (description, check.kind)
    if key not in _verdicts:
        capturing = vendor.capturing(device)
        if (by_kind or capturing) and _sound_kinds.get(kind):
            return
        if capturing and kind in _sound_kinds:
            raise NotWhileCapturing(f"a kernel like it ({check.title}) failed its check, and a capture allows no more")
        if capturing:
            raise NotWhileCapturing(f"its known-answer check cannot run during a capture; {vendor.WARM_UP_FIRST}")
        with vendor.selected(device):
            verdict = _verdicts[key] = _verdict(check)
            if device.type == "cuda":  # for `reference`, the last resort of a capture, which cannot make one
                torch.cuda.current_blas_handle()
        _sound_kinds[kind] = _sound_kinds.get(kind, True) and verdict is None
    if verdict := _verdicts[key]:
        raise UnsupportedError(verdict)


def _verdict(check: Check) -> str | None:
    try:
        with torch.device("cpu"):
            mistake = check.run()
    except (torch.OutOfMemoryError, NotWhileCapturing):
        raise
    except UnsupportedError as refusal:
        return str(refusal)
    except Exception as crash:  # Triton's own errors have no narrower base
        return f"its known-answer check ({check.title}) did not run: {crash}"
    return mistake and f"{FAILED_CHECK} ({check.title}) with {mistake}"


def passes(check: Check, description: Device, device: torch.device) -> bool:
    """For a kernel that torch can stand in for. Warns of a failure once."""
    is_news = (description, check.variant) not in _verdicts
    try:
        require(check, description, device)
    except UnsupportedError as error:
        if is_news and not isinstance(error, NotWhileCapturing):
            warnings.warn(f"gemm_backends passes over a Triton kernel: {error}. It runs torch instead", stacklevel=2)
        return False
    return True


def checked(kernel: _Kernel, in_torch: _Kernel, check_of: Callable[..., Check], description: Device) -> _Kernel:
    """`kernel`, or with a warning `in_torch` if that fails its check. All three take the same arguments.

    The tensors must be laid out alike in every call.
    """
    if description.is_measured:
        return kernel
    settled: Callable[..., None] | None = None

    def choose(check: Check, device: torch.device) -> Callable[..., None]:
        nonlocal settled
        chosen = kernel if passes(check, description, device) else in_torch
        settled = chosen if (description, check.variant) in _verdicts else None
        return chosen

    def run(first: torch.Tensor, *others: object) -> None:
        (settled or choose(check_of(first, *others), first.device))(first, *others)

    return cast(_Kernel, run)
