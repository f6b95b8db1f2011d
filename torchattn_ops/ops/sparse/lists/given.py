"""The kernels that read block_sparse's lists. Whatever those hold, only real blocks are marked."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.rows import Strides, from_row, head_rows
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.lists.record import RUN, KeyBlocks, no_counts, record, store_counts
from torchattn_ops.ops.sparse.program import BLOCK, BlockList, list_width


class Given(NamedTuple):
    indices_ptr: tl.tensor
    counts_ptr: tl.tensor
    index_strides: Strides
    count_strides: Strides
    heads: tl.tensor  # in one member of the batch
    entries: tl.tensor  # in a row


@triton.jit
def _mark(
    given: Given, head: tl.tensor, row: tl.tensor, marks_ptr: tl.tensor, keys: tl.tensor,
    ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """Store 1 for each block of 64 keys that a row lists. ACROSS of them are one listed block."""
    blocks, count = tl.cdiv(keys, BLOCK), given.entries
    listed = from_row(head_rows(given.indices_ptr, given.index_strides, head, given.heads), row)
    if given.counts_ptr is not None:
        counts = from_row(head_rows(given.counts_ptr, given.count_strides, head, given.heads), row)
        count = tl.maximum(tl.minimum(tl.load(counts.ptr), count), 0).to(tl.int32)
    for first in range(0, count, RUN):
        columns = first + tl.arange(0, RUN)
        index = tl.load(
            listed.ptr + columns.to(tl.int64) * listed.channel_stride, columns < count, -1
        )
        is_real = (index >= 0) & (index < blocks)
        for part in tl.static_range(ACROSS):
            block = tl.where(is_real, index, 0).to(tl.int32) * ACROSS + part
            is_new = tl.load(marks_ptr + block, is_real & (block < blocks), 1) == 0
            tl.store(marks_ptr + block, 1, is_new)  # many programs storing to one place are slow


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
    """Mark the blocks of each KV head that some row lists. One program for each given row."""
    heads, local_head = kv_heads * group, tl.program_id(0) // given_rows
    given = Given(given_indices_ptr, given_counts_ptr, index_strides, count_strides, heads, entries)
    seen_ptr += (local_head // group).to(tl.int64) * tl.cdiv(keys, BLOCK)
    head, row = first_head * group + local_head, tl.program_id(0) % given_rows
    _mark(given, head, row, seen_ptr, keys, ACROSS)


@kernel(triton.jit)
def convert_kernel(
    given_indices_ptr: tl.tensor,
    given_counts_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    marks_ptr: tl.tensor,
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
    """One program for each row of the `BlockList`; DOWN of them are one given row.

    `marks_ptr` holds zeros. Going through marks puts the blocks in order, and each in once.
    """
    row, blocks = tl.program_id(0), tl.cdiv(keys, BLOCK)
    heads, local_head, start = (
        kv_heads * group,
        row // row_count,
        row.to(tl.int64) * list_width(blocks),
    )
    given = Given(given_indices_ptr, given_counts_ptr, index_strides, count_strides, heads, entries)
    given_row = (first_row + row % row_count) // DOWN
    _mark(given, first_head * group + local_head, given_row, marks_ptr + start, keys, ACROSS)
    tl.debug_barrier()  # other threads read those marks

    first_entry = (local_head // group).to(tl.int64) * blocks
    key_blocks = KeyBlocks(keys, first_entry, kinds_ptr, summary_logs_ptr)
    own = BlockList(
        indices=indices_ptr + start,
        counts=counts_ptr + row,
        weighted_counts=weighted_counts_ptr + row,
        summary_bias=None if summary_bias_ptr is None else summary_bias_ptr + start,
    )
    counts = no_counts()
    for first in range(0, list_width(blocks), RUN):
        columns = first + tl.arange(0, RUN)
        exact = tl.load(marks_ptr + start + columns, columns < blocks, 0) != 0
        counts = record(own, counts, key_blocks, columns, exact)
    store_counts(own, counts)
