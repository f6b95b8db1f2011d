"""Device functions that find a program's tokens and move tiles of the caller's tensors.

Offsets into the caller's tensors are 64-bit. Strides are (batch, head, token, channel).
"""

import triton
import triton.language as tl


@triton.jit
def head_start(ptr: tl.tensor, strides: tl.tuple, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The start of a head, where `head` counts through the whole batch."""
    return ptr + (head // heads).to(tl.int64) * strides[0] + (head % heads).to(tl.int64) * strides[1]


@triton.jit
def _offsets(strides: tl.tuple, rows: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return rows.to(tl.int64)[:, None] * strides[2] + channels.to(tl.int64)[None, :] * strides[3]


@triton.jit
def _inside(wanted: tl.tensor, channels: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    mask = wanted[:, None]
    if dim % channels.shape[0] != 0:
        mask &= (channels < dim)[None, :]
    return mask


@triton.jit
def load_rows(
    ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
) -> tl.tensor:
    """[rows, channels] of a head, zero past `dim` and in the rows that are not wanted."""
    return tl.load(ptr + _offsets(strides, rows, channels), _inside(wanted, channels, dim), 0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    values: tl.tensor,
) -> None:
    tl.store(ptr + _offsets(strides, rows, channels), values, _inside(wanted, channels, dim))


@triton.jit
def _bound(cu_ptr: tl.tensor, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_ptr + index), 0), total).to(tl.int32)


@triton.jit
def extent(cu_ptr: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tl.tuple:
    """A sequence's first token and length. They lie in the tensor whatever `cu_ptr` holds."""
    if cu_ptr is None:
        start = 0
        length = total
    else:
        start = _bound(cu_ptr, sequence, total)
        length = tl.maximum(_bound(cu_ptr, sequence + 1, total) - start, 0)
    return start, length


@triton.jit
def extents(
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    sequence: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal: tl.constexpr,
) -> tl.tuple:
    """The extents of a sequence's queries and of the keys that they can see."""
    q_start, q_length = extent(cu_q_ptr, sequence, queries)
    k_start, k_length = extent(cu_k_ptr, sequence, keys)
    if causal:
        k_length = tl.minimum(k_length, q_length)
    return q_start, q_length, k_start, k_length


@triton.jit
def locate(
    cu_ptr: tl.tensor, slot: tl.tensor, sequences: tl.tensor, total: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The sequence that owns a slot, and the slot's first token within that sequence.

    Sequence i owns the slots from `start // size + i` on, which leaves room for each ragged
    end without a prefix sum. A slot that nobody needs gets a token past the sequence's end.
    """
    if cu_ptr is None:
        sequence = 0
        first = slot * size
    else:
        sequence = slot * 0
        end = sequences
        while end - sequence > 1:
            middle = (sequence + end) // 2
            reached = _bound(cu_ptr, middle, total) // size + middle <= slot
            sequence = tl.where(reached, middle, sequence)
            end = tl.where(reached, end, middle)
        tile = slot - _bound(cu_ptr, sequence, total) // size - sequence
        first = tl.where(tile < 0, total, tile * size)
    return sequence, first
