"""Split a sparse call into passes and blocks, and attend to exact blocks and summaries."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common import masks
from torchattn_ops.common.chunks import budget, query_heads, slices
from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.common.quantise.torch import balance, value_range
from torchattn_ops.ops.sparse.blocks import key_shares
from torchattn_ops.ops.sparse.spec import SparseCall

_FEW_BLOCKS = 8  # with this many key blocks or fewer, every query block gathers them all

# Says which key blocks are exact for a slice of query blocks: boolean [B, H, slice, key blocks].
Exact = Callable[[slice], Tensor]


class Tokens(NamedTuple):
    """One pass's q, k and v, as fp32 [B, heads, T, D]. Hidden keys and values are zero."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # [B, KV heads, Tk]: added to each key's logit; -inf hides it

    def hiding(self, bias: Tensor) -> Tokens:
        """Return a copy with this bias, in which the keys and values that it hides are zero."""
        bias = bias.expand(self.k.shape[:3])
        k, v = (x.masked_fill(bias.isneginf()[..., None], 0) for x in (self.k, self.v))
        return Tokens(self.q, k, v, bias)

    def live(self) -> Tensor | None:
        """Which keys are not hidden, [B, KV heads, Tk, 1]; None if there is no bias."""
        return None if self.bias is None else ~self.bias.isneginf()[..., None]

    def block_bias(self) -> Tensor:
        """The bias as [B, KV heads, blocks, 64], with -inf past the last key."""
        bias = self.k.new_zeros(self.k.shape[:3]) if self.bias is None else self.bias
        padding = (0, -bias.shape[2] % SOL_BLOCK)
        return F.pad(bias, padding, value=-torch.inf).unflatten(2, (-1, SOL_BLOCK))

    def log_lengths(self) -> Tensor:
        """The log of the sum of each block's key weights, [B, KV heads, blocks]."""
        return self.block_bias().logsumexp(3)

    def shares(self) -> Tensor:
        """Each key's share of its block's weight, [B, KV heads, blocks, 64, 1]."""
        return key_shares(self.block_bias().flatten(2), SOL_BLOCK)

    def means(self, x: Tensor) -> Tensor:
        """The weighted block means of k or v, [B, KV heads, blocks, D]; zero if hidden."""
        return block_means(x) if self.bias is None else (in_blocks(x) * self.shares()).sum(3)

    def for_each_head(self, x: Tensor) -> Tensor:
        """Repeat [B, KV heads, ...] to [B, H, ...]."""
        return x.repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)

    def by_kv_head(self, x: Tensor) -> Tensor:
        """Stack each GQA group's rows: [B, H, T, D] to [B, KV heads, group * T, D]."""
        return x.reshape(*self.k.shape[:2], -1, x.shape[3])


class Pass(NamedTuple):
    """The heads that are prepared and attended to together."""

    heads: tuple[slice, slice]  # indexes q's batch and heads
    kv_heads: tuple[slice, slice]
    tokens: Tokens


def passes(call: SparseCall) -> Iterator[Pass]:
    """Split a call into passes of a few heads."""
    q, k, v = map(call.heads_first, (call.q, call.k, call.v))
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    group = heads // kv_heads
    bias = None if call.attn_mask is None else masks.key_bias(call.attn_mask, batch)
    cost = max(group * max(queries, 2 * SOL_BLOCK), keys) * dim
    # The longest list in a pass sets the order of its sums. So that no sample affects another's
    # bits, samples share a pass only when every list has the same length.
    is_small = keys <= _FEW_BLOCKS * SOL_BLOCK and not call.by_content
    per_sample = kv_heads * cost if is_small else budget(q.device)
    for b, h in itertools.product(
        slices(batch, per_sample, q.device), slices(kv_heads, cost, q.device)
    ):
        at = (b, query_heads(h, group))
        tokens = Tokens(q[at].float(), k[b, h].float(), v[b, h].float(), None)
        yield Pass(at, (b, h), tokens if bias is None else tokens.hiding(bias[b, None]))


def in_blocks(x: Tensor, size: int = SOL_BLOCK) -> Tensor:
    """Reshape [..., T, D] to [..., blocks, size, D], padding with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[-2] % size)).unflatten(-2, (-1, size))


def block_means(x: Tensor, size: int = SOL_BLOCK) -> Tensor:
    """Average each block of [..., T, D], giving [..., blocks, D]."""
    tokens = x.shape[-2]
    lengths = (tokens - torch.arange(0, tokens, size, device=x.device)).clamp_max(size)
    return in_blocks(x, size).sum(-2) / lengths[:, None]


class Summaries(NamedTuple):
    """One key, value and logit bias for each block, [B, KV heads, blocks, ...]."""

    k: Tensor
    v: Tensor
    bias: Tensor


def attend(
    tokens: Tokens, exact_in: Exact, summaries: Summaries | None, scale: float, precision: str
) -> tuple[Tensor, Tensor]:
    """Return the output, and the summaries' share of each row's weight, [B, H, Tq, 1]."""
    q, k, v, _ = tokens
    keys, values = ([k], [v]) if summaries is None else ([k, summaries.k], [v, summaries.v])
    if precision != "full":
        stacked = tokens.by_kv_head(q)
        balanced = balance(stacked, k, v, tokens.live(), scale, precision, smooth=True, sinks=False)
        q = balanced.queries(stacked).view(*q.shape[:3], -1)
        keys = [balanced.keys(x, are_means=x is not k) for x in keys]
    if rounding := value_range(v, tokens.live(), precision):
        rounded = [rounding.values(v, by_key=summaries is None)]
        rounded += [rounding.values(means, by_key=True) for means in values[1:]]
        values = [x for x, _ in rounded]
        scale_tiles = in_tiles([scales for _, scales in rounded])

    key_tiles, value_tiles = in_tiles(keys), in_tiles(values)
    q_blocks = in_blocks(q * scale)
    # Two more channels: the summaries' share, and whether the row sees nothing.
    out = q.new_empty(*q_blocks.shape[:-1], v.shape[-1] + 2)
    q_blocks, results = q_blocks.flatten(0, 2), out.flatten(0, 2)
    for rows, tiles, bias, exact_keys in gathers(tokens, exact_in, summaries):
        logits = torch.baddbmm(bias[:, None], q_blocks[rows], gathered(key_tiles, tiles).mT)
        weights = logits.softmax(-1)
        results[rows, :, -2] = weights[..., exact_keys:].sum(-1)
        results[rows, :, -1] = bias.isneginf().all(1, keepdim=True).float()
        if rounding:
            weights = rounding.weights(weights, gathered(scale_tiles, tiles).mT)
        results[rows, :, :-2] = weights @ gathered(value_tiles, tiles)
    out, share, sees_nothing = out.flatten(2, 3)[:, :, : q.shape[2]].split([v.shape[-1], 1, 1], 3)
    if rounding:
        out = rounding.restored(tokens.by_kv_head(out)).view(out.shape)
    return out.masked_fill(sees_nothing != 0, 0), share.masked_fill(sees_nothing != 0, 0)


def in_tiles(parts: Sequence[Tensor]) -> Tensor:
    """Make the table [tiles, 64, D]: for each KV head its key blocks, and then its summaries."""
    return torch.cat([in_blocks(x) for x in parts], 2).flatten(0, 2)


def gathered(table: Tensor, tiles: Tensor) -> Tensor:
    """Join the `tiles` [query blocks, n] of a table into [query blocks, n * 64, D]."""
    return table.index_select(0, tiles.flatten()).view(len(tiles), -1, table.shape[2])


class Gather(NamedTuple):
    """A batch of query blocks, and what each attends to."""

    rows: Tensor  # their indices among all the query blocks of the pass
    tiles: Tensor  # [query blocks, n]: their places in a table from `in_tiles`
    bias: Tensor  # [query blocks, n * 64]: added to each key's logit
    exact_keys: int  # the keys after so many are summaries


def gathers(tokens: Tokens, exact_in: Exact, summaries: Summaries | None) -> Iterator[Gather]:
    """Split a pass's query blocks into batches."""
    (batch, heads, queries, dim), device = tokens.q.shape, tokens.q.device
    key_bias = tokens.block_bias().flatten(0, 1)
    summary_bias = None if summaries is None else summaries.bias.flatten(0, 1)
    blocks, q_blocks = key_bias.shape[1], count_blocks(queries)
    mean_tiles = 0 if summaries is None else count_blocks(blocks)
    every_head = torch.arange(batch * heads, device=device)[:, None]
    for rows in slices(q_blocks, batch * heads * max(blocks, SOL_BLOCK * dim), device):
        exact = exact_in(rows).flatten(0, 2)
        at = (every_head * q_blocks + torch.arange(rows.start, rows.stop, device=device)).flatten()
        table = at // (q_blocks * heads // tokens.k.shape[1])
        if summary_bias is not None:  # an ABSORBING mask would absorb a summary's length
            exact = exact | (summary_bias[table].nan_to_num(neginf=0.0) < masks.ABSORBING / 2)
        for part, width in _by_width(exact, SOL_BLOCK * max(dim, SOL_BLOCK), mean_tiles):
            chosen, bias = _tiles_and_bias(exact[part], width, table[part], key_bias, summary_bias)
            tiles = chosen + table[part, None] * (blocks + mean_tiles)
            yield Gather(at[part], tiles, bias, width * SOL_BLOCK)


def _by_width(exact: Tensor, tile_cost: int, extra_tiles: int) -> list[tuple[Tensor, int]]:
    """Batch query blocks by their number of exact blocks; give each batch's largest number."""
    counts, order = exact.sum(1).clamp_min(1).sort(descending=True, stable=True)
    capturing = exact.is_cuda and torch.cuda.is_current_stream_capturing()
    takes_all = capturing or exact.shape[1] <= _FEW_BLOCKS
    widths = [exact.shape[1]] * len(order) if takes_all else counts.tolist()
    batches, start = [], 0
    while start < len(order):
        cost = (widths[start] + extra_tiles) * tile_cost
        size = next(slices(len(order), cost, exact.device)).stop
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
