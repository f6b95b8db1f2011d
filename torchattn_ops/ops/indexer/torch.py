"""The indexer in PyTorch. Only a few queries' scores exist at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchattn_ops.common.chunks import slices
from torchattn_ops.ops.dsv4.torch_rows import from_e2m1
from torchattn_ops.ops.indexer.keys import MXFP4_GROUP, SHUFFLE
from torchattn_ops.ops.indexer.spec import IndexerCall


def _decode_mxfp4(rows: Tensor, dim: int) -> Tensor:
    values = from_e2m1(rows[:, : dim // 2]).unflatten(1, (-1, MXFP4_GROUP))
    scales = rows[:, dim // 2 :].contiguous().view(torch.float8_e8m0fnu).float()
    return (values * scales[..., None]).flatten(1)


def sequence_keys(call: IndexerCall, sequence: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a sequence's keys and their scales in fp32, and which of its columns exist."""
    (values, scales), dim, width = call.split_keys(), call.q.shape[2], call.width()
    count, size, row = values.shape
    exists = call.ends.new_ones(width, dtype=torch.bool)
    if call.block_table is not None:
        pages = call.block_table[sequence]
        exists = ((pages >= 0) & (pages < count)).repeat_interleave(size)[:width]
        pages = pages.clamp(0, count - 1)
        # torch 2.9 cannot index FP8 on a CPU.
        plain = values.view(torch.uint8) if values.itemsize == 1 else values
        values, scales = plain[pages].view(values.dtype), None if scales is None else scales[pages]
    if call.shuffled:
        values = values.reshape(-1, dim // SHUFFLE, SHUFFLE, SHUFFLE).transpose(1, 2)
    rows = values.reshape(-1, row)[:width]
    rows = _decode_mxfp4(rows, dim) if rows.dtype == torch.uint8 else rows.float()
    return rows, rows.new_ones(1) if scales is None else scales.flatten()[:width].float(), exists


def _best_columns(scores: Tensor, topk: int) -> Tensor:
    """Return up to `topk` columns in ascending order, then -1."""
    # A stable sort puts the earlier of equal scores first, if the zeros and NaNs have one sign.
    scores = (scores + 0.0).masked_fill_(scores.isnan(), math.nan)
    best, column = (x[:, :topk] for x in scores.sort(dim=1, descending=True, stable=True))
    column = column.masked_fill(best == -math.inf, scores.shape[1]).sort(dim=1).values
    return column.masked_fill_(column == scores.shape[1], -1)


def indexer(call: IndexerCall) -> Tensor:
    result, width, device = call.empty_result(), call.width(), call.device
    queries, heads = len(call.q) // call.sequences(), call.q.shape[1]
    column = torch.arange(width, device=device)
    for sequence in range(call.sequences()):
        rows, scales, exists = sequence_keys(call, sequence)
        for some in slices(queries, heads * width, device):
            at = slice(sequence * queries + some.start, sequence * queries + some.stop)
            by_head = (call.q[at].float() @ rows.T).relu_()
            scores = (call.weights[at, None].float() @ by_head)[:, 0] * scales
            live = exists & (column < call.ends[at, None])
            if call.starts is not None:
                live &= column >= call.starts[at, None]
            scores.masked_fill_(~live, -math.inf)
            found = scores if call.topk is None else _best_columns(scores, call.topk)
            result[at, : found.shape[1]] = found
    return result
