"""Starts the program of `torchattn-ops run`. It is run by its path, so torch is not imported."""

import atexit
import os
import runpy
import shutil
import sys


def _finish(owner: int, folder: str, prints_counts: bool) -> None:
    if os.getpid() != owner:  # a forked child
        return
    shutil.rmtree(folder, ignore_errors=True)
    if prints_counts:
        package = sys.modules.get("torchattn_ops")
        counts = sorted(package.call_counts().items()) if package else []
        summary = ", ".join(f"{op} on {backend}: {count}" for (op, backend), count in counts)
        print(f"torchattn-ops calls: {summary or 'none'}", file=sys.stderr)


def main(folder: str, flags: str, name: str, *arguments: str) -> None:
    """`folder` holds the stand-ins, and is ours to remove."""
    atexit.register(_finish, os.getpid(), folder, "counts" in flags)
    is_module, here = "module" in flags, os.path.dirname(os.path.realpath(__file__))
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    others = [path for path in sys.path if os.path.realpath(path) != here and path != folder]
    sys.path[:] = [home, folder, *others]  # an embedded Python ignores PYTHONPATH
    sys.argv = [name, *arguments]
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(name), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
