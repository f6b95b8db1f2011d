"""The definition of the Sage ops: exact attention in float64, which autograd can differentiate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def heads_first(q: Tensor, k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """Convert to float64 [B, H, T, D], with the KV heads repeated for GQA."""
    q, k, v = (x.double() if layout == "HND" else x.double().transpose(1, 2) for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def softmax(logits: Tensor) -> Tensor:
    """Softmax over the last dimension, with zeros for a row that is all -inf."""
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def sage_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    attn_sink: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    window: Sequence[int] | None = None,
    align: str = "upper_left",
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Exact attention and its log-sum-exp."""
    q, k, v = heads_first(q, k, v, tensor_layout)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        logits, attn_mask = logits + attn_mask, attn_mask != -math.inf
    visible = torch.ones_like(logits, dtype=torch.bool)
    offset = k.shape[2] - q.shape[2] if align == "lower_right" else 0
    left, right = window or (-1, -1)
    visible = visible if attn_mask is None else visible & attn_mask
    visible = visible.tril(offset) if is_causal else visible
    visible = visible if left == -1 else visible.triu(offset - left)
    visible = visible if right == -1 else visible.tril(offset + right)
    logits = logits.masked_fill(~visible, -math.inf)
    if attn_sink is None:
        out = softmax(logits) @ v
    else:
        sink = attn_sink.double()[:, None, None].expand(*logits.shape[:3], 1)
        out = softmax(torch.cat([logits, sink], 3))[..., :-1] @ v
    return out if tensor_layout == "HND" else out.transpose(1, 2), logits.logsumexp(-1)


def sage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    attn_sink: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Exact attention, with the options of `sage_with_lse`."""
    return sage_with_lse(q, k, v, attn_mask, attn_sink, **options)[0]


def sage_varlen_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    attn_sink: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`sage_with_lse` within each packed sequence."""
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float64)
    lse = out.new_full((q.shape[1], q.shape[0]), -math.inf)
    sequences = (itertools.pairwise(bounds.tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
    for (a, b), (c, d) in zip(*sequences, strict=True):
        one = (q[None, a:b], k[None, c:d], v[None, c:d])
        own_out, own_lse = sage_with_lse(*one, None, attn_sink, tensor_layout="NHD", **options)
        out[a:b], lse[:, a:b] = own_out[0], own_lse[0]
    return out, lse


def sage_varlen(*args: Any, **options: Any) -> Tensor:
    """Exact attention within each packed sequence, with the arguments of `sage_varlen_with_lse`."""
    return sage_varlen_with_lse(*args, **options)[0]
