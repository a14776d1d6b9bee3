"""Runs our Triton kernels on the CPU, in Triton's interpreter, with its number handling brought up to a GPU's."""

import os

import numpy as np
import torch


def triton_version():
    """Its first two numbers, or none without Triton."""
    try:
        import triton
    except ImportError:
        return ()
    return tuple(map(int, triton.__version__.split(".")[:2]))


def install():
    """Must run before Triton is first imported. Returns whether there is a Triton to run."""
    os.environ["TRITON_INTERPRET"] = "1"
    if triton_version() < (3, 6):  # its maxima do not skip NaN, as a GPU's do
        return False
    import triton.language as tl
    from triton.runtime import interpreter

    np.seterr(invalid="ignore", over="ignore")  # a GPU makes NaN and infinity in silence
    builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    # The interpreter holds these types as integers, and rounds them wrongly.
    narrow = {
        tl.bfloat16: (torch.bfloat16, np.uint16, np.inf),
        tl.float8e4nv: (torch.float8_e4m3fn, np.uint8, 448),
        tl.float8e5: (torch.float8_e5m2, np.uint8, 57344),
        tl.float8e4b8: (torch.float8_e4m3fnuz, np.uint8, 240),
        tl.float8e5b16: (torch.float8_e5m2fnuz, np.uint8, 57344),
    }

    def floats(handle):
        if handle.dtype.scalar not in narrow:
            return handle.data.astype(np.float32)
        return torch.from_numpy(handle.data.copy()).view(narrow[handle.dtype.scalar][0]).float().numpy()

    def convert(self, source, target, rounding=None, plain=builder.cast_impl):
        if source.dtype.scalar not in narrow and target.scalar not in narrow:
            return plain(self, source, target)
        if target.scalar not in narrow:
            return plain(self, Handle(floats(source), tl.float32), target)
        dtype, holder, largest = narrow[target.scalar]
        values = np.where(np.isnan(floats(source)), np.float32("nan"), np.clip(floats(source), -largest, largest))
        rounded = torch.from_numpy(values).to(dtype).view(torch.uint8 if holder is np.uint8 else torch.uint16)
        return Handle(rounded.numpy(), target.scalar)

    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.create_dot = lambda self, a, b, c, *_: Handle(floats(a) @ floats(b) + c.data, c.dtype.scalar)

    def scaled_values(codes, scales, kind):
        """Of rows along K, as the OCP specification and NVFP4 define them."""
        if kind.name == "E2M1":
            sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
            found = np.concatenate([sizes, -sizes])[np.stack([codes.data & 15, codes.data >> 4], -1)]
        else:
            found = floats(codes)
        exponents = torch.from_numpy(scales.data.copy()).view(torch.float8_e8m0fnu).float().numpy()
        factors = floats(scales) if scales.dtype.scalar in narrow else exponents
        return (found.reshape(*factors.shape, -1) * factors[..., None]).reshape(len(factors), -1)

    def dot_scaled(self, a, a_scales, a_kind, b, b_scales, b_kind, *rest):
        right = scaled_values(Handle(b.data.T, b.dtype), b_scales, b_kind)
        return Handle(scaled_values(a, a_scales, a_kind) @ right.T + rest[-1].data, tl.float32)

    builder.create_dot_scaled = dot_scaled
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)

    def patch_core(language, scope, plain=interpreter._patch_lang_core):
        plain(language, scope)
        # Its table of types leaves FNUZ out.
        scope.set_attr(
            tl.dtype, "to_ir", lambda self, _, to_ir=tl.dtype.to_ir: self if self in narrow else to_ir(self, _)
        )

    interpreter._patch_lang_core = patch_core

    def patch_tensor(tensor, scope, plain=interpreter._patch_lang_tensor):
        plain(tensor, scope)
        # Scalars are one-element arrays, which current NumPy does not accept as loop bounds.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor

    from support import interpreter_speed  # not at the top: it imports Triton

    interpreter_speed.install()
    return True


def enlarge_tiles():
    """The interpreter's time goes by the count of tiles, and the re-basing passes have small ones."""
    from gemm_backends._casts import rebase

    rebase._WEIGHT_TILE, rebase._SLABS = (64, 128), 2
    rebase._ROW_TILE = rebase._FEW_ROWS_TILE = (16, 1024)
