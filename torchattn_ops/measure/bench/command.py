"""Run the benchmark's cases, and print, save and record the rows."""

from __future__ import annotations

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress

from torchattn_ops.core.errors import is_out_of_memory
from torchattn_ops.measure.bench import record, report
from torchattn_ops.measure.bench.host import host_rows, wall_rows
from torchattn_ops.measure.bench.measurement import Row, Settings, measure
from torchattn_ops.measure.cases import Case, Shape
from torchattn_ops.measure.contenders import BASELINE, OURS
from torchattn_ops.measure.environment import describe_environment, made_current, memory_of

TOO_LARGE = "the inputs do not fit in memory; pass a smaller shape"
Group = Sequence[Case]  # cases that share their inputs, and take turns with each other


@dataclass(frozen=True)
class Defaults:
    """What is measured on one type of device when the command line does not say."""

    dtype: torch.dtype
    sage: tuple[Shape, ...]
    sage_causal: Shape
    sol: tuple[Shape, ...]
    sparse_dsv4: tuple[Shape, ...]
    dsv4_indexer: tuple[Shape, ...]
    paged_attention: tuple[Shape, ...]
    sweep_shape: Shape
    sweep_lengths: tuple[int, ...]
    captured_length: int | None  # None is the file's own


DEFAULT_TAUS = (1.0, 1.5)
DEFAULT_LISTED = 0.15
SWEEP_INPUTS = ("normal", "clustered")
SWEEP_TAUS = (-1.0, 0.0, 0.5, 1.0, 1.5, 2.0, 2.5)
DEFAULTS = {
    "cuda": Defaults(
        dtype=torch.bfloat16,
        sage=((24, 4096, 128), (24, 16384, 128), (12, 32760, 128), (30, 17776, 64)),
        sage_causal=(24, 16384, 128),
        sol=((12, 32760, 128), (14, 109000, 128)),
        sparse_dsv4=((1, 4096), (128, 1), (32, 1), (1, 1)),
        dsv4_indexer=(
            (1, 8192, 2048),
            (1, 8192, 16384),
            (1, 1, 1024),
            (1, 1, 262144),
            (32, 1, 16384),
        ),
        paged_attention=((1, 32768), (16, 8192), (100, 1800), (1, 16384, 2048)),
        sweep_shape=(12, 32760, 128),
        sweep_lengths=(1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072),
        captured_length=32768,
    ),
    "cpu": Defaults(
        dtype=torch.float32,
        sage=((4, 1024, 64),),
        sage_causal=(4, 1024, 64),
        sol=((1, 8192, 64),),
        sparse_dsv4=((1, 16), (1, 1)),
        dsv4_indexer=((1, 16, 1024),),
        paged_attention=((2, 1024),),
        sweep_shape=(1, 4096, 64),
        sweep_lengths=(512, 1024, 2048, 4096, 8192),
        captured_length=None,
    ),
}


class Outputs(NamedTuple):
    """Where the results go, beside or instead of the tables."""

    json: str | None  # a file, or "-" to print JSON in place of the tables
    record: Path | None  # a file of measurements to merge them into
    command: str  # the command line, for that file


def may_fit(case: Case, device: torch.device) -> bool:
    return case.least_bytes <= (memory_of(device) or 2**48)


def _environment(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    timer = "GPU events" if device.type == "cuda" else "wall clock"
    return describe_environment(device) | {
        "dtype": str(dtype).removeprefix("torch."),
        "timer": timer,
    }


def _show(destination: str | None, as_json: str, print_tables: Callable[[], None]) -> None:
    if destination == "-":
        print(as_json)
        return
    print_tables()
    if destination:
        Path(destination).write_text(as_json + "\n")


def _record(
    outputs: Outputs, environment: dict[str, str], method: str, rows: Iterable[record.Json]
) -> None:
    if outputs.record:
        run = {"command": outputs.command, "date": str(datetime.date.today()), "method": method}
        record.merge(outputs.record, {**run, "environment": environment}, list(rows))


def _measure_all(groups: Sequence[Group], settings: Settings, rows: list[Row]) -> None:
    console = Console(stderr=True)
    # Without a refresh thread, nothing competes with the calls that are being timed.
    progress = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    # Standard output may be JSON, so whatever a peer prints goes to standard error.
    with progress, contextlib.redirect_stdout(sys.stderr), torch.no_grad():
        task = progress.add_task("", total=len(groups))
        for done, group in enumerate(groups):
            case = group[0]
            progress.update(task, description=f"{case.op} {case}", completed=done, refresh=True)
            try:
                if not may_fit(case, settings.device):  # the system might grant it, and then end us
                    raise MemoryError
                rows.extend(measure(group, settings))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows.append(Row(case, "inputs", BASELINE, failure=TOO_LARGE))


def bench(groups: Sequence[Group], settings: Settings, outputs: Outputs) -> bool:
    """Time the cases. Returns whether all our own calls ran; a peer's failure is only reported."""
    environment = _environment(settings.device, groups[0][0].dtype)
    rows: list[Row] = []
    try:
        with made_current(settings.device):
            _measure_all(groups, settings, rows)
    finally:  # an interrupt or a lost GPU keeps the rows so far
        as_json = report.as_json(environment, rows)
        _show(outputs.json, as_json, lambda: report.print_tables(environment, rows))
        method = f"{environment['timer']}, in turns; medians over the rounds"
        _record(outputs, environment, method, record.from_rows(rows))
    ours = [row for row in rows if row.role == OURS]
    is_complete = {row.case for row in ours} == {case for group in groups for case in group}
    return is_complete and not any(row.failure for row in ours)


def bench_host(settings: Settings, dtype: torch.dtype, outputs: Outputs) -> None:
    device, environment = settings.device, _environment(settings.device, dtype)
    with made_current(device), torch.no_grad():
        rows, wall = host_rows(device, dtype), list(wall_rows(device, dtype, settings.budget_ms))
    as_json = report.host_json(environment, rows, wall)
    _show(outputs.json, as_json, lambda: report.print_host(environment, rows, wall))
    method = "wall clock, in turns: until a call returns (host), or over calls in a row (wall)"
    _record(
        outputs, environment | {"timer": "wall clock"}, method, record.from_host(rows, wall, dtype)
    )
