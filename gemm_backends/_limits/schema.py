"""The records of vendor_limits.yaml. Their fields and type hints are the format that the loader enforces."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch

from gemm_backends._encodings import ENCODINGS, SCALE_DTYPES, WIDE_DTYPES, Family
from gemm_backends._layouts import ScaleLayout

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Range:
    low: float
    high: float = 2**63 - 1
    nonzero: bool = False


@dataclass(frozen=True)
class OneOf:
    choices: tuple[torch.dtype | str, ...]


@dataclass(frozen=True)
class NamesEntryOf:
    """The value is a key of the nearest enclosing table of this name."""

    table: str


Count = Annotated[int, Range(1)]
Rate = Annotated[float, Range(0, nonzero=True)]
Share = Annotated[float, Range(0, 1, nonzero=True)]
Microseconds = Annotated[float, Range(0)]
BlockSize = Annotated[int, Range(-1, nonzero=True)]
Fp8Type = Annotated[torch.dtype, OneOf(tuple(ENCODINGS))]
WideType = Annotated[torch.dtype, OneOf(WIDE_DTYPES)]
OperandType = Annotated[torch.dtype, OneOf((*ENCODINGS, *WIDE_DTYPES))]
SourceName = Annotated[str, NamesEntryOf("sources")]
ArchitectureName = Annotated[str, NamesEntryOf("architectures")]
LibraryName = Annotated[str, OneOf(("cublaslt", "hipblaslt"))]
ScaleModeName = Annotated[str, NamesEntryOf("scale_modes")]


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


@dataclass(frozen=True)
class Source:
    measured: bool
    title: str


@dataclass(frozen=True)
class Architecture:
    encodings: Family
    source: SourceName
    title: str = ""  # the cards that have it
    converts: tuple[Fp8Type, ...] = ()  # from and to float32, in hardware, saturating and rounding to nearest even
    multiplies: tuple[Fp8Type, ...] = ()  # on its matrix units
    float32_dot: Literal["ieee", "tf32x3"] = "ieee"
    shared_memory_kib: Count = 48
    small_tiles: bool = False  # Triton may not use its matrix units, and then takes minutes to compile a large tile
    preloads_arguments: bool = True  # Triton may pass a kernel's arguments in registers
    tensor_descriptors: bool = False  # it copies whole tiles to shared memory by itself
    hopper_kernels: bool = False  # it runs sm_90a code
    grouped_tested: bool = False  # `grouped_matmul` has passed its tests on such a card
    compiler_promotes: bool = False  # Triton can move its FP8 sums to float32 at a given interval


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
    number: Annotated[int, Range(0)]
    block: tuple[BlockSize, BlockSize]
    dtype: Annotated[torch.dtype, OneOf(SCALE_DTYPES)]
    layout: Annotated[str, NamesEntryOf("scale_layouts")]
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
    bytes: Annotated[int, Range(0)]


@dataclass(frozen=True)
class Product:
    """One family of the library's kernels."""

    scale_modes: tuple[ScaleModeName, ScaleModeName] | None
    since: Version
    multiples: Multiples
    type_pairs: tuple[tuple[OperandType, OperandType], ...]
    outputs: dict[WideType, tuple[WideType, ...]]
    accumulates: tuple[WideType, ...]
    fast_accumulation: bool
    source: SourceName
    enabled: bool = True
    ignores_strides: bool = False  # of the operands and the output, which must therefore be dense
    small_workspace: SmallWorkspace | None = None


@dataclass(frozen=True)
class Target:
    """What one library offers on one architecture."""

    alignment_bytes: Literal[1, 2, 4, 8, 16]
    workspace_bytes: Annotated[int, Range(0)]
    max_extent: Count
    scale_modes: dict[str, ScaleMode]
    products: dict[str, Product]
    source: SourceName
    enabled: bool = True


@dataclass(frozen=True)
class UnevenSplit:
    """An algorithm that loses the remainder of K when each of its splits is a whole number of stages."""

    algorithm: Annotated[int, Range(0)]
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
    since: Version | None = None
    fixed: Version | None = None
    min_n: Count | None = None
    max_stride_bytes: Count | None = None
    uneven_split: UnevenSplit | None = None
    avoid_algorithm: Annotated[int, Range(0)] | None = None

    def __post_init__(self) -> None:
        if not (self.min_n or self.max_stride_bytes or self.uneven_split or self.avoid_algorithm is not None):
            raise ValueError("has no rule; wanted min_n, max_stride_bytes, uneven_split or avoid_algorithm")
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
    default_version: Version
    targets: dict[ArchitectureName, Target]
    faults: dict[str, Fault]
    # If set, each stream has a handle of its own, and this many more are kept for captures, which cannot make one.
    spare_handles: Annotated[int, Range(1, 64)] | None = None


@dataclass(frozen=True)
class RouteSpeed:
    latency_us: Microseconds
    compute: Share
    bandwidth: Share
    serial_us: Microseconds = 0  # the least time for each 1024 of K, however few the tiles
    # With more tiles of 128 x 128 than multiprocessors, in place of `compute`: a wave's fixed time, and that
    # for each 1024 of K.
    wave_us: tuple[Microseconds, Microseconds] | None = None
    source: SourceName | None = None  # if not the table's


@dataclass(frozen=True)
class Speed:
    launch_us: Microseconds
    copy_share: Share
    untuned_share: Share
    empty_rows: Annotated[float, Range(0, 1)]
    routes: dict[str, RouteSpeed]
    source: SourceName


@dataclass(frozen=True, eq=False)
class Limits:
    format_version: Literal[1]
    sources: dict[str, Source]
    architectures: dict[str, Architecture]
    cards: dict[str, Card]
    scale_layouts: dict[str, ScaleLayout]
    libraries: dict[LibraryName, Library]
    speed: Speed
