"""Starts the program of `torchattn-ops run`. It is run by its path, so torch is not imported."""

import atexit
import contextlib
import ctypes
import importlib
import os
import runpy
import select
import shutil
import sys
from collections import Counter
from pathlib import Path

_PIDFD_OPEN = 434  # the system call's number; conda's Python is built without `os.pidfd_open`


def _print_counts(folder: str, owner: int) -> None:
    """Sum and print the counts that each process keeps through `core.counts.copy_to`."""
    calls: Counter[str] = Counter()
    in_children: Counter[str] = Counter()
    for file in Path(folder, "counts").glob("*"):
        pid, op, backend, _ = file.name.split(" ")
        count = int.from_bytes(file.read_bytes(), sys.byteorder)
        calls[f"{op} on {backend}"] += count
        if int(pid) != owner:
            in_children[pid] += count
    summary = ", ".join(f"{name}: {count}" for name, count in sorted(calls.items())) or "none"
    if in_children:
        processes = "a child process" if len(in_children) == 1 else f"{len(in_children)} children"
        summary += f" ({in_children.total()} in {processes})"
    print(f"torchattn-ops calls: {summary}", file=sys.stderr, flush=True)


def _finish(owner: int, folder: str, prints_counts: bool) -> None:
    try:
        if prints_counts and os.path.isdir(folder):
            _print_counts(folder, owner)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _finish_if_killed(owner: int, folder: str) -> None:
    """Fork a watcher that prints the counts and cleans up if a signal ends this process.

    A signal skips `atexit`. A signal handler would change the program, because some programs call
    the handler that they find and others replace it.
    """
    if sys.platform != "linux":
        return
    ended = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_PIDFD_OPEN, owner, 0)))
    if ended < 0:  # Linux before 5.3, or a sandbox that forbids it
        return
    if child := os.fork():
        os.close(ended)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():  # fork twice, so that the watcher is not the program's child
            select.select([ended], [], [])
            _finish(owner, folder, prints_counts=True)
    finally:
        os._exit(0)


def main(folder: str, flags: str, name: str, *arguments: str) -> None:
    """Run the script or module `name`. `folder` holds the stand-ins, and is removed at exit."""
    owner = os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:  # and not a forked child
            _finish(owner, folder, "counts" in flags)

    if "counts" in flags:
        _finish_if_killed(owner, folder)
    is_module, here = "module" in flags, os.path.dirname(os.path.realpath(__file__))
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    others = [path for path in sys.path if os.path.realpath(path) != here and path != folder]
    sys.path[:] = [home, folder, *others]  # an embedded Python ignores PYTHONPATH
    importlib.import_module(os.path.basename(folder))  # startup.py, if sitecustomize has not run it
    os.environ.setdefault("TORCHATTN_OPS_ENGINES", "1")  # for the plugins of vLLM and SGLang
    sys.argv = [name, *arguments]
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(name), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
