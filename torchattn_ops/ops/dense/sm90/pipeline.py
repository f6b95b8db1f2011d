"""The schedule of a Sage program on Hopper, its TMA pipeline, and the scores of each tile.

The schedule runs backwards over the keys, so that the partial tiles come first. Those at a window's
left edge are moved up to join them.

For iteration i, `load_stage` loads K of tile i and V of tile `i - lag`. With a lag of one, a stage
holds the operands of the two wgmmas that are issued together: one tile's QK^T and the previous
tile's PV.

A program of one warpgroup issues its own loads. Two consumer warpgroups share a pipeline, which a
producer warp refills as they arrive at its empty barriers.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import TINY
from torchattn_ops.common.device.promotion import scale_and_penalty
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, with_bias, with_mask
from torchattn_ops.common.device.visibility import KeyRange, visible
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, mbarrier, tma_load
from torchattn_ops.ops.dense.key_mask import MASK_BLOCK, MaskBlocks, mask_block_at, scheduled_keys


class Schedule(NamedTuple):
    """The tiles of keys that a program visits, and where to find them."""

    seen: KeyRange
    iterations: gl.tensor
    n_partial: gl.tensor  # this many iterations, the first ones, are over partial tiles
    n_full: gl.tensor  # the other iterations; None unless a window has a left edge
    lag: gl.tensor  # 0 or 1: how many tiles V is behind K
    storage_tile: gl.tensor  # the sequence's first tile in the quantised K and V
    entries_ptr: gl.tensor  # the tiles' entries, from the first on; None at "full"
    batch: gl.tensor  # with `kv_head`, the TMA coordinates at "full"
    kv_head: gl.tensor
    key_bias_ptr: gl.tensor  # this and `mask_blocks` are None without a key mask
    mask_blocks: MaskBlocks


class KVPipeline(NamedTuple):
    """The pipeline as a consumer sees it."""

    pipe: sm90.Pipeline
    empty_barriers: gl.tensor  # one for each stage; None unless there is a producer warp


@gluon.jit
def count_iterations(seen: KeyRange, mask_blocks: MaskBlocks, FMT: gl.constexpr) -> gl.tuple:
    """Count all the iterations, and the partial ones. The 16-bit loop's first is always partial."""
    if mask_blocks is None:
        iterations = gl.cdiv(seen.end, FMT.tile) - seen.first_tile
        n_full = seen.end_of_full_tiles - seen.first_full_tile
        if not FMT.weights_8bit:
            n_full = gl.minimum(n_full, iterations - 1)
    else:
        iterations = gl.cdiv(scheduled_keys(mask_blocks, seen.end), FMT.tile)
        n_full = mask_blocks.n_full * (MASK_BLOCK // FMT.tile)
    return iterations, iterations - n_full


@gluon.jit
def tile_of(schedule: Schedule, iteration: gl.tensor, FMT: gl.constexpr) -> gl.tensor:
    """Return an iteration's tile. Past the end of the schedule, it is the last iteration's."""
    tile = gl.maximum(schedule.iterations - 1 - iteration, 0)
    if schedule.n_full is not None:
        seen, n_full = schedule.seen, schedule.n_full
        leading = seen.first_full_tile - seen.first_tile
        moved = gl.where(tile < n_full, leading, gl.where(tile < n_full + leading, -n_full, 0))
        tile += seen.first_tile + moved
    if schedule.mask_blocks is not None:
        parts: gl.constexpr = MASK_BLOCK // FMT.tile
        tile = mask_block_at(schedule.mask_blocks, tile * FMT.tile) * parts + tile % parts
    return tile


@gluon.jit
def load_stage(
    pipe: sm90.Pipeline, schedule: Schedule, iteration: gl.tensor, FMT: gl.constexpr
) -> None:
    """Issue an iteration's TMA loads, unless it is past the end of the schedule."""
    k_tile = tile_of(schedule, iteration, FMT)
    v_tile = tile_of(schedule, gl.maximum(iteration - schedule.lag, 0), FMT)
    wanted = iteration < schedule.iterations + schedule.lag
    if FMT.quantised:
        sm90.load_stage(
            pipe, iteration, schedule.storage_tile + k_tile, schedule.storage_tile + v_tile, wanted
        )
    else:  # TMA fills what lies past the keys or the channels with zeros
        stage, full_barrier = sm90.expect_tma(pipe, iteration, wanted)
        k_at, v_at = k_tile * FMT.tile, v_tile * FMT.tile
        batch, head = schedule.batch, schedule.kv_head
        tma_load(pipe.k_desc, [batch, head, k_at, 0], full_barrier, pipe.k.index(stage), wanted)
        tma_load(pipe.v_desc, [batch, head, v_at, 0], full_barrier, pipe.v.index(stage), wanted)


@gluon.jit
def load_ahead(kv: KVPipeline, schedule: Schedule, iteration: gl.tensor, FMT: gl.constexpr) -> None:
    """Refill the previous iteration's stage, unless a producer warp does that."""
    if kv.empty_barriers is None:
        load_stage(kv.pipe, schedule, iteration + kv.pipe.k.shape[0] - 1, FMT)


@gluon.jit
def release_stage(kv: KVPipeline, iteration: gl.tensor) -> None:
    """Release an iteration's stage. Call it once the wgmmas that read the stage have finished."""
    barrier()
    if kv.empty_barriers is not None:
        mbarrier.arrive(kv.empty_barriers.index(iteration % kv.pipe.k.shape[0]))


@gluon.jit
def producer_loop(kv: KVPipeline, schedule: Schedule, FMT: gl.constexpr) -> None:
    """Refill each stage as the consumers release it. Every stage has been loaded once before."""
    stages: gl.constexpr = kv.pipe.k.shape[0]
    for iteration in range(stages, schedule.iterations + schedule.lag):
        mbarrier.wait(kv.empty_barriers.index(iteration % stages), (iteration // stages - 1) & 1)
        load_stage(kv.pipe, schedule, iteration, FMT)


# The rest of this file computes a tile's scores.


class Lookahead(NamedTuple):
    """What an iteration needs of the schedule.

    It is loaded one iteration early, to hide latency.
    """

    tile: gl.tensor
    entry: gl.tensor  # that tile's entry, which has K's scale
    next_tile: gl.tensor


@gluon.jit
def qk_wgmma(
    queries: Queries, kv: KVPipeline, schedule: Schedule, iteration: gl.tensor, FMT: gl.constexpr
) -> gl.tensor:
    """Run the QK^T wgmma and wait for it, with only `load_ahead` in between.

    Call `wait_full` first.
    """
    pending = sm90.issue_qk(queries, kv.pipe, iteration)
    load_ahead(kv, schedule, iteration, FMT)
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _entry(schedule: Schedule, tile: gl.tensor) -> gl.tensor:
    return 0 if schedule.entries_ptr is None else gl.load(schedule.entries_ptr + tile)


@gluon.jit
def first_lookahead(schedule: Schedule, FMT: gl.constexpr) -> Lookahead:
    tile = tile_of(schedule, gl.to_tensor(0), FMT)
    return Lookahead(tile, _entry(schedule, tile), tile_of(schedule, gl.to_tensor(1), FMT))


@gluon.jit
def next_lookahead(
    lookahead: Lookahead, schedule: Schedule, iteration: gl.tensor, FMT: gl.constexpr
) -> Lookahead:
    tile = lookahead.next_tile
    return Lookahead(tile, _entry(schedule, tile), tile_of(schedule, iteration + 2, FMT))


@gluon.jit
def scores_of(
    raw: gl.tensor,
    queries: Queries,
    schedule: Schedule,
    lookahead: Lookahead,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    FULL: gl.constexpr,
) -> Scores:
    """Turn a QK^T result into `Scores`: apply the scales and, unless FULL, the masks."""
    tile, positions = lookahead.tile, sm90.score_columns(FMT)
    if FMT.quantised:
        k_scale, penalty = scale_and_penalty(lookahead.entry, queries.cutoff)
        scores = Scores(raw=raw, scale=queries.scale * k_scale + TINY, penalty=penalty)
    else:
        scores = Scores(raw=raw, scale=queries.scale + TINY)
    if not FULL and schedule.mask_blocks is not None:
        scores = with_bias(
            scores, gl.load(schedule.key_bias_ptr + tile * FMT.tile + positions)[None, :]
        )
    if not FULL and (VISIBILITY.right is not None or schedule.mask_blocks is None):
        columns = tile * FMT.tile + positions
        scores = with_mask(
            scores, visible(schedule.seen, sm90.score_rows(FMT), columns, VISIBILITY)
        )
    return scores
