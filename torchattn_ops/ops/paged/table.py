"""Find a sequence's keys in a cache, through its row of the block table if there is one."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.paging import page_and_row


class CacheStrides(NamedTuple):
    """Without a block table, each sequence has one page of its own."""

    page: int
    row: int
    head: int
    channel: int


class TableStrides(NamedTuple):
    sequence: int
    column: int


class Table(NamedTuple):
    """The pages of one sequence."""

    ptr: tl.tensor  # the block table, or None
    strides: TableStrides
    sequence: tl.tensor
    pages: tl.tensor  # in the whole cache
    page_size: tl.tensor
    columns: tl.tensor


@triton.jit
def read_position(
    ptr: tl.tensor, stride: tl.tensor, sequence: tl.tensor, least: tl.tensor, most: tl.tensor
) -> tl.tensor:
    """Load a sequence's length or start, clamped whatever the tensor holds."""
    given = tl.load(ptr + tl.cast(sequence, tl.int64) * stride)
    return tl.minimum(tl.maximum(given, least), most).to(tl.int32)


@triton.jit
def locate(table: Table, position: tl.tensor) -> tl.tuple:
    """Return the page and row of a position that is not negative, and whether that page exists.

    `position` is a scalar or a vector. A page that does not exist is given as page 0.
    """
    if table.ptr is None:
        page, row, exists = table.sequence, position, position >= 0
    else:
        column, row = page_and_row(position, table.page_size, False)
        listed = table.ptr + tl.cast(table.sequence, tl.int64) * table.strides.sequence
        column = tl.minimum(column.to(tl.int32), table.columns - 1)
        page = tl.load(listed + column.to(tl.int64) * table.strides.column)
        exists = (page >= 0) & (page < table.pages)
        page = tl.where(exists, page, 0).to(tl.int32)
    return tl.cast(page, tl.int64), tl.cast(row, tl.int64), exists
