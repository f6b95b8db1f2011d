"""The prologue and epilogue of both DSV4 kernels.

There is a program for each query, split of its columns, ROWS heads and slab of output channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device.numbers import LOG2E, LOWEST
from ..device.rows import Rows
from ..device.softmax import Softmax


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    dim: int
    pad: int  # output channels in one program
    slabs: int  # programs that share out the output channels
    piece: int  # channels in one dot of Q with the gathered rows
    wide: bool  # offsets within one query need 64 bits
    negative: bool  # the sign of the scale


class HeadStrides(NamedTuple):
    """Of q and of the output."""

    batch: int
    query: int
    head: int
    channel: int


class PoolStrides(NamedTuple):
    row: int
    channel: int


class SlotStrides(NamedTuple):
    batch: int
    query: int
    column: int


class CountStrides(NamedTuple):
    batch: int
    query: int


class Place(NamedTuple):
    query: tl.tensor  # counted through the whole batch
    batch: tl.tensor
    position: tl.tensor  # within its member of the batch
    split: tl.tensor
    first_head: tl.tensor
    first_channel: tl.tensor


class Pool(NamedTuple):
    matrix: Rows
    size: tl.tensor  # its rows


class Columns(NamedTuple):
    """A query's live columns. Their tiles are the window's first, then the compressed pool's."""

    slots_ptr: tl.tensor
    stride: tl.tensor
    window_end: tl.tensor
    end: tl.tensor
    window_tiles: tl.tensor
    first_tile: tl.tensor  # the program's split has [first_tile, end_tile)
    end_tile: tl.tensor


@triton.jit
def locate_program(
    first_query: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> Place:
    program, head_tiles = tl.program_id(0) // SHAPE.slabs, tl.cdiv(heads, ROWS)
    query = first_query + program // head_tiles // splits
    return Place(
        query=query,
        batch=(query // length).to(tl.int64),
        position=(query % length).to(tl.int64),
        split=program // head_tiles % splits,
        first_head=program % head_tiles * ROWS,
        first_channel=tl.program_id(0) % SHAPE.slabs * SHAPE.pad,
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
def pool_at(ptr: tl.tensor, strides: PoolStrides, size: tl.tensor) -> Pool:
    return Pool(Rows(ptr=ptr, row_stride=strides.row, channel_stride=strides.channel), size)


@triton.jit
def live_columns(
    slots_ptr: tl.tensor,
    slot_strides: SlotStrides,
    counts_ptr: tl.tensor,
    count_strides: CountStrides,
    place: Place,
    n_window: tl.tensor,
    topk: tl.tensor,
    splits: tl.tensor,
    KEYS: tl.constexpr,
) -> Columns:
    """The splits share out the live tiles, so the work follows `cmp_counts`."""
    end = topk
    if counts_ptr is not None:
        count = tl.load(at_query(counts_ptr, count_strides, place))
        end = n_window + tl.minimum(tl.maximum(count, -n_window), topk - n_window).to(tl.int32)
    window_end = tl.minimum(n_window, end)
    window_tiles = tl.cdiv(window_end, KEYS)
    tiles = window_tiles + tl.cdiv(end - window_end, KEYS)
    share = tl.cdiv(tiles, splits)
    return Columns(
        slots_ptr=at_query(slots_ptr, slot_strides, place),
        stride=slot_strides.column,
        window_end=window_end,
        end=end,
        window_tiles=window_tiles,
        first_tile=place.split * share,
        end_tile=tl.minimum(place.split * share + share, tiles),
    )


@triton.jit
def softmax_of_sink(
    sink_ptr: tl.tensor, stride: tl.tensor, head: tl.tensor, wanted: tl.tensor, place: Place
) -> Softmax:
    """The state after the sink, which belongs to the first split."""
    sink = tl.load(sink_ptr + head.to(tl.int64) * stride, wanted, 0.0).to(tl.float32)
    logit = tl.where(sink > 2e38, 2e38, tl.where(sink < -2e38, -2e38, sink)) * LOG2E
    logit = tl.where(place.split == 0, logit, LOWEST)
    return Softmax(total=logit * 0.0 + 1.0, reference=logit, peak=logit)


@triton.jit
def store_weight(
    weights_ptr: tl.tensor,
    softmax: Softmax,
    place: Place,
    head: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
) -> None:
    """Store a split's reference and sum apart: a huge reference would absorb the logarithm."""
    if weights_ptr is not None:
        part = (place.query * heads + head) * splits + place.split
        tl.store(weights_ptr + 2 * part, softmax.reference, head < heads)
        tl.store(weights_ptr + 2 * part + 1, softmax.total, head < heads)
