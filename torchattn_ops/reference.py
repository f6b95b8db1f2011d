"""The ops' definitions in float64, for tests and self-checks. Memory is quadratic in the length.

Nothing here is shared with a backend, so that a mistake in one cannot hide in the other.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

# The relative L2 error that each precision keeps on random normal inputs.
TOLERANCE = {"full": 0.005, "int8": 0.015, "int8_fp8": 0.045}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error; infinite if `actual` is not finite, absolute if `expected` is zero."""
    expected = expected.double()
    error = (actual.to(expected) - expected).norm().item() / (expected.norm().item() or 1.0)
    return error if math.isfinite(error) else math.inf


def _heads_first(q: Tensor, k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (x.double() if layout == "HND" else x.double().transpose(1, 2) for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def _softmax(logits: Tensor) -> Tensor:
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
    q, k, v = _heads_first(q, k, v, tensor_layout)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        logits = logits.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        logits = logits + attn_mask
    if is_causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    out = _softmax(logits) @ v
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
    spans = (itertools.pairwise(bounds.tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
    for (a, b), (c, d) in zip(*spans, strict=True):
        one = (q[None, a:b], k[None, c:d], v[None, c:d])
        out[a:b] = sage(*one, is_causal=is_causal, scale=scale, tensor_layout="NHD")[0]
    return out


def sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
) -> Tensor:
    """Sol-Attn as dense attention, with each key of a skipped block set to the block's mean."""
    q, k, v = _heads_first(q, k, v, tensor_layout)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    token = torch.arange(q.shape[2], device=q.device)
    block = token // 64
    qc, kc, vc = (torch.stack([part.mean(2) for part in x.split(64, 2)], 2) for x in (q, k, v))
    qc = qc * scale * math.log2(math.e)
    score = qc @ kc.mT
    if thresh_type == "diag":
        variance = qc.square() @ kc.var(2, correction=0)[..., None]
    else:
        variance = score.var(-1, correction=0, keepdim=True)
    exact = score > score.mean(-1, keepdim=True) + tau * (variance + 1e-6).sqrt()
    start = len(token) - sink_tokens if sink_start is None else sink_start
    sink = block[start : start + sink_tokens]
    exact[..., sink] = True
    if exact_sink_queries:
        exact[..., sink, :] = True
    exact = exact[..., block, :][..., block] | ((block[:, None] - block).abs() <= 1)
    weights = (torch.where(exact, q @ k.mT, q @ kc[:, :, block].mT) * scale).softmax(-1)
    out = (weights * exact) @ v + (weights * ~exact) @ vc[:, :, block]
    return out if tensor_layout == "HND" else out.transpose(1, 2)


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
        out[at] = _softmax(logits)[:, :-1] @ rows
    return out
