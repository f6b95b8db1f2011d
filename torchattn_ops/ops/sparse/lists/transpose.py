"""The kernels that turn a `BlockList` around for the backward: each key block's query blocks."""

import triton
import triton.language as tl

from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.lists.record import (
    BLOCKS_AT_ONCE,
    KeyBlocks,
    init_counts,
    record,
    store_counts,
)
from torchattn_ops.ops.sparse.program import BLOCK, BlockList, list_width


@kernel(triton.jit)
def mark_kernel(
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    keys: tl.tensor,
    row_count: tl.tensor,
    MASKED: tl.constexpr,
) -> None:
    """Set `marks[head, key block, query block]` to 1 for each entry of a `BlockList`.

    Grid: one program for each of its rows. marks is int8, zeroed.
    """
    row, blocks = tl.program_id(0), tl.cdiv(keys, BLOCK)
    width, full = list_width(blocks), tl.load(counts_ptr + row)
    count = full + tl.load(weighted_counts_ptr + row)
    indices_ptr += row.to(tl.int64) * width
    marks_ptr += (row // row_count).to(tl.int64) * blocks * row_count + row % row_count
    for first in range(0, count, BLOCKS_AT_ONCE):
        at = first + tl.arange(0, BLOCKS_AT_ONCE)
        entries = tl.where(at < full, at, width - 1 - (at - full))
        block = tl.load(indices_ptr + entries, at < (count if MASKED else full), blocks - 1)
        tl.store(marks_ptr + block.to(tl.int64) * row_count, 1, at < count)


@kernel(triton.jit)
def list_marked_kernel(
    marks_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    query_count: tl.tensor,
) -> None:
    """List the marked query blocks, in rising order. Grid: one program for each row of marks."""
    row, blocks = tl.program_id(0), tl.cdiv(query_count, BLOCK)
    start = row.to(tl.int64) * list_width(blocks)
    list_row = BlockList(indices_ptr + start, counts_ptr + row, weighted_counts_ptr + row, None)
    marks_ptr += row.to(tl.int64) * blocks
    counts = init_counts()
    for first in range(0, blocks, BLOCKS_AT_ONCE):
        columns = first + tl.arange(0, BLOCKS_AT_ONCE)
        marked = tl.load(marks_ptr + columns, columns < blocks, 0) != 0
        counts = record(list_row, counts, KeyBlocks(query_count, 0, None, None), columns, marked)
    store_counts(list_row, counts)
