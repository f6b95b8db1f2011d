"""`torchattn-ops bench`: time each op beside PyTorch's own way and the installed peers."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from ..backends.failures import is_out_of_memory
from ..ops.checks import BACKEND_CHOICES, PRECISIONS
from ..ops.sol import GROUPINGS
from .benchmark import meters, report
from .benchmark.cases import (
    DEFAULT_LISTED,
    DEFAULT_TAUS,
    DEFAULTS,
    DSV4_COMPRESSED,
    DSV4_HEADS,
    DSV4_POOLS,
    INPUT_KINDS,
    SWEEP_TAUS,
    Case,
    Defaults,
    Shape,
    Sparsity,
)
from .benchmark.host import host_rows
from .benchmark.runner import Row, Settings, run_case
from .devices import add_device_option, made_current, memory_of
from .environment import describe_environment

_OPS = ("sage", "sol", "sparse_dsv4")
_TOO_LARGE = "the inputs do not fit in memory; pass a smaller shape"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _sizes(*forms: str) -> Callable[[str], Shape]:
    def parse(text: str) -> Shape:
        parts = [part.strip() for part in text.split(",")]
        fits = any(len(parts) == len(form.split(",")) for form in forms)
        if not fits or not all(p.isdecimal() and int(p) for p in parts):
            form = " or ".join(forms)
            raise argparse.ArgumentTypeError(f"expected {form} as positive integers, got {text!r}")
        return tuple(map(int, parts))

    return parse


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")


def _share(text: str) -> float:
    if 0 < (number := _finite(text)) <= 1:
        return number
    raise argparse.ArgumentTypeError(f"expected a share above 0 and at most 1, got {text!r}")


def _count(text: str) -> int:
    if text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number of keys, got {text!r}")


def _output(text: str) -> str:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text!r}")
    try:
        if text != "-" and not Path(text).exists():
            tempfile.TemporaryFile(dir=Path(text).parent).close()
        elif text != "-" and not os.access(text, os.W_OK):
            raise PermissionError
    except OSError:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}; name another file") from None
    return text


def configure(parser: argparse.ArgumentParser) -> None:
    def several(flag: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=help, **options)

    several(
        "--ops",
        "the ops to time (default: those that have shapes)",
        choices=(*_OPS, "block_sparse"),
    )
    several("--shape", "shapes for all but sparse_dsv4", type=_sizes("H,T,D"), metavar="H,T,D")
    several(
        "--dsv4-shape",
        f"shapes for sparse_dsv4; by default {DSV4_HEADS} heads and {DSV4_COMPRESSED} compressed "
        "columns",
        type=_sizes("b,m", "b,m,h,columns"),
        metavar="b,m[,h,columns]",
    )
    several("--dsv4-pools", "default: floating", choices=DSV4_POOLS)
    several("--tau", f"Sol's thresholds (default: {DEFAULT_TAUS})", type=_finite)
    several(
        "--keep",
        f"exact shares, for sol and block_sparse (its default: {DEFAULT_LISTED})",
        type=_share,
    )
    several("--grouping", "of Sol's blocks (default: position)", choices=GROUPINGS)
    several("--padding", "keys that a mask hides from the sparse ops (default: 0)", type=_count)
    several("--precision", "default: auto", choices=PRECISIONS)
    several("--backend", "default: auto, and triton if auto is a package", choices=BACKEND_CHOICES)
    several("--lengths", "the token counts of --sweep", type=_sizes("T"), metavar="T")
    add = parser.add_argument
    add("--causal", action="store_true", help="make every sage call causal")
    add("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    add("--inputs", choices=INPUT_KINDS, help="random normal (default), or in related runs")
    add_device_option(parser)
    add("--no-peers", action="store_true", help="leave out other installed kernels")
    add("--sweep", action="store_true", help="vary the length, and Sol's tau, around each shape")
    add(
        "--host", action="store_true", help="time the host instead: small calls, at new lengths too"
    )
    add("--budget-ms", type=_finite, default=100.0, help="time for each median (default: 100)")
    add(
        "--json", nargs="?", const="-", type=_output, metavar="FILE",
        help="write JSON to FILE; without FILE, print it instead of the tables",
    )  # fmt: skip


def _sparsities(op: str, args: argparse.Namespace, taus: tuple[float, ...]) -> tuple[Sparsity, ...]:
    """`taus` serve if the command line has neither --tau nor --keep."""
    if op == "sage":
        return ()
    keeps, groupings = args.keep or (), args.grouping or ("position",)
    if op == "block_sparse":
        taus, keeps, groupings = (), keeps or (DEFAULT_LISTED,), ("position",)
    elif args.tau or keeps:
        taus = args.tau or ()
    choices = [(tau, None) for tau in taus] + [(None, keep) for keep in keeps]
    every = itertools.product(choices, groupings, args.padding or (0,))
    return tuple(Sparsity(tau, keep, way, padding) for (tau, keep), way, padding in every)


def _cases(op: str, args: argparse.Namespace, defaults: Defaults) -> Iterator[Case]:
    if op == "sparse_dsv4":
        shapes = args.dsv4_shape or defaults.sparse_dsv4
        for shape, pools in itertools.product(shapes, args.dsv4_pools or ("floating",)):
            yield Case(op, shape, inputs="fp8" if pools == "fp8" else "normal")
        return
    causal, inputs = args.causal and op == "sage", args.inputs or "normal"
    sparsities = _sparsities(op, args, DEFAULT_TAUS)
    if not args.sweep:
        for shape in args.shape or (defaults.sage if op == "sage" else defaults.sol):
            yield Case(op, shape, causal, sparsities, inputs)
        if op == "sage" and not args.shape and not causal:
            yield Case(op, defaults.sage_causal, True, sparsities, inputs)
        return
    lengths = [length for (length,) in args.lengths or ()] or defaults.sweep_lengths
    for heads, tokens, dim in args.shape or (defaults.sweep_shape,):
        for length in lengths:
            yield Case(op, (heads, length, dim), causal, sparsities, inputs, "length")
        if op == "sol":
            for kind in (args.inputs,) if args.inputs else INPUT_KINDS:
                swept = _sparsities(op, args, SWEEP_TAUS)
                yield Case(op, (heads, tokens, dim), False, swept, kind, "tau")


def _chosen_ops(args: argparse.Namespace) -> list[str]:
    shaped = ["sage", "sol"] * bool(args.shape or args.sweep)
    shaped += ["sparse_dsv4"] * bool(args.dsv4_shape or args.dsv4_pools)
    return list(dict.fromkeys(args.ops or shaped or _OPS))


def _may_fit(case: Case, settings: Settings) -> bool:
    memory = memory_of(settings.device) or 2**48
    return case.least_elements * settings.dtype.itemsize <= memory


def _refuse(message: str) -> int:
    print(f"torchattn-ops bench: {message}", file=sys.stderr)
    return 2


def _measure(cases: list[Case], settings: Settings, rows: list[Row]) -> None:
    console = Console(stderr=True)
    # Without a refresh thread, nothing competes with the calls that are being timed.
    progress = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    # Standard output may be JSON, so whatever a peer prints goes to standard error.
    with progress, contextlib.redirect_stdout(sys.stderr), torch.no_grad():
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=f"{case.op} {case}", completed=done, refresh=True)
            try:
                if not _may_fit(case, settings):  # the system might grant it, and then end us
                    raise MemoryError
                for row in run_case(case, settings):
                    rows.append(row)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows.append(Row(case, "inputs", "baseline", failure=_TOO_LARGE))


def _show(destination: str | None, as_json: str, print_tables: Callable[[], None]) -> None:
    if destination == "-":
        print(as_json)
        return
    print_tables()
    if destination:
        Path(destination).write_text(as_json + "\n")


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if one of our own calls failed. A peer's failure is only reported."""
    if args.lengths and not args.sweep:
        return _refuse("--lengths needs --sweep; or use --shape")
    with made_current(args.device):
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    defaults = DEFAULTS[args.device.type]
    settings = Settings(
        args.device,
        _DTYPES.get(args.dtype, defaults.dtype),
        args.precision or ("auto",),
        args.backend,
        not args.no_peers,
        args.budget_ms,
    )
    environment = describe_environment(args.device) | {
        "dtype": str(settings.dtype).removeprefix("torch."),
        "timer": meters.timer_name(args.device),
    }
    if args.host:
        with torch.no_grad():
            of_host = host_rows(args.device, settings.dtype)
        _show(
            args.json,
            report.host_json(environment, of_host),
            lambda: report.print_host(environment, of_host),
        )
        return 0
    cases = [case for op in _chosen_ops(args) for case in _cases(op, args, defaults)]
    if not any(_may_fit(case, settings) for case in cases):
        flag = "--dsv4-shape" if cases[0].op == "sparse_dsv4" else "--shape"
        return _refuse(f"{flag} {cases[0]} on {args.device}: {_TOO_LARGE}")
    rows: list[Row] = []
    try:
        _measure(cases, settings, rows)
    finally:  # an interrupt or a lost GPU keeps the rows so far
        _show(
            args.json,
            report.as_json(environment, rows),
            lambda: report.print_tables(environment, rows),
        )
    measured = {row.case for row in rows if row.role == "ours"}
    return int(measured != set(cases) or any(row.failure for row in rows if row.role == "ours"))
