"""Read environment variables quickly."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any


def reader(*names: str) -> Callable[[], Iterator[Any]]:
    """A function that gives the variables' present values: text or bytes, or None if unset.

    `os.environ.get` raises and catches KeyError twice for an unset name, at a microsecond for
    each name on every call of an op. The dict behind it is asked instead, if there is one.
    """
    data, encode = getattr(os.environ, "_data", None), getattr(os.environ, "encodekey", None)
    if type(data) is not dict or encode is None:
        return functools.partial(map, os.environ.get, names)
    return functools.partial(map, data.get, [encode(name) for name in names])
