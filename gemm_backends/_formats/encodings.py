"""The FP8, E2M1 and E8M0 number formats, and exact conversions between them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Family = Literal["ocp", "fnuz"]

E2M1 = torch.float4_e2m1fn_x2  # two elements in each item
E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
SCALE_DTYPES = (torch.float32, E8M0)
WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ANY_OUTPUT_AND_BIAS = tuple((dtype, WIDE_DTYPES) for dtype in WIDE_DTYPES)  # for `Route.outputs`

E8M0_NAN = 255
MIN_FLOAT32_SCALE = 2.0**-126  # the least normal number, so that its reciprocal is finite


@dataclass(frozen=True)
class Encoding:
    """One FP8 format. A FNUZ byte is worth half the same OCP byte, and FNUZ has one NaN, in the place of -0."""

    mantissa_bits: int
    fnuz: bool
    bits: int = 8

    @property
    def max_exponent(self) -> int:
        """The exponent of `max_quantised`."""
        return (8 if self.mantissa_bits == 3 else 15) - self.fnuz

    @property
    def max_quantised(self) -> float:
        """The quantiser's FMAX. FNUZ stops at half the OCP value, so that every code it writes has an OCP twin."""
        return 1.75 * 2.0**self.max_exponent

    @property
    def nan_code(self) -> int:
        return 0x80 if self.fnuz else 0x7F

    @property
    def family(self) -> Family:
        return "fnuz" if self.fnuz else "ocp"

    @property
    def first_twinless(self) -> int:
        """The least magnitude code that is finite in FNUZ and not in OCP."""
        return 0x7F if self.mantissa_bits == 3 else 0x7C


ENCODINGS = {
    torch.float8_e4m3fn: Encoding(3, fnuz=False),
    torch.float8_e5m2: Encoding(2, fnuz=False),
    torch.float8_e4m3fnuz: Encoding(3, fnuz=True),
    torch.float8_e5m2fnuz: Encoding(2, fnuz=True),
}
CODE_DTYPES = (*ENCODINGS, E2M1)
E4M3_OF_FAMILY = {"ocp": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz}


def element_bits(dtype: torch.dtype) -> int:
    return 4 if dtype == E2M1 else ENCODINGS[dtype].bits if dtype in ENCODINGS else 8 * dtype.itemsize


def encodings_of(family: Family | None) -> list[torch.dtype]:
    return [dtype for dtype, encoding in ENCODINGS.items() if encoding.family == family]


def in_family(dtype: torch.dtype, family: Family | None) -> torch.dtype:
    """The encoding of `family` with `dtype`'s mantissa. Other types stay, and so does all with no family."""
    if family is None or dtype not in ENCODINGS:
        return dtype
    wanted = Encoding(ENCODINGS[dtype].mantissa_bits, family == "fnuz")
    return next(twin for twin, encoding in ENCODINGS.items() if encoding == wanted)


def twin_gain(dtype: torch.dtype, twin: torch.dtype) -> float:
    """What values must be multiplied by once their codes in `dtype` are read as `twin`."""
    return 1.0 if twin == dtype else 2.0 if ENCODINGS[twin].fnuz else 0.5


def twinless(data: Tensor) -> Tensor:
    """Where `data` is not finite if it is OCP, and too large to have an OCP twin if it is FNUZ."""
    return (as_bits(data) & 0x7F) >= ENCODINGS[data.dtype].first_twinless


def twin_codes(data: Tensor, twin: torch.dtype) -> Tensor:
    """`data`'s codes in the other family. -0 becomes 0, and whatever is NaN or `twinless` becomes NaN."""
    bits, nan = as_bits(data), ENCODINGS[twin].nan_code
    codes = bits.masked_fill(bits == 0x80, 0 if ENCODINGS[twin].fnuz else nan)
    return codes.masked_fill_(twinless(data), nan).view(twin)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, dtype: object, wanted: tuple[torch.dtype, ...]) -> None:
    if dtype not in wanted:
        raise TypeError(f"{name} is {dtype!r}; wanted one of {', '.join(str(w) for w in wanted)}")


def as_bits(tensor: Tensor) -> Tensor:
    """A view that every torch operator and Triton target accepts: uint8 for the one-byte float types."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def fill_scales_with_nan(scales: Tensor) -> None:
    """All ones are NaN in both E8M0 and e4m3."""
    as_bits(scales).fill_(0xFF if scales.itemsize == 1 else torch.nan)


@torch.library.custom_op("gemm_backends::copy_bytes", mutates_args=())
def _copy_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8).clone(memory_format=torch.contiguous_format)


_copy_bytes.register_fake(lambda tensor: tensor.new_empty(tensor.shape, dtype=torch.uint8))


def readable_bits(tensor: Tensor) -> Tensor:
    """E8M0 or E2M1 as bytes to compute with. Inductor's kernels cannot load those types, even to view them."""
    return _copy_bytes(tensor) if torch.compiler.is_compiling() else tensor.view(torch.uint8)  # type: ignore[no-any-return]


def scale_values(scale: Tensor) -> Tensor:
    """Scales as float32, exactly."""
    if scale.dtype != E8M0:
        return scale.float() if scale.dtype == E4M3 else scale
    byte = readable_bits(scale).to(torch.int32)
    # Shifting alone would turn byte 0 (2^-127, a subnormal) into zero and byte 255 (NaN) into infinity.
    top_mantissa_bit = ((byte == 0) | (byte == E8M0_NAN)).to(torch.int32) << 22
    return ((byte << 23) | top_mantissa_bit).view(torch.float32)


def scale_doubles(scale: Tensor) -> Tensor:
    """Scales as float64, exactly. A cast would lose the subnormal ones under `torch.set_flush_denormal(True)`."""
    values = scale_values(scale)
    bits = values.view(torch.int32)
    subnormals = (bits & 0x7FFFFF).double() * 2.0**-149
    return torch.where(bits & 0x7F800000 == 0, torch.where(bits < 0, -subnormals, subnormals), values.double())


def normal_factors(scale: Tensor) -> tuple[Tensor, Tensor]:
    """A power of two and the rest, as float32. Neither is subnormal, and the first times any FP8 value is exact."""
    values = scale_doubles(scale)
    first = torch.where(values.abs() < MIN_FLOAT32_SCALE, 2.0**-24, torch.ones_like(values))
    return first.float(), (values / first).float()


def stored_scale(name: str, scale: Tensor) -> Tensor:
    """A caller's scales in one of the two stored types. uint8 always means E8M0."""
    if scale.dtype == torch.uint8:
        return scale.view(E8M0)
    if not scale.dtype.is_floating_point:
        raise TypeError(f"{name} has dtype {scale.dtype}; wanted a float type, or uint8 holding E8M0 bytes")
    return scale if scale.dtype in SCALE_DTYPES else scale.float()
