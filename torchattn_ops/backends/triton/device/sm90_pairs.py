"""Two FP8 tiles in one trip on Hopper, with little work for the vector units.

An FP8 byte is nearly a linear function of its value's logarithm, so a weight's byte is taken
straight from its logit, with no exponential. The matrix units then add up the weights.
"""

from typing import NamedTuple

from ...._compat.gluon import barrier, gl, gluon, hopper
from .numbers import to_operand_order
from .sm90 import Ring, mma_layout, plain_layout, values
from .softmax import Scores, Softmax, weight_logs

# The byte of the largest weight, and its value. Bytes are up to 6% above 2^(byte / 8 - 7) and 4%
# on average, and so is this one: the largest weight gains nothing on the others.
_TOP_BYTE = gl.constexpr(126)
_TOP_WEIGHT = gl.constexpr(448.0)
_ONE = gl.constexpr(0x38)
# Times 2^-24, a byte is a subnormal fp16. Converting to that rounds it, and clamps it at zero.
_BYTE_PER_LOG = gl.constexpr(8 * 2.0**-24)
_FOUR_BYTES = gl.constexpr(
    """{
    .reg .b32 low, high;
    cvt.rn.relu.f16x2.f32 low, $2, $1;
    cvt.rn.relu.f16x2.f32 high, $4, $3;
    prmt.b32 $0, low, high, 0x6420;
    }"""
)


class Sums(NamedTuple):
    """What a loop over pairs carries, beside the softmax's reference and peak."""

    acc: gl.tensor
    totals: gl.tensor  # [rows, 8]; each column is the sum of the weights


@gluon.jit
def start(acc: gl.tensor, ring: Ring) -> gl.tuple:
    """The sums for an empty accumulator, and a tile of values that are all one."""
    warps: gl.constexpr = gl.num_warps()
    # Written as bytes: ptxas 12.8 converts a constant to FP8 wrongly.
    ones = gl.full([8, ring.v.shape[2]], _ONE, gl.int8, plain_layout(warps))
    ones = ones.to(ring.v.dtype, bitcast=True)
    ones = gl.allocate_shared_memory(ones.dtype, ones.shape, ring.v_desc.layout, ones)
    hopper.fence_async_shared()
    barrier()
    totals = gl.zeros([16 * warps, 8], gl.float32, mma_layout(warps, 8))
    return Sums(acc=acc, totals=totals), ones.permute((1, 0))


@gluon.jit
def _weights(softmax: Softmax, scores: Scores, beside: Scores, layout: gl.constexpr) -> gl.tuple:
    slope, shift, after = weight_logs(softmax, scores, True, _TOP_BYTE / 8, beside)
    slope, shift = slope * _BYTE_PER_LOG, shift * _BYTE_PER_LOG
    scaled = to_operand_order(gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None]))
    scaled = gl.convert_layout(scaled, gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
    p = gl.inline_asm_elementwise(_FOUR_BYTES, "=r,r,r,r,r", [scaled], gl.int8, True, 4)
    return p.to(gl.float8e4nv, bitcast=True), after


@gluon.jit
def _dots(
    p: gl.tensor, v: gl.tensor, next_p: gl.tensor, next_v: gl.tensor, like: gl.tensor
) -> gl.tensor:
    """From zero, as the matrix units keep only about 14 bits of a sum."""
    operand: gl.constexpr = gl.DotOperandLayout(0, like.type.layout, 4)
    p = gl.convert_layout(p, operand, assert_trivial=True)
    next_p = gl.convert_layout(next_p, operand, assert_trivial=True)
    added = hopper.warpgroup_mma(p, v, gl.zeros_like(like), use_acc=False, is_async=True)
    added = hopper.warpgroup_mma(next_p, next_v, added, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[added])


@gluon.jit
def _decayed(sums: gl.tensor, decay: gl.tensor, added: gl.tensor) -> gl.tensor:
    decay = gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
    return gl.fma(sums, decay[:, None], added)


@gluon.jit
def accumulate(
    sums: Sums,
    softmax: Softmax,
    first: Scores,
    second: Scores,
    ring: Ring,
    ones: gl.tensor,
    trip: gl.tensor,
) -> gl.tuple:
    """Add this trip's tile and the next one's."""
    layout: gl.constexpr = sums.acc.type.layout
    p, after = _weights(softmax, first, second, layout)
    next_p, _ = _weights(softmax, second, first, layout)
    decay = gl.exp2(softmax.reference - after.reference)
    totals = _decayed(sums.totals, decay, _dots(p, ones, next_p, ones, sums.totals))
    added = _dots(p, values(ring, trip), next_p, values(ring, trip + 1), sums.acc)
    barrier()  # every warp is done with these stages before the next trip refills them
    return Sums(acc=_decayed(sums.acc, decay, added), totals=totals), after


@gluon.jit
def finish(sums: Sums, softmax: Softmax, FORM: gl.constexpr) -> gl.tuple:
    """The accumulator and the softmax, as a loop over single tiles would have them."""
    gain: gl.constexpr = 2.0**FORM.p_offset / _TOP_WEIGHT
    total = gl.sum(sums.totals, 1) * (gain / 8)
    total = gl.convert_layout(total, softmax.total.type.layout, assert_trivial=True)
    return sums.acc * gain, Softmax(total=total, reference=softmax.reference, peak=softmax.peak)
