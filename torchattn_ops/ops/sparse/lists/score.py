"""The kernels that score key blocks by the block means of Q and K."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, dot, narrowed
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.program import BLOCK, HIDDEN

SLICE = tl.constexpr(8)  # channels whose moments one program takes
SCORE_TILE = tl.constexpr(64)  # query blocks, and key blocks, that one program scores
_RUN = tl.constexpr(256)  # blocks that one trip of a loop takes


@triton.jit
def _filled(kinds_ptr: tl.tensor, head: tl.tensor, rows: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    filled = rows < blocks
    if kinds_ptr is not None:
        filled = tl.load(kinds_ptr + head * blocks + rows, filled, HIDDEN) != HIDDEN
    return filled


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
    PAD: tl.constexpr,
    PAD_V: tl.constexpr,
) -> None:
    """Each channel's mean and variance over a head's key blocks, a slice in each program.

    The plain means, which may be None, are as in `Moments`.
    """
    pdl_wait()
    head = (tl.program_id(0) // (PAD // SLICE)).to(tl.int64)
    channels = tl.program_id(0) % (PAD // SLICE) * SLICE + tl.arange(0, SLICE)
    k_means_ptr += head * blocks * PAD
    rows = tl.arange(0, _RUN)[:, None]
    total, counted = tl.zeros([_RUN, SLICE], tl.float32), tl.zeros([_RUN, 1], tl.int32)
    for first in range(0, blocks, _RUN):
        filled = _filled(kinds_ptr, head, first + rows, blocks)
        total += tl.load(k_means_ptr + (first + rows) * PAD + channels, filled, 0.0)
        counted += filled.to(tl.int32)
    count = blocks if kinds_ptr is None else tl.maximum(tl.sum(counted), 1)
    centre = tl.sum(total, 0) / count
    total = tl.zeros([_RUN, SLICE], tl.float32)
    for first in range(0, blocks, _RUN):
        filled = _filled(kinds_ptr, head, first + rows, blocks)
        x = tl.load(k_means_ptr + (first + rows) * PAD + channels, filled, 0.0)
        x = tl.where(filled, x - centre[None, :], 0.0)
        total += x * x
        if plain_k_ptr is not None:
            at = plain_k_ptr + (head * blocks + first + rows) * PAD + channels
            tl.store(at, narrowed(x, at.dtype.element_ty), first + rows < blocks)
    tl.store(centre_ptr + head * PAD + channels, centre)
    tl.store(variance_ptr + head * PAD + channels, tl.sum(total, 0) / count)
    if plain_v_ptr is not None:
        share = blocks * (PAD_V * SLICE // PAD)
        start = tl.program_id(0).to(tl.int64) * share
        for first in range(0, share, _RUN * SLICE):
            entries = first + tl.arange(0, _RUN * SLICE)
            mean = tl.load(v_means_ptr + start + entries, entries < share)
            mean = narrowed(mean, plain_v_ptr.dtype.element_ty)
            tl.store(plain_v_ptr + start + entries, mean, entries < share)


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
    PAD: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Scores less their row's mean, for the query blocks [first_row, first_row + row_count).

    A score near the threshold decides a whole block, so this is done in fp32.
    """
    pdl_wait()
    tl.static_assert(SCORE_TILE == BLOCK)  # so that the tiles of a row fill `list_width`
    blocks = tl.cdiv(keys, BLOCK)
    across, down = tl.cdiv(blocks, SCORE_TILE), tl.cdiv(row_count, SCORE_TILE)
    head = tl.program_id(0) // (across * down)
    local = tl.program_id(0) // across % down * SCORE_TILE + tl.arange(0, SCORE_TILE)
    columns = tl.program_id(0) % across * SCORE_TILE + tl.arange(0, SCORE_TILE)
    q_means_ptr += (head.to(tl.int64) * tl.cdiv(queries, BLOCK) + first_row) * PAD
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
