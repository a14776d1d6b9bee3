"""`ScaledTensor`: FP8 or four-bit data with one scale per block."""

import math
from collections.abc import Callable, Mapping
from typing import Any, overload

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gemm_backends._formats import four_bit, nibbles
from gemm_backends._formats.blocks import (
    WHOLE,
    Block,
    Scaling,
    four_bit_format,
    grid_shape,
    parse_block,
    per_element,
    regrid,
)
from gemm_backends._formats.encodings import (
    CODE_DTYPES,
    E2M1,
    E4M3,
    ENCODINGS,
    WIDE_DTYPES,
    as_bits,
    check_dtype,
    in_family,
    normal_factors,
    scale_values,
    stored_scale,
)
from gemm_backends._formats.format import Format
from gemm_backends._formats.reencode import Original, reencode
from gemm_backends._formats.slicing import expand_index, sliced_block_size
from gemm_backends._formats.stored import Stored


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; wanted a torch.Tensor")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; wanted a dense tensor")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; wanted a dense one")


class QuantizedTensor(Tensor):
    """A torch tensor that shows the values of a `ScaledTensor`, and may be passed wherever that may."""

    @property
    def scaled(self) -> "ScaledTensor":
        raise NotImplementedError


def check_scaled(name: str, value: object) -> "ScaledTensor":
    if isinstance(value, ScaledTensor):
        return value
    if isinstance(value, QuantizedTensor):
        return value.scaled
    raise TypeError(f"{name} has type {type(value).__name__}; wanted a ScaledTensor, as `quantize` returns")


def check_device(name: str, device: torch.device, other_name: str, other: torch.device) -> None:
    if device != other:
        raise ValueError(f"{name} is on {device} but {other_name} is on {other}; wanted one device")


def _bare(tensor: Tensor) -> Tensor:
    """Without a subclass that only watches calls, as those in a layer's state dict do."""
    watches = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.as_subclass(Tensor) if watches else tensor


def on_grid(name: str, values: Tensor, shape: torch.Size, block: Block) -> Tensor:
    """A view of per-block `values` in the compact shape for data of `shape`. Refuses what would need a guess."""
    wanted = (*shape[:-2], *grid_shape(shape, block))
    if values.shape == wanted:
        return values
    if block == (WHOLE, WHOLE) and values.numel() == 1:
        return values.reshape(1, 1).expand(wanted)
    if block in ((1, WHOLE), (WHOLE, 1)) and len(shape) == 2 and values.shape == (shape[block.index(1)],):
        return values.unsqueeze(block.index(WHOLE))
    raise ValueError(
        f"{name} has shape {tuple(values.shape)}; wanted {wanted} for data of shape {tuple(shape)} in blocks of {block}"
    )


class ScaledTensor:
    """`data` `[..., R, C]` times `scale` `[..., ceil(R / br), ceil(C / bc)]`, for `block` `(br, bc)`.

    `block` is a scaling's name or a pair, in which -1 is the whole axis. The last block of an axis may be short.
    `scale` is float32 or E8M0; other float types are converted to float32, and uint8 is read as E8M0. A single element
    serves for tensorwise and a 1-D scale for rowwise. The tensors share memory with the ones given.

    Four-bit `data` is packed along its blocks, which lie in one row or one column, and `length` counts the elements
    along that axis if they are odd. Its scales are E8M0, or e4m3 times a `global_scale` for each matrix.
    """

    # Pickles name the class by its module, so they must not depend on the package's inner layout.
    __module__ = "gemm_backends"

    # `.T` only flips `_transposed`, since making views would cost a tenth of a small product's host time.
    _stored: Stored
    _transposed: bool
    _prepared: Stored | None  # what products use when this is the weight, oriented as `_stored` is
    _original: Original | None  # set if `prepare` changed the encoding; `_stored` then has the same values

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        block: Scaling,
        *,
        global_scale: Tensor | float | None = None,
        length: int | None = None,
    ) -> None:
        check_tensor("data", data)
        check_tensor("scale", scale)
        check_dtype("data.dtype", data.dtype, (E2M1,) if four_bit_format(block) else CODE_DTYPES)
        if data.dim() < 2:
            raise ValueError(f"data has shape {tuple(data.shape)}; wanted at least two axes")
        check_device("scale", scale.device, "data", data.device)
        data, scale = _bare(data), _bare(scale)
        self._prepared = None
        self._original = None
        if data.dtype == E2M1:
            self._stored, self._transposed = _packed(data.detach(), scale.detach(), block, global_scale, length)
            return
        if global_scale is not None or length is not None:
            name = "length" if global_scale is None else "global_scale"
            raise ValueError(f"{name} is given but data.dtype is {data.dtype}; it applies to four-bit data only")
        pair = parse_block("block", block)
        scale = on_grid("scale", stored_scale("scale", scale.detach().resolve_neg()), data.shape, pair)
        # Only aliases go in and come out, so no caller can change the shapes and strides that plans were made for.
        self._stored = Stored(data.detach(), scale, pair)
        self._transposed = False

    @property
    def data(self) -> Tensor:
        """The codes. Four-bit ones are packed, so one axis has half its length, rounded up."""
        data = self._stored.data if self._original is None else self._original.data(self._stored.data)
        return data.mT if self._transposed else data.detach()

    @property
    def scale(self) -> Tensor:
        """One scale per block. It need not be contiguous."""
        if self._stored.lent is False:
            self._stored.lent = True
        scale = self._stored.scale if self._original is None else self._original.scale
        return scale.mT if self._transposed else scale.detach()

    @property
    def global_scale(self) -> Tensor | None:
        """NVFP4's, as float32 `[..., 1, 1]`. After `cat` has joined rows that differ in it, each row has its own."""
        scale = self._stored.global_scale
        return None if scale is None else scale.mT if self._transposed else scale.detach()

    @property
    def dtype(self) -> torch.dtype:
        """`data.dtype`, without the work of restoring `data`."""
        return self._stored.like.dtype if self._original is None else self._original.dtype

    @property
    def block(self) -> Block:
        rows, columns = self._stored.block
        return (columns, rows) if self._transposed else (rows, columns)

    @property
    def shape(self) -> torch.Size:
        shape = self._stored.shape
        return torch.Size((*shape[:-2], shape[-1], shape[-2])) if self._transposed else shape

    @property
    def ndim(self) -> int:
        return self._stored.like.ndim

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        """The shape, or the length of one axis."""
        if dim is not None and not -self.ndim <= dim < self.ndim:
            raise IndexError(f"dim is {dim}; wanted an integer from {-self.ndim} to {self.ndim - 1}")
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        return self._stored.like.device

    @property
    def T(self) -> "ScaledTensor":
        """A view with the last two axes swapped."""
        view = object.__new__(ScaledTensor)  # calling `wrap` would show in a small GEMM's host time
        view._stored, view._transposed = self._stored, not self._transposed
        view._prepared, view._original = self._prepared, self._original
        return view

    def to(self, device: torch.device | str | int) -> "ScaledTensor":
        """The same values on `device`. A prepared weight that changes device is no longer prepared."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device is {device!r}; wanted a device (`dequantize` gives other dtypes)")
        stored = self._stored
        if stored.like.new_empty(0).to(device).device == self.device:
            return self
        if stored.length is not None:
            return mapped(self, lambda part: as_bits(part).to(device).view(part.dtype))
        if self._original is not None:
            stored = Stored(self._original.data(stored.data), self._original.scale, stored.block)
        return wrap(Stored(stored.data.to(device), stored.scale.to(device), stored.block), self._transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values `data * scale * global_scale` as `dtype`, which is float64, float32, bfloat16 or float16."""
        check_dtype("dtype", dtype, (*WIDE_DTYPES, torch.float64))
        work = torch.promote_types(dtype, torch.float32)
        data, scale, block = self._factors(work)
        if scale.is_cpu:  # which may be set to read a subnormal scale, such as E8M0's least, as zero
            first, scale = normal_factors(scale)
            data *= per_element(first, block, self.shape)
        scale = per_element(scale.to(work), block, self.shape)
        values = data * scale
        if dtype == torch.float64:
            return values
        # Quantising can round a type's largest numbers up to the next power of two. Those come back finite.
        largest = torch.finfo(dtype).max
        rounded_up = (data * 0.5 * scale).abs() <= 2.0 ** (math.frexp(largest)[1] - 1)
        return torch.where(rounded_up, values.clamp(-largest, largest), values).to(dtype)

    def _factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Block]:
        """Exact values in `dtype`, the float32 scales that remain to be applied, and their block."""
        stored, scale, global_scale = self._stored, scale_values(self.scale), self.global_scale
        if stored.length is None:
            return self.data.to(dtype), scale, self.block
        data = nibbles.as_e4m3(stored.data, stored.length).to(dtype)
        data = data.mT if self._transposed else data
        if global_scale is None:
            return data, scale, self.block
        return data * per_element(scale, self.block, self.shape), global_scale, (WHOLE, WHOLE)

    def reencode(self, dtype: torch.dtype, *, allow_lossy: bool = False) -> "ScaledTensor":
        """The same values in `dtype`, the OCP or FNUZ twin of this encoding. NaN and infinity become NaN.

        FNUZ's largest codes have no twin, nor has a scale at the end of its range. Those raise `ValueError`; with
        `allow_lossy` their blocks are rounded, and a warning gives the error. This synchronises.
        """
        own = self.dtype
        check_dtype("dtype", dtype, (E2M1,) if own == E2M1 else tuple(ENCODINGS))
        if dtype == own:
            return self
        twin = in_family(own, "ocp" if ENCODINGS[own].fnuz else "fnuz")
        if dtype != twin:
            raise ValueError(f"dtype is {dtype}; wanted {twin}, the twin of {own} (`quantize` changes the mantissa)")
        parts = reencode(self.data, self.scale, self.block, dtype, allow_lossy)
        data, scale = (as_bits(part).contiguous().view(part.dtype) for part in parts)
        return ScaledTensor(data, scale, self.block)

    def __getitem__(self, index: Any) -> "ScaledTensor":
        """An exact slice with step 1. Leading axes also take integers. A cut through a block refines the grid."""
        *leading, rows, columns = expand_index(index, self.shape)
        if self._stored.length is not None:
            sides = (columns, rows) if self._transposed else (rows, columns)
            return wrap(four_bit.sliced(self._stored, leading, *sides), self._transposed)
        scale = self.scale[(*leading, ...)]
        block = []
        for axis, size, part in zip((-2, -1), self.block, (rows, columns), strict=True):
            block.append(sliced_block_size(size, part.start, part.stop))
            scale = regrid(scale, axis, size, block[-1], part.stop - part.start, part.start)
        if self._original is None:  # which spares a re-based stack from restoring every matrix for one
            data = self._stored.part(tuple(leading))
            data = data.mT if self._transposed else data
        else:
            data = self.data[(*leading, ...)]
        return ScaledTensor(data[..., rows, columns], scale, block)

    def __getstate__(self) -> dict[str, Any]:
        """One-byte floats go as integers, since `pickle.loads` cannot read torch's."""
        data, scale = as_bits(self.data), as_bits(self.scale)
        if self._prepared is not None:  # leave the padding out of the file
            data, scale = data.contiguous(), scale.contiguous()
        state = {"data": data, "dtype": self.dtype, "scale": scale, "block": self.block}
        if self._stored.length is not None:
            state |= {"global_scale": self.global_scale, "length": self._stored.length}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        more = {name: state.get(name) for name in ("global_scale", "length")}
        scale = state["scale"] if more["global_scale"] is None else state["scale"].view(E4M3)
        ScaledTensor.__init__(self, state["data"].view(state["dtype"]), scale, state["block"], **more)

    def __repr__(self) -> str:
        return (
            f"ScaledTensor(shape={tuple(self.shape)}, dtype={self.dtype}, block={self.block}, "
            f"scale_dtype={self._stored.scale.dtype}, device='{self.device}'"
            f"{', prepared=True' if self._prepared is not None else ''})"
        )


def wrap(
    stored: Stored, transposed: bool = False, prepared: Stored | None = None, original: Original | None = None
) -> ScaledTensor:
    """A `ScaledTensor` from parts that are known to be valid, and that no caller holds."""
    tensor = object.__new__(ScaledTensor)
    tensor._stored = stored
    tensor._transposed = transposed
    tensor._prepared = prepared
    tensor._original = original
    return tensor


def _packed(data: Tensor, scale: Tensor, block: Scaling, global_scale: object, length: object) -> tuple[Stored, bool]:
    """The constructor's four-bit arguments, checked, and whether they are the transposes of what is stored."""
    named = four_bit_format(block)
    pair = named.block if named else parse_block("block", block)
    scale = four_bit.checked_scale(scale, named.scale_dtype if named else None, global_scale is not None)
    axis, shape = four_bit.packed_axis(data, scale, pair), list(data.shape)
    if length is None and pair == (1, 1) and scale.dim() >= 2:
        length = scale.shape[axis]
    shape[axis] = four_bit.checked_length(length, shape[axis])
    scale = on_grid("scale", scale, torch.Size(shape), pair)
    whole = (
        None if global_scale is None else _bare(four_bit.checked_global_scale(global_scale, shape, axis, data.device))
    )
    if axis == -1:
        return four_bit.of_parts(data, scale, pair, shape[axis], whole), False
    return four_bit.of_parts(data.mT, scale.mT, (1, pair[0]), shape[axis], None if whole is None else whole.mT), True


def format_of(tensor: ScaledTensor) -> Format:
    return Format(tensor.dtype, tensor.block, tensor._stored.scale.dtype)


def parts_of(tensor: ScaledTensor) -> dict[str, Tensor]:
    """Its tensors, by the names that the constructor gives them."""
    names = ("data", "scale", "global_scale") if "global_scale" in tensor._stored.named else ("data", "scale")
    return {name: getattr(tensor, name) for name in names}


def with_parts(tensor: ScaledTensor, parts: Mapping[str, Tensor]) -> ScaledTensor:
    """Of the same block and the same last two axes, from all of its `parts_of` or others like them."""
    return ScaledTensor(**parts, block=tensor.block, length=tensor._stored.length)


def mapped(tensor: ScaledTensor, function: Callable[[Tensor], Tensor]) -> ScaledTensor:
    return with_parts(tensor, {name: function(part) for name, part in parts_of(tensor).items()})


def _unflatten(leaves: Any, context: Any) -> ScaledTensor:
    (data, scale, *more), (rows, columns, *packing) = leaves, context
    named = {"global_scale": more[0]} if more else {}
    if not all(isinstance(leaf, Tensor) for leaf in (data, scale, *more)):  # `tree_map` may put anything there
        return wrap(_Leaves(data, scale, named, context))
    length = 2 * data.shape[packing[0]] - packing[1] if packing else None
    return ScaledTensor(data, scale, (rows, columns), length=length, **named)


class _Leaves(Stored):
    def __init__(self, data: Any, scale: Any, named: Mapping[str, Any], context: list[int]) -> None:
        super().__init__(data, scale, (context[0], context[1]), named=named)
        self.context = context


def _flatten(tensor: ScaledTensor) -> tuple[list[Any], Any]:
    """The context is the block, and for four bits the packed axis and its spare nibbles. A list survives JSON."""
    stored = tensor._stored
    if isinstance(stored, _Leaves):
        return [stored.data, stored.scale, *stored.named.values()], stored.context
    packing = [] if stored.length is None else [-2 if tensor._transposed else -1, int(stored.length % 2)]
    return list(parts_of(tensor).values()), [*tensor.block, *packing]


def _flatten_with_keys(tensor: ScaledTensor) -> tuple[list[Any], Any]:
    leaves, context = _flatten(tensor)
    return list(zip(map(pytree.GetAttrKey, ("data", "scale", "global_scale")), leaves, strict=False)), context


pytree.register_pytree_node(
    ScaledTensor,
    _flatten,
    _unflatten,
    serialized_type_name="gemm_backends.ScaledTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([ScaledTensor])
