"""Promotion: what 8 bits would get wrong is computed at precision "full".

Rounding Q and K moves a logit by about its query's *noise* times the noise of its tile of keys. A
block of 64 or 128 queries promotes each tile for which that product is over the limit, and each
whose values do not fit their format. If that is more than a few, the queries are promoted whole.
quantise/torch.py defines both noises, and device/promotion.py says how the kernels share the work.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchattn_ops.core import variables
from torchattn_ops.core.counts import promotion_counters
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.target import is_capturing

# FP8's limit is higher, because its own error hides a little more from the logits.
_LIMITS = {"int8": 0.04, "int8_int8": 0.04, "int8_fp8": 0.05}
ROW_SLACK = 1.25  # the limit is for a block's mean row; its noisiest may be this much over
# The first keys of a sequence tend to be attention sinks, whose error reaches every row.
SINK_FACTOR = 2.0
ONE_TILE_IN = 8  # past one promoted tile in so many, promoting the queries whole is cheaper
PEAK_TO_RMS = 4  # the usual ratio of the largest entry in a tile of keys to their RMS
NORM_SHARE = 0.3  # the usual share of a logit's error variance that grows with the key's norm

# A query's flag is ALL_TILES if it is promoted whole, positive if some tiles are, and otherwise 0.
ALL_TILES = -1
LEAST_CUTOFF = 1  # the positive flag under which every tile is promoted
FIRST_FLAG = 4  # the words before the kernels' flags


def limit_for(precision: str) -> float:
    """The predicted error of a logit above which its tile is promoted."""
    if precision == "full":
        return math.inf
    text = variables.value(variables.PROMOTE_ABOVE)
    with contextlib.suppress(ValueError):
        if (limit := float(text or _LIMITS[precision])) >= 0:
            return limit
    raise ArgumentError(
        f"{variables.PROMOTE_ABOVE} must be a logit's error, such as 0.1, or inf for no "
        f"limit, got {text!r}"
    )


class Promotions:
    """The counter that `count_promotions` yields. A query counts once for each head.

    Reading `promoted`, `partly_promoted` or `share` waits for the device.
    """

    def __init__(self) -> None:
        self.queries = 0
        self._sums: dict[object, Tensor] = {}

    def _add(self, flags: Tensor) -> None:
        self.queries += flags.numel()
        counts = torch.stack(
            [((flags != 0) & (flags <= LEAST_CUTOFF)).sum(), (flags > LEAST_CUTOFF).sum()]
        )
        self._sums[flags.device] = counts + self._sums.get(flags.device, 0)

    @property
    def promoted(self) -> int:
        """The queries that ran at "full" for all their keys."""
        return sum(int(counts[0]) for counts in self._sums.values())

    @property
    def partly_promoted(self) -> int:
        """The other queries that ran at "full" for a few tiles of keys."""
        return sum(int(counts[1]) for counts in self._sums.values())

    @property
    def share(self) -> float:
        return self.promoted / max(self.queries, 1)

    def __repr__(self) -> str:
        return (
            f"{self.promoted:,} of {self.queries:,} queries ({self.share:.1%}) ran at precision "
            f'"full", and {self.partly_promoted:,} did for a few tiles of keys, because 8 bits '
            "were too coarse"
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
