"""Sage's Hopper main loop for 16-bit weights: a tile's softmax overlaps the previous tile's PV.

With a fixed reference a weight is simply 2^logit, which spares the maximum and all rescaling. bf16
has the range for any logits that INT8 is fine enough for; `is_out_of_range` tells if not.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.softmax import Scores, Softmax, exp2_coefficients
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

_MIN_ROW_SUM, _MAX_ROW_SUM = gl.constexpr(2.0**-70), gl.constexpr(2.0**120)
# A visible key's least log2 weight, so that it differs from a hidden key's.
_MIN_LOG = gl.constexpr(-125.0)


class _PendingTile(NamedTuple):
    """A tile whose softmax is done, and whose PV wgmma is still to come."""

    weights: gl.tensor
    rescale: gl.tensor  # the accumulator's factor, to apply before that wgmma
    softmax: Softmax  # its `row_sum` is not kept up
    thread_sums: gl.tensor  # [64, 4]: the part of the row sum that each of a row's four threads has


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(sm90.split_by_thread(weights), 2)


@gluon.jit
def _softmax_step(
    softmax: Softmax,
    thread_sums: gl.tensor,
    scores: Scores,
    FMT: gl.constexpr,
    MASKED: gl.constexpr,
) -> _PendingTile:
    """Take a tile's softmax step. MASKED says that the scores have a key mask's bias."""
    if FMT.fixed_reference:
        logs = scores.raw.to(gl.float32) * scores.scale[:, None] - scores.penalty
        if MASKED:
            logs = gl.where((logs < _MIN_LOG) & (logs > NEG_INF), _MIN_LOG, logs)
        weights, rescale, after = gl.exp2(logs), softmax.reference, softmax
        thread_sums += _thread_sums(weights)
    else:
        slope, shift, after = exp2_coefficients(softmax, scores, FMT.narrow_weights, FMT.p_offset)
        weights = gl.exp2(gl.fma(scores.raw.to(gl.float32), slope[:, None], shift[:, None]))
        rescale = gl.exp2(softmax.reference - after.reference)
        thread_sums = gl.fma(
            thread_sums, sm90.as_column(rescale, thread_sums), _thread_sums(weights)
        )
    return _PendingTile(weights=weights, rescale=rescale, softmax=after, thread_sums=thread_sums)


@gluon.jit
def _operands(
    acc: gl.tensor, previous: _PendingTile, pipe: sm90.Pipeline, FMT: gl.constexpr
) -> gl.tuple:
    """Return the pending tile's P as a wgmma operand, and the rescaled accumulator."""
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    p = gl.convert_layout(previous.weights.to(pipe.v.dtype), layout, assert_trivial=True)
    return p, acc if FMT.fixed_reference else acc * sm90.as_column(previous.rescale, acc)


@gluon.jit
def _iteration(
    acc: gl.tensor,
    previous: _PendingTile,
    lookahead: Lookahead,
    queries: Queries,
    kv: KVPipeline,
    schedule: Schedule,
    iteration: gl.tensor,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    FULL: gl.constexpr,
) -> gl.tuple:
    """Run QK^T and the softmax for this tile, and PV for the previous one."""
    pipe = kv.pipe
    overlaps: gl.constexpr = kv.empty_barriers is not None
    # Left to itself, ptxas may convert P before it issues QK^T, which costs `int8` 3%.
    if overlaps and FMT.fixed_reference:
        pending_qk = sm90.issue_qk(queries, pipe, iteration)
    p, acc = _operands(acc, previous, pipe, FMT)
    following = next_lookahead(lookahead, schedule, iteration, FMT)
    if overlaps:
        if not FMT.fixed_reference:
            pending_qk = sm90.issue_qk(queries, pipe, iteration)
        pending_pv = hopper.warpgroup_mma(p, sm90.v_operand(pipe, iteration), acc, is_async=True)
        raw = hopper.warpgroup_mma_wait(1, deps=[pending_qk])
    else:
        acc = hopper.warpgroup_mma(p, sm90.v_operand(pipe, iteration), acc)
        raw = qk_wgmma(queries, kv, schedule, iteration, FMT)
        release_stage(kv, iteration)
    scores = scores_of(raw, queries, schedule, lookahead, FMT, VISIBILITY, FULL)
    current = _softmax_step(
        previous.softmax,
        previous.thread_sums,
        scores,
        FMT,
        not FULL and schedule.mask_blocks is not None,
    )
    # Waiting here keeps ptxas from moving the wait for the PV wgmma any earlier.
    sm90.wait_full(pipe, iteration + 1)
    if overlaps:
        acc = hopper.warpgroup_mma_wait(0, deps=[pending_pv])
        release_stage(kv, iteration)
    return acc, current, following


@gluon.jit
def attend_16bit(
    queries: Queries,
    kv: KVPipeline,
    schedule: Schedule,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    MANY_PARTIAL: gl.constexpr,
) -> gl.tuple:
    """Run the main loop. Returns the accumulator as one chunk, its row sums, and the `Softmax`.

    The first tile is treated as partial. MANY_PARTIAL says that there may be more.
    """
    pipe, softmax, first = kv.pipe, sm90.init_softmax(FMT), gl.to_tensor(0)
    if FMT.fixed_reference:
        softmax = Softmax(
            row_sum=softmax.row_sum, reference=softmax.row_sum, row_max=softmax.row_max
        )
    lookahead = first_lookahead(schedule, FMT)
    sm90.wait_full(pipe, first)
    raw = qk_wgmma(queries, kv, schedule, first, FMT)
    release_stage(kv, first)
    scores = scores_of(raw, queries, schedule, lookahead, FMT, VISIBILITY, FULL=False)
    zero_sums = _thread_sums(gl.zeros_like(raw).to(gl.float32))
    previous = _softmax_step(softmax, zero_sums, scores, FMT, schedule.mask_blocks is not None)
    acc, lookahead = sm90.init_acc(FMT), next_lookahead(lookahead, schedule, first, FMT)
    sm90.wait_full(pipe, first + 1)
    if MANY_PARTIAL:
        for iteration in range(1, schedule.n_partial):
            acc, previous, lookahead = _iteration(
                acc, previous, lookahead, queries, kv, schedule, iteration, FMT, VISIBILITY, False
            )
    for iteration in range(schedule.n_partial, schedule.iterations):
        acc, previous, lookahead = _iteration(
            acc, previous, lookahead, queries, kv, schedule, iteration, FMT, VISIBILITY, True
        )
    p, acc = _operands(acc, previous, pipe, FMT)
    acc = hopper.warpgroup_mma(p, sm90.v_operand(pipe, schedule.iterations), acc)
    row_sum = gl.convert_layout(
        gl.sum(previous.thread_sums, 1), softmax.row_sum.type.layout, assert_trivial=True
    )
    row_max = previous.softmax.row_max
    if FMT.fixed_reference:  # no maximum was taken, and this bounds it
        row_max = gl.maximum(gl.log2(row_sum), row_max)
    return (acc,), row_sum, Softmax(row_sum, previous.softmax.reference, row_max)


@gluon.jit
def is_out_of_range(row_sum: gl.tensor, schedule: Schedule) -> gl.tensor:
    """Return for each row whether its weights left the range of a fixed reference."""
    fits = (row_sum >= _MIN_ROW_SUM) & (row_sum <= _MAX_ROW_SUM)
    if schedule.mask_blocks is not None:  # under a key mask, a row may see no key at all
        fits |= (row_sum == 0) & (schedule.n_partial == schedule.iterations)
    return ~fits
