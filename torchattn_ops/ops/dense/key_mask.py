"""A mask over keys alone sorts each head's keys, in spans, into whole, mixed and hidden ones.

The attention kernels then need no mask in a whole span, and never visit a hidden one. For each
head, the table has `TABLE_ROWS` rows with an entry for each span.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.device.rows import Strides, head_rows
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dense.program import read_mask

SPAN = tl.constexpr(128)  # keys; no program has more queries, and no trip more keys
TABLE_ROWS = tl.constexpr(3)
# The order has the whole spans from its start, and the mixed ones from its end backwards.
_ORDER, _WHOLE_BEFORE, _MIXED_BEFORE = map(tl.constexpr, range(3))
_AT_ONCE = tl.constexpr(32)


class Spans(NamedTuple):
    """A program walks the whole spans before its last span, the mixed ones, and then that one."""

    order_ptr: tl.tensor
    entries: tl.tensor  # of the order
    whole: tl.tensor
    mixed: tl.tensor
    last: tl.tensor


@triton.jit
def spans_up_to(table_ptr: tl.tensor, head: tl.tensor, keys: tl.tensor, end: tl.tensor) -> Spans:
    """For a program that sees no key from `end` on."""
    entries, last = tl.cdiv(keys, SPAN), (end - 1) // SPAN
    table_ptr += head.to(tl.int64) * entries * TABLE_ROWS
    return Spans(
        order_ptr=table_ptr + _ORDER * entries,
        entries=entries,
        whole=tl.load(table_ptr + _WHOLE_BEFORE * entries + last),
        mixed=tl.load(table_ptr + _MIXED_BEFORE * entries + last),
        last=last,
    )


@triton.jit
def walk_length(spans: Spans, end: tl.tensor) -> tl.tensor:
    """In keys."""
    return (spans.whole + spans.mixed - spans.last) * SPAN + end


@triton.jit
def span_at(spans: Spans, walked: tl.tensor, WHOLE: tl.constexpr = False) -> tl.tensor:
    """The span that a walk is in after so many keys. WHOLE says that it is known to be whole."""
    entry = walked // SPAN
    if WHOLE:
        span = tl.load(spans.order_ptr + entry)
    else:
        past = entry - spans.whole
        entry = tl.where(past < 0, entry, spans.entries - 1 - past)
        span = tl.load(spans.order_ptr + entry, past < spans.mixed, spans.last)
    return span


@triton.jit
def key_bias_of(ptr: tl.tensor, head: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A head's mask as the Gluon kernel takes it: fp32 in log2 units, padded to whole spans."""
    return ptr + head.to(tl.int64) * (tl.cdiv(keys, SPAN) * SPAN)


@kernel(triton.jit)
def sort_spans_kernel(
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    mask_strides: Strides,
    kv_heads: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
) -> None:
    """One program for each head."""
    head, entries = tl.program_id(0), tl.cdiv(keys, SPAN)
    mask = head_rows(mask_ptr, mask_strides, head, kv_heads * group)
    live_ptr += (head // group).to(tl.int64) * keys
    spans_ptr += head.to(tl.int64) * entries * TABLE_ROWS
    whole, mixed = 0, 0
    for first in range(0, entries, _AT_ONCE):
        span = first + tl.arange(0, _AT_ONCE)
        key = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
        given = tl.load(mask.ptr + key.to(tl.int64) * mask.channel_stride, key < keys, 0)
        seen, bias = read_mask(given)
        seen &= tl.load(live_ptr + key, key < keys, 0) != 0
        if key_bias_ptr is not None:
            at = key_bias_of(key_bias_ptr, head, keys) + key
            tl.store(at, tl.where(seen, bias, NEG_INF), (span < entries)[:, None])
        is_whole = tl.min((seen & (bias == 0)).to(tl.int32), 1)
        is_mixed = tl.max(seen.to(tl.int32), 1) - is_whole
        whole_before = whole + tl.cumsum(is_whole, 0) - is_whole
        mixed_before = mixed + tl.cumsum(is_mixed, 0) - is_mixed
        tl.store(spans_ptr + _WHOLE_BEFORE * entries + span, whole_before, span < entries)
        tl.store(spans_ptr + _MIXED_BEFORE * entries + span, mixed_before, span < entries)
        entry = tl.where(is_whole != 0, whole_before, entries - 1 - mixed_before)
        tl.store(spans_ptr + _ORDER * entries + entry, span, is_whole + is_mixed != 0)
        whole, mixed = whole + tl.sum(is_whole, 0), mixed + tl.sum(is_mixed, 0)
