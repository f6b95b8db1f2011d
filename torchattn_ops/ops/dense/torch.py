"""Sage in PyTorch, and its backward: a few heads and a few query rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.backward.torch import (
    partial_softmax_backward,
    sink_share,
    softmax_backward,
)
from torchattn_ops.common.chunks import grid_slices, query_heads, slices
from torchattn_ops.common.masks import live_keys
from torchattn_ops.common.quantise.torch import balance, value_range
from torchattn_ops.common.sequences import sequence_rows
from torchattn_ops.common.visibility import ALL_KEYS, CAUSAL
from torchattn_ops.core.spec import Result
from torchattn_ops.ops.dense.spec import SageBackwardCall, SageCall

_Index = tuple[slice, slice, slice]  # batch, heads and tokens


class _Pass(NamedTuple):
    """A few heads of one sequence, as fp32 [B, heads, T, D]. Dead keys and values are zero."""

    of_q: _Index  # where the queries are in the call's tensors
    of_k: _Index
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    live: Tensor | None  # [B, KV heads, Tk, 1]: the keys that some query sees

    def stacked(self, x: Tensor) -> Tensor:
        """Stack each GQA group's rows: [B, H, T, n] to [B, KV heads, group * T, n]."""
        return x.reshape(*self.k.shape[:2], -1, x.shape[-1])

    def unstacked(self, x: Tensor) -> Tensor:
        return x.view(*self.q.shape[:2], -1, x.shape[-1])

    def row_slices(self, call: SageCall) -> Iterator[tuple[slice, slice]]:
        """Yield slices of the queries, each with the keys that they see."""
        batch, heads, queries, dim = self.q.shape
        band = call.visibility.band(queries, self.k.shape[2])
        for rows in slices(queries, batch * heads * max(band.keys, dim), self.q.device, least=16):
            seen = band.key_range(rows)
            # If these rows see no key, any hidden one will do.
            yield rows, seen if seen.start < seen.stop else slice(0, 1)

    def masked_(self, call: SageCall, logits: Tensor, rows: slice, seen: slice) -> Tensor:
        if self.mask is not None and self.mask.dtype == torch.bool:
            logits.masked_fill_(~self.mask[:, :, rows, seen], -torch.inf)
        elif self.mask is not None:
            logits += self.mask[:, :, rows, seen]
        if call.visibility != ALL_KEYS:
            band = call.visibility.band(self.q.shape[2], self.k.shape[2])
            indices = (torch.arange(x.start, x.stop, device=logits.device) for x in (rows, seen))
            logits.masked_fill_(band.hidden(*indices), -torch.inf)
        return logits


def _passes(call: SageCall) -> Iterator[_Pass]:
    """Split a call into passes. They leave out the sequences that lack queries or keys."""
    q, k, v = map(call.heads_first, (call.q, call.k, call.v))
    (batch, heads, queries, dim), (kv_heads, keys) = q.shape, k.shape[1:3]
    group, of_q, of_k = heads // kv_heads, [slice(0, queries)], [slice(0, keys)]
    if call.cu_seqlens is not None:
        of_q = sequence_rows("cu_seqlens_q", call.cu_seqlens[0], queries)
        of_k = sequence_rows("cu_seqlens_k", call.cu_seqlens[1], keys)
    if call.attn_mask is not None:
        masks = call.attn_mask.expand(batch, heads, queries, keys)
        lives = live_keys(call.attn_mask, batch, kv_heads, queries, keys, call.visibility)
    for rows, given in zip(of_q, of_k, strict=True):
        count = rows.stop - rows.start
        read = call.visibility.key_end(count, given.stop - given.start)
        if not (count and read):
            continue
        cost = group * count * max(read, dim) + read * dim
        for b, h in grid_slices(batch, kv_heads, cost, q.device):
            at_q = b, query_heads(h, group), rows
            at_k = b, h, slice(given.start, given.start + read)
            own_k, own_v, mask, live = k[at_k].float(), v[at_k].float(), None, None
            if call.attn_mask is not None:
                mask, live = masks[at_q], lives[at_k][..., None]
                own_k, own_v = own_k.masked_fill(~live, 0), own_v.masked_fill(~live, 0)
            yield _Pass(at_q, at_k, q[at_q].float(), own_k, own_v, mask, live)


def scale_by_sink(out: Tensor, lse: Tensor, sink: Tensor) -> None:
    """Scale each row of `out`, [B, H, T, D], by the share of its weight that the sink leaves."""
    out.mul_(sink_share(lse, sink[:, None])[..., None])


def sage(call: SageCall, precision: str) -> Result:
    """Compute one of the Sage ops at a resolved precision."""
    result = call.new_output() if call.cu_seqlens is None else call.new_output().zero_()
    out, needs_lse = call.heads_first(result), call.with_lse or call.attn_sink is not None
    lse = call.new_lse().fill_(-torch.inf) if needs_lse else None
    for part in _passes(call):
        own_lse = None if lse is None else call.batched(lse)[part.of_q]
        _attend(call, precision, part, out[part.of_q], own_lse)
    if lse is not None and call.attn_sink is not None:
        scale_by_sink(out, lse, call.attn_sink)
    return (result, lse) if lse is not None and call.with_lse else result


def _attend(call: SageCall, precision: str, part: _Pass, out: Tensor, lse: Tensor | None) -> None:
    """Quantise one pass's heads, then attend in slices of queries."""
    q, k, v, mask, live = part[2:]
    stacked, unstacked = part.stacked, part.unstacked
    shift = q.new_zeros(*q.shape[:3], 1)  # what centring K takes from each row's logits
    if precision != "full":
        balanced = balance(
            stacked(q), k, v, live, call.scale, precision, smooth=call.smooth_k, sinks=True
        )
        shift = unstacked(stacked(q) @ balanced.centre.mT) * call.scale
        q, k = unstacked(balanced.queries(stacked(q))), balanced.keys(k)
    if rounding := value_range(v, live, precision):
        v, v_scales = rounding.values(v, by_key=call.visibility != ALL_KEYS or mask is not None)

    for rows, seen in part.row_slices(call):
        logits = unstacked(stacked(q[:, :, rows] * call.scale) @ k[:, :, seen].mT)
        taken: Tensor | float = shift[:, :, rows]
        if call.softcap is not None:  # unlike softmax, a cap minds a shift
            logits, taken = logits.add_(taken).div_(call.softcap).tanh_().mul_(call.softcap), 0.0
        weights = stacked(part.masked_(call, logits, rows, seen).softmax(-1))
        if rounding:
            weights = rounding.weights(weights, v_scales[:, :, seen].mT)
            result = unstacked(rounding.restored(weights @ v[:, :, seen]))
        else:
            result = unstacked(weights @ v[:, :, seen])
        if mask is not None or call.visibility not in (ALL_KEYS, CAUSAL):  # a row may see no key
            result.masked_fill_(logits.amax(-1, keepdim=True) == -torch.inf, 0)
        out[:, :, rows] = result
        if lse is not None:
            lse[:, :, rows, None] = logits.logsumexp(-1, keepdim=True) + taken


def _through_softmax(
    call: SageBackwardCall, part: _Pass, rows: slice, logits: Tensor, grad_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`softmax_backward` for some rows of a pass."""

    def own(x: Tensor) -> Tensor:
        return x[part.of_q][:, :, rows].float()

    grad_lse = None if call.grad_lse is None else own(call.batched(call.grad_lse))[..., None]
    if call.lse is None or call.out is None:
        sink = None if call.attn_sink is None else call.attn_sink[part.of_q[1], None, None]
        return softmax_backward(logits, grad_weights, grad_lse, sink)
    grad_out, out = (own(call.heads_first(x)) for x in (call.grad_out, call.out))
    delta = (grad_out * out).sum(-1, keepdim=True) - (0 if grad_lse is None else grad_lse)
    lse = own(call.batched(call.lse))[..., None]
    return *partial_softmax_backward(logits, grad_weights, lse, delta), None


def sage_backward(call: SageBackwardCall) -> Result:
    """Compute the gradients of exact attention for q, k, v and `attn_sink`."""
    result = call.empty_result()
    grad_q, grad_k, grad_v, grad_out = map(call.heads_first, (*result[:3], call.grad_out))
    grad_sink = call.q.new_zeros(grad_q.shape[1], dtype=torch.float32)
    for part in _passes(call):
        q, k, v = part[2:5]
        stacked, unstacked, heads = part.stacked, part.unstacked, part.of_q[1]
        for_k, for_v = torch.zeros_like(k), torch.zeros_like(v)
        for rows, seen in part.row_slices(call):
            scaled = stacked(q[:, :, rows] * call.scale)
            grads = stacked(grad_out[part.of_q][:, :, rows].float())
            logits = unstacked(scaled @ k[:, :, seen].mT)
            if call.softcap is not None:
                tanh = (logits / call.softcap).tanh_()
                logits = tanh * call.softcap
            logits = part.masked_(call, logits, rows, seen)
            weights, for_logits, for_sink = _through_softmax(
                call, part, rows, logits, unstacked(grads @ v[:, :, seen].mT)
            )
            if call.softcap is not None:
                for_logits *= 1 - tanh.square()
            for_q = unstacked(stacked(for_logits) @ k[:, :, seen])
            grad_q[part.of_q][:, :, rows] = for_q * call.scale
            for_k[:, :, seen] += stacked(for_logits).mT @ scaled
            for_v[:, :, seen] += stacked(weights).mT @ grads
            if for_sink is not None:
                grad_sink[heads] += for_sink.sum((0, 2, 3))
        grad_k[part.of_k], grad_v[part.of_k] = for_k, for_v
    if call.attn_sink is not None:
        result[3].copy_(grad_sink)
    return result
