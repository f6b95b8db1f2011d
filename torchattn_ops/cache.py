"""The one cache: what was decided about a call, under everything that the decision depends on."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST = 4096
_entries: dict[Hashable, Any] = {}

find = _entries.get
forget = _entries.clear


def keep(key: Hashable, value: object) -> None:
    if len(_entries) >= _MOST:
        forget()
    _entries[key] = value


def drop(key: Hashable) -> None:
    _entries.pop(key, None)


def remembered(decide: Callable[..., _T], key: Hashable, *args: Any) -> _T:
    """`decide(*args)`, which must depend on nothing that `key` lacks, and must not be None."""
    decision = find((decide, key))
    if decision is None:
        decision = decide(*args)
        keep((decide, key), decision)
    return decision
