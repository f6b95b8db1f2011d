"""Follow the steps of denoising runs, and warn of a run in which Sol was never used.

A pipeline's progress bar, shown or not, says when a run starts and which step it is in. Timesteps
cannot always say so: some schedulers' fall and rise, and in bf16 two may be equal.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError, FallbackWarning
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.gain import Rule
from torchattn_ops.integrations.tally import NATIVE, Tally, has_sparse, reasons
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.steps import StepCounter


class Runs:
    """The current run's step and call counts. The models of one handle share it, as in Wan 2.2."""

    def __init__(
        self, attention: SolAttention, rule: Rule, wants_sol: bool, is_recommended: bool
    ) -> None:
        """`is_recommended` says that the user chose no dense steps, so need give no run length."""
        self.attention, self.rule = attention, rule
        self.wants_sol, self.is_recommended = wants_sol, is_recommended
        self.tally, self.counter = Tally(), StepCounter()
        self.step = torch.zeros((), dtype=torch.int64, device="cpu")  # the latest model call's step
        self.num_steps: int | None = None
        self.parts: set[str] = set()  # how the report names what Sol is not meant for
        self.owner: object = None  # the progress bar that began this run
        self._earlier: Counter[tuple[str, str]] = Counter()  # the calls of runs that have ended
        self._has_ended = False

    @property
    def length(self) -> int | None:
        """The run's length for the setting. If unknown, 1 makes only the first step dense."""
        return self.num_steps or (1 if self.is_recommended else None)

    def begin(self, num_steps: int | None) -> None:
        self.end()
        self.counter.reset()
        self.num_steps = num_steps if self.attention.needs_num_steps else None
        self.owner, self._has_ended = None, False

    def count(self, timestep: Any) -> None:
        """Update the step before each call of a model. `timestep` must fall during a run."""
        if self.attention.needs_num_steps and not (self.length or self.attention.num_steps):
            raise ArgumentError(
                "dense_last_steps, and dense_steps as a share, need the run's length: call "
                "handle.follow(pipeline) if the run is of a pipeline that was not the target, call "
                "handle.reset(num_steps) before each run, or put num_steps in the setting"
            )
        if torch.compiler.is_compiling():
            self.step = self.counter.count(timestep)
            return
        time, step = self.counter.time, self.counter.step
        self.step = self.counter.count(timestep)
        if self.counter.step == 0 and not math.isnan(time) and self.counter.time != time:
            self.end(last_step=step)

    def end(self, *, is_complete: bool = True, last_step: int | None = None) -> None:
        """Warn if the run's length was misjudged, or if a complete run had no sparse call."""
        calls, self._earlier = self.tally.calls - self._earlier, self.tally.calls.copy()
        for route, reason in list(calls):  # text encoders and decoders also run between the runs
            if route != NATIVE and reason.split("; ")[0] in self.parts:
                del calls[route, reason]
        has_ended, self._has_ended = self._has_ended, True
        step = self.counter.step if last_step is None else last_step
        told = self.num_steps or self.attention.num_steps
        is_longer = told and step > told  # PNDM has one step more
        if self.attention.needs_num_steps and is_longer and (calls or not has_ended):
            warn_once(
                f"a run of {step + 1} steps was taken for one of {told}, so its dense steps were "
                "misplaced; enable the model and not the pipeline, and give num_steps rightly"
            )
        if not (self.wants_sol and is_complete) or has_sparse(calls):
            return
        why = reasons(calls)
        if self.tally.compiled and not has_ended and (self.owner or self._saw_a_timestep()):
            if not has_sparse(self.tally.compiled):
                why = why or "; ".join(reason for _, reason in self.tally.compiled)
            elif self._has_only_dense_steps(step):
                why = why or "dense_steps"
            else:
                return
        if "dense_steps" in why or "dense_last_steps" in why:
            why += (
                f". The run had {step + 1} step{'s' * bool(step)}: lower those settings, or, if it "
                "had more, give the direction of the model's time to register_diffusers_model"
            )
        if why:
            message = f"Sol was asked for, but no call of this run was sparse: {why}"
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _saw_a_timestep(self) -> bool:
        return not (self.attention.follows_steps and math.isnan(self.counter.time))

    def _has_only_dense_steps(self, last: int) -> bool:
        why = self.attention.why_step_is_dense
        return all(why(step, self.length) for step in range(last + 1))


def _steps_of(scheduler: Any) -> int:
    timesteps, order = getattr(scheduler, "timesteps", None), getattr(scheduler, "order", 1)
    left = len(timesteps) if isinstance(timesteps, Sized) else 0
    return math.ceil((left - (getattr(scheduler, "begin_index", None) or 0)) / order)


def _counts_steps(scheduler: Any, total: int) -> bool:
    """Whether a bar of this length counts the scheduler's steps, and not a video's chunks."""
    return total in (getattr(scheduler, "num_inference_steps", None), _steps_of(scheduler))


class ProgressBar:
    """Wraps a pipeline's own progress bar, and reports its start, steps and end to `Runs`."""

    def __init__(self, bar: Any, runs: Runs, scheduler: Any, items: Any, total: int | None) -> None:
        self._bar = self._entered = bar
        self._runs, self._scheduler, self._done, self._per_step = runs, scheduler, 0, 1
        self._total = total = len(items) if isinstance(items, Sized) else total or 0
        if isinstance(items, Tensor):  # the timesteps themselves
            self._per_step = getattr(scheduler, "order", 1)
        self._gives_steps = total > 0 and (
            isinstance(items, Tensor) or _counts_steps(scheduler, total)
        )
        runs.begin(math.ceil(total / self._per_step) or None)
        runs.owner = self
        self._advance(0)

    def _advance(self, count: int) -> None:
        self._done += count
        runs = self._runs
        if runs.owner is self and self._gives_steps:
            runs.counter.tell(min(self._done, self._total - 1) // self._per_step)
        elif runs.owner is self and runs.num_steps and 0 < _steps_of(self._scheduler) < self._total:
            runs.num_steps = _steps_of(self._scheduler)  # one bar covers the runs of several tiles

    def _end(self, has_failed: bool) -> None:
        runs = self._runs
        if runs.owner is self:  # an interrupted loop's bar may close after the next run has begun
            try:
                runs.end(is_complete=not has_failed and not 0 < self._done < self._total)
            finally:
                runs.owner = runs.num_steps = None
                runs.counter.release()

    def update(self, n: int = 1) -> Any:
        self._advance(n)
        return self._entered.update(n)

    def close(self) -> None:
        self._entered.close()
        self._end(has_failed=False)

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self._entered:
                yield item
                self._advance(1)
        finally:
            self._end(has_failed=self._done < self._total)

    def __len__(self) -> int:
        return len(self._entered)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> ProgressBar:
        self._entered = self._bar.__enter__()
        return self

    def __exit__(self, *exception: Any) -> Any:
        try:
            return self._bar.__exit__(*exception)
        finally:
            self._end(has_failed=exception[0] is not None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)
