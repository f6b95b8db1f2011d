"""Count how often each op has run on each backend."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torchattn_ops.core.locks import in_forked_child, new_lock

_lock = new_lock()
_counts: Counter[tuple[str, str]] = Counter()
_uncounted: set[int] = set()  # the ids of the threads that are inside `uncounted`
promotion_counters: list[Any] = []  # the stack behind `count_promotions`


class _FileCounts:
    """This process's counts in memory-mapped files, which stay correct even if it is killed.

    Each file is named "<pid> <op> <backend> <anything>" and holds one native 64-bit integer.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._cells: dict[tuple[str, str], memoryview] = {}
        in_forked_child(self._cells.clear)

    def _new_cell(self, op: str, backend: str) -> memoryview:
        try:
            file, _ = tempfile.mkstemp(prefix=f"{os.getpid()} {op} {backend} ", dir=self._folder)
        except OSError:  # the parent process has ended and removed the folder
            return memoryview(bytearray(8)).cast("Q")
        with open(file, "wb", buffering=0) as opened:
            opened.write(bytes(8))
            return memoryview(mmap.mmap(file, 8)).cast("Q")

    def count(self, op: str, backend: str) -> None:
        if (op, backend) not in self._cells:
            self._cells[op, backend] = self._new_cell(op, backend)
        self._cells[op, backend][0] += 1


_file_counts: list[_FileCounts] = []


def copy_to(folder: str) -> None:
    """From now on, also count in files, for `torchattn-ops run --counts`. They are never reset.

    integrations/stand_ins/startup.py calls this by its name.
    """
    _file_counts.append(_FileCounts(folder))


def call_counts() -> Counter[tuple[str, str]]:
    """How often each (op, backend) has run in this process. Graph replays are not counted."""
    with _lock:
        return _counts.copy()


def count(op: str, backend: str) -> None:
    if _uncounted and threading.get_ident() in _uncounted:
        return
    with _lock:
        _counts[op, backend] += 1
        for counts in _file_counts:
            counts.count(op, backend)


def reset_call_counts() -> None:
    """Set every count to zero."""
    with _lock:
        _counts.clear()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave this thread's calls out of the counts, for calls that the package itself makes."""
    _uncounted.add(threading.get_ident())
    try:
        yield
    finally:
        _uncounted.discard(threading.get_ident())
