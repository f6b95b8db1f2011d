"""Where a sequence lies. Without `cu_seqlens` there is one, which fills the tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.visibility import key_end


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor


@triton.jit
def _bound(cu_ptr: tl.tensor, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_ptr + index), 0), total).to(tl.int32)


@triton.jit
def _span(cu_ptr: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> Span:
    """It lies in the tensor whatever `cu_ptr` holds."""
    if cu_ptr is None:
        start = 0
        length = total
    else:
        start = _bound(cu_ptr, sequence, total)
        length = tl.maximum(_bound(cu_ptr, sequence + 1, total) - start, 0)
    return Span(start=start, length=length)


@triton.jit
def spans(
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    sequence: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    VISIBILITY: tl.constexpr,
) -> tl.tuple:
    """The spans of a sequence's queries and of the keys that they can see."""
    q_span, k_span = _span(cu_q_ptr, sequence, queries), _span(cu_k_ptr, sequence, keys)
    return q_span, Span(k_span.start, key_end(q_span.length, k_span.length, VISIBILITY))


@triton.jit
def first_slot(span: Span, sequence: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Where a sequence's tiles of `size` tokens begin.

    This leaves room for each ragged end without a prefix sum.
    """
    return span.start // size + sequence


@triton.jit
def owner_of(
    slot: tl.tensor, cu_ptr: tl.tensor, sequences: tl.tensor, total: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The sequence that owns a slot, and the slot's first token within that sequence.

    It inverts `first_slot`. A slot that nobody needs gets a token past the sequence's end.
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
