"""The records of vendor_limits.yaml. Their fields and type hints are the format that pydantic enforces."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo

from gemm_backends._formats.encodings import E2M1, E4M3, ENCODINGS, SCALE_DTYPES, WIDE_DTYPES, Family, dtype_name
from gemm_backends._formats.layouts import ScaleLayout
from gemm_backends._spec.spelling import architecture_name

FORMAT_VERSION = 1
_LARGEST = 2**63 - 1
UNSET: Any = ()  # a number of `speed` that the file leaves to the calibration


class Unwanted(ValueError):
    """Its argument is what was wanted. The loader adds the value and its place."""


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


def _version(value: object) -> Version:
    if not (isinstance(value, str) and re.fullmatch(r"\d{1,18}\.\d{1,18}\.\d{1,18}", value)):
        raise Unwanted("a version of three numbers, such as 13.1.0")
    return Version(*map(int, value.split(".")))


def _one_of(choices: Iterable[Any]) -> PlainValidator:
    """For dtypes, which are given by name, and for integers, where a `Literal` would take `true` for 1."""
    by_name = {dtype_name(choice) if isinstance(choice, torch.dtype) else choice: choice for choice in choices}

    def choose(value: object) -> Any:
        if type(value) not in (str, int) or value not in by_name:
            raise Unwanted(f"one of {list(by_name)}")
        return by_name[value]

    return PlainValidator(choose)


def _entry_of(table: str) -> AfterValidator:
    """The value is a key of this table at the top of the file, which is the validation's context."""

    def check(name: str, info: ValidationInfo) -> str:
        entries = (info.context or {}).get(table)
        if isinstance(entries, dict) and name not in entries:
            raise Unwanted(f"an entry of {table}: {list(entries)}")
        return name

    return AfterValidator(check)


def _not_zero(size: int) -> int:
    if size == 0:
        raise Unwanted("a size from 1, or -1 for the whole axis")
    return size


Natural = Annotated[int, Field(ge=0, le=_LARGEST)]
Count = Annotated[int, Field(ge=1, le=_LARGEST)]
Rate = Annotated[float, Field(gt=0, le=_LARGEST)]
Share = Annotated[float, Field(gt=0, le=1)]
Microseconds = Annotated[float, Field(ge=0, le=_LARGEST)]
BlockSize = Annotated[int, Field(ge=-1, le=_LARGEST), AfterValidator(_not_zero)]
Release = Annotated[Version, PlainValidator(_version)]
Fp8Type = Annotated[torch.dtype, _one_of(ENCODINGS)]
WideType = Annotated[torch.dtype, _one_of(WIDE_DTYPES)]
OperandType = Annotated[torch.dtype, _one_of((*ENCODINGS, E2M1, *WIDE_DTYPES))]
SourceName = Annotated[str, _entry_of("sources")]
ArchitectureName = Annotated[
    str, AfterValidator(lambda name: architecture_name(name) or name), _entry_of("architectures")
]
TileSide = Annotated[int, _one_of((16, 32, 64, 128, 256))]
Halves = Annotated[int, _one_of((1, 2))]
Fill = Annotated[float, Field(ge=0, le=1000)]
CompilerOption = Literal["kpack", "matrix_instr_nonkdim", "maxnreg", "waves_per_eu"]
LibraryName = Annotated[str, _one_of(("cublaslt", "hipblaslt"))]


@dataclass(frozen=True)
class Source:
    measured: bool  # on hardware
    title: str
    real_library: bool = False  # put to the vendor's library, with no card


@dataclass(frozen=True)
class Tile:
    """One shape of the portable GEMM, and the products that take it."""

    m: TileSide
    n: TileSide
    warps: Annotated[int, _one_of((1, 2, 4, 8, 16))]
    stages: Annotated[int, Field(ge=1, le=16)]
    serves: tuple[Literal["float8", "scaled", "other"], ...] = ("float8", "other")
    k: Annotated[int, _one_of((32, 64, 128))] = 128  # of one dot, unless the blocks are shorter
    unroll: Annotated[int, _one_of((1, 2, 4))] = 1  # dots in each stage
    panels: tuple[Halves, Halves] = (1, 1)  # of its M and N, with an accumulator for each pair
    swap: bool = False  # compute the transpose, which puts the weight on the MMA's wide side
    scales_ahead: bool = False  # they wait in registers for a step, and not in the stages of shared memory
    options: dict[CompilerOption, Natural] = field(default_factory=dict)
    max_rows: Count | None = None  # of the product, or of a likely group
    grouped: bool | None = None  # only for such products, or only for the others
    min_fill: Fill = 0  # tiles for each SM
    split_fill: Fill = 0  # K is split while there are at most this many CTAs for each SM

    def __post_init__(self) -> None:
        if min(self.m // self.panels[0], self.n // self.panels[1]) < 16:
            raise ValueError("has panels of fewer than 16 rows; wanted a larger tile, or fewer panels")


@dataclass(frozen=True)
class TileList:
    entries: tuple[Tile, ...]
    source: SourceName
    tuned_options: dict[CompilerOption, tuple[Natural, ...]] = field(default_factory=dict)  # values that `tune` tries
    # Of the 128 x 128 tiles for a four-bit weight: the dot of the one that widens it, and the warps of `dot_scaled`'s.
    four_bit_k: Annotated[int, _one_of((32, 64))] = 64
    four_bit_warps: Annotated[int, _one_of((4, 8))] = 4


@dataclass(frozen=True)
class Architecture:
    encodings: Family
    source: SourceName
    title: str = ""  # the cards that have it
    converts: tuple[Fp8Type, ...] = ()  # from and to float32, in hardware, saturating and rounding to nearest even
    multiplies: tuple[Fp8Type, ...] = ()  # on its tensor cores
    four_bit: tuple[Literal["mxfp4", "nvfp4"], ...] = ()  # the formats that its tensor cores multiply
    scales_mxfp8: bool = False  # they apply MXFP8's scales too
    tiles: Annotated[str, _entry_of("tiles")] = "modest"  # of the portable GEMM
    since_triton: Release | None = None  # an earlier Triton must not be used there
    mixes_since_triton: Release | None = None  # an earlier Triton is wrong there when it multiplies e4m3 by e5m2
    float32_dot: Literal["ieee", "tf32x3"] = "ieee"
    shared_memory_kib: Count = 48
    max_grid_warps: Count = 2**31 - 1  # in one launch
    small_tiles: bool = False  # Triton may not use its tensor cores, and then takes minutes to compile a large tile
    preloads_arguments: bool = True  # Triton may pass a kernel's arguments in registers
    tensor_descriptors: bool = False  # it copies whole tiles to shared memory by itself
    hopper_kernels: bool = False  # it runs sm_90a code
    compiler_promotes: bool = False  # Triton can move its FP8 accumulator to float32 at a given interval


@dataclass(frozen=True)
class Card:
    architecture: ArchitectureName
    names: tuple[str, ...]
    fp8_tflops: Rate
    bf16_tflops: Rate
    bandwidth_gb_s: Rate
    multiprocessors: Count
    source: SourceName


@dataclass(frozen=True)
class ScaleMode:
    number: Natural
    block: tuple[BlockSize, BlockSize]
    dtype: Annotated[torch.dtype, _one_of((*SCALE_DTYPES, E4M3))]
    layout: Annotated[str, _entry_of("scale_layouts")]
    source: SourceName


@dataclass(frozen=True)
class Multiples:
    m: Count
    n: Count
    k: Count


@dataclass(frozen=True)
class SmallWorkspace:
    """Less than the target's, for products with few rows."""

    max_m: Count
    bytes: Natural


@dataclass(frozen=True)
class Batches:
    """Strided batches of a product."""

    scales: Literal["shared", "stacked"]  # one set for the whole batch, or each matrix's end to end, with no padding
    source: SourceName


@dataclass(frozen=True)
class Product:
    """One family of the library's kernels."""

    scale_modes: tuple[str, str] | None  # of its target's
    since: Release
    multiples: Multiples
    type_pairs: tuple[tuple[OperandType, OperandType], ...]
    outputs: dict[WideType, tuple[WideType, ...]]
    accumulates: tuple[WideType, ...]
    fast_accumulation: bool
    source: SourceName
    enabled: bool = True
    ignores_strides: bool = False  # of the operands and the output, which must therefore be dense
    small_workspace: SmallWorkspace | None = None
    tiles: tuple[Count, ...] = ()  # the sides of its tiles, if it has only those that divide M and N
    batches: Batches | None = None


@dataclass(frozen=True)
class Target:
    """What one library offers on one architecture."""

    alignment_bytes: Annotated[int, _one_of((1, 2, 4, 8, 16))]
    workspace_bytes: Natural
    max_extent: Count
    scale_modes: dict[str, ScaleMode]
    products: dict[str, Product]
    source: SourceName
    enabled: bool = True


@dataclass(frozen=True)
class UnevenSplit:
    """An algorithm that loses the remainder of K when each of its splits is a whole number of stages."""

    algorithm: Natural
    stage: Count

    def affects(self, algorithm: int, splits: int, k: int) -> bool:
        if algorithm != self.algorithm or splits in (0, 1):
            return False
        # A negative count leaves the split to the library, so it cannot be shown to be safe.
        return splits < 0 or (k % splits != 0 and k // splits % self.stage == 0)


@dataclass(frozen=True)
class Fault:
    """A case of silently wrong results, stated as the rule that avoids it."""

    architectures: tuple[ArchitectureName, ...]
    source: SourceName
    products: tuple[str, ...] | None = None
    since: Release | None = None
    fixed: Release | None = None
    min_n: Count | None = None
    n_multiple: Count | None = None
    max_stride_bytes: Count | None = None
    uneven_split: UnevenSplit | None = None
    avoid_algorithm: Natural | None = None
    avoid_kernel: Annotated[str, Field(min_length=1)] | None = None  # a part of its name
    max_extent: Count | None = None
    max_accumulated_extent: Natural | None = None  # the largest M and N of an output that it may add to
    avoid_broadcast: Literal[True] | None = None  # of an operand, over a batch
    avoid_output: WideType | None = None  # which is then rounded from a float32 one
    float32_bias: Literal[True] | None = None  # a 16-bit bias is converted first
    avoid_blocking_capture: Literal[True] | None = (
        None  # the heuristic is not asked while a blocking stream is captured
    )

    def __post_init__(self) -> None:
        names = [each.name for each in fields(self)]
        rules = names[names.index("min_n") :]
        if all(getattr(self, rule) is None for rule in rules):
            raise ValueError(f"has no rule; wanted one of {', '.join(rules)}")
        if self.since and self.fixed and self.since > self.fixed:
            raise ValueError(f"since is {self.since}; wanted a version no later than fixed, {self.fixed}")

    def applies(self, architecture: str, version: Version, product: str) -> bool:
        return (
            architecture in self.architectures
            and (self.products is None or product in self.products)
            and (self.since is None or version >= self.since)
            and (self.fixed is None or version < self.fixed)
        )

    def rules_out(self, algorithm: int, splits: int, k: int) -> bool:
        split = self.uneven_split
        return algorithm == self.avoid_algorithm or (split is not None and split.affects(algorithm, splits, k))


@dataclass(frozen=True)
class Library:
    default_version: Release
    targets: dict[ArchitectureName, Target]
    faults: dict[str, Fault]
    # If set, each stream has a handle of its own, and this many more are kept for captures, which cannot make one.
    spare_handles: Annotated[int, Field(ge=1, le=64)] | None = None
    algorithms_wanted: Annotated[int, Field(ge=1, le=64)] = 8  # at first, unless a later one is tuned for


@dataclass(frozen=True)
class RouteSpeed:
    latency_us: Microseconds = UNSET
    compute: Share = UNSET
    bandwidth: Share = UNSET
    serial_us: Microseconds = UNSET
    wave_us: tuple[Microseconds, Microseconds] | None = UNSET
    source: SourceName | None = None  # if not the table's


@dataclass(frozen=True)
class Speed:
    """Overrides of the calibration."""

    launch_us: Microseconds = UNSET
    copy_share: Share = UNSET
    untuned_share: Share = UNSET
    empty_rows: Annotated[float, Field(ge=0, le=1)] = UNSET
    routes: dict[str, RouteSpeed] = field(default_factory=dict)
    source: SourceName = "fitted"


@dataclass(frozen=True, eq=False)
class Limits:
    format_version: Annotated[int, _one_of((FORMAT_VERSION,))]
    sources: dict[str, Source]
    architectures: dict[str, Architecture]
    tiles: dict[str, TileList]
    cards: dict[str, Card]
    device_names: dict[str, tuple[str, ...]]
    scale_layouts: dict[str, ScaleLayout]
    libraries: dict[LibraryName, Library]
    speed: Speed = Speed()
