"""Load and store tiles of the caller's tensors, whatever their strides."""

from typing import NamedTuple

import triton
import triton.language as tl


class Strides(NamedTuple):
    batch: int
    head: int
    token: int
    channel: int


class Rows(NamedTuple):
    """A matrix in memory."""

    ptr: tl.tensor
    row_stride: tl.tensor
    channel_stride: tl.tensor


@triton.jit
def head_rows(ptr: tl.tensor, strides: Strides, head: tl.tensor, heads: tl.tensor) -> Rows:
    """One head's tokens, where `head` counts through the whole batch."""
    batch, within = (head // heads).to(tl.int64), (head % heads).to(tl.int64)
    ptr = ptr + batch * strides.batch + within * strides.head
    return Rows(ptr=ptr, row_stride=strides.token, channel_stride=strides.channel)


@triton.jit
def moved(matrix: Rows, elements: tl.tensor) -> Rows:
    return Rows(matrix.ptr + elements, matrix.row_stride, matrix.channel_stride)


@triton.jit
def from_row(matrix: Rows, row: tl.tensor) -> Rows:
    return moved(matrix, tl.cast(row, tl.int64) * matrix.row_stride)


@triton.jit
def addresses(matrix: Rows, rows: tl.tensor, channels: tl.tensor, wide: tl.constexpr) -> tl.tensor:
    """Offsets within one tile spare registers by taking 32 bits, unless `wide`."""
    if wide:
        rows, channels = rows.to(tl.int64), channels.to(tl.int64)
    offsets = rows[:, None] * matrix.row_stride + channels[None, :] * matrix.channel_stride
    return matrix.ptr + offsets


@triton.jit
def load_rows(
    matrix: Rows,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    wide: tl.constexpr = True,
) -> tl.tensor:
    """[rows, channels]; zero past `dim` and in unwanted rows. None wants them all."""
    at = addresses(matrix, rows, channels, wide)
    size: tl.constexpr = tl.constexpr(dim)
    if size % channels.shape[0] == 0 and size & (size - 1) == 0:  # no piece lies in the padding
        values = tl.load(at) if wanted is None else tl.load(at, wanted[:, None], 0.0)
    else:
        inside = (channels < dim)[None, :]
        values = tl.load(at, inside if wanted is None else wanted[:, None] & inside, 0.0)
    return values


@triton.jit
def store_rows(
    matrix: Rows,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    values: tl.tensor,
    wide: tl.constexpr = True,
) -> None:
    at = addresses(matrix, rows, channels, wide)
    tl.store(at, values, wanted[:, None] & (channels < dim)[None, :])


@triton.jit
def live_rows(rows: tl.tensor, end: tl.tensor, live_ptr: tl.tensor) -> tl.tensor:
    """Which keys exist and, where there is a mask, are seen by some query."""
    wanted = rows < end
    if live_ptr is not None:
        wanted &= tl.load(live_ptr + rows, mask=wanted, other=0) != 0
    return wanted


@triton.jit
def in_order(order_ptr: tl.tensor, places: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The tokens at these places of an order, if there is one. From `end` on, any at all."""
    return places if order_ptr is None else tl.load(order_ptr + tl.minimum(places, end - 1))
