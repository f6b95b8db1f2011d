"""The backward of `attend`. The choice of blocks is a constant; the summaries' means are not."""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.common.backward.torch import softmax_backward
from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.common.writes import add_to_rows
from torchattn_ops.ops.sparse.blocks import key_shares
from torchattn_ops.ops.sparse.torch.attend import (
    Exact,
    Summaries,
    Tokens,
    gathered,
    gathers,
    in_blocks,
    in_tiles,
)


def _add_to_tiles(table: Tensor, tiles: Tensor, grads: Tensor) -> None:
    """The transpose of `gathered`."""
    add_to_rows(table, tiles.flatten(), grads.view(-1, *table.shape[1:]))


def attend_backward(
    tokens: Tokens,
    exact_in: Exact,
    summaries: Summaries | None,
    grad_out: Tensor,
    scale: float,
    key_block: int,
) -> list[Tensor]:
    """Return the gradients of a pass's q, k and v. A summary stands for `key_block` keys."""
    q, k, v, _ = tokens
    keys, values = ([k], [v]) if summaries is None else ([k, summaries.k], [v, summaries.v])
    key_tiles, value_tiles = in_tiles(keys), in_tiles(values)
    q_blocks, grad_blocks = in_tiles([q * scale]), in_tiles([grad_out])
    grad_q, for_keys, for_values = map(torch.zeros_like, (q_blocks, key_tiles, value_tiles))
    for rows, tiles, bias, _ in gathers(tokens, exact_in, summaries):
        own_q, grads, own_k = q_blocks[rows], grad_blocks[rows], gathered(key_tiles, tiles)
        weights, for_logits, _ = softmax_backward(
            torch.baddbmm(bias[:, None], own_q, own_k.mT), grads @ gathered(value_tiles, tiles).mT
        )
        grad_q[rows] = for_logits @ own_k * scale
        _add_to_tiles(for_keys, tiles, for_logits.mT @ own_q)
        _add_to_tiles(for_values, tiles, weights.mT @ grads)

    result = [grad_q.view(*q.shape[:2], -1, q.shape[3])[:, :, : q.shape[2]]]
    blocks, parts = count_blocks(k.shape[2]), key_block // SOL_BLOCK
    for table in (for_keys, for_values):
        rows = table.view(*k.shape[:2], -1, table.shape[2])
        grad = rows[:, :, : k.shape[2]]
        if summaries is not None:
            of_means = in_blocks(rows[:, :, blocks * SOL_BLOCK :][:, :, :blocks], parts).sum(3)
            shares = key_shares(tokens.block_bias().flatten(2), key_block)
            grad = grad + (of_means[..., None, :] * shares).flatten(2, 3)[:, :, : k.shape[2]]
        result.append(grad)
    return result
