"""Sage in PyTorch: quantise, then attend a few query rows at a time."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from torchattn_ops.common.chunks import grid_slices, query_heads, slices
from torchattn_ops.common.masks import live_keys
from torchattn_ops.common.quantise.torch import balance, value_range
from torchattn_ops.common.visibility import ALL_KEYS, CAUSAL
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Result
from torchattn_ops.ops.dense.spec import SageCall


def sage(call: SageCall, precision: str) -> Result:
    """Compute `sage`, `sage_with_lse` or `sage_varlen` at a resolved precision."""
    result = call.new_output()
    q, k, v, out = map(call.heads_first, (call.q, call.k, call.v, result))
    if call.cu_seqlens is None:
        lse = call.new_lse() if call.with_lse else None
        _attend(call, precision, q, k, v, out, lse)
        return result if lse is None else (result, lse)
    q_sequences = _sequences("cu_seqlens_q", call.cu_seqlens[0], q.shape[2])
    k_sequences = _sequences("cu_seqlens_k", call.cu_seqlens[1], k.shape[2])
    out.zero_()
    for rows, keys in zip(q_sequences, k_sequences, strict=True):
        if rows.stop > rows.start and keys.stop > keys.start:
            _attend(call, precision, q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows])
    return result


def _sequences(name: str, cu_seqlens: Tensor, total: int) -> list[slice]:
    """Check `cu_seqlens` on the host, and return each packed sequence's rows."""
    bounds = cu_seqlens.tolist()
    if any(a > b for a, b in itertools.pairwise([0, *bounds, total])):
        raise ArgumentError(f"{name} must never decrease and must lie between 0 and {total}")
    return [slice(a, b) for a, b in itertools.pairwise(bounds)]


def _attend(
    call: SageCall,
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    """Write attention into `out` and `lse`, in passes of a few heads. Tensors are [B, H, T, D]."""
    batch, heads, queries, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    group = heads // kv_heads
    seen = slice(call.visibility.key_end(queries, keys))
    mask = live = None
    if call.attn_mask is not None:
        mask = call.attn_mask.expand(batch, heads, queries, keys)[..., seen]
        live = live_keys(call.attn_mask, batch, kv_heads, queries, keys, call.visibility)
        live = live[..., seen, None]
    k, v = k[:, :, seen], v[:, :, seen]
    cost = group * queries * max(k.shape[2], dim) + keys * dim
    for b, h in grid_slices(batch, kv_heads, cost, q.device):
        at = (b, query_heads(h, group))
        inputs = q[at].float(), k[b, h].float(), v[b, h].float()
        masks = None if mask is None else mask[at], None if live is None else live[b, h]
        _attend_heads(call, precision, *inputs, *masks, out[at], None if lse is None else lse[at])


def _attend_heads(
    call: SageCall,
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    live: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """Quantise one pass's fp32 heads, then attend in slices of queries."""
    batch, heads, queries, dim = q.shape

    def stacked(x: Tensor) -> Tensor:
        return x.reshape(batch, k.shape[1], -1, x.shape[-1])

    def unstacked(x: Tensor) -> Tensor:
        return x.view(batch, heads, -1, x.shape[-1])

    if live is not None:
        k, v = k.masked_fill(~live, 0), v.masked_fill(~live, 0)
    shift = q.new_zeros(batch, heads, queries)
    visibility, keys = call.visibility, k.shape[2]
    some_keys_hidden = visibility != ALL_KEYS or mask is not None
    if precision != "full":
        balanced = balance(
            stacked(q), k, v, live, call.scale, precision, smooth=call.smooth_k, sinks=True
        )
        shift = unstacked(stacked(q) @ balanced.centre.mT)[..., 0] * call.scale
        q, k = unstacked(balanced.queries(stacked(q))), balanced.keys(k)
    if rounding := value_range(v, live, precision):
        v, v_scales = rounding.values(v, by_key=some_keys_hidden)

    for rows in slices(queries, batch * heads * max(k.shape[2], dim), q.device, least=16):
        seen = visibility.key_range(rows, keys)
        if seen.start >= seen.stop:  # these rows see no key, so any hidden one will do
            seen = slice(0, 1)
        logits = unstacked(stacked(q[:, :, rows] * call.scale) @ k[:, :, seen].mT)
        if mask is not None and mask.dtype == torch.bool:
            logits.masked_fill_(~mask[:, :, rows, seen], -torch.inf)
        elif mask is not None:
            logits += mask[:, :, rows, seen]
        if visibility != ALL_KEYS:
            indices = (torch.arange(x.start, x.stop, device=q.device) for x in (rows, seen))
            logits.masked_fill_(visibility.hidden(*indices), -torch.inf)
        weights = stacked(logits.softmax(-1))
        if rounding:
            weights = rounding.weights(weights, v_scales[:, :, seen].mT)
            result = unstacked(rounding.restored(weights @ v[:, :, seen]))
        else:
            result = unstacked(weights @ v[:, :, seen])
        if mask is not None or visibility not in (ALL_KEYS, CAUSAL):  # a row may see no key
            result.masked_fill_(logits.amax(-1, keepdim=True) == -torch.inf, 0)
        out[:, :, rows] = result
        if lse is not None:
            lse[:, :, rows] = logits.logsumexp(-1) + shift[:, :, rows]
