"""The tensors in a `QuantizedLinear`'s state dict, which keep codes from passing for values and write through."""

from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from gemm_backends._formats.blocks import SCALINGS, Block, Scaling, parse_block
from gemm_backends._formats.encodings import CODE_DTYPES, E4M3, as_bits
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._formats.tensor import ScaledTensor, check_tensor
from gemm_backends.nn._held import HeldWeight

_are_aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
_COPIES = {
    getattr(Tensor, name)
    for name in ("to", "type", "float", "double", "half", "bfloat16", "clone", "contiguous", "cpu", "cuda")
}
# With the place of the source among their arguments.
_WRITES = {Tensor.copy_: 1, Tensor.module_load: 1, torch._foreach_copy_: 1, Tensor.__setitem__: 2}
_SCALING_IN_PLACE = {Tensor.mul_, Tensor.div_, Tensor.__imul__, Tensor.__itruediv__}
# In place of a block.
_MARKS = {"none": (0, 0), **{name: (-form.bits, form.block[1]) for name, form in FOUR_BIT_FORMATS.items()}}
# What follows a weight's name in the key of each of its parts. The last is ModelOpt's, whose scale also multiplies.
SUFFIXES = {"data": "", "scale": "_scale", "global_scale": "_scale_2"}
_AS_VALUES = (
    "these are the FP4 or FP8 codes of a QuantizedLinear, which mean nothing without its weight_scale; load them "
    "into a model that has been through gemm_backends.nn.convert(..., inference=True)"
)


class Settings(NamedTuple):
    activations: Scaling
    input_scale: float | None
    input_scale_ub: float | None = None


class ScaledBy(NamedTuple):
    """All of a weight but its codes."""

    scales: Mapping[str, Tensor]
    block: Block
    dtype: torch.dtype
    length: int | None

    def weight(self, data: Tensor) -> ScaledTensor:
        scales = {name: plain(scale).to(data.device) for name, scale in self.scales.items()}
        return ScaledTensor(plain(data).to(self.dtype), **scales, block=self.block, length=self.length)


class Entry(Tensor):
    """A tensor of the state dict. A write to it reaches the layer, as it would a plain layer's."""

    _on_write: Callable[[], None] | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            entries = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Entry)]
            linked = [(entry, entry._version) for entry in entries if entry._on_write]
            if func in _WRITES:
                for target, source in zip(*map(pytree.tree_leaves, (args[0], args[_WRITES[func] :])), strict=False):
                    if isinstance(source, Codes):
                        source._lend_to(target)
            elif func is F.linear and isinstance(args[1], Codes):
                raise TypeError(_AS_VALUES)
            result = func(*args, **kwargs or {})
            for entry, version in linked:
                if entry._version != version and entry._on_write:
                    entry._on_write()
            if not entries or func in torch.overrides.get_default_nowrap_functions():
                return result
            if func in _SCALING_IN_PLACE and isinstance(result, Codes) and result.dtype not in CODE_DTYPES:
                result.__class__ = Tensor  # type: ignore[assignment]
                return result
            return pytree.tree_map_only(Tensor, lambda part: entries[0]._derived(part, func in _COPIES), result)

    def _derived(self, result: Tensor, is_copy: bool) -> Tensor:
        """Views write through too. Copies of codes are still codes, in a wide type too, until they are scaled."""
        if type(result) is not Tensor or result.layout != torch.strided:
            return result
        is_alias = _are_aliases(result, self)
        unchanged = result.dtype in CODE_DTYPES or ((is_copy or is_alias) and result.is_floating_point())
        are_codes, linked = isinstance(self, Codes) and unchanged, is_alias and self._on_write is not None
        if not (are_codes or linked):
            return result
        entry: Any = result.as_subclass(Codes if are_codes else Entry)
        vars(entry).update(vars(self), _on_write=self._on_write if linked else None)
        return entry  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.dtype == E4M3:  # which `pickle.loads` cannot read
            return e4m3, (as_bits(plain(self)),)
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


class Codes(Entry):
    """The `weight` entry. It cannot be copied into a wide tensor, nor become a plain layer's parameter.

    A distributed checkpoint reads only the keys that the receiving model has, so the layer's `settings` travel here
    too. `received` has those of the codes that were copied into these, if any.
    """

    settings: Settings
    received: list[Settings]
    # An offloading hook hands back the codes alone, cast. This is not saved.
    scaled_by: ScaledBy | None = None

    def _lend_to(self, target: Tensor) -> None:
        if target.dtype not in CODE_DTYPES:
            raise TypeError(_AS_VALUES)
        if isinstance(target, Codes):
            target.received[:] = self.received or [self.settings]
        elif type(target) is Tensor:  # such as an asynchronous checkpoint's staging buffer
            target.__class__ = Codes
            vars(target).update(settings=self.settings, received=list(self.received))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # which is how `torch.nn.Parameter` adopts a subclass
            raise TypeError(_AS_VALUES)
        super().__setattr__(name, value)

    def _derived(self, result: Tensor, is_copy: bool) -> Tensor:
        entry = super()._derived(result, is_copy)
        if entry is not result and isinstance(entry, Codes) and not _are_aliases(entry, self):
            entry.received = list(self.received)
            if self.scaled_by:  # whose scales would keep the layer's memory alive
                scales = {name: plain(each).to(entry.device, copy=True) for name, each in self.scaled_by.scales.items()}
                entry.scaled_by = self.scaled_by._replace(scales=scales)
        return entry

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One-byte floats go as integers, since `pickle.loads` cannot read torch's."""
        return codes, (as_bits(plain(self)), self.dtype, *(self.received or [self.settings])[0])


def codes(bits: Tensor, dtype: torch.dtype, *settings: Any) -> Codes:
    """Saved state dicts name this function."""
    entry: Codes = bits.view(dtype).as_subclass(Codes)
    entry.settings, entry.received = Settings(*settings), []
    return entry


def e4m3(bits: Tensor) -> Tensor:
    """And this one."""
    return bits.view(E4M3)


def _for_another_process(entry: Codes) -> Any:
    """A GPU shares only whole allocations, and the codes of layers that share a GEMM are parts of one."""
    is_part = entry.is_cuda and not entry.untyped_storage().resizable()
    return (entry.clone() if is_part else entry).__reduce_ex__(2)


torch.serialization.add_safe_globals([codes, e4m3])
ForkingPickler.register(Codes, _for_another_process)


def linked(tensor: Tensor, held: HeldWeight, part: str) -> Entry:
    """One of the weight's `parts_of`. A write to either reaches the other, whether or not they share memory."""
    entry, whole = tensor if isinstance(tensor, Entry) else tensor.as_subclass(Entry), plain(tensor).detach()
    held.mirrors[whole] = part
    entry._on_write = lambda: held.refill_part(part, whole)
    return entry


def plain(tensor: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor) if isinstance(tensor, Entry) else tensor


@Mapping.register
class _Optional(Entry):
    """A distributed checkpoint wants every key that the model has, and takes this for a mapping that has none."""

    items, keys, values = {}.items, {}.keys, {}.values  # type: ignore[assignment,var-annotated]


def activations_entry(activations: Scaling) -> Tensor:
    """Anything but "auto", as a tensor, since safetensors holds nothing else."""
    is_marked = isinstance(activations, str) and activations in _MARKS
    block = _MARKS[str(activations)] if is_marked else parse_block("activations", activations)
    return torch.tensor(block, dtype=torch.int32, device="cpu").as_subclass(_Optional)


def read_activations(name: str, entry: Any) -> Scaling:
    check_tensor(name, entry)
    if entry.shape != (2,) or entry.is_meta or any(size != int(size) for size in entry.tolist()):
        raise ValueError(f"{name} is {entry.dtype} of shape {tuple(entry.shape)}; wanted two block sizes")
    sizes = tuple(map(int, entry.tolist()))
    if marked := next((mode for mode, mark in _MARKS.items() if mark == sizes), None):
        return marked
    block = parse_block(name, sizes)
    return next((scaling for scaling, own in SCALINGS.items() if own == block), block)


def length_entry(length: int) -> Tensor:
    return torch.tensor(length, dtype=torch.int64, device="cpu").as_subclass(_Optional)


def read_length(name: str, entry: Any) -> int:
    check_tensor(name, entry)
    if entry.shape != () or entry.dtype != torch.int64 or entry.is_meta:
        raise ValueError(f"{name} is {entry.dtype} of shape {tuple(entry.shape)}; wanted one int64")
    return int(entry)


def bound_entry(bound: float) -> Tensor:
    return torch.tensor(bound, dtype=torch.float64, device="cpu").as_subclass(_Optional)


def read_bound(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if not (isinstance(value, (Real, float)) and 0 < float(value) < torch.inf):
        raise ValueError(f"{name} is {value!r:.80}; wanted a positive, finite number")
    return float(value)
