"""block_sparse in PyTorch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...calls import SOL_BLOCK, BlockSparseCall, count_blocks
from ..blocks import paired_means
from .chunks import spans
from .listed import Summaries, attend
from .tokens import Piece, Tokens, pieces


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
    indices = call.indices.expand(*heads, -1, -1)[piece.heads][:, :, given].long()
    counted = (indices >= 0) & (indices < blocks)
    if call.counts is not None:
        counts = call.counts.expand(*heads, -1)[piece.heads][:, :, given, None]
        counted &= torch.arange(indices.shape[3], device=device) < counts
    found = counted.new_zeros((*indices.shape[:3], blocks + 1))
    found.scatter_(3, indices.masked_fill(~counted, blocks), True)
    return found.repeat_interleave(across, 3)[..., : count_blocks(keys)]


def _without_unlisted(call: BlockSparseCall, piece: Piece) -> Tokens:
    """Hide the keys that no query of their KV head sees, so that they set no scale."""
    tokens = piece.tokens
    bias = tokens.block_bias()
    seen = bias.new_zeros(bias.shape[:3], dtype=torch.bool)
    cost = tokens.q.shape[0] * tokens.q.shape[1] * max(bias.shape[2], call.indices.shape[3])
    for rows in spans(count_blocks(tokens.q.shape[2]), cost, bias.device):
        seen |= tokens.by_kv_head(_listed(call, piece, rows)).any(2)
    bias = bias.masked_fill(~seen[..., None], -torch.inf).flatten(2)
    return tokens.hiding(bias[..., : tokens.k.shape[2]])
