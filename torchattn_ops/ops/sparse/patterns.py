"""Turn a block pattern into the indices and counts that `block_sparse` takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.sparse.spec import BLOCK_SIDES

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_BLOCKS_AT_ONCE = 256


def to_block_indices(pattern: Tensor | BlockMask) -> tuple[Tensor, Tensor]:
    """Return int32 `block_indices` and `block_counts`. Each row is sorted and padded with -1.

    Args:
        pattern: a boolean map [B, H, query blocks, key blocks], whose first two dimensions may be 1
            or absent; or FlexAttention's `BlockMask`, if no block is partly hidden. Pass that
            mask's `BLOCK_SIZE` to `block_sparse`. Checking a `BlockMask` waits for the device.
    """
    if not isinstance(pattern, Tensor):
        pattern = _block_map(pattern)
    if pattern.dtype != torch.bool or not 2 <= pattern.ndim <= 4:
        raise ArgumentError(
            "pattern must be a boolean map [B, H, query blocks, key blocks], got "
            f"{pattern.dtype} of shape {tuple(pattern.shape)}; for a map of 0 and 1, pass .bool()"
        )
    pattern = pattern[(None,) * (4 - pattern.ndim)]
    listed, indices = pattern.to(torch.uint8).sort(dim=3, descending=True, stable=True)
    return indices.int().masked_fill(listed == 0, -1), pattern.sum(3, dtype=torch.int32)


def _listed(counts: Tensor, indices: Tensor, blocks: int) -> Tensor:
    """Convert one of a `BlockMask`'s two lists, the partial or the full, to a boolean map."""
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = indices.long().masked_fill(~counted | (indices < 0), blocks).clamp_max(blocks)
    found = counted.new_zeros((*indices.shape[:-1], blocks + 1)).scatter(-1, places, True)
    return found[(None,) * (4 - found.ndim)][..., :blocks]


def _block_map(mask: Any) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask, noop_mask  # slow to import

    if not isinstance(mask, BlockMask):
        raise ArgumentError(
            f"pattern must be a boolean tensor or a BlockMask, got {type(mask).__name__}"
        )
    if any(side not in BLOCK_SIDES for side in mask.BLOCK_SIZE):
        raise ArgumentError(
            f"pattern has BLOCK_SIZE={mask.BLOCK_SIZE}; make it with sides of 64 or 128"
        )
    blocks = cdiv(mask.seq_lengths[1], mask.BLOCK_SIZE[1])
    found = _listed(mask.kv_num_blocks, mask.kv_indices, blocks)
    if mask.mask_mod is not noop_mask:  # FlexAttention applies it to its partial blocks only
        for part in found.nonzero().split(_BLOCKS_AT_ONCE):
            found[part.unbind(1)] = _is_visible(mask, part)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        found |= _listed(mask.full_kv_num_blocks, mask.full_kv_indices, blocks)
    return found


def _is_visible(mask: BlockMask, places: Tensor) -> Tensor:
    """Whether `mask_mod` shows each (batch, head, query block, key block); raise if partly."""
    from torch.nn.attention.flex_attention import create_mask

    batch, head, *blocks = places.unbind(1)
    if not len(places):
        return batch.bool()
    rows, columns = (
        (block[:, None] * side + torch.arange(side, device=block.device)).clamp_max(length - 1)
        for block, side, length in zip(blocks, mask.BLOCK_SIZE, mask.seq_lengths, strict=True)
    )

    def within(place: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return mask.mask_mod(batch[place], head[place], rows[place, row], columns[place, column])

    visible = create_mask(within, len(places), 1, *mask.BLOCK_SIZE, places.device).flatten(1)
    whole, some = visible.all(1), visible.any(1)
    for partial in places[some & ~whole][:1].tolist():
        raise ArgumentError(
            f"pattern's mask_mod hides part of the block at {tuple(partial)}, and block_sparse "
            "attends to whole blocks. Align the mask to its blocks, or give padding as attn_mask."
        )
    return whole
