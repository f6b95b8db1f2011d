"""Run the worker, and start another after the job at which one dies or hangs."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator

import torch

from torchattn_ops.cli.selftest.checks import Check, Outcome, jobs
from torchattn_ops.core.target import target_of

MARK = "torchattn-ops outcome: "  # sets outcomes apart from what compilers and packages print


def _forward(source: Iterable[str], lines: queue.Queue[str | None]) -> None:
    for line in source:
        lines.put(line)
    lines.put(None)


def _how_it_ended(status: int) -> str:
    with contextlib.suppress(ValueError):
        return f"the process was ended by {signal.Signals(-status).name}"
    return f"the process exited with status {status}"


def _one_worker(arguments: list[str], count: int, timeout: float) -> Iterator[Outcome]:
    """Up to `count` outcomes, and at least one."""
    worker = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.worker", *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    lines: queue.Queue[str | None] = queue.Queue()
    threading.Thread(target=_forward, args=(worker.stdout, lines), daemon=True).start()
    chatter: collections.deque[str] = collections.deque(maxlen=6)
    deadline = time.monotonic() + timeout
    try:
        while (line := lines.get(timeout=max(0, deadline - time.monotonic()))) is not None:
            if line.startswith(MARK):
                status, detail, device_lost = json.loads(line.removeprefix(MARK))
                yield Outcome(status, detail)
                count -= 1
                if device_lost or not count:
                    return
                chatter.clear()
                deadline = time.monotonic() + timeout
            elif line.strip():
                chatter.append(line.rstrip()[:300])
        ending = _how_it_ended(worker.wait(timeout))
    except (queue.Empty, subprocess.TimeoutExpired):
        ending = f"no result in {timeout:g} s; a slow first build needs a larger --timeout"
    finally:
        worker.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung GPU can keep it from dying
            worker.wait(10)
    yield Outcome("FAILED", "\n".join([ending, *chatter]))


def outcomes(
    device: torch.device, backends: list[str], timeout: float
) -> Iterator[tuple[str, Check, Outcome]]:
    target = target_of(device)
    todo, done = jobs(backends), 0
    while done < len(todo):
        arguments = [str(done), str(device), target.arch if target.assumed else "", *backends]
        for outcome in _one_worker(arguments, len(todo) - done, timeout):
            yield (*todo[done], outcome)
            done += 1
