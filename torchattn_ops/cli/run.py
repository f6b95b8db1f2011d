"""`torchattn-ops run`: run a Python program with `sageattention` and `sol_attn` provided."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys

from ..dispatch import call_counts
from ..integrations import install_stand_ins


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--counts] (script.py | -m module) [arguments ...]"
    parser.add_argument("--counts", action="store_true", help="print the ops' call counts at exit")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def _exists(name: str, is_module: bool) -> bool:
    if not is_module:
        return os.path.exists(name)
    # Looking up a submodule would import its package.
    return not name.startswith(".") and importlib.util.find_spec(name.split(".")[0]) is not None


def _print_counts() -> None:
    counts = sorted(call_counts().items())
    summary = ", ".join(f"{op} on {backend}: {count}" for (op, backend), count in counts)
    print(f"torchattn-ops calls: {summary or 'none'}", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        print("torchattn-ops run: name a script, or a module after -m", file=sys.stderr)
        return 2
    name = program[0]
    sys.argv = program
    home = os.getcwd() if args.module else os.path.dirname(os.path.realpath(name))
    sys.path.insert(0, home)
    if not _exists(name, args.module):
        kind = "module" if args.module else "script"
        print(f"torchattn-ops run: cannot find the {kind} {name!r}", file=sys.stderr)
        return 2
    install_stand_ins()  # never undone: the program's threads may outlive its main module
    sys.path.remove(home)
    sys.path.insert(0, home)  # programs take sys.path[0] for their own folder
    try:
        if args.module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(name), run_name="__main__")
    finally:
        if args.counts:
            _print_counts()
    return 0
