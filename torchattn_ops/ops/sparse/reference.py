"""The definitions of Sol and block-sparse attention, in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchattn_ops.ops.dense.reference import heads_first, softmax


def _key_weights(mask: Tensor | None, k: Tensor) -> Tensor:
    """Each key's weight under a key mask, [B, H, Tk], with 1 for the heaviest."""
    if mask is None or mask.dtype == torch.bool:
        weights = torch.ones_like(k[..., 0]) if mask is None else mask[:, 0].double()
    else:
        mask = mask[:, 0].double()
        weights = (mask - mask.amax(2, keepdim=True).nan_to_num(neginf=0.0)).exp()
    return weights.expand(k.shape[:3])


def _sums(x: Tensor, size: int = 64) -> Tensor:
    """Sum each block of dimension 2."""
    return torch.stack([part.sum(2) for part in x.split(size, 2)], 2)


def _means(x: Tensor, weights: Tensor, size: int = 64) -> Tensor:
    """Take each block's weighted mean, or zero for a block without weight."""
    weights = weights[..., None]
    return _sums(x * weights, size) / _sums(weights, size).where(_sums(weights, size) != 0, 1.0)


def _each_token(x: Tensor, dim: int, tokens: int, size: int = 64) -> Tensor:
    """Repeat each block's entry for its tokens."""
    return x.repeat_interleave(size, dim).narrow(dim, 0, tokens)


def _listed_attention(
    q: Tensor, k: Tensor, v: Tensor, weights: Tensor, exact: Tensor, size: int, lift: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Attend densely, with each key that is not `exact` replaced by its block's mean.

    `lift` is added to the logits of those keys. Returns the output, and their share of each row's
    weight.
    """
    kc, vc = (_each_token(_means(x, weights, size), 2, k.shape[2], size) for x in (k, v))
    logits = torch.where(exact, q @ k.mT, q @ kc.mT + lift) + weights.log()[:, :, None]
    shares = softmax(logits)
    return (shares * exact) @ v + (shares * ~exact) @ vc, (shares * ~exact).sum(3, keepdim=True)


def _sparse_inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, layout: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return q times the scale, k and v with hidden keys zeroed, and the keys' weights."""
    q, k, v = heads_first(q, k, v, layout)
    weights = _key_weights(mask, k)
    k, v = (x.masked_fill(weights[..., None] == 0, 0) for x in (k, v))
    if mask is not None and mask.dtype != torch.bool:  # as in SDPA, it can absorb the logits
        q = q * (mask.double().amax(3, keepdim=True) >= -1e8)
    return q * (q.shape[-1] ** -0.5 if scale is None else scale), k, v, weights


def _block_map(indices: Tensor, counts: Tensor | None, blocks: int) -> Tensor:
    """Convert lists of blocks to a boolean map [B, H, query blocks, key blocks]."""
    if counts is not None:
        column = torch.arange(indices.shape[3], device=indices.device)
        indices = indices.where(column < counts[..., None], -1)
    return (indices[..., None] == torch.arange(blocks, device=indices.device)).any(3)


def sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
    keep: float | None = None,
    grouping: str = "position",
    neighbours: bool = True,
    summaries: bool = True,
    block_size: Sequence[int] = (64, 64),
    keep_rounding: str = "up",
    blocks: Sequence[Tensor] | None = None,
) -> Tensor:
    """Sol-Attn.

    By content, any orders and any choice of blocks are valid, so pass the result of the
    `sol_blocks` op as `blocks`.
    """
    if grouping == "content":
        if blocks is None:
            raise ValueError("grouping='content' needs blocks=, the result of sol_blocks")
        inputs = _sparse_inputs(q, k, v, attn_mask, scale, tensor_layout)
        unscaled = heads_first(q, k, v, tensor_layout)[0]
        power = _query_power(unscaled, unscaled.shape[1] // blocks[3].shape[1])
        power *= 1 / q.shape[3] if scale is None else scale**2
        out = _by_content(
            *inputs, power, blocks, summaries, by_rows=keep is not None and keep >= 0.15
        )
        return out if tensor_layout == "HND" else out.transpose(1, 2)
    exact = sol_blocks(
        q,
        k,
        attn_mask,
        scale=scale,
        tau=tau,
        thresh_type=thresh_type,
        sink_tokens=sink_tokens,
        sink_start=sink_start,
        exact_sink_queries=exact_sink_queries,
        tensor_layout=tensor_layout,
        keep=keep,
        neighbours=neighbours,
        block_size=block_size,
        keep_rounding=keep_rounding,
    )
    indices = torch.arange(exact.shape[3], device=q.device).where(exact, -1)
    tensors = q, k, v, indices, None, attn_mask
    return block_sparse(
        *tensors,
        block_size=block_size,
        summaries=summaries,
        scale=scale,
        tensor_layout=tensor_layout,
    )


def sol_blocks(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
    keep: float | None = None,
    neighbours: bool = True,
    block_size: Sequence[int] = (64, 64),
    keep_rounding: str = "up",
) -> Tensor:
    """Sol's choice by position, as a boolean map [B, H, query blocks, key blocks]."""
    q, k, _, weights = _sparse_inputs(q, k, k, attn_mask, scale, tensor_layout)
    down, across = block_size
    qc = _means(q, torch.ones_like(q[..., 0]), down) * math.log2(math.e)
    kc, filled = _means(k, weights, across), (_sums(weights, across) > 0)[:, :, None]
    even = filled.double() / filled.sum(3, keepdim=True).clamp_min(1)
    kc = kc - even @ kc
    score = qc @ kc.mT
    if keep is not None:
        place = score.where(filled, -math.inf).argsort(descending=True, stable=True).argsort()
        kept = keep * kc.shape[2]
        exact = place < max(1, math.ceil(round(kept, 9)) if keep_rounding == "up" else int(kept))
    else:
        by_channel = qc.square() @ (even @ kc.square()).mT
        variance = by_channel if thresh_type == "diag" else score.square() @ even.mT
        exact = score > tau * (variance + 1e-6).sqrt()
    token = torch.arange(k.shape[2], device=q.device)
    start = len(token) - sink_tokens if sink_start is None else sink_start
    in_sink, stands_at = (token >= start) & (token < start + sink_tokens), token[-q.shape[2] :]
    forced = in_sink | (in_sink[stands_at, None] & exact_sink_queries)
    if neighbours:
        forced |= (stands_at[:, None] // 64 - token // 64).abs() <= 1
    return (exact | (_sums(_sums(forced[None, None], down).mT, across).mT > 0)) & filled


def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_counts: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    block_size: Sequence[int] = (64, 64),
    summaries: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
) -> Tensor:
    """Attention to the listed blocks."""
    q, k, v, weights = _sparse_inputs(q, k, v, attn_mask, scale, tensor_layout)
    listed = _block_map(block_indices, block_counts, -(-k.shape[2] // block_size[1]))
    exact = _each_token(listed, 2, q.shape[2], block_size[0])
    exact = _each_token(exact, 3, k.shape[2], block_size[1])
    lift = 0.0 if summaries else -math.inf
    out, _ = _listed_attention(q, k, v, weights, exact, block_size[1], lift)
    return out if tensor_layout == "HND" else out.transpose(1, 2)


def _query_power(q: Tensor, group: int) -> Tensor:
    """Each channel's mean square in a sample of q without outliers, [B, KV heads, 1, D]."""
    index = torch.arange(256, device=q.device)
    token = index * 2654435761 % 2**32 * q.shape[2] // 2**32
    sample = q.unflatten(1, (-1, group))[:, :, index % group, token].nan_to_num(0.0, 0.0, 0.0)
    binade = sample.abs().amax(3, keepdim=True).log2().floor().nan_to_num(neginf=math.nan)
    outlier = binade > binade.nanquantile(0.5, 2, keepdim=True, interpolation="lower") + 3
    return sample.square().masked_fill(outlier, math.nan).nanmean(2, keepdim=True)


def _by_content(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    power: Tensor,
    blocks: Sequence[Tensor],
    summaries: bool,
    by_rows: bool,
) -> Tensor:
    """Sol by content, given the orders and the exact blocks. torch/content.py explains it."""
    indices, counts, query_order, key_order = blocks
    group, (queries, keys) = q.shape[1] // key_order.shape[1], (q.shape[2], k.shape[2])
    power, key_order = (x.repeat_interleave(group, 1) for x in (power, key_order))
    q, weights = q.take_along_dim(query_order[..., None], 2), weights.gather(2, key_order)
    k, v = (x.take_along_dim(key_order[..., None], 2) for x in (k, v))

    dk, dv = (x - _each_token(_means(x, weights), 2, keys) for x in (k, v))
    s, t = (_means(x, weights).sum(3).sqrt() for x in (dk.square() * power, dv.square()))
    s, t = s.where(s < 1e18, 0), t.where(t < 1e18, 0)
    lift = s**2 / (2 + s**2 / 8)
    listed = _block_map(indices, counts, s.shape[2])
    exact = _each_token(_each_token(listed, 2, queries), 3, keys)
    lifts = _each_token(lift, 2, keys)[:, :, None] if summaries else -math.inf
    out, share = _listed_attention(q, k, v, weights, exact, 64, lifts)

    counted = (s > 1e-9) & (t > 1e-9)
    each = (counted / (s * t * _sums(weights))).where(counted, 0) / counted.sum(2, keepdim=True)
    slope = (dk * (weights * _each_token(each.nan_to_num(0.0), 2, keys))[..., None]).mT @ dv
    logits = q @ _means(k, weights).mT + (_sums(weights).log() + lift)[:, :, None]
    if by_rows:
        score = (_sums(softmax(logits).square()) + 1e-37).log() / 2
    else:
        score = _means(logits, torch.ones_like(q[..., 0]))
    s, t = s.clamp_min(1e-9).log(), t.clamp_min(1e-9).log()
    unlisted = ~listed & (_sums(weights) > 0)[:, :, None]
    mix = _each_token(softmax((score + 2 * s[:, :, None]).where(unlisted, -math.inf)), 2, queries)
    pull = q @ slope * (mix @ s[..., None]).exp()
    out += share * (mix @ t[..., None]).exp() * pull / (1 + pull.square().sum(3, True)).sqrt()
    return out.take_along_dim(query_order.argsort()[..., None], 2)
