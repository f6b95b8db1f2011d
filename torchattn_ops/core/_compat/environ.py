"""Read environment variables quickly."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any


def reader(*names: str) -> Callable[[], Iterator[Any]]:
    """Make a function that yields the variables' current values: text, bytes, or None if unset.

    `os.environ.get` raises and catches KeyError twice for an unset name, which costs a microsecond
    for each name on every call of an op. So this reads the dict behind it, if there is one.
    """
    data, encode = getattr(os.environ, "_data", None), getattr(os.environ, "encodekey", None)
    if type(data) is not dict or encode is None:
        return functools.partial(map, os.environ.get, names)
    return functools.partial(map, data.get, [encode(name) for name in names])
