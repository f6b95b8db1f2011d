"""Show each attention call once to `probe`, from the outermost place that knows of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


class Seen(NamedTuple):
    """An attention call as its caller made it. Its arguments have not been checked."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    is_causal: bool = False
    scale: float | None = None
    layout: str = "HND"
    layer: int | None = None  # if the caller knows it
    text: Sequence[int] | None = None  # the text tokens' range, as (first, end)
    is_main: bool = True  # False for a call known to be outside the main blocks, as in a refiner


class _State(threading.local):
    is_shown = False  # whether the call that this thread is in has been shown


watchers: list[Callable[[Seen], None]] = []  # callers make a `Seen` only if there is one
_state = _State()


def after_showing(seen: Seen, function: Callable[..., _T]) -> Callable[..., _T]:
    """Wrap `function` so that it first shows `seen`. Calls made inside it are not shown again."""
    if torch.compiler.is_compiling() or _state.is_shown:
        return function

    def shown(*args: Any, **kwargs: Any) -> _T:
        _state.is_shown = True
        try:
            for watcher in tuple(watchers):
                watcher(seen)
            return function(*args, **kwargs)
        finally:
            _state.is_shown = False

    return shown


def show(seen: Seen) -> None:
    """Show a call that passes through no other place that would show it."""
    after_showing(seen, lambda: None)()
