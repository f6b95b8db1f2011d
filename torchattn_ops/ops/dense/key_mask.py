"""Sort the key-mask blocks of each head into full, partial and hidden ones.

A *key mask* has one row, which all queries share, and a *key-mask block* is MASK_BLOCK of its keys.
The attention kernels need no mask in a full block, and never visit a hidden one. For each head, the
mask table has `TABLE_ROWS` rows with an entry for each block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.device.rows import Strides, head_matrix
from torchattn_ops.common.device.softmax import read_mask
from torchattn_ops.core.launch import kernel

MASK_BLOCK = tl.constexpr(128)  # keys; at least any BLOCK_M and any BLOCK_N
TABLE_ROWS = tl.constexpr(3)
# The table's rows. _ORDER lists the full blocks from its start, and the partial ones from its end
# backwards. The other two count the blocks of each kind that come before a block.
_ORDER, _FULL_BEFORE, _PARTIAL_BEFORE = map(tl.constexpr, range(3))
_AT_ONCE = tl.constexpr(32)


class MaskBlocks(NamedTuple):
    """A program's schedule: the full blocks before `last`, the partial ones, then `last`."""

    order_ptr: tl.tensor
    entries: tl.tensor  # the length of the order
    n_full: tl.tensor
    n_partial: tl.tensor
    last: tl.tensor


@triton.jit
def mask_blocks_up_to(
    table_ptr: tl.tensor, head: tl.tensor, keys: tl.tensor, end: tl.tensor
) -> MaskBlocks:
    """Read the schedule of a program that sees no key from `end` on."""
    entries, last = tl.cdiv(keys, MASK_BLOCK), (end - 1) // MASK_BLOCK
    table_ptr += head.to(tl.int64) * entries * TABLE_ROWS
    return MaskBlocks(
        order_ptr=table_ptr + _ORDER * entries,
        entries=entries,
        n_full=tl.load(table_ptr + _FULL_BEFORE * entries + last),
        n_partial=tl.load(table_ptr + _PARTIAL_BEFORE * entries + last),
        last=last,
    )


@triton.jit
def scheduled_keys(mask_blocks: MaskBlocks, end: tl.tensor) -> tl.tensor:
    """Return the length of a schedule, in keys."""
    return (mask_blocks.n_full + mask_blocks.n_partial - mask_blocks.last) * MASK_BLOCK + end


@triton.jit
def mask_block_at(
    mask_blocks: MaskBlocks, offset: tl.tensor, FULL: tl.constexpr = False
) -> tl.tensor:
    """Return the block that is `offset` keys into a schedule. With FULL it is known to be full."""
    entry = offset // MASK_BLOCK
    if FULL:
        block = tl.load(mask_blocks.order_ptr + entry)
    else:
        past = entry - mask_blocks.n_full
        entry = tl.where(past < 0, entry, mask_blocks.entries - 1 - past)
        block = tl.load(
            mask_blocks.order_ptr + entry, past < mask_blocks.n_partial, mask_blocks.last
        )
    return block


@triton.jit
def key_bias_of(ptr: tl.tensor, head: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Point at a head's mask as the Gluon kernel takes it: fp32 in log2 units, padded to blocks."""
    return ptr + head.to(tl.int64) * (tl.cdiv(keys, MASK_BLOCK) * MASK_BLOCK)


@kernel(triton.jit)
def sort_mask_blocks_kernel(
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    mask_table_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    mask_strides: Strides,
    kv_heads: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
) -> None:
    """Write the mask table, and for the Gluon kernel the mask as a bias.

    Grid: one program for each query head. A block is full if all its keys are visible with zero
    bias, hidden if none is visible, and otherwise partial.

    - mask: [B, H, 1, keys]; live: [B * kv_heads, keys].
    - mask_table: int32 [B * H, TABLE_ROWS, blocks].
    - key_bias: fp32 [B * H, blocks * MASK_BLOCK], -inf for a hidden key; or None.
    """
    head, entries = tl.program_id(0), tl.cdiv(keys, MASK_BLOCK)
    mask = head_matrix(mask_ptr, mask_strides, head, kv_heads * group)
    live_ptr += (head // group).to(tl.int64) * keys
    mask_table_ptr += head.to(tl.int64) * entries * TABLE_ROWS
    n_full, n_partial = 0, 0
    for first in range(0, entries, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        key = block[:, None] * MASK_BLOCK + tl.arange(0, MASK_BLOCK)[None, :]
        given = tl.load(mask.ptr + key.to(tl.int64) * mask.channel_stride, key < keys, 0)
        seen, bias = read_mask(given)
        seen &= tl.load(live_ptr + key, key < keys, 0) != 0
        if key_bias_ptr is not None:
            at = key_bias_of(key_bias_ptr, head, keys) + key
            tl.store(at, tl.where(seen, bias, NEG_INF), (block < entries)[:, None])
        is_full = tl.min((seen & (bias == 0)).to(tl.int32), 1)
        is_partial = tl.max(seen.to(tl.int32), 1) - is_full
        full_before = n_full + tl.cumsum(is_full, 0) - is_full
        partial_before = n_partial + tl.cumsum(is_partial, 0) - is_partial
        tl.store(mask_table_ptr + _FULL_BEFORE * entries + block, full_before, block < entries)
        tl.store(
            mask_table_ptr + _PARTIAL_BEFORE * entries + block, partial_before, block < entries
        )
        entry = tl.where(is_full != 0, full_before, entries - 1 - partial_before)
        tl.store(mask_table_ptr + _ORDER * entries + entry, block, is_full + is_partial != 0)
        n_full, n_partial = n_full + tl.sum(is_full, 0), n_partial + tl.sum(is_partial, 0)
