"""Check every contender on a case, then time them in turns."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from torchattn_ops.cli.benchmark import contenders, meters
from torchattn_ops.cli.benchmark.accuracy import Accuracy
from torchattn_ops.cli.benchmark.cases import Case, Padding, Variant, make_inputs
from torchattn_ops.cli.benchmark.contenders import CannotServe, Contender, Unusable
from torchattn_ops.cli.benchmark.peers import peers
from torchattn_ops.cli.benchmark.residents import Resident, Residents
from torchattn_ops.cli.benchmark.turns import speed_over, take_turns
from torchattn_ops.core.counts import call_counts
from torchattn_ops.core.errors import describe

_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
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
    dense_error: float | None = None  # of a sparse op: against exact attention
    extra_bytes: int | None = None
    host_us: float | None = None  # small calls on our kernels: before the first launch
    failure: str | None = None
    keep: float | None = None
    grouping: str | None = None
    padding: int | None = None
    sdpa_kernel: str | None = None  # of the baseline: "flash", "cudnn", "math, in pieces" and so on
    padding_at: str | None = None
    block_size: int | None = None
    refused: bool = False  # the failure is that a peer has no such call
    rounds_ms: list[float] = field(default_factory=list)
    over_peers: dict[str, float] = field(default_factory=dict)  # of ours: its speed, by their names
    over_unmasked: float | None = None  # its speed over the same call's without the mask


def _new_row(case: Case, who: Contender, graph_replay: bool) -> Row:
    row = Row(case, who.name, who.role, None, who.precision, who.backend, graph_replay)
    sparsity, padding = who.variant
    row.sdpa_kernel = who.sdpa_kernel
    if sparsity:
        row.tau, row.keep, row.grouping, row.block_size = sparsity
        row.padding = 0
    if padding.keys:
        row.padding, row.padding_at = padding
    return row


class _Contest:
    def __init__(self, case: Case, inputs: tuple[Tensor, ...], settings: Settings) -> None:
        self.rows: dict[Contender, Row] = {}
        self._case, self._settings = case, settings
        self._accuracy = Accuracy(case, inputs)
        self._graph_replay = case.is_decode and settings.device.type == "cuda"
        self._residents = Residents(self._graph_replay)

    def _try(self, who: Contender, job: Callable[[Resident], _T]) -> _T | None:
        try:
            return self._residents.use(who, job)
        except Exception as error:
            self.rows[who].failure = str(error) if isinstance(error, Unusable) else describe(error)
            self.rows[who].refused = isinstance(error, CannotServe)
            return None

    def enter(self, who: Contender) -> Row:
        self.rows[who] = _new_row(self._case, who, self._graph_replay)
        self._try(who, lambda resident: self._check(who, resident))
        return self.rows[who]

    def _check(self, who: Contender, resident: Resident) -> None:
        row, before = self.rows[who], call_counts()
        out, extra_bytes = meters.with_extra_bytes(resident.attend, self._settings.device)
        if who.role == "ours":
            [(_, row.backend)] = call_counts() - before
        if resident.replayed is not None:
            out = resident.replayed
        by_content = row.grouping == "content"  # its definition takes quadratic memory
        error = self._accuracy.error(out, who.variant, dense=by_content)
        if not math.isfinite(error):
            raise Unusable("the output is not finite")
        row.error, row.extra_bytes = None if by_content else error, extra_bytes
        if who.variant.sparsity:
            row.dense_error = self._accuracy.error(out, who.variant, dense=True)

    def time(self) -> None:
        device = self._settings.device

        def turn(who: Contender, calls: int) -> float | None:
            return self._try(who, lambda resident: meters.turn_ms(resident.timed, calls, device))

        sound = [who for who, row in self.rows.items() if not row.failure]
        times = take_turns(sound, turn, self._settings.budget_ms, meters.pause_ms(device))
        for who, rounds_ms in times.items():
            row = self.rows[who]
            row.rounds_ms, row.ms = rounds_ms, statistics.median(rounds_ms)
            row.tops = self._case.operations / row.ms / 1e9
            if row.backend == "triton" and device.type == "cuda" and row.ms < 0.5:
                row.host_us = self._try(who, lambda resident: meters.host_us(resident.attend, 100))


def _compare(case: Case, rows: dict[Contender, Row]) -> None:
    for who, row in rows.items():
        unmasked = who.variant._replace(padding=Padding())
        for other, theirs in rows.items():
            if (speed := speed_over(row.rounds_ms, theirs.rounds_ms)) is None:
                continue
            if other.role == "baseline" and other.variant == case.baseline_of(who.variant):
                row.speedup = speed
            if (who.role, other.role) == ("ours", "peer") and other.variant == who.variant:
                row.over_peers[other.name] = speed
            if row.padding and other.variant == unmasked and other.kernel == who.kernel:
                row.over_unmasked = speed


def run_case(case: Case, settings: Settings) -> list[Row]:
    """For each variant: its baseline's row if that is a new one, then ours, then the peers'."""
    inputs = make_inputs(case, settings.device, settings.dtype)
    contest = _Contest(case, inputs, settings)
    baselines: set[Variant] = set()
    for variant in case.variants:
        if (of_baseline := case.baseline_of(variant)) not in baselines:
            baselines.add(of_baseline)
            contest.enter(contenders.baseline(case, inputs, of_baseline))
        for precision in (None,) if case.op == "sparse_dsv4" else settings.precisions:
            for backend in settings.backends or ("auto",):
                row = contest.enter(contenders.ours(case, inputs, variant, precision, backend))
            if not settings.backends and row.backend in ("aiter", "sageattention"):
                contest.enter(contenders.ours(case, inputs, variant, precision, "triton"))
        for peer in peers(case, inputs, variant, settings.peers):
            contest.enter(peer)
    contest.time()
    _compare(case, contest.rows)
    return list(contest.rows.values())
