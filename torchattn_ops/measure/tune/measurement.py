"""The job that a worker does for `tune`: check some contenders on one case, and time them."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops import ops
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core._compat.sdpa import FUSED
from torchattn_ops.core.counts import call_counts, reset_call_counts
from torchattn_ops.core.errors import Broken, describe, is_fatal
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import Profile, Step
from torchattn_ops.core.tuning.store import imposing
from torchattn_ops.measure import timer
from torchattn_ops.measure.cases import Case, Inputs, make_inputs
from torchattn_ops.measure.contenders import (
    BASELINE,
    DEFAULT_PATCH,
    OURS,
    PATCHED,
    Attend,
    Contender,
    Refused,
    sdpa_kernel_of,
)
from torchattn_ops.measure.runner import CRASHED, HUNG, JobContext
from torchattn_ops.measure.tune.sizes import checked_call, resized
from torchattn_ops.measure.validator import (
    NOT_FINITE,
    Validator,
    resolved_precision,
    with_exact_summaries,
)

OK, REFUSED, NO_MEMORY, WRONG, FAILED = "ok", "refused", "out of memory", "wrong", "failed"
FAULTS = (WRONG, FAILED, CRASHED, HUNG)
_ROUNDS = 5  # at most, in one series
_SERIES_IF_NOISY, _NOISE = 3, 1.1  # the host's time, which short calls take, comes in bursts
_CALLS_IN_A_GRAPH = 16
_AITER_TIMEOUTS = 5  # it builds its kernels on first use
_AITER_GROUP = 8 * SOL_BLOCK  # queries whose selections aiter's Sol unites
_SAMPLED_SOL_TOKENS = 4096  # in a shorter call, one block selected otherwise decides the error


class Result(NamedTuple):
    """What became of one contender in one measurement."""

    status: str
    detail: str = ""  # the route, or what went wrong. It may hold paths, so it is never saved.
    rounds_ms: tuple[float, ...] = ()

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds_ms) if self.rounds_ms else math.inf

    @property
    def is_noisy(self) -> bool:
        return max(self.rounds_ms, default=0) > _NOISE * min(self.rounds_ms, default=0)


def _with_shared_selection(q: Tensor, k: Tensor, v: Tensor) -> Inputs:
    """Repeat queries so that aiter's Sol attends to about as many blocks as ours, and not more."""
    token = torch.arange(q.shape[2], device=q.device)
    return q[:, :, token // _AITER_GROUP * _AITER_GROUP + token % SOL_BLOCK], k, v


def _long_route(case: Case, device: torch.device) -> str:
    """The route of a long call like this one. A profile's thresholds hold only on that route."""
    long = resized(case, 16, 32768, 32768)
    q = torch.empty(case.shape[2], dtype=case.dtype, device=device).expand(1, *long.shape)
    args, options = long.arguments((q, q, q))
    route = ops.explain(case.op, *args, **options)
    return str(route.kernels or route.backend)


def _route(contender: Contender, case: Case, inputs: Inputs) -> str:
    """Name what serves the call. Raises unless that is this contender."""
    if contender.role == BASELINE:
        if (kernel := sdpa_kernel_of(case, inputs)) not in FUSED:
            raise Refused("torch has no fused kernel")
        return kernel
    if contender.role != OURS:
        return _long_route(case, inputs[0].device)
    args, options = contender.arguments(case, inputs)
    route = ops.explain(case.op, *args, **options)
    if case.backward and route.backward:
        route = route.backward
    if contender.route == (route.kernels or route.backend):
        return str(contender.route)
    reason = route.why_portable or next(iter(route.refused.values()), "another one serves")
    raise RuntimeError(reason) if isinstance(reason, Broken) else Refused(reason)


def _fault(
    contender: Contender, case: Case, call: Attend, q: Tensor, validator: Validator
) -> str | None:
    """Make the call, and say what is wrong with its output."""
    # The allocator may hand out the last contender's output again, which would look right.
    spoilt = [torch.full_like(q, math.nan) for _ in range(4 if case.backward else 2)]
    del spoilt
    reset_call_counts()
    out = call()
    results = out if case.backward else (out,)
    if results[0].shape != q.shape or not all(x.isfinite().all() for x in results):
        return f"{NOT_FINITE}, or has another shape"
    case = case.dense() if contender.role == DEFAULT_PATCH else case
    if case.op == "sol" and case.sparsity and not validator.whole:
        selects_otherwise = ("sol", "aiter") in call_counts() or q.shape[2] < _SAMPLED_SOL_TOKENS
        if selects_otherwise or not validator.has_definition(case):
            return None
    precision = "full" if case.is_dsv4 or contender.role == BASELINE else contender.precision
    return validator.fault(case, out, resolved_precision(precision, q.device))


def _is_in_doubt(results: dict[str, Result]) -> bool:
    """Whether noise could have changed which contender is the fastest."""
    timed = sorted((x for x in results.values() if x.rounds_ms), key=lambda x: x.ms)
    close = [x for x in timed[1:] if min(x.rounds_ms) < max(timed[0].rounds_ms)]
    return bool(close) and any(x.is_noisy for x in (timed[0], *close))


class Measurement(NamedTuple):
    """Its `run` is a job for a `Runner`."""

    case: Case
    contenders: tuple[Contender, ...]
    profile: Profile  # what has been selected so far
    budget_ms: float = 0.0  # for each contender; without any, it only compiles and checks

    def _inputs(self, device: torch.device) -> Inputs:
        case = self.case
        by_position = case.sparsity is not None and case.sparsity.grouping == "position"
        has_aiter = by_position and any(x.route == "aiter" for x in self.contenders)
        if self.budget_ms or case.is_dsv4:
            inputs = make_inputs(case, device)
            return _with_shared_selection(*inputs) if has_aiter else inputs
        q, k, v = (x.to(device) for x in make_inputs(case, torch.device("cpu")))  # alike on any GPU
        if has_aiter or (by_position and any(x.role == PATCHED for x in self.contenders)):
            k, v = with_exact_summaries(k, v, token_dim=2)  # aiter's Sol selects other blocks
        return q, k, v

    def _profile_for(self, contender: Contender, device: torch.device) -> Profile:
        """The profile under which the call takes this contender's route and tiles."""
        if contender.route is None:
            return self.profile
        key = checked_call(self.case, contender.precision).tuning_key(target_of(device))
        routes: dict[str, tuple[Step, ...]] = {key[0]: (Step(0, contender.route),)} if key else {}
        tiles = dict([contender.tiles]) if contender.tiles else self.profile.tiles
        return dataclasses.replace(self.profile, tiles=tiles, routes=routes)

    def _timed(self, call: Attend, device: torch.device) -> tuple[Callable[[], object], int]:
        """What to time, and how many calls of the op it makes. Decode is a graph's replay."""
        if device.type == "cuda" and self.case.is_decode:
            replay, _ = timer.captured(lambda: [call() for _ in range(_CALLS_IN_A_GRAPH)][-1])
            return replay, _CALLS_IN_A_GRAPH
        return call, 1

    def run(self, job: JobContext) -> dict[str, Result]:
        """Return each contender's result, by its name."""
        case, device = self.case, job.device
        by_name = {each.name: each for each in self.contenders}
        profiles = {name: self._profile_for(each, device) for name, each in by_name.items()}
        results: dict[str, Result] = {}
        calls: dict[str, Attend] = {}  # they keep alive the tensors that graphs read
        timed: dict[str, tuple[Callable[[], object], int]] = {}

        @contextlib.contextmanager
        def running(name: str) -> Iterator[None]:
            """Put the contender in force, and blame it for whatever goes wrong."""
            job.announce(name, _AITER_TIMEOUTS if name == "aiter" else 1)
            try:
                with imposing(profiles[name]), by_name[name].in_force(case):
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
            timed.pop(name, None)

        def turn(name: str, count: int) -> float | None:
            with running(name):
                if count > 1 and by_name[name].role in (PATCHED, DEFAULT_PATCH):
                    timed[name][0]()  # a new patch decides anew, which a short call would show
                return timer.time_ms(timed[name][0], count, device, timer.Clock.WALL)
            return None

        try:
            inputs = self._inputs(device)
        except torch.OutOfMemoryError as error:
            return dict.fromkeys(by_name, Result(NO_MEMORY, describe(error)))
        validator = Validator(inputs, most_heads=2, whole=not self.budget_ms)
        for name, contender in by_name.items():
            with running(name):
                _route(contender, case, inputs)
                calls[name] = contender.bind(case, inputs)
                fault = _fault(contender, case, calls[name], inputs[0], validator)
                route = _route(contender, case, inputs)  # another may have stood in for it
                results[name] = Result(WRONG, fault) if fault else Result(OK, route)
                if self.budget_ms and not fault:
                    timed[name] = self._timed(calls[name], device)
        for _ in range(_SERIES_IF_NOISY):
            series = timer.take_turns(list(timed), turn, self.budget_ms, most_rounds=_ROUNDS)
            for name, rounds_ms in series.items():
                each_call = (ms / timed[name][1] for ms in rounds_ms)
                results[name] = results[name]._replace(
                    rounds_ms=(*results[name].rounds_ms, *each_call)
                )
            is_short = any(x.ms < self.budget_ms / _ROUNDS for x in results.values())
            if not (is_short and _is_in_doubt(results)):
                break
        return results
