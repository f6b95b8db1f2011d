"""The sparse ops in PyTorch: choose or take the key blocks, then attend to the gathered ones.

Scores are in log2 units, [B, H, query blocks, key blocks]. `filled` is boolean
[B, H, 1, key blocks], and is true for the blocks that are not hidden.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchattn_ops.common.chunks import slices
from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.ops.sparse.blocks import paired_means
from torchattn_ops.ops.sparse.spec import (
    BlockSparseBackwardCall,
    BlockSparseCall,
    SolBackwardCall,
    SolBlocksCall,
    SolCall,
)
from torchattn_ops.ops.sparse.torch.attend import (
    Exact,
    Pass,
    Summaries,
    Tokens,
    attend,
    block_means,
    in_blocks,
    passes,
)
from torchattn_ops.ops.sparse.torch.backward import attend_backward
from torchattn_ops.ops.sparse.torch.content import Spread, group_by_content

_LOG2E = math.log2(math.e)
_Sources = tuple[Tokens, Exact, Summaries | None]  # what a pass attends to


def _mean(x: Tensor, filled: Tensor) -> Tensor:
    return x.where(filled, 0).sum(3, keepdim=True) / filled.sum(3, keepdim=True).clamp_min(1)


def _scores_of_means(
    call: SolCall, q_means: Tensor, k_means: Tensor, filled: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the scores less their row's mean, and the "diag" estimate of their variance."""
    k_means = k_means.repeat_interleave(q_means.shape[1] // k_means.shape[1], 1).mT
    k_means = k_means - _mean(k_means, filled)
    q_means = q_means * (call.scale * _LOG2E)
    return q_means @ k_means, q_means.square() @ _mean(k_means.square(), filled)


def _choose(
    call: SolCall, scores: Tensor, variance: Tensor | None, forced: Tensor, filled: Tensor
) -> Tensor:
    """Choose the exact blocks by `keep` or `tau`, and add those that are `forced` or score NaN.

    If `variance` is None, it is measured from the scores.
    """
    if call.keep is not None:
        best = scores.where(filled, -torch.inf).argsort(descending=True, stable=True)
        exact = scores.isnan().scatter_(3, best[..., : call.kept_blocks()], True)
    else:
        if variance is None:
            scores = scores - _mean(scores, filled)
            variance = _mean(scores.square(), filled)
        exact = ~(scores <= call.tau * (variance + 1e-6).sqrt())
    return (exact | forced) & filled


def _forced(call: SolCall, rows: slice) -> Tensor:
    """The blocks that are exact whatever their score, [rows, key blocks]: sinks and neighbours."""
    (queries, keys), device = call.lengths(), call.q.device
    row = torch.arange(*rows.indices(count_blocks(queries)), device=device)[:, None]
    block = torch.arange(count_blocks(keys), device=device)
    (first, end), (first_row, end_row) = call.sink_blocks(), call.sink_rows()
    forced = ((block >= first) & (block < end)) | ((row >= first_row) & (row < end_row))
    if call.neighbours:
        position = keys - queries + row * SOL_BLOCK  # of the block's first query
        low, high = position // SOL_BLOCK, (position + SOL_BLOCK - 1) // SOL_BLOCK
        forced |= (block >= low - 1) & (block <= high + 1)
    return forced


class _ByPosition:
    """One pass's blocks of consecutive tokens, and Sol's choice among them."""

    def __init__(self, call: SolCall, tokens: Tokens) -> None:
        self.call, self.tokens, self.summary_bias = call, tokens, tokens.log_lengths()
        self.filled = tokens.for_each_head(~self.summary_bias.isneginf())[:, :, None]
        self.q_means, self.k_means = block_means(tokens.q), tokens.means(tokens.k)

    def row_slices(self, rows: slice = slice(None)) -> list[slice]:
        """Split query blocks into slices small enough to score each query against each block."""
        batch, heads, count, dim = self.q_means.shape
        first, end, _ = rows.indices(count)
        cost = batch * heads * SOL_BLOCK * max(self.k_means.shape[2], dim)
        parts = slices(end - first, cost, self.k_means.device)
        return [slice(first + part.start, first + part.stop) for part in parts]

    def exact(self, rows: slice) -> Tensor:
        call, filled = self.call, self.filled
        scores, variance = _scores_of_means(call, self.q_means[:, :, rows], self.k_means, filled)
        estimate = variance if call.thresh_type == "diag" else None
        return _choose(call, scores, estimate, _forced(call, rows), filled)


class _InLargeBlocks(_ByPosition):
    """SLA's choice among blocks with 128 queries or keys, each of which is two or four of ours."""

    def __init__(self, call: SolCall, tokens: Tokens) -> None:
        super().__init__(call, tokens)
        self._down, self._across = (side // SOL_BLOCK for side in call.block_size)
        self.q_means, self._large_filled = block_means(tokens.q, call.block_size[0]), self.filled
        if self._across == 2:
            self.k_means = paired_means(self.k_means, self.summary_bias)[:, :, ::2]
            self._large_filled = in_blocks(self.filled.mT, 2).any(3).mT

    def large(self, rows: slice) -> Tensor:
        """Choose for a slice of the large query blocks, among the large key blocks."""
        call, filled, down = self.call, self._large_filled, self._down
        scores, _ = _scores_of_means(call, self.q_means[:, :, rows], self.k_means, filled)
        forced = _forced(call, slice(rows.start * down, rows.stop * down, down))
        return _choose(call, scores, None, forced[:, :: self._across], filled)

    def exact(self, rows: slice) -> Tensor:
        first, odd = divmod(rows.start, self._down)
        large = self.large(slice(first, count_blocks(rows.stop, self._down)))
        exact = large.repeat_interleave(self._down, 2).repeat_interleave(self._across, 3)
        return exact[:, :, odd : odd + rows.stop - rows.start, : self.filled.shape[3]] & self.filled


class _ByContent(_ByPosition):
    """One pass's blocks of like tokens, and Sol's choice among them."""

    def __init__(self, call: SolCall, tokens: Tokens) -> None:
        self.grouped = group_by_content(call, tokens)
        super().__init__(call, self.grouped.tokens)
        self._spread, self._q = Spread(self.grouped, call.scale), in_blocks(self.tokens.q)
        self.summary_bias = self.summary_bias + self._spread.lift()

    def _scores(self, rows: slice) -> Tensor:
        """The log2 of the error that each key block's summary would make, up to a constant."""
        of_head = self.tokens.for_each_head
        bias, need = (of_head(x)[:, :, None] for x in (self.summary_bias, self._spread.need()))
        if not self.call.scores_by_rows():
            scores, _ = _scores_of_means(
                self.call, self.q_means[:, :, rows], self.k_means, self.filled
            )
            return scores + (bias + need) * _LOG2E
        q = self._q[:, :, rows]
        shares = (q.flatten(2, 3) @ of_head(self.k_means).mT * self.call.scale + bias).softmax(3)
        shares = shares[:, :, : self.tokens.q.shape[2] - rows.start * SOL_BLOCK]
        return (in_blocks(shares.square()).sum(3) + 1e-37).log2() / 2 + need * _LOG2E

    def exact(self, rows: slice) -> Tensor:
        scores = torch.cat([self._scores(part) for part in self.row_slices(rows)], 2)
        return _choose(self.call, scores, None, _forced(self.call, rows), self.filled)

    def tilt(self, rows: slice) -> Tensor:
        scores = self._scores(rows)
        exact = _choose(self.call, scores, None, _forced(self.call, rows), self.filled)
        scores = scores.masked_fill(exact | ~self.filled, -torch.inf) / _LOG2E
        return self._spread.tilt(self._q[:, :, rows], scores).flatten(2, 3)


def _blocks(call: SolCall, tokens: Tokens) -> _ByPosition:
    if call.has_large_blocks:
        return _InLargeBlocks(call, tokens)
    return (_ByContent if call.by_content else _ByPosition)(call, tokens)


def _sol_sources(blocks: _ByPosition) -> _Sources:
    tokens, summaries = blocks.tokens, None
    if blocks.call.summaries:
        summaries = Summaries(blocks.k_means, tokens.means(tokens.v), blocks.summary_bias)
    return tokens, blocks.exact, summaries


def sol(call: SolCall, precision: str) -> Tensor:
    result = call.new_output()
    for this_pass in passes(call):
        blocks = _blocks(call, this_pass.tokens)
        out, share = attend(*_sol_sources(blocks), call.scale, precision)
        if isinstance(blocks, _ByContent):
            if call.summaries:
                tilt = torch.cat([blocks.tilt(rows) for rows in blocks.row_slices()], 2)
                largest = torch.finfo(result.dtype).max
                out = (out + share * tilt[:, :, : out.shape[2]]).clamp_(-largest, largest)
            out = out.take_along_dim(blocks.grouped.query_order.argsort()[..., None], 2)
        call.heads_first(result)[this_pass.heads] = out
    return result


def sol_blocks(call: SolBlocksCall) -> tuple[Tensor, ...]:
    indices, counts, query_order, key_order = result = call.new_result()
    for this_pass in passes(call):
        blocks = _blocks(call, this_pass.tokens)
        choose = blocks.large if isinstance(blocks, _InLargeBlocks) else blocks.exact
        for rows in blocks.row_slices():
            listed, numbers = choose(rows).byte().sort(descending=True, stable=True)
            indices[(*this_pass.heads, rows)] = numbers.masked_fill_(listed == 0, -1)
            counts[(*this_pass.heads, rows)] = listed.sum(3)
        if isinstance(blocks, _ByContent):
            query_order[this_pass.heads] = blocks.grouped.query_order
            key_order[this_pass.kv_heads] = blocks.grouped.key_order
    return result


def _given_sources(call: BlockSparseCall, this_pass: Pass) -> _Sources:
    tokens, exact_in = this_pass.tokens, functools.partial(_listed, call, this_pass)
    if not call.summaries:
        return _without_unlisted(call, this_pass), exact_in, None
    means, lengths = (tokens.means(tokens.k), tokens.means(tokens.v)), tokens.log_lengths()
    if call.block_size[1] > SOL_BLOCK:
        means = paired_means(means[0], lengths), paired_means(means[1], lengths)
    return tokens, exact_in, Summaries(*means, lengths)


def block_sparse(call: BlockSparseCall, precision: str) -> Tensor:
    result = call.new_output()
    for this_pass in passes(call):
        out, _ = attend(*_given_sources(call, this_pass), call.scale, precision)
        call.heads_first(result)[this_pass.heads] = out
    return result


def sol_backward(call: SolBackwardCall) -> tuple[Tensor, ...]:
    return _backward(call, lambda this_pass: _sol_sources(_blocks(call, this_pass.tokens)))


def block_sparse_backward(call: BlockSparseBackwardCall) -> tuple[Tensor, ...]:
    return _backward(call, functools.partial(_given_sources, call))


def _backward(
    call: SolBackwardCall | BlockSparseBackwardCall, sources_of: Callable[[Pass], _Sources]
) -> tuple[Tensor, ...]:
    result = call.new_result()
    for this_pass in passes(call):
        grad_out = call.heads_first(call.grad_out)[this_pass.heads].float()
        grads = attend_backward(*sources_of(this_pass), grad_out, call.scale, call.block_size[1])
        places = this_pass.heads, this_pass.kv_heads, this_pass.kv_heads
        for whole, at, grad in zip(result, places, grads, strict=True):
            call.heads_first(whole)[at] = grad
    return result


def _listed(call: BlockSparseCall, this_pass: Pass, rows: slice) -> Tensor:
    """Convert the caller's lists to a boolean map over blocks of 64 x 64."""
    heads, keys = call.heads_first(call.q).shape[:2], this_pass.tokens.k.shape[2]
    down, across = (side // SOL_BLOCK for side in call.block_size)
    blocks, device = count_blocks(keys, call.block_size[1]), call.q.device
    given = torch.arange(rows.start, rows.stop, device=device) // down
    indices = call.block_indices.expand(*heads, -1, -1)[this_pass.heads][:, :, given].long()
    counted = (indices >= 0) & (indices < blocks)
    if call.block_counts is not None:
        counts = call.block_counts.expand(*heads, -1)[this_pass.heads][:, :, given, None]
        counted &= torch.arange(indices.shape[3], device=device) < counts
    found = counted.new_zeros((*indices.shape[:3], blocks + 1))
    found.scatter_(3, indices.masked_fill(~counted, blocks), True)
    return found.repeat_interleave(across, 3)[..., : count_blocks(keys)]


def _without_unlisted(call: BlockSparseCall, this_pass: Pass) -> Tokens:
    """Hide the keys that no query of their KV head sees, so that they set no scale."""
    tokens = this_pass.tokens
    bias = tokens.block_bias()
    seen = bias.new_zeros(bias.shape[:3], dtype=torch.bool)
    cost = tokens.q.shape[0] * tokens.q.shape[1] * max(bias.shape[2], call.block_indices.shape[3])
    for rows in slices(count_blocks(tokens.q.shape[2]), cost, bias.device):
        seen |= tokens.by_kv_head(_listed(call, this_pass, rows)).any(2)
    bias = bias.masked_fill(~seen[..., None], -torch.inf).flatten(2)
    return tokens.hiding(bias[..., : tokens.k.shape[2]])
