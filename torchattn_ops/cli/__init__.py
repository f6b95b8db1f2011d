"""The `torchattn-ops` command. Each subcommand is a module with `configure` and `run`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from torchattn_ops import __version__

_COMMANDS = {
    "bench": "time each op beside SDPA and the installed peers",
    "comfyui": "install or remove the ComfyUI nodes",
    "compile": "compile the kernels for a GPU that need not be present",
    "doctor": "report versions and routes, and self-test every usable backend",
    "run": "run a program or a serving engine, with the ops in place of other attention kernels",
    "tune": "measure the fastest tiles, routes and thresholds on this GPU, and save them",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="torchattn-ops", description="Fast attention ops.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # the other commands' imports are not needed
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(handler=module.run, argv=argv)
    args = parser.parse_args(argv)
    return args.handler(args)
