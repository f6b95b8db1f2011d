"""A few heads of a sparse call, cut into blocks of 64 tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.common.chunks import budget, scaled, spans
from torchattn_ops.common.masks import key_bias
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.ops.sparse.spec import SparseCall

FEW_BLOCKS = 8  # up to here, every query block gathers all the tiles


class Tokens(NamedTuple):
    """fp32 [B, heads, T, D]. Hidden keys and values are zero."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # [B, KV heads, Tk]: added to each key's logit; -inf hides it

    def hiding(self, bias: Tensor) -> Tokens:
        """The same with this bias."""
        bias = bias.expand(self.k.shape[:3])
        k, v = (x.masked_fill(bias.isneginf()[..., None], 0) for x in (self.k, self.v))
        return Tokens(self.q, k, v, bias)

    def live(self) -> Tensor | None:
        """[B, KV heads, Tk, 1]."""
        return None if self.bias is None else ~self.bias.isneginf()[..., None]

    def block_bias(self) -> Tensor:
        """[B, KV heads, blocks, 64], with -inf past the end."""
        bias = self.k.new_zeros(self.k.shape[:3]) if self.bias is None else self.bias
        padding = (0, -bias.shape[2] % SOL_BLOCK)
        return F.pad(bias, padding, value=-torch.inf).unflatten(2, (-1, SOL_BLOCK))

    def log_lengths(self) -> Tensor:
        """[B, KV heads, blocks]: the log of the sum of each block's weights."""
        return self.block_bias().logsumexp(3)

    def shares(self) -> Tensor:
        """[B, KV heads, blocks, 64, 1]: each key's share of its block's weight."""
        return self.block_bias().softmax(3).nan_to_num_(0.0)[..., None]

    def means(self, x: Tensor) -> Tensor:
        """Of k or of v, [B, KV heads, blocks, D]; zero for a block that is hidden."""
        return block_means(x) if self.bias is None else (in_blocks(x) * self.shares()).sum(3)

    def for_each_head(self, x: Tensor) -> Tensor:
        """[B, KV heads, ...] -> [B, H, ...]."""
        return x.repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)

    def by_kv_head(self, x: Tensor) -> Tensor:
        """[B, H, T, D] -> [B, KV heads, the rows of all a group's heads, D]."""
        return x.reshape(*self.k.shape[:2], -1, x.shape[3])


class Piece(NamedTuple):
    heads: tuple[slice, slice]  # of the batch and of q's heads
    kv_heads: tuple[slice, slice]
    tokens: Tokens


def pieces(call: SparseCall) -> Iterator[Piece]:
    """The call, a few heads at a time."""
    q, k, v = map(call.heads_first, (call.q, call.k, call.v))
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    group, bias = (
        heads // kv_heads,
        None if call.attn_mask is None else key_bias(call.attn_mask, batch),
    )
    cost = max(group * max(queries, 2 * SOL_BLOCK), keys) * dim
    # The widest selection in a piece sets the order of its sums, so samples go one by one.
    is_small = keys <= FEW_BLOCKS * SOL_BLOCK and not call.by_content
    per_sample = kv_heads * cost if is_small else budget(q.device)
    for b, h in itertools.product(
        spans(batch, per_sample, q.device), spans(kv_heads, cost, q.device)
    ):
        at = (b, scaled(h, group))
        tokens = Tokens(q[at].float(), k[b, h].float(), v[b, h].float(), None)
        yield Piece(at, (b, h), tokens if bias is None else tokens.hiding(bias[b, None]))


def in_blocks(x: Tensor) -> Tensor:
    """[..., T, D] as [..., blocks, 64, D], padded with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[-2] % SOL_BLOCK)).unflatten(-2, (-1, SOL_BLOCK))


def block_means(x: Tensor) -> Tensor:
    """[..., T, D] -> [..., blocks, D]."""
    tokens = x.shape[-2]
    lengths = (tokens - torch.arange(0, tokens, SOL_BLOCK, device=x.device)).clamp_max(SOL_BLOCK)
    return in_blocks(x).sum(-2) / lengths[:, None]
