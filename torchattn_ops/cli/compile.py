"""`torchattn-ops compile`: build the kernels for GPUs that need not be present."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from torchattn_ops.core.target import parse_target
from torchattn_ops.offline.cases import ARCHITECTURES, cases_for
from torchattn_ops.offline.isolate import Outcome, compile_cases

if TYPE_CHECKING:
    from torchattn_ops.offline.driver import Kernel

Cases = dict[str, Callable[[], object]]
_ROW = "{:8} {:31} {:17} {:>5} {:>6} {:>6} {:>6} {:>6} {:>5}  {}"
_HEADER = _ROW.format(
    "arch", "case", "kernel", "regs", "spills", "LDS", "stages", "matrix", "waves",
    "main loop: matrix (useful) / vector (+ skippable) / LDS / memory / barriers / stalls",
)  # fmt: skip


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


def _main_loop(kernel: Kernel) -> str:
    if not kernel.code.loops:
        return ""
    mix = kernel.code.loops[0]
    useful = "" if kernel.useful is None else f" ({kernel.useful})"
    skippable = f" (+ {mix.skippable})" if mix.skippable else ""
    counts = f"{mix.matrix}{useful}", f"{mix.vector}{skippable}", mix.lds, mix.memory, mix.barriers
    return " / ".join(map(str, (*counts, mix.stalls)))


def _rows(outcome: Outcome) -> list[str]:
    rows = []
    for kernel in outcome.kernels:
        code = kernel.code
        last = "-" if kernel.waves is None else f"{kernel.waves:g}", _main_loop(kernel)
        figures = (code.registers, code.spills, kernel.shared_memory, kernel.stages, code.matrix)
        rows.append(_ROW.format(outcome.arch, outcome.case, kernel.name, *figures, *last).rstrip())
    if outcome.error:
        rows.append(f"{outcome.arch:8} {outcome.case:31} FAILED: {outcome.error}")
    return rows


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

    outcomes: list[Outcome] = []
    printing = threading.Lock()

    def compile_part(arch: str, cases: Cases) -> None:
        for outcome in compile_cases(arch, cases):
            with printing:
                outcomes.append(outcome)
                if not args.json:
                    print("\n".join(_rows(outcome)), flush=True)

    if not args.json:
        print(_HEADER)
    parts = -(-args.jobs // len(work))
    with ThreadPoolExecutor(args.jobs) as pool:
        for job in [
            pool.submit(compile_part, arch, dict(list(cases.items())[part::parts]))
            for arch, cases in work.items()
            for part in range(parts)
        ]:
            job.result()
    failed = sum(outcome.error is not None for outcome in outcomes)
    if args.json:
        print(json.dumps([dataclasses.asdict(outcome) for outcome in outcomes], indent=1))
    else:
        print(f"{len(outcomes) - failed} of {len(outcomes)} cases compiled. Nothing was run.")
    return 1 if failed else 0
