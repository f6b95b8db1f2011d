"""Starts the program of `torchattn-ops run`. It is run by its path, so torch is not imported."""

import atexit
import importlib
import os
import runpy
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path


def _summary(counts_folder: Path) -> str:
    """Of the files that `dispatch.counts.copy_to` has each process keep."""
    calls: Counter[str] = Counter()
    in_children: Counter[str] = Counter()
    for file in counts_folder.glob("*"):
        pid, op, backend, _ = file.name.split(" ")
        count = int.from_bytes(file.read_bytes(), sys.byteorder)
        calls[f"{op} on {backend}"] += count
        if int(pid) != os.getpid():
            in_children[pid] += count
    summary = ", ".join(f"{name}: {count}" for name, count in sorted(calls.items())) or "none"
    if in_children:
        processes = "a child process" if len(in_children) == 1 else f"{len(in_children)} children"
        summary += f" ({in_children.total()} in {processes})"
    return summary


def _finish(owner: int, folder: str, prints_counts: bool) -> None:
    if os.getpid() != owner:  # a forked child
        return
    summary = _summary(Path(folder, "counts"))
    shutil.rmtree(folder, ignore_errors=True)
    if prints_counts:
        print(f"torchattn-ops calls: {summary}", file=sys.stderr, flush=True)


def _finish_when_terminated(owner: int, folder: str) -> None:
    """A server is stopped by SIGTERM, which skips `atexit`. The process still dies of it."""

    def default() -> None:
        if signal.getsignal(signal.SIGTERM) is terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def terminated(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            _finish(owner, folder, prints_counts=True)
        finally:
            signal.raise_signal(signal.SIGTERM)

    if os.name == "posix" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminated)
        os.register_at_fork(after_in_child=default)


def main(folder: str, flags: str, name: str, *arguments: str) -> None:
    """`folder` holds the stand-ins, and is ours to remove."""
    atexit.register(_finish, os.getpid(), folder, "counts" in flags)
    if "counts" in flags:
        _finish_when_terminated(os.getpid(), folder)
    is_module, here = "module" in flags, os.path.dirname(os.path.realpath(__file__))
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    others = [path for path in sys.path if os.path.realpath(path) != here and path != folder]
    sys.path[:] = [home, folder, *others]  # an embedded Python ignores PYTHONPATH
    importlib.import_module(os.path.basename(folder))  # and so skips the folder's sitecustomize
    sys.argv = [name, *arguments]
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(name), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
