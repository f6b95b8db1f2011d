"""How often each op has run on each backend."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

_lock = threading.Lock()
_counts: Counter[tuple[str, str]] = Counter()
_uncounted: set[int] = set()  # threads


def call_counts() -> Counter[tuple[str, str]]:
    """How often each (op, backend) has run in this process. Graph replays are not counted."""
    with _lock:
        return _counts.copy()


def count(op: str, backend: str) -> None:
    if _uncounted and threading.get_ident() in _uncounted:
        return
    with _lock:
        _counts[op, backend] += 1


def reset_call_counts() -> None:
    """Set every count to zero."""
    with _lock:
        _counts.clear()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For calls that are ours, not the program's."""
    _uncounted.add(threading.get_ident())
    try:
        yield
    finally:
        _uncounted.discard(threading.get_ident())
