"""The two PV consumers of DSV4's Gluon kernel. Each accumulates half of the output channels."""

from typing import NamedTuple

from torchattn_ops.common.device.merge import HeadStrides, Results, final_factor, load_sink
from torchattn_ops.common.device.rows import Matrix, offset_by
from torchattn_ops.common.device.softmax import Softmax
from torchattn_ops.core._compat.gluon import gl, gluon, hopper, mbarrier
from torchattn_ops.ops.dsv4.program import (
    Grid,
    WorkTile,
    heads_of,
    locate_task,
    task_epilogue,
)
from torchattn_ops.ops.dsv4.sm90.consumer_qk import SCORES
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_M,
    CHUNK,
    IN_EACH_WARP,
    Pipeline,
    PipelineState,
    channels,
    initial_state,
    is_full_and_last,
    kv_stage,
    next_iteration,
    read_flags,
    signal,
    start_task,
)

# One wgmma of 256 channels would need more registers than 512 threads can start with.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK.value, 16]))
_BY_HEAD = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
_OUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Sums(NamedTuple):
    """The output or, if the columns are split, the partial sums for `merge_kernel`."""

    ptr: gl.tensor
    strides: HeadStrides
    split_stride: gl.tensor
    units_ptr: gl.tensor  # the partial sums' scales; None for the output


@gluon.jit
def _add_tile(
    pipe: Pipeline,
    state: PipelineState,
    left: gl.tensor,
    right: gl.tensor,
    fp8: gl.constexpr,
    half: gl.constexpr,
) -> gl.tuple:
    """Add one tile's P @ V to this half's two chunks. Also returns whether the task has ended."""
    stage = state.iteration & 1
    phase = state.iteration >> 1 & 1
    chunk = kv_stage(pipe, state, half).chunk
    mbarrier.wait(pipe.p_full.index(stage), phase)
    is_last = is_full_and_last(read_flags(pipe, state.iteration))[1]
    if gl.max((pipe.rescale.index(stage).load(IN_EACH_WARP) != 1).to(gl.int32), 0) != 0:
        rescale = pipe.rescale.index(stage).load(_BY_HEAD)[:, None]
        left, right = left * rescale, right * rescale
    if not fp8:
        mbarrier.wait(pipe.pv_turn.index(2 * stage + half), phase)
    weights = pipe.weights.index(stage)
    first = hopper.warpgroup_mma(weights, pipe.rows.index(chunk), left, is_async=True)
    if not fp8 and half == 0:  # this order frees the chunks in the order in which they are refilled
        mbarrier.arrive(pipe.pv_turn.index(2 * stage + 1))
    second = hopper.warpgroup_mma(weights, pipe.rows.index(chunk + 1), right, is_async=True)
    left = hopper.warpgroup_mma_wait(1, deps=[first])
    if not fp8:
        signal(pipe.kv_empty.index(chunk))
    right = hopper.warpgroup_mma_wait(0, deps=[second])
    if not fp8 or not is_last:  # otherwise `_take_softmax` signals
        signal(pipe.kv_empty.index(chunk + 1))
    if not fp8:
        mbarrier.arrive(pipe.p_empty.index(stage), pred=not is_last)
    return left, right, is_last


@gluon.jit
def _take_softmax(
    pipe: Pipeline, state: PipelineState, fp8: gl.constexpr, half: gl.constexpr
) -> Softmax:
    """Read the task's final `Softmax`, and only then signal that it may be overwritten."""
    stage = state.iteration - 1 & 1
    softmax = Softmax(
        row_sum=pipe.softmax.index(3 * stage).load(_BY_HEAD),
        reference=pipe.softmax.index(3 * stage + 1).load(_BY_HEAD),
        row_max=pipe.softmax.index(3 * stage + 2).load(_BY_HEAD),
    )
    if fp8:
        signal(pipe.kv_empty.index(kv_stage(pipe, state, half - 2).chunk + 1))
    else:
        signal(pipe.p_empty.index(stage))
    return softmax


@gluon.jit
def _fp16_unit(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """Return the scale that brings each row of partial sums into fp16's range.

    In fp32, the partial sums would take a fifth of a decode step; bf16 would add to the error.
    """
    size = gl.maximum(gl.max(gl.abs(left), 1), gl.max(gl.abs(right), 1))
    return gl.maximum(size * 2.0**-15, 2.0**-126)


@gluon.jit
def _store(
    to: Matrix, work: WorkTile, grid: Grid, sums: gl.tensor, factor: gl.tensor, first: gl.constexpr
) -> None:
    """Store `sums * factor` from channel `first` on, 64 at a time for lack of registers."""
    width: gl.constexpr = sums.shape[1]
    if width > 64:
        left, right = sums.reshape(BLOCK_M, 2, width // 2).permute(0, 2, 1).split()
        _store(to, work, grid, left, factor, first)
        _store(to, work, grid, right, factor, first + width // 2)
    else:
        out = gl.convert_layout(sums, SCORES, assert_trivial=True)
        out *= gl.convert_layout(factor, gl.SliceLayout(1, SCORES), assert_trivial=True)[:, None]
        head = work.first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(1, _OUT))
        at = (to.ptr + head.to(gl.int64) * to.row_stride)[:, None] + channels(first, width, _OUT)
        out = gl.convert_layout(out.to(to.ptr.dtype.element_ty), _OUT)
        gl.store(at, out, (head < grid.heads)[:, None], eviction_policy="evict_first")


@gluon.jit
def pv_consumer(
    pipe: Pipeline,
    tasks: gl.tensor,
    grid: Grid,
    sums: Sums,
    results: Results,
    SHAPE: gl.constexpr,
    fp8: gl.constexpr,
    half: gl.constexpr,
) -> None:
    """Run a PV consumer over all the program's tasks, for `half` 0 or 1 of the channels."""
    state = initial_state()
    for task_id in range(gl.program_id(0), tasks, gl.num_programs(0)):
        work, state, is_last = (
            locate_task(task_id, grid, SHAPE, BLOCK_M),
            start_task(pipe, state),
            False,
        )
        head = work.first_head + gl.arange(0, BLOCK_M, _BY_HEAD)
        sink = load_sink(results, head, head < grid.heads)
        left = gl.zeros([BLOCK_M, CHUNK], gl.float32, _SUMS)
        right = left
        while not is_last:
            left, right, is_last = _add_tile(pipe, state, left, right, fp8, half)
            state = next_iteration(state)

        softmax = _take_softmax(pipe, state, fp8, half)
        if sums.units_ptr is None:
            factor = final_factor(softmax, sink)
        else:
            unit = _fp16_unit(left, right)
            part = (work.query * grid.heads + head) * grid.splits + work.split
            gl.store(sums.units_ptr + 2 * part + half, unit, head < grid.heads)
            factor = 1 / unit
        to = offset_by(heads_of(sums.ptr, sums.strides, work), work.split * sums.split_stride)
        _store(to, work, grid, left, factor, 2 * half * CHUNK)
        _store(to, work, grid, right, factor, (2 * half + 1) * CHUNK)
        if half == 0:
            task_epilogue(softmax, results, work, grid, head)
