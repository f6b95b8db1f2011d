"""Load and store tiles of the caller's tensors, whatever their strides."""

from typing import NamedTuple

import triton
import triton.language as tl


class Strides(NamedTuple):
    """The strides of a [B, H, T, D] tensor, in elements."""

    batch: int
    head: int
    token: int
    channel: int


class Matrix(NamedTuple):
    """A strided [rows, channels] matrix in global memory."""

    ptr: tl.tensor
    row_stride: tl.tensor
    channel_stride: tl.tensor


@triton.jit
def head_matrix(ptr: tl.tensor, strides: Strides, head: tl.tensor, heads: tl.tensor) -> Matrix:
    """Return one head's [tokens, channels]. `head` counts through the whole batch."""
    batch, within = (head // heads).to(tl.int64), (head % heads).to(tl.int64)
    ptr = ptr + batch * strides.batch + within * strides.head
    return Matrix(ptr=ptr, row_stride=strides.token, channel_stride=strides.channel)


@triton.jit
def offset_by(matrix: Matrix, elements: tl.tensor) -> Matrix:
    return Matrix(matrix.ptr + elements, matrix.row_stride, matrix.channel_stride)


@triton.jit
def from_row(matrix: Matrix, row: tl.tensor) -> Matrix:
    return offset_by(matrix, tl.cast(row, tl.int64) * matrix.row_stride)


@triton.jit
def addresses(
    matrix: Matrix, rows: tl.tensor, channels: tl.tensor, use_int64: tl.constexpr
) -> tl.tensor:
    """Return [rows, channels] pointers. Offsets take 32 bits, to spare registers, if they may."""
    if use_int64:
        rows, channels = rows.to(tl.int64), channels.to(tl.int64)
    offsets = rows[:, None] * matrix.row_stride + channels[None, :] * matrix.channel_stride
    return matrix.ptr + offsets


@triton.jit
def load_rows(
    matrix: Matrix,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    use_int64: tl.constexpr = True,
) -> tl.tensor:
    """Load [rows, channels], with zeros past `dim` and in rows that are not `wanted`.

    A `wanted` of None loads every row.
    """
    at = addresses(matrix, rows, channels, use_int64)
    size: tl.constexpr = tl.constexpr(dim)
    # No chunk of channels reaches the padding.
    if size % channels.shape[0] == 0 and size & (size - 1) == 0:
        values = tl.load(at) if wanted is None else tl.load(at, wanted[:, None], 0.0)
    else:
        inside = (channels < dim)[None, :]
        values = tl.load(at, inside if wanted is None else wanted[:, None] & inside, 0.0)
    return values


@triton.jit
def store_rows(
    matrix: Matrix,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    values: tl.tensor,
    use_int64: tl.constexpr = True,
) -> None:
    at = addresses(matrix, rows, channels, use_int64)
    tl.store(at, values, wanted[:, None] & (channels < dim)[None, :])


@triton.jit
def live_rows(rows: tl.tensor, end: tl.tensor, live_ptr: tl.tensor) -> tl.tensor:
    """Return which keys exist and, where there is a mask, are seen by some query."""
    wanted = rows < end
    if live_ptr is not None:
        wanted &= tl.load(live_ptr + rows, mask=wanted, other=0) != 0
    return wanted


@triton.jit
def tokens_at(order_ptr: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Return the tokens at these positions of an order; without an order, the positions.

    Positions from `end` on give an arbitrary token.
    """
    return positions if order_ptr is None else tl.load(order_ptr + tl.minimum(positions, end - 1))
