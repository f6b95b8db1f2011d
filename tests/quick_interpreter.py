"""Spare Triton's interpreter work that changes no result. It is most of the kernel tests' time."""

import dataclasses


def install():
    try:
        from triton.runtime import interpreter

        patch_once_in_a_launch(interpreter)
        skip_unread_overflow_checks(interpreter.interpreter_builder)
    except (ImportError, AttributeError):  # no Triton, or one that works another way
        return


def patch_once_in_a_launch(interpreter):
    """It patches `triton.language` for each call of a device function. Once a module is enough."""
    patch, run = interpreter._patch_lang, interpreter.InterpretedFunction.run
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None  # only a launch uses the result, and it comes first
        patched.add(function.__module__)
        return patch(function)

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh


def skip_unread_overflow_checks(builder):
    """It repeats integer arithmetic in 64 bits, for an assertion that only `debug` makes."""
    if builder.options.sanitize_overflow and not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
