"""Do jobs in other processes, and go on when one of them dies or hangs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchattn_ops.cli.tuner.races import CRASHED, HUNG, Announce
from torchattn_ops.core import variables
from torchattn_ops.core.errors import describe
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.store import OFF
from torchattn_ops.testing import assume_target

Job = Callable[[torch.device, Announce], Any]  # it is pickled
_SECONDS_TO_START = 120
_AITER_PATIENCE = 5  # times the timeout, as it builds its kernels on first use


class Death(NamedTuple):
    culprit: str | None  # None if no contender was running
    status: str
    detail: str


def _serve(pipe: Any, device: torch.device, assumed_arch: str | None, log: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    for stream in (1, 2):  # compilers write to them directly, which would garble the progress bar
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    for name in variables.NAMES:
        os.environ.pop(name, None)
    os.environ[variables.PROFILES] = OFF
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with assume_target(assumed_arch) if assumed_arch else contextlib.nullcontext():
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            while True:
                job = pipe.recv()
                pipe.send(("running", None))
                pipe.send(("done", job(device, lambda name: pipe.send(("running", name)))))
        except (EOFError, BrokenPipeError):  # the parent is gone
            return
        except Exception as error:  # the device may be lost
            pipe.send(("lost", describe(error)))


class _Worker:
    def __init__(self, device: torch.device, folder: str, timeout: float) -> None:
        target, context = target_of(device), multiprocessing.get_context("spawn")
        descriptor, self._log = tempfile.mkstemp(dir=folder)
        os.close(descriptor)
        self.pipe, theirs = context.Pipe()
        arguments = theirs, device, target.arch if target.assumed else None, self._log
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self._timeout, self.deadline = timeout, 0.0
        self._running: str | None = None

    def give(self, job: Job) -> None:
        os.truncate(self._log, 0)
        self._running, self.deadline = None, time.monotonic() + _SECONDS_TO_START
        with contextlib.suppress(OSError):  # if it has died, `answer` says so
            self.pipe.send(job)

    def answer(self) -> tuple[Any] | None:
        """The job's result or a `Death`, in a tuple; None while it is still at work."""
        try:
            while self.pipe.poll():
                kind, value = self.pipe.recv()
                if kind != "running":
                    return (value if kind == "done" else Death(self._running, CRASHED, value),)
                seconds = self._timeout * (_AITER_PATIENCE if value == "aiter" else 1)
                self._running = value
                self.deadline = time.monotonic() + (seconds if value else _SECONDS_TO_START)
        except (EOFError, OSError):
            self._process.join(10)
            said = Path(self._log).read_text(errors="replace").strip().splitlines()[-3:]
            ending = f"the process ended with status {self._process.exitcode}"
            return (Death(self._running, CRASHED, "\n".join([ending, *(x[:300] for x in said)])),)
        if time.monotonic() < self.deadline:
            return None
        return (Death(self._running, HUNG, "no answer in time; a slow build needs more --timeout"),)

    def end(self) -> None:
        self._process.kill()
        self._process.join(10)  # a hung GPU can keep it from dying
        self.pipe.close()


class Workers(contextlib.AbstractContextManager["Workers"]):
    """`timeout` is the seconds that one contender may take for a step, compilation included."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, int] = {}

    def __exit__(self, *exception: object) -> None:
        for worker in (*self._idle, *self._busy):
            worker.end()
        self._folder.cleanup()

    def each(self, jobs: Sequence[Job], at_once: int) -> Iterator[tuple[int, Any]]:
        """Each job's index, with its result or a `Death`, as they come."""
        waiting = list(enumerate(jobs))[::-1]
        while waiting or self._busy:
            while waiting and len(self._busy) < at_once:
                worker = self._idle.pop() if self._idle else self._new()
                self._busy[worker], job = waiting.pop()
                worker.give(job)
            first_deadline = min(worker.deadline for worker in self._busy)
            wait([worker.pipe for worker in self._busy], max(0, first_deadline - time.monotonic()))
            for worker in list(self._busy):
                if answer := worker.answer():
                    index = self._busy.pop(worker)
                    if isinstance(answer[0], Death) or (self._idle and not waiting):
                        worker.end()  # one is enough from here on, and each holds GPU memory
                    else:
                        self._idle.append(worker)
                    yield index, answer[0]

    def _new(self) -> _Worker:
        return _Worker(self._device, self._folder.name, self._timeout)

    def one(self, job: Job) -> Any:
        """Its result or a `Death`. Nothing else runs meanwhile."""
        [(_, answer)] = self.each([job], 1)
        return answer
