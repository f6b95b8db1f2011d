"""Check every contender on the cases that share some inputs, and then time them all in turns."""

from __future__ import annotations

import gc
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchattn_ops.common.promotion import count_promotions
from torchattn_ops.core import variables
from torchattn_ops.core.backends import PACKAGES
from torchattn_ops.core.counts import call_counts
from torchattn_ops.core.errors import describe, is_out_of_memory
from torchattn_ops.measure import timer
from torchattn_ops.measure.bench.peers import peers
from torchattn_ops.measure.cases import Case, Inputs, make_inputs
from torchattn_ops.measure.contenders import (
    BASELINE,
    OURS,
    PEER,
    Attend,
    Contender,
    Refused,
    Unusable,
    baseline,
    sdpa_kernel_of,
)
from torchattn_ops.measure.validator import NOT_FINITE, Validator

_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    precisions: Sequence[str]
    backends: Sequence[str] | None  # None: "auto", and Triton too where "auto" chose a package
    peers: Sequence[str] | None  # None: those that are installed
    budget_ms: float


@dataclass
class Row:
    """One contender on one case. If it failed, `failure` says how and it has no time."""

    case: Case
    name: str
    role: str
    tau: float | None = None
    precision: str | None = None
    backend: str | None = None  # the one that ran; after a failure, the one requested
    graph_replay: bool = False
    ms: float | None = None
    speedup: float | None = None  # over the baseline, which for Sage has the same mask
    tops: float | None = None
    error: float | None = None  # against the float64 definition of what the contender computes
    dense_error: float | None = None  # for a sparse op: against exact attention
    extra_bytes: int | None = None
    host_us: float | None = None  # small calls on our kernels: before the first launch
    failure: str | None = None
    keep: float | None = None
    grouping: str | None = None
    padding: int | None = None
    sdpa_kernel: str | None = None  # the baseline's, from `sdpa_kernel_of`
    padding_at: str | None = None
    block_size: int | None = None
    refused: bool = False  # the failure is that a peer has no such call
    rounds_ms: list[float] = field(default_factory=list)
    over_peers: dict[str, float] = field(default_factory=dict)  # our speed, by the peer's name
    over_unmasked: float | None = None  # its speed over the call's without mask, window and cap
    portable: bool = False  # the environment asked for the portable kernels, and Triton served
    backward_backend: str | None = None
    # Of our rows on captured or sharp inputs:
    over_random: float | None = None  # its speed over the same call's on random inputs
    random_speedup: float | None = None  # that call's speed over the baseline on those inputs
    promoted: float | None = None  # the share of the queries


class Entry(NamedTuple):
    contender: Contender
    case: Case


class Bound(NamedTuple):
    """A call that has run before, with what it keeps between calls: copies, lists and a graph."""

    attend: Attend  # it also keeps alive the tensors that the graph reads
    timed: Callable[[], object]
    replayed: Tensor | None  # the graph's output


class BoundCalls:
    """Keeps calls ready to be made: all at once, or one at a time if memory is short."""

    def __init__(self, inputs_of: Callable[[Case], Inputs], graph_replay: bool) -> None:
        self._inputs_of, self._graph_replay = inputs_of, graph_replay
        self._present: dict[Entry, Bound] = {}
        self._is_crowded = False

    def use(self, who: Entry, job: Callable[[Bound], _T]) -> _T:
        """Return `job` of the bound call. If memory runs out, free the others and try again."""
        if self._is_crowded and who not in self._present:
            self._free_all()
        try:
            return self._attempt(who, job)
        except Exception as error:
            if not self._present or not is_out_of_memory(error):
                raise
        self._free_all()  # outside the handler, whose traceback holds the attempt's tensors
        result = self._attempt(who, job)
        self._is_crowded = True
        return result

    def _attempt(self, who: Entry, job: Callable[[Bound], _T]) -> _T:
        bound = self._present.pop(who, None) or self._bind(who)
        result = job(bound)
        self._present[who] = bound
        return result

    def _bind(self, who: Entry) -> Bound:
        attend = who.contender.bind(who.case, self._inputs_of(who.case))
        attend()
        if self._graph_replay:
            return Bound(attend, *timer.captured(attend))
        return Bound(attend, attend, None)

    def _free_all(self) -> None:
        self._present.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _new_row(who: Entry, graph_replay: bool) -> Row:
    contender, case = who
    row = Row(case, contender.name, contender.role, graph_replay=graph_replay)
    row.precision, row.backend = contender.precision, contender.backend
    if case.sparsity:
        row.tau, row.keep, row.grouping, row.block_size, _ = case.sparsity
        row.padding = 0
    if case.padding.keys:
        row.padding, row.padding_at = case.padding
    return row


def baseline_case(case: Case) -> Case:
    """Sage is compared with SDPA under the same mask, and a sparse op with SDPA's fastest call."""
    return case.like_sdpa() if case.op == "sage" else case.dense().unmasked()


class _Measurement:
    """The rows of the contenders that take turns on one set of inputs, or on two."""

    def __init__(self, first: Case, settings: Settings) -> None:
        self.rows: dict[Entry, Row] = {}
        self._settings = settings
        sources = (first, first.on_random()) if first.is_beside_random else (first,)
        self._inputs = inputs = {x.inputs: make_inputs(x, settings.device) for x in sources}
        self._validators = {kind: Validator(tensors) for kind, tensors in inputs.items()}
        self._graph_replay = first.is_decode and settings.device.type == "cuda"
        self._calls = BoundCalls(lambda case: inputs[case.inputs], self._graph_replay)

    def _try(self, who: Entry, job: Callable[[Bound], _T]) -> _T | None:
        try:
            return self._calls.use(who, job)
        except Exception as error:
            self.rows[who].failure = str(error) if isinstance(error, Unusable) else describe(error)
            self.rows[who].refused = isinstance(error, Refused)
            return None

    def add(self, contender: Contender, case: Case) -> Row:
        """Give the contender a row and check its output, unless that has been done."""
        if (who := Entry(contender, case)) not in self.rows:
            self.rows[who] = _new_row(who, self._graph_replay)
            if contender.role == BASELINE and not case.reads_a_cache:
                self.rows[who].sdpa_kernel = sdpa_kernel_of(case, self._inputs[case.inputs])
            self._try(who, lambda bound: self._check(self.rows[who], bound))
            if case.is_beside_random and contender.role != PEER:
                self.add(contender, case.on_random())
        return self.rows[who]

    def _check(self, row: Row, bound: Bound) -> None:
        case, validator, before = row.case, self._validators[row.case.inputs], call_counts()
        out, extra_bytes = timer.with_extra_bytes(bound.attend, self._settings.device)
        if row.role == OURS:
            ran = dict((call_counts() - before).keys())
            row.backend, row.backward_backend = ran[case.op], ran.get(f"{case.op}_backward")
            row.portable = row.backend == "triton" and variables.is_on(variables.PORTABLE)
            if case.is_beside_random:
                with count_promotions() as promotions:  # in a call of its own: counting takes time
                    bound.attend()
                row.promoted = promotions.share
        if bound.replayed is not None:
            out = bound.replayed
        if not math.isfinite(dense_error := validator.error(case.dense(), out)):
            raise Unusable(NOT_FINITE)
        if validator.has_definition(case):
            row.error = validator.error(case, out)
        row.dense_error, row.extra_bytes = dense_error if case.sparsity else None, extra_bytes

    def time(self) -> None:
        device, clock = self._settings.device, timer.Clock.DEVICE

        def turn(who: Entry, calls: int) -> float | None:
            return self._try(who, lambda bound: timer.time_ms(bound.timed, calls, device, clock))

        sound = [who for who, row in self.rows.items() if not row.failure]
        times = timer.take_turns(sound, turn, self._settings.budget_ms, timer.flush_ms(device))
        for who, rounds_ms in times.items():
            row = self.rows[who]
            row.rounds_ms, row.ms = rounds_ms, statistics.median(rounds_ms)
            row.tops = row.case.operations / row.ms / 1e9
            if row.backend == "triton" and device.type == "cuda" and row.ms < 0.5:
                row.host_us = self._try(who, lambda bound: timer.first_launch_us(bound.attend, 100))


def _identity(contender: Contender) -> tuple[str | None, ...]:
    return contender.name, contender.precision, contender.backend


def _compare(rows: dict[Entry, Row]) -> None:
    """Fill in each row's speed over its baseline, the peers, and its unmasked or random call."""
    for (contender, case), row in rows.items():
        for (other, other_case), theirs in rows.items():
            if (speed := timer.speed_over(row.rounds_ms, theirs.rounds_ms)) is None:
                continue
            if other.role == BASELINE and other_case == baseline_case(case):
                row.speedup = speed
            if (contender.role, other.role) == (OURS, PEER) and other_case == case:
                row.over_peers[other.name] = speed
            is_same = _identity(other) == _identity(contender)
            if is_same and other_case == case.unmasked() != case:
                row.over_unmasked = speed
    for (contender, case), row in rows.items():
        if case.is_beside_random and contender.role == OURS:
            twin = rows[Entry(contender, case.on_random())]
            row.over_random = timer.speed_over(row.rounds_ms, twin.rounds_ms)
            row.random_speedup = twin.speedup


def measure(cases: Sequence[Case], settings: Settings) -> list[Row]:
    """Measure cases that differ only in sparsity, padding, window and cap.

    For each case come its baseline's row, if that is a new one, then ours, then the peers'.
    A call on random inputs that is timed only for comparison gets a row only if it fails.
    """
    measurement = _Measurement(cases[0], settings)
    for case in cases:
        measurement.add(baseline(case), baseline_case(case))
        for precision in (None,) if case.reads_a_cache else settings.precisions:
            for backend in settings.backends or ("auto",):
                row = measurement.add(Contender("torchattn-ops", OURS, precision, backend), case)
            if not settings.backends and row.backend in PACKAGES:
                measurement.add(Contender("torchattn-ops", OURS, precision, "triton"), case)
        for peer in peers(case, settings.device, settings.peers):
            measurement.add(peer, case)
    measurement.time()
    _compare(measurement.rows)
    return [x for x in measurement.rows.values() if x.case.inputs == cases[0].inputs or x.failure]
