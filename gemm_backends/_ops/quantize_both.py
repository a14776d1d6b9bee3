"""A matrix quantised along each of its axes, for the two products of a training step that read it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_backends._casts import quantize_tiles
from gemm_backends._casts.quantiser import bind_quantiser, empty_result, warn_of_cuda
from gemm_backends._casts.quantize_torch import Quantisation, quantize_both_into
from gemm_backends._formats.blocks import SCALINGS, Block, round_up
from gemm_backends._formats.stored import Stored, signature
from gemm_backends._ops.calls import run_cached
from gemm_backends._ops.dispatch import define, is_compiling, must_dispatch
from gemm_backends._ops.quantize import measured, quantisation
from gemm_backends._runtime import first_use, vendor
from gemm_backends._runtime.cache import Bound
from gemm_backends._runtime.probe import describe
from gemm_backends._spec.problem import Matrix

# The transpose's rows are padded with zeros to a multiple of this, so that no product has to copy them.
ROW_BYTES = 16

_Results = tuple[Tensor, Tensor, Tensor, Tensor]
_Fill = Callable[..., None]


def quantize_both(x: Tensor, block: Block, dtype: torch.dtype) -> tuple[Stored, Stored]:
    """`x [R, C]` and `x.T`, each in `block`, which is an activations' scaling. `x.T` has zeros after its R columns.

    The encoding is `dtype`'s twin that is native to the device.
    """
    amax = _traced_amax(x) if is_compiling() and block == SCALINGS["tensorwise"] else None
    results = _quantize_both(x.detach(), amax, block, dtype) if must_dispatch(x) else run_both(x, amax, block, dtype)
    return Stored(results[0], results[1], block), Stored(results[2], results[3], block)


def _traced_amax(x: Tensor) -> Tensor | None:
    """In plain torch, so that the compiler can measure x in the kernel that makes it.

    That kernel may hold x more precisely than it stores it, which the limit and the rounding here make up for.
    """
    if x.numel() == 0:
        return None
    sizes = x.detach().abs()
    return torch.where(sizes <= torch.finfo(x.dtype).max, sizes, 0).amax(1).amax()  # one reduction would not be fused


def _quantisation(x: Tensor, block: Sequence[int], dtype: torch.dtype) -> Quantisation:
    return quantisation(x, *measured((block[0], block[1]), dtype))


def _empty_results(x: Tensor, how: Quantisation, device: torch.device | str) -> _Results:
    description, (rows, columns) = None if x.device.type == "meta" else describe(x.device), x.shape
    return (
        *empty_result((rows, columns), how, description, device),
        *empty_result((columns, round_up(rows, ROW_BYTES)), how, description, device),
    )


def _in_cuda(x: Tensor, given: Tensor | None, how: Quantisation, examples: Sequence[Tensor]) -> _Fill | None:
    description, source, results = describe(x.device), Matrix.of(x), [Matrix.of(example) for example in examples]
    if quantize_tiles.applies(how, source, results, description):
        try:
            kind = None if given is None else given.dtype
            with vendor.selected(x.device):
                return quantize_tiles.bind(how, source, results, kind, description, x.device)
        except (ImportError, RuntimeError) as error:  # the others give the same bytes
            warn_of_cuda(error, description)
    return None


def _portable(x: Tensor, how: Quantisation, examples: Sequence[Tensor]) -> _Fill:
    description, in_torch = describe(x.device), functools.partial(quantize_both_into, how)
    if not (description.has_triton and x.numel()):
        return in_torch
    from gemm_backends._casts import cast_checks, quantize_both

    check_of = functools.partial(cast_checks.of_both_casts, how, description)
    return first_use.checked(quantize_both.bind(how, x, examples, description), in_torch, check_of, description)


def _allocating(fill: _Fill, examples: Sequence[Tensor], device: torch.device) -> Bound[Callable[..., Any]]:
    allocators = [vendor.allocator_like(example, device) for example in examples]

    def run(x: Tensor, given: Tensor | None) -> tuple[Tensor, ...]:
        results = tuple([allocate() for allocate in allocators])
        fill(x, given, *results)
        return results

    return Bound(vendor.on_device(device, run))


def _bind_both(x: Tensor, amax: Tensor | None, block: Sequence[int], dtype: torch.dtype) -> Bound[Callable[..., Any]]:
    how = _quantisation(x, block, dtype)
    examples = _empty_results(x, how, "meta")
    return _allocating(_in_cuda(x, amax, how, examples) or _portable(x, how, examples), examples, x.device)


def run_both(x: Tensor, amax: Tensor | None, block: Sequence[int], dtype: torch.dtype) -> _Results:
    """The codes and scales of `quantize_both`, for real tensors."""
    key = ("quantize_both", signature(x), None if amax is None else amax.dtype, *block, dtype)
    return run_cached(key, (x, amax), _bind_both, x, amax, block, dtype)  # type: ignore[no-any-return]


def _bind_one(x: Tensor, known: Tensor | None, block: Block, dtype: torch.dtype) -> Bound[Callable[..., Any]]:
    how, description = quantisation(x, *measured(block, dtype, known)), describe(x.device)
    examples = empty_result(x.shape, how, description, "meta")
    along_rows = block[0] == 1 and x.stride(1) == 1  # which the general quantiser does in one pass
    if not along_rows and (fill := _in_cuda(x, known, how, examples)):
        return _allocating(fill, examples, x.device)
    return Bound(vendor.on_device(x.device, bind_quantiser(x, how, description)))


def run_one(x: Tensor, known: Tensor | None, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and scales of a real matrix alone. A `known` tensorwise scale saves measuring it."""
    key = ("quantize_one", signature(x), known is None, block, dtype)
    return run_cached(key, (x, known), _bind_one, x, known, block, dtype)  # type: ignore[no-any-return]


_quantize_both = define(
    "quantize_both(Tensor x, Tensor? amax, int[] block, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    run_both,
    lambda x, amax, *rest: _empty_results(x, _quantisation(x, *rest), x.device),
)
