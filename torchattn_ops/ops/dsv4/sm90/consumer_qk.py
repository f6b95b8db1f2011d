"""The warpgroup of the kernel that scores each tile and takes the softmax.

With floating pools it sets the pace, and the matrix units serve whoever asks. So it holds a trip's
sums back until it has started the next trip's scores, and they run during that trip's softmax.
"""

from torchattn_ops.common.device.numbers import LOG2E, TINY
from torchattn_ops.common.device.softmax import (
    Scores,
    Softmax,
    empty_softmax,
    only_where,
    weight_logs,
)
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, mbarrier
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_N,
    HEADS,
    Cursor,
    Ring,
    is_whole_and_last,
    next_trip,
    q_piece,
    read_flags,
    read_live,
    seat,
    signal,
    start,
    start_task,
)

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N.value, 16]))
_SLACK = gl.constexpr(6.0)  # see `weight_logs`; fp16 has no range to spare for it


@gluon.jit
def _take_q(ring: Ring, at: Cursor) -> gl.tuple:
    """Wait for it, and give the pieces that are held in registers."""
    held: gl.constexpr = 4 - ring.q.shape[0]
    place = seat(ring, at, -1)
    q: gl.tuple = ()
    if held:
        mbarrier.wait(ring.filled.index(place.half), place.phase)
    for piece in gl.static_range(held):
        q += (ring.rows.index(place.piece + piece).load(gl.DotOperandLayout(0, SCORES, 2)),)
        signal(ring.freed.index(place.piece + piece))
    mbarrier.wait(ring.q_filled.index(0), at.task - 1 & 1)
    return q


@gluon.jit
def _score_tile(
    ring: Ring, at: Cursor, q: gl.tuple, follows: gl.tensor, fp8: gl.constexpr
) -> gl.tuple:
    """The scores, and `is_whole_and_last`. `follows` tells that the task has had a trip."""
    raw, stage = gl.zeros([HEADS, BLOCK_N], gl.float32, SCORES), at.trip & 1
    for piece in gl.static_range(4):
        place = seat(ring, at, piece // 2)
        if piece % 2 == 0:
            mbarrier.wait(ring.filled.index(place.half), place.phase)
            hopper.fence_async_shared()  # for the weights that are held back, too
        rows = ring.rows.index(place.piece + piece % 2).permute((1, 0))
        some = q[piece] if piece < len(q) else q_piece(ring, at, piece)
        raw = hopper.warpgroup_mma(some, rows, raw, use_acc=piece > 0, is_async=True)
        if piece == 0:
            if not fp8:
                barrier()
                mbarrier.arrive(ring.scored.index(1 - stage), pred=follows)
            mbarrier.wait(ring.described.index(at.trip & 3), at.trip >> 2 & 1)
            flags = read_flags(ring, at.trip)
    if not fp8:
        mbarrier.arrive(ring.turn.index(2 * (1 - stage)), pred=follows)
    is_whole, is_last = is_whole_and_last(flags)
    if not fp8:  # in a ring of four halves, this tile's arrival has shown it
        mbarrier.wait(ring.summed.index(stage), at.trip >> 1 & 1 ^ 1)
    return hopper.warpgroup_mma_wait(0, deps=[raw]), is_whole, is_last


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """[HEADS, 4]: what each of a row's four threads has of its sum. Shuffles are slow here."""
    return gl.sum(gl.sum(weights.reshape(HEADS, BLOCK_N // 8, 4, 2), 3), 1)


@gluon.jit
def _weigh(
    ring: Ring, stage: gl.tensor, scores: Scores, softmax: Softmax, totals: gl.tensor
) -> gl.tuple:
    """Write the weights and the decay. `totals` stand for the softmax's total."""
    narrow: gl.constexpr = ring.q.dtype.is_fp16()
    slope, shift, after = weight_logs(softmax, scores, narrow, 0.0, None if narrow else _SLACK)
    weights = gl.exp2(gl.fma(scores.raw, slope[:, None], shift[:, None]))
    decay = gl.exp2(softmax.reference - after.reference)
    ring.decay.index(stage).store(decay)
    ring.weights.index(stage).store(weights.to(ring.q.dtype))
    decay = gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout), assert_trivial=True)
    return after, totals * decay[:, None] + _thread_sums(weights)


@gluon.jit
def score(
    ring: Ring, tasks: gl.tensor, scale: gl.tensor, SHAPE: gl.constexpr, fp8: gl.constexpr
) -> None:
    zeros = gl.zeros([HEADS], gl.float32, gl.SliceLayout(1, SCORES))
    row_scale = zeros + (gl.abs(scale) * LOG2E + TINY)
    at = start()
    for _ in range(gl.program_id(0), tasks, gl.num_programs(0)):
        at, softmax = start_task(ring, at), empty_softmax(zeros)
        totals = gl.zeros_like(_thread_sums(gl.zeros([HEADS, BLOCK_N], gl.float32, SCORES)))
        q, follows, is_last = _take_q(ring, at), False, False
        while not is_last:
            stage = at.trip & 1
            raw, is_whole, is_last = _score_tile(ring, at, q, follows, fp8)
            if is_last:
                signal(ring.q_freed.index(0))
            scores = Scores(raw=-raw if SHAPE.negative else raw, scale=row_scale)
            if not is_whole:
                live = read_live(ring, at.trip, gl.SliceLayout(0, SCORES))
                scores = only_where(scores, live[None, :])
            softmax, totals = _weigh(ring, stage, scores, softmax, totals)
            if is_last:
                ring.softmax.index(3 * stage).store(gl.sum(totals, 1))
                ring.softmax.index(3 * stage + 1).store(softmax.reference)
                ring.softmax.index(3 * stage + 2).store(softmax.peak)
            if fp8 or is_last:
                hopper.fence_async_shared()
                signal(ring.scored.index(stage))
                if not fp8:
                    mbarrier.arrive(ring.turn.index(2 * stage))
            at, follows = next_trip(at), True
