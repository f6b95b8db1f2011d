"""The kernel that turns each row of Sol's scores into a row of its `BlockList`."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, LOWEST, NEG_INF
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse import blocks as method
from torchattn_ops.ops.sparse.lists.record import (
    RUN,
    KeyBlocks,
    kinds_of,
    no_counts,
    record,
    store_counts,
    summary_logs,
)
from torchattn_ops.ops.sparse.program import BLOCK, HIDDEN, BlockList, list_width

_LEAST_SPREAD = tl.constexpr(method.LEAST_SPREAD)


class Row(NamedTuple):
    scores_ptr: tl.tensor
    key_blocks: KeyBlocks
    logit_spreads_ptr: tl.tensor  # by content; see content/spread.py


@triton.jit
def _log_spreads(spreads_ptr: tl.tensor, key_blocks: KeyBlocks, columns: tl.tensor) -> tl.tensor:
    spreads = tl.load(
        spreads_ptr + key_blocks.first + columns, columns * BLOCK < key_blocks.keys, 0.0
    )
    return tl.log2(tl.maximum(spreads, _LEAST_SPREAD))


@triton.jit
def _scores(row: Row, columns: tl.tensor) -> tl.tuple:
    """The scores, and which blocks are not hidden."""
    filled = kinds_of(row.key_blocks, columns) != HIDDEN
    return tl.load(row.scores_ptr + columns, filled, 0.0), filled


@triton.jit
def _finish_scores(row: Row, BY_ROWS: tl.constexpr) -> tl.tuple:
    """Add what content gives each block, and set hidden ones to -inf. Returns their range."""
    low, high = tl.full([RUN], -NEG_INF, tl.float32), tl.full([RUN], NEG_INF, tl.float32)
    width = list_width(tl.cdiv(row.key_blocks.keys, BLOCK))
    for first in range(0, width, RUN):
        columns = first + tl.arange(0, RUN)
        scores, filled = _scores(row, columns)
        if row.logit_spreads_ptr is not None:
            scores += 2 * _log_spreads(row.logit_spreads_ptr, row.key_blocks, columns)
            if not BY_ROWS:
                scores += summary_logs(row.key_blocks, columns)
        low = tl.minimum(low, tl.where(filled, scores, -NEG_INF))
        scores = tl.where(filled, scores, NEG_INF)
        high = tl.maximum(high, scores)
        tl.store(row.scores_ptr + columns, scores, columns < width)
    tl.debug_barrier()  # other threads may read them
    return tl.min(low, 0), tl.max(high, 0)


@triton.jit
def _mean(row: Row, centre: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """Of the scores less `centre`, or of the squares of that."""
    total, count = tl.zeros([RUN], tl.float32), tl.zeros([RUN], tl.float32)
    for first in range(0, tl.cdiv(row.key_blocks.keys, BLOCK), RUN):
        scores, filled = _scores(row, first + tl.arange(0, RUN))
        scores = tl.where(filled, scores - centre, 0.0)
        total += scores * scores if SQUARE else scores
        count += filled.to(tl.float32)
    return tl.sum(total, 0) / tl.maximum(tl.sum(count, 0), 1.0)


@triton.jit
def _count_above(row: Row, cut: tl.tensor) -> tl.tensor:
    count, width = tl.zeros([RUN], tl.int32), list_width(tl.cdiv(row.key_blocks.keys, BLOCK))
    for first in range(0, width, RUN):
        columns = first + tl.arange(0, RUN)
        count += (~(tl.load(row.scores_ptr + columns, columns < width, NEG_INF) <= cut)).to(
            tl.int32
        )
    return tl.sum(count, 0)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    """The floats in their order, numbered from zero."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    size = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def _find_cut(row: Row, kept: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """A score, and how many blocks of that score make `kept` with those above it, or NaN.

    Halving the range of values mostly ends within a few trips. Halving that of ranks always ends.
    """
    below, cut = _rank_of(tl.maximum(low, LOWEST)) - 1, _rank_of(tl.maximum(high, LOWEST))
    above, trip = _count_above(row, _score_of(cut)), 0
    while (cut - below > 1) & (above < kept):
        middle = _rank_of(_score_of(below) / 2 + _score_of(cut) / 2)
        by_value = (trip < 20) & (middle > below) & (middle < cut)
        middle = tl.where(by_value, middle, (below + cut) >> 1)
        count = _count_above(row, _score_of(middle))
        cut, above = tl.where(count <= kept, middle, cut), tl.where(count <= kept, count, above)
        below, trip = tl.where(count <= kept, below, middle), trip + 1
    return _score_of(cut), kept - above


class Mix(NamedTuple):
    """Sums over a row's summaries, each weighted by 2^(its score - top)."""

    top: tl.tensor
    total: tl.tensor
    of_logits: tl.tensor  # the log2 of their spreads
    of_values: tl.tensor


@triton.jit
def _mix_in(
    mix: Mix, row: Row, value_spreads_ptr: tl.tensor, columns: tl.tensor, scores: tl.tensor
) -> Mix:
    top = tl.maximum(mix.top, tl.max(scores, 0))
    weights, decay = tl.exp2(scores - top), tl.exp2(mix.top - top)
    of_logits = tl.sum(weights * _log_spreads(row.logit_spreads_ptr, row.key_blocks, columns), 0)
    of_values = tl.sum(weights * _log_spreads(value_spreads_ptr, row.key_blocks, columns), 0)
    return Mix(
        top=top,
        total=mix.total * decay + tl.sum(weights, 0),
        of_logits=mix.of_logits * decay + of_logits,
        of_values=mix.of_values * decay + of_values,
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
    PAD: tl.constexpr,
    RULE: tl.constexpr,
    BY_ROWS: tl.constexpr,
    SUMMARIES: tl.constexpr,
) -> None:
    """One program for each row of the list. It writes the summary bias over the row's scores.

    Without `weighted_counts_ptr`, the indices and counts are sol_blocks' results. `reach` is 1 for
    neighbours, and far below zero for none.
    """
    pdl_wait()
    index, blocks, q_blocks = tl.program_id(0), tl.cdiv(keys, BLOCK), tl.cdiv(queries, BLOCK)
    head, block = index // row_count, first_row + index % row_count
    local_kv, start = (head // group).to(tl.int64), index.to(tl.int64) * list_width(blocks)
    key_blocks = KeyBlocks(keys, local_kv * blocks, kinds_ptr, summary_logs_ptr)
    row = Row(scores_ptr + start, key_blocks, logit_spreads_ptr)
    if weighted_counts_ptr is None:
        at = (first_head * group + head).to(tl.int64) * q_blocks + block
        own = BlockList(indices_ptr + at * blocks, counts_ptr + at, None, None)
    else:
        own = BlockList(
            indices=indices_ptr + start,
            counts=counts_ptr + index,
            weighted_counts=weighted_counts_ptr + index,
            summary_bias=row.scores_ptr if SUMMARIES else None,
        )

    if RULE == "keep" or logit_spreads_ptr is not None:
        low, high = _finish_scores(row, BY_ROWS)
    if RULE == "keep":
        threshold, ties = _find_cut(row, kept, low, high)
    elif RULE == "diag":
        channels = tl.arange(0, PAD)
        q = tl.load(q_means_ptr + (head.to(tl.int64) * q_blocks + block) * PAD + channels)
        q *= scale * LOG2E
        variance = tl.sum(q * q * tl.load(variance_ptr + local_kv * PAD + channels), 0)
        threshold = tau * tl.sqrt_rn(variance + 1e-6)
    else:  # by position, the scores' mean is zero already
        centre = 0.0 if logit_spreads_ptr is None else _mean(row, 0.0, SQUARE=False)
        threshold = centre + tau * tl.sqrt_rn(_mean(row, centre, SQUARE=True) + 1e-6)
    position = keys - queries + block * BLOCK  # of the block's first query
    near_first, near_last = position // BLOCK - reach, (position + BLOCK - 1) // BLOCK + reach
    is_dense = (block >= sink_rows_first) & (block < sink_rows_end)

    counts, zero = no_counts(), tl.zeros([], tl.float32)
    mix = Mix(top=zero + LOWEST, total=zero, of_logits=zero, of_values=zero)
    for first in range(0, list_width(blocks), RUN):
        columns = first + tl.arange(0, RUN)
        scores, filled = _scores(row, columns)
        exact = ~(scores <= threshold)  # or NaN
        if RULE == "keep":
            tied = (filled & (scores == threshold)).to(tl.int32)
            exact |= (tied != 0) & (tl.cumsum(tied, 0) <= ties)
            ties -= tl.sum(tied, 0)
        exact |= (columns >= near_first) & (columns <= near_last)
        exact |= ((columns >= sink_first) & (columns < sink_end)) | is_dense
        if mean_spreads_ptr is not None:
            unlisted = tl.where(filled & ~exact, scores, NEG_INF)
            mix = _mix_in(mix, row, value_spreads_ptr, columns, unlisted)
        counts = record(own, counts, key_blocks, columns, exact)
    store_counts(own, counts)
    if mean_spreads_ptr is not None:
        total = tl.maximum(mix.total, 1.0)
        tl.store(mean_spreads_ptr + 2 * index, tl.exp2(mix.of_logits / total))
        tl.store(mean_spreads_ptr + 2 * index + 1, tl.exp2(mix.of_values / total))
