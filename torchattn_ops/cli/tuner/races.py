"""The jobs that a worker does: check some contenders on one call, and time them in turns."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.cli.benchmark.meters import captured
from torchattn_ops.cli.tuner.cases import Case, Size, with_exact_summaries, with_shared_selection
from torchattn_ops.cli.tuner.contenders import REPLACED, Contender, Refused
from torchattn_ops.cli.tuner.values import Judge
from torchattn_ops.core.counts import call_counts, reset_call_counts
from torchattn_ops.core.errors import describe, is_fatal
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import Profile
from torchattn_ops.core.tuning.store import imposing

OK, REFUSED, NO_MEMORY = "ok", "refused", "out of memory"
WRONG, FAILED, CRASHED, HUNG = FAULTS = ("wrong", "failed", "crashed", "hung")
_TURNS, _TURNS_IF_SLOW, _SLOW_SECONDS = 5, 3, 0.05
_TURNS_IF_NOISY, _NOISE = 17, 1.1  # the host's time, which short calls take, comes in bursts
_HOPELESS = 2.0  # times the fastest; such a one needs no more turns
_CALLS_IN_A_GRAPH = 16

Announce = Callable[[str | None], None]  # names the contender to blame if the process dies now


class Result(NamedTuple):
    status: str
    detail: str = ""  # the route, or what went wrong. It may hold paths, so it is never saved.
    seconds: tuple[float, ...] = ()  # of one call, in each turn

    @property
    def time(self) -> float:
        return statistics.median(self.seconds) if self.seconds else math.inf

    @property
    def is_noisy(self) -> bool:
        return max(self.seconds, default=0) > _NOISE * min(self.seconds, default=0)


def _seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Of one call among many in a row, so that the host counts just when it is the slower."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def survey(device: torch.device, announce: Announce) -> tuple[float, int]:
    """About how much of attention's work the device does in a second, and its free bytes."""
    side = 4096 if device.type == "cuda" else 64
    x = torch.randn(side, side, dtype=torch.float16, device=device)
    seconds = min(_seconds(lambda: x @ x, 3, device) for _ in range(3))
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**32
    return side**3 / 2 / seconds, free


class _Runner(NamedTuple):
    profile: Profile
    call: Callable[[], object]
    calls: int  # of the op, in one of those
    seconds: float  # a first estimate


class Race(NamedTuple):
    case: Case
    size: Size
    contenders: tuple[Contender, ...]
    profile: Profile  # what has been decided so far
    turn: float = 0.0  # seconds; without any, it only compiles and checks

    def _inputs(self, device: torch.device) -> list[Any]:
        case, ways = self.case, {each.way for each in self.contenders}
        if self.turn or case.op == "sparse_dsv4":
            inputs = case.inputs(self.size, device)
            return (
                with_shared_selection(*inputs) if case.kind == "sol" and "aiter" in ways else inputs
            )
        inputs = [x.to(device) for x in case.inputs(self.size, torch.device("cpu"))]
        may_be_aiters = case.kind == "sol" and ways & {"aiter", REPLACED}
        return with_exact_summaries(*inputs) if may_be_aiters else inputs

    def _runner(
        self, profile: Profile, call: Callable[[], Tensor], device: torch.device
    ) -> _Runner:
        if device.type == "cuda" and self.case.is_replayed(self.size):
            replay, _ = captured(lambda: [call() for _ in range(_CALLS_IN_A_GRAPH)][-1])
            return _Runner(profile, replay, _CALLS_IN_A_GRAPH, _seconds(replay, 1, device))
        once = _seconds(call, 1, device)
        return _Runner(
            profile, call, 1, _seconds(call, 4, device) if once < self.turn / 4 else once
        )

    def run(self, device: torch.device, announce: Announce) -> dict[str, Result]:
        results: dict[str, Result] = {}
        runners: dict[str, _Runner] = {}

        @contextlib.contextmanager
        def answering_for(name: str, profile: Profile) -> Iterator[None]:
            announce(name)
            try:
                with imposing(profile):
                    yield
                return
            except Refused as reason:
                results[name] = Result(REFUSED, str(reason))
            except torch.OutOfMemoryError as error:
                results[name] = Result(NO_MEMORY, describe(error))
            except Exception as error:
                if is_fatal(error):
                    raise
                results[name] = Result(FAILED, describe(error))
            runners.pop(name, None)

        try:
            inputs = self._inputs(device)
        except torch.OutOfMemoryError as error:
            return {each.name: Result(NO_MEMORY, describe(error)) for each in self.contenders}
        judge = Judge(self.case, inputs, thorough=not self.turn)
        for each in self.contenders:
            profile = each.profile(self.profile, self.case, self.size, target_of(device))
            with answering_for(each.name, profile):
                each.route(self.case, inputs)
                call = each.bind(self.case, inputs)
                reset_call_counts()
                out = _into_spoilt_memory(call, inputs[0])
                fault = judge.fault(each, out, by_aiter=("sol", "aiter") in call_counts())
                del out
                route = each.route(self.case, inputs)  # another may have stood in for it
                results[each.name] = Result(WRONG, fault) if fault else Result(OK, route)
                if self.turn and not fault:
                    runners[each.name] = self._runner(profile, call, device)

        fastest = min((runner.seconds for runner in runners.values()), default=0.0)
        for turn in range(_TURNS_IF_SLOW if fastest > _SLOW_SECONDS else _TURNS_IF_NOISY):
            if turn >= _TURNS and not (fastest < self.turn and _is_in_doubt(results)):
                break
            # Back and forth, so that a card that is warming up favours nobody.
            for name, runner in list(runners.items())[:: -1 if turn % 2 else 1]:
                so_far = results[name]
                if turn > 1 and so_far.time > _HOPELESS * min(x.time for x in results.values()):
                    continue
                with answering_for(name, runner.profile):
                    seconds = _seconds(runner.call, math.ceil(self.turn / runner.seconds), device)
                    results[name] = so_far._replace(
                        seconds=(*so_far.seconds, seconds / runner.calls)
                    )
        return results


def _is_in_doubt(results: dict[str, Result]) -> bool:
    """Whether noise could have changed which is the fastest."""
    timed = sorted((x for x in results.values() if x.seconds), key=lambda x: x.time)
    close = [x for x in timed[1:] if min(x.seconds) < max(timed[0].seconds)]
    return bool(close) and any(x.is_noisy for x in (timed[0], *close))


def _into_spoilt_memory(call: Callable[[], Tensor], q: Tensor) -> Tensor:
    """The allocator may hand out the last contender's output again, which would look right."""
    spoilt = [torch.full_like(q, math.nan) for _ in range(2)]
    del spoilt
    return call()
