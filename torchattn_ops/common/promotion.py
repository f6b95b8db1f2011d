"""Promotion: queries whose logits INT8 would blur are attended to at precision "full".

Each backend predicts the deviation of a logit's rounding error, on the device, and compares it with
the limit here. `torch/quantise.py` defines the prediction, and docs/numerics.md gives its reasons.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from torch import Tensor

from torchattn_ops.core import variables
from torchattn_ops.core.counts import promotion_counters
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.target import is_capturing

# Beside FP8's own error, a little more from the logits hardly shows.
_LIMITS = {"int8": 0.04, "int8_int8": 0.04, "int8_fp8": 0.05}
FIRST_MARK = 16  # bytes before the kernels' marks; see triton/device/promotion.py
PEAK_TO_RMS = 4  # of the values in a tile of keys


def limit_for(precision: str) -> float:
    """The predicted error above which queries are promoted; infinite if none ever are."""
    if precision == "full":
        return math.inf
    text = variables.value(variables.PROMOTE_ABOVE)
    with contextlib.suppress(ValueError):
        if (limit := float(text or _LIMITS[precision])) >= 0:
            return limit
    raise ArgumentError(
        f"{variables.PROMOTE_ABOVE} must be a logit's error, such as 0.1, or inf to promote "
        f"nothing, got {text!r}"
    )


class Promotions:
    """Counts a query once for each head. Reading `promoted` or `share` waits for the device."""

    def __init__(self) -> None:
        self.queries = 0
        self._sums: dict[object, Tensor] = {}

    def _add(self, marks: Tensor) -> None:
        self.queries += marks.numel()
        self._sums[marks.device] = marks.count_nonzero() + self._sums.get(marks.device, 0)

    @property
    def promoted(self) -> int:
        return sum(map(int, self._sums.values()))

    @property
    def share(self) -> float:
        return self.promoted / max(self.queries, 1)

    def __repr__(self) -> str:
        return (
            f"{self.promoted:,} of {self.queries:,} queries ({self.share:.1%}) ran at precision "
            '"full", because INT8 was too coarse for their logits'
        )


def record(marks: Tensor, first: int = 0) -> None:
    """From `first` on, an entry for each query of each head: not zero if it was promoted."""
    if promotion_counters and not is_capturing(marks.device):
        for counter in promotion_counters:
            counter._add(marks[first:])


@contextlib.contextmanager
def count_promotions() -> Iterator[Promotions]:
    """Count how many queries of the quantised calls run at "full", in every thread."""
    promotion_counters.append(counter := Promotions())
    try:
        yield counter
    finally:
        promotion_counters.remove(counter)
