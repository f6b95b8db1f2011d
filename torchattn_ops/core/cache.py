"""The one cache: what was decided about a call, under everything that the decision depends on."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST = 4096
_entries: dict[Hashable, Any] = {}
_builds: dict[Hashable, Any] = {}  # apart, so that a stream of new lengths cannot push them out

find = _entries.get


def forget() -> None:
    _entries.clear()
    _builds.clear()


def keep(key: Hashable, value: object, store: dict[Hashable, Any] = _entries) -> None:
    if len(store) >= _MOST:
        store.clear()
    store[key] = value


def built(build: Callable[[Any], _T], variant: Hashable) -> _T:
    """Cache `build(variant)`: the kernels of a variant, which calls of every length share."""
    found = _builds.get((build, variant))
    if found is None:
        found = build(variant)
        keep((build, variant), found, _builds)
    return found
