"""Kernels that choose Sol's exact blocks.

For each query block they write a list of its exact key blocks, and a bias for each block mean:
log2 of the block's length, or -inf where the block is exact. A ragged last block needs a mask,
so it is never listed; its bias alone says that it is exact.
"""

import triton
import triton.language as tl

from .softmax import LOG2E, NEG_INF, dot
from .statistics import SLICE
from .tiles import SIZES


@triton.jit(do_not_specialize=SIZES)
def moments_kernel(
    k_means_ptr: tl.tensor, moments_ptr: tl.tensor, blocks: tl.tensor, PAD: tl.constexpr
) -> None:
    """Each channel's mean and variance over a head's key blocks, a slice in each program."""
    head = (tl.program_id(0) // (PAD // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (PAD // SLICE) * SLICE + tl.arange(0, SLICE)
    k_means_ptr += head * blocks * PAD
    rows = tl.arange(0, 256)[:, None]
    total = tl.zeros([256, SLICE], tl.float32)
    for first in range(0, blocks, 256):
        total += tl.load(k_means_ptr + (first + rows) * PAD + channels, first + rows < blocks, 0.0)
    mean = tl.sum(total, 0) / blocks
    total = tl.zeros([256, SLICE], tl.float32)
    for first in range(0, blocks, 256):
        x = tl.load(k_means_ptr + (first + rows) * PAD + channels, first + rows < blocks, 0.0)
        x = tl.where(first + rows < blocks, x - mean[None, :], 0.0)
        total += x * x
    tl.store(moments_ptr + head * 2 * PAD + channels, mean)
    tl.store(moments_ptr + (head * 2 + 1) * PAD + channels, tl.sum(total, 0) / blocks)


@triton.jit(do_not_specialize=SIZES)
def score_kernel(
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    PAD: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Scores less their row's mean, for the query blocks [first_row, first_row + row_count).

    One program for each 64 x 64 of each head. A score near the threshold decides a whole block,
    so this is done in fp32.
    """
    blocks = tl.cdiv(tokens, 64)
    across, down = tl.cdiv(blocks, 64), tl.cdiv(row_count, 64)
    head = tl.program_id(0) // (across * down)
    local = tl.program_id(0) // across % down * 64 + tl.arange(0, 64)
    columns = tl.program_id(0) % across * 64 + tl.arange(0, 64)
    q_means_ptr += (head.to(tl.int64) * blocks + first_row) * PAD
    k_means_ptr += (head // group).to(tl.int64) * blocks * PAD
    moments_ptr += (head // group).to(tl.int64) * 2 * PAD
    scores = tl.zeros([64, 64], tl.float32)
    for piece in range(0, PAD, PIECE):
        channels = piece + tl.arange(0, PIECE)[None, :]
        q = tl.load(q_means_ptr + (tl.minimum(local, row_count - 1)[:, None] * PAD + channels))
        k = tl.load(k_means_ptr + (tl.minimum(columns, blocks - 1)[:, None] * PAD + channels))
        scores = dot(q, (k - tl.load(moments_ptr + channels)).T, scores)
    scores = tl.where((columns < blocks)[None, :], scores * (scale * LOG2E), 0.0)
    scores_ptr += head.to(tl.int64) * row_count * across * 64
    at = local[:, None] * (across * 64) + columns[None, :]
    tl.store(scores_ptr + at, scores, (local < row_count)[:, None])


@triton.jit(do_not_specialize=SIZES)
def select_kernel(
    q_means_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scale: tl.tensor,
    tau: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    sink_first: tl.tensor,
    sink_end: tl.tensor,
    sink_queries: tl.tensor,
    PAD: tl.constexpr,
    EXACT_VARIANCE: tl.constexpr,
) -> None:
    """One program for each query block. It replaces the block's scores by its bias."""
    choice, blocks = tl.program_id(0), tl.cdiv(tokens, 64)
    head, row = choice // row_count, first_row + choice % row_count
    width = tl.cdiv(blocks, 64) * 64
    lists_ptr += choice.to(tl.int64) * width
    scores_ptr += choice.to(tl.int64) * width

    if EXACT_VARIANCE:
        squares = tl.zeros([256], tl.float32)
        for first in range(0, width, 256):
            columns = first + tl.arange(0, 256)
            scores = tl.load(scores_ptr + columns, columns < width, 0.0)
            squares += scores * scores
        variance = tl.sum(squares, 0) / blocks
    else:
        channels = tl.arange(0, PAD)
        q = tl.load(q_means_ptr + (head.to(tl.int64) * blocks + row) * PAD + channels)
        spread = tl.load(moments_ptr + ((head // group).to(tl.int64) * 2 + 1) * PAD + channels)
        q *= scale * LOG2E
        variance = tl.sum(q * q * spread, 0)
    threshold = tau * tl.sqrt_rn(variance + 1e-6)
    dense = (row >= sink_first) & (row < sink_end) & (sink_queries != 0)

    count = tl.zeros([], tl.int32)
    for first in range(0, width, 256):
        columns = first + tl.arange(0, 256)
        exact = ~(tl.load(scores_ptr + columns, columns < width, 0.0) <= threshold)  # or NaN
        exact |= (
            (tl.abs(columns - row) <= 1) | (columns >= sink_first) & (columns < sink_end) | dense
        )
        length = tl.minimum(tokens - columns * 64, 64)
        bias = tl.log2(tl.maximum(length, 1).to(tl.float32))
        tl.store(
            scores_ptr + columns, tl.where(exact | (length <= 0), NEG_INF, bias), columns < width
        )
        listed = (exact & (length == 64)).to(tl.int32)
        tl.store(lists_ptr + count + tl.cumsum(listed, 0) - 1, columns, listed != 0)
        count += tl.sum(listed, 0)
    tl.store(counts_ptr + choice, count)
