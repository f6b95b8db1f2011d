"""The bounds of packed (varlen) sequences. Without `cu_seqlens`, one sequence fills the tensor."""

from typing import NamedTuple

import triton
import triton.language as tl


class Sequence(NamedTuple):
    """A sequence's first token in the tensor, and its length."""

    start: tl.tensor
    length: tl.tensor


@triton.jit
def _bound(cu_ptr: tl.tensor, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_ptr + index), 0), total).to(tl.int32)


@triton.jit
def read_sequence(cu_ptr: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> Sequence:
    """Read a sequence's bounds, clamped to the tensor whatever `cu_ptr` holds."""
    if cu_ptr is None:
        start = 0
        length = total
    else:
        start = _bound(cu_ptr, sequence, total)
        length = tl.maximum(_bound(cu_ptr, sequence + 1, total) - start, 0)
    return Sequence(start=start, length=length)


@triton.jit
def sequence_bounds(
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    sequence: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    STOPS: tl.constexpr,
) -> tl.tuple:
    """Return the `Sequence` of the queries, and that of the keys which are read.

    STOPS is `Visibility.stops_at_last_query`.
    """
    q_seq, k_seq = (
        read_sequence(cu_q_ptr, sequence, queries),
        read_sequence(cu_k_ptr, sequence, keys),
    )
    length = tl.minimum(k_seq.length, q_seq.length) if STOPS else k_seq.length
    return q_seq, Sequence(k_seq.start, length)


@triton.jit
def first_slot(seq: Sequence, sequence: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Return the slot of a sequence's first tile, where a slot holds `size` tokens.

    One spare slot for each sequence leaves room for its ragged end without a prefix sum.
    """
    return seq.start // size + sequence


@triton.jit
def sequence_of_slot(
    slot: tl.tensor, cu_ptr: tl.tensor, sequences: tl.tensor, total: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """Return the sequence that owns a slot, and the slot's first token within that sequence.

    It inverts `first_slot` by bisection. An unused slot gets a token past the sequence's end.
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
