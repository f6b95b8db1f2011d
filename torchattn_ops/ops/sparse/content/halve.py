"""The kernel that bisects each part of an order, along the direction in which it spreads most.

Repeated level by level, that builds a balanced tree whose leaves are the blocks.

Finding the exact median would take a sort. Tokens are put in bins along the direction instead, and
those of the median's bin are divided in the order that they have. Whatever the features hold, the
result is a permutation.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, TINY
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks
from torchattn_ops.ops.sparse.content.features import FEATURES, scattered
from torchattn_ops.ops.sparse.program import BLOCK

_DIGIT = tl.constexpr(32)  # the radix; the median's bin is found one digit at a time
_BINS = tl.constexpr(32 * 32)  # the last is for hidden keys
_PLAIN_ROUNDS = tl.constexpr(blocks.PLAIN_ROUNDS)
_ROUNDS = tl.constexpr(blocks.PLAIN_ROUNDS + blocks.SIGN_ROUNDS)


class Part(NamedTuple):
    """A range of one head's order: a node of the tree."""

    features_ptr: tl.tensor  # the head's features, indexed by token
    order_ptr: tl.tensor  # from the part's first position on
    count: tl.tensor


class Projection(NamedTuple):
    """A token's bin is `features @ direction - offset`, rounded down."""

    direction: tl.tensor
    offset: tl.tensor


@triton.jit
def _features_at(part: Part, positions: tl.tensor) -> tl.tensor:
    tokens = tl.load(part.order_ptr + tl.minimum(positions, part.count - 1))
    at = tokens[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
    return tl.load(part.features_ptr + at).to(tl.float32)


@triton.jit
def _find_projection(part: Part, SAMPLE: tl.constexpr) -> Projection:
    """Find a part's main direction by power iteration, on all its tokens or on SAMPLE of them."""
    index = tl.arange(0, SAMPLE)
    spread = (index.to(tl.int64) * part.count + scattered(index, part.count)) // SAMPLE
    positions = tl.where(part.count > SAMPLE, spread.to(tl.int32), index)
    x = _features_at(part, positions)
    counted = (positions < part.count) & (tl.max(x, 1) < -NEG_INF)
    count = tl.maximum(tl.sum(counted.to(tl.float32), 0), 1.0)
    centre = tl.sum(tl.where(counted[:, None], x, 0.0), 0) / count
    x = tl.where(counted[:, None], x - centre[None, :], 0.0)
    along, direction = index.to(tl.float32), centre
    for iteration in range(_ROUNDS):
        pull = tl.where(iteration < _PLAIN_ROUNDS, along, tl.where(along < 0, -1.0, 1.0))
        direction = tl.sum(x * pull[:, None], 0)
        direction *= 1 / (tl.max(tl.abs(direction), 0) + TINY)
        along = tl.sum(x * direction[None, :], 1)
    # The median is within one mean absolute deviation of the mean, so the bins cover that.
    middle: tl.constexpr = (_BINS - 1) / 2
    direction *= middle / (tl.sum(tl.abs(along), 0) / count + TINY)
    return Projection(direction=direction, offset=tl.sum(centre * direction, 0) - middle)


@triton.jit
def _store_bins(
    part: Part, projection: Projection, bins_ptr: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Store each token's bin, and return the histogram of the bins' high digits."""
    counts = tl.zeros([_DIGIT], tl.int32)
    for first in range(0, part.count, TILE):
        positions = first + tl.arange(0, TILE)
        along = (
            tl.sum(_features_at(part, positions) * projection.direction[None, :], 1)
            - projection.offset
        )
        is_live = tl.abs(along) < -NEG_INF
        bins = tl.where(is_live, tl.minimum(tl.maximum(along, 0.0), _BINS - 2.0), _BINS - 1.0)
        bins = bins.to(tl.int32)
        tl.store(bins_ptr + positions, bins.to(tl.int16), positions < part.count)
        counts += tl.histogram(bins // _DIGIT, _DIGIT, positions < part.count)
    return counts


@triton.jit
def _find_digit(counts: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Return the digit at which `wanted` tokens are reached, and how many of its own it takes."""
    fits = tl.cumsum(counts, 0) <= wanted
    return tl.sum(fits.to(tl.int32), 0), wanted - tl.sum(tl.where(fits, counts, 0), 0)


@kernel(triton.jit)
def halve_kernel(
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    new_order_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    head_count: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sink_rows_end: tl.tensor,
    sink_end: tl.tensor,
    level: tl.tensor,
    SAMPLE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Reorder each part so that its first half holds the tokens below the median projection.

    Grid: one program for each of the 2^level parts of each order, Q's heads first. It reads order
    and writes new_order, which are laid out as in `features_kernel`; bins is int16 scratch of the
    same shape. Parts end on block boundaries, and a sink's blocks are in no part.
    """
    head, node = tl.program_id(0) >> level, (tl.program_id(0) & ((1 << level) - 1)).to(tl.int64)
    q_heads = head_count * group
    tokens = tl.where(head < q_heads, queries, keys)
    fixed = tl.where(head < q_heads, sink_rows_end, sink_end)
    free = tl.cdiv(tokens, BLOCK) - fixed
    start = (fixed + (node * free >> level)).to(tl.int32) * BLOCK
    middle = (fixed + ((2 * node + 1) * free >> (level + 1))).to(tl.int32) * BLOCK
    end = tl.minimum((fixed + ((node + 1) * free >> level)).to(tl.int32) * BLOCK, tokens)
    if start >= end:
        return
    before = tl.minimum(head, q_heads) * tl.cdiv(queries, BLOCK)
    base = (before + tl.maximum(head - q_heads, 0) * tl.cdiv(keys, BLOCK)).to(tl.int64) * BLOCK
    part = Part(features_ptr + base * FEATURES, order_ptr + base + start, end - start)
    bins_ptr, new_order_ptr = bins_ptr + base + start, new_order_ptr + base + start
    counts = _store_bins(part, _find_projection(part, SAMPLE), bins_ptr, TILE)
    tl.debug_barrier()  # other threads read those bins

    wanted = middle - start
    run: tl.constexpr = TILE * 4 if TILE > 512 else TILE
    high_digit, quota = _find_digit(counts, wanted)
    counts = tl.zeros_like(counts)
    for first in range(0, part.count, run):
        positions = first + tl.arange(0, run)
        bins = tl.load(bins_ptr + positions, positions < part.count, 0).to(tl.int32)
        has_digit = (bins // _DIGIT == high_digit) & (positions < part.count)
        counts += tl.histogram(bins % _DIGIT, _DIGIT, has_digit)
    low_digit, quota = _find_digit(counts, quota)
    cut = high_digit * _DIGIT + low_digit  # the first half takes `quota` tokens of this bin
    lower, tied = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, part.count, run):
        positions = first + tl.arange(0, run)
        bins = tl.load(bins_ptr + positions, positions < part.count, _BINS).to(tl.int32)
        members = tl.load(part.order_ptr + positions, positions < part.count)
        # Two counts in one word, for one cumsum.
        packed = (bins < cut).to(tl.int32) + ((bins == cut).to(tl.int32) << 16)
        earlier = tl.cumsum(packed, 0) - packed
        earlier_tied = tied + (earlier >> 16)
        in_first = lower + (earlier & 0xFFFF) + tl.minimum(earlier_tied, quota)
        goes_first = (bins < cut) | ((bins == cut) & (earlier_tied < quota))
        to = tl.where(goes_first, in_first, wanted + positions - in_first)
        tl.store(new_order_ptr + to, members, positions < part.count)
        total = tl.sum(packed, 0)
        lower, tied = lower + (total & 0xFFFF), tied + (total >> 16)
