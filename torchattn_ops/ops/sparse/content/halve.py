"""The kernels that bisect each part of an order, along the direction that splits it best.

Repeated level by level, that builds a balanced tree whose leaves are the blocks. A part that one
program can hold takes `halve_kernel`. A longer one is shared by many programs, and takes
`direction_kernel`, `bin_kernel` and `split_kernel` in turn.

Finding the exact median would take a sort. Tokens are put in bins along the direction instead, and
those of the median's bin are divided in the order that they have. Whatever the features hold, the
result is a permutation.

Every kernel here reads features and order, which are laid out as in `features_kernel`, and counts
the 2^level parts of each order in turn, Q's heads first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, TINY, dot, round_to
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.content.features import FEATURES, scattered
from torchattn_ops.ops.sparse.program import BLOCK

# The last bin of either kind is for hidden keys.
_FINE_BITS = tl.constexpr(10)
_FINE_BINS = tl.constexpr(2**_FINE_BITS.value)  # for the tokens that one program holds
_MIDDLE = tl.constexpr((_FINE_BINS.value - 1) / 2)
BINS = tl.constexpr(32)  # for a long part; they cover only the tokens near its median
PROJECTION = tl.constexpr(FEATURES.value + 1)  # the numbers of a stored `Projection`


class Part(NamedTuple):
    """A range of one head's order: a node of the tree."""

    features_ptr: tl.tensor  # the head's features, indexed by token
    order_ptr: tl.tensor  # from the part's first position on
    start: tl.tensor  # that position, among those of all heads
    count: tl.tensor  # its tokens; zero or less if it has none
    half: tl.tensor  # how many of them go to the first half


class Projection(NamedTuple):
    """A token's place along a direction is `features @ direction - offset`."""

    direction: tl.tensor
    offset: tl.tensor


@triton.jit
def _find_part(
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    index: tl.tensor,
    level: tl.tensor,
    q_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sink_rows_end: tl.tensor,
    sink_end: tl.tensor,
) -> Part:
    """Return one of a level's parts. They end on block boundaries, and a sink is in none."""
    head, node = index >> level, (index & ((1 << level) - 1)).to(tl.int64)
    tokens = tl.where(head < q_heads, queries, keys)
    fixed = tl.where(head < q_heads, sink_rows_end, sink_end)
    free = tl.cdiv(tokens, BLOCK) - fixed
    start = (fixed + (node * free >> level)).to(tl.int32) * BLOCK
    middle = (fixed + ((2 * node + 1) * free >> (level + 1))).to(tl.int32) * BLOCK
    end = tl.minimum((fixed + ((node + 1) * free >> level)).to(tl.int32) * BLOCK, tokens)
    before = tl.minimum(head, q_heads) * tl.cdiv(queries, BLOCK)
    base = (before + tl.maximum(head - q_heads, 0) * tl.cdiv(keys, BLOCK)).to(tl.int64) * BLOCK
    return Part(
        features_ptr=features_ptr + base * FEATURES,
        order_ptr=order_ptr + base + start,
        start=base + start,
        count=end - start,
        half=middle - start,
    )


@triton.jit
def _members(part: Part, positions: tl.tensor) -> tl.tensor:
    """Return the tokens at a part's positions, and its last token for those past the end."""
    return tl.load(part.order_ptr + tl.minimum(positions, part.count - 1))


@triton.jit
def _sample(part: Part, COUNT: tl.constexpr) -> tl.tensor:
    """Return COUNT positions that spread over a part, or the first COUNT if it has no more."""
    index = tl.arange(0, COUNT)
    spread = (index.to(tl.int64) * part.count + scattered(index, part.count)) // COUNT
    return tl.where(part.count > COUNT, spread.to(tl.int32), index)


@triton.jit
def _find_direction(
    part: Part, positions: tl.tensor, ROUNDS: tl.constexpr, MASKED: tl.constexpr
) -> Projection:
    """Find the direction that best splits the tokens at `positions`; see torch/content.py.

    The offset is that of their mean.
    """
    counted, columns = positions < part.count, tl.arange(0, FEATURES)
    at = _members(part, positions)[:, None] * FEATURES + columns[None, :]
    x = tl.load(part.features_ptr + at, counted[:, None], 0.0).to(tl.float32)
    if MASKED:
        counted &= tl.max(x, 1) < -NEG_INF
        x = tl.where(counted[:, None], x, 0.0)
    share = 1 / tl.maximum(tl.sum(counted.to(tl.int32), 0), 1).to(tl.float32)
    centre = tl.sum(x, 0) * share
    x = tl.fma(counted.to(tl.float32)[:, None], -centre[None, :], x)
    along, x = x, round_to(x, tl.bfloat16)
    for iteration in tl.static_range(ROUNDS):
        above = tl.clamp(along * 1e30, 0.0, 1.0)  # 1 if positive; cheaper than a comparison
        gaps = dot(above.to(tl.bfloat16).T, x, None) * share
        if iteration + 1 < ROUNDS:
            along = dot(x, round_to(gaps, tl.bfloat16).T, None)
    # The row's number replaces the last bits of its size, which is cheaper than an argmax.
    sizes = tl.sum(gaps * gaps, 1).to(tl.int32, bitcast=True)
    widest = tl.max(sizes & -FEATURES | columns, 0) & (FEATURES - 1)
    # A masked sum would pass on the dot's layout, in which every warp holds every token.
    direction = tl.gather(gaps.reshape(FEATURES * FEATURES), widest * FEATURES + columns, 0)
    return Projection(direction=direction, offset=tl.sum(centre * direction, 0))


@triton.jit
def _features_of(part: Part, tokens: tl.tensor) -> tl.tensor:
    """Load [tokens, FEATURES] in two halves, so that one thread gets all of a token's features."""
    half: tl.constexpr = FEATURES // 2
    at = part.features_ptr + (tokens[:, None] * FEATURES + tl.arange(0, half)[None, :])
    halves = tl.join(tl.load(at), tl.load(at + half))
    return halves.permute(0, 2, 1).reshape(tokens.shape[0], FEATURES)


@triton.jit
def _along(x: tl.tensor, projection: Projection) -> tl.tensor:
    """Project tokens' features. A hidden key's result is not finite."""
    return tl.sum(x.to(tl.float32) * projection.direction[None, :], 1) - projection.offset


@triton.jit
def _to_bins(along: tl.tensor, is_live: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Round places down to COUNT bins. The last is for the tokens that are not live."""
    bins = tl.where(along > 0, tl.minimum(along, COUNT - 2.0), 0.0)
    return tl.where(is_live, bins.to(tl.int32), COUNT - 1)


@triton.jit
def _fine_bins(along: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """Return `bins = along * scale + _MIDDLE` and the scale. Absent tokens are past the last."""
    is_live = exists & (tl.abs(along) < -NEG_INF)
    count = tl.maximum(tl.sum(is_live.to(tl.int32), 0), 1)
    # The median is within one mean absolute deviation of the mean, so the bins cover that.
    scale = _MIDDLE / (tl.sum(tl.where(is_live, tl.abs(along), 0.0), 0) / count + TINY)
    bins = _to_bins(along * scale + _MIDDLE, is_live, _FINE_BINS)
    return tl.where(exists, bins, _FINE_BINS), scale


@triton.jit
def _fine_bin_at(bins: tl.tensor, rank: tl.tensor) -> tl.tuple:
    """Return the last bin that has at most `rank` tokens below it, and how many those are."""
    found, below = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for bit in tl.static_range(_FINE_BITS - 1, -1, -1):
        count = tl.sum((bins < found + (1 << bit)).to(tl.int32), 0)
        found = tl.where(count <= rank, found + (1 << bit), found)
        below = tl.where(count <= rank, count, below)
    return found, below


class Cut(NamedTuple):
    """Where a part is cut, and what its tokens before a program's own contribute."""

    bin: tl.tensor  # the first half takes all the lower bins
    quota: tl.tensor  # and so many tokens of this one
    lower: tl.tensor  # the earlier tokens in lower bins
    tied: tl.tensor  # and in this one


@triton.jit
def _store_halves(
    new_order_ptr: tl.tensor,
    part: Part,
    cut: Cut,
    positions: tl.tensor,
    members: tl.tensor,
    bins: tl.tensor,
) -> None:
    """Store the members at consecutive positions in their halves, in the order that they have."""
    # Two counts in one word, for one cumsum.
    packed = (bins < cut.bin).to(tl.int32) + ((bins == cut.bin).to(tl.int32) << 16)
    earlier = tl.cumsum(packed, 0) - packed
    earlier_tied = cut.tied + (earlier >> 16)
    in_first = cut.lower + (earlier & 0xFFFF) + tl.minimum(earlier_tied, cut.quota)
    goes_first = (bins < cut.bin) | ((bins == cut.bin) & (earlier_tied < cut.quota))
    to = tl.where(goes_first, in_first, part.half + positions - in_first)
    tl.store(new_order_ptr + part.start + to, members, positions < part.count)


@kernel(triton.jit, pdl=True)
def halve_kernel(
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    new_order_ptr: tl.tensor,
    q_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sink_rows_end: tl.tensor,
    sink_end: tl.tensor,
    level: tl.tensor,
    TILE: tl.constexpr,
    SAMPLE: tl.constexpr,
    ROUNDS: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """Reorder each part so that its first half holds the tokens below the median projection.

    Grid: one program for each part, of at most TILE tokens. SAMPLE of them give the direction.
    new_order has the layout of order.
    """
    pdl_wait()
    sizes = q_heads, queries, keys, sink_rows_end, sink_end
    part = _find_part(features_ptr, order_ptr, tl.program_id(0), level, *sizes)
    if part.count <= 0:
        return
    positions = tl.arange(0, TILE)
    members = _members(part, positions)
    projection = _find_direction(
        part, positions if SAMPLE == TILE else _sample(part, SAMPLE), ROUNDS, MASKED
    )
    x = _features_of(part, members)
    bins, _ = _fine_bins(_along(x, projection), positions < part.count)
    median, below = _fine_bin_at(bins, part.half)
    cut = Cut(bin=median, quota=part.half - below, lower=0, tied=0)
    _store_halves(new_order_ptr, part, cut, positions, members, bins)


@kernel(triton.jit, pdl=True)
def direction_kernel(
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    projections_ptr: tl.tensor,
    q_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sink_rows_end: tl.tensor,
    sink_end: tl.tensor,
    level: tl.tensor,
    TILE: tl.constexpr,
    SAMPLE: tl.constexpr,
    ROUNDS: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """Find for each part a `Projection` that puts the tokens near its median in BINS bins.

    Grid: one program for each part. SAMPLE of its tokens give the direction, and TILE the bins'
    range. projections is fp32 [blocks, PROJECTION], and the row of a part's first block gets its
    direction and then its offset.
    """
    pdl_wait()
    sizes = q_heads, queries, keys, sink_rows_end, sink_end
    part = _find_part(features_ptr, order_ptr, tl.program_id(0), level, *sizes)
    if part.count <= 0:
        return
    positions, sampled = _sample(part, TILE), tl.minimum(part.count, TILE)
    x = _features_of(part, _members(part, positions))
    projection = _find_direction(part, _sample(part, SAMPLE), ROUNDS, MASKED)
    bins, scale = _fine_bins(_along(x, projection), positions < part.count)
    rank = (part.half / part.count * sampled).to(tl.int32)
    margin = (2 * tl.sqrt(sampled.to(tl.float32))).to(tl.int32)  # four standard errors
    low, _ = _fine_bin_at(bins, rank - margin)
    high, _ = _fine_bin_at(bins, rank + margin)
    zoom = (BINS - 3.0) / (high + 1 - low)  # bins 0 and BINS - 2 take the tokens outside
    projections_ptr += part.start // BLOCK * PROJECTION
    tl.store(projections_ptr + tl.arange(0, FEATURES), projection.direction * (scale * zoom))
    tl.store(projections_ptr + FEATURES, (projection.offset * scale - _MIDDLE + low) * zoom - 1)


@kernel(triton.jit)  # `pdl` would make it up to twice as slow
def bin_kernel(
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    projections_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    histograms_ptr: tl.tensor,
    q_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sink_rows_end: tl.tensor,
    sink_end: tl.tensor,
    level: tl.tensor,
    pieces: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Compute `bins = floor(features @ direction - offset)`, and count the tokens in each bin.

    Grid: for each part, `pieces` programs of TILE positions. bins is int8, with the layout of
    order. histograms is int16 [blocks, BINS], with a row for each piece from the part's first on.
    """
    index, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    sizes = q_heads, queries, keys, sink_rows_end, sink_end
    part = _find_part(features_ptr, order_ptr, index, level, *sizes)
    if piece * TILE >= part.count:
        return
    positions = piece * TILE + tl.arange(0, TILE)
    projections_ptr += part.start // BLOCK * PROJECTION
    direction = tl.load(projections_ptr + tl.arange(0, FEATURES))
    projection = Projection(direction=direction, offset=tl.load(projections_ptr + FEATURES))
    along = _along(_features_of(part, _members(part, positions)), projection)
    bins = _to_bins(along, tl.abs(along) < -NEG_INF, BINS)
    tl.store(bins_ptr + part.start + positions, bins.to(tl.int8), positions < part.count)
    counts = tl.histogram(bins, BINS, positions < part.count).to(tl.int16)
    tl.store(histograms_ptr + (part.start // BLOCK + piece) * BINS + tl.arange(0, BINS), counts)


@kernel(triton.jit, pdl=True)
def split_kernel(
    features_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    histograms_ptr: tl.tensor,
    new_order_ptr: tl.tensor,
    q_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    sink_rows_end: tl.tensor,
    sink_end: tl.tensor,
    level: tl.tensor,
    pieces: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Reorder each part so that its first half holds the tokens of the lowest bins.

    The grid, bins and histograms are those of `bin_kernel`. new_order has the layout of order.
    """
    pdl_wait()
    index, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    sizes = q_heads, queries, keys, sink_rows_end, sink_end
    part = _find_part(features_ptr, order_ptr, index, level, *sizes)
    if piece * TILE >= part.count:
        return
    positions, each_bin = piece * TILE + tl.arange(0, TILE), tl.arange(0, BINS)
    members = _members(part, positions)
    bins = tl.load(bins_ptr + part.start + positions, positions < part.count, 0).to(tl.int32)
    histograms_ptr += part.start // BLOCK * BINS
    totals, earlier = tl.zeros([32, BINS], tl.int32), tl.zeros([32, BINS], tl.int32)
    for first in range(0, tl.cdiv(part.count, TILE), 32):
        rows = first + tl.arange(0, 32)[:, None]
        counts = tl.load(histograms_ptr + rows * BINS + each_bin, rows * TILE < part.count, 0)
        totals += counts
        earlier += tl.where(rows < piece, counts, 0)
    totals, earlier = tl.sum(totals, 0), tl.sum(earlier, 0)
    fits = tl.cumsum(totals, 0) <= part.half
    median = tl.sum(fits.to(tl.int32), 0)
    cut = Cut(
        bin=median,
        quota=part.half - tl.sum(tl.where(fits, totals, 0), 0),
        lower=tl.sum(tl.where(fits, earlier, 0), 0),
        tied=tl.sum(tl.where(each_bin == median, earlier, 0), 0),
    )
    _store_halves(new_order_ptr, part, cut, positions, members, bins)
