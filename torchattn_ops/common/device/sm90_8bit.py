"""The softmax and the PV wgmma for 8-bit weights on Hopper, with little work for the vector units.

An FP8 byte is nearly a linear function of its value's logarithm, so a weight's byte is taken
straight from its logit, with no exponential. The row sums come from a wgmma against a tile of ones.

An INT8 weight w runs from 0 to 254, but wgmma's operands are signed. So one wgmma takes `127 - w`
and a second takes -127, and the accumulator and the row sums both come out negated.
"""

import math

from torchattn_ops.common.device.numbers import to_operand_order
from torchattn_ops.common.device.sm90 import Pipeline, as_column, mma_layout, split_by_thread
from torchattn_ops.common.device.softmax import (
    MAX_DEPTH,
    Scores,
    Softmax,
    capped,
    exp2_coefficients,
)
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper

# The FP8 byte of a tile's largest weight. A byte's value is up to 6% above 2^(byte / 8 - 7), and 4%
# on average. This one's is also 4% above, so the largest weight gains nothing on the others. Eight
# bytes higher, the rounding of a huge logit could reach the byte of NaN.
_MAX_BYTE, _MAX_FP8_WEIGHT = gl.constexpr(118), gl.constexpr(224)
_MAX_INT8_LOG = gl.constexpr(math.log2(254))
_FP8_ONE = gl.constexpr(0x38)
# Times 2^-24, a byte is a subnormal fp16. Converting to fp16 rounds it, and clamps it at zero.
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
def make_ones(pipe: Pipeline) -> gl.tensor:
    """Return a shared-memory tile of ones, which stands in for V to compute the row sums."""
    dtype: gl.constexpr = pipe.v.dtype
    # Written as bytes: ptxas 12.8 converts a constant to FP8 wrongly.
    one: gl.constexpr = _FP8_ONE if dtype.is_fp8() else 1
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ones = gl.full([8, pipe.v.shape[2]], one, gl.int8, layout).to(dtype, bitcast=True)
    ones = gl.allocate_shared_memory(dtype, ones.shape, pipe.v_desc.layout, ones)
    hopper.fence_async_shared()
    barrier()
    return ones


@gluon.jit
def init_acc_chunks(FMT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Return a zero accumulator, as a tuple of one or two chunks of at most WIDTH channels.

    There are no registers for a wider wgmma's result beside the accumulator.
    """
    width: gl.constexpr = WIDTH if FMT.block_dv > WIDTH else FMT.block_dv
    chunk = gl.zeros([64, width], gl.float32, mma_layout(width))
    return (chunk, chunk) if FMT.block_dv > WIDTH else (chunk,)


@gluon.jit
def materialise(chunk: gl.tensor) -> gl.tensor:
    """Force a chunk to be computed here, which frees the registers of the wgmma added to it."""
    return gl.inline_asm_elementwise("", "=f,0", [chunk], gl.float32, False, 1)


@gluon.jit
def init_row_sums() -> gl.tensor:
    """Return zero row sums, as a [64, 8] wgmma result whose columns are all equal."""
    return gl.zeros([64, 8], gl.float32, mma_layout(8))


@gluon.jit
def _bytes(subnormals: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Pack weights that are scaled by 2^-24 into the 8-bit A operand of the PV wgmma."""
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(8), 4)
    ordered = gl.convert_layout(to_operand_order(subnormals), layout, assert_trivial=True)
    p = gl.inline_asm_elementwise(_FOUR_BYTES, "=r,r,r,r,r", [ordered], gl.int8, True, 4)
    if not dtype.is_fp8():
        p = gl.inline_asm_elementwise("xor.b32 $0, $1, 0x7f7f7f7f;", "=r,r", [p], gl.int8, True, 4)
    return p.to(dtype, bitcast=True)


@gluon.jit
def softmax_step_8bit(softmax: Softmax, scores: Scores, dtype: gl.constexpr) -> gl.tuple:
    """Return a tile's 8-bit weights P, and the new `Softmax` with its `row_sum` unchanged."""
    if dtype.is_fp8():
        slope, shift, after = exp2_coefficients(softmax, scores, True, _MAX_BYTE / 8)
        slope, shift = slope * _BYTE_PER_LOG, shift * _BYTE_PER_LOG
        subnormals = gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None])
    else:
        offset: gl.constexpr = _MAX_INT8_LOG + _SUBNORMAL_LOG
        coefficients = exp2_coefficients(softmax, scores, True, offset)
        slope, shift, after = capped(coefficients, scores, offset)
        # An integer weight cannot hold a NaN, so the reference carries it.
        reference = gl.where(shift == shift, after.reference, shift)
        after = Softmax(row_sum=after.row_sum, reference=reference, row_max=after.row_max)
        subnormals = gl.exp2(gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None]))
    return _bytes(subnormals, dtype), after


@gluon.jit
def _thread_maxima(scores: Scores) -> gl.tensor:
    """Return [64, 4]: the highest logit that each of a row's four threads holds."""
    maxima = gl.max(split_by_thread(scores.raw), 2)
    return maxima.to(gl.float32) * as_column(scores.scale, maxima) - scores.penalty


@gluon.jit
def softmax_step_8bit_pair(softmax: Softmax, first: Scores, second: Scores) -> gl.tuple:
    """`softmax_step_8bit` in FP8 for two tiles with one reference. Returns both tiles' P."""
    max_score = gl.max(gl.maximum(_thread_maxima(first), _thread_maxima(second)), 1)
    max_score = gl.convert_layout(max_score, softmax.row_max.type.layout, assert_trivial=True)
    row_max = gl.maximum(softmax.row_max, max_score)
    reference = gl.maximum(max_score, row_max - MAX_DEPTH)
    # Huge logits are scaled down, or the reference would no longer cancel; see `_tile_max`.
    gain = gl.minimum(gl.rsqrt(gl.abs(reference)) * 2.0**9, 1.0)
    gain = gain * gain * _BYTE_PER_LOG
    shift = gl.fma(-reference, gain, _MAX_BYTE / 8 * _BYTE_PER_LOG)[:, None]
    p = gl.fma(first.raw.to(gl.float32), (first.scale * gain)[:, None], shift - first.penalty)
    other_p = gl.fma(
        second.raw.to(gl.float32), (second.scale * gain)[:, None], shift - second.penalty
    )
    after = Softmax(row_sum=softmax.row_sum, reference=reference, row_max=row_max)
    return _bytes(p, gl.float8e4nv), _bytes(other_p, gl.float8e4nv), after


@gluon.jit
def issue_wgmma(p: gl.tensor, stored: gl.tensor, onto: gl.tensor = None) -> gl.tensor:
    """Issue the asynchronous wgmma `onto + p @ stored.T`, where `stored` is [channels, keys].

    An iteration's wgmmas start from zero, because FP8 tensor cores keep only about 14 bits of a
    sum.
    """
    channels: gl.constexpr = stored.shape[0]
    layout: gl.constexpr = mma_layout(channels)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
    use_acc: gl.constexpr = onto is not None
    dtype: gl.constexpr = gl.float32 if p.dtype.is_fp8() else gl.int32
    acc = onto if use_acc else gl.zeros([64, channels], dtype, layout)
    return hopper.warpgroup_mma(p, stored.permute((1, 0)), acc, use_acc=use_acc, is_async=True)


@gluon.jit
def issue_pv(p: gl.tensor, stored: gl.tensor) -> gl.tensor:
    """Issue P @ V, which is one wgmma for FP8 weights and two for INT8."""
    pending = issue_wgmma(p, stored)
    if not p.dtype.is_fp8():
        pending = issue_wgmma(gl.full_like(p, -127), stored, pending)
    return pending


@gluon.jit
def issue_row_sum(p: gl.tensor, ones: gl.tensor) -> gl.tensor:
    """Issue P @ ones. For INT8, the second wgmma of `issue_pv` is a constant here."""
    if p.dtype.is_fp8():
        pending = issue_wgmma(p, ones)
    else:
        pending = issue_wgmma(p, ones, gl.full([64, 8], -127 * p.shape[1], gl.int32, mma_layout(8)))
    return pending


@gluon.jit
def rescale_add(sums: gl.tensor, rescale: gl.tensor, added: gl.tensor) -> gl.tensor:
    """Return `sums * rescale + added`, with one factor for each row."""
    return gl.fma(sums, as_column(rescale, sums), added.to(gl.float32))


@gluon.jit
def reduce_row_sums(row_sums: gl.tensor, softmax: Softmax) -> gl.tensor:
    """Reduce the [64, 8] row sums to one for each row."""
    row_sum = gl.sum(row_sums, 1) * (1 / 8)
    return gl.convert_layout(row_sum, softmax.row_sum.type.layout, assert_trivial=True)


@gluon.jit
def with_row_sum(softmax: Softmax, row_sum: gl.tensor, FMT: gl.constexpr) -> Softmax:
    """Put the sum of the rounded weights into a `Softmax`, in the units that `softmax_step` has."""
    largest: gl.constexpr = _MAX_FP8_WEIGHT if FMT.narrow_accumulator else -254
    return Softmax(row_sum * (2.0**FMT.p_offset / largest), softmax.reference, softmax.row_max)
