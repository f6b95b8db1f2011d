"""Follow a run's steps, and speak up if Sol had no part in it."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from typing import Any

import torch

from torchattn_ops.core.errors import ArgumentError, FallbackWarning
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.tally import Tally, has_sparse, reasons
from torchattn_ops.schedule import SolAttention
from torchattn_ops.schedule.steps import StepCounter


class Runs:
    """The models of one handle share it, as Wan 2.2's two transformers share a run."""

    def __init__(self, attention: SolAttention, wants_sol: bool) -> None:
        self.attention, self.wants_sol = attention, wants_sol
        self.tally, self.counter = Tally(), StepCounter()
        self.step = torch.zeros((), dtype=torch.int64, device="cpu")  # of the model's latest call
        self.num_steps: int | None = None
        self.owner: object = None  # the progress bar that began this run
        self._earlier: Counter[tuple[str, str]] = Counter()  # the calls of runs that have ended
        self._has_ended = False

    def begin(self, num_steps: int | None) -> None:
        self.end()
        self.counter.reset()
        self.num_steps = num_steps if self.attention.needs_num_steps else None
        self.owner, self._has_ended = None, False

    def count(self, timestep: Any) -> None:
        """Before each call of a model. The timestep falls during a run."""
        if self.attention.needs_num_steps and not (self.num_steps or self.attention.num_steps):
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

    def end(self, *, is_whole: bool = True, last_step: int | None = None) -> None:
        """A run that was cut short may well have had only dense steps."""
        calls, self._earlier = self.tally.calls - self._earlier, self.tally.calls.copy()
        has_ended, self._has_ended = self._has_ended, True
        step = self.counter.step if last_step is None else last_step
        told = self.num_steps or self.attention.num_steps
        is_longer = told and step > told  # PNDM has one step more
        if self.attention.needs_num_steps and is_longer and (calls or not has_ended):
            warn_once(
                f"a run of {step + 1} steps was taken for one of {told}, so its dense steps were "
                "misplaced; enable the model and not the pipeline, and give num_steps rightly"
            )
        if not (self.wants_sol and is_whole) or has_sparse(calls):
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
        return all(why(step, self.num_steps) for step in range(last + 1))
