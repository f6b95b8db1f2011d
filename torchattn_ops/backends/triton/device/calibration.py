"""The table that says how one sequence of one KV head is quantised, channel by channel.

It has `CALIBRATION_ROWS` rows of `Format.width` floats. The kernels multiply Q by the gain, and
store `(K - centre) / gain` and `(V - centre) / scale`.
"""

import triton
import triton.language as tl

CALIBRATION_ROWS = tl.constexpr(4)
K_CENTRE, GAIN, V_CENTRE, V_SCALE = map(tl.constexpr, range(4))


@triton.jit
def calibration_of(ptr: tl.tensor, index: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`index` counts through the sequences of each KV head of the pass."""
    return ptr + index.to(tl.int64) * (CALIBRATION_ROWS * FORM.width)


@triton.jit
def load_calibration(
    ptr: tl.tensor, row: tl.constexpr, channels: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    return tl.load(ptr + row * FORM.width + channels)
