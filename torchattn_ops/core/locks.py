"""Locks that a fork cannot leave held by a thread which the child does not have."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def in_forked_child(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def new_lock() -> threading.RLock:
    """For a module to keep for good."""
    lock = threading.RLock()

    def free_if_another_thread_has_it() -> None:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]

    in_forked_child(free_if_another_thread_has_it)
    return lock
