"""`torchattn-ops run`: run a Python program with the ops in other attention packages' place."""

from __future__ import annotations

import argparse
import contextlib
import importlib.machinery
import importlib.util
import os
import re
import subprocess
import sys
import tempfile

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins import FOLDER_PREFIX, write_packages
from torchattn_ops.integrations.stand_ins.folder import chosen

_LAUNCHER = os.path.join(os.path.dirname(__file__), "launcher.py")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--counts] (script.py | -m module) [arguments ...]"
    parser.add_argument(
        "--counts", action="store_true", help="print the ops' calls in all processes at exit"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def _exists(name: str, is_module: bool) -> bool:
    if not is_module:
        return os.path.exists(os.path.join(name, "__main__.py") if os.path.isdir(name) else name)
    top = name.split(".")[0]  # looking up a submodule would import its package
    in_folder = importlib.machinery.PathFinder.find_spec
    return bool(top and (in_folder(top, [os.getcwd()]) or importlib.util.find_spec(top)))


def _interpreter_options() -> list[str]:
    """Such as -s or -u, if this process was started with them."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and (joined := re.fullmatch(r"-([^-WX]*)m", options[-1])):
        options[-1:] = [f"-{letter}" for letter in joined[1]]
    return options


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as child:
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the program gets it too, and decides
                child.wait()
    return child.returncode


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        print("torchattn-ops run: name a script, or a module after -m", file=sys.stderr)
        return 2
    name = program[0]
    if not _exists(name, args.module):
        kind = "module" if args.module else "script"
        print(f"torchattn-ops run: cannot find the {kind} {name!r}", file=sys.stderr)
        return 2
    try:
        chosen()
    except ArgumentError as error:
        print(f"torchattn-ops run: {error}", file=sys.stderr)
        return 2
    # This process has imported torch, which then ignores or refuses what a program sets up for it.
    folder = tempfile.mkdtemp(prefix=FOLDER_PREFIX)
    environment = {**os.environ, "PYTHONPATH": write_packages(folder)}
    if args.counts:
        os.mkdir(os.path.join(folder, "counts"))
    flags = ",".join(flag for flag in ("counts", "module") if getattr(args, flag))
    is_the_command = sys.argv[1:2] == ["run"]  # and not a function that some program has called
    options = _interpreter_options() if is_the_command else []
    command = [sys.executable, *options, _LAUNCHER, folder, flags or "none", *program]
    if is_the_command and os.name == "posix":
        os.execve(sys.executable, command, environment)
    return _wait_for(command, environment)
