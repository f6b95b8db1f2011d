"""The kernels that score key blocks by the block means of Q and K."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, dot, round_to
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.program import BLOCK, HIDDEN

SLICE = tl.constexpr(8)  # channels whose moments one program takes
SCORE_TILE = tl.constexpr(64)  # query blocks, and key blocks, that one program scores
_BLOCKS_AT_ONCE = tl.constexpr(256)  # key blocks in one iteration


@triton.jit
def _live_blocks(
    kinds_ptr: tl.tensor, head: tl.tensor, rows: tl.tensor, blocks: tl.tensor
) -> tl.tensor:
    live = rows < blocks
    if kinds_ptr is not None:
        live = tl.load(kinds_ptr + head * blocks + rows, live, HIDDEN) != HIDDEN
    return live


@kernel(triton.jit, pdl=True)
def moments_kernel(
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    plain_k_ptr: tl.tensor,
    plain_v_ptr: tl.tensor,
    blocks: tl.tensor,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    """Compute each channel's mean (centre) and variance over a KV head's block means of K.

    Grid: one program for each SLICE channels of each KV head. k_means is fp32
    [heads, blocks, BLOCK_D], and hidden blocks do not count. The outputs are the fields of
    `Moments`.
    """
    pdl_wait()
    head = (tl.program_id(0) // (BLOCK_D // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (BLOCK_D // SLICE) * SLICE + tl.arange(0, SLICE)
    k_means_ptr += head * blocks * BLOCK_D
    rows = tl.arange(0, _BLOCKS_AT_ONCE)[:, None]
    total = tl.zeros([_BLOCKS_AT_ONCE, SLICE], tl.float32)
    counted = tl.zeros([_BLOCKS_AT_ONCE, 1], tl.int32)
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        live = _live_blocks(kinds_ptr, head, first + rows, blocks)
        total += tl.load(k_means_ptr + (first + rows) * BLOCK_D + channels, live, 0.0)
        counted += live.to(tl.int32)
    count = blocks if kinds_ptr is None else tl.maximum(tl.sum(counted), 1)
    centre = tl.sum(total, 0) / count
    total = tl.zeros([_BLOCKS_AT_ONCE, SLICE], tl.float32)
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        live = _live_blocks(kinds_ptr, head, first + rows, blocks)
        x = tl.load(k_means_ptr + (first + rows) * BLOCK_D + channels, live, 0.0)
        x = tl.where(live, x - centre[None, :], 0.0)
        total += x * x
        if plain_k_ptr is not None:
            at = plain_k_ptr + (head * blocks + first + rows) * BLOCK_D + channels
            tl.store(at, round_to(x, at.dtype.element_ty), first + rows < blocks)
    tl.store(centre_ptr + head * BLOCK_D + channels, centre)
    tl.store(variance_ptr + head * BLOCK_D + channels, tl.sum(total, 0) / count)
    if plain_v_ptr is not None:
        share = blocks * (BLOCK_DV * SLICE // BLOCK_D)
        start = tl.program_id(0).to(tl.int64) * share
        for first in range(0, share, _BLOCKS_AT_ONCE * SLICE):
            entries = first + tl.arange(0, _BLOCKS_AT_ONCE * SLICE)
            mean = tl.load(v_means_ptr + start + entries, entries < share)
            mean = round_to(mean, plain_v_ptr.dtype.element_ty)
            tl.store(plain_v_ptr + start + entries, mean, entries < share)


@triton.jit
def _query_means(
    q_means_ptr: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    BLOCK_D: tl.constexpr,
    DOWN: tl.constexpr,
) -> tl.tensor:
    """Load the means of the query blocks `rows`. If DOWN is 2, each pair gets its common mean."""
    if DOWN == 1:
        means = tl.load(q_means_ptr + rows * BLOCK_D)
    else:
        first = rows // 2 * 2
        length = tl.minimum(queries - first * BLOCK, 2 * BLOCK)
        second_share = tl.maximum(length - BLOCK, 0).to(tl.float32) / length.to(tl.float32)
        second = tl.load(q_means_ptr + (first + 1) * BLOCK_D, length > BLOCK, 0.0)
        means = tl.load(q_means_ptr + first * BLOCK_D) * (1 - second_share) + second * second_share
    return means


@kernel(triton.jit, pdl=True)
def score_kernel(
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    BLOCK_D: tl.constexpr,
    CHUNK: tl.constexpr,
    DOWN: tl.constexpr,
) -> None:
    """Compute `scores = scale * log2(e) * q_means @ (k_means - centre).T`, so each row has mean 0.

    Grid: one program for each SCORE_TILE x SCORE_TILE scores of each query head, for `row_count`
    query blocks from `first_row`. scores is fp32 [heads * row_count, list_width]. A score near the
    threshold decides a whole block, so the dot is in fp32. For blocks of 128 queries DOWN is 2, and
    their two rows are equal.
    """
    pdl_wait()
    tl.static_assert(SCORE_TILE == BLOCK)  # so that the tiles of a row fill `list_width`
    blocks = tl.cdiv(keys, BLOCK)
    across, down = tl.cdiv(blocks, SCORE_TILE), tl.cdiv(row_count, SCORE_TILE)
    head = tl.program_id(0) // (across * down)
    local = tl.program_id(0) // across % down * SCORE_TILE + tl.arange(0, SCORE_TILE)
    columns = tl.program_id(0) % across * SCORE_TILE + tl.arange(0, SCORE_TILE)
    q_means_ptr += head.to(tl.int64) * tl.cdiv(queries, BLOCK) * BLOCK_D
    rows = first_row + tl.minimum(local, row_count - 1)[:, None]
    k_means_ptr += (head // group).to(tl.int64) * blocks * BLOCK_D
    centre_ptr += (head // group).to(tl.int64) * BLOCK_D
    scores = tl.zeros([SCORE_TILE, SCORE_TILE], tl.float32)
    for chunk in range(0, BLOCK_D, CHUNK):
        channels = chunk + tl.arange(0, CHUNK)[None, :]
        q = _query_means(q_means_ptr + channels, rows, queries, BLOCK_D, DOWN)
        k = tl.load(k_means_ptr + (tl.minimum(columns, blocks - 1)[:, None] * BLOCK_D + channels))
        scores = dot(q, (k - tl.load(centre_ptr + channels)).T, scores)
    scores = tl.where((columns < blocks)[None, :], scores * (scale * LOG2E), 0.0)
    scores_ptr += head.to(tl.int64) * row_count * across * SCORE_TILE
    at = local[:, None] * (across * SCORE_TILE) + columns[None, :]
    tl.store(scores_ptr + at, scores, (local < row_count)[:, None])
