"""The sparse ops' Hopper main loop for FP8 values.

An iteration takes a *pair* of tiles, which share one QK^T wgmma, one reference and one rescaling.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90, sm90_8bit
from torchattn_ops.common.device.numbers import TINY
from torchattn_ops.common.device.promotion import scale_and_penalty
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, Softmax, with_bias
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, tma_load
from torchattn_ops.ops.sparse.program import BLOCK
from torchattn_ops.ops.sparse.sm90.pipeline import (
    Schedule,
    bias_of,
    is_mean_tile,
    prefetch_bias,
    tile_of,
)


class _State(NamedTuple):
    """The sums that the loop carries."""

    chunks: gl.tuple  # the accumulator, in chunks of its channels
    row_sums: gl.tensor
    softmax: Softmax  # its `row_sum` is not kept up


class _Lookahead(NamedTuple):
    """What is loaded one iteration early, to hide its latency."""

    entries: gl.tuple  # the entries of this pair's tiles, which have K's scales
    tiles: gl.tuple  # the next pair's tiles


@gluon.jit
def tiles_of(schedule: Schedule, pair: gl.tensor) -> gl.tuple:
    return tile_of(schedule, 2 * pair), tile_of(schedule, 2 * pair + 1)


@gluon.jit
def _entries_of(schedule: Schedule, tiles: gl.tuple) -> gl.tuple:
    return gl.load(schedule.entries_ptr + tiles[0]), gl.load(schedule.entries_ptr + tiles[1])


@gluon.jit
def load_stage(
    pipe: sm90.Pipeline, schedule: Schedule, pair: gl.tensor, tiles: gl.tuple, wanted: gl.tensor
) -> None:
    """Issue the TMA loads of a pair's two tiles, into one stage."""
    stage, full_barrier = sm90.expect_tma(pipe, pair, wanted)
    for half in gl.static_range(2):
        tile = schedule.storage_tile + tiles[half]
        k, v = pipe.k.index(stage).slice(half * BLOCK, BLOCK), pipe.v.index(2 * stage + half)
        tma_load(pipe.k_desc, [tile * BLOCK, 0], full_barrier, k, wanted)
        tma_load(pipe.v_desc, [tile * pipe.v.shape[1], 0], full_barrier, v, wanted)


@gluon.jit
def _score(
    queries: Queries,
    pipe: sm90.Pipeline,
    schedule: Schedule,
    ahead: _Lookahead,
    pair: gl.tensor,
    has_next: gl.tensor,
) -> gl.tuple:
    """Run a pair's QK^T and load the next pair. Returns both tiles' `Scores`, and the lookahead."""
    sm90.wait_full(pipe, pair)
    pending = sm90.issue_qk(queries, pipe, pair)
    barrier()  # every warp is done with the other stage
    load_stage(pipe, schedule, pair + 1, ahead.tiles, has_next)
    scale, penalty = scale_and_penalty(ahead.entries[0], queries.cutoff)
    other_scale, other_penalty = scale_and_penalty(ahead.entries[1], queries.cutoff)
    scales = queries.scale * scale + TINY, queries.scale * other_scale + TINY
    ahead = _Lookahead(
        entries=_entries_of(schedule, ahead.tiles), tiles=tiles_of(schedule, pair + 2)
    )
    both = hopper.warpgroup_mma_wait(0, deps=[pending])
    first, second = gl.split(both.reshape(64, 2, BLOCK).permute(0, 2, 1))
    first = gl.convert_layout(first, sm90.mma_layout(BLOCK), assert_trivial=True)
    second = gl.convert_layout(second, sm90.mma_layout(BLOCK), assert_trivial=True)
    return Scores(first, scales[0], penalty), Scores(second, scales[1], other_penalty), ahead


@gluon.jit
def _issue_pair(p: gl.tensor, v: gl.tensor, other_p: gl.tensor, other_v: gl.tensor) -> gl.tensor:
    """Issue the two wgmmas of `p @ v + other_p @ other_v`."""
    return sm90_8bit.issue_wgmma(other_p, other_v, sm90_8bit.issue_wgmma(p, v))


@gluon.jit
def _add(
    state: _State,
    first: Scores,
    second: Scores,
    pipe: sm90.Pipeline,
    ones: gl.tensor,
    pair: gl.tensor,
) -> gl.tuple:
    """Run a pair's softmax step and PV.

    Returns the new state, the rescale factor, and both tiles' P.
    """
    p, other_p, softmax = sm90_8bit.softmax_step_8bit_pair(state.softmax, first, second)
    rescale = gl.exp2(state.softmax.reference - softmax.reference)
    stage = pair % pipe.k.shape[0]
    v, other_v = pipe.v.index(2 * stage), pipe.v.index(2 * stage + 1)
    width: gl.constexpr = state.chunks[0].shape[1]
    row_sums = _issue_pair(p, ones, other_p, ones)
    added = _issue_pair(p, v.slice(0, width), other_p, other_v.slice(0, width))
    added, row_sums = hopper.warpgroup_mma_wait(0, deps=[added, row_sums])
    row_sums = sm90_8bit.rescale_add(state.row_sums, rescale, row_sums)
    acc = sm90_8bit.rescale_add(state.chunks[0], rescale, added)
    if len(state.chunks) == 1:
        chunks: gl.tuple = (acc,)
    else:
        acc = sm90_8bit.materialise(acc)
        added = _issue_pair(p, v.slice(width, width), other_p, other_v.slice(width, width))
        added = hopper.warpgroup_mma_wait(0, deps=[added])
        chunks = acc, sm90_8bit.rescale_add(state.chunks[1], rescale, added)
    return _State(chunks, row_sums, softmax), rescale, p, other_p


@gluon.jit
def _keep_if_mean_tile(p: gl.tensor, schedule: Schedule, tile: gl.tensor) -> gl.tensor:
    kept = p.to(gl.int8, bitcast=True) * is_mean_tile(schedule, tile).to(gl.int8)
    return kept.to(p.dtype, bitcast=True)


@gluon.jit
def attend(
    queries: Queries,
    pipe: sm90.Pipeline,
    schedule: Schedule,
    FMT: gl.constexpr,
    SHARE: gl.constexpr,
) -> gl.tuple:
    """Run the main loop, with the results of `mainloop_16bit.attend`.

    The share is 0 unless SHARE.
    """
    zero = gl.to_tensor(0)
    ahead = _Lookahead(
        entries=_entries_of(schedule, tiles_of(schedule, zero)), tiles=tiles_of(schedule, zero + 1)
    )
    ones = sm90_8bit.make_ones(pipe)
    state = _State(
        sm90_8bit.init_acc_chunks(FMT, 64), sm90_8bit.init_row_sums(), sm90.init_softmax(FMT)
    )
    for pair in range(schedule.n_full // 2):
        has_next = 2 * pair + 2 < schedule.iterations if schedule.summary_bias_ptr is None else True
        first, second, ahead = _score(queries, pipe, schedule, ahead, pair, has_next)
        state = _add(state, first, second, pipe, ones, pair)[0]

    mean_sums = sm90_8bit.init_row_sums()
    for pair in range(schedule.n_full // 2, gl.cdiv(schedule.iterations, 2)):
        tile, other_tile = tiles_of(schedule, pair)
        prefetch_bias(schedule, tile)
        prefetch_bias(schedule, other_tile)
        first, second, ahead = _score(
            queries, pipe, schedule, ahead, pair, 2 * pair + 2 < schedule.iterations
        )
        first = with_bias(
            first, bias_of(schedule, tile, 2 * pair < schedule.iterations, FMT)[None, :]
        )
        other_bias = bias_of(schedule, other_tile, 2 * pair + 1 < schedule.iterations, FMT)
        second = with_bias(second, other_bias[None, :])
        state, rescale, p, other_p = _add(state, first, second, pipe, ones, pair)
        if SHARE:
            p, other_p = (
                _keep_if_mean_tile(p, schedule, tile),
                _keep_if_mean_tile(other_p, schedule, other_tile),
            )
            added = hopper.warpgroup_mma_wait(0, deps=[_issue_pair(p, ones, other_p, ones)])
            mean_sums = sm90_8bit.rescale_add(mean_sums, rescale, added)
    row_sum = sm90_8bit.reduce_row_sums(state.row_sums, state.softmax)
    return (
        state.chunks,
        row_sum,
        sm90_8bit.with_row_sum(state.softmax, row_sum, FMT),
        sm90_8bit.reduce_row_sums(mean_sums, state.softmax) / (row_sum + TINY),
    )
