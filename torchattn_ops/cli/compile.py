"""`torchattn-ops compile`: build the kernels for GPUs that need not be present."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import os
import sys

from torchattn_ops.core.target import parse_target
from torchattn_ops.measure.compile.cases import ARCHITECTURES, cases_for
from torchattn_ops.measure.compile.command import Cases, compile_and_print


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", nargs="+", required=True, help=f"targets, or 'all': {', '.join(ARCHITECTURES)}"
    )
    parser.add_argument(
        "--case", nargs="+", default=["*"], help="patterns such as 'sage-*-d128-*' (default: all)"
    )
    parser.add_argument("--list", action="store_true", help="name the cases and compile nothing")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _selected(arch: str, patterns: list[str]) -> Cases:
    target = parse_target(arch)
    if target.family is None:
        raise ValueError(f"--arch {arch} has no matrix units that the kernels can use")
    return {
        name: case
        for name, case in cases_for(target).items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
    }


def run(args: argparse.Namespace) -> int:
    archs = ARCHITECTURES if "all" in args.arch else args.arch
    try:
        work = {arch: _selected(arch, args.case) for arch in archs}
        if not any(work.values()):
            raise ValueError(f"--case {' '.join(args.case)} matches nothing; see --list")
        if args.jobs < 1:
            raise ValueError(f"--jobs must be at least 1, got {args.jobs}")
        if importlib.util.find_spec("triton") is None:
            raise ValueError("Triton is not installed; install the build that matches your torch")
    except ValueError as error:
        print(f"torchattn-ops compile: {error}", file=sys.stderr)
        return 2
    if args.list:
        print("\n".join(dict.fromkeys(name for cases in work.values() for name in cases)))
        return 0
    return 0 if compile_and_print(work, args.jobs, args.json) else 1
