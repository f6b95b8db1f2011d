"""Put our functions in the place of an engine's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import logger, warn_once


def _with_fallback(ours: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except ArgumentError as error:
            reason = str(error)
        # The ops' messages have shapes in them, which change with each step of a server.
        key = real, "".join(letter for letter in reason if not letter.isdigit())
        warn_once(f"{real.__name__} runs the engine's own kernel, and not the op: {reason}", key)
        return real(*args, **kwargs)

    return function


def replace(module: str, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Replace an imported module's functions, also where the engine has imported them by name.

    A call that a replacement refuses with an `ArgumentError` goes to the function that it replaced.
    """
    prefix = module.partition(".")[0] + "."
    loaded = [vars(x) for name, x in list(sys.modules.items()) if x and name.startswith(prefix)]
    for name, ours in functions.items():
        real = getattr(sys.modules[module], name)
        function = _with_fallback(ours, real)
        for names in loaded:
            if names.get(name) is real:
                names[name] = function
        logger.info("replaced %s.%s", module, name)
