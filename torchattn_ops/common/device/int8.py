"""The PV product in INT8: a tile's weights are rounded to 0..127, and accumulated in fp32.

A float near MAGIC has the nearest integer in its low bits, so adding MAGIC rounds a weight.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import TINY, to_operand_order
from torchattn_ops.common.device.rdna import in_pairs, low_bytes, materialise, scale_in_pairs
from torchattn_ops.common.device.softmax import (
    MAGIC,
    MAGIC_BITS,
    Scores,
    Softmax,
    as_float,
    capped,
    exp2_coefficients,
    softmax_step_with,
)


@triton.jit
def _add_product(
    acc: tl.tensor,
    rescale: tl.tensor,
    biased: tl.tensor,
    v: tl.tensor,
    step: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tensor:
    """Return `acc * rescale + (biased - MAGIC) @ v * step`. A `step` of None means 1."""
    p = low_bytes(biased) if FMT.rdna else biased.to(tl.int32, bitcast=True).to(tl.int8)
    if FMT.operand_order:
        p = to_operand_order(p)
    if FMT.rdna:  # in this order all three operations dual-issue, and no register is copied
        acc = materialise(scale_in_pairs(acc, rescale))
        start = tl.full(acc.shape, MAGIC_BITS, tl.int32)
        added = as_float(tl.dot(p, v, start, out_dtype=tl.int32).to(tl.uint32, bitcast=True))
        steps = in_pairs(tl.full(rescale.shape, 1.0, tl.float32) if step is None else step, acc)
        acc = tl.fma(added, steps, acc)
    else:
        added = tl.dot(p, v, out_dtype=tl.int32).to(tl.float32)
        acc = tl.fma(acc, rescale[:, None], added if step is None else added * step[:, None])
    return acc


@triton.jit
def _rounded_sum(biased: tl.tensor, scores: Scores, shift: tl.tensor) -> tl.tensor:
    """Return each row's sum of rounded weights, which is NaN if any of them is."""
    if scores.raw.dtype.is_int():  # then a NaN is in the scale, and so in the shift
        magic_sum: tl.constexpr = biased.shape[1] * MAGIC_BITS % 2**32
        row_sum = tl.sum(biased.to(tl.uint32, bitcast=True), 1) - tl.full([1], magic_sum, tl.uint32)
        row_sum = tl.where(shift == shift, row_sum.to(tl.float32), shift)
    else:
        row_sum = tl.sum(biased - MAGIC, 1)
    return row_sum


@triton.jit
def softmax_step_int8(softmax: Softmax, scores: Scores, FMT: tl.constexpr) -> tl.tuple:
    """`softmax_step`, with no weight that rounds above 127. Also returns the exp2's shift."""
    coefficients = capped(
        exp2_coefficients(softmax, scores, True, FMT.p_offset), scores, FMT.p_offset
    )
    weights, rescale, softmax = softmax_step_with(
        softmax, scores, coefficients, 16 if FMT.rdna else 0
    )
    return weights, rescale, softmax, coefficients[1]


@triton.jit
def accumulate_int8(
    acc: tl.tensor, softmax: Softmax, scores: Scores, v: tl.tensor, FMT: tl.constexpr
) -> tl.tuple:
    """Accumulate a tile of INT8 values. `row_sum` adds up the rounded weights."""
    weights, rescale, after, shift = softmax_step_int8(softmax, scores, FMT)
    biased = weights + MAGIC
    row_sum = softmax.row_sum * rescale + _rounded_sum(biased, scores, shift)
    if FMT.rdna:
        row_sum = materialise(row_sum)
    acc = _add_product(acc, rescale, biased, v, None, FMT)
    return acc, Softmax(row_sum=row_sum, reference=after.reference, row_max=after.row_max)


@triton.jit
def accumulate_scaled_int8(
    acc: tl.tensor,
    softmax: Softmax,
    scores: Scores,
    v: tl.tensor,
    v_scales: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tuple:
    """Accumulate INT8 values that have a scale for each key.

    The scale goes into the key's weight before that is rounded. A key with a small value can then
    round to zero whatever its weight, so `row_sum` adds up the unscaled, unrounded weights.
    """
    coefficients = exp2_coefficients(softmax, scores, True, FMT.p_offset)
    weights, rescale, softmax = softmax_step_with(
        softmax, scores, coefficients, 8 if FMT.rdna else 0
    )
    if FMT.rdna:  # in this order, and in runs of 8, the most additions dual-issue
        softmax = Softmax(materialise(softmax.row_sum), softmax.reference, softmax.row_max)
    weights *= v_scales[None, :]
    step = (tl.max(weights, 1) + TINY) * (1 / 127)
    biased = tl.fma(weights, in_pairs(1 / step, weights) if FMT.rdna else 1 / step[:, None], MAGIC)
    return _add_product(acc, rescale, biased, v, step, FMT), softmax
