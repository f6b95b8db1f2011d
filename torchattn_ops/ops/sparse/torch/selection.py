"""Which key blocks are exact for each query block.

Scores are in log2 units, [B, H, query blocks, key blocks]. `filled` is boolean
[B, H, 1, key blocks], and marks the blocks that are not hidden.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK, count_blocks
from torchattn_ops.ops.sparse.spec import SolCall


def _mean(x: Tensor, filled: Tensor) -> Tensor:
    return x.where(filled, 0).sum(3, keepdim=True) / filled.sum(3, keepdim=True).clamp_min(1)


def scores_of_means(
    call: SolCall, q_means: Tensor, k_means: Tensor, filled: Tensor
) -> tuple[Tensor, Tensor]:
    """The scores less their row's mean, and its variance if K's channels were independent."""
    k_means = k_means.repeat_interleave(q_means.shape[1] // k_means.shape[1], 1).mT
    k_means = k_means - _mean(k_means, filled)
    q_means = q_means * (call.scale * math.log2(math.e))
    return q_means @ k_means, q_means.square() @ _mean(k_means.square(), filled)


def exact_blocks(
    call: SolCall, q_means: Tensor, k_means: Tensor, rows: slice, filled: Tensor | None = None
) -> Tensor:
    """The choice by position, for the query blocks `rows`."""
    if filled is None:
        filled = k_means.new_ones((1, 1, 1, k_means.shape[2]), dtype=torch.bool)
    scores, variance = scores_of_means(call, q_means[:, :, rows], k_means, filled)
    return choose(call, scores, variance if call.thresh_type == "diag" else None, rows, filled)


def choose(
    call: SolCall, scores: Tensor, variance: Tensor | None, rows: slice, filled: Tensor
) -> Tensor:
    """Without a variance, that of the scores is taken. A block whose score is NaN is exact."""
    if call.keep is not None:
        best = scores.where(filled, -torch.inf).argsort(descending=True, stable=True)
        exact = scores.isnan().scatter_(3, best[..., : call.kept_blocks()], True)
    else:
        if variance is None:
            scores = scores - _mean(scores, filled)
            variance = _mean(scores.square(), filled)
        exact = ~(scores <= call.tau * (variance + 1e-6).sqrt())
    return (exact | _forced(call, rows, scores.device)) & filled


def _forced(call: SolCall, rows: slice, device: torch.device) -> Tensor:
    """[rows, key blocks]: the sinks and the neighbours."""
    queries, keys = call.lengths()
    row = torch.arange(*rows.indices(count_blocks(queries)), device=device)[:, None]
    block = torch.arange(count_blocks(keys), device=device)
    (first, end), (first_row, end_row) = call.sink_blocks(), call.blocks_of(call.query_sink())
    forced = ((block >= first) & (block < end)) | ((row >= first_row) & (row < end_row))
    if call.neighbours:
        position = keys - queries + row * SOL_BLOCK  # of its first query
        low, high = position // SOL_BLOCK, (position + SOL_BLOCK - 1) // SOL_BLOCK
        forced |= (block >= low - 1) & (block <= high + 1)
    return forced
