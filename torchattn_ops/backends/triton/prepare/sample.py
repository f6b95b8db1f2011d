"""A long sequence is calibrated from a sixteenth of its keys, which spares a pass over them.

Any calibration gives right logits, and promotion bounds their error. V's scale gets room for what
the sample may have missed. If a value still overflows, its sequence's queries are promoted, so
only a call that can promote takes a sample.
"""

import triton
import triton.language as tl

from ..device.numbers import TINY, finite

STEP = tl.constexpr(16)
FEWEST_KEYS = tl.constexpr(2048)
_ROOM, _ROOM_OVER_USUAL = tl.constexpr(2.0), tl.constexpr(32.0)


@triton.jit
def is_sampled(length: tl.tensor) -> tl.tensor:
    return length >= FEWEST_KEYS


@triton.jit
def sampled_rows(places: tl.tensor) -> tl.tensor:
    """One in each run of STEP, from row 0 on. Its place drifts, so that no period is missed."""
    return places * STEP + (places + places // STEP) % STEP


@triton.jit
def range_log(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Of a chunk. Their mean gives the usual range, which a few outliers hardly move."""
    return tl.log2(tl.maximum(finite(0.5 * high - 0.5 * low), TINY))


@triton.jit
def with_room(sampled_range: tl.tensor, mean_range_log: tl.tensor) -> tl.tensor:
    """Little beyond an outlier, because FP8 would then lose the usual values."""
    roomy = tl.maximum(sampled_range * _ROOM, tl.exp2(mean_range_log) * _ROOM_OVER_USUAL)
    return tl.maximum(tl.minimum(roomy, 3e38), sampled_range)
