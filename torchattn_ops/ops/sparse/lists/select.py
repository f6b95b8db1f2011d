"""The kernel that turns each row of Sol's scores into a row of its `BlockList`."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, LOWEST, NEG_INF
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks as method
from torchattn_ops.ops.sparse.lists.record import (
    BLOCKS_AT_ONCE,
    KeyBlocks,
    init_counts,
    kinds_of,
    record,
    store_counts,
    summary_logs,
)
from torchattn_ops.ops.sparse.program import BLOCK, HIDDEN, BlockList, list_width

_LEAST_SPREAD = tl.constexpr(method.LEAST_SPREAD)


class ScoreRow(NamedTuple):
    """One query block's scores of all the key blocks."""

    scores_ptr: tl.tensor
    key_blocks: KeyBlocks
    logit_spreads_ptr: tl.tensor  # None unless by content; see content/summaries.py


@triton.jit
def _log_spreads(spreads_ptr: tl.tensor, key_blocks: KeyBlocks, columns: tl.tensor) -> tl.tensor:
    spreads = tl.load(
        spreads_ptr + key_blocks.first + columns, columns * BLOCK < key_blocks.keys, 0.0
    )
    return tl.log2(tl.maximum(spreads, _LEAST_SPREAD))


@triton.jit
def _scores(row: ScoreRow, columns: tl.tensor) -> tl.tuple:
    """Load the scores at `columns`. Also returns which of those blocks are not hidden."""
    live = kinds_of(row.key_blocks, columns) != HIDDEN
    return tl.load(row.scores_ptr + columns, live, 0.0), live


@triton.jit
def _leads(row: ScoreRow, columns: tl.tensor, live: tl.tensor, ACROSS: tl.constexpr) -> tl.tensor:
    """Return which blocks are ranked: the live ones, or if ACROSS is 2 the first such of a pair."""
    if ACROSS == 2:
        live &= (columns % 2 == 0) | (kinds_of(row.key_blocks, columns ^ 1) == HIDDEN)
    return live


@triton.jit
def _finish_scores(row: ScoreRow, BY_ROWS: tl.constexpr, ACROSS: tl.constexpr) -> tl.tuple:
    """Add the terms by content, and set unranked blocks to -inf. Returns the scores' range."""
    low = tl.full([BLOCKS_AT_ONCE], -NEG_INF, tl.float32)
    high = tl.full([BLOCKS_AT_ONCE], NEG_INF, tl.float32)
    width = list_width(tl.cdiv(row.key_blocks.keys, BLOCK))
    for first in range(0, width, BLOCKS_AT_ONCE):
        columns = first + tl.arange(0, BLOCKS_AT_ONCE)
        scores, live = _scores(row, columns)
        live = _leads(row, columns, live, ACROSS)
        if row.logit_spreads_ptr is not None:
            scores += 2 * _log_spreads(row.logit_spreads_ptr, row.key_blocks, columns)
            if not BY_ROWS:
                scores += summary_logs(row.key_blocks, columns)
        low = tl.minimum(low, tl.where(live, scores, -NEG_INF))
        scores = tl.where(live, scores, NEG_INF)
        high = tl.maximum(high, scores)
        tl.store(row.scores_ptr + columns, scores, columns < width)
    tl.debug_barrier()  # other threads may read them
    return tl.min(low, 0), tl.max(high, 0)


@triton.jit
def _mean(row: ScoreRow, centre: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """Return the mean of `scores - centre` over the live blocks, or with SQUARE of its square."""
    total, count = tl.zeros([BLOCKS_AT_ONCE], tl.float32), tl.zeros([BLOCKS_AT_ONCE], tl.float32)
    for first in range(0, tl.cdiv(row.key_blocks.keys, BLOCK), BLOCKS_AT_ONCE):
        scores, live = _scores(row, first + tl.arange(0, BLOCKS_AT_ONCE))
        scores = tl.where(live, scores - centre, 0.0)
        total += scores * scores if SQUARE else scores
        count += live.to(tl.float32)
    return tl.sum(total, 0) / tl.maximum(tl.sum(count, 0), 1.0)


@triton.jit
def _count_above(row: ScoreRow, cut: tl.tensor) -> tl.tensor:
    """Count the scores that are above `cut`, or NaN."""
    count = tl.zeros([BLOCKS_AT_ONCE], tl.int32)
    width = list_width(tl.cdiv(row.key_blocks.keys, BLOCK))
    for first in range(0, width, BLOCKS_AT_ONCE):
        columns = first + tl.arange(0, BLOCKS_AT_ONCE)
        count += (~(tl.load(row.scores_ptr + columns, columns < width, NEG_INF) <= cut)).to(
            tl.int32
        )
    return tl.sum(count, 0)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    """Map a float to an integer that has the same order, with adjacent floats 1 apart."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    """Invert `_rank_of`."""
    size = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def _find_cut(row: ScoreRow, kept: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Find the top-`kept` threshold by bisection, and how many blocks that tie with it to take.

    NaN scores count as above it. Bisecting the values mostly ends within a few iterations; after 20
    it bisects the floats' ranks, which always ends.
    """
    below, cut = _rank_of(tl.maximum(low, LOWEST)) - 1, _rank_of(tl.maximum(high, LOWEST))
    above, iteration = _count_above(row, _score_of(cut)), 0
    while (cut - below > 1) & (above < kept):
        middle = _rank_of(_score_of(below) / 2 + _score_of(cut) / 2)
        by_value = (iteration < 20) & (middle > below) & (middle < cut)
        middle = tl.where(by_value, middle, (below + cut) >> 1)
        count = _count_above(row, _score_of(middle))
        cut, above = tl.where(count <= kept, middle, cut), tl.where(count <= kept, count, above)
        below, iteration = tl.where(count <= kept, below, middle), iteration + 1
    return _score_of(cut), kept - above


class SpreadSums(NamedTuple):
    """Online sums over a row's summaries, each weighted by 2^(its score - top)."""

    top: tl.tensor
    total: tl.tensor
    logit_spread: tl.tensor  # the weighted sum of log2 of their logit spreads
    value_spread: tl.tensor  # likewise for their value spreads


@triton.jit
def _add_spreads(
    sums: SpreadSums,
    row: ScoreRow,
    value_spreads_ptr: tl.tensor,
    columns: tl.tensor,
    scores: tl.tensor,
) -> SpreadSums:
    top = tl.maximum(sums.top, tl.max(scores, 0))
    weights, rescale = tl.exp2(scores - top), tl.exp2(sums.top - top)
    logit_spread = tl.sum(weights * _log_spreads(row.logit_spreads_ptr, row.key_blocks, columns), 0)
    value_spread = tl.sum(weights * _log_spreads(value_spreads_ptr, row.key_blocks, columns), 0)
    return SpreadSums(
        top=top,
        total=sums.total * rescale + tl.sum(weights, 0),
        logit_spread=sums.logit_spread * rescale + logit_spread,
        value_spread=sums.value_spread * rescale + value_spread,
    )


@kernel(triton.jit, pdl=True)
def select_kernel(
    q_means_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    logit_spreads_ptr: tl.tensor,
    value_spreads_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    mean_spreads_ptr: tl.tensor,
    scale: tl.tensor,
    tau: tl.tensor,
    kept: tl.tensor,
    first_head: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    reach: tl.tensor,
    sink_first: tl.tensor,
    sink_end: tl.tensor,
    sink_rows_first: tl.tensor,
    sink_rows_end: tl.tensor,
    BLOCK_D: tl.constexpr,
    RULE: tl.constexpr,
    BY_ROWS: tl.constexpr,
    SUMMARIES: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """List the key blocks that each query block attends to exactly.

    Grid: one program for each row of the list. A block is exact if it is a neighbour, in a sink, or
    scores above the RULE's threshold:

    - "keep": the threshold that leaves `kept` blocks.
    - "exact": mean + tau * deviation of the row's scores.
    - "diag": the same, with the deviation estimated from K's variance in each channel.

    scores is fp32 [rows, list_width]; with SUMMARIES it is overwritten by the summary bias. indices
    and the counts are the `BlockList`'s or, without `weighted_counts_ptr`, sol_blocks' results.
    mean_spreads is fp32 [rows, 2] for `tilt_kernel`, or None. `reach` is 1 for neighbours, and far
    below zero for none.

    SLA's larger blocks are DOWN x ACROSS of ours, which have equal scores and are chosen together.
    `kept` and sol_blocks' results count the larger ones.
    """
    pdl_wait()
    index, blocks, q_blocks = tl.program_id(0), tl.cdiv(keys, BLOCK), tl.cdiv(queries, BLOCK)
    head, block = index // row_count, first_row + index % row_count
    local_kv, start = (head // group).to(tl.int64), index.to(tl.int64) * list_width(blocks)
    key_blocks = KeyBlocks(keys, local_kv * blocks, kinds_ptr, summary_logs_ptr)
    row = ScoreRow(scores_ptr + start, key_blocks, logit_spreads_ptr)
    if weighted_counts_ptr is None:
        if DOWN == 2:  # noqa: SIM102 (known when compiling)
            if block % 2 == 1:
                return
        at = (first_head * group + head).to(tl.int64) * tl.cdiv(q_blocks, DOWN) + block // DOWN
        list_row = BlockList(
            indices_ptr + at * tl.cdiv(blocks, ACROSS), counts_ptr + at, None, None
        )
    else:
        list_row = BlockList(
            indices=indices_ptr + start,
            counts=counts_ptr + index,
            weighted_counts=weighted_counts_ptr + index,
            summary_bias=row.scores_ptr if SUMMARIES else None,
        )

    if RULE == "keep" or logit_spreads_ptr is not None:
        low, high = _finish_scores(row, BY_ROWS, ACROSS)
    if RULE == "keep":
        threshold, ties = _find_cut(row, kept, low, high)
    elif RULE == "diag":
        channels = tl.arange(0, BLOCK_D)
        q = tl.load(q_means_ptr + (head.to(tl.int64) * q_blocks + block) * BLOCK_D + channels)
        q *= scale * LOG2E
        variance = tl.sum(q * q * tl.load(variance_ptr + local_kv * BLOCK_D + channels), 0)
        threshold = tau * tl.sqrt_rn(variance + 1e-6)
    else:  # by position, the scores' mean is zero already
        centre = 0.0 if logit_spreads_ptr is None else _mean(row, 0.0, SQUARE=False)
        threshold = centre + tau * tl.sqrt_rn(_mean(row, centre, SQUARE=True) + 1e-6)
    position = keys - queries + block * BLOCK  # the position of the block's first query
    near_first, near_last = position // BLOCK - reach, (position + BLOCK - 1) // BLOCK + reach
    is_dense = (block >= sink_rows_first) & (block < sink_rows_end)

    counts, zero = init_counts(), tl.zeros([], tl.float32)
    sums = SpreadSums(top=zero + LOWEST, total=zero, logit_spread=zero, value_spread=zero)
    for first in range(0, list_width(blocks), BLOCKS_AT_ONCE):
        columns = first + tl.arange(0, BLOCKS_AT_ONCE)
        scores, live = _scores(row, columns)
        leads = _leads(row, columns, live, ACROSS)
        if ACROSS == 2:
            scores = tl.load(row.scores_ptr + tl.where(leads, columns, columns ^ 1), live, 0.0)
        exact = ~(scores <= threshold)  # a NaN score is exact too
        if RULE == "keep":
            is_tied = live & (scores == threshold)
            tied = (is_tied & leads).to(tl.int32)
            exact |= is_tied & (tl.cumsum(tied, 0) <= ties)
            ties -= tl.sum(tied, 0)
        exact |= (columns >= near_first) & (columns <= near_last)
        exact |= ((columns >= sink_first) & (columns < sink_end)) | is_dense
        if mean_spreads_ptr is not None:
            unlisted = tl.where(live & ~exact, scores, NEG_INF)
            sums = _add_spreads(sums, row, value_spreads_ptr, columns, unlisted)
        if ACROSS == 2 and weighted_counts_ptr is None:
            exact &= leads
        counts = record(list_row, counts, key_blocks, columns, exact, ACROSS)
    store_counts(list_row, counts)
    if mean_spreads_ptr is not None:
        total = tl.maximum(sums.total, 1.0)
        tl.store(mean_spreads_ptr + 2 * index, tl.exp2(sums.logit_spread / total))
        tl.store(mean_spreads_ptr + 2 * index + 1, tl.exp2(sums.value_spread / total))
