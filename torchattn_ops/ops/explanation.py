"""Tell where a call would go."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ..dispatch.routing import Route, route
from .checks import check_choice
from .library import autocast_dtype, specs


def explain(op: str, *args: Any, **kwargs: Any) -> Route:
    """Tell which backend `op(*args, **kwargs)` would use and why others refuse; runs nothing."""
    check_choice("op", op, tuple(name for name, spec in specs.items() if not spec.counted_as))
    spec = specs[op]
    bound = inspect.signature(spec.prepare).bind(*args, **kwargs)
    args = bound.args
    if dtype := autocast_dtype(args[0]):
        args = tuple(
            arg if to in (None, getattr(arg, "dtype", None)) else torch.empty_like(arg, dtype=to)
            for arg, to in zip(args, spec.autocast(args, dtype), strict=True)
        )
    return route(spec.request(*args, **bound.kwargs))
