"""Triton's interpreter patches `triton.language` anew for each call of a device function.

That is nearly half of the kernel tests' time. Once for each module in a launch is enough.
"""


def install():
    try:
        from triton.runtime import interpreter

        patch, run = interpreter._patch_lang, interpreter.InterpretedFunction.run
    except (ImportError, AttributeError):  # no Triton, or one that works another way
        return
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
