"""The producer of DSV4's Gluon kernel, which gathers Q and the pools' rows into the pipeline.

The rows are scattered, so it uses cp.async and not TMA. Both pools are floating, or both quantised.
"""

from typing import NamedTuple

from torchattn_ops.common.device.merge import HeadStrides
from torchattn_ops.core._compat.gluon import async_copy, async_load, gl, gluon, mbarrier
from torchattn_ops.ops.dsv4.pools import Pool, is_live, locate_rows
from torchattn_ops.ops.dsv4.program import (
    Columns,
    Grid,
    SlotList,
    WorkTile,
    heads_of,
    live_columns,
    load_slots,
    locate_task,
)
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_M,
    BLOCK_N,
    CHUNK,
    KVStage,
    Pipeline,
    PipelineState,
    channels,
    initial_state,
    kv_stage,
    next_iteration,
    publish_flags,
    q_chunk,
    signal,
    start_task,
)
from torchattn_ops.ops.dsv4.sm90.producer_fp8 import (
    WORDS,
    Half,
    Tile,
    load_half,
    load_half_after,
    store_half,
)

_WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Inputs(NamedTuple):
    """The kernel's arguments that the producer needs."""

    q_ptr: gl.tensor
    q_strides: HeadStrides
    window: Pool
    cmp: Pool
    window_list: SlotList
    cmp_list: SlotList


class Task(NamedTuple):
    """A task's columns in each pool, and its iterations. The window's come first."""

    window: Columns
    cmp: Columns
    window_iterations: gl.tensor
    iterations: gl.tensor  # at least one, so that a task without columns takes the usual path


@gluon.jit
def _read_task(inputs: Inputs, grid: Grid, work: WorkTile, SHAPE: gl.constexpr) -> Task:
    window, cmp = live_columns(
        inputs.window_list, inputs.cmp_list, work, grid.splits, SHAPE, BLOCK_N
    )
    window_iterations = gl.cdiv(window.end - window.first, BLOCK_N)
    iterations = gl.maximum(window_iterations + gl.cdiv(cmp.end - cmp.first, BLOCK_N), 1)
    return Task(window=window, cmp=cmp, window_iterations=window_iterations, iterations=iterations)


@gluon.jit
def _slots(task: Task, iteration: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Load the slots of a task's iteration, counted from 0. Past its last, every slot is dead."""
    column = gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout))
    alike: gl.constexpr = task.window.slots_ptr.dtype == task.cmp.slots_ptr.dtype
    dtype: gl.constexpr = task.cmp.slots_ptr.dtype.element_ty if alike else gl.int64
    if iteration < task.window_iterations:
        slots = load_slots(task.window, task.window.first + iteration * BLOCK_N + column).to(dtype)
    else:
        first = task.cmp.first + (iteration - task.window_iterations) * BLOCK_N
        slots = load_slots(task.cmp, first + column).to(dtype)
    return slots


@gluon.jit
def _tile_in(pool: Pool, slots: gl.tensor, POOL: gl.constexpr) -> Tile:
    offsets = locate_rows(pool, slots, POOL)
    return Tile(pool.ptr + offsets.row, pool.ptr + offsets.scales, is_live(pool, slots))


@gluon.jit
def _tile(
    inputs: Inputs, in_window: gl.tensor, slots: gl.tensor, WINDOW: gl.constexpr, CMP: gl.constexpr
) -> Tile:
    """Locate an iteration's rows. A form that is None leaves its pool out."""
    if WINDOW is None:
        tile = _tile_in(inputs.cmp, slots, CMP)
    elif CMP is None:
        tile = _tile_in(inputs.window, slots, WINDOW)
        tile = Tile(tile.row_ptr, tile.scales_ptr, tile.live & in_window)
    elif in_window:
        tile = _tile_in(inputs.window, slots, WINDOW)
    else:
        tile = _tile_in(inputs.cmp, slots, CMP)
    return tile


@gluon.jit
def _copy_half(
    pipe: Pipeline, half_stage: KVStage, row_ptr: gl.tensor, wanted: gl.tensor, first: gl.constexpr
) -> None:
    """Copy 256 channels from `first` on into a KV stage. Rows that are not wanted become zeros."""
    for chunk in gl.static_range(2):
        at = row_ptr[:, None] + channels(first + chunk * CHUNK, CHUNK, _WIDE)
        mbarrier.wait(pipe.kv_empty.index(half_stage.chunk + chunk), half_stage.phase ^ 1)
        async_load(pipe.rows.index(half_stage.chunk + chunk), at, wanted[:, None], ".cg")
    async_copy.mbarrier_arrive(pipe.kv_full.index(half_stage.half), increment_count=False)


@gluon.jit
def _convert_half(
    pipe: Pipeline, half_stage: KVStage, tile: Tile, loaded: Half, ROW: gl.constexpr
) -> None:
    """Dequantise half a tile into a KV stage.

    The producer is the bottleneck here, so it waits once.
    """
    mbarrier.wait(pipe.kv_empty.index(half_stage.chunk + 1), half_stage.phase ^ 1)
    store_half(pipe.rows, half_stage.chunk, tile, loaded, ROW)
    async_copy.mbarrier_arrive(pipe.kv_full.index(half_stage.half), increment_count=False)
    signal(pipe.kv_full.index(half_stage.half))


@gluon.jit
def _copy_q(
    pipe: Pipeline, state: PipelineState, inputs: Inputs, grid: Grid, work: WorkTile
) -> None:
    matrix = heads_of(inputs.q_ptr, inputs.q_strides, work)
    head = work.first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(1, _WIDE))
    row_ptr, wanted = matrix.ptr + head.to(gl.int64) * matrix.row_stride, head < grid.heads
    held: gl.constexpr = 4 - pipe.q.shape[0]
    if held:
        _copy_half(pipe, kv_stage(pipe, state, -1), row_ptr, wanted, 0)
    mbarrier.wait(pipe.q_empty.index(0), state.task & 1)
    for chunk in gl.static_range(held, 4):
        at = row_ptr[:, None] + channels(chunk * CHUNK, CHUNK, _WIDE)
        async_load(q_chunk(pipe, state, chunk), at, wanted[:, None], ".cg")
    async_copy.mbarrier_arrive(pipe.q_full.index(0), increment_count=False)


@gluon.jit
def _dequantise_tiles(
    pipe: Pipeline,
    state: PipelineState,
    inputs: Inputs,
    task: Task,
    first: gl.tensor,
    end: gl.tensor,
    loading: gl.tuple,
    WINDOW: gl.constexpr,
    CMP: gl.constexpr,
) -> PipelineState:
    """Produce a task's iterations [first, end), whose rows have one format.

    Each half is loaded while the one before it is converted. `loading` is the first tile, its left
    half, and the second tile's slots.
    """
    ROW: gl.constexpr = CMP.row if WINDOW is None else WINDOW.row
    tile, left, slots = loading
    for iteration in range(first, end):
        right = load_half_after(tile, 1, left, state, ROW)
        publish_flags(pipe, state.iteration, tile.live, iteration == task.iterations - 1)
        _convert_half(pipe, kv_stage(pipe, state, 0), tile, left, ROW)
        ahead = _tile(inputs, iteration + 1 < task.window_iterations, slots, WINDOW, CMP)
        left = load_half_after(ahead, 0, right, state, ROW)
        slots = _slots(task, iteration + 2, WORDS)
        _convert_half(pipe, kv_stage(pipe, state, 1), tile, right, ROW)
        tile, state = ahead, next_iteration(state)
    return state


@gluon.jit
def _dequantise_task(
    pipe: Pipeline,
    state: PipelineState,
    inputs: Inputs,
    grid: Grid,
    work: WorkTile,
    task: Task,
    WINDOW: gl.constexpr,
    CMP: gl.constexpr,
) -> PipelineState:
    """Produce a task from quantised pools: in one loop, or if their formats differ, in two."""
    mixed: gl.constexpr = WINDOW.row.value_bytes != CMP.row.value_bytes
    middle, slots = task.window_iterations, _slots(task, 0, WORDS)
    if mixed:
        column = gl.arange(0, BLOCK_N, gl.SliceLayout(1, WORDS))
        cmp_slots = load_slots(task.cmp, task.cmp.first + column)
    ALSO: gl.constexpr = None if mixed else CMP
    tile = _tile(inputs, middle > 0, slots, WINDOW, ALSO)
    loading = tile, load_half(tile, 0, gl.constexpr(WINDOW.row)), _slots(task, 1, WORDS)
    _copy_q(pipe, state, inputs, grid, work)
    end = middle if mixed else task.iterations
    state = _dequantise_tiles(pipe, state, inputs, task, 0, end, loading, WINDOW, ALSO)
    if mixed:
        tile = _tile_in(inputs.cmp, cmp_slots, CMP)
        later = tile, load_half(tile, 0, gl.constexpr(CMP.row)), _slots(task, middle + 1, WORDS)
        state = _dequantise_tiles(pipe, state, inputs, task, end, task.iterations, later, None, CMP)
    return state


@gluon.jit
def producer(
    pipe: Pipeline,
    tasks: gl.tensor,
    grid: Grid,
    inputs: Inputs,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    CMP: gl.constexpr,
) -> None:
    """Run the producer over all the program's tasks."""
    state = initial_state()
    for task_id in range(gl.program_id(0), tasks, gl.num_programs(0)):
        work, state = locate_task(task_id, grid, SHAPE, BLOCK_M), start_task(pipe, state)
        task = _read_task(inputs, grid, work, SHAPE)
        if WINDOW.fp8 is not None:
            state = _dequantise_task(pipe, state, inputs, grid, work, task, WINDOW, CMP)
        else:
            slots = _slots(task, 0, _WIDE)
            _copy_q(pipe, state, inputs, grid, work)
            for iteration in range(task.iterations):
                rows = _tile(inputs, iteration < task.window_iterations, slots, WINDOW, CMP)
                publish_flags(pipe, state.iteration, rows.live, iteration == task.iterations - 1)
                slots = _slots(task, iteration + 1, _WIDE)
                _copy_half(pipe, kv_stage(pipe, state, 0), rows.row_ptr, rows.live, 0)
                _copy_half(pipe, kv_stage(pipe, state, 1), rows.row_ptr, rows.live, 2 * CHUNK)
                state = next_iteration(state)
