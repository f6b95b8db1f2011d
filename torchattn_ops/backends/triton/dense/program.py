"""What both of Sage's kernels ask: which queries a program has, and which keys they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device.numbers import LOG2E, NEG_INF
from ..device.queries import Place
from ..device.sequences import first_slot, owner_of, spans


class KeyRange(NamedTuple):
    """Positions count from the sequence's first token."""

    start: tl.tensor  # that token, in k and v
    first_query: tl.tensor  # the position of the program's first query
    whole_tiles: tl.tensor  # leading tiles that neither the diagonal nor the end cuts
    end: tl.tensor  # no query of the program sees a key from here on


@triton.jit
def locate_program(
    program: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    head_tiles: tl.tensor,
    FORM: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """A `Place` and a `KeyRange`. There is a program for each ROWS queries of each head."""
    slots = tl.cdiv(queries, ROWS) if cu_q_ptr is None else queries // ROWS + sequences
    local_head, slot = program // slots, program % slots
    if CAUSAL:  # the longest rows start first
        slot = slots - 1 - slot
    sequence, first = owner_of(slot, cu_q_ptr, sequences, queries, ROWS)
    q_span, k_span = spans(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    local_kv = local_head // group
    place = Place(
        head=first_head * group + local_head,
        heads=kv_heads * group,
        kv_head=first_head + local_kv,
        token=q_span.start + first,
        remaining=q_span.length - first,
        first_tile=local_kv.to(tl.int64) * head_tiles + first_slot(k_span, sequence, FORM.tile),
        calibration=local_kv.to(tl.int64) * sequences + sequence,
    )
    whole_tiles, end = k_span.length // KEYS, k_span.length
    if CAUSAL:
        whole_tiles, end = tl.minimum(whole_tiles, first // KEYS), tl.minimum(end, first + ROWS)
    seen = KeyRange(start=k_span.start, first_query=first, whole_tiles=whole_tiles, end=end)
    return place, seen


@triton.jit
def visible(seen: KeyRange, rows: tl.tensor, columns: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """Which of the keys at `columns` the program's `rows` see, in a tile that is not whole."""
    last = tl.minimum(seen.first_query + rows, seen.end - 1)[:, None] if CAUSAL else seen.end - 1
    return columns[None, :] <= last


@triton.jit
def read_mask(entries: tl.tensor) -> tl.tuple:
    """Of a boolean or an additive mask: which are visible, and their finite bias in log2 units."""
    given = entries.to(tl.float32)
    if entries.dtype.is_int():
        is_visible, bias = entries != 0, tl.zeros_like(given)
    else:
        finite = tl.clamp(given, -1e30, 1e30, tl.PropagateNan.ALL)  # finfo.min would overflow
        is_visible, bias = ~(given == NEG_INF), finite * LOG2E
    return is_visible, bias
