"""Spare Triton's interpreter work that changes no result. It is most of the kernel tests' time."""

import dataclasses
import functools
import sys


def install():
    try:
        from triton.runtime import interpreter

        describe_each_type_once(interpreter)
        skip_unread_overflow_checks(interpreter.interpreter_builder)
        patch_once_in_a_launch(interpreter)
        leave_equal_shapes_alone(interpreter.TritonSemantic)
    except (ImportError, AttributeError):  # no Triton, or one that works another way
        return


def describe_each_type_once(interpreter):
    """For every intermediate value it builds a shape, a type's name and a table of dtypes anew."""
    tl, numpy_dtype = interpreter.tl, interpreter._get_np_dtype
    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    dtypes, blocks, tensors = {}, {}, {}

    def known_dtype(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return dtypes[dtype.name]

    def known_block(self, element_ty, shape):
        key = str(element_ty), type(shape), *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype = known_dtype
    tl.block_type.__init__, tl.tensor.__init__ = known_block, known_tensor


def patch_once_in_a_launch(interpreter):
    """It patches `triton.language` for each call of a device function. Once is enough."""
    patch, run = interpreter._patch_lang, interpreter.InterpretedFunction.run
    patched, tl = set(), interpreter.tl

    @functools.cache
    def languages_in(module):
        return frozenset(x for x in vars(sys.modules[module]).values() if x is tl or x is tl.core)

    def patch_once(function):
        languages = languages_in(function.__module__)
        if languages and languages <= patched:
            return None  # only a launch uses the result, and it comes first
        patched.update(languages)
        return patch(function)

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh


def leave_equal_shapes_alone(semantic):
    """It takes long to find that two operands need no broadcasting."""
    broadcast = semantic.broadcast_impl_value

    def if_needed(self, a, b):
        return (a, b) if sizes(a.type) == sizes(b.type) else broadcast(self, a, b)

    def sizes(type):
        return type.is_block() and getattr(type.shape, "values", type.shape)

    semantic.broadcast_impl_value = if_needed


def skip_unread_overflow_checks(builder):
    """It repeats integer arithmetic in 64 bits, for an assertion that only `debug` makes."""
    if builder.options.sanitize_overflow and not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
