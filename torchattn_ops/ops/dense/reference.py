"""The definition of the Sage ops: exact attention in float64."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor


def heads_first(q: Tensor, k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """Convert to float64 [B, H, T, D], with the KV heads repeated for GQA."""
    q, k, v = (x.double() if layout == "HND" else x.double().transpose(1, 2) for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def softmax(logits: Tensor) -> Tensor:
    """Softmax over the last dimension, with zeros for a row that is all -inf."""
    return logits.softmax(-1).masked_fill((logits == -math.inf).all(-1, keepdim=True), 0)


def sage_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
) -> tuple[Tensor, Tensor]:
    """Exact attention and its log-sum-exp."""
    q, k, v = heads_first(q, k, v, tensor_layout)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        logits = logits.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        logits = logits + attn_mask
    if is_causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    out = softmax(logits) @ v
    return out if tensor_layout == "HND" else out.transpose(1, 2), logits.logsumexp(-1)


def sage(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
) -> Tensor:
    """Exact attention."""
    return sage_with_lse(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, tensor_layout=tensor_layout
    )[0]


def sage_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Exact attention within each packed sequence."""
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float64)
    sequences = (itertools.pairwise(bounds.tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
    for (a, b), (c, d) in zip(*sequences, strict=True):
        one = (q[None, a:b], k[None, c:d], v[None, c:d])
        out[a:b] = sage(*one, is_causal=is_causal, scale=scale, tensor_layout="NHD")[0]
    return out
