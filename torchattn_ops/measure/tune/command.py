"""Run the tuning tasks, and save their answers as this GPU's profile."""

from __future__ import annotations

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from torchattn_ops.core import variables
from torchattn_ops.core._compat.triton import unavailable
from torchattn_ops.core.backends import PACKAGES
from torchattn_ops.core.target import runtime_version, target_of
from torchattn_ops.core.tuning import store
from torchattn_ops.core.tuning.profile import Profile, to_json
from torchattn_ops.measure.environment import installed_version, memory_of
from torchattn_ops.measure.runner import Runner, WorkerCrash
from torchattn_ops.measure.tune.session import Session, Unmeasured
from torchattn_ops.measure.tune.sizes import scale_for, survey
from torchattn_ops.measure.tune.tasks import Task, stages

_MOST_JOBS = 16
_BYTES_OF_A_JOB = 3 * 2**29  # of the GPU's memory, and as many of the host's


class CannotTune(Exception):
    """No profile can be saved. The message tells the user why."""


def _set_up_worker() -> None:
    """Keep the user's variables and profile from steering the calls that are timed."""
    for name in variables.NAMES:
        os.environ.pop(name, None)
    os.environ[variables.PROFILES] = store.OFF
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


def _default_jobs(free_on_gpu: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = (memory_of(torch.device("cpu")) or 2**34) // 2
    return max(1, min(cores or 1, min(memory, free_on_gpu) // _BYTES_OF_A_JOB, _MOST_JOBS))


def _destination(device: torch.device) -> Path:
    """Find the profile's path. Whatever is sure to fail raises here, before minutes are spent."""
    target, folder = target_of(device), store.folder()
    if target.family is None:
        raise CannotTune(f"the kernels do not run on {target.arch}, so there is nothing to tune")
    if reason := unavailable():
        raise CannotTune(reason)
    if folder is None:
        raise CannotTune(f"{variables.PROFILES}={store.OFF} turns profiles off; unset it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        fix = f"set {variables.PROFILES} to another folder"
        raise CannotTune(f"cannot write to {folder}: {error.strerror}; {fix}") from None
    return folder / store.file_name(store.setup_of(target))


def _run_tasks(todo: list[list[Task]], session: Session, jobs: int, console: Console) -> Profile:
    profile = Profile()
    total = sum(len(task.checks(profile)) + 1 for tasks in todo for task in tasks)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=total)
        for tasks in todo:
            progress.update(bar, description="compiling and checking")
            checks = [(task.title, check) for task in tasks for check in task.checks(profile)]
            session.check(checks, jobs, lambda: progress.advance(bar))
            for task in tasks:
                progress.update(bar, description=task.title)
                try:
                    answer = task.select(session, profile) or "the default"
                except Unmeasured as reason:
                    answer = f"not measured: {reason}"
                console.print(f"{task.title}: {answer}")
                progress.advance(bar)
    return profile


def _record(device: torch.device, session: Session, seconds: float) -> dict[str, Any]:
    """Collect the profile's `record`, which names no user, host or path."""
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "runtime": runtime_version(),
        "system": sys.platform,
        "packages": {name: installed_version(name) for name in PACKAGES},
        "seconds": round(seconds),
        "faults": session.faults,
        "microseconds": session.times,
    }


def tune(device: torch.device, jobs: int | None, timeout: float, backward: bool) -> None:
    """Measure and save a profile, even if some candidates are at fault, or raise `CannotTune`."""
    console, start = Console(markup=False, highlight=False, soft_wrap=True), time.monotonic()
    path, target = _destination(device), target_of(device)
    console.print(f"Tuning {device} ({target.arch}). Leave the GPU idle meanwhile.")
    with Runner(device, _set_up_worker, timeout) as runner:
        found = runner.one(survey)
        if isinstance(found, WorkerCrash):
            raise CannotTune(f"torch cannot multiply on {device}: {found.detail}")
        session = Session(runner, console.print)
        todo = stages(target, scale_for(*found), backward)
        profile = _run_tasks(todo, session, jobs or _default_jobs(found[1]), console)
    if not session.has_timed_ours:
        raise CannotTune(
            "no kernel could be timed, so nothing is saved; try `torchattn-ops doctor`"
        )
    seconds = time.monotonic() - start
    try:
        store.write(
            path, to_json(profile, store.setup_of(target), _record(device, session, seconds))
        )
    except OSError as error:
        raise CannotTune(f"cannot write {path}: {error.strerror}") from None
    if session.faults:
        console.print(
            f"{len(session.faults)} candidates were at fault. Please send us the profile."
        )
    console.print(f"Saved {path} after {seconds:.0f} s. Programs use it from their next start.")
