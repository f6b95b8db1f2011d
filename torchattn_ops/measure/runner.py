"""Run jobs in child processes, and go on when one of those crashes or hangs.

A faulty kernel can hang the GPU, and some compiler faults abort the process.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchattn_ops.core.errors import describe
from torchattn_ops.core.target import target_of
from torchattn_ops.testing import assume_target

CRASHED, HUNG = "crashed", "hung"
_SECONDS_TO_START = 120  # at least; for a worker's imports, and a job's work before its first step


class WorkerCrash(NamedTuple):
    """Stands for the result of a job whose worker crashed or hung."""

    culprit: str | None  # the step that the job had announced, if any
    status: str  # `CRASHED` or `HUNG`
    reason: str
    output: str = ""  # what the worker printed during the job

    @property
    def detail(self) -> str:
        """The reason, followed by the last lines of the output."""
        lines = [line.rstrip()[:300] for line in self.output.splitlines() if line.strip()]
        return "\n".join([self.reason, *lines[-6:]])


class JobContext(NamedTuple):
    """What a job is given in its worker."""

    device: torch.device
    pipe: Any = None  # None where a job runs in the calling process
    log: str = os.devnull

    def announce(self, step: str, timeouts: int = 1) -> None:
        """Name the step to blame if the worker dies now, and give it this many timeouts."""
        if self.pipe is not None:
            self.pipe.send(("running", (step, timeouts)))

    def output(self) -> str:
        """What the worker has printed during this job."""
        return Path(self.log).read_text(errors="replace")


Job = Callable[[JobContext], Any]  # it is pickled, and so is its result


def _serve(context: JobContext, assumed_arch: str | None, set_up: Callable[[], None]) -> None:
    """A worker's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    multiprocessing.current_process().daemon = False  # a package's build may start processes
    for stream in (1, 2):  # compilers write to them directly, which would garble the report
        os.dup2(os.open(context.log, os.O_WRONLY | os.O_APPEND), stream)
    set_up()
    with assume_target(assumed_arch) if assumed_arch else contextlib.nullcontext():
        try:
            if context.device.type == "cuda":
                torch.cuda.set_device(context.device)
            while True:
                job = context.pipe.recv()
                context.pipe.send(("running", (None, 1)))
                context.pipe.send(("done", job(context)))
        except (EOFError, BrokenPipeError):  # the parent is gone
            return
        except Exception as error:  # the device may be lost, so this worker takes no more jobs
            context.pipe.send(("raised", describe(error)))


def _how_it_ended(status: int | None) -> str:
    with contextlib.suppress(ValueError):
        return f"the process was ended by {signal.Signals(-(status or 0)).name}"
    return f"the process exited with status {status}"


class _Worker:
    """The parent's handle on one child process."""

    def __init__(self, runner: Runner, group: Hashable) -> None:
        target, spawn = target_of(runner.device), multiprocessing.get_context("spawn")
        descriptor, log = tempfile.mkstemp(dir=runner.folder.name)
        os.close(descriptor)
        self.pipe, theirs = spawn.Pipe()
        self._context = JobContext(runner.device, theirs, log)
        arguments = self._context, target.arch if target.assumed else None, runner.set_up
        self._process = spawn.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.group, self._timeout = group, runner.timeout
        self._start_step(None, 1)

    def _start_step(self, step: str | None, timeouts: int) -> None:
        self._step = step
        self._seconds = self._timeout * timeouts if step else max(self._timeout, _SECONDS_TO_START)
        self.deadline = time.monotonic() + self._seconds

    def give(self, job: Job) -> None:
        os.truncate(self._context.log, 0)
        self._start_step(None, 1)
        with contextlib.suppress(OSError):  # if the worker has died, `poll` says so
            self.pipe.send(job)

    def poll(self) -> tuple[Any] | None:
        """Return the job's result or a `WorkerCrash`, in a tuple; None while the job runs."""
        try:
            while self.pipe.poll():
                kind, value = self.pipe.recv()
                if kind != "running":
                    return (value if kind == "done" else WorkerCrash(self._step, CRASHED, value),)
                self._start_step(*value)
        except (EOFError, OSError):
            self._process.join(10)
            status, reason = CRASHED, _how_it_ended(self._process.exitcode)
        else:
            if time.monotonic() < self.deadline:
                return None
            status = HUNG
            reason = f"no result in {self._seconds:g} s; a slow build needs a larger --timeout"
        return (WorkerCrash(self._step, status, reason, self._context.output()),)

    def end(self) -> None:
        self._process.kill()
        self._process.join(10)  # a hung GPU can keep it from dying
        self.pipe.close()


class Runner(contextlib.AbstractContextManager["Runner"]):
    """A pool of workers on one device, which lasts until its `with` block ends.

    Each worker calls `set_up` before it unpickles a job. `timeout` is the seconds that one
    announced step may take, its compilation included.
    """

    def __init__(
        self, device: torch.device, set_up: Callable[[], None], timeout: float = math.inf
    ) -> None:
        self.device, self.set_up, self.timeout = device, set_up, timeout
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, int] = {}

    def __exit__(self, *exception: object) -> None:
        for worker in (*self._idle, *self._busy):
            worker.end()
        self.folder.cleanup()

    def _worker_for(self, group: Hashable) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).group == group:
                return worker
            worker.end()
        return _Worker(self, group)

    def each(
        self, jobs: Sequence[Job], at_once: int = 1, groups: Sequence[Hashable] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yield each job's index with its result or a `WorkerCrash`, as the jobs finish.

        They start in order. `groups` has a key for each job; two keys never share a worker.
        """
        waiting = list(enumerate(jobs))[::-1]
        while waiting or self._busy:
            while waiting and len(self._busy) < at_once:
                index, job = waiting.pop()
                worker = self._worker_for(groups[index] if groups else None)
                self._busy[worker] = index
                worker.give(job)
            seconds = min(worker.deadline for worker in self._busy) - time.monotonic()
            wait([worker.pipe for worker in self._busy], min(max(seconds, 0), 3600))
            for worker in list(self._busy):
                if answer := worker.poll():
                    index = self._busy.pop(worker)
                    if isinstance(answer[0], WorkerCrash) or (self._idle and not waiting):
                        worker.end()  # one is enough from here on, and each holds GPU memory
                    else:
                        self._idle.append(worker)
                    yield index, answer[0]

    def one(self, job: Job) -> Any:
        """Run a job while no other runs, and return its result or a `WorkerCrash`."""
        [(_, answer)] = self.each([job])
        return answer
