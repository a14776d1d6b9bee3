"""`read`: pairs each quantised tensor with its scales."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemm_backends._formats.blocks import WHOLE, block_name
from gemm_backends._formats.encodings import E2M1, E4M3, E8M0, E8M0_NAN, ENCODINGS, WIDE_DTYPES, as_bits, stored_scale
from gemm_backends._formats.format import FOUR_BIT_FORMATS
from gemm_backends._formats.four_bit import checked_global_scale
from gemm_backends._formats.tensor import ScaledTensor
from gemm_backends._ops.scales import unpad_scales
from gemm_backends._spec.errors import CheckpointError, printable
from gemm_backends.checkpoint._dialects import identify, modelopt
from gemm_backends.checkpoint._dialects.scheme import (
    GLOBAL_SCALES,
    INPUT_GLOBAL_SCALES,
    SCALES,
    Scheme,
    beside,
    is_layer,
    scale_keys,
)
from gemm_backends.checkpoint._json import Fields
from gemm_backends.checkpoint._safetensors import Entry, Spec
from gemm_backends.checkpoint._source import open_source, split_config
from gemm_backends.nn._state import read_activations, read_bound, read_length

_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
_FOUR_BIT_SCALES = {"mxfp4": (torch.uint8, E8M0), "nvfp4": (E4M3,)}
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# A layer that has one of these is not its weight times its input.
_OTHER_STEPS = (
    "input_rotation",
    "weight_g_idx",
    "pre_quant_scale",
    "svdquant_lora_a",
    *GLOBAL_SCALES,
    *INPUT_GLOBAL_SCALES,
)


def read(path: str | os.PathLike[str]) -> Mapping[str, Tensor | ScaledTensor]:
    """The tensors of a safetensors or `.pt` file, a folder or a model on Hugging Face, each read when asked for.

    A quantised "P.weight" is a `ScaledTensor`, with any static scale of its input as "P.input_scale". Other tensors
    are plain. Raises `CheckpointError` for anything that cannot be read rightly.
    """
    return Checkpoint(path).checked()


@dataclass(frozen=True)
class Weight:
    """A quantised weight whose parts are known to fit. Its data is not yet read."""

    data: Entry
    scale: Entry
    scheme: Scheme
    global_scale: Entry | None = None  # which multiplies, whatever the file's does

    @property
    def grid(self) -> tuple[int, ...]:
        return self.scheme.grid(self.data.spec.shape)

    def check(self) -> None:
        dtype, shape = self.scale.spec
        if (name := self.scheme.four_bit) and dtype not in _FOUR_BIT_SCALES[name]:
            raise CheckpointError(f"{self.scale.where} has dtype {dtype}; wanted {_FOUR_BIT_SCALES[name][0]} in {name}")
        if dtype == E2M1 or not (dtype.is_floating_point or dtype == torch.uint8):
            raise CheckpointError(f"{self.scale.where} has dtype {dtype}; wanted a float type, or E8M0 as uint8")
        if not self.scheme.fits(self.data.spec.shape, shape):
            raise CheckpointError(
                f"{self.scale.where} has shape {shape}; wanted {self.grid}{', swizzled' * self.scheme.swizzled} for a "
                f"weight of shape {self.data.spec.shape} in {block_name(self.scheme.stored_block)} blocks"
            )
        scales = self._scales()
        _check_values(self.scale.where, scales, dtype)
        if scales.dtype == E4M3 and (as_bits(scales) > 0x80).any():  # a sign that FP4 tensor cores would ignore
            raise CheckpointError(f"{self.scale.where} has a negative value; wanted none in nvfp4")
        if self.global_scale:
            _check_values(self.global_scale.where, self.global_scale.load(), torch.float32)
            self._global_scales()

    def load(self) -> ScaledTensor:
        scheme, data = self.scheme, self.data.load()
        length = self.data.spec.shape[scheme.packed_axis] if scheme.four_bit else None
        whole = self._global_scales() if self.global_scale else 1.0 if scheme.one_level else None
        return ScaledTensor(data, self._scales(), scheme.stored_block, global_scale=whole, length=length)

    def _global_scales(self) -> Tensor:
        assert self.global_scale is not None
        where, (_, shape), load = self.global_scale
        leading, values = self.data.spec.shape[:-2], load()
        values = values.view(leading) if shape == (*leading, 1) else values
        try:
            return checked_global_scale(values, self.data.spec.shape, self.scheme.packed_axis, values.device, where)
        except ValueError as error:
            raise CheckpointError(str(error)) from None

    def _scales(self) -> Tensor:
        stored = self.scale.load()
        scale = stored if self.scheme.four_bit == "nvfp4" else stored_scale(self.scale.where, stored)
        if stored.dtype == torch.float64 and not torch.equal(scale.double().nan_to_num(), stored.nan_to_num()):
            raise CheckpointError(f"{self.scale.where} has float64 values that float32 would round")
        if self.scheme.swizzled:  # a stack as one tall matrix, whatever the shape of its scales suggests
            scale = unpad_scales(scale.flatten(), (math.prod(self.grid[:-1]), self.grid[-1]), "tiled_128x4")
        if not (self.scheme.stored_block == (WHOLE, WHOLE) and scale.numel() == 1):
            scale = as_bits(scale).reshape(self.grid).view(scale.dtype)
        return scale


def _check_values(name: str, scale: Tensor, stored: torch.dtype) -> None:
    """vLLM fills a scale with the most negative float32 until it is loaded, and such scales do get saved."""
    if scale.dtype == E8M0:
        bad = as_bits(scale) == E8M0_NAN
    else:  # that number in bfloat16 is a little greater, and float16 has its own
        unfilled = torch.finfo(torch.float16 if stored == torch.float16 else torch.bfloat16).min
        scale = scale.float() if scale.itemsize == 1 else scale
        bad = ~((scale > unfilled) & scale.isfinite())
    if bad.any():
        index = torch.unravel_index(bad.flatten().byte().argmax(), bad.shape) if bad.dim() else ()
        value = math.nan if scale.dtype == E8M0 else float(scale[index])
        found = f"{value:g}, the mark of a scale that was never filled," if math.isfinite(value) else value
        raise CheckpointError(
            f"{name} is {found} at {list(map(int, index))} ({int(bad.sum())} of {bad.numel()} are bad); "
            "wanted finite scales"
        )


def _multiplying(entry: Entry, power: int) -> Entry:
    """A global scale as a float32 factor."""
    if entry.spec.dtype not in WIDE_DTYPES:
        raise CheckpointError(f"{entry.where} has dtype {entry.spec.dtype}; wanted float32")
    if power == 1:
        return Entry(entry.where, Spec(torch.float32, entry.spec.shape), lambda: entry.load().float())
    stored = entry.load().float()
    _check_values(entry.where, stored, entry.spec.dtype)
    where = f"{entry.where}, inverted,"
    return Entry(where, Spec(torch.float32, entry.spec.shape), stored.reciprocal)


def _in_elements(data: Entry, scheme: Scheme) -> Entry:
    """Four-bit data, which most files hold as bytes."""
    if data.spec.dtype != torch.uint8:
        return data
    shape = list(data.spec.shape)
    shape[scheme.packed_axis] *= 2
    return Entry(data.where, Spec(E2M1, tuple(shape)), lambda: data.load().view(E2M1))


class Checkpoint(Mapping[str, Tensor | ScaledTensor]):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.source = open_source(path)
        self.dialect = identify(self.source)
        self.weights: dict[str, Weight] = {}
        self.input_scales: dict[str, str] = {}  # their keys, by their weights'
        self.faults: list[str] = []
        self.plain: dict[str, Entry] = {}
        stored_as: dict[str, str] = {}
        for stored, entry in self.source.entries.items():
            key = self.dialect.renamed.get(stored, stored)
            if stored in self.dialect.markers:
                continue
            if stored_as.setdefault(key, stored) != stored:
                self.faults.append(f"{entry.where} and {stored_as[key]} both stand for {key}")
            self.plain[key] = self.dialect.reshaped.get(stored, entry)
        self.entries = dict(self.plain)  # all of them, with the weights' codes and scales
        for key in sorted(self.plain, key=len):  # a weight before its companions, which may be FP8 too
            if key in self.plain and self._holds_codes(key):
                try:
                    self._pair(key)
                except CheckpointError as error:
                    self.faults.append(str(error))
        self.faults += filter(None, map(self._stray, self.plain))
        names = (name for key in stored_as for name in (key, self.input_scales.get(key, key)))
        self._keys = dict.fromkeys(name for name in names if name in self.plain or name in self.weights)

    @functools.cached_property
    def settings(self) -> Fields:
        """Its `quantization_config`, with what Model Optimizer keeps in a file of its own."""
        own = modelopt.own_file(self.source).values if self.dialect.name == "modelopt" else {}
        given = {key: value for key, value in own.items() if value}
        return Fields(str(self.source.path), split_config(self.source.config.values)[1] | given)

    def error(self, key: str, text: str) -> CheckpointError:
        where = self.entries[key].where if key in self.entries else f"{self.source.path}: {key}"
        return CheckpointError(f"{where} {text}")

    def checked(self) -> "Checkpoint":
        if self.faults:
            more = f" (and {len(self.faults) - 1} more, which `gemm-backends inspect` lists)" * (len(self.faults) > 1)
            raise CheckpointError(self.faults[0] + more)
        return self

    def _take(self, keys: list[str]) -> Entry | None:
        found = [key for key in dict.fromkeys(keys) if self.plain.pop(key, None)]
        if len(found) > 1:
            raise self.error(found[0], f"and {found[1]} are both there; wanted one")
        return self.entries[found[0]] if found else None

    def _holds_codes(self, key: str) -> bool:
        dtype, shape = self.plain[key].spec
        if dtype != torch.uint8:
            return dtype in ENCODINGS or dtype == E2M1
        is_weight = is_layer(key) or any(name in self.plain for name in scale_keys(key)[0])
        scheme = self.dialect.scheme(key) if is_weight and len(shape) >= 2 else None
        return isinstance(scheme, Scheme) and scheme.four_bit is not None

    def _take_global(self, key: str, powers: Mapping[str, int]) -> Entry | None:
        """A stack's is beside it as a layer's is, or follows its name directly."""
        places = {beside(key, name): power for name, power in powers.items()}
        places |= {f"{key}_{name.removeprefix('weight_')}": p for name, p in powers.items() if name in GLOBAL_SCALES}
        found = [power for name, power in places.items() if name in self.plain]
        entry = self._take(list(places))
        return entry and _multiplying(entry, found[0])

    def _pair(self, key: str) -> None:
        data, (names, last_names) = self.plain.pop(key), scale_keys(key)
        scale = self._take(names) or self._take(last_names)
        input_scale = self._take([beside(key, name) for name in _INPUT_SCALES])
        for name in _ZERO_POINTS:
            if (zero := self._take([beside(key, name)])) and zero.load().float().any():
                raise CheckpointError(f"{zero.where} is not zero; wanted a symmetric scheme")
        kind = "FP8" if data.spec.dtype in ENCODINGS else "FP4"
        if scale is None:
            raise self.error(key, f"is {kind} but has no scale; wanted one, such as {names[1]}")
        if len(data.spec.shape) < 2:
            raise self.error(key, f"is {kind} of shape {data.spec.shape}; wanted two or more axes")
        if not isinstance(scheme := self.dialect.scheme(key), Scheme):
            shapes = f", and {scheme}" if scheme else ""
            raise self.error(key, f"is {kind}, but no quantization_config or metadata gives its blocks{shapes}")
        if (kind == "FP4") != bool(scheme.four_bit):
            raise self.error(key, f"is {kind}, but its scheme is {scheme.four_bit or 'one of FP8'}")
        has_two_levels = scheme.four_bit == "nvfp4" and not scheme.one_level
        global_scale = self._take_global(key, GLOBAL_SCALES) if has_two_levels else None
        if has_two_levels and not global_scale:
            names = [beside(key, name) for name in GLOBAL_SCALES]
            raise self.error(key, f"is NVFP4 but has no global scale; wanted {' or '.join(names)}")
        if scheme.four_bit and not input_scale and (scheme.four_bit_inputs == "nvfp4" or scheme.weight_only):
            input_scale = self._take_global(key, INPUT_GLOBAL_SCALES)
        data = self.entries[key] = self._with_length(key, _in_elements(data, scheme))
        if step := next((beside(key, name) for name in _OTHER_STEPS if beside(key, name) in self.plain), None):
            raise self.error(step, f"is a step that we cannot apply, and {key} is wrong without it")
        weight = Weight(data, scale, self._with_settings(key, scheme), global_scale)
        weight.check()
        if input_scale:
            where, (dtype, shape), _ = input_scale
            if scheme.dynamic and not weight.scheme.weight_only:
                found = f"{where} is a static input scale, but the scheme of {key} is dynamic"
                raise CheckpointError(f"{found}; wanted no such scale, or a static scheme")
            if self._leaves_inputs_open(key, weight.scheme):
                raise CheckpointError(
                    f"{where} can be read as NVFP4's global scale or as a scale for FP8, which is six times as large; "
                    "wanted a quantization_config that says which"
                )
            if not dtype.is_floating_point or math.prod(shape) not in (1, math.prod(data.spec.shape[:-2])):
                raise CheckpointError(f"{where} is {dtype} of shape {shape}; wanted one float for each matrix")
            if not weight.scheme.weight_only:
                _check_values(where, input_scale.load().float(), dtype)
            name = self.input_scales[key] = beside(key, "input_scale")
            self.plain[name] = self.entries[name] = input_scale
        self.weights[key] = weight

    def _with_length(self, key: str, data: Entry) -> Entry:
        """A layer's state dict says so if the last nibble of each row is spare."""
        if data.spec.dtype != E2M1 or not (entry := self._take([f"{key}_length"])):
            return data
        *leading, nibbles = data.spec.shape
        try:
            length = read_length(entry.where, entry.load())
        except ValueError as error:
            raise CheckpointError(str(error)) from None
        if length not in (max(nibbles - 1, 0), nibbles):
            raise CheckpointError(f"{entry.where} is {length}; wanted {nibbles - 1} or {nibbles}, as {key} has")
        return data._replace(spec=Spec(E2M1, (*leading, length)))

    def _leaves_inputs_open(self, key: str, scheme: Scheme) -> bool:
        """Whether the weight is plain NVFP4, and neither a config nor a state dict's entry names its activations."""
        is_stated = self.dialect.name not in ("inferred", "pickled") or beside(key, "activations") in self.entries
        return not is_stated and scheme.four_bit == "nvfp4" and scheme.block == FOUR_BIT_FORMATS["nvfp4"].block

    def _with_settings(self, key: str, scheme: Scheme) -> Scheme:
        """Those that a `QuantizedLinear`'s state dict holds as tensors."""
        if bound := self._take([beside(key, "input_scale_ub")]):
            try:
                scheme = replace(scheme, input_bound=read_bound(bound.where, bound.load()))
            except ValueError as error:
                raise CheckpointError(str(error)) from None
        entry = self.plain.get(name := beside(key, "activations"))
        if entry and entry.spec == (torch.int32, (2,)) and not entry.load().any():
            del self.plain[name]
            scheme = replace(scheme, weight_only=True)
        elif entry and entry.spec == (torch.int32, (2,)) and entry.load()[0] < WHOLE:
            try:
                scheme = replace(scheme, four_bit_inputs=str(read_activations(entry.where, entry.load())))
            except ValueError as error:
                raise CheckpointError(str(error)) from None
            del self.plain[name]
        return scheme

    def _stray(self, key: str) -> str | None:
        """What is wrong with a scale that no weight has claimed."""
        layer, dot, leaf = key.rpartition(".")
        weight = f"{layer}{dot}weight"
        # Mistral gives a KV cache's scales the name of an input's.
        if leaf in _INPUT_SCALES and (weight in self.entries or layer.endswith("_fake_quantizer")):
            return None
        owner = key.removesuffix("_inv").removesuffix("_scale")
        stacked = owner != key and owner in self.plain and len(self.plain[owner].spec.shape) > 2
        on_grid = leaf == "scale" and weight in self.plain and len(self.plain[key].spec.shape) > 1  # unlike a norm's
        if not (
            stacked
            or on_grid
            or leaf in _INPUT_SCALES
            or leaf.endswith((*SCALES, *GLOBAL_SCALES, "_proj_scale", "_scale_inv"))
        ):
            return None
        found = f": {weight} is {self.plain[weight].spec.dtype}" if weight in self.plain else ""
        return f"{self.plain[key].where} is a scale without an FP8 weight{found}"

    def __getitem__(self, key: str) -> Tensor | ScaledTensor:
        return self.weights[key].load() if key in self.weights else self.plain[key].load()

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return printable(
            f"<{self.dialect.name} checkpoint {self.source.path}: {len(self)} tensors, {len(self.weights)} quantised>"
        )
