"""The definition of the indexer in float64, one query at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


def _unpack(
    keys: Tensor, dim: int, fp8_format: str, shuffled: bool
) -> tuple[Tensor, Tensor | None]:
    """Return uint8 keys' values in float64, and the scale of each key if they have one."""
    channel = torch.arange(dim, device=keys.device)
    if keys.shape[-1] < dim:
        code = keys[..., channel // 2].long() >> 4 * (channel % 2) & 15
        byte = keys[..., dim // 2 + channel // 32].double()
        scale = (2 ** (byte - 127)).masked_fill(byte == 255, math.nan)
        return byte.new_tensor(_E2M1)[code] * scale, None
    page_size, pages = keys.shape[1], keys.flatten(1)
    row = torch.arange(page_size, device=keys.device)[:, None]
    at = row * dim + channel
    if shuffled:
        at = row // 16 * 16 * dim + channel // 16 * 256 + row % 16 * 16 + channel % 16
    dtype = torch.float8_e4m3fn if fp8_format == "ocp" else torch.float8_e4m3fnuz
    scales = pages[:, page_size * dim :].contiguous().view(torch.float32)
    return pages[:, at].view(dtype).double(), scales


def dsv4_indexer_scores(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    key_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    columns: int | None = None,
    fp8_format: str = "ocp",
    shuffled: bool = False,
) -> Tensor:
    """Every query's exact scores, with -inf outside its range."""
    if keys.dtype == torch.uint8:
        keys, key_scales = _unpack(keys, q.shape[2], fp8_format, shuffled)
    keys = keys.double()
    scales = keys.new_ones(keys.shape[:-1]) if key_scales is None else key_scales.double()
    capacity = len(keys) if block_table is None else block_table.shape[1] * keys.shape[1]
    scores = keys.new_full((len(q), capacity if columns is None else columns), -math.inf)
    for i, end in enumerate(ends.tolist()):
        start = 0 if starts is None else int(starts[i])
        column = torch.arange(min(capacity, scores.shape[1]), device=q.device)
        column = column[(column >= start) & (column < end)]
        at: Any = column
        if block_table is not None:
            page = block_table[i * len(block_table) // len(q), column // keys.shape[1]]
            exists = (page >= 0) & (page < len(keys))
            column = column[exists]
            at = page[exists], column % keys.shape[1]
        scores[i, column] = (keys[at] @ q[i].double().T).relu() @ weights[i].double() * scales[at]
    return scores


def best_columns(scores: Tensor, topk: int) -> Tensor:
    """The columns that `dsv4_indexer` must return, given its scores."""
    chosen = torch.full((len(scores), topk), -1, dtype=torch.int32)
    for i, row in enumerate(scores.tolist()):
        ranked = sorted(
            (x == x, -x if x == x else 0, j) for j, x in enumerate(row) if x != -math.inf
        )
        best = sorted(j for *_, j in ranked[:topk])
        chosen[i, : len(best)] = torch.tensor(best)
    return chosen.to(scores.device)


def dsv4_indexer(*args: Any, topk: int, **kwargs: Any) -> Tensor:
    """The best columns by the exact scores. An op's fp32 scores may rank near ties otherwise."""
    return best_columns(dsv4_indexer_scores(*args, **kwargs), topk)
