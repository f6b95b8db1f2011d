"""Weights and values in INT8: a tile's weights become 0 to 127, and its product is added in fp32.

A float near LIFT has the nearest integer in its low bits, so adding LIFT rounds a weight.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import TINY, to_operand_order
from torchattn_ops.common.device.rdna import in_pairs, low_bytes, pinned, scale_in_pairs
from torchattn_ops.common.device.softmax import (
    LIFT,
    LIFT_BITS,
    Scores,
    Softmax,
    as_float,
    capped,
    weigh_by,
    weight_logs,
)


@triton.jit
def _add_product(
    acc: tl.tensor,
    decay: tl.tensor,
    lifted: tl.tensor,
    v: tl.tensor,
    step: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """`acc * decay + (lifted - LIFT) @ v * step`. Without a step, it is 1."""
    p = low_bytes(lifted) if FORM.rdna else lifted.to(tl.int32, bitcast=True).to(tl.int8)
    if FORM.operand_order:
        p = to_operand_order(p)
    if FORM.rdna:  # so arranged, all three operations issue in pairs, and no register is copied
        acc = pinned(scale_in_pairs(acc, decay))
        start = tl.full(acc.shape, LIFT_BITS, tl.int32)
        added = as_float(tl.dot(p, v, start, out_dtype=tl.int32).to(tl.uint32, bitcast=True))
        steps = in_pairs(tl.full(decay.shape, 1.0, tl.float32) if step is None else step, acc)
        acc = tl.fma(added, steps, acc)
    else:
        added = tl.dot(p, v, out_dtype=tl.int32).to(tl.float32)
        acc = tl.fma(acc, decay[:, None], added if step is None else added * step[:, None])
    return acc


@triton.jit
def _rounded_sum(lifted: tl.tensor, scores: Scores, shift: tl.tensor) -> tl.tensor:
    """Each row's sum of rounded weights; NaN if one of them is."""
    if scores.raw.dtype.is_int():  # then a NaN is in the scale, and so in the shift
        lifts: tl.constexpr = lifted.shape[1] * LIFT_BITS % 2**32
        total = tl.sum(lifted.to(tl.uint32, bitcast=True), 1) - tl.full([1], lifts, tl.uint32)
        total = tl.where(shift == shift, total.to(tl.float32), shift)
    else:
        total = tl.sum(lifted - LIFT, 1)
    return total


@triton.jit
def weigh_int8(softmax: Softmax, scores: Scores, FORM: tl.constexpr) -> tl.tuple:
    """As `weigh`, and no weight rounds to more than 127. Fourth comes the shift."""
    logs = capped(weight_logs(softmax, scores, True, FORM.p_offset), scores, FORM.p_offset)
    weights, decay, softmax = weigh_by(softmax, scores, logs, 16 if FORM.rdna else 0)
    return weights, decay, softmax, logs[1]


@triton.jit
def accumulate_int8(
    acc: tl.tensor, softmax: Softmax, scores: Scores, v: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The total is that of the rounded weights."""
    weights, decay, after, shift = weigh_int8(softmax, scores, FORM)
    lifted = weights + LIFT
    total = softmax.total * decay + _rounded_sum(lifted, scores, shift)
    if FORM.rdna:
        total = pinned(total)
    acc = _add_product(acc, decay, lifted, v, None, FORM)
    return acc, Softmax(total=total, reference=after.reference, peak=after.peak)


@triton.jit
def accumulate_scaled_int8(
    acc: tl.tensor,
    softmax: Softmax,
    scores: Scores,
    v: tl.tensor,
    v_scales: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """For values with a scale for each key, which goes into its weight before that is rounded.

    A key with a small value can then round to nothing whatever its weight, so the total is that of
    the weights as they were.
    """
    logs = weight_logs(softmax, scores, True, FORM.p_offset)
    weights, decay, softmax = weigh_by(softmax, scores, logs, 16 if FORM.rdna else 0)
    weights *= v_scales[None, :]
    step = (tl.max(weights, 1) + TINY) * (1 / 127)
    lifted = tl.fma(weights, in_pairs(1 / step, weights) if FORM.rdna else 1 / step[:, None], LIFT)
    return _add_product(acc, decay, lifted, v, step, FORM), softmax
