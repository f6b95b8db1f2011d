"""A pipeline's progress bar, shown or not, says when a run starts and which step it is in.

Timesteps cannot always: some schedulers' fall and rise, and in bf16 two may be equal.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sized
from typing import Any

from torch import Tensor

from torchattn_ops.core._compat.hosts import modular_blocks
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.diffusers.runs import Runs
from torchattn_ops.integrations.diffusers.sites import runs_of
from torchattn_ops.integrations.diffusers.structure import attention_modules, denoisers_of


def _steps_of(scheduler: Any) -> int:
    timesteps, order = getattr(scheduler, "timesteps", None), getattr(scheduler, "order", 1)
    left = len(timesteps) if isinstance(timesteps, Sized) else 0
    return math.ceil((left - (getattr(scheduler, "begin_index", None) or 0)) / order)


def _counts_steps(scheduler: Any, total: int) -> bool:
    """Whether a bar of this length follows the scheduler. Some count a video's pieces."""
    return total in (getattr(scheduler, "num_inference_steps", None), _steps_of(scheduler))


class _Bar:
    """Passes everything on to the pipeline's own bar."""

    def __init__(self, bar: Any, runs: Runs, scheduler: Any, items: Any, total: int | None) -> None:
        self._bar = self._entered = bar
        self._runs, self._scheduler, self._done, self._per_step = runs, scheduler, 0, 1
        self._total = total = len(items) if isinstance(items, Sized) else total or 0
        if isinstance(items, Tensor):  # the timesteps themselves
            self._per_step = getattr(scheduler, "order", 1)
        self._is_clock = total > 0 and (
            isinstance(items, Tensor) or _counts_steps(scheduler, total)
        )
        runs.begin(math.ceil(total / self._per_step) or None)
        runs.owner = self
        self._advance(0)

    def _advance(self, count: int) -> None:
        self._done += count
        runs = self._runs
        if runs.owner is self and self._is_clock:
            runs.counter.tell(min(self._done, self._total - 1) // self._per_step)
        elif runs.owner is self and runs.num_steps and 0 < _steps_of(self._scheduler) < self._total:
            runs.num_steps = _steps_of(self._scheduler)  # the bar spans the runs of several tiles

    def _end(self, has_failed: bool) -> None:
        runs = self._runs
        if runs.owner is self:  # an interrupted loop's may end long after the next has begun
            try:
                runs.end(is_whole=not has_failed and not 0 < self._done < self._total)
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

    def __enter__(self) -> _Bar:
        self._entered = self._bar.__enter__()
        return self

    def __exit__(self, *exception: Any) -> Any:
        try:
            return self._bar.__exit__(*exception)
        finally:
            self._end(has_failed=exception[0] is not None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)


class OpenBar:
    """Stands for the `progress_bar` method of a pipeline, or of a modular pipeline's loop."""

    def __init__(self, owner: Any, pipeline: Any, runs: Runs) -> None:
        self._owner, self._open, self._pipeline, self._runs = (
            owner, owner.progress_bar, pipeline, runs,
        )  # fmt: skip

    def __call__(self, *args: Any, **kwargs: Any) -> _Bar:
        items = args[0] if args else kwargs.get("iterable")
        total = args[1] if args[1:] else kwargs.get("total")
        scheduler = getattr(self._pipeline, "scheduler", None)
        for model in denoisers_of(self._pipeline):
            if runs_of(model) is None and any(attention_modules(model)):
                warn_once(
                    f"this pipeline's {type(model).__name__} runs without torchattn_ops, as it was "
                    "put in after enable_diffusers; undo, and enable the pipeline again"
                )
        return _Bar(self._open(*args, **kwargs), self._runs, scheduler, items, total)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets its class's method."""
        return getattr, (self._owner, "progress_bar")


def owners_of_bars(pipeline: Any) -> Iterator[Any]:
    candidates = [pipeline, *modular_blocks(pipeline)]
    return (each for each in candidates if callable(getattr(type(each), "progress_bar", None)))
