"""Most of the time of Triton's interpreter goes on working out the same few types again. This remembers its answers."""

import functools
import inspect
import types

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def install():
    # The interpreter would redo integer arithmetic in 64 bits, for an overflow check that only debug mode asserts.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _patch_once_a_launch()
    _remember_types()
    _remember_promotions()


def _patch_once_a_launch():
    """Triton searches and patches its modules anew for each device function that a kernel calls."""
    semantic = TritonSemantic(interpreter.interpreter_builder)

    def interpreted(builtin):
        return lambda *arguments, _semantic=None, **options: builtin(*arguments, **options, _semantic=semantic)

    @functools.cache
    def builtins_of(owner):
        return [(name, interpreted(member)) for name, member in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, _, scope):
        for name, member in builtins_of(owner):
            scope.set_attr(owner, name, member)

    both_modules = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_builtin = patch_builtins
    interpreter._patch_lang = lambda _, plain=interpreter._patch_lang: plain(both_modules)
    interpreter.InterpretedFunction.__call__ = lambda self, *arguments, **options: self.rewrite()(*arguments, **options)


def _by_names(function):
    """Caches a function of Triton's types, which are slow to compare."""
    known = {}

    def cached(*dtypes):
        key = tuple([dtype.name for dtype in dtypes])
        if key not in known:
            known[key] = function(*dtypes)
        return known[key]

    return cached


def _remember_types():
    blocks, tensors, expanded = {}, {}, {}

    def block_type(self, element, shape, plain=tl.block_type.__init__):
        key = (element.name, *getattr(shape, "values", shape))
        if key not in blocks:
            plain(self, element, shape)
            blocks[key] = dict(vars(self))
        self.__dict__ = blocks[key].copy()

    def tensor(self, handle, type, plain=tl.tensor.__init__):
        if type.name not in tensors:
            plain(self, handle, type)
            tensors[type.name] = self.shape, self.numel, self.dtype
        self.handle, self.type = handle, type
        self.shape, self.numel, self.dtype = tensors[type.name]

    def expand_dims(self, value, axis, plain=TritonSemantic.expand_dims):
        if not value.type.is_block():
            return plain(self, value, axis)
        key = value.type.name, axis
        if key not in expanded:
            expanded[key] = plain(self, value, axis).type
        return tl.tensor(self.builder.create_expand_dims(value.handle, axis), expanded[key])

    tl.block_type.__init__, tl.tensor.__init__, TritonSemantic.expand_dims = block_type, tensor, expand_dims
    tl.block_type.with_element_ty = _by_names(tl.block_type.with_element_ty)
    interpreter._get_np_dtype = _by_names(interpreter._get_np_dtype)


def _remember_promotions():
    """What the two operands of an operator are cast and broadcast to depends only on types and literal numbers."""

    def repeat(semantic, before, after):
        """A function that does to an operand of the same kind what Triton did to `before`."""
        if not isinstance(before, tl.tensor):
            after.handle.data.flags.writeable = False
            return lambda _: after
        if after is before:
            return lambda operand: operand
        target, builder = after.type, semantic.builder
        shape = tuple(target.shape) if target.is_block() else ()
        casts, spreads = before.dtype != after.dtype, before.shape != after.shape

        def convert(operand):
            operand = semantic.cast(operand, target.scalar) if casts else operand
            if not spreads:
                return operand
            if operand.type.is_block():
                return tl.tensor(builder.create_broadcast(operand.handle, shape), target)
            return tl.tensor(builder.create_splat(types.SimpleNamespace(shape=shape), operand.handle), target)

        return convert

    def remembering(plain):
        known = {}

        def promote(self, left, right, *flags, **options):
            key = (
                left.type.name if isinstance(left, tl.tensor) else repr(left),
                right.type.name if isinstance(right, tl.tensor) else repr(right),
                flags,
                *options.items(),
            )
            if steps := known.get(key):
                return steps[0](left), steps[1](right)
            promoted = plain(self, left, right, *flags, **options)
            known[key] = repeat(self, left, promoted[0]), repeat(self, right, promoted[1])
            return promoted

        return promote

    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        setattr(TritonSemantic, name, remembering(getattr(TritonSemantic, name)))
