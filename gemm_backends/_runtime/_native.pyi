import enum
from collections import abc
from typing import overload

class Type(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 3
    float8_e5m2 = 4
    float8_e4m3fnuz = 5
    float8_e5m2fnuz = 6
    float4_e2m1fn_x2 = 7

class Library:
    def __init__(self, name: str, path: str, /) -> None: ...
    def version(self, handle: Handle | None) -> list[int]: ...
    @property
    def version_needs_handle(self) -> bool: ...
    @property
    def file(self) -> str: ...

class Handle:
    def __init__(self, library: Library, exclusive: bool, /) -> None: ...

class GemmSpec:
    m: int
    n: int
    k: int
    a_stride: int
    b_stride: int
    out_stride: int
    batches: int
    a_batch_stride: int
    b_batch_stride: int
    out_batch_stride: int
    a_type: Type
    b_type: Type
    out_type: Type
    bias_type: Type | None
    a_scale_mode: int | None
    b_scale_mode: int | None
    gain: float
    accumulate: bool
    scalars_on_device: bool
    fast_accumulation: bool
    alignment_bytes: int
    max_workspace_bytes: int
    algorithms_wanted: int

class Algorithm:
    id: int
    splits: int
    workspace_bytes: int

class Gemm:
    def __init__(self, handle: Handle, spec: GemmSpec, /) -> None: ...
    @property
    def algorithms(self) -> list[Algorithm]: ...
    def kernel_name(self, algorithm: int, /) -> str: ...
    def run(self, algorithm: int, addresses: abc.Sequence[int], stream: int, /) -> None: ...

class Kernel:
    @overload
    def __init__(
        self, cubin: bytes, name: str, device: int, threads: int, shared_bytes: int, /, prefers_shared: bool = True
    ) -> None: ...
    @overload
    def __init__(self, function: int, device: int, threads: int, shared_bytes: int, /) -> None: ...

class Launch:
    def __init__(
        self,
        kernel: Kernel,
        ctas: int,
        cluster: int,
        constants: bytes,
        pointers: abc.Sequence[tuple[int, tuple[int, int]]],
        tensor_maps: abc.Sequence[tuple[int, tuple[tuple[int, int], int, int, int, int]]],
        /,
        starts: abc.Sequence[int] = (0,),
        starts_early: bool = True,
    ) -> None: ...

class Sequence:
    def __init__(self, launches: abc.Sequence[Launch], /) -> None: ...
    def run(self, addresses: abc.Sequence[int], stream: int, /) -> None: ...

class Step: ...

class Program:
    def __init__(self, steps: abc.Sequence[tuple[Step, abc.Sequence[tuple[int, int] | None]]], /) -> None: ...
    def run(self, addresses: abc.Sequence[int], stream: int, /) -> None: ...

def watch(callback: abc.Callable[[Step, list[int], int], None] | None, /) -> None: ...
