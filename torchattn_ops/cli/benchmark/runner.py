"""Measure every contender on a case."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...backends.failures import describe
from ...dispatch import call_counts
from . import contenders, meters
from .accuracy import Accuracy
from .cases import Case, make_inputs
from .contenders import Contender


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    precisions: Sequence[str]
    backends: Sequence[str] | None  # None: "auto", and Triton too where "auto" chose a package
    with_peers: bool
    budget_ms: float


@dataclass
class Row:
    """One contender on one case. If it failed, `failure` says how and the figures are None."""

    case: Case
    name: str
    role: str
    tau: float | None = None
    precision: str | None = None
    backend: str | None = None  # the one that ran; after a failure, the one requested
    graph_replay: bool = False
    ms: float | None = None
    speedup: float | None = None  # over the baseline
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


def _fill(row: Row, contender: Contender, accuracy: Accuracy, settings: Settings) -> None:
    attend = contender.attend
    if isinstance(attend, str):
        row.failure = attend
        return
    before = call_counts()
    out = attend()
    if contender.role == "ours":
        [(_, row.backend)] = call_counts() - before
    extra_bytes = meters.extra_bytes(attend, settings.device)
    replay = None
    if row.graph_replay:
        replay, out = meters.captured(attend)
    by_content = row.grouping == "content"  # its definition takes memory quadratic in the length
    error = accuracy.error(out, contender.sparsity, dense=by_content)
    if not math.isfinite(error):
        row.failure = "the output is not finite"
        return
    row.ms = meters.median_ms(replay or attend, settings.device, settings.budget_ms)
    row.tops = row.case.operations / row.ms / 1e9
    row.error, row.extra_bytes = None if by_content else error, extra_bytes
    if row.backend == "triton" and settings.device.type == "cuda" and row.ms < 0.5:
        row.host_us = meters.host_us(attend, repeats=100)
    if contender.sparsity:
        row.dense_error = accuracy.error(out, contender.sparsity, dense=True)


def run_case(case: Case, settings: Settings) -> Iterator[Row]:
    """The baseline's row, then for each sparsity ours and the peers'."""
    inputs = make_inputs(case, settings.device, settings.dtype)
    accuracy = Accuracy(case, inputs)
    graph_replay = case.is_decode and settings.device.type == "cuda"

    def measure(who: Contender, baseline_ms: float | None) -> Row:
        row = Row(case, who.name, who.role, None, who.precision, who.backend, graph_replay)
        row.sdpa_kernel = who.sdpa_kernel
        if who.sparsity:
            row.tau, row.keep, row.grouping, row.padding = who.sparsity
        try:
            _fill(row, who, accuracy, settings)
        except Exception as error:
            row.failure = describe(error)
        if row.ms and baseline_ms:
            row.speedup = baseline_ms / row.ms
        return row

    base = measure(contenders.baseline(case, inputs), None)
    base.speedup = 1.0 if base.ms else None
    yield base
    for sparsity in case.sparsities or (None,):
        for precision in (None,) if case.op == "sparse_dsv4" else settings.precisions:
            for backend in settings.backends or ("auto",):
                row = measure(contenders.ours(case, inputs, sparsity, precision, backend), base.ms)
                yield row
            if not settings.backends and row.backend in ("aiter", "sageattention"):
                yield measure(contenders.ours(case, inputs, sparsity, precision, "triton"), base.ms)
        if settings.with_peers:
            for peer in contenders.peers(case, inputs, sparsity):
                yield measure(peer, base.ms)
