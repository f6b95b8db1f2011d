"""The kernel of append_to_cache."""

import triton
import triton.language as tl

from torchattn_ops.common.device.merge import HeadStrides
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.paged.table import CacheStrides, Table, TableStrides, locate, read_position

BLOCK = tl.constexpr(1024)


@kernel(triton.jit, pdl=True)
def append_kernel(
    cache_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    cache_strides: CacheStrides,
    row_strides: HeadStrides,
    length_stride: tl.tensor,
    table_strides: TableStrides,
    first_program: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    columns: tl.tensor,
    capacity: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Copy `rows[b, t]`, which is [heads, DIM], to position `lengths[b] + t` of sequence b.

    Grid: one program for each token.
    """
    pdl_wait()
    program = first_program.to(tl.int64) + tl.program_id(0)
    sequence, token = program // tokens, program % tokens
    position = read_position(lengths_ptr, length_stride, sequence, -tokens, capacity) + token
    if (position >= 0) & (position < capacity):
        table = Table(table_ptr, table_strides, sequence, pages, page_size, columns)
        page, row, exists = locate(table, position)
        source = rows_ptr + sequence * row_strides.batch + token * row_strides.query
        place = cache_ptr + page * cache_strides.page + row * cache_strides.row
        for first in range(0, tl.where(exists, heads * DIM, 0), BLOCK):
            at = first + tl.arange(0, BLOCK)
            head, channel = (at // DIM).to(tl.int64), (at % DIM).to(tl.int64)
            offsets = head * row_strides.head + channel * row_strides.channel
            values = tl.load(source + offsets, head < heads)
            offsets = head * cache_strides.head + channel * cache_strides.channel
            tl.store(place + offsets, values, head < heads)
