"""Hold the races, survive their contenders, and keep the record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchattn_ops.cli.tuner.contenders import DENSE, SDPA
from torchattn_ops.cli.tuner.races import FAULTS, NO_MEMORY, OK, REFUSED, WRONG, Race, Result
from torchattn_ops.cli.tuner.workers import Death, Workers


class Unmeasured(Exception):
    """A race told nothing about its contenders, so the defaults stay."""


class Steward:
    """A contender that is refused or at fault in its check is not raced."""

    def __init__(self, workers: Workers, tell: Callable[[str], None]) -> None:
        self._workers, self._tell = workers, tell
        self._barred: dict[tuple[str, str], Result] = {}  # by the contest and the contender
        self.has_timed_ours = False
        self.faults: list[dict[str, Any]] = []
        self.times: dict[str, list[dict[str, Any]]] = {}

    def _note(self, contest: str, race: Race, name: str, result: Result) -> None:
        if result.status in FAULTS or (result.status == REFUSED and not race.turn):
            self._barred[contest, name] = result
        if result.status in FAULTS:
            self._tell(f"{contest}: {name} {result.status}: {result.detail}")
            fault = {
                "contest": contest,
                "contender": name,
                "size": "{} x {} x {}".format(*race.size),
            }
            what = f"{WRONG}: {result.detail}" if result.status == WRONG else result.status
            self.faults.append(fault | {"what": what})

    def check(
        self, checks: Sequence[tuple[str, Race]], at_once: int, advance: Callable[[], None]
    ) -> None:
        """Compile and check. Each race has one contender, and several run at a time."""
        answers = {}
        for index, answer in self._workers.each([race.run for _, race in checks], at_once):
            answers[index] = answer
            advance()
        dead = [index for index, answer in answers.items() if isinstance(answer, Death)]
        for index, (contest, race) in enumerate(checks):
            answer, name = answers[index], race.contenders[0].name
            # One that hangs the GPU takes the others with it, and they share its memory.
            if isinstance(answer, Death):
                is_in_doubt = len(dead) > 1 or answer.culprit is None
            else:
                is_in_doubt = answer[name].status == NO_MEMORY
            if is_in_doubt and at_once > 1:
                answer = self._workers.one(race.run)
            result = Result(*answer[1:]) if isinstance(answer, Death) else answer[name]
            self._note(contest, race, name, result)

    def barred(self, contest: str, name: str) -> Result | None:
        return self._barred.get((contest, name))

    def race(self, contest: str, race: Race) -> dict[str, Result]:
        """Every contender's result, in their order."""
        results: dict[str, Result] = {}
        while left := tuple(c for c in race.contenders if not self.barred(contest, c.name)):
            answer = self._workers.one(race._replace(contenders=left).run)
            if not isinstance(answer, Death):
                results = answer
                break
            if answer.culprit is None:
                raise Unmeasured(answer.detail)
            self._note(contest, race, answer.culprit, Result(*answer[1:]))
        for name, result in results.items():
            self._note(contest, race, name, result)
        if any(result.status == NO_MEMORY for result in results.values()):
            raise Unmeasured("out of memory; close other programs that use the GPU")
        times = {name: round(x.time * 1e6, 1) for name, x in results.items() if x.status == OK}
        self.has_timed_ours |= bool(times.keys() - {SDPA, DENSE})
        self.times.setdefault(contest, []).append(
            {"size": "{} x {} x {}".format(*race.size), **times}
        )
        return {c.name: self.barred(contest, c.name) or results[c.name] for c in race.contenders}
