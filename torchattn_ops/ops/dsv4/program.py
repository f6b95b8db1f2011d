"""The prologue and epilogue of both DSV4 kernels.

A query's *columns* are the entries of its slot lists, each of which names a row of a pool. A *task*
is the unit of work: one query, one split of its columns, BLOCK_M heads, and one *slab* of up to 512
output channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, NEG_INF
from torchattn_ops.common.device.rows import Matrix
from torchattn_ops.common.device.softmax import Softmax, log_sum_exp


class Shape(NamedTuple):
    """The kernels' constant SHAPE."""

    dim: int
    block_d: int  # output channels in one task
    slabs: int  # slabs that cover the output channels
    chunk: int  # channels in one dot of Q with the gathered rows
    use_int64: bool  # offsets within one query need 64 bits
    negative: bool  # the softmax scale is negative


class HeadStrides(NamedTuple):
    """The strides of q or of the output."""

    batch: int
    query: int
    head: int
    channel: int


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
    """Every query's slots in one pool: `width` columns of a tensor, from column `first` on."""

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


class Results(NamedTuple):
    """What the epilogue reads and writes beside the output. Each pointer may be None."""

    sink_ptr: tl.tensor
    sink_stride: tl.tensor
    lse_ptr: tl.tensor
    peak_ptr: tl.tensor
    states_ptr: tl.tensor  # if the columns are split: each split's `Softmax`, for `merge_kernel`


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
def _count(slots: SlotList, work: WorkTile) -> tl.tensor:
    """Return the query's number of live columns.

    A negative count also cuts the list before this one.
    """
    count = slots.width
    if slots.counts_ptr is not None:
        given = tl.load(at_query(slots.counts_ptr, slots.count_strides, work))
        count = tl.minimum(tl.maximum(given, -slots.first), slots.width).to(tl.int32)
    return count


@triton.jit
def _columns(slots: SlotList, work: WorkTile, first: tl.tensor, end: tl.tensor) -> Columns:
    stride = slots.strides.column
    ptr = at_query(slots.slots_ptr, slots.strides, work) + tl.cast(slots.first, tl.int64) * stride
    return Columns(slots_ptr=ptr, stride=stride, first=first, end=tl.maximum(first, end))


@triton.jit
def live_columns(
    window: SlotList, cmp: SlotList, work: WorkTile, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return the task's `Columns` in each pool.

    The splits divide only the live tiles among them.
    """
    cmp_end = _count(cmp, work)
    window_end = tl.minimum(_count(window, work), window.width + cmp_end)
    window_tiles = tl.cdiv(window_end, BLOCK_N)
    share = tl.cdiv(window_tiles + tl.cdiv(tl.maximum(cmp_end, 0), BLOCK_N), splits) * BLOCK_N
    first = work.split * share
    past = first - window_tiles * BLOCK_N
    return (
        _columns(window, work, first, tl.minimum(first + share, window_end)),
        _columns(cmp, work, tl.maximum(past, 0), tl.minimum(past + share, cmp_end)),
    )


@triton.jit
def load_slots(columns: Columns, column: tl.tensor) -> tl.tensor:
    """Load the slots at `column`, with -1 from the end of the live columns on."""
    at = columns.slots_ptr + column.to(tl.int64) * columns.stride
    return tl.load(at, column < columns.end, -1)


@triton.jit
def load_sink(results: Results, head: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load each head's attention sink, which is a natural logit; -inf if there is none."""
    sink = tl.where(wanted, NEG_INF, 0.0)
    if results.sink_ptr is not None:
        at = results.sink_ptr + head.to(tl.int64) * results.sink_stride
        sink = tl.load(at, wanted, 0.0).to(tl.float32)
    return sink


@triton.jit
def final_factor(softmax: Softmax, sink: tl.tensor) -> tl.tensor:
    """Return the factor that normalises the accumulator, with the sink; 0 if no column was live."""
    row_sum = softmax.row_sum + tl.exp2(sink * LOG2E - softmax.reference)
    return tl.where(softmax.row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def epilogue(
    softmax: Softmax, results: Results, head: tl.tensor, row: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Store the LSE and the highest logit if they are asked for, and return `final_factor`.

    `softmax` covers all of a query's columns, and `row` counts the heads of all queries.
    """
    is_empty = softmax.row_sum == 0
    if results.lse_ptr is not None:
        empty: tl.constexpr = NEG_INF if results.peak_ptr is None else -NEG_INF
        tl.store(results.lse_ptr + row, tl.where(is_empty, empty, log_sum_exp(softmax, 0)), wanted)
    if results.peak_ptr is not None:
        row_max = tl.where(is_empty, NEG_INF, softmax.row_max * (1 / LOG2E))
        tl.store(results.peak_ptr + row, row_max, wanted)
    return final_factor(softmax, load_sink(results, head, wanted))


@triton.jit
def task_epilogue(
    softmax: Softmax, results: Results, work: WorkTile, grid: Grid, head: tl.tensor
) -> tl.tensor:
    """Run `epilogue`.

    If the columns are split, store the `Softmax` instead and return a factor of 1.
    """
    row, wanted = work.query.to(tl.int64) * grid.heads + head, head < grid.heads
    if results.states_ptr is None:
        factor = epilogue(softmax, results, head, row, wanted)
    else:
        state_ptr = results.states_ptr + 3 * (row * grid.splits + work.split)
        tl.store(state_ptr, softmax.row_sum, wanted)
        tl.store(state_ptr + 1, softmax.reference, wanted)
        tl.store(state_ptr + 2, softmax.row_max, wanted)
        factor = tl.where(wanted, 1.0, 0.0)
    return factor
