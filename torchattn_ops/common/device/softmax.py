"""The online softmax of every attention kernel. Logits are in log2 units.

A key's weight is 2^(logit - reference). In FlashAttention the reference is the running `row_max`,
and so it is here for bf16 and fp32 weights. But 8-bit and fp16 weights have little range, so for
them it follows each tile's own maximum, down to MAX_DEPTH below `row_max`. A long run of small
weights then keeps its full precision.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, LOWEST, NEG_INF, TINY, tanh
from torchattn_ops.common.device.rdna import sum_in_pairs

MAX_DEPTH = tl.constexpr(40.0)  # how far below `row_max` the reference may go
# An integer dot whose accumulator starts as MAGIC_BITS ends as the bits of the float MAGIC + score,
# which spares a conversion.
MAGIC, MAGIC_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


class Softmax(NamedTuple):
    """The state that the main loop carries, with one entry for each row."""

    row_sum: tl.tensor  # the sum of the weights so far
    reference: tl.tensor  # the logit that weights and the accumulator are relative to
    row_max: tl.tensor  # the highest logit so far


class Scores(NamedTuple):
    """A tile's logits, as `raw * scale`. Keeping the two apart spares a multiplication for each."""

    raw: tl.tensor  # floats, int32, or as uint32 the bits of the floats MAGIC + score
    scale: tl.tensor  # one for each row, positive
    penalty: tl.tensor = 0.0  # subtracted from every logit: infinite in a promoted tile


@triton.jit
def empty_softmax(zeros: tl.tensor) -> Softmax:
    return Softmax(row_sum=zeros, reference=zeros + LOWEST, row_max=zeros + LOWEST)


@triton.jit
def _operand(raw: tl.tensor) -> tl.tensor:
    """Return raw scores as floats. A bias of MAGIC stays in, and the exp2's shift cancels it."""
    return raw.to(tl.float32, bitcast=raw.dtype.is_uint32())


@triton.jit
def as_float(raw: tl.tensor) -> tl.tensor:
    """Return raw scores as floats, with any bias of MAGIC removed."""
    return _operand(raw) - MAGIC if raw.dtype.is_uint32() else _operand(raw)


@triton.jit
def read_mask(entries: tl.tensor) -> tl.tuple:
    """Return which entries of a boolean or additive mask are visible, and their log2 bias."""
    given = entries.to(tl.float32)
    if entries.dtype.is_int():
        is_visible, bias = entries != 0, tl.zeros_like(given)
    else:
        clamped = tl.clamp(given, -1e30, 1e30, tl.PropagateNan.ALL)  # finfo.min would overflow
        is_visible, bias = ~(given == NEG_INF), clamped * LOG2E
    return is_visible, bias


@triton.jit
def with_bias(scores: Scores, bias: tl.tensor) -> Scores:
    """Add `bias`, which is in log2 units, to the logits."""
    logits = tl.fma(as_float(scores.raw), scores.scale[:, None], bias)
    return Scores(raw=logits, scale=scores.scale * 0.0 + 1.0, penalty=scores.penalty)


@triton.jit
def with_cap(scores: Scores, centre_logit: tl.tensor, softcap: tl.tensor) -> Scores:
    """Turn each logit x into `softcap * tanh(x / softcap)`.

    Unlike softmax, a cap minds a shift, so it takes back the `centre_logit` of centred keys.
    """
    x = as_float(scores.raw) * (scores.scale / (softcap * LOG2E))[:, None]
    if centre_logit is not None:
        x += (centre_logit / softcap)[:, None]
    return Scores(raw=tanh(x), scale=scores.scale * 0.0 + softcap * LOG2E, penalty=scores.penalty)


@triton.jit
def with_mask(scores: Scores, visible: tl.tensor) -> Scores:
    """Set the scores that are not `visible` to -inf."""
    raw = tl.where(visible, as_float(scores.raw), float("-inf"))
    return Scores(raw=raw, scale=scores.scale, penalty=scores.penalty)


@triton.jit
def _tile_max(scores: Scores, fp8: tl.constexpr = False) -> tl.tuple:
    """Return each row's highest score as an `_operand`, its logit, and the exp2's slope."""
    highest = tl.max(scores.raw, 1)
    max_score, max_logit = _operand(highest), as_float(highest) * scores.scale - scores.penalty
    # A fused multiply-add cancels `max_score * slope` only up to its rounding error, which
    # overflows the exponential once logits reach 2^30. Logits past 2^20 give one key all the weight
    # whatever the slope, so the slope is capped there. Integer scores stay under 2^22.
    if scores.raw.dtype.is_int():
        slope = tl.minimum(scores.scale, 0.25)
        if fp8 and scores.raw.dtype.is_uint32():
            # With MAGIC that error is about one step of the scores. FP8 would round it away from
            # the largest weight, but not from `row_sum`. A power of two cancels exactly, and at
            # such slopes the rounding of q and k has already moved each weight by more than this
            # does.
            nearest = (slope.to(tl.int32, bitcast=True) + 0x400000) & 0x7F800000
            slope = tl.where(slope > 2.0**-6, nearest.to(tl.float32, bitcast=True), slope)
    else:
        max_score = tl.maximum(max_score, -1e37)
        root = tl.rsqrt(tl.abs(max_score) + TINY) * 1024.0
        slope = tl.minimum(scores.scale, root * root)
    return max_score, max_logit, slope


@triton.jit
def _above(logit: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """Return `logit - reference`. Comparing first stops the compiler from fusing it into an FMA."""
    return tl.where(logit == reference, 0.0, logit - reference)


@triton.jit
def exp2_coefficients(
    softmax: Softmax,
    scores: Scores,
    narrow: tl.constexpr,
    offset: tl.constexpr,
    slack: tl.constexpr = None,
    fp8: tl.constexpr = False,
) -> tl.tuple:
    """Return `slope`, `shift` and the new state for a tile.

    A weight times 2^offset is `exp2(raw * slope + shift)`. The state's `row_sum` is unchanged. With
    `narrow` the reference follows the tile's maximum. With `slack` it stays until `row_max` is that
    far above it.
    """
    max_score, max_logit, slope = _tile_max(scores, fp8)
    row_max = tl.maximum(softmax.row_max, max_logit)
    reference = tl.maximum(max_logit, row_max - MAX_DEPTH) if narrow else row_max
    if slack is not None:
        reference = tl.where(row_max > softmax.reference + slack, row_max, softmax.reference)
    shift = _above(max_logit, reference) + offset - max_score * slope
    return slope, shift, Softmax(row_sum=softmax.row_sum, reference=reference, row_max=row_max)


@triton.jit
def lazy_exp2_coefficients(softmax: Softmax, scores: Scores, FMT: tl.constexpr) -> tl.tuple:
    """`exp2_coefficients`, but the reference stays while each tile's highest logit is near it."""
    max_score, max_logit, slope = _tile_max(scores)
    lead, row_max = _above(max_logit, softmax.reference), tl.maximum(softmax.row_max, max_logit)
    moves = lead > FMT.headroom
    if FMT.footroom is not None:
        moves |= (lead < -FMT.footroom) & (max_logit > row_max - MAX_DEPTH)
    reference = tl.where(moves, max_logit, softmax.reference)
    shift = tl.where(moves, 0.0, lead) + FMT.p_offset - max_score * slope
    return slope, shift, Softmax(row_sum=softmax.row_sum, reference=reference, row_max=row_max)


@triton.jit
def softmax_step_with(
    softmax: Softmax, scores: Scores, coefficients: tl.tuple, run: tl.constexpr
) -> tl.tuple:
    """`softmax_step`, given the result of `exp2_coefficients` or of `lazy_exp2_coefficients`.

    Unless `run` is 0, the weights are summed by `sum_in_pairs`, for RDNA's dual issue.
    """
    slope, shift, after = coefficients
    weights = tl.exp2(tl.fma(_operand(scores.raw), slope[:, None], shift[:, None]))
    rescale = tl.exp2(softmax.reference - after.reference)
    row_sum = softmax.row_sum * rescale + (
        sum_in_pairs(weights, run) if run else tl.sum(weights, 1)
    )
    return (
        weights,
        rescale,
        Softmax(row_sum=row_sum, reference=after.reference, row_max=after.row_max),
    )


@triton.jit
def softmax_step(
    softmax: Softmax, scores: Scores, narrow: tl.constexpr, offset: tl.constexpr
) -> tl.tuple:
    """Return a tile's weights times 2^offset, the accumulator's factor, and the new state."""
    return softmax_step_with(softmax, scores, exp2_coefficients(softmax, scores, narrow, offset), 0)


@triton.jit
def capped(coefficients: tl.tuple, scores: Scores, offset: tl.constexpr) -> tl.tuple:
    """Lower the shift of `exp2_coefficients`, so that no weight is over 0.3% above 2^offset.

    Under large logits the shift is rounded by far more than that, and INT8 has no room for it.
    """
    slope, shift, after = coefficients
    excess = tl.fma(_tile_max(scores)[0], slope, shift) - offset
    lower = shift - tl.fma(tl.abs(shift), 2.0**-24, excess)  # so that it cannot be rounded back up
    return slope, tl.where(excess > 2.0**-8, lower, shift), after


@triton.jit
def earlier_share(before: Softmax, after: Softmax) -> tl.tensor:
    """Return the fraction of each row's weight at `after` that it already had at `before`."""
    earlier = before.row_sum * tl.exp2(before.reference - after.reference)
    return tl.where(after.row_sum == 0, 1.0, earlier / after.row_sum)


@triton.jit
def log_sum_exp(softmax: Softmax, offset: tl.constexpr) -> tl.tensor:
    """Return each row's LSE in natural units. `offset` is the one that `softmax_step` was given."""
    return (tl.log2(softmax.row_sum) - offset + softmax.reference) * (1 / LOG2E)
