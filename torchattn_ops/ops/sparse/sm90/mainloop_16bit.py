"""The sparse ops' Hopper main loop for fp16 values, with one tile in each iteration."""

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import TINY
from torchattn_ops.common.device.promotion import scale_and_penalty
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import (
    Scores,
    Softmax,
    earlier_share,
    softmax_step,
    with_bias,
)
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper
from torchattn_ops.ops.sparse.sm90.pipeline import Schedule, bias_of, tile_of


@gluon.jit
def load_stage(pipe: sm90.Pipeline, schedule: Schedule, iteration: gl.tensor) -> None:
    """Issue an iteration's TMA loads, unless it is past the end of the schedule."""
    tile = schedule.storage_tile + tile_of(schedule, iteration)
    sm90.load_stage(pipe, iteration, tile, tile, iteration < schedule.iterations)


@gluon.jit
def _iteration(
    acc: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    pipe: sm90.Pipeline,
    schedule: Schedule,
    iteration: gl.tensor,
    FMT: gl.constexpr,
    FULL: gl.constexpr,
) -> gl.tuple:
    """Attend to one tile. A FULL one needs no bias."""
    tile = gl.load(schedule.indices_ptr + iteration) if FULL else tile_of(schedule, iteration)
    sm90.wait_full(pipe, iteration)
    pending = sm90.issue_qk(queries, pipe, iteration)
    k_scale, penalty = scale_and_penalty(gl.load(schedule.entries_ptr + tile), queries.cutoff)
    scale = queries.scale * k_scale + TINY
    if not FULL:
        bias = bias_of(schedule, tile, iteration < schedule.iterations, FMT)
    load_stage(pipe, schedule, iteration + pipe.k.shape[0] - 1)
    scores = Scores(raw=hopper.warpgroup_mma_wait(0, deps=[pending]), scale=scale, penalty=penalty)
    if not FULL:
        scores = with_bias(scores, bias[None, :])
    weights, rescale, softmax = softmax_step(softmax, scores, True, FMT.p_offset)
    operand: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    p = gl.convert_layout(weights.to(pipe.v.dtype), operand, assert_trivial=True)
    acc = hopper.warpgroup_mma(
        p, sm90.v_operand(pipe, iteration), acc * sm90.as_column(rescale, acc)
    )
    barrier()  # every warp is done with this stage before the next iteration refills it
    return acc, softmax


@gluon.jit
def attend(
    queries: Queries, pipe: sm90.Pipeline, schedule: Schedule, FMT: gl.constexpr
) -> gl.tuple:
    """Run the main loop.

    Returns the accumulator's chunks, the row sums, the `Softmax`, and the means' share of the sums.
    """
    softmax, acc = sm90.init_softmax(FMT), sm90.init_acc(FMT)
    for iteration in range(schedule.n_full):
        acc, softmax = _iteration(acc, softmax, queries, pipe, schedule, iteration, FMT, FULL=True)
    share = gl.zeros_like(softmax.row_sum)
    for iteration in range(schedule.n_full, schedule.iterations):
        before = softmax
        acc, softmax = _iteration(acc, softmax, queries, pipe, schedule, iteration, FMT, FULL=False)
        earlier = earlier_share(before, softmax)
        share = share * earlier + gl.where(
            iteration < schedule.n_full + schedule.mean_tiles, 1 - earlier, 0.0
        )
    return (acc,), softmax.row_sum, softmax, share
