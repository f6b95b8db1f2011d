"""The prologue of both of Sol's kernels, and the block list that they attend to."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....calls import SOL_BLOCK
from ..device.queries import Place

BLOCK = tl.constexpr(SOL_BLOCK)


class BlockList(NamedTuple):
    """For each query block, the key blocks that are exact, and what stands for the others.

    The last block is cut if BLOCK does not divide the keys.
    A row of `indices` and of `summary_bias` has `list_width` entries.
    """

    indices: tl.tensor  # int32: the whole blocks first, then a cut one
    whole_counts: tl.tensor  # int32: how many of a row's indices are of whole blocks
    counts: tl.tensor  # int32: how many are of either kind
    summary_bias: tl.tensor  # fp32: log2 of the keys that a block's mean stands for, or -inf


class Blocks(NamedTuple):
    """One row of a `BlockList`."""

    indices_ptr: tl.tensor
    whole: tl.tensor
    listed: tl.tensor
    summary_bias_ptr: tl.tensor


@triton.jit
def has_cut_block(blocks: Blocks) -> tl.tensor:
    return blocks.listed > blocks.whole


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
    """A `Place` and its `Blocks`. There is a program for each ROWS queries of each listed row.

    For each head, the list has the query blocks [first_row, first_row + row_count).
    """
    parts: tl.constexpr = BLOCK // ROWS
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    local_head = row // row_count
    head, local_kv = first_head * group + local_head, local_head // group
    token = (first_row + row % row_count) * BLOCK + part * ROWS
    place = Place(
        head=head,
        heads=kv_heads * group,
        kv_head=head // group,
        token=token,
        remaining=keys - token,
        first_tile=local_kv * head_tiles,
        calibration=local_kv,
    )
    start = row.to(tl.int64) * list_width(tl.cdiv(keys, BLOCK))
    blocks = Blocks(
        indices_ptr=block_list.indices + start,
        whole=tl.load(block_list.whole_counts + row),
        listed=tl.load(block_list.counts + row),
        summary_bias_ptr=block_list.summary_bias + start,
    )
    return place, blocks
