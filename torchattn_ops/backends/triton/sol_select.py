"""Kernels that choose Sol's exact blocks.

For each query block they write a list of its exact key blocks, and a bias for each block mean:
log2 of the block's length, or -inf where the block is exact. A ragged last block needs a mask,
so it is never listed; its bias alone says that it is exact.
"""

import triton
import triton.language as tl

from .softmax import LOG2E, NEG_INF, dot
from .statistics import SLICE

SELECT_ROWS = tl.constexpr(32)  # query blocks in one program


@triton.jit(do_not_specialize=["blocks"])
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


@triton.jit
def _scores(
    q_rows: tl.tensor,
    k_means_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Unscaled scores less their row's mean; zero past the last block."""
    scores = tl.zeros([SELECT_ROWS, 64], tl.float32)
    for piece in range(0, F.pad, 32):
        channels = piece + tl.arange(0, 32)
        q = tl.load(q_rows[:, None] + channels[None, :])
        k = tl.load(k_means_ptr + tl.minimum(columns, blocks - 1)[None, :] * F.pad + channels[:, None])
        scores = dot(q, k - tl.load(moments_ptr + channels)[:, None], scores)
    return tl.where((columns < blocks)[None, :], scores, 0.0)


@triton.jit(do_not_specialize=["group", "tokens", "first_row", "row_count", "sink_first", "sink_end", "sink_queries"])  # fmt: skip
def select_kernel(
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale: tl.tensor,
    tau: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    sink_first: tl.tensor,
    sink_end: tl.tensor,
    sink_queries: tl.tensor,
    F: tl.constexpr,
    EXACT_VARIANCE: tl.constexpr,
) -> None:
    """Choose for the query blocks [first_row, first_row + row_count) of each head."""
    blocks, programs = tl.cdiv(tokens, 64), tl.cdiv(row_count, SELECT_ROWS)
    width = tl.cdiv(blocks, 64) * 64
    head = (tl.program_id(0) // programs).to(tl.int64)
    local = tl.program_id(0) % programs * SELECT_ROWS + tl.arange(0, SELECT_ROWS)
    wanted = local < row_count
    rows = first_row + tl.minimum(local, row_count - 1)
    q_rows = q_means_ptr + head * blocks * F.pad + rows * F.pad
    k_means_ptr += head // group * blocks * F.pad
    moments_ptr += head // group * 2 * F.pad
    unit = scale * LOG2E

    if EXACT_VARIANCE:
        squares = tl.zeros([SELECT_ROWS, 64], tl.float32)
        for first in range(0, blocks, 64):
            columns = first + tl.arange(0, 64)
            scores = _scores(q_rows, k_means_ptr, moments_ptr, columns, blocks, F) * unit
            squares += scores * scores
        variance = tl.sum(squares, 1) / blocks
    else:
        channels = tl.arange(0, F.pad)
        q = tl.load(q_rows[:, None] + channels[None, :]) * unit
        variance = tl.sum(q * q * tl.load(moments_ptr + F.pad + channels)[None, :], 1)
    threshold = tau * tl.sqrt_rn(variance + 1e-6)
    dense = (rows >= sink_first) & (rows < sink_end) & (sink_queries != 0)

    lists_ptr += head * row_count * width
    bias_ptr += head * row_count * width
    row_start = (local * width)[:, None]
    counts = tl.zeros([SELECT_ROWS], tl.int32)
    for first in range(0, blocks, 64):
        columns = first + tl.arange(0, 64)
        scores = _scores(q_rows, k_means_ptr, moments_ptr, columns, blocks, F) * unit
        exact = (scores > threshold[:, None]) | (tl.abs(rows[:, None] - columns[None, :]) <= 1)
        exact |= ((columns >= sink_first) & (columns < sink_end))[None, :] | dense[:, None]
        length = tl.minimum(tokens - columns * 64, 64)
        bias = tl.where(length > 0, tl.log2(tl.maximum(length, 1).to(tl.float32)), NEG_INF)
        bias = tl.where(exact, NEG_INF, bias[None, :])
        tl.store(bias_ptr + row_start + columns[None, :], bias, mask=wanted[:, None])
        listed = (exact & (length == 64)[None, :]).to(tl.int32)
        place = counts[:, None] + tl.cumsum(listed, 1) - 1
        tl.store(lists_ptr + row_start + place, columns[None, :], wanted[:, None] & (listed != 0))
        counts += tl.sum(listed, 1)
    tl.store(counts_ptr + head * row_count + local, counts, mask=wanted)
