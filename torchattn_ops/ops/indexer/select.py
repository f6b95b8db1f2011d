"""The indexer's second kernel, which finds each query's highest scores.

A program holds a chunk of a row in registers, and keeps that chunk's `topk` best. What a row's
chunks keep are the candidates of the next *level*, which is one more launch, until one chunk holds
them all. The candidates stay in the order of their columns, so the earlier of equal scores wins.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.indexer.program import Ranges, load_range

ROW_ALIGNMENT = 16  # in elements, of the rows that the kernel reads

_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)
_HIDDEN = tl.constexpr(-0x7F800000)  # the ordinal of -inf


@triton.jit
def _ordinal(bits: tl.tensor) -> tl.tensor:
    """Map fp32's bits to int32 in the same order. The zeros are equal, and a NaN is the highest."""
    size, sign = bits & 0x7FFFFFFF, bits >> 31  # a `where` on the sign aborts Triton 3.9 on gfx942
    return tl.where(size > 0x7F800000, 0x7F800001, (size ^ sign) - sign)


@triton.jit
def _threshold(ordinal: tl.tensor, topk: tl.tensor) -> tl.tuple:
    """Bisect for a bound such that the `topk` best are those above it and the first of those at it.

    Returns the bound, which is above `_HIDDEN`; the most to take of those at it; and how many are
    taken in all.
    """
    low, high = tl.full([], _HIDDEN + 1, tl.int32), tl.max(ordinal)
    from_low, above_high = tl.sum((ordinal >= low).to(tl.int32)), tl.zeros([], tl.int32)
    while (from_low > topk) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, with no overflow
        count = tl.sum((ordinal >= middle).to(tl.int32))
        enough = count >= topk
        low, from_low = tl.where(enough, middle, low), tl.where(enough, count, from_low)
        high, above_high = tl.where(enough, high, middle - 1), tl.where(enough, above_high, count)
    return low, tl.where(from_low > topk, topk - above_high, topk), tl.minimum(from_low, topk)


@kernel(triton.jit, pdl=True)
def indexer_select_kernel(
    scores_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    kept_scores_ptr: tl.tensor,
    kept_columns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    start_stride: tl.tensor,
    end_stride: tl.tensor,
    row_units: tl.tensor,
    kept_units: tl.tensor,
    first_query: tl.tensor,
    chunks: tl.tensor,
    level: tl.tensor,
    width: tl.tensor,
    topk: tl.tensor,
    CHUNK: tl.constexpr,
    MOST_KEPT: tl.constexpr,
) -> None:
    """Run one level of the selection. Grid: `chunks` programs for each query from `first_query` on.

    - scores: int32 [queries, row_units * ROW_ALIGNMENT]. At level 0 they are fp32's bits, and
      columns is None. Later, they and columns are what the level before kept.
    - kept_scores (as ordinals), kept_columns: int32 [queries, kept_units * ROW_ALIGNMENT].
    - out: int32 [m, topk]. A query whose live candidates fit one chunk goes there, and takes no
      part in later levels, so the work follows the range and not the width.
    """
    pdl_wait()
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    ranges = Ranges(starts_ptr, ends_ptr, start_stride, end_stride, width)
    start, end = load_range(ranges, first_query + row)
    first = start // _ALIGNMENT * _ALIGNMENT
    count = tl.maximum(end - first, 1)  # even an empty range has its -1s to write
    for _ in range(level):
        count = tl.where(count > CHUNK, tl.cdiv(count, CHUNK) * topk, 0)
    if columns_ptr is not None:
        first, start, end = 0, 0, count

    if chunk * CHUNK < count:
        index = first + chunk * CHUNK + tl.arange(0, CHUNK)
        # A mask in whole units allows wide loads.
        at, readable = (
            row * row_units * _ALIGNMENT + index,
            index < tl.cdiv(end, _ALIGNMENT) * _ALIGNMENT,
        )
        ordinal = tl.load(scores_ptr + at, readable, 0)
        if columns_ptr is None:
            ordinal, column = _ordinal(ordinal), index
        else:
            column = tl.load(columns_ptr + at, readable, 0)
        ordinal = tl.where((index >= start) & (index < end), ordinal, _HIDDEN)

        bound, ties, found = _threshold(ordinal, topk)
        # One scan counts those above the bound in its low half, and those at it in its high half.
        before = tl.cumsum(tl.where(ordinal > bound, 1, tl.where(ordinal == bound, 1 << 16, 0)), 0)
        is_chosen = (ordinal > bound) | ((ordinal == bound) & (before >> 16 <= ties))
        place = (before & 0xFFFF) + tl.minimum(before >> 16, ties) - 1
        rest = found + tl.arange(0, MOST_KEPT)
        if count <= CHUNK:
            to = out_ptr + (first_query + row) * topk
            tl.store(to + place, column, is_chosen)
            tl.store(to + rest, -1, rest < topk)
        else:
            kept = row * kept_units * _ALIGNMENT + chunk * topk
            tl.store(kept_columns_ptr + kept + place, column, is_chosen)
            tl.store(kept_scores_ptr + kept + place, ordinal, is_chosen)
            tl.store(kept_scores_ptr + kept + rest, _HIDDEN, rest < topk)
