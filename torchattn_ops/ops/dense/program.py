"""What both of Sage's kernels ask: which queries a program has, and which keys they see."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, NEG_INF
from torchattn_ops.common.device.queries import Place
from torchattn_ops.common.device.sequences import first_slot, owner_of, spans
from torchattn_ops.common.device.visibility import key_range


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
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """A `Place` and a `KeyRange`. There is a program for each BLOCK_M queries of each head."""
    slots = tl.cdiv(queries, BLOCK_M) if cu_q_ptr is None else queries // BLOCK_M + sequences
    local_head, slot = program // slots, program % slots
    if VISIBILITY.right is not None:  # the longest rows start first
        slot = slots - 1 - slot
    sequence, first = owner_of(slot, cu_q_ptr, sequences, queries, BLOCK_M)
    q_span, k_span = spans(cu_q_ptr, cu_k_ptr, sequence, queries, keys, VISIBILITY)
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
    return place, key_range(k_span.start, k_span.length, first, VISIBILITY, BLOCK_M, BLOCK_N)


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
