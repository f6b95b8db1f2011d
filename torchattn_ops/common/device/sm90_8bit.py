"""8-bit weights on Hopper, with little work for the vector units.

An FP8 byte is nearly a linear function of its value's logarithm, so a weight's byte is taken
straight from its logit, with no exponential. The matrix units then add up the weights.

An INT8 weight w runs from 0 to 254, but the dots are signed. So they take `127 - w`, and then -127,
and the sums and their totals both come out negated.
"""

import math

from torchattn_ops.common.device.numbers import to_operand_order
from torchattn_ops.common.device.sm90 import Ring, by_row, by_thread, mma_layout
from torchattn_ops.common.device.softmax import DEEPEST, Scores, Softmax, capped, weight_logs
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper

# The byte of the largest weight. Bytes are up to 6% above 2^(byte / 8 - 7) and 4% on average, and
# so is this one: the largest weight gains nothing on the others. Eight bytes higher, the rounding
# of a huge logit could reach the NaN.
_TOP_BYTE = gl.constexpr(118)
_TOP_INT8_LOG = gl.constexpr(math.log2(254))
_FP8_ONE = gl.constexpr(0x38)
# Times 2^-24, a byte is a subnormal fp16. Converting to that rounds it, and clamps it at zero.
_SUBNORMAL_LOG = gl.constexpr(-24)
_BYTE_PER_LOG = gl.constexpr(8 * 2.0**_SUBNORMAL_LOG.value)
_FOUR_BYTES = gl.constexpr(
    """{
    .reg .b32 low, high;
    cvt.rn.relu.f16x2.f32 low, $2, $1;
    cvt.rn.relu.f16x2.f32 high, $4, $3;
    prmt.b32 $0, low, high, 0x6420;
    }"""
)


@gluon.jit
def make_ones(ring: Ring) -> gl.tensor:
    """A tile of values that are all one, in shared memory."""
    dtype: gl.constexpr = ring.v.dtype
    # Written as bytes: ptxas 12.8 converts a constant to FP8 wrongly.
    one: gl.constexpr = _FP8_ONE if dtype.is_fp8() else 1
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ones = gl.full([8, ring.v.shape[2]], one, gl.int8, layout).to(dtype, bitcast=True)
    ones = gl.allocate_shared_memory(dtype, ones.shape, ring.v_desc.layout, ones)
    hopper.fence_async_shared()
    barrier()
    return ones


@gluon.jit
def no_pieces(FORM: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """The accumulator, in two pieces if a dot of more than WIDTH channels has no room beside it."""
    width: gl.constexpr = WIDTH if FORM.pad_v > WIDTH else FORM.pad_v
    piece = gl.zeros([64, width], gl.float32, mma_layout(width))
    return (piece, piece) if FORM.pad_v > WIDTH else (piece,)


@gluon.jit
def worked_out(piece: gl.tensor) -> gl.tensor:
    """Before what follows, which frees the registers of the dot that was added to it."""
    return gl.inline_asm_elementwise("", "=f,0", [piece], gl.float32, False, 1)


@gluon.jit
def no_totals() -> gl.tensor:
    """Each of the columns is the sum of a row's weights."""
    return gl.zeros([64, 8], gl.float32, mma_layout(8))


@gluon.jit
def _bytes(subnormals: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(8), 4)
    ordered = gl.convert_layout(to_operand_order(subnormals), layout, assert_trivial=True)
    p = gl.inline_asm_elementwise(_FOUR_BYTES, "=r,r,r,r,r", [ordered], gl.int8, True, 4)
    if not dtype.is_fp8():
        p = gl.inline_asm_elementwise("xor.b32 $0, $1, 0x7f7f7f7f;", "=r,r", [p], gl.int8, True, 4)
    return p.to(dtype, bitcast=True)


@gluon.jit
def weigh(softmax: Softmax, scores: Scores, dtype: gl.constexpr) -> gl.tuple:
    """A tile's weights, and the state with its total as it was."""
    if dtype.is_fp8():
        slope, shift, after = weight_logs(softmax, scores, True, _TOP_BYTE / 8)
        slope, shift = slope * _BYTE_PER_LOG, shift * _BYTE_PER_LOG
        subnormals = gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None])
    else:
        offset: gl.constexpr = _TOP_INT8_LOG + _SUBNORMAL_LOG
        logs = weight_logs(softmax, scores, True, offset)
        slope, shift, after = capped(logs, scores, offset)
        # An integer cannot hold a NaN, so the reference does.
        reference = gl.where(shift == shift, after.reference, shift)
        after = Softmax(total=after.total, reference=reference, peak=after.peak)
        subnormals = gl.exp2(gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None]))
    return _bytes(subnormals, dtype), after


@gluon.jit
def _thread_tops(scores: Scores) -> gl.tensor:
    tops = gl.max(by_thread(scores.raw), 2)
    return tops.to(gl.float32) * by_row(scores.scale, tops)


@gluon.jit
def weigh_pair(softmax: Softmax, first: Scores, second: Scores) -> gl.tuple:
    """`weigh` in FP8, for two tiles that get one reference."""
    top = gl.max(gl.maximum(_thread_tops(first), _thread_tops(second)), 1)
    top = gl.convert_layout(top, softmax.peak.type.layout, assert_trivial=True)
    peak = gl.maximum(softmax.peak, top)
    reference = gl.maximum(top, peak - DEEPEST)
    # Logits are scaled down as far as the reference would no longer cancel; see `_tile_top`.
    gain = gl.minimum(gl.rsqrt(gl.abs(reference)) * 2.0**9, 1.0)
    gain = gain * gain * _BYTE_PER_LOG
    shift = gl.fma(-reference, gain, _TOP_BYTE / 8 * _BYTE_PER_LOG)[:, None]
    p = gl.fma(first.raw.to(gl.float32), (first.scale * gain)[:, None], shift)
    other_p = gl.fma(second.raw.to(gl.float32), (second.scale * gain)[:, None], shift)
    after = Softmax(total=softmax.total, reference=reference, peak=peak)
    return _bytes(p, gl.float8e4nv), _bytes(other_p, gl.float8e4nv), after


@gluon.jit
def start_dot(p: gl.tensor, stored: gl.tensor, onto: gl.tensor = None) -> gl.tensor:
    """With values as they are stored, [channels, keys].

    A trip's dots start from zero: the matrix units keep only about 14 bits of a sum in FP8.
    """
    channels: gl.constexpr = stored.shape[0]
    layout: gl.constexpr = mma_layout(channels)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
    use_acc: gl.constexpr = onto is not None
    dtype: gl.constexpr = gl.float32 if p.dtype.is_fp8() else gl.int32
    acc = onto if use_acc else gl.zeros([64, channels], dtype, layout)
    return hopper.warpgroup_mma(p, stored.permute((1, 0)), acc, use_acc=use_acc, is_async=True)


@gluon.jit
def start_product(p: gl.tensor, stored: gl.tensor) -> gl.tensor:
    """`start_dot`, for weights in either type."""
    pending = start_dot(p, stored)
    if not p.dtype.is_fp8():
        pending = start_dot(gl.full_like(p, -127), stored, pending)
    return pending


@gluon.jit
def start_sum(p: gl.tensor, ones: gl.tensor) -> gl.tensor:
    """As `start_product`, whose second dot is a constant here."""
    if p.dtype.is_fp8():
        pending = start_dot(p, ones)
    else:
        pending = start_dot(p, ones, gl.full([64, 8], -127 * p.shape[1], gl.int32, mma_layout(8)))
    return pending


@gluon.jit
def decayed(sums: gl.tensor, decay: gl.tensor, added: gl.tensor) -> gl.tensor:
    return gl.fma(sums, by_row(decay, sums), added.to(gl.float32))


@gluon.jit
def row_totals(totals: gl.tensor, softmax: Softmax) -> gl.tensor:
    total = gl.sum(totals, 1) * (1 / 8)
    return gl.convert_layout(total, softmax.total.type.layout, assert_trivial=True)
