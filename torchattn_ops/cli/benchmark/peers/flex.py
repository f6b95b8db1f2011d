"""FlexAttention, compiled. Making its `BlockMask` is left out of its time."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.cli.benchmark.cases import Case, Variant
from torchattn_ops.cli.benchmark.contenders import Attend, Inputs
from torchattn_ops.cli.benchmark.peers.compiling import compiled
from torchattn_ops.ops.sparse.patterns import to_block_indices

_OWN_SIDE = 128


def _block_mask(module: ModuleType, case: Case, q: Tensor, variant: Variant) -> Any:
    """Only a block that is partly hidden pays for `mask_mod`."""
    tokens, sparsity, causal = case.shape[1], variant.sparsity, case.causal
    side, hidden = sparsity.block_size if sparsity else _OWN_SIDE, variant.padding.hidden(tokens)
    start, stop = hidden.start, hidden.stop
    firsts = torch.arange(0, tokens, side, device=q.device)
    ends = (firsts + side).clamp_max(tokens)
    listed = q.new_ones(1, 1, len(firsts), len(firsts), dtype=torch.bool)
    if sparsity:
        indices = sparsity.block_indices(q).long()
        listed = listed.new_zeros(*indices.shape[:3], len(firsts)).scatter_(3, indices, True)
    cut = torch.zeros_like(listed)
    if hidden:
        listed &= (firsts < start) | (ends > stop)
        cut |= (firsts < stop) & (ends > start)
    if causal:
        listed &= firsts[:, None] >= firsts
        cut |= firsts[:, None] == firsts

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if start == stop:
            return query >= key
        shown = (key < start) | (key >= stop)
        return shown & (query >= key) if causal else shown

    lists = []
    for blocks in (listed & cut, listed & ~cut):
        indices, counts = to_block_indices(blocks)
        lists += [counts.contiguous(), indices.clamp_min(0).contiguous()]
    mask_mod = is_visible if hidden or causal else None
    return module.BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=side, mask_mod=mask_mod, seq_lengths=(tokens, tokens)
    )


def _attend(
    flex_attention: Callable[..., Tensor], inputs: Inputs, block_mask: Any, tiles: Any
) -> Tensor:
    q, k, v = inputs
    return flex_attention(q, k, v, block_mask=block_mask, kernel_options=tiles)


def bind(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    q, sparsity = inputs[0], variant.sparsity
    block_mask, tiles = _block_mask(module, case, q, variant), None
    attend = compiled(_attend, (case, variant, q.dtype, q.device))
    if not sparsity:
        return lambda: attend(module.flex_attention, inputs, block_mask, tiles)
    if sparsity.block_size < _OWN_SIDE:
        # Its default tiles must divide a block, and do not. These are its own for 64 queries.
        keys = 64 if q.shape[3] * q.itemsize <= 256 else 32
        tiles = {"BLOCK_M": 64, "BLOCK_N": keys, "num_warps": 4}
    heads_first = tuple(x.transpose(1, 2) for x in inputs)
    return lambda: attend(module.flex_attention, heads_first, block_mask, tiles).transpose(1, 2)
