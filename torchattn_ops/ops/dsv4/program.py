"""The prologue and epilogue of both DSV4 kernels.

A query's *columns* are the entries of its slot lists, each of which names a row of a pool. A *task*
is the unit of work: one query, one split of its columns, BLOCK_M heads, and one *slab* of up to 512
output channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.merge import HeadStrides, Results, split_epilogue
from torchattn_ops.common.device.rows import Matrix
from torchattn_ops.common.device.softmax import Softmax


class Shape(NamedTuple):
    """The kernels' constant SHAPE."""

    dim: int
    block_d: int  # output channels in one task
    slabs: int  # slabs that cover the output channels
    chunk: int  # channels in one dot of Q with the gathered rows
    use_int64: bool  # offsets within one query need 64 bits
    negative: bool  # the softmax scale is negative
    ragged_window: bool  # see `SlotList`
    ragged_cmp: bool


class SlotStrides(NamedTuple):
    batch: int
    query: int
    column: int


class CountStrides(NamedTuple):
    batch: int
    query: int


class Grid(NamedTuple):
    """How a launch's tasks are numbered."""

    first_query: tl.tensor
    length: tl.tensor  # queries in one member of the batch
    heads: tl.tensor
    splits: tl.tensor


class WorkTile(NamedTuple):
    """One task: its query, split, heads and slab."""

    query: tl.tensor  # counted through the whole batch
    batch: tl.tensor
    position: tl.tensor  # within its member of the batch
    split: tl.tensor
    first_head: tl.tensor
    first_channel: tl.tensor


class SlotList(NamedTuple):
    """Every query's slots in one pool: `width` columns of a tensor, from column `first` on.

    A ragged list's batch and query strides are zero, and its counts are offsets into the columns.
    """

    slots_ptr: tl.tensor
    strides: SlotStrides
    counts_ptr: tl.tensor  # or None
    count_strides: CountStrides
    first: tl.tensor
    width: tl.tensor


class Columns(NamedTuple):
    """A task's live columns in one pool, [first, end). `first` is a multiple of BLOCK_N."""

    slots_ptr: tl.tensor
    stride: tl.tensor
    first: tl.tensor
    end: tl.tensor


@triton.jit
def locate_task(
    task: tl.tensor, grid: Grid, SHAPE: tl.constexpr, BLOCK_M: tl.constexpr
) -> WorkTile:
    """Decode a task's number.

    From fastest to slowest, it counts slabs, heads, splits and queries.
    """
    part, head_tiles = task // SHAPE.slabs, tl.cdiv(grid.heads, BLOCK_M)
    query = grid.first_query + part // head_tiles // grid.splits
    return WorkTile(
        query=query,
        batch=(query // grid.length).to(tl.int64),
        position=(query % grid.length).to(tl.int64),
        split=part // head_tiles % grid.splits,
        first_head=part % head_tiles * BLOCK_M,
        first_channel=task % SHAPE.slabs * SHAPE.block_d,
    )


@triton.jit
def at_query(ptr: tl.tensor, strides: tl.tuple, work: WorkTile) -> tl.tensor:
    """Point at the task's query, in any tensor whose `strides` have `batch` and `query`."""
    return ptr + (work.batch * strides.batch + work.position * strides.query)


@triton.jit
def heads_of(ptr: tl.tensor, strides: HeadStrides, work: WorkTile) -> Matrix:
    """Return the query's [heads, channels], in q or in the output."""
    ptr = at_query(ptr, strides, work)
    return Matrix(ptr=ptr, row_stride=strides.head, channel_stride=strides.channel)


@triton.jit
def _clamp(given: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(given, least), most).to(tl.int32)


@triton.jit
def _span(slots: SlotList, work: WorkTile, RAGGED: tl.constexpr) -> tl.tuple:
    """Return the query's first column, and its number of live ones.

    If both pools share one tensor of slots, the count may be negative: `live_columns` then drops
    that many of the window's last columns.
    """
    start, count = slots.first, slots.width
    if RAGGED:
        at = slots.counts_ptr + work.query.to(tl.int64) * slots.count_strides.query
        start = _clamp(tl.load(at), 0, slots.width)
        count = _clamp(tl.load(at + slots.count_strides.query), start, slots.width) - start
    elif slots.counts_ptr is not None:
        given = tl.load(at_query(slots.counts_ptr, slots.count_strides, work))
        count = _clamp(given, -slots.first, slots.width)
    return start, count


@triton.jit
def _columns(
    slots: SlotList, work: WorkTile, start: tl.tensor, first: tl.tensor, end: tl.tensor
) -> Columns:
    stride = slots.strides.column
    ptr = at_query(slots.slots_ptr, slots.strides, work) + tl.cast(start, tl.int64) * stride
    return Columns(slots_ptr=ptr, stride=stride, first=first, end=tl.maximum(first, end))


@triton.jit
def live_columns(
    window: SlotList,
    cmp: SlotList,
    work: WorkTile,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Return the task's `Columns` in each pool.

    The splits divide only the live tiles among them.
    """
    cmp_start, cmp_end = _span(cmp, work, SHAPE.ragged_cmp)
    window_start, window_end = _span(window, work, SHAPE.ragged_window)
    window_end = tl.minimum(window_end, window.width + cmp_end)
    window_tiles = tl.cdiv(window_end, BLOCK_N)
    share = tl.cdiv(window_tiles + tl.cdiv(tl.maximum(cmp_end, 0), BLOCK_N), splits) * BLOCK_N
    first = work.split * share
    past = first - window_tiles * BLOCK_N
    return (
        _columns(window, work, window_start, first, tl.minimum(first + share, window_end)),
        _columns(cmp, work, cmp_start, tl.maximum(past, 0), tl.minimum(past + share, cmp_end)),
    )


@triton.jit
def load_slots(columns: Columns, column: tl.tensor) -> tl.tensor:
    """Load the slots at `column`, with -1 from the end of the live columns on."""
    at = columns.slots_ptr + column.to(tl.int64) * columns.stride
    return tl.load(at, column < columns.end, -1)


@triton.jit
def task_epilogue(
    softmax: Softmax, results: Results, work: WorkTile, grid: Grid, head: tl.tensor
) -> tl.tensor:
    """Run `split_epilogue` for a task's heads."""
    row, wanted = work.query.to(tl.int64) * grid.heads + head, head < grid.heads
    return split_epilogue(softmax, results, head, row, wanted, work.split, grid.splits)
