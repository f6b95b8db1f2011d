"""Sol in PyTorch: choose blocks from their means, then attend to the gathered blocks."""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...calls import SOL_BLOCK, SolCall
from .chunks import budget, scaled, spans
from .quantise import balance, round_weights, value_range

_FEW_BLOCKS = 8  # up to here, every query block gathers all the tiles


def sol(call: SolCall, precision: str) -> Tensor:
    result = call.new_output()
    q, k, v, out = map(call.heads_first, (call.q, call.k, call.v, result))
    batch, heads, tokens, dim = q.shape
    group = heads // k.shape[1]
    cost = group * max(tokens, 2 * SOL_BLOCK) * dim
    # The widest selection in a piece sets the order of its sums, so samples go one by one.
    per_sample = k.shape[1] * cost if tokens <= _FEW_BLOCKS * SOL_BLOCK else budget(q.device)
    pieces = spans(batch, per_sample, q.device), spans(k.shape[1], cost, q.device)
    for b, h in itertools.product(*pieces):
        at = (b, scaled(h, group))
        out[at] = _attend(call, precision, q[at].float(), k[b, h].float(), v[b, h].float())
    return result


def _blocks(x: Tensor) -> Tensor:
    """[..., T, D] as [..., blocks, 64, D], padded with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[-2] % SOL_BLOCK)).unflatten(-2, (-1, SOL_BLOCK))


def _block_lengths(tokens: int, device: torch.device) -> Tensor:
    return (tokens - torch.arange(0, tokens, SOL_BLOCK, device=device)).clamp_max(SOL_BLOCK)


def block_means(x: Tensor) -> Tensor:
    """[..., T, D] -> [..., blocks, D]."""
    return _blocks(x).sum(-2) / _block_lengths(x.shape[-2], x.device)[:, None]


def exact_blocks(call: SolCall, q_means: Tensor, k_means: Tensor, rows: slice) -> Tensor:
    """Boolean [B, H, rows, blocks]: which key blocks are exact for the query blocks `rows`."""
    k_means = k_means.repeat_interleave(q_means.shape[1] // k_means.shape[1], 1)
    k_means = k_means - k_means.mean(2, keepdim=True)  # so that each row of scores has mean 0
    q_means = q_means[:, :, rows] * (call.scale * math.log2(math.e))
    scores = q_means @ k_means.mT
    if call.thresh_type == "diag":
        variance = q_means.square() @ k_means.square().mean(2)[..., None]
    else:
        variance = scores.square().mean(-1, keepdim=True)
    block = torch.arange(k_means.shape[2], device=scores.device)
    first, end = call.sink_blocks()
    in_sink = (block >= first) & (block < end)
    forced = ((block[rows, None] - block).abs() <= 1) | in_sink
    if call.exact_sink_queries:
        forced |= in_sink[rows, None]
    return ~(scores <= call.tau * (variance + 1e-6).sqrt()) | forced  # a NaN score is exact


def _attend(call: SolCall, precision: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, heads, tokens, dim = q.shape
    group, device = heads // k.shape[1], q.device
    q_means, k_means, v_means = map(block_means, (q, k, v))
    keys, values = [k, k_means], [v, v_means]
    if precision != "full":
        stacked = q.reshape(batch, k.shape[1], -1, dim)
        balanced = balance(stacked, k, None, smooth=True, partial=False)
        q, keys = balanced.queries(stacked).view(q.shape), [balanced.keys(x) for x in keys]
    if precision == "int8_fp8":
        rounding = value_range(v, None)
        values = [rounding.values(x) for x in values]

    # Each KV head has a table of tiles: its key blocks, then its block means, 64 to a tile.
    key_tiles, value_tiles = (torch.cat([_blocks(x) for x in xs], 2) for xs in (keys, values))
    blocks, tiles = k_means.shape[2], key_tiles.shape[2]
    key_tiles, value_tiles = key_tiles.flatten(0, 2), value_tiles.flatten(0, 2)
    q_blocks = _blocks(q * call.scale)
    out = q.new_empty(*q_blocks.shape[:-1], v.shape[-1])
    table = torch.arange(batch * heads, device=device) // group * tiles
    lengths = _block_lengths(tokens, device)
    for rows in spans(blocks, batch * heads * max(blocks, SOL_BLOCK * dim), device):
        exact = exact_blocks(call, q_means, k_means, rows).flatten(0, 2)
        queries = q_blocks[:, :, rows].flatten(0, 2)
        first_tile = table.repeat_interleave(rows.stop - rows.start)[:, None]
        result = q.new_empty(len(queries), SOL_BLOCK, v.shape[-1])
        for part, width in _by_width(exact, SOL_BLOCK * max(dim, SOL_BLOCK), tiles - blocks):
            chosen, bias = _tiles_and_bias(exact[part], width, lengths)
            chosen = (chosen + first_tile[part]).flatten()
            gathered = key_tiles.index_select(0, chosen).view(len(part), -1, dim)
            weights = torch.baddbmm(bias[:, None], queries[part], gathered.mT).softmax(-1)
            if precision == "int8_fp8":
                weights = round_weights(weights)
            gathered = value_tiles.index_select(0, chosen).view(len(part), -1, v.shape[-1])
            result[part] = weights @ gathered
        out[:, :, rows] = result.view(batch, heads, -1, *result.shape[1:])
    out = out.flatten(2, 3)[:, :, :tokens]
    if precision == "int8_fp8":
        out = rounding.restored(out.reshape(batch, k.shape[1], -1, v.shape[-1])).view(out.shape)
    return out


def _by_width(exact: Tensor, tile_cost: int, extra_tiles: int) -> list[tuple[Tensor, int]]:
    """Batches of query blocks with similar numbers of exact blocks, and each one's largest."""
    counts, order = exact.sum(1).sort(descending=True, stable=True)
    capturing = exact.is_cuda and torch.cuda.is_current_stream_capturing()
    whole = capturing or exact.shape[1] <= _FEW_BLOCKS
    widths = [exact.shape[1]] * len(order) if whole else counts.tolist()
    batches, start = [], 0
    while start < len(order):
        cost = (widths[start] + extra_tiles) * tile_cost
        size = next(spans(len(order), cost, exact.device)).stop
        batches.append((order[start : start + size], widths[start]))
        start += size
    return batches


def _tiles_and_bias(exact: Tensor, width: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The tiles that each query block gathers, and what is added to the logit of their keys."""
    count, blocks = exact.shape
    is_exact, chosen = (x[:, :width] for x in exact.byte().sort(descending=True, stable=True))
    real = torch.arange(SOL_BLOCK, device=exact.device) < (lengths[chosen] * is_exact)[..., None]
    key_bias = lengths.new_zeros(real.shape, dtype=torch.float32).masked_fill_(~real, -torch.inf)
    mean_bias = lengths.float().log().masked_fill(exact, -torch.inf)
    mean_bias = F.pad(mean_bias, (0, -blocks % SOL_BLOCK), value=-torch.inf)
    mean_tiles = blocks + torch.arange(mean_bias.shape[1] // SOL_BLOCK, device=exact.device)
    tiles = torch.cat([chosen, mean_tiles.expand(count, -1)], 1)
    return tiles, torch.cat([key_bias.flatten(1), mean_bias], 1)
