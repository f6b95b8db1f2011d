"""`torchattn-ops bench`: time each op beside PyTorch's own way and the installed peers."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from torchattn_ops.cli.benchmark import meters, peers, report
from torchattn_ops.cli.benchmark.arguments import (
    Attention,
    attention,
    count,
    finite,
    output,
    share,
    sizes,
)
from torchattn_ops.cli.benchmark.cases import (
    DEFAULT_LISTED,
    DEFAULT_TAUS,
    DEFAULTS,
    DSV4_COMPRESSED,
    DSV4_HEADS,
    DSV4_POOLS,
    INPUT_KINDS,
    PADDING_PLACES,
    SWEEP_TAUS,
    Case,
    Defaults,
    Padding,
    Sparsity,
    Variant,
)
from torchattn_ops.cli.benchmark.host import host_rows
from torchattn_ops.cli.benchmark.runner import Row, Settings, run_case
from torchattn_ops.cli.devices import add_device_option, made_current, memory_of
from torchattn_ops.cli.environment import describe_environment
from torchattn_ops.core.checks import BACKEND_CHOICES, PRECISIONS
from torchattn_ops.core.errors import is_out_of_memory
from torchattn_ops.ops.sparse.spec import BLOCK_SIDES, GROUPINGS

_OPS = ("sage", "sol", "sparse_dsv4")
_TOO_LARGE = "the inputs do not fit in memory; pass a smaller shape"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def configure(parser: argparse.ArgumentParser) -> None:
    def several(flag: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=help, **options)

    several(
        "--ops",
        "the ops to time (default: those that have shapes)",
        choices=(*_OPS, "block_sparse"),
    )
    several(
        "--shape",
        "shapes for all but sparse_dsv4; a causal one is for sage alone",
        type=attention,
        metavar="[B,]H,T,D[,causal]",
    )
    several(
        "--dsv4-shape",
        f"shapes for sparse_dsv4; by default {DSV4_HEADS} heads and {DSV4_COMPRESSED} compressed "
        "columns",
        type=sizes("b,m", "b,m,h,columns"),
        metavar="b,m[,h,columns]",
    )
    several("--dsv4-pools", "default: floating", choices=DSV4_POOLS)
    several("--tau", f"Sol's thresholds (default: {DEFAULT_TAUS})", type=finite)
    several(
        "--keep",
        f"exact shares, for sol and block_sparse (its default: {DEFAULT_LISTED})",
        type=share,
    )
    several("--grouping", "of Sol's blocks (default: position)", choices=GROUPINGS)
    several("--block-size", "block_sparse's (default: 64)", type=int, choices=BLOCK_SIDES)
    several("--padding", "keys that a mask hides; sage is also timed with none", type=count)
    several("--padding-at", "where those keys are (default: end)", choices=PADDING_PLACES)
    several("--precision", "default: auto", choices=PRECISIONS)
    several("--backend", "default: auto, and triton if auto is a package", choices=BACKEND_CHOICES)
    several("--lengths", "the token counts of --sweep", type=sizes("T"), metavar="T")
    several(
        "--peers",
        "default: those installed, but flex only for block_sparse on a GPU",
        choices=peers.CHOICES,
    )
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
    add("--budget-ms", type=finite, default=100.0, help="for each contender (default: 100)")
    add(
        "--json", nargs="?", const="-", type=output, metavar="FILE",
        help="write JSON to FILE; without FILE, print it instead of the tables",
    )  # fmt: skip


def _variants(op: str, args: argparse.Namespace, taus: tuple[float, ...]) -> tuple[Variant, ...]:
    """`taus` serve if the command line has neither --tau nor --keep."""
    every = itertools.product(args.padding or (0,), args.padding_at or ("end",))
    paddings = [Padding(keys, at) if keys else Padding() for keys, at in every]
    sparsities: Sequence[Sparsity | None]
    if op == "sage":
        sparsities, paddings = [None], [Padding(), *paddings]
    elif op == "block_sparse":
        listed = itertools.product(args.keep or (DEFAULT_LISTED,), args.block_size or (64,))
        sparsities = [Sparsity(keep=keep, block_size=side) for keep, side in listed]
    else:
        choices = [Sparsity(tau=tau) for tau in args.tau or (() if args.keep else taus)]
        choices += [Sparsity(keep=keep) for keep in args.keep or ()]
        ways = args.grouping or ("position",)
        sparsities = [choice._replace(grouping=way) for choice in choices for way in ways]
    return tuple(dict.fromkeys(Variant(*each) for each in itertools.product(sparsities, paddings)))


def _shapes(op: str, args: argparse.Namespace, defaults: Defaults) -> list[Attention]:
    if args.shape:
        return [each for each in args.shape if op == "sage" or not each.causal]
    if args.sweep:
        return [Attention(defaults.sweep_shape)]
    if op != "sage":
        return [Attention(shape) for shape in defaults.sol]
    causal = [] if args.causal else [Attention(defaults.sage_causal, causal=True)]
    return [Attention(shape) for shape in defaults.sage] + causal


def _cases(op: str, args: argparse.Namespace, defaults: Defaults) -> Iterator[Case]:
    if op == "sparse_dsv4":
        shapes = args.dsv4_shape or defaults.sparse_dsv4
        for shape, pools in itertools.product(shapes, args.dsv4_pools or ("floating",)):
            yield Case(op, shape, inputs="fp8" if pools == "fp8" else "normal")
        return
    variants, inputs = _variants(op, args, DEFAULT_TAUS), args.inputs or "normal"
    lengths = [length for (length,) in args.lengths or ()] or defaults.sweep_lengths
    for shape, batch, causal in _shapes(op, args, defaults):
        causal = op == "sage" and (causal or args.causal)
        case = Case(op, shape, causal, variants, inputs, batch=batch)
        if not args.sweep:
            yield case
            continue
        for length in lengths:
            yield replace(case, shape=(shape[0], length, shape[2]), sweep="length")
        if op == "sol":
            swept = _variants(op, args, SWEEP_TAUS)
            for kind in (args.inputs,) if args.inputs else INPUT_KINDS:
                yield replace(case, variants=swept, inputs=kind, sweep="tau")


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
                rows.extend(run_case(case, settings))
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
    if args.padding_at and not any(args.padding or ()):
        return _refuse("--padding-at needs a number of keys; add one, such as --padding 440")
    if args.peers and args.no_peers:
        return _refuse("--peers contradicts --no-peers; pass one of them")
    with made_current(args.device):
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    defaults = DEFAULTS[args.device.type]
    settings = Settings(
        args.device,
        _DTYPES.get(args.dtype, defaults.dtype),
        args.precision or ("auto",),
        args.backend,
        () if args.no_peers else args.peers,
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
    if not cases:
        return _refuse("--shape: only sage has causal calls; drop ',causal', or pass --ops sage")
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
