"""The warpgroup of the kernel that fills the ring. Both pools are floating, or both FP8."""

from typing import NamedTuple

from torchattn_ops.core._compat.gluon import async_copy, async_load, gl, gluon, mbarrier
from torchattn_ops.ops.dsv4.pools import Pool, is_live, locate_rows
from torchattn_ops.ops.dsv4.program import (
    Columns,
    Grid,
    HeadStrides,
    Place,
    SlotList,
    heads_of,
    live_columns,
    load_slots,
    locate_task,
)
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_N,
    HEADS,
    PIECE,
    Cursor,
    Ring,
    Seat,
    channels,
    describe,
    next_trip,
    q_piece,
    seat,
    signal,
    start,
    start_task,
)
from torchattn_ops.ops.dsv4.sm90.producer_fp8 import (
    WORDS,
    Tile,
    load_half,
    load_half_after,
    store_half,
)

_WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Inputs(NamedTuple):
    q_ptr: gl.tensor
    q_strides: HeadStrides
    window: Pool
    cmp: Pool
    window_list: SlotList
    cmp_list: SlotList


class Task(NamedTuple):
    window: Columns
    cmp: Columns
    window_trips: gl.tensor
    trips: gl.tensor  # at least one, so that a task without columns takes the usual path


@gluon.jit
def _read_task(inputs: Inputs, grid: Grid, place: Place) -> Task:
    window, cmp = live_columns(inputs.window_list, inputs.cmp_list, place, grid.splits, BLOCK_N)
    window_trips = gl.cdiv(window.end - window.first, BLOCK_N)
    trips = gl.maximum(window_trips + gl.cdiv(cmp.end - cmp.first, BLOCK_N), 1)
    return Task(window=window, cmp=cmp, window_trips=window_trips, trips=trips)


@gluon.jit
def _slots(task: Task, trip: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """`trip` counts within the task. Past its last, every slot is dead."""
    column = gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout))
    alike: gl.constexpr = task.window.slots_ptr.dtype == task.cmp.slots_ptr.dtype
    dtype: gl.constexpr = task.cmp.slots_ptr.dtype.element_ty if alike else gl.int64
    if trip < task.window_trips:
        slots = load_slots(task.window, task.window.first + trip * BLOCK_N + column).to(dtype)
    else:
        first = task.cmp.first + (trip - task.window_trips) * BLOCK_N
        slots = load_slots(task.cmp, first + column).to(dtype)
    return slots


@gluon.jit
def _tile_in(pool: Pool, slots: gl.tensor, FORM: gl.constexpr) -> Tile:
    offsets = locate_rows(pool, slots, FORM)
    return Tile(pool.ptr + offsets.row, pool.ptr + offsets.scales, is_live(pool, slots))


@gluon.jit
def _tile(
    inputs: Inputs, in_window: gl.tensor, slots: gl.tensor, WINDOW: gl.constexpr, CMP: gl.constexpr
) -> Tile:
    if in_window:  # noqa: SIM108 (Triton's conditional expression cannot give a tuple)
        tile = _tile_in(inputs.window, slots, WINDOW)
    else:
        tile = _tile_in(inputs.cmp, slots, CMP)
    return tile


@gluon.jit
def _copy_half(
    ring: Ring, place: Seat, row_ptr: gl.tensor, wanted: gl.tensor, first: gl.constexpr
) -> None:
    """From channel `first` on. Rows that are not wanted become zeros."""
    for piece in gl.static_range(2):
        at = row_ptr[:, None] + channels(first + piece * PIECE, PIECE, _WIDE)
        mbarrier.wait(ring.freed.index(place.piece + piece), place.phase ^ 1)
        async_load(ring.rows.index(place.piece + piece), at, wanted[:, None], ".cg")
    async_copy.mbarrier_arrive(ring.filled.index(place.half), increment_count=False)


@gluon.jit
def _convert_half(ring: Ring, place: Seat, tile: Tile, loaded: gl.tuple) -> None:
    """This warpgroup sets the pace here, so it takes both pieces at once."""
    mbarrier.wait(ring.freed.index(place.piece + 1), place.phase ^ 1)
    store_half(ring.rows, place.piece, tile, loaded)
    async_copy.mbarrier_arrive(ring.filled.index(place.half), increment_count=False)
    signal(ring.filled.index(place.half))


@gluon.jit
def _copy_q(ring: Ring, at: Cursor, inputs: Inputs, grid: Grid, place: Place) -> None:
    matrix = heads_of(inputs.q_ptr, inputs.q_strides, place)
    head = place.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, _WIDE))
    row_ptr, wanted = matrix.ptr + head.to(gl.int64) * matrix.row_stride, head < grid.heads
    held: gl.constexpr = 4 - ring.q.shape[0]
    if held:
        _copy_half(ring, seat(ring, at, -1), row_ptr, wanted, 0)
    mbarrier.wait(ring.q_freed.index(0), at.task & 1)
    for piece in gl.static_range(held, 4):
        some = row_ptr[:, None] + channels(piece * PIECE, PIECE, _WIDE)
        async_load(q_piece(ring, at, piece), some, wanted[:, None], ".cg")
    async_copy.mbarrier_arrive(ring.q_filled.index(0), increment_count=False)


@gluon.jit
def gather(
    ring: Ring,
    tasks: gl.tensor,
    grid: Grid,
    inputs: Inputs,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    CMP: gl.constexpr,
) -> None:
    fp8: gl.constexpr = WINDOW.fp8 is not None
    layout: gl.constexpr = WORDS if fp8 else _WIDE
    at = start()
    for number in range(gl.program_id(0), tasks, gl.num_programs(0)):
        place, at = locate_task(number, grid, SHAPE, HEADS), start_task(ring, at)
        task = _read_task(inputs, grid, place)
        slots = _slots(task, 0, layout)
        if fp8:  # each half is loaded while the one before it is converted
            tile = _tile(inputs, task.window_trips > 0, slots, WINDOW, CMP)
            left, slots = load_half(tile, 0), _slots(task, 1, layout)
        _copy_q(ring, at, inputs, grid, place)
        for trip in range(task.trips):
            if fp8:
                right = load_half_after(tile, 1, left, at)
                describe(ring, at.trip, tile.live, trip == task.trips - 1)
                _convert_half(ring, seat(ring, at, 0), tile, left)
                ahead = _tile(inputs, trip + 1 < task.window_trips, slots, WINDOW, CMP)
                left = load_half_after(ahead, 0, right, at)
                slots = _slots(task, trip + 2, layout)
                _convert_half(ring, seat(ring, at, 1), tile, right)
                tile = ahead
            else:
                rows = _tile(inputs, trip < task.window_trips, slots, WINDOW, CMP)
                describe(ring, at.trip, rows.live, trip == task.trips - 1)
                slots = _slots(task, trip + 1, layout)
                _copy_half(ring, seat(ring, at, 0), rows.row_ptr, rows.live, 0)
                _copy_half(ring, seat(ring, at, 1), rows.row_ptr, rows.live, 2 * PIECE)
            at = next_trip(at)
