"""`triton.jit` for the kernels that we launch, with what their compilation needs beyond Triton's options."""

import threading
from collections.abc import Callable
from typing import Any

import triton

from gemm_backends._runtime import compiling, recording
from gemm_backends._runtime.triton_launch import launch_natively
from gemm_backends._spec.limits.loader import current_limits

_lock = threading.Lock()


def _compile(source: Any, *, target: Any, **options: Any) -> Any:
    def whole() -> Any:
        kernel = _translate(source, target, options)
        if launcher := getattr(triton.runtime.driver.active, "launcher_cls", None):
            launcher(kernel.src, kernel.metadata)  # which may build a C module, and keep it on disk
        return kernel

    if not compiling.is_batched():
        return _translate(source, target, options)
    return compiling.compiled(
        (source.hash(), repr((target, options)), triton.runtime.driver.active.get_current_device()), whole
    )


def _translate(source: Any, target: Any, options: dict[str, Any]) -> Any:
    facts = current_limits().architectures.get(target.arch)
    if facts is None or facts.preloads_arguments:
        return triton.compile(source, target=target, **options)
    from triton._C.libtriton import amd

    # Triton 3.6 has no option for its hint to pass arguments in registers. Other threads' kernels still get it.
    with _lock:
        hint, ours = amd.set_all_fn_arg_inreg, threading.get_ident()
        amd.set_all_fn_arg_inreg = lambda function: threading.get_ident() == ours or hint(function)
        try:
            return triton.compile(source, target=target, **options)
        finally:
            amd.set_all_fn_arg_inreg = hint


class _Kernel(triton.JITFunction):  # type: ignore[misc]
    compile = property(lambda self: _compile, lambda self, _: None)  # Triton sets it for each device

    def run(self, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        if recording.active and not warmup and threading.get_ident() in recording.active:
            found = super().run(*arguments, grid=grid, warmup=True, **options)
            if found is not None and launch_natively(found, grid, arguments):
                return found
            recording.spoil()
        return super().run(*arguments, grid=grid, warmup=warmup, **options)


def jit_kernel(function: Callable[..., None]) -> Any:
    jitted = triton.jit(function)
    if isinstance(jitted, triton.JITFunction):
        return _Kernel(function)
    jitted.add_pre_run_hook(recording.spoil)  # it is interpreted
    return jitted
