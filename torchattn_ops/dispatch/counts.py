"""How often each op has run on each backend."""

from __future__ import annotations

import threading
from collections import Counter

_lock = threading.Lock()
_counts: Counter[tuple[str, str]] = Counter()


def call_counts() -> Counter[tuple[str, str]]:
    """How often each (op, backend) has run in this process. Graph replays are not counted."""
    with _lock:
        return _counts.copy()


def count(op: str, backend: str) -> None:
    with _lock:
        _counts[op, backend] += 1


def reset_call_counts() -> None:
    """Set every count to zero."""
    with _lock:
        _counts.clear()
