"""Show each attention call once to `probe`, from the outermost place that knows of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


class Seen(NamedTuple):
    """A call as its caller made it, so it may be invalid."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    is_causal: bool = False
    scale: float | None = None
    layout: str = "HND"
    layer: int | None = None  # if the caller knows it
    text: Sequence[int] | None = None  # (first, end)
    is_main: bool = True  # False if the caller knows that it is a refiner's, for example


class _State(threading.local):
    is_shown = False  # the call that this thread is in


watchers: list[Callable[[Seen], None]] = []  # callers look here first, and make no `Seen` for none
_state = _State()


def after_showing(seen: Seen, function: Callable[..., _T]) -> Callable[..., _T]:
    """`function`, which makes that call. Nothing that it or a watcher does is shown again."""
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
    """For a call that goes no further."""
    after_showing(seen, lambda: None)()
