"""The table that says how one sequence of one KV head is quantised, channel by channel.

It has `CALIBRATION_ROWS` rows of `Format.width` floats. The kernels multiply Q by the gain, and
store `(K - centre) / gain` and `(V - centre) / scale`.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import TINY, finite

# One row is spare: with 7, the sparse loops on RDNA4 come out longer.
CALIBRATION_ROWS = tl.constexpr(8)
K_CENTRE, GAIN, V_CENTRE, V_SCALE = map(tl.constexpr, range(4))
K_FACTOR, V_FACTOR = tl.constexpr(4), tl.constexpr(5)  # one over the gain, and over the scale
OVERFLOW = tl.constexpr(6)  # its first entry is NaN if a value was too large for its scale, else 0


@triton.jit
def calibration_of(ptr: tl.tensor, index: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`index` counts through the sequences of each KV head of the pass."""
    return ptr + index.to(tl.int64) * (CALIBRATION_ROWS * FORM.width)


@triton.jit
def load_calibration(
    ptr: tl.tensor, row: tl.constexpr, channels: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    return tl.load(ptr + row * FORM.width + channels)


@triton.jit
def usual_size(sizes: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """The geometric mean over the channels, which a few outliers hardly move."""
    logs = tl.log2(tl.maximum(finite(sizes), TINY))
    return tl.exp2(tl.sum(tl.where(tl.arange(0, sizes.shape[0]) < dim, logs, 0.0), 0) / dim)


@triton.jit
def trusted_size(q_size: tl.tensor, q_usual: tl.tensor, k_share: tl.tensor) -> tl.tensor:
    """As in backends/torch/quantise.py. `k_share` is K's usual size over the channel's."""
    return tl.maximum(q_size, q_usual * tl.minimum(tl.maximum(k_share, 1 / 64), 1.0))


# A long sequence is calibrated from a sixteenth of its keys, which spares a pass over them.
#
# Any calibration gives right logits, and promotion bounds their error. V's scale gets room for what
# the sample may have missed. If a value still overflows, its sequence's queries are promoted, so
# only a call that can promote takes a sample.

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
