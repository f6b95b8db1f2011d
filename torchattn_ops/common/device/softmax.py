"""The online softmax of every attention kernel. Logits are in log2 units.

8-bit and fp16 weights have little range, so for them the reference follows each tile's own
maximum, down to 2^-40 of the peak. A long run of small weights then keeps its full precision.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, LOWEST, TINY
from torchattn_ops.common.device.rdna import sum_in_pairs

DEEPEST = tl.constexpr(40.0)  # how far below the peak a reference goes
# An integer dot that starts from the bits of this float ends with those of LIFT plus the score.
LIFT, LIFT_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


class Softmax(NamedTuple):
    """For each row, what a loop over keys carries. A key's weight is 2^(logit - reference)."""

    total: tl.tensor  # the sum of the weights so far
    reference: tl.tensor
    peak: tl.tensor  # the highest logit so far


class Scores(NamedTuple):
    """A tile's logits are `raw * scale`. Keeping them apart spares a multiplication for each."""

    raw: tl.tensor  # floats, int32, or as uint32 the bits of floats that are LIFT too high
    scale: tl.tensor  # one for each row, positive


@triton.jit
def empty_softmax(zeros: tl.tensor) -> Softmax:
    return Softmax(total=zeros, reference=zeros + LOWEST, peak=zeros + LOWEST)


@triton.jit
def _operand(raw: tl.tensor) -> tl.tensor:
    """Raw scores as floats. Lifted ones stay too high, which the softmax's shift makes up for."""
    return raw.to(tl.float32, bitcast=raw.dtype.is_uint32())


@triton.jit
def as_float(raw: tl.tensor) -> tl.tensor:
    return _operand(raw) - LIFT if raw.dtype.is_uint32() else _operand(raw)


@triton.jit
def with_bias(scores: Scores, bias: tl.tensor) -> Scores:
    logits = tl.fma(as_float(scores.raw), scores.scale[:, None], bias)
    return Scores(raw=logits, scale=scores.scale * 0.0 + 1.0)


@triton.jit
def only_where(scores: Scores, visible: tl.tensor) -> Scores:
    raw = tl.where(visible, as_float(scores.raw), float("-inf"))
    return Scores(raw=raw, scale=scores.scale)


@triton.jit
def _tile_top(scores: Scores, fp8: tl.constexpr = False) -> tl.tuple:
    """For each row: its highest score as an `_operand`, that score's logit, and the slope."""
    highest = tl.max(scores.raw, 1)
    top, top_logit = _operand(highest), as_float(highest) * scores.scale
    # A fused multiply-add cancels `top * slope` only up to its rounding error, which overflows
    # the exponential once logits reach 2^30. Logits past 2^20 give one key all the weight
    # whatever the slope, so the slope is capped there. Integer scores stay under 2^22.
    if scores.raw.dtype.is_int():
        slope = tl.minimum(scores.scale, 0.25)
        if fp8 and scores.raw.dtype.is_uint32():
            # With LIFT that error is about one step of the scores. FP8 would round it away from
            # the top weight, but not from the total. A power of two cancels exactly, and at such
            # slopes the rounding of q and k has already moved each weight by more than it does.
            nearest = (slope.to(tl.int32, bitcast=True) + 0x400000) & 0x7F800000
            slope = tl.where(slope > 2.0**-6, nearest.to(tl.float32, bitcast=True), slope)
    else:
        top = tl.maximum(top, -1e37)
        root = tl.rsqrt(tl.abs(top) + TINY) * 1024.0
        slope = tl.minimum(scores.scale, root * root)
    return top, top_logit, slope


@triton.jit
def _above(logit: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """Compared first, or the compiler would fuse the logit's product into the difference."""
    return tl.where(logit == reference, 0.0, logit - reference)


@triton.jit
def weight_logs(
    softmax: Softmax,
    scores: Scores,
    narrow: tl.constexpr,
    offset: tl.constexpr,
    slack: tl.constexpr = None,
    fp8: tl.constexpr = False,
) -> tl.tuple:
    """The log2 of a weight times 2^offset is `raw * slope + shift`. Gives those two.

    Third comes the state, with its total as it was. With `slack`, the reference stays until the
    peak is so far above it.
    """
    top, top_logit, slope = _tile_top(scores, fp8)
    peak = tl.maximum(softmax.peak, top_logit)
    reference = tl.maximum(top_logit, peak - DEEPEST) if narrow else peak
    if slack is not None:
        reference = tl.where(peak > softmax.reference + slack, peak, softmax.reference)
    shift = _above(top_logit, reference) + offset - top * slope
    return slope, shift, Softmax(total=softmax.total, reference=reference, peak=peak)


@triton.jit
def lazy_weight_logs(softmax: Softmax, scores: Scores, FORM: tl.constexpr) -> tl.tuple:
    """As `weight_logs`, but the reference stays while each tile's highest logit is near it."""
    top, top_logit, slope = _tile_top(scores)
    lead, peak = _above(top_logit, softmax.reference), tl.maximum(softmax.peak, top_logit)
    moves = lead > FORM.headroom
    if FORM.footroom is not None:
        moves |= (lead < -FORM.footroom) & (top_logit > peak - DEEPEST)
    reference = tl.where(moves, top_logit, softmax.reference)
    shift = tl.where(moves, 0.0, lead) + FORM.p_offset - top * slope
    return slope, shift, Softmax(total=softmax.total, reference=reference, peak=peak)


@triton.jit
def weigh_by(softmax: Softmax, scores: Scores, logs: tl.tuple, run: tl.constexpr) -> tl.tuple:
    """`weigh`, given what `weight_logs` or `lazy_weight_logs` returned.

    With a `run`, the weights are summed in pairs, that many columns apart.
    """
    slope, shift, after = logs
    weights = tl.exp2(tl.fma(_operand(scores.raw), slope[:, None], shift[:, None]))
    decay = tl.exp2(softmax.reference - after.reference)
    total = softmax.total * decay + (sum_in_pairs(weights, run) if run else tl.sum(weights, 1))
    return weights, decay, Softmax(total=total, reference=after.reference, peak=after.peak)


@triton.jit
def weigh(softmax: Softmax, scores: Scores, narrow: tl.constexpr, offset: tl.constexpr) -> tl.tuple:
    """A tile's weights times 2^offset, the factor for what came before, and the new state."""
    return weigh_by(softmax, scores, weight_logs(softmax, scores, narrow, offset), 0)


@triton.jit
def capped(logs: tl.tuple, scores: Scores, offset: tl.constexpr) -> tl.tuple:
    """What `weight_logs` returned, with no weight more than 0.3% above 2^offset.

    Under large logits the shift is rounded by far more than that, and INT8 has no room for it.
    """
    slope, shift, after = logs
    excess = tl.fma(_tile_top(scores)[0], slope, shift) - offset
    lower = shift - tl.fma(tl.abs(shift), 2.0**-24, excess)  # so that it cannot be rounded back up
    return slope, tl.where(excess > 2.0**-8, lower, shift), after


@triton.jit
def earlier_share(before: Softmax, after: Softmax) -> tl.tensor:
    """The share of each row's weight that it had already."""
    earlier = before.total * tl.exp2(before.reference - after.reference)
    return tl.where(after.total == 0, 1.0, earlier / after.total)


@triton.jit
def log_sum_exp(softmax: Softmax, offset: tl.constexpr) -> tl.tensor:
    """In natural units. `offset` is the one that `weigh` was given."""
    return (tl.log2(softmax.total) - offset + softmax.reference) * (1 / LOG2E)
