"""`probe`, which watches a program's attention calls, and the `Probe` that it returns."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from torchattn_ops.core import watch
from torchattn_ops.core.checks import PRECISIONS, check_choice, plain
from torchattn_ops.core.counts import uncounted
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.core.target import is_capturing
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.measure.probe import report
from torchattn_ops.measure.probe.candidates import Candidate, Measurer, dense_precision
from torchattn_ops.measure.probe.findings import ByLayer, Findings, Sample
from torchattn_ops.measure.probe.locate import BARE, Locator
from torchattn_ops.measure.probe.recommend import cheapest
from torchattn_ops.ops.sparse.spec import GROUPINGS
from torchattn_ops.schedule.config import parse_setting, write_setting
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d, is_dtensor
from torchattn_ops.sdpa.patch import Binding
from torchattn_ops.sdpa.refusal import present, sizes_or_refusal

MARGIN = 0.5  # of a budget: on another clip, a layer of V-JEPA 2 has up to twice the error
_MOST_BARE_CALLS = 128


def _is_measured(visit: int) -> bool:
    """True for a layer's calls 0, 1, 2, 5, 10, 21, ..., which cover both branches of guidance."""
    due = 0
    while due < visit:
        due = 2 * due + 1 - due % 2
    return due == visit


def _in_4d(seen: watch.Seen) -> watch.Seen | str:
    """Return the call in [B, H, T, D] as autocast would make it, or why no op could serve it."""
    q, k, v, mask = (None if x is None else x.detach() for x in seen[:4])
    if seen.layout == "NHD":
        q, k, v = (x.transpose(-3, -2) if x.ndim > 2 else x for x in (q, k, v))  # type: ignore[union-attr]
    assert q is not None and k is not None and v is not None
    if dtype := autocast_dtype(q):
        q, k, v = (x.to(dtype) if x.dtype != torch.float64 else x for x in (q, k, v))
    if mask is not None:  # the ops take more kinds than SDPA does
        mask = mask[(None,) * (2 - mask.ndim)]
        mask = mask if mask.dtype in (torch.bool, torch.float32) else mask.to(q.dtype)
    is_grouped = q.ndim > 2 and k.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]
    call = SdpaCall(q, k, v, mask, 0.0, seen.is_causal, seen.scale, is_grouped)
    if (context := present(call)).recomputed:  # a second run would be taken for further layers
        return "it may be in training: inside a checkpoint, an autograd Function or backward"
    sizes = "it is sharded" if is_dtensor(q) else sizes_or_refusal(call, context)
    if isinstance(sizes, str):
        return sizes
    taken: list[watch.Seen] = []

    def take(q: Any, k: Any, v: Any, mask: Any = None) -> torch.Tensor:
        taken.append(seen._replace(q=q, k=k, v=v, mask=mask, layout="HND"))
        return q[:, :, :0]

    attend_in_4d(call, sizes, take)
    return taken[0]


def _check_count(name: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise ArgumentError(f"{name} must be an int, {least} or more, got {value!r}")


class Probe:
    """The result of `probe`. It reports on the model that has the most attention work."""

    def __init__(
        self,
        measurer: Measurer,
        min_tokens: int,
        num_layers: int | None,
        precision: str,
        progress: bool,
    ) -> None:
        self._measurer, self._locator = measurer, Locator(num_layers)
        self._min_tokens, self._precision, self._progress = min_tokens, precision, progress
        self._models: dict[str, Findings] = {}
        self._passed_over: Counter[str] = Counter()
        self._handle, self._lock, self._seconds = Handle(), threading.Lock(), 0.0

    def __enter__(self) -> Probe:
        if watch.watchers:
            raise RuntimeError("a probe is running already; use one at a time")
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph shows no calls
            stack.callback(Binding(interceptor=lambda call: None).undo)
            self._handle.on_undo(stack.pop_all().close)
        self._locator.start(self._handle)
        watch.watchers.append(self._see)
        self._handle.on_undo(watch.watchers.clear)
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.undo()
        if self._progress and self._seconds and sys.stderr.isatty():
            print(file=sys.stderr)

    def _see(self, given: watch.Seen) -> None:
        with self._lock, torch.no_grad():
            seen = "it is in a CUDA graph" if is_capturing(given.q.device) else _in_4d(given)
            if not isinstance(seen, str) and seen.q.device.type == "meta":
                seen = "it has no values"
            if (
                not isinstance(seen, str)
                and min(seen.q.shape[2], seen.k.shape[2]) < self._min_tokens
            ):
                seen = f"fewer than min_tokens={self._min_tokens} tokens"
            located = None if isinstance(seen, str) else self._locator.locate(seen)
            if located is None:
                self._passed_over[seen if isinstance(seen, str) else "not the main stream"] += 1
            elif (
                located.model == BARE and given.layer is None and located.layer >= _MOST_BARE_CALLS
            ):
                self._passed_over["no module tells its layer; give probe num_layers"] += 1
            else:
                found = self._models.setdefault(located.model, Findings(located.model))
                found.num_layers = max(found.num_layers, located.num_layers)
                self._visit(found, located.layer, located.seen)

    def _visit(self, found: Findings, layer: int, seen: watch.Seen) -> None:
        visit = found.visits.get(layer, 0)
        found.visits[layer] = visit + 1
        found.work += seen.q.numel() * seen.k.shape[2]
        if not _is_measured(visit):
            return
        start = time.perf_counter()
        try:
            with uncounted(), torch.autocast(seen.q.device.type, enabled=False):
                figures = self._measurer.measure(seen)
        except torch.OutOfMemoryError:
            self._passed_over["there was no memory to measure it"] += 1
            return
        found.samples.append(Sample(layer, visit, tuple(seen.q.shape), figures))
        found.dense_precision = dense_precision(seen, self._precision)
        self._seconds += time.perf_counter() - start
        if self._progress:
            line = (
                f"probe: {found.name}, layer {layer}, call {visit + 1}; "
                f"{len(found.samples)} measured in {self._seconds:.0f} s"
            )
            print(f"\r{line:78}" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr)

    def _main(self) -> Findings:
        measured = [each for each in self._models.values() if each.samples]
        if not measured:
            raise RuntimeError(self._nothing())
        return max(measured, key=lambda each: each.work)

    def _nothing(self) -> str:
        return (
            "the probe has measured no attention call. Run the model inside its `with` block, on "
            f"SDPA or our ops; nn.MultiheadAttention's fast path uses neither.{self._others()}"
        )

    def _others(self) -> str:
        reasons = "; ".join(f"{why} ({count})" for why, count in self._passed_over.most_common())
        return reasons and f"\nCalls passed over: {reasons}."

    @property
    def layers(self) -> ByLayer:
        """For each layer and candidate: the worst error, the mean exact share, and milliseconds."""
        return self._main().by_layer()

    def table(self, figure: str = "error") -> str:
        """Tabulate one of "error", "share" and "ms", for each layer and setting."""
        check_choice("figure", figure, tuple(report.FORMATS))
        return report.layer_table(self.layers, figure)

    def _title(self) -> str:
        found = self._main()
        _, heads, tokens, dim = max((each.shape for each in found.samples), key=lambda s: s[2])
        return f"{found.name}: {tokens:,} tokens, {heads} heads of {dim}"

    def __repr__(self) -> str:
        if not any(each.samples for each in self._models.values()):
            return self._nothing()
        others = ", ".join(name for name in self._models if name != self._main().name)
        return (
            f"{self._title()}, {len(self._main().samples)} calls measured\n\n"
            f"Relative L2 error of each layer's attention\n{self.table()}\n\n"
            f"{report.summary(self.layers)}{self._others()}"
            + (others and f"\nLeft out, with less attention work: {others}.")
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each layer's errors, and error against time. It needs matplotlib."""
        report.plot(self.layers, self._title(), path)

    def recommend(
        self,
        max_error: float = 0.1,
        path: str | os.PathLike[str] | None = None,
        *,
        margin: float = MARGIN,
        dense_steps: float = 0.0,
        grouping: str | None = None,
        per_layer: bool = True,
        cost: str = "time",
    ) -> dict[str, Any]:
        """Return the fastest setting in which no layer's error passes `max_error`.

        Args:
            path: where to write it too, as a file for `from_config` and the ComfyUI node.
            margin: the share of `max_error` that is held back, as other inputs give other errors.
            dense_steps: a share of the run to keep dense, whose calls then do not count.
            grouping: "position" or "content", to consider that one alone.
            per_layer: False gives one tau or keep for all sparse layers.
            cost: "share" gives the fewest exact blocks instead, for use on another machine.
        """
        max_error, margin, dense_steps = map(plain, (max_error, margin, dense_steps))
        if not isinstance(max_error, (int, float)) or not 0 < max_error < math.inf:
            raise ArgumentError(f"max_error must be above 0, such as 0.1, got {max_error!r}")
        for name, share in (("margin", margin), ("dense_steps", dense_steps)):
            if not isinstance(share, (int, float)) or not 0 <= share < 1:
                raise ArgumentError(f"{name} must be a share from 0 to below 1, got {share!r}")
        check_choice("grouping", grouping, (None, *GROUPINGS))
        check_choice("cost", cost, ("time", "share"))
        found = self._main()
        layers = found.by_layer(dense_steps)
        if not found.reaches(dense_steps):
            warnings.warn(
                f"no call after the first {dense_steps:.0%} of the run was measured, so the "
                "setting rests on the latest one that was",
                stacklevel=2,
            )
        setting = cheapest(
            layers,
            max_error * (1 - margin),
            cost=cost,
            grouping=grouping,
            is_uniform=not per_layer,
            num_layers=found.num_layers,
            precision=self._precision,
            dense_precision=found.dense_precision,
        )
        if setting is None:
            least = max(min((f.error for f in own.values()), default=0) for own in layers.values())
            raise ArgumentError(
                f"max_error={max_error} is out of reach: even dense attention is {least:.2g} off "
                f"in some layer, and margin={margin} is held back. Raise max_error."
            )
        if dense_steps and "method" not in setting:
            setting["dense_steps"] = dense_steps
        if path is not None:
            write_setting(setting, path)
        return setting


def probe(
    *,
    taus: Sequence[float] = (0.0, 0.5, 1.0, 1.5),
    keeps: Sequence[float] = (0.7, 0.5, 0.35, 0.2, 0.1, 0.05),
    precision: str = "auto",
    queries: int = 512,
    min_tokens: int = 128,
    num_layers: int | None = None,
    progress: bool = True,
) -> Probe:
    """Watch the attention calls in a `with` block, and measure what other settings would give.

    The calls themselves run as they would without it, but compiled code runs eagerly.

    Args:
        taus, keeps: the Sol settings to try, by position and by content.
        precision: for those Sol settings. Sage is tried at every precision.
        queries: how many of a call's queries the error is measured on.
        min_tokens: shorter calls are passed over.
        num_layers: for calls outside any nn.Module, which are numbered in turn.
        progress: whether to report each measured call on stderr.
    """
    sparse = []
    for name, key, kind, values in (
        ("taus", "tau", "position", taus),
        ("keeps", "keep", "content", keeps),
    ):
        if not isinstance(values, (list, tuple)) or not all(
            type(v) in (int, float) for v in values
        ):
            raise ArgumentError(f"{name} must be a list of numbers, got {values!r}")
        sparse += [Candidate(kind, parse_setting({key: value})[key]) for value in values]
    check_choice("precision", precision, PRECISIONS)
    _check_count("queries", queries, 1)
    _check_count("min_tokens", min_tokens, 0)
    if num_layers is not None:
        _check_count("num_layers", num_layers, 1)
    measurer = Measurer(list(dict.fromkeys(sparse)), queries, precision)
    return Probe(measurer, min_tokens, num_layers, precision, progress)
