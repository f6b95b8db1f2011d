"""The prologue and epilogue of both DSV4 kernels.

There is a task for each query, split of its columns, BLOCK_M heads and slab of output channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, NEG_INF
from torchattn_ops.common.device.rows import Rows
from torchattn_ops.common.device.softmax import Softmax, log_sum_exp


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    dim: int
    pad: int  # output channels in one task
    slabs: int  # tasks that share out the output channels
    piece: int  # channels in one dot of Q with the gathered rows
    wide: bool  # offsets within one query need 64 bits
    negative: bool  # the sign of the scale


class HeadStrides(NamedTuple):
    """Of q and of the output."""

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


class Place(NamedTuple):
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
    """A task's live columns in one pool, [first, end). `first` is a whole number of tiles."""

    slots_ptr: tl.tensor
    stride: tl.tensor
    first: tl.tensor
    end: tl.tensor


class Results(NamedTuple):
    """What a task's softmax ends in. Each pointer may be None."""

    sink_ptr: tl.tensor
    sink_stride: tl.tensor
    lse_ptr: tl.tensor
    peak_ptr: tl.tensor
    states_ptr: tl.tensor  # if the columns are split: each part's Softmax, for `merge_kernel`


@triton.jit
def locate_task(task: tl.tensor, grid: Grid, SHAPE: tl.constexpr, BLOCK_M: tl.constexpr) -> Place:
    part, head_tiles = task // SHAPE.slabs, tl.cdiv(grid.heads, BLOCK_M)
    query = grid.first_query + part // head_tiles // grid.splits
    return Place(
        query=query,
        batch=(query // grid.length).to(tl.int64),
        position=(query % grid.length).to(tl.int64),
        split=part // head_tiles % grid.splits,
        first_head=part % head_tiles * BLOCK_M,
        first_channel=task % SHAPE.slabs * SHAPE.pad,
    )


@triton.jit
def at_query(ptr: tl.tensor, strides: tl.tuple, place: Place) -> tl.tensor:
    """`strides` are any that have a batch and a query."""
    return ptr + (place.batch * strides.batch + place.position * strides.query)


@triton.jit
def heads_of(ptr: tl.tensor, strides: HeadStrides, place: Place) -> Rows:
    """The query's [heads, channels], in q or in the output."""
    ptr = at_query(ptr, strides, place)
    return Rows(ptr=ptr, row_stride=strides.head, channel_stride=strides.channel)


@triton.jit
def _count(slots: SlotList, place: Place) -> tl.tensor:
    """A negative one reaches back into the columns before the list."""
    count = slots.width
    if slots.counts_ptr is not None:
        given = tl.load(at_query(slots.counts_ptr, slots.count_strides, place))
        count = tl.minimum(tl.maximum(given, -slots.first), slots.width).to(tl.int32)
    return count


@triton.jit
def _columns(slots: SlotList, place: Place, first: tl.tensor, end: tl.tensor) -> Columns:
    stride = slots.strides.column
    ptr = at_query(slots.slots_ptr, slots.strides, place) + tl.cast(slots.first, tl.int64) * stride
    return Columns(slots_ptr=ptr, stride=stride, first=first, end=tl.maximum(first, end))


@triton.jit
def live_columns(
    window: SlotList, cmp: SlotList, place: Place, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The Columns of each pool. The splits share out the live tiles, so work follows the counts."""
    cmp_end = _count(cmp, place)
    window_end = tl.minimum(_count(window, place), window.width + cmp_end)
    window_tiles = tl.cdiv(window_end, BLOCK_N)
    share = tl.cdiv(window_tiles + tl.cdiv(tl.maximum(cmp_end, 0), BLOCK_N), splits) * BLOCK_N
    first = place.split * share
    past = first - window_tiles * BLOCK_N
    return (
        _columns(window, place, first, tl.minimum(first + share, window_end)),
        _columns(cmp, place, tl.maximum(past, 0), tl.minimum(past + share, cmp_end)),
    )


@triton.jit
def load_slots(columns: Columns, column: tl.tensor) -> tl.tensor:
    """-1 from the end on."""
    at = columns.slots_ptr + column.to(tl.int64) * columns.stride
    return tl.load(at, column < columns.end, -1)


@triton.jit
def load_sink(results: Results, head: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    sink = tl.where(wanted, NEG_INF, 0.0)
    if results.sink_ptr is not None:
        at = results.sink_ptr + head.to(tl.int64) * results.sink_stride
        sink = tl.load(at, wanted, 0.0).to(tl.float32)
    return sink


@triton.jit
def final_factor(softmax: Softmax, sink: tl.tensor) -> tl.tensor:
    """For the weighted sum of all a query's columns."""
    total = softmax.total + tl.exp2(sink * LOG2E - softmax.reference)
    return tl.where(softmax.total == 0, 0.0, 1 / total)


@triton.jit
def conclude(
    softmax: Softmax, results: Results, head: tl.tensor, row: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Store the statistics of all a query's columns, and give the factor for its weighted sum.

    `row` counts the heads of all queries.
    """
    is_empty = softmax.total == 0
    if results.lse_ptr is not None:
        empty: tl.constexpr = NEG_INF if results.peak_ptr is None else -NEG_INF
        tl.store(results.lse_ptr + row, tl.where(is_empty, empty, log_sum_exp(softmax, 0)), wanted)
    if results.peak_ptr is not None:
        peak = tl.where(is_empty, NEG_INF, softmax.peak * (1 / LOG2E))
        tl.store(results.peak_ptr + row, peak, wanted)
    return final_factor(softmax, load_sink(results, head, wanted))


@triton.jit
def conclude_task(
    softmax: Softmax, results: Results, place: Place, grid: Grid, head: tl.tensor
) -> tl.tensor:
    """As `conclude`. One split of several stores its state instead, and its sum as it is."""
    row, wanted = place.query.to(tl.int64) * grid.heads + head, head < grid.heads
    if results.states_ptr is None:
        factor = conclude(softmax, results, head, row, wanted)
    else:
        state_ptr = results.states_ptr + 3 * (row * grid.splits + place.split)
        tl.store(state_ptr, softmax.total, wanted)
        tl.store(state_ptr + 1, softmax.reference, wanted)
        tl.store(state_ptr + 2, softmax.peak, wanted)
        factor = tl.where(wanted, 1.0, 0.0)
    return factor
