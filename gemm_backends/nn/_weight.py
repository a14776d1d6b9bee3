"""`QuantizedWeight`: a parameter that holds FP8 codes and their scales, and shows torch only their values."""

import copy
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gemm_backends._formats.blocks import Block
from gemm_backends._formats.encodings import WIDE_DTYPES, as_bits
from gemm_backends._formats.tensor import QuantizedTensor, ScaledTensor, mapped, parts_of
from gemm_backends._ops.flat_weight import NAMES, Layout, unflatten
from gemm_backends._ops.linear import linear
from gemm_backends.nn import _broadcast
from gemm_backends.nn._held import HeldWeight, Move, moved
from gemm_backends.nn._state import Codes

aten = torch.ops.aten
SHOWN_DTYPES = (*WIDE_DTYPES, torch.float64)
_HOW_TO_CHANGE = "use gemm_backends.nn.dequantize first, or pass newly quantised values to load_state_dict"


class _View(NamedTuple):
    """A call that makes a view, to be repeated on the values whenever they are read."""

    operator: Any
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    piece: int | None  # which result, if it has several

    def of(self, tensor: Tensor) -> Tensor:
        result = self.operator(tensor, *self.arguments, **dict(self.options))
        return result if self.piece is None else result[self.piece]  # type: ignore[no-any-return]


class QuantizedWeight(QuantizedTensor):
    """A weight of a quantised layer, or a view of it. Its `dtype` is the wide type that it reads as.

    Products with it run from the codes, and other functions get its values. It is frozen, and refuses writes but for
    `copy_` from another. It stands wherever a `ScaledTensor` does.
    """

    __module__ = "gemm_backends.nn"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _held: HeldWeight
    _views: tuple[_View, ...]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "QuantizedWeight":
        """As a parameter's class is called by code that moves parameters."""
        if isinstance(data, Codes) and data.scaled_by:
            weight = data.scaled_by.weight(data)
            return parameter(HeldWeight(weight), data.dtype if data.dtype in SHOWN_DTYPES else torch.float32)
        if not isinstance(data, QuantizedWeight):
            raise TypeError(f"a quantised weight cannot be made from a plain tensor; {_HOW_TO_CHANGE}")
        return parameter(data._held, data.dtype, data._views)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @property
    def scaled(self) -> ScaledTensor:
        """The codes and scales themselves, in the weight's own memory."""
        whole = self._held.value
        if whole is None:
            whole = unflatten({name: getattr(self, name) for name in self._held.tensors}, self._held.layout)
        if not self._views:
            return whole
        if (part := _viewed(whole, self._views)) is None:
            raise TypeError("this view of a quantised weight has no blocks; wanted a transpose, or slices with step 1")
        return part

    @property
    def block(self) -> Block:
        return self.scaled.block

    @property
    def scale(self) -> Tensor:
        return self.scaled.scale

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = _alias(self._held, self.dtype).scaled.dequantize(dtype).contiguous()
        for view in self._views:
            values = view.of(values)
        return values

    def reencode(self, dtype: torch.dtype, *, allow_lossy: bool = False) -> ScaledTensor:
        return self.scaled.reencode(dtype, allow_lossy=allow_lossy)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, QuantizedWeight):
            # `weight.data = weight.data.float()` is how PEFT and others cast a parameter.
            alike = (other.shape, other.device) == (self.shape, self.device) and other.dtype in SHOWN_DTYPES
            if not (alike and (self.is_meta or _same(self.dequantize(other.dtype), other))):
                raise TypeError(f"a quantised weight's data cannot be set to a plain tensor; {_HOW_TO_CHANGE}")
            other = _alias(self._held, other.dtype, self._views)
        self._become(other)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        """Unfreezing a whole model leaves it frozen."""

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":
        return self

    def data_ptr(self) -> int:
        """It has no memory of the type that it shows."""
        return 0

    def share_memory_(self) -> "QuantizedWeight":
        for tensor in self._held.tensors.values():
            tensor.share_memory_()
        return self

    def pin_memory(self, *arguments: Any) -> "QuantizedWeight":  # type: ignore[override]
        held = self._held
        pinned = {name: tensor.pin_memory(*arguments) for name, tensor in held.tensors.items()}
        return _alias(HeldWeight.of_tensors(pinned, held.layout, held.on_fnuz), self.dtype, self._views)

    def is_pinned(self, *arguments: Any) -> bool:  # type: ignore[override]
        return self._held.tensors["codes"].is_pinned(*arguments)

    def record_stream(self, stream: Any) -> None:  # type: ignore[override]
        joint = self._held.joint  # whose allocation it is
        for tensor in (*self._held.tensors.values(), *(joint.whole.tensors.values() if joint else ())):
            tensor.record_stream(stream)

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return self.dequantize(self.dtype).__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize(self.dtype).numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize(self.dtype).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        whole = _alias(self._held, self.dtype).scaled
        return f"QuantizedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, of {whole})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._views:
            return self.clone().__reduce_ex__(protocol)
        return _rebuild, (self.scaled, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone() if self._views else parameter(copy.deepcopy(self._held, memo), self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self._held.tensors), (self._held.layout, self._held.on_fnuz, self.dtype, self._views)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], metadata: tuple[Layout, bool, torch.dtype, tuple[_View, ...]], *_: Any
    ) -> "QuantizedWeight":
        layout, on_fnuz, dtype, views = metadata
        return _alias(HeldWeight.of_tensors(tensors, layout, on_fnuz), dtype, views)

    def _move(self, move: Move) -> None:
        """Follows `Module._apply`'s function in place, so that ties hold. A cast changes only the type shown."""
        probe, held = move(torch.empty(0, dtype=self.dtype, device=self.device)), self._held
        if probe.device != self.device:
            new = mapped(self.scaled, lambda part: moved(move, part))
            # Whatever `to_empty` found in memory would decide how the weight is held.
            for part in parts_of(new).values() if self.is_meta else ():
                as_bits(part).zero_()
            held = HeldWeight(new)
        else:
            held.settled = True
        self._become(_alias(held, probe.dtype if probe.dtype in SHOWN_DTYPES else self.dtype))

    def _become(self, other: "QuantizedWeight") -> None:
        with torch.inference_mode(self.is_inference()):
            other = _alias(other._held, other.dtype, other._views)
        if self.is_meta == other.is_meta:
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        else:
            torch._C._swap_tensor_impl(self, other)
        self._held, self._views = other._held, other._views

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
            return result
        if func in _SPECIAL and (result := _SPECIAL[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], QuantizedWeight):
            return _view(func, args[0], args[1:], kwargs)
        if func.namespace == "c10d" and func.__name__.startswith("broadcast_."):
            return _broadcast.broadcast(func, *args)
        if any(isinstance(written, QuantizedWeight) for written in _written(func, args, kwargs)):
            harm = "reshape or resize" if torch.Tag.inplace_view in func.tags else "write to"
            raise RuntimeError(f"{func} would {harm} a quantised weight; {_HOW_TO_CHANGE}")
        args, kwargs = pytree.tree_map_only(
            QuantizedWeight, lambda weight: weight.dequantize(weight.dtype), (args, kwargs)
        )
        return func(*args, **kwargs)


def _inner_tensor(name: str) -> property:
    def read(weight: QuantizedWeight) -> Tensor:
        if name not in weight._held.tensors:
            raise AttributeError(name)
        return weight._held.tensors[name]

    return property(read)


for _name in NAMES:
    setattr(QuantizedWeight, _name, _inner_tensor(_name))


def _alias(held: HeldWeight, dtype: torch.dtype, views: tuple[_View, ...] = ()) -> QuantizedWeight:
    like = _meta(held, dtype, views)
    weight: QuantizedWeight = Tensor._make_wrapper_subclass(  # type: ignore[assignment]
        *(QuantizedWeight, like.shape, like.stride(), like.storage_offset()),
        dtype=like.dtype,
        device=held.tensors["codes"].device,
    )
    weight._held, weight._views = held, views
    torch._C._set_throw_on_mutable_data_ptr(weight)  # or code that goes round the dispatcher follows a null pointer
    return weight


def _meta(held: HeldWeight, dtype: torch.dtype, views: tuple[_View, ...]) -> Tensor:
    with torch.utils._python_dispatch._disable_current_modes():
        like = torch.empty(held.layout.shape, dtype=dtype, device="meta")
        for view in views:
            like = view.of(like)
    return like


def parameter(held: HeldWeight, dtype: torch.dtype, views: tuple[_View, ...] = ()) -> QuantizedWeight:
    with torch.inference_mode(False):
        weight = _alias(held, dtype, views)
    weight._is_param = True  # type: ignore[attr-defined]
    return weight


def _rebuild(weight: ScaledTensor, dtype: torch.dtype) -> QuantizedWeight:
    """Pickles name this function."""
    return parameter(HeldWeight(weight), dtype)


def _for_another_process(weight: QuantizedWeight) -> Any:
    """A GPU shares only whole allocations. The receiver would copy it in any case."""
    if weight._views or not weight._held.joint:
        return weight.__reduce_ex__(2)
    return _rebuild, (mapped(weight.scaled, Tensor.clone), weight.dtype)


torch.serialization.add_safe_globals([_rebuild])
ForkingPickler.register(QuantizedWeight, _for_another_process)


def _view(func: Any, weight: QuantizedWeight, arguments: Any, options: dict[str, Any]) -> Any:
    def alias(*more: _View) -> QuantizedWeight:
        with torch.inference_mode(weight.is_inference()):  # torch gives a view its base's version counter
            return _alias(weight._held, weight.dtype, (*weight._views, *more))

    if func in (aten.detach.default, aten.alias.default):
        return alias()
    if func is aten.view.dtype:
        raise TypeError("a quantised weight has no bytes to view as another type; its `.scaled.data` has the codes")
    view = _View(func, tuple(tuple(a) if isinstance(a, list) else a for a in arguments), tuple(options.items()), None)
    result: Any = _meta(weight._held, weight.dtype, (*weight._views, view))
    return alias(view) if isinstance(result, Tensor) else [alias(view._replace(piece=i)) for i in range(len(result))]


def _viewed(weight: ScaledTensor, views: tuple[_View, ...]) -> ScaledTensor | None:
    """None unless each view is a transpose, a slice with step 1, or one matrix of a stack."""
    for operator, arguments, options, _ in views:
        if operator is aten.t.default:
            weight = weight.T
        elif operator in (aten.transpose.int, aten.permute.default):
            axes = list(range(weight.ndim))
            order = [axis % weight.ndim for axis in pytree.tree_leaves(arguments)]
            if operator is aten.transpose.int:
                order = [dict([order, order[::-1]]).get(axis, axis) for axis in axes]
            if order[:-2] != axes[:-2]:
                return None
            weight = weight if order == axes else weight.T
        elif operator is aten.slice.Tensor and len(arguments) == 3 and not options:
            weight = weight[(slice(None),) * (arguments[0] % weight.ndim) + (slice(*arguments[1:]),)]
        elif operator is aten.select.int and weight.ndim > 2 and arguments[0] % weight.ndim == 0:
            weight = weight[arguments[1]]
        else:
            return None
    return weight


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """The schemas of collectives do not say what they write."""
    for place, argument in enumerate(func._schema.arguments):
        if (argument.alias_info and argument.alias_info.is_write) or (func.namespace == "c10d" and place == 0):
            yield from pytree.tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    plain = [tensor for tensor in (x, bias) if tensor is not None]
    if any(isinstance(tensor, QuantizedWeight) or tensor.dtype not in WIDE_DTYPES for tensor in plain):
        return NotImplemented
    assert isinstance(weight, QuantizedWeight)
    scaled = _viewed(_alias(weight._held, weight.dtype).scaled, weight._views)
    return NotImplemented if scaled is None else linear(x, scaled.T, bias, activations="none")


def _product_with_bias(bias: Tensor, x: Tensor, weight: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product(x, weight, bias) if beta == alpha == 1 and bias.shape == weight.shape[1:] else NotImplemented


def _to_copy(weight: QuantizedWeight, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """A move keeps it quantised, as offloading needs. A cast gives the values, rounded only once."""
    dtype, whole = dtype or weight.dtype, weight._held.value
    if dtype == weight.dtype and whole is not None and (elsewhere := whole.to(device or weight.device)) is not whole:
        return _alias(HeldWeight(elsewhere), dtype, weight._views)
    values = weight.dequantize(dtype if dtype in SHOWN_DTYPES else torch.float32)
    return aten._to_copy.default(values, dtype=dtype, device=device, **options)  # type: ignore[no-any-return]


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, QuantizedWeight):
        assert isinstance(source, QuantizedWeight)
        return target.copy_(_to_copy(source, dtype=target.dtype), non_blocking)
    if isinstance(source, QuantizedWeight) and not target._views and source.shape == target.shape:
        target._held.refill(source.scaled)
        return target
    # Writing back what was read changes nothing, and is how a broadcast ends.
    values = target.dequantize(target.dtype)
    return target if target.is_meta or _same(values, source.to(values)) else NotImplemented


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _cat(tensors: list[Tensor], dim: int = 0) -> Any:
    if not all(tensor.dim() == 1 for tensor in tensors) or torch.compiler.is_compiling():
        return NotImplemented
    values = [part.dequantize(part.dtype) if isinstance(part, QuantizedWeight) else part for part in tensors]
    return _broadcast.Bucket(torch.cat(values, dim), tensors)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.addmm.default: _product_with_bias,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.cat.default: _cat,
}
