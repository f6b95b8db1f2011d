"""The sparse ops in PyTorch: choose or take the key blocks, then attend to the gathered ones."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from torchattn_ops.common.chunks import spans
from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.ops.sparse.blocks import paired_means
from torchattn_ops.ops.sparse.spec import BlockSparseCall, SolBlocksCall, SolCall
from torchattn_ops.ops.sparse.torch import grouping
from torchattn_ops.ops.sparse.torch.attend import Summaries, attend
from torchattn_ops.ops.sparse.torch.selection import choose, exact_blocks, scores_of_means
from torchattn_ops.ops.sparse.torch.spread import Spread
from torchattn_ops.ops.sparse.torch.tokens import Piece, Tokens, block_means, in_blocks, pieces

_LOG2E = math.log2(math.e)


class _ByPosition:
    """The blocks of a few heads, and which of them are exact."""

    def __init__(self, call: SolCall, tokens: Tokens) -> None:
        self.call, self.tokens, self.summary_bias = call, tokens, tokens.log_lengths()
        self.filled = tokens.for_each_head(~self.summary_bias.isneginf())[:, :, None]
        self.q_means, self.k_means = block_means(tokens.q), tokens.means(tokens.k)

    def spans(self, rows: slice = slice(None)) -> list[slice]:
        """Parts of a span of query blocks, in which each query can have a score for each block."""
        batch, heads, count, dim = self.q_means.shape
        first, end, _ = rows.indices(count)
        cost = batch * heads * SOL_BLOCK * max(self.k_means.shape[2], dim)
        parts = spans(end - first, cost, self.k_means.device)
        return [slice(first + part.start, first + part.stop) for part in parts]

    def exact(self, rows: slice) -> Tensor:
        return exact_blocks(self.call, self.q_means, self.k_means, rows, self.filled)


class _ByContent(_ByPosition):
    def __init__(self, call: SolCall, tokens: Tokens) -> None:
        self.grouped = grouping.by_content(call, tokens)
        super().__init__(call, self.grouped.tokens)
        self._spread, self._q = Spread(self.grouped, call.scale), in_blocks(self.tokens.q)
        self.summary_bias = self.summary_bias + self._spread.lift()

    def _scores(self, rows: slice) -> Tensor:
        """The log2 of the error that each key block's summary would make, but for a constant."""
        of_head = self.tokens.for_each_head
        bias, need = (of_head(x)[:, :, None] for x in (self.summary_bias, self._spread.need()))
        if not self.call.scores_by_rows():
            scores, _ = scores_of_means(
                self.call, self.q_means[:, :, rows], self.k_means, self.filled
            )
            return scores + (bias + need) * _LOG2E
        q = self._q[:, :, rows]
        shares = (q.flatten(2, 3) @ of_head(self.k_means).mT * self.call.scale + bias).softmax(3)
        shares = shares[:, :, : self.tokens.q.shape[2] - rows.start * SOL_BLOCK]
        return (in_blocks(shares.square()).sum(3) + 1e-37).log2() / 2 + need * _LOG2E

    def exact(self, rows: slice) -> Tensor:
        scores = torch.cat([self._scores(part) for part in self.spans(rows)], 2)
        return choose(self.call, scores, None, rows, self.filled)

    def tilt(self, rows: slice) -> Tensor:
        scores = self._scores(rows)
        exact = choose(self.call, scores, None, rows, self.filled)
        scores = scores.masked_fill(exact | ~self.filled, -torch.inf) / _LOG2E
        return self._spread.tilt(self._q[:, :, rows], scores).flatten(2, 3)


def sol(call: SolCall, precision: str) -> Tensor:
    result = call.new_output()
    for piece in pieces(call):
        blocks = (_ByContent if call.by_content else _ByPosition)(call, piece.tokens)
        tokens, summaries = blocks.tokens, None
        if call.summaries:
            summaries = Summaries(blocks.k_means, tokens.means(tokens.v), blocks.summary_bias)
        out, share = attend(tokens, blocks.exact, summaries, call.scale, precision)
        if isinstance(blocks, _ByContent):
            if call.summaries:
                tilt = torch.cat([blocks.tilt(rows) for rows in blocks.spans()], 2)
                largest = torch.finfo(result.dtype).max
                out = (out + share * tilt[:, :, : out.shape[2]]).clamp_(-largest, largest)
            out = out.take_along_dim(blocks.grouped.query_order.argsort()[..., None], 2)
        call.heads_first(result)[piece.heads] = out
    return result


def sol_blocks(call: SolBlocksCall) -> tuple[Tensor, ...]:
    indices, counts, query_order, key_order = result = call.new_result()
    for piece in pieces(call):
        blocks = (_ByContent if call.by_content else _ByPosition)(call, piece.tokens)
        for rows in blocks.spans():
            listed, numbers = blocks.exact(rows).byte().sort(descending=True, stable=True)
            indices[(*piece.heads, rows)] = numbers.masked_fill_(listed == 0, -1)
            counts[(*piece.heads, rows)] = listed.sum(3)
        if isinstance(blocks, _ByContent):
            query_order[piece.heads] = blocks.grouped.query_order
            key_order[piece.kv_heads] = blocks.grouped.key_order
    return result


def block_sparse(call: BlockSparseCall, precision: str) -> Tensor:
    result = call.new_output()
    for piece in pieces(call):
        tokens, summaries = piece.tokens, None
        if call.summaries:
            means, lengths = (tokens.means(tokens.k), tokens.means(tokens.v)), tokens.log_lengths()
            if call.block_size[1] > SOL_BLOCK:
                means = paired_means(means[0], lengths), paired_means(means[1], lengths)
            summaries = Summaries(*means, lengths)
        else:
            tokens = _without_unlisted(call, piece)
        exact_in = functools.partial(_listed, call, piece)
        call.heads_first(result)[piece.heads], _ = attend(
            tokens, exact_in, summaries, call.scale, precision
        )
    return result


def _listed(call: BlockSparseCall, piece: Piece, rows: slice) -> Tensor:
    """The caller's lists as a boolean map over blocks of 64 x 64."""
    heads, keys = call.heads_first(call.q).shape[:2], piece.tokens.k.shape[2]
    down, across = (side // SOL_BLOCK for side in call.block_size)
    blocks, device = count_blocks(keys, call.block_size[1]), call.q.device
    given = torch.arange(rows.start, rows.stop, device=device) // down
    indices = call.block_indices.expand(*heads, -1, -1)[piece.heads][:, :, given].long()
    counted = (indices >= 0) & (indices < blocks)
    if call.block_counts is not None:
        counts = call.block_counts.expand(*heads, -1)[piece.heads][:, :, given, None]
        counted &= torch.arange(indices.shape[3], device=device) < counts
    found = counted.new_zeros((*indices.shape[:3], blocks + 1))
    found.scatter_(3, indices.masked_fill(~counted, blocks), True)
    return found.repeat_interleave(across, 3)[..., : count_blocks(keys)]


def _without_unlisted(call: BlockSparseCall, piece: Piece) -> Tokens:
    """Hide the keys that no query of their KV head sees, so that they set no scale."""
    tokens = piece.tokens
    bias = tokens.block_bias()
    seen = bias.new_zeros(bias.shape[:3], dtype=torch.bool)
    cost = tokens.q.shape[0] * tokens.q.shape[1] * max(bias.shape[2], call.block_indices.shape[3])
    for rows in spans(count_blocks(tokens.q.shape[2]), cost, bias.device):
        seen |= tokens.by_kv_head(_listed(call, piece, rows)).any(2)
    bias = bias.masked_fill(~seen[..., None], -torch.inf).flatten(2)
    return tokens.hiding(bias[..., : tokens.k.shape[2]])
