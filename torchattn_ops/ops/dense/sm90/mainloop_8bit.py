"""Sage's Hopper main loop for 8-bit weights, FP8 or INT8.

Where there are registers for it, an iteration issues the next tile's QK^T wgmma behind its own PV.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90, sm90_8bit
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Softmax, softmax_step
from torchattn_ops.common.formats import Format
from torchattn_ops.core._compat.gluon import gl, gluon, hopper
from torchattn_ops.ops.dense.sm90.pipeline import (
    KVPipeline,
    Lookahead,
    Schedule,
    first_lookahead,
    next_lookahead,
    qk_wgmma,
    release_stage,
    scores_of,
)

_MAX_CHUNK = gl.constexpr(128)  # channels in one chunk of the accumulator


class _State(NamedTuple):
    """What the loop carries."""

    chunks: gl.tuple  # the accumulator, in chunks of its channels
    row_sums: gl.tensor  # [64, 8], of the rounded weights
    softmax: Softmax  # its `row_sum` adds up unrounded weights, and is kept only for an LSE
    raw: gl.tensor  # this tile's scores, if the previous iteration computed them; else a scalar
    lookahead: Lookahead


@gluon.constexpr_function
def overlaps_wgmmas(form: Format, warp_specialised: bool) -> bool:
    """Return whether the next tile's QK^T is issued early, which needs 240 registers."""
    return warp_specialised and form.block_dv <= _MAX_CHUNK.value


@gluon.jit
def _iteration(
    state: _State,
    queries: Queries,
    kv: KVPipeline,
    ones: gl.tensor,
    schedule: Schedule,
    iteration: gl.tensor,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    LSE: gl.constexpr,
    FULL: gl.constexpr,
) -> _State:
    """Attend to one tile. A FULL one needs no mask."""
    pipe = kv.pipe
    width: gl.constexpr = state.chunks[0].shape[1]
    overlaps: gl.constexpr = len(state.raw.shape) > 0
    lookahead = next_lookahead(state.lookahead, schedule, iteration, FMT)
    # The iteration whose stage has this tile's V.
    v_iteration = iteration + 1 if overlaps else iteration
    sm90.wait_full(pipe, v_iteration)
    raw = state.raw if overlaps else qk_wgmma(queries, kv, schedule, iteration, FMT)
    scores = scores_of(raw, queries, schedule, state.lookahead, FMT, VISIBILITY, FULL)
    p, softmax = sm90_8bit.softmax_step_8bit(state.softmax, scores, pipe.v.dtype)
    rescale = gl.exp2(state.softmax.reference - softmax.reference)
    if LSE:  # it needs the sum of the weights before they are rounded
        row_sum = softmax_step(state.softmax, scores, True, FMT.p_offset)[2].row_sum
        softmax = Softmax(row_sum=row_sum, reference=softmax.reference, row_max=softmax.row_max)

    v = pipe.v.index(v_iteration % pipe.v.shape[0])
    row_sums = sm90_8bit.issue_row_sum(p, ones)
    added = sm90_8bit.issue_pv(p, v if len(state.chunks) == 1 else v.slice(0, width))
    if overlaps:
        pending = sm90.issue_qk(queries, pipe, v_iteration)
    added, row_sums = hopper.warpgroup_mma_wait(1 if overlaps else 0, deps=[added, row_sums])
    row_sums = sm90_8bit.rescale_add(state.row_sums, rescale, row_sums)
    acc = sm90_8bit.rescale_add(state.chunks[0], rescale, added)
    if len(state.chunks) == 1:
        chunks: gl.tuple = (acc,)
    else:
        acc = sm90_8bit.materialise(acc)
        added = sm90_8bit.issue_pv(p, v.slice(width, width))
        added = hopper.warpgroup_mma_wait(0, deps=[added])
        chunks = (acc, sm90_8bit.rescale_add(state.chunks[1], rescale, added))
    next_raw = state.raw
    if overlaps:
        next_raw = hopper.warpgroup_mma_wait(0, deps=[pending])
    release_stage(kv, v_iteration)
    return _State(chunks, row_sums, softmax, next_raw, lookahead)


@gluon.jit
def attend_8bit(
    queries: Queries,
    kv: KVPipeline,
    ones: gl.tensor,
    schedule: Schedule,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    LSE: gl.constexpr,
    MANY_PARTIAL: gl.constexpr,
) -> gl.tuple:
    """Run the main loop. Returns the accumulator's chunks, their row sums, and the `Softmax`.

    MANY_PARTIAL says that there may be more than one partial tile.
    """
    width: gl.constexpr = 64 if kv.empty_barriers is None else _MAX_CHUNK
    first, chunks = gl.to_tensor(0), sm90_8bit.init_acc_chunks(FMT, width)
    lookahead = first_lookahead(schedule, FMT)
    raw = first
    if overlaps_wgmmas(FMT, kv.empty_barriers is not None):
        sm90.wait_full(kv.pipe, first)
        raw = qk_wgmma(queries, kv, schedule, first, FMT)
        release_stage(kv, first)
    state = _State(
        chunks=chunks,
        row_sums=sm90_8bit.init_row_sums(),
        softmax=sm90.init_softmax(FMT),
        raw=raw,
        lookahead=lookahead,
    )
    if MANY_PARTIAL:
        for iteration in range(schedule.n_partial):
            state = _iteration(
                state, queries, kv, ones, schedule, iteration, FMT, VISIBILITY, LSE, FULL=False
            )
    elif schedule.n_partial > 0:
        state = _iteration(
            state, queries, kv, ones, schedule, first, FMT, VISIBILITY, LSE, FULL=False
        )
    for iteration in range(schedule.n_partial, schedule.iterations):
        state = _iteration(
            state, queries, kv, ones, schedule, iteration, FMT, VISIBILITY, LSE, FULL=True
        )
    row_sum = sm90_8bit.reduce_row_sums(state.row_sums, state.softmax)
    softmax = state.softmax if LSE else sm90_8bit.with_row_sum(state.softmax, row_sum, FMT)
    return state.chunks, row_sum, softmax
