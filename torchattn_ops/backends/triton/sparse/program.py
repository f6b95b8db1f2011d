"""The prologue of both of Sol's kernels, and the block list that they attend to."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....calls import SOL_BLOCK
from ..device.queries import Place

BLOCK = tl.constexpr(SOL_BLOCK)


class BlockList(NamedTuple):
    """For each query block, the key blocks that are exact, and what stands for the others.

    A row of `indices` and of `summary_bias` has `list_width` entries.
    """

    indices: tl.tensor  # int32: the exact blocks that are whole
    counts: tl.tensor  # int32: how many a row has
    cut_counts: tl.tensor  # int32: 1 if the end of the keys cuts the last block, and that is exact
    summary_bias: tl.tensor  # fp32: log2 of the keys that a block's mean stands for, or -inf


@triton.jit
def list_width(blocks: tl.tensor) -> tl.tensor:
    """The block means are walked in tiles of BLOCK, and a row has an entry for each place."""
    return tl.cdiv(blocks, BLOCK) * BLOCK


@triton.jit
def locate_program(
    block_list: BlockList,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    head_tiles: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """A `Place`, and the list from its row on.

    For each head, the list has the query blocks [first_row, first_row + row_count). There is a
    program for each ROWS queries of each.
    """
    parts: tl.constexpr = BLOCK // ROWS
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    local_head = row // row_count
    local_kv = local_head // group
    token = (first_row + row % row_count) * BLOCK + part * ROWS
    place = Place(
        head=first_head * group + local_head,
        heads=kv_heads * group,
        kv_head=first_head + local_kv,
        token=token,
        remaining=keys - token,
        first_tile=local_kv * head_tiles,
        calibration=local_kv,
    )
    start = row.to(tl.int64) * list_width(tl.cdiv(keys, BLOCK))
    own = BlockList(
        indices=block_list.indices + start,
        counts=block_list.counts + row,
        cut_counts=block_list.cut_counts + row,
        summary_bias=block_list.summary_bias + start,
    )
    return place, own
