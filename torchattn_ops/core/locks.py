"""Locks that stay usable after a fork, even if another thread of the parent held them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def in_forked_child(function: Callable[[], object]) -> None:
    """Call `function` in the child after every fork, on platforms that have fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def new_lock() -> threading.RLock:
    """Make a fork-safe lock. It is never freed, so use it only at module level."""
    lock = threading.RLock()

    def free_if_another_thread_has_it() -> None:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]

    in_forked_child(free_if_another_thread_has_it)
    return lock
