"""The QK consumer of DSV4's Gluon kernel, which scores each tile and takes the softmax.

With floating pools it is the bottleneck, and the tensor cores serve whoever asks first. So it holds
a tile's PV wgmmas back until it has issued the next tile's QK^T, and they run during that tile's
softmax.
"""

from torchattn_ops.common.device.numbers import LOG2E, TINY
from torchattn_ops.common.device.softmax import (
    Scores,
    Softmax,
    empty_softmax,
    exp2_coefficients,
    with_mask,
)
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, hopper, mbarrier
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_M,
    BLOCK_N,
    Pipeline,
    PipelineState,
    initial_state,
    is_full_and_last,
    kv_stage,
    next_iteration,
    q_chunk,
    read_flags,
    read_live,
    signal,
    start_task,
)

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N.value, 16]))
_SLACK = gl.constexpr(6.0)  # see `exp2_coefficients`; fp16 has no range to spare for it


@gluon.jit
def _take_q(pipe: Pipeline, state: PipelineState) -> gl.tuple:
    """Wait for the task's Q, and return the chunks of it that are held in registers."""
    held: gl.constexpr = 4 - pipe.q.shape[0]
    half_stage = kv_stage(pipe, state, -1)
    q: gl.tuple = ()
    if held:
        mbarrier.wait(pipe.kv_full.index(half_stage.half), half_stage.phase)
    for chunk in gl.static_range(held):
        q += (pipe.rows.index(half_stage.chunk + chunk).load(gl.DotOperandLayout(0, SCORES, 2)),)
        signal(pipe.kv_empty.index(half_stage.chunk + chunk))
    mbarrier.wait(pipe.q_full.index(0), state.task - 1 & 1)
    return q


@gluon.jit
def _score_tile(
    pipe: Pipeline, state: PipelineState, q: gl.tuple, follows: gl.tensor, fp8: gl.constexpr
) -> gl.tuple:
    """Run a tile's QK^T wgmmas. Returns the raw scores, and the two results of `is_full_and_last`.

    `follows` says that the task has had an iteration, whose PV is released here.
    """
    raw, stage = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SCORES), state.iteration & 1
    for chunk in gl.static_range(4):
        half_stage = kv_stage(pipe, state, chunk // 2)
        if chunk % 2 == 0:
            mbarrier.wait(pipe.kv_full.index(half_stage.half), half_stage.phase)
            hopper.fence_async_shared()  # also covers the previous tile's P, which was held back
        rows = pipe.rows.index(half_stage.chunk + chunk % 2).permute((1, 0))
        q_operand = q[chunk] if chunk < len(q) else q_chunk(pipe, state, chunk)
        raw = hopper.warpgroup_mma(q_operand, rows, raw, use_acc=chunk > 0, is_async=True)
        if chunk == 0:
            if not fp8:
                barrier()
                mbarrier.arrive(pipe.p_full.index(1 - stage), pred=follows)
            mbarrier.wait(pipe.flags_full.index(state.iteration & 3), state.iteration >> 2 & 1)
            flags = read_flags(pipe, state.iteration)
    if not fp8:
        mbarrier.arrive(pipe.pv_turn.index(2 * (1 - stage)), pred=follows)
    is_full, is_last = is_full_and_last(flags)
    if not fp8:  # with FP8 there are only four KV stages, so this tile's arrival implies it
        mbarrier.wait(pipe.p_empty.index(stage), state.iteration >> 1 & 1 ^ 1)
    return hopper.warpgroup_mma_wait(0, deps=[raw]), is_full, is_last


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Return [BLOCK_M, 4]: each thread's part of its row's sum. Shuffles are slow here."""
    return gl.sum(gl.sum(weights.reshape(BLOCK_M, BLOCK_N // 8, 4, 2), 3), 1)


@gluon.jit
def _softmax_step(
    pipe: Pipeline, stage: gl.tensor, scores: Scores, softmax: Softmax, row_sums: gl.tensor
) -> gl.tuple:
    """Write P and the rescale factors to shared memory. Returns the new `Softmax` and `row_sums`.

    `row_sums`, from `_thread_sums`, stands in for the softmax's `row_sum`.
    """
    narrow: gl.constexpr = pipe.q.dtype.is_fp16()
    slope, shift, after = exp2_coefficients(
        softmax, scores, narrow, 0.0, None if narrow else _SLACK
    )
    weights = gl.exp2(gl.fma(scores.raw, slope[:, None], shift[:, None]))
    rescale = gl.exp2(softmax.reference - after.reference)
    pipe.rescale.index(stage).store(rescale)
    pipe.weights.index(stage).store(weights.to(pipe.q.dtype))
    rescale = gl.convert_layout(
        rescale, gl.SliceLayout(1, row_sums.type.layout), assert_trivial=True
    )
    return after, row_sums * rescale[:, None] + _thread_sums(weights)


@gluon.jit
def qk_consumer(
    pipe: Pipeline, tasks: gl.tensor, scale: gl.tensor, SHAPE: gl.constexpr, fp8: gl.constexpr
) -> None:
    """Run the QK consumer over all the program's tasks."""
    zeros = gl.zeros([BLOCK_M], gl.float32, gl.SliceLayout(1, SCORES))
    row_scale = zeros + (gl.abs(scale) * LOG2E + TINY)
    state = initial_state()
    for _ in range(gl.program_id(0), tasks, gl.num_programs(0)):
        state, softmax = start_task(pipe, state), empty_softmax(zeros)
        row_sums = gl.zeros_like(_thread_sums(gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SCORES)))
        q, follows, is_last = _take_q(pipe, state), False, False
        while not is_last:
            stage = state.iteration & 1
            raw, is_full, is_last = _score_tile(pipe, state, q, follows, fp8)
            if is_last:
                signal(pipe.q_empty.index(0))
            scores = Scores(raw=-raw if SHAPE.negative else raw, scale=row_scale)
            if not is_full:
                live = read_live(pipe, state.iteration, gl.SliceLayout(0, SCORES))
                scores = with_mask(scores, live[None, :])
            softmax, row_sums = _softmax_step(pipe, stage, scores, softmax, row_sums)
            if is_last:
                pipe.softmax.index(3 * stage).store(gl.sum(row_sums, 1))
                pipe.softmax.index(3 * stage + 1).store(softmax.reference)
                pipe.softmax.index(3 * stage + 2).store(softmax.row_max)
            if fp8 or is_last:
                hopper.fence_async_shared()
                signal(pipe.p_full.index(stage))
                if not fp8:
                    mbarrier.arrive(pipe.pv_turn.index(2 * stage))
            state, follows = next_iteration(state), True
