"""The kernels that write Sol's `BlockList` from the block means of Q and K."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device.numbers import LOG2E, NEG_INF, dot
from ..launch import kernel
from ..prepare.statistics import SLICE
from .program import BLOCK, list_width

SCORE_TILE = tl.constexpr(64)  # query blocks, and key blocks, that one program scores
_RUN = tl.constexpr(256)  # blocks that one trip of a loop takes


@kernel(triton.jit)
def moments_kernel(
    k_means_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    blocks: tl.tensor,
    PAD: tl.constexpr,
) -> None:
    """Each channel's mean and variance over a head's key blocks, a slice in each program."""
    head = (tl.program_id(0) // (PAD // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (PAD // SLICE) * SLICE + tl.arange(0, SLICE)
    k_means_ptr += head * blocks * PAD
    rows = tl.arange(0, _RUN)[:, None]
    total = tl.zeros([_RUN, SLICE], tl.float32)
    for first in range(0, blocks, _RUN):
        total += tl.load(k_means_ptr + (first + rows) * PAD + channels, first + rows < blocks, 0.0)
    centre = tl.sum(total, 0) / blocks
    total = tl.zeros([_RUN, SLICE], tl.float32)
    for first in range(0, blocks, _RUN):
        x = tl.load(k_means_ptr + (first + rows) * PAD + channels, first + rows < blocks, 0.0)
        x = tl.where(first + rows < blocks, x - centre[None, :], 0.0)
        total += x * x
    tl.store(centre_ptr + head * PAD + channels, centre)
    tl.store(variance_ptr + head * PAD + channels, tl.sum(total, 0) / blocks)


@kernel(triton.jit)
def score_kernel(
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    PAD: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Scores less their row's mean, for the query blocks [first_row, first_row + row_count).

    A score near the threshold decides a whole block, so this is done in fp32.
    """
    tl.static_assert(SCORE_TILE == BLOCK)  # so that the tiles of a row fill `list_width`
    blocks = tl.cdiv(keys, BLOCK)
    across, down = tl.cdiv(blocks, SCORE_TILE), tl.cdiv(row_count, SCORE_TILE)
    head = tl.program_id(0) // (across * down)
    local = tl.program_id(0) // across % down * SCORE_TILE + tl.arange(0, SCORE_TILE)
    columns = tl.program_id(0) % across * SCORE_TILE + tl.arange(0, SCORE_TILE)
    q_means_ptr += (head.to(tl.int64) * blocks + first_row) * PAD
    k_means_ptr += (head // group).to(tl.int64) * blocks * PAD
    centre_ptr += (head // group).to(tl.int64) * PAD
    scores = tl.zeros([SCORE_TILE, SCORE_TILE], tl.float32)
    for piece in range(0, PAD, PIECE):
        channels = piece + tl.arange(0, PIECE)[None, :]
        q = tl.load(q_means_ptr + (tl.minimum(local, row_count - 1)[:, None] * PAD + channels))
        k = tl.load(k_means_ptr + (tl.minimum(columns, blocks - 1)[:, None] * PAD + channels))
        scores = dot(q, (k - tl.load(centre_ptr + channels)).T, scores)
    scores = tl.where((columns < blocks)[None, :], scores * (scale * LOG2E), 0.0)
    scores_ptr += head.to(tl.int64) * row_count * across * SCORE_TILE
    at = local[:, None] * (across * SCORE_TILE) + columns[None, :]
    tl.store(scores_ptr + at, scores, (local < row_count)[:, None])


class Rule(NamedTuple):
    """Which key blocks are exact for one query block."""

    threshold: tl.tensor
    block: tl.tensor  # its neighbours are
    sink_first: tl.tensor  # so are [sink_first, sink_end)
    sink_end: tl.tensor
    dense: tl.tensor  # all are


@triton.jit
def _is_exact(rule: Rule, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    exact = ~(scores <= rule.threshold)  # or NaN
    in_sink = (columns >= rule.sink_first) & (columns < rule.sink_end)
    return exact | ((tl.abs(columns - rule.block) <= 1) | in_sink | rule.dense)


@kernel(triton.jit)
def select_kernel(
    q_means_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    cut_counts_ptr: tl.tensor,
    scale: tl.tensor,
    tau: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    sink_first: tl.tensor,
    sink_end: tl.tensor,
    sink_queries: tl.tensor,
    PAD: tl.constexpr,
    EXACT_VARIANCE: tl.constexpr,
) -> None:
    """One program for each row of the list. It writes the summary bias over the row's scores."""
    row, blocks = tl.program_id(0), tl.cdiv(keys, BLOCK)
    head, block = row // row_count, first_row + row % row_count
    width = list_width(blocks)
    indices_ptr += row.to(tl.int64) * width
    scores_ptr += row.to(tl.int64) * width

    if EXACT_VARIANCE:
        squares = tl.zeros([_RUN], tl.float32)
        for first in range(0, width, _RUN):
            columns = first + tl.arange(0, _RUN)
            scores = tl.load(scores_ptr + columns, columns < width, 0.0)
            squares += scores * scores
        variance = tl.sum(squares, 0) / blocks
    else:
        channels = tl.arange(0, PAD)
        q = tl.load(q_means_ptr + (head.to(tl.int64) * blocks + block) * PAD + channels)
        spread = tl.load(variance_ptr + (head // group).to(tl.int64) * PAD + channels)
        q *= scale * LOG2E
        variance = tl.sum(q * q * spread, 0)
    rule = Rule(
        threshold=tau * tl.sqrt_rn(variance + 1e-6),
        block=block,
        sink_first=sink_first,
        sink_end=sink_end,
        dense=(block >= sink_first) & (block < sink_end) & (sink_queries != 0),
    )

    is_cut = _is_exact(rule, blocks - 1, tl.load(scores_ptr + blocks - 1)) & (keys % BLOCK != 0)
    tl.store(cut_counts_ptr + row, is_cut.to(tl.int32))
    tl.debug_barrier()  # the loop overwrites that score
    count = tl.zeros([], tl.int32)
    for first in range(0, width, _RUN):
        columns = first + tl.arange(0, _RUN)
        exact = _is_exact(rule, columns, tl.load(scores_ptr + columns, columns < width, 0.0))
        length = tl.minimum(keys - columns * BLOCK, BLOCK)
        bias = tl.log2(tl.maximum(length, 1).to(tl.float32))
        bias = tl.where(exact | (length <= 0), NEG_INF, bias)
        tl.store(scores_ptr + columns, bias, columns < width)
        listed = (exact & (length == BLOCK)).to(tl.int32)
        tl.store(indices_ptr + count + tl.cumsum(listed, 0) - 1, columns, listed != 0)
        count += tl.sum(listed, 0)
    tl.store(counts_ptr + row, count)
