"""Run the measurements of one `tune`, and outlive the contenders that crash or hang."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchattn_ops.measure.cases import Case
from torchattn_ops.measure.contenders import OURS, PATCHED
from torchattn_ops.measure.runner import Runner, WorkerCrash
from torchattn_ops.measure.tune.measurement import (
    FAULTS,
    NO_MEMORY,
    OK,
    REFUSED,
    WRONG,
    Measurement,
    Result,
)


def _size(case: Case) -> str:
    return "{} x {} x {}".format(*case.sizes)  # heads, queries and keys


class Unmeasured(Exception):
    """A measurement told nothing about its contenders, so the defaults stay."""


class Session:
    """Sends measurements to the workers, and keeps the record of times and faults.

    A contender that is refused in its check, or is ever at fault, is barred from its task.
    """

    def __init__(self, runner: Runner, tell: Callable[[str], None]) -> None:
        self._runner, self._tell = runner, tell
        self._barred: dict[tuple[str, str], Result] = {}  # by the task and the contender
        self.has_timed_ours = False
        self.faults: list[dict[str, Any]] = []
        self.times: dict[str, list[dict[str, Any]]] = {}

    def _note(self, task: str, measurement: Measurement, name: str, result: Result) -> None:
        if result.status in FAULTS or (result.status == REFUSED and not measurement.budget_ms):
            self._barred[task, name] = result
        if result.status in FAULTS:
            self._tell(f"{task}: {name} {result.status}: {result.detail}")
            fault = {
                "task": task,
                "contender": name,
                "size": _size(measurement.case),
            }
            what = f"{WRONG}: {result.detail}" if result.status == WRONG else result.status
            self.faults.append(fault | {"what": what})

    def check(
        self, checks: Sequence[tuple[str, Measurement]], at_once: int, advance: Callable[[], None]
    ) -> None:
        """Compile and check contenders, one in each measurement and several at a time."""
        answers = {}
        for index, answer in self._runner.each(
            [measurement.run for _, measurement in checks], at_once
        ):
            answers[index] = answer
            advance()
        crashed = [index for index, answer in answers.items() if isinstance(answer, WorkerCrash)]
        for index, (task, measurement) in enumerate(checks):
            answer, name = answers[index], measurement.contenders[0].name
            # A contender that hangs the GPU takes the others with it, and they share its memory.
            if isinstance(answer, WorkerCrash):
                is_in_doubt = len(crashed) > 1 or answer.culprit is None
            else:
                is_in_doubt = answer[name].status == NO_MEMORY
            if is_in_doubt and at_once > 1:
                answer = self._runner.one(measurement.run)
            result = (
                Result(answer.status, answer.detail)
                if isinstance(answer, WorkerCrash)
                else answer[name]
            )
            self._note(task, measurement, name, result)

    def barred(self, task: str, name: str) -> Result | None:
        return self._barred.get((task, name))

    def measure(self, task: str, measurement: Measurement) -> dict[str, Result]:
        """Return every contender's result, in their order, whichever of them crash."""
        results: dict[str, Result] = {}
        while left := tuple(c for c in measurement.contenders if not self.barred(task, c.name)):
            answer = self._runner.one(measurement._replace(contenders=left).run)
            if not isinstance(answer, WorkerCrash):
                results = answer
                break
            if answer.culprit is None:
                raise Unmeasured(answer.detail)
            self._note(task, measurement, answer.culprit, Result(answer.status, answer.detail))
        for name, result in results.items():
            self._note(task, measurement, name, result)
        if any(result.status == NO_MEMORY for result in results.values()):
            raise Unmeasured("out of memory; close other programs that use the GPU")
        times = {name: round(x.ms * 1e3, 1) for name, x in results.items() if x.status == OK}
        ours = (c.name for c in measurement.contenders if c.role in (OURS, PATCHED))
        self.has_timed_ours |= any(name in times for name in ours)
        self.times.setdefault(task, []).append({"size": _size(measurement.case), **times})
        return {
            c.name: self.barred(task, c.name) or results[c.name] for c in measurement.contenders
        }
