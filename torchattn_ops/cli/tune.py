"""`torchattn-ops tune`: measure tiles, routes and SDPA's thresholds, and save them as a profile."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from torchattn_ops.cli.devices import add_device_option, memory_of
from torchattn_ops.cli.environment import installed_version
from torchattn_ops.cli.tuner.contests import Contest, rounds
from torchattn_ops.cli.tuner.races import survey
from torchattn_ops.cli.tuner.scale import scale_for
from torchattn_ops.cli.tuner.steward import Steward, Unmeasured
from torchattn_ops.cli.tuner.workers import Death, Workers
from torchattn_ops.core import variables
from torchattn_ops.core._compat.triton import unavailable
from torchattn_ops.core.backends import PACKAGES
from torchattn_ops.core.target import runtime_version, target_of
from torchattn_ops.core.tuning import store
from torchattn_ops.core.tuning.profile import Profile, to_json

_MOST_JOBS = 16
_BYTES_OF_A_JOB = 3 * 2**29  # of the GPU's memory, and as many of the host's


class _CannotTune(Exception):
    pass


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument(
        "--jobs",
        type=_positive,
        help="processes that compile at a time (default: as the cores and the memory allow)",
    )
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=120,
        metavar="SECONDS",
        help="for one candidate, with its compilation (default: %(default)s)",
    )


def _default_jobs(free_on_gpu: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = (memory_of(torch.device("cpu")) or 2**34) // 2
    return max(1, min(cores or 1, min(memory, free_on_gpu) // _BYTES_OF_A_JOB, _MOST_JOBS))


def _destination(device: torch.device) -> Path:
    """All that can be known to fail is found before minutes are spent."""
    target, folder = target_of(device), store.folder()
    if target.family is None:
        raise _CannotTune(f"the kernels do not run on {target.arch}, so there is nothing to tune")
    if reason := unavailable():
        raise _CannotTune(reason)
    if folder is None:
        raise _CannotTune(f"{variables.PROFILES}={store.OFF} turns profiles off; unset it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        fix = f"set {variables.PROFILES} to another folder"
        raise _CannotTune(f"cannot write to {folder}: {error.strerror}; {fix}") from None
    return folder / store.file_name(store.setup_of(target))


def _hold(held: list[list[Contest]], steward: Steward, jobs: int, console: Console) -> Profile:
    profile = Profile()
    total = sum(len(contest.checks(profile)) + 1 for contests in held for contest in contests)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("", total=total)
        for contests in held:
            progress.update(task, description="compiling and checking")
            checks = [(each.title, race) for each in contests for race in each.checks(profile)]
            steward.check(checks, jobs, lambda: progress.advance(task))
            for contest in contests:
                progress.update(task, description=contest.title)
                try:
                    answer = contest.decide(steward, profile) or "the default"
                except Unmeasured as reason:
                    answer = f"not measured: {reason}"
                console.print(f"{contest.title}: {answer}")
                progress.advance(task)
    return profile


def _record(device: torch.device, steward: Steward, seconds: float) -> dict[str, Any]:
    """It names no user, host or path."""
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "runtime": runtime_version(),
        "system": sys.platform,
        "packages": {name: installed_version(name) for name in PACKAGES},
        "seconds": round(seconds),
        "faults": steward.faults,
        "microseconds": steward.times,
    }


def _tune(args: argparse.Namespace, console: Console) -> int:
    device, start = args.device, time.monotonic()
    path, target = _destination(device), target_of(device)
    console.print(f"Tuning {device} ({target.arch}). Leave the GPU idle meanwhile.")
    with Workers(device, args.timeout) as workers:
        found = workers.one(survey)
        if isinstance(found, Death):
            raise _CannotTune(f"torch cannot multiply on {device}: {found.detail}")
        steward = Steward(workers, console.print)
        held = rounds(target, scale_for(*found))
        profile = _hold(held, steward, args.jobs or _default_jobs(found[1]), console)
    if not steward.has_timed_ours:
        raise _CannotTune(
            "no kernel could be timed, so nothing is saved; try `torchattn-ops doctor`"
        )
    seconds = time.monotonic() - start
    try:
        store.write(
            path, to_json(profile, store.setup_of(target), _record(device, steward, seconds))
        )
    except OSError as error:
        raise _CannotTune(f"cannot write {path}: {error.strerror}") from None
    if steward.faults:
        console.print(
            f"{len(steward.faults)} candidates were at fault. Please send us the profile."
        )
    console.print(f"Saved {path} after {seconds:.0f} s. Programs use it from their next start.")
    return 0


def run(args: argparse.Namespace) -> int:
    """Exits with 0 if it saved a profile, even if some candidates were at fault."""
    try:
        return _tune(args, Console(markup=False, highlight=False, soft_wrap=True))
    except _CannotTune as error:
        print(f"torchattn-ops tune: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("torchattn-ops tune: interrupted; nothing is saved", file=sys.stderr)
        return 130
