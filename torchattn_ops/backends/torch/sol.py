"""Sol in PyTorch: score the blocks, choose among them, then attend to the gathered blocks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...calls import SOL_BLOCK, SolBlocksCall, SolCall
from . import grouping
from .chunks import spans
from .listed import Summaries, attend
from .selection import choose, exact_blocks, scores_of_means
from .spread import Spread
from .tokens import Tokens, block_means, in_blocks, pieces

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
    indices, counts, query_order, key_order = result = call.new_lists()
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
