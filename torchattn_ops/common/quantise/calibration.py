"""The calibration table, which says how each channel of one sequence of one KV head is quantised.

It has `CALIBRATION_ROWS` rows of `Format.width` floats. The kernels use `rotate(Q * gain)`, and
store `rotate((K - centre) / gain)` and `(V - centre) / scale`.

The table comes from a sample. Any centre and gain leave the logits the same, and every tile is
checked as it is rounded. So a poor sample costs promoted tiles, and never a wrong result.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import TINY, finite_or_zero
from torchattn_ops.common.formats import CENTRING_SLACK, DOMINANT_SHARE

# One row is spare: with 7, the sparse loops on RDNA4 come out longer.
CALIBRATION_ROWS = tl.constexpr(8)
K_CENTRE, GAIN, V_CENTRE, V_SCALE = map(tl.constexpr, range(4))
K_FACTOR = tl.constexpr(4)  # 1 / (gain * ROTATED)
V_FACTOR = tl.constexpr(5)  # 1 / scale
# A row of V fits if its L1 norm is well above the sum of this row. Infinity promotes every tile.
V_LEAST = tl.constexpr(6)

_CENTRING_SLACK, _DOMINANT_SHARE = tl.constexpr(CENTRING_SLACK), tl.constexpr(DOMINANT_SHARE)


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
def rows_fit(v: tl.tensor, centred: tl.tensor, unit: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Return for each row of V that it is not far smaller than `least`, nor than its centre.

    `centred * unit` is V less its centre. A row that is not finite does not fit.
    """
    margins = tl.fma(tl.abs(centred), (unit * (-1 / _CENTRING_SLACK))[None, :], tl.abs(v))
    return tl.sum(margins, 1) >= tl.sum(least, 0)


@triton.jit
def has_dominant_channel(sizes: tl.tensor) -> tl.tensor:
    """Return whether one channel of V has most of the variance, given each channel's size."""
    shares = sizes * (1 / tl.max(sizes, 0))
    return tl.sum(shares * shares, 0) * _DOMINANT_SHARE < 1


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


# From FEWEST_KEYS on, V is measured in one row of every STEP, which spares a pass over it.
STEP = tl.constexpr(16)
FEWEST_KEYS = tl.constexpr(2048)
_LEAST_ROOM, _MOST_ROOM = tl.constexpr(32.0), tl.constexpr(256.0)


@triton.jit
def is_sampled(length: tl.tensor) -> tl.tensor:
    return length >= FEWEST_KEYS


@triton.jit
def sampled_rows(positions: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return one row in each run of `step`. Its offset drifts, so that no period is missed."""
    return positions * step + (positions + positions // STEP) % step


@triton.jit
def range_log(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return log2 of half a chunk's range. Its mean over chunks is hardly moved by outliers."""
    return tl.log2(tl.maximum(finite_or_zero(0.5 * high - 0.5 * low), TINY))


@triton.jit
def float_range(measured: tl.tensor, usual: tl.tensor, sampled: tl.tensor) -> tl.tensor:
    """Choose the range of a channel of V in FP8 or 16 bits, given its chunks' `usual` range.

    It has room for what a sample missed, but does not follow a far outlier: that one's tile is
    promoted, and the other values keep their precision.
    """
    roomy = tl.where(sampled, tl.maximum(2 * measured, _LEAST_ROOM * usual), measured)
    return tl.minimum(roomy, tl.where(usual > 0, tl.minimum(_MOST_ROOM * usual, 3e38), 3e38))
