"""Promotion: queries whose logits INT8 would blur are computed at precision "full".

Each backend predicts the standard deviation of a logit's rounding error, on the device, and
compares it with the limit here. `logit_errors` in quantise/torch.py defines the prediction.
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

# FP8's limit is higher, because its own error hides a little more from the logits.
_LIMITS = {"int8": 0.04, "int8_int8": 0.04, "int8_fp8": 0.05}
FIRST_FLAG = 16  # the bytes before the kernels' promotion flags; see device/promotion.py
PEAK_TO_RMS = 4  # the assumed ratio of the largest entry in a tile of keys to their RMS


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
    """The counter that `count_promotions` yields. A query counts once for each head.

    Reading `promoted` or `share` waits for the device.
    """

    def __init__(self) -> None:
        self.queries = 0
        self._sums: dict[object, Tensor] = {}

    def _add(self, flags: Tensor) -> None:
        self.queries += flags.numel()
        self._sums[flags.device] = flags.count_nonzero() + self._sums.get(flags.device, 0)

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


def record(flags: Tensor, first: int = 0) -> None:
    """Count the promotion flags `flags[first:]`, one for each query of each head."""
    if promotion_counters and not is_capturing(flags.device):
        for counter in promotion_counters:
            counter._add(flags[first:])


@contextlib.contextmanager
def count_promotions() -> Iterator[Promotions]:
    """Count how many queries of the quantised calls run at "full", in every thread."""
    promotion_counters.append(counter := Promotions())
    try:
        yield counter
    finally:
        promotion_counters.remove(counter)
