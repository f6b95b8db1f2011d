"""Attention to the listed key blocks, and to a summary of each other one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common.chunks import spans
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.common.quantise.torch import balance, value_range
from torchattn_ops.ops.sparse.torch.tokens import FEW_BLOCKS, Tokens, in_blocks

# For a span of query blocks, boolean [B, H, those blocks, key blocks]: which are exact.
Exact = Callable[[slice], Tensor]


class Summaries(NamedTuple):
    """One key for each block: [B, KV heads, blocks, ...]."""

    k: Tensor
    v: Tensor
    bias: Tensor


def attend(
    tokens: Tokens, exact_in: Exact, summaries: Summaries | None, scale: float, precision: str
) -> tuple[Tensor, Tensor]:
    """The output, and the share of each row's weight that went to summaries, [B, H, Tq, 1]."""
    q, k, v, _ = tokens
    (batch, heads, queries, dim), device = q.shape, q.device
    keys, values = ([k], [v]) if summaries is None else ([k, summaries.k], [v, summaries.v])
    if precision != "full":
        stacked = tokens.by_kv_head(q)
        balanced = balance(
            stacked, k, tokens.live(), scale, precision, smooth=True, partial=summaries is None
        )
        q, keys = balanced.queries(stacked).view(q.shape), [balanced.keys(x) for x in keys]
    if rounding := value_range(v, tokens.live(), precision):
        rounded = [rounding.values(v, by_key=summaries is None)]
        rounded += [rounding.values(means, by_key=True) for means in values[1:]]
        values = [x for x, _ in rounded]
        scale_tiles = torch.cat([in_blocks(scales) for _, scales in rounded], 2).flatten(0, 2)

    # Each KV head has a table of tiles: its key blocks, then its summaries, 64 to a tile.
    key_tiles, value_tiles = (torch.cat([in_blocks(x) for x in xs], 2) for xs in (keys, values))
    key_bias = tokens.block_bias().flatten(0, 1)
    summary_bias = None if summaries is None else summaries.bias.flatten(0, 1)
    blocks, tiles = key_bias.shape[1], key_tiles.shape[2]
    key_tiles, value_tiles = key_tiles.flatten(0, 2), value_tiles.flatten(0, 2)
    q_blocks = in_blocks(q * scale)
    # Two more channels: the summaries' share, and whether the row sees nothing.
    out = q.new_empty(*q_blocks.shape[:-1], v.shape[-1] + 2)
    tables = torch.arange(batch * heads, device=device) // (heads // k.shape[1])
    for rows in spans(q_blocks.shape[2], batch * heads * max(blocks, SOL_BLOCK * dim), device):
        exact, of_rows = exact_in(rows).flatten(0, 2), q_blocks[:, :, rows].flatten(0, 2)
        table = tables.repeat_interleave(rows.stop - rows.start)
        result = q.new_empty(len(of_rows), SOL_BLOCK, out.shape[-1])
        for part, width in _by_width(exact, SOL_BLOCK * max(dim, SOL_BLOCK), tiles - blocks):
            chosen, bias = _tiles_and_bias(exact[part], width, table[part], key_bias, summary_bias)
            chosen = (chosen + table[part, None] * tiles).flatten()
            gathered = key_tiles.index_select(0, chosen).view(len(part), -1, dim)
            weights = torch.baddbmm(bias[:, None], of_rows[part], gathered.mT).softmax(-1)
            result[part, :, -2] = weights[..., width * SOL_BLOCK :].sum(-1)
            result[part, :, -1] = bias.isneginf().all(1, keepdim=True).float()
            if rounding:
                scales = scale_tiles.index_select(0, chosen).view(len(part), 1, -1)
                weights = rounding.weights(weights, scales)
            gathered = value_tiles.index_select(0, chosen).view(len(part), -1, v.shape[-1])
            result[part, :, :-2] = weights @ gathered
        out[:, :, rows] = result.view(batch, heads, -1, *result.shape[1:])
    out, share, is_blind = out.flatten(2, 3)[:, :, :queries].split([v.shape[-1], 1, 1], 3)
    if rounding:
        out = rounding.restored(tokens.by_kv_head(out)).view(out.shape)
    return out.masked_fill(is_blind != 0, 0), share.masked_fill(is_blind != 0, 0)


def _by_width(exact: Tensor, tile_cost: int, extra_tiles: int) -> list[tuple[Tensor, int]]:
    """Batches of query blocks with similar numbers of exact blocks, and each one's largest."""
    counts, order = exact.sum(1).clamp_min(1).sort(descending=True, stable=True)
    capturing = exact.is_cuda and torch.cuda.is_current_stream_capturing()
    whole = capturing or exact.shape[1] <= FEW_BLOCKS
    widths = [exact.shape[1]] * len(order) if whole else counts.tolist()
    batches, start = [], 0
    while start < len(order):
        cost = (widths[start] + extra_tiles) * tile_cost
        size = next(spans(len(order), cost, exact.device)).stop
        batches.append((order[start : start + size], widths[start]))
        start += size
    return batches


def _tiles_and_bias(
    exact: Tensor, width: int, table: Tensor, key_bias: Tensor, summary_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tiles that each query block gathers, and what is added to the logit of their keys."""
    count, blocks = exact.shape
    is_exact, chosen = (x[:, :width] for x in exact.byte().sort(descending=True, stable=True))
    bias = key_bias[table[:, None], chosen].masked_fill_(is_exact[..., None] == 0, -torch.inf)
    if summary_bias is None:
        return chosen, bias.flatten(1)
    mean_bias = summary_bias[table].masked_fill_(exact, -torch.inf)
    mean_bias = F.pad(mean_bias, (0, -blocks % SOL_BLOCK), value=-torch.inf)
    mean_tiles = blocks + torch.arange(mean_bias.shape[1] // SOL_BLOCK, device=exact.device)
    tiles = torch.cat([chosen, mean_tiles.expand(count, -1)], 1)
    return tiles, torch.cat([bias.flatten(1), mean_bias], 1)
