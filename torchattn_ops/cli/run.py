"""`torchattn-ops run`: run a Python program with the ops in other attention packages' place."""

from __future__ import annotations

import argparse
import sys

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.install import run_program
from torchattn_ops.integrations.stand_ins.table import TABLE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--counts] [--also NAMES] [--quantise] (script.py | -m module) [arguments ...]"
    )
    parser.add_argument(
        "--counts", action="store_true", help="print the ops' calls in all processes at exit"
    )
    by_name = ", ".join(name for name, row in TABLE.items() if not row.is_default)
    parser.add_argument(
        "--also",
        action="extend",
        type=lambda text: text.replace(",", " ").split(),
        default=[],
        metavar="NAMES",
        help=f"further stand-ins, with commas between them: {by_name}",
    )
    parser.add_argument(
        "--quantise", action="store_true", help="let those use Sage on long calls outside training"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    try:
        return run_program(
            program,
            is_module=args.module,
            counts=args.counts,
            also=args.also,
            quantise=args.quantise,
        )
    except ArgumentError as error:
        print(f"torchattn-ops run: {error}", file=sys.stderr)
        return 2
