"""DeepSeek-V4 sparse attention in PyTorch: gather and attend, a few queries at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from ...calls import Dsv4Call
from .chunks import grid_spans


def _gather(pool: Tensor, slots: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The pool's rows in fp32, zero where a column is dead, and which columns are live."""
    live = wanted & (slots >= 0) & (slots < len(pool))
    if len(pool) == 0:
        return pool.new_zeros(*slots.shape, pool.shape[1], dtype=torch.float32), live
    return pool[slots * live].float().masked_fill_(~live[..., None], 0), live


def sparse_dsv4(call: Dsv4Call) -> Tensor:
    out = call.new_output()
    batch, queries, heads, dim = out.shape
    topk, split = call.topk_idxs.shape[2], call.n_window
    past_window = torch.arange(-split, topk - split, device=out.device)
    sink = call.attn_sink.float().clamp(-3e38, 3e38)[:, None]
    for at in grid_spans(batch, queries, max(topk, heads) * max(dim, heads), out.device):
        slots = call.topk_idxs[at].long()
        wanted = torch.ones_like(slots, dtype=torch.bool)
        if call.cmp_counts is not None:
            wanted = past_window < call.cmp_counts[at][..., None]
        window = _gather(call.window_pool, slots[..., :split], wanted[..., :split])
        compressed = _gather(call.cmp_pool, slots[..., split:], wanted[..., split:])
        rows, live = (torch.cat(pair, 2) for pair in zip(window, compressed, strict=True))
        logits = (call.q[at].float() * call.scale) @ rows.mT
        logits.masked_fill_(~live[:, :, None], -torch.inf)
        logits = torch.cat([logits, sink.expand(*logits.shape[:3], 1)], -1)
        out[at] = logits.softmax(-1)[..., :-1] @ rows
    return out
