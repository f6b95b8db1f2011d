"""The kernels that read block_sparse's lists. Indices that are out of range are ignored."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.rows import Strides, from_row, head_matrix
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.lists.record import (
    BLOCKS_AT_ONCE,
    KeyBlocks,
    init_counts,
    record,
    store_counts,
)
from torchattn_ops.ops.sparse.program import BLOCK, BlockList, list_width


class GivenLists(NamedTuple):
    """The caller's `block_indices` and `block_counts`."""

    indices_ptr: tl.tensor
    counts_ptr: tl.tensor
    index_strides: Strides
    count_strides: Strides
    heads: tl.tensor  # query heads in one member of the batch
    entries: tl.tensor  # indices in one row


@triton.jit
def _mark_listed(
    given: GivenLists,
    head: tl.tensor,
    row: tl.tensor,
    listed_ptr: tl.tensor,
    keys: tl.tensor,
    ACROSS: tl.constexpr,
) -> None:
    """Store 1 for each block of 64 keys that a row lists. A listed block is ACROSS of them."""
    blocks, count = tl.cdiv(keys, BLOCK), given.entries
    listed = from_row(head_matrix(given.indices_ptr, given.index_strides, head, given.heads), row)
    if given.counts_ptr is not None:
        counts = from_row(
            head_matrix(given.counts_ptr, given.count_strides, head, given.heads), row
        )
        count = tl.maximum(tl.minimum(tl.load(counts.ptr), count), 0).to(tl.int32)
    for first in range(0, count, BLOCKS_AT_ONCE):
        columns = first + tl.arange(0, BLOCKS_AT_ONCE)
        index = tl.load(
            listed.ptr + columns.to(tl.int64) * listed.channel_stride, columns < count, -1
        )
        is_real = (index >= 0) & (index < blocks)
        for part in tl.static_range(ACROSS):
            block = tl.where(is_real, index, 0).to(tl.int32) * ACROSS + part
            is_new = tl.load(listed_ptr + block, is_real & (block < blocks), 1) == 0
            # Store only once, because many programs storing to one address are slow.
            tl.store(listed_ptr + block, 1, is_new)


@kernel(triton.jit)
def seen_kernel(
    given_indices_ptr: tl.tensor,
    given_counts_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    index_strides: Strides,
    count_strides: Strides,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
    given_rows: tl.tensor,
    entries: tl.tensor,
    ACROSS: tl.constexpr,
) -> None:
    """Set `seen[kv_head, block]` to 1 for each key block that any of the caller's rows lists.

    Grid: one program for each given row of each query head of the pass. given_indices is
    [B, H, given_rows, entries], given_counts is [B, H, given_rows] or None, and seen is int32
    [heads, blocks], zeroed.
    """
    heads, local_head = kv_heads * group, tl.program_id(0) // given_rows
    given = GivenLists(
        given_indices_ptr, given_counts_ptr, index_strides, count_strides, heads, entries
    )
    seen_ptr += (local_head // group).to(tl.int64) * tl.cdiv(keys, BLOCK)
    head, row = first_head * group + local_head, tl.program_id(0) % given_rows
    _mark_listed(given, head, row, seen_ptr, keys, ACROSS)


@kernel(triton.jit)
def convert_kernel(
    given_indices_ptr: tl.tensor,
    given_counts_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    index_strides: Strides,
    count_strides: Strides,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    entries: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Convert the caller's lists to a `BlockList`.

    Grid: one program for each row of the `BlockList`; DOWN rows come from one given row. listed is
    zeroed int8 scratch, [rows, list_width]. Going through it sorts the blocks and drops duplicates.
    """
    row, blocks = tl.program_id(0), tl.cdiv(keys, BLOCK)
    heads = kv_heads * group
    local_head = row // row_count
    start = row.to(tl.int64) * list_width(blocks)
    given = GivenLists(
        given_indices_ptr, given_counts_ptr, index_strides, count_strides, heads, entries
    )
    given_row = (first_row + row % row_count) // DOWN
    _mark_listed(
        given, first_head * group + local_head, given_row, listed_ptr + start, keys, ACROSS
    )
    tl.debug_barrier()  # other threads read what was just stored

    first_entry = (local_head // group).to(tl.int64) * blocks
    key_blocks = KeyBlocks(keys, first_entry, kinds_ptr, summary_logs_ptr)
    list_row = BlockList(
        indices=indices_ptr + start,
        counts=counts_ptr + row,
        weighted_counts=weighted_counts_ptr + row,
        summary_bias=None if summary_bias_ptr is None else summary_bias_ptr + start,
    )
    counts = init_counts()
    for first in range(0, list_width(blocks), BLOCKS_AT_ONCE):
        columns = first + tl.arange(0, BLOCKS_AT_ONCE)
        exact = tl.load(listed_ptr + start + columns, columns < blocks, 0) != 0
        counts = record(list_row, counts, key_blocks, columns, exact)
    store_counts(list_row, counts)
