"""What Sage's kernels share: finding a program's queries and keys, and storing its LSE."""

import triton
import triton.language as tl

from torchattn_ops.common.device.queries import WorkTile
from torchattn_ops.common.device.sequences import first_slot, sequence_bounds, sequence_of_slot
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
    left: tl.tensor,
    right: tl.tensor,
    FMT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Return a program's `WorkTile` and `KeyRange`.

    Each BLOCK_M queries of a head have a program.
    """
    slots = tl.cdiv(queries, BLOCK_M) if cu_q_ptr is None else queries // BLOCK_M + sequences
    local_head, slot = program // slots, program % slots
    if VISIBILITY.right is not None:  # the tiles with the most keys start first
        slot = slots - 1 - slot
    sequence, first = sequence_of_slot(slot, cu_q_ptr, sequences, queries, BLOCK_M)
    stops: tl.constexpr = VISIBILITY.right == 0 and not VISIBILITY.lower_right
    q_seq, k_seq = sequence_bounds(cu_q_ptr, cu_k_ptr, sequence, queries, keys, stops)
    local_kv = local_head // group
    work = WorkTile(
        head=first_head * group + local_head,
        heads=kv_heads * group,
        local_head=local_head,
        kv_head=first_head + local_kv,
        token=q_seq.start + first,
        remaining=q_seq.length - first,
        storage_tile=local_kv.to(tl.int64) * head_tiles + first_slot(k_seq, sequence, FMT.tile),
        calibration=local_kv.to(tl.int64) * sequences + sequence,
    )
    return work, key_range(q_seq, k_seq, first, left, right, VISIBILITY, BLOCK_M, BLOCK_N)


@triton.jit
def store_lse(
    ptr: tl.tensor, work: WorkTile, queries: tl.tensor, rows: tl.tensor, lse: tl.tensor
) -> None:
    """Store a work tile's rows of the LSE, which is fp32 [B, H, queries]."""
    tl.store(
        ptr + (work.head.to(tl.int64) * queries + work.token) + rows, lse, rows < work.remaining
    )
