"""The prologue of both sparse attention kernels, and the block list that they attend to."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.queries import WorkTile
from torchattn_ops.common.qkv import SOL_BLOCK

BLOCK = tl.constexpr(SOL_BLOCK)
# Up to so many keys, promoting the queries whole costs less than launching for promoted tiles.
FEW_KEYS = tl.constexpr(512)
# The kinds of key block. A full one has 64 keys of weight 1, a hidden one has no weight at all, and
# any other is weighted.
HIDDEN, FULL, WEIGHTED = map(tl.constexpr, range(3))


class BlockList(NamedTuple):
    """For each query block, the key blocks that are exact, and the bias of the others' summaries.

    A row of `indices` and of `summary_bias` has `list_width` entries. Without a mask, only a ragged
    last block can be weighted, and it is counted but not listed.
    """

    indices: tl.tensor  # int32: the full blocks, and from the row's end backwards the weighted ones
    counts: tl.tensor  # int32: how many full blocks a row has
    weighted_counts: tl.tensor
    # fp32: log2 of the number of keys that a mean stands for, or -inf; may be None.
    summary_bias: tl.tensor


@triton.jit
def list_width(blocks: tl.tensor) -> tl.tensor:
    """Return the length of a list's row: `blocks`, rounded up to whole tiles of BLOCK means."""
    return tl.cdiv(blocks, BLOCK) * BLOCK


@triton.jit
def order_of(order_ptr: tl.tensor, local_head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Point at a head's row of an order, or of any table whose rows are padded to whole blocks."""
    return order_ptr + local_head.to(tl.int64) * (tl.cdiv(tokens, BLOCK) * BLOCK)


class ListRow(NamedTuple):
    """Where a program's row of the `BlockList` lies."""

    index: tl.tensor  # its index in the counts
    start: tl.tensor  # its first entry in the indices and the summary bias
    last: tl.tensor  # its last entry


@triton.jit
def locate_program(
    program: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    head_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Return a program's `WorkTile`, whose `token` is a position in Q's order, and its `ListRow`.

    For each head, the list has the query blocks [first_row, first_row + row_count). There is a
    program for each BLOCK_M queries of each.
    """
    parts: tl.constexpr = BLOCK // BLOCK_M
    program = tl.cast(program, tl.int32)  # the interpreter's loops give Python's ints
    row, part = program // parts, program % parts
    local_head = row // row_count
    local_kv = local_head // group
    token = (first_row + row % row_count) * BLOCK + part * BLOCK_M
    work = WorkTile(
        head=first_head * group + local_head,
        heads=kv_heads * group,
        local_head=local_head,
        kv_head=first_head + local_kv,
        token=token,
        remaining=queries - token,
        storage_tile=local_kv * head_tiles,
        calibration=local_kv,
    )
    width = list_width(tl.cdiv(keys, BLOCK))
    start = row.to(tl.int64) * width
    return work, ListRow(index=row, start=start, last=start + width - 1)
