"""The calibration table, which says how each channel of one sequence of one KV head is quantised.

It has `CALIBRATION_ROWS` rows of `Format.width` floats. The kernels multiply Q by the gain, and
store `(K - centre) / gain` and `(V - centre) / scale`. This file also has the rules for calibrating
from a sample.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import TINY, finite_or_zero

# One row is spare: with 7, the sparse loops on RDNA4 come out longer.
CALIBRATION_ROWS = tl.constexpr(8)
K_CENTRE, GAIN, V_CENTRE, V_SCALE = map(tl.constexpr, range(4))
K_FACTOR, V_FACTOR = tl.constexpr(4), tl.constexpr(5)  # 1 / gain and 1 / scale
OVERFLOW = tl.constexpr(6)  # its first entry is NaN if a value overflowed its scale, else 0


@triton.jit
def calibration_of(ptr: tl.tensor, index: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    """Point at one table. `index` counts through the sequences of each KV head of the pass."""
    return ptr + index.to(tl.int64) * (CALIBRATION_ROWS * FMT.width)


@triton.jit
def load_calibration(
    ptr: tl.tensor, row: tl.constexpr, channels: tl.tensor, FMT: tl.constexpr
) -> tl.tensor:
    return tl.load(ptr + row * FMT.width + channels)


@triton.jit
def usual_size(sizes: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Return the geometric mean over the channels, which a few outliers hardly move."""
    logs = tl.log2(tl.maximum(finite_or_zero(sizes), TINY))
    return tl.exp2(tl.sum(tl.where(tl.arange(0, sizes.shape[0]) < dim, logs, 0.0), 0) / dim)


@triton.jit
def trusted_size(q_size: tl.tensor, q_usual: tl.tensor, k_share: tl.tensor) -> tl.tensor:
    """Put a floor under a channel's sampled size in Q; torch.py, beside this file, says why.

    `k_share` is K's usual size divided by this channel's.
    """
    return tl.maximum(q_size, q_usual * tl.minimum(tl.maximum(k_share, 1 / 64), 1.0))


# A long sequence is calibrated from a sixteenth of its keys, which spares a pass over them.
#
# Any calibration gives right logits, and promotion bounds their error. V's scale gets room for what
# the sample may have missed. If a value still overflows, its sequence's queries are promoted, so
# only a call that can promote takes a sample.

STEP = tl.constexpr(16)
FEWEST_KEYS = tl.constexpr(2048)
_HEADROOM, _HEADROOM_OVER_USUAL = tl.constexpr(2.0), tl.constexpr(32.0)


@triton.jit
def is_sampled(length: tl.tensor) -> tl.tensor:
    return length >= FEWEST_KEYS


@triton.jit
def sampled_rows(positions: tl.tensor) -> tl.tensor:
    """Return one row in each run of STEP. Its offset drifts, so that no period is missed."""
    return positions * STEP + (positions + positions // STEP) % STEP


@triton.jit
def range_log(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return log2 of half a chunk's range. Its mean over chunks is hardly moved by outliers."""
    return tl.log2(tl.maximum(finite_or_zero(0.5 * high - 0.5 * low), TINY))


@triton.jit
def with_headroom(sampled_range: tl.tensor, mean_range_log: tl.tensor) -> tl.tensor:
    """Widen V's sampled range, but little past an outlier: FP8 would lose the usual values."""
    roomy = tl.maximum(sampled_range * _HEADROOM, tl.exp2(mean_range_log) * _HEADROOM_OVER_USUAL)
    return tl.maximum(tl.minimum(roomy, 3e38), sampled_range)
