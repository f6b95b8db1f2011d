"""The online softmax of every attention kernel. Logits are in log2 units.

FP8 and fp16 weights have little range, so for them the reference follows each tile's own
maximum, down to 2^-40 of the peak. A long run of small weights then keeps its full precision.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import LOG2E, LOWEST, TINY


class Softmax(NamedTuple):
    """For each row, what a loop over keys carries. A key's weight is 2^(logit - reference)."""

    total: tl.tensor  # the sum of the weights so far
    reference: tl.tensor
    peak: tl.tensor  # the highest logit so far


class Scores(NamedTuple):
    """A tile's logits are `raw * scale`. Keeping them apart spares a multiplication for each."""

    raw: tl.tensor
    scale: tl.tensor  # one for each row, positive


@triton.jit
def empty_softmax(zeros: tl.tensor) -> Softmax:
    return Softmax(total=zeros, reference=zeros + LOWEST, peak=zeros + LOWEST)


@triton.jit
def with_bias(scores: Scores, bias: tl.tensor) -> Scores:
    logits = tl.fma(scores.raw.to(tl.float32), scores.scale[:, None], bias)
    return Scores(raw=logits, scale=scores.scale * 0.0 + 1.0)


@triton.jit
def only_where(scores: Scores, visible: tl.tensor) -> Scores:
    raw = tl.where(visible, scores.raw.to(tl.float32), float("-inf"))
    return Scores(raw=raw, scale=scores.scale)


@triton.jit
def weight_logs(
    softmax: Softmax,
    scores: Scores,
    narrow: tl.constexpr,
    offset: tl.constexpr,
    beside: tl.tuple = None,
    slack: tl.constexpr = None,
) -> tl.tuple:
    """The log2 of a weight times 2^offset is `raw * slope + shift`. Gives those, and the state.

    The total is left as it is. Two tiles, each `beside` the other, get one reference. With
    `slack`, the reference stays until the peak is so far above it, which spares most rescaling.
    """
    top = tl.max(scores.raw, 1).to(tl.float32)
    top_logit = top * scores.scale
    # A fused multiply-add cancels `top * slope` only up to its rounding error, which overflows
    # the exponential once logits reach 2^30. Logits past 2^20 give one key all the weight
    # whatever the slope, so the slope is capped there. Integer scores stay under 2^22.
    if scores.raw.dtype.is_int():
        slope = tl.minimum(scores.scale, 0.25)
    else:
        top = tl.maximum(top, -1e37)
        root = tl.rsqrt(tl.abs(top) + TINY) * 1024.0
        slope = tl.minimum(scores.scale, root * root)
    highest = top_logit
    if beside is not None:
        highest = tl.maximum(highest, tl.max(beside.raw, 1).to(tl.float32) * beside.scale)
    peak = tl.maximum(softmax.peak, highest)
    reference = tl.maximum(highest, peak - 40.0) if narrow else peak
    if slack is not None:
        reference = tl.where(peak > softmax.reference + slack, peak, softmax.reference)
    # Compared first, or the compiler would fuse the product in `top_logit` into the difference.
    shift = tl.where(top_logit == reference, 0.0, top_logit - reference) + offset - top * slope
    return slope, shift, Softmax(total=softmax.total, reference=reference, peak=peak)


@triton.jit
def weigh(softmax: Softmax, scores: Scores, narrow: tl.constexpr, offset: tl.constexpr) -> tl.tuple:
    """A tile's weights times 2^offset, the factor for what came before, and the new state."""
    slope, shift, after = weight_logs(softmax, scores, narrow, offset)
    weights = tl.exp2(tl.fma(scores.raw.to(tl.float32), slope[:, None], shift[:, None]))
    decay = tl.exp2(softmax.reference - after.reference)
    total = softmax.total * decay + tl.sum(weights, 1)
    return weights, decay, Softmax(total=total, reference=after.reference, peak=after.peak)


@triton.jit
def earlier_share(before: Softmax, after: Softmax) -> tl.tensor:
    """The share of each row's weight that it had already."""
    earlier = before.total * tl.exp2(before.reference - after.reference)
    return tl.where(after.total == 0, 1.0, earlier / after.total)


@triton.jit
def log_sum_exp(softmax: Softmax, offset: tl.constexpr) -> tl.tensor:
    """In natural units. `offset` is the one that `weigh` was given."""
    return (tl.log2(softmax.total) - offset + softmax.reference) * (1 / LOG2E)
