"""DeepSeek-V4's sparse attention."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .dense import softmax


def sparse_dsv4(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """DeepSeek-V4 sparse attention, one query at a time."""
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    out = torch.zeros_like(q, dtype=torch.float64)
    for at in itertools.product(range(q.shape[0]), range(q.shape[1])):
        slots = topk_idxs[at].long()
        if cmp_counts is not None:
            slots = slots[: max(0, min(len(slots), n_window + int(cmp_counts[at])))]
        parts = ((window_pool, slots[:n_window]), (cmp_pool, slots[n_window:]))
        rows = torch.cat([pool[s[(s >= 0) & (s < len(pool))]] for pool, s in parts]).double()
        logits = torch.cat([q[at].double() @ rows.T * scale, attn_sink.double()[:, None]], 1)
        out[at] = softmax(logits)[:, :-1] @ rows
    return out
