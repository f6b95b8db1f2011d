"""Paged attention and appending in PyTorch, a few sequences, queries and keys at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.common.backward.torch import sink_share
from torchattn_ops.common.chunks import grid_slices, slices
from torchattn_ops.common.sequences import clear_results, sequence_rows
from torchattn_ops.common.writes import live_sources
from torchattn_ops.core.spec import Result
from torchattn_ops.ops.paged.spec import AppendCall, CacheCall, PagedCall

_LEAST_KEYS = 256  # in one step of the online softmax


def _arange(some: slice, like: Tensor) -> Tensor:
    return torch.arange(some.start, some.stop, device=like.device)


def _locate(
    call: CacheCall, cache: Tensor, sequences: slice, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the page and row of positions [sequences, n], and which have a place in the cache.

    The others get page 0 and row 0.
    """
    pages, page_size = cache.shape[:2]
    live = (positions >= 0) & (positions < call.capacity(cache))
    if call.block_table is None:
        page = _arange(sequences, cache)[:, None]
    else:
        page = call.block_table[sequences].gather(1, positions * live // page_size).long()
        live &= (page >= 0) & (page < pages)
    return page * live, positions % page_size * live, live


def paged_attention(call: PagedCall) -> Result:
    """Compute `paged_attention` or `paged_attention_with_lse`."""
    out, lse = call.new_results()
    if call.cu_seqlens_q is None:
        cost = call.q.shape[2] * call.head_dim() * _LEAST_KEYS
        for some in slices(len(out), cost, out.device):
            _attend(call, some, call.q[some], out[some], lse[some])
    else:
        clear_results(out, lse)
        for at, rows in enumerate(sequence_rows("cu_seqlens_q", call.cu_seqlens_q, len(out))):
            _attend(call, slice(at, at + 1), *(x[None, rows] for x in (call.q, out, lse)))
    return (out, lse) if call.with_lse else out


def _attend(call: PagedCall, sequences: slice, q: Tensor, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse` for some sequences, whose queries are [sequences, Tq, H, D]."""
    (count, queries, heads, _), (left, right, _) = q.shape, call.visibility
    kv_heads, capacity = call.k_cache.shape[2], call.capacity(call.k_cache)
    end = call.cache_lengths[sequences, None].clamp(0, capacity).long()
    start = (
        0 if call.cache_starts is None else call.cache_starts[sequences, None].clamp(0, capacity)
    )
    for rows in slices(queries, count * heads * max(call.head_dim(), _LEAST_KEYS), q.device):
        position = end - queries + _arange(rows, q)
        lowest = (position - (capacity if left is None else left)).clamp(min=start)
        highest = (position + (queries if right is None else right)).minimum(end - 1)
        scaled = (q[:, rows].float() * call.scale).unflatten(2, (kv_heads, -1))
        row_max = scaled.new_full(scaled.shape[:-1], torch.finfo(torch.float32).min)
        row_sum = torch.zeros_like(row_max)
        acc = scaled.new_zeros(*row_max.shape, out.shape[3])
        # Only on the CPU can the lengths be read without a wait.
        first, last = (int(lowest.min()), int(highest.max())) if q.is_cpu else (0, capacity - 1)
        cost = max(row_max.numel(), count * kv_heads * call.head_dim())
        for keys in slices(last + 1 - first, cost, q.device):
            at = (first + _arange(keys, q)).expand(count, -1)
            page, row, live = _locate(call, call.k_cache, sequences, at)
            visible = (at[:, None] >= lowest[..., None]) & (at[:, None] <= highest[..., None])
            visible &= live[:, None]
            place = page[:, None], row[:, None], _arange(slice(0, kv_heads), q)[:, None]
            k, v = call.k_cache[place].float(), call.v_cache[place].float()
            v.masked_fill_(~visible.any(1)[:, None, :, None], 0)  # it may be NaN
            logits = torch.einsum("bqhgd,bhkd->bqhgk", scaled, k)
            if call.softcap is not None:
                logits = logits.div_(call.softcap).tanh_().mul_(call.softcap)
            logits.masked_fill_(~visible[:, :, None, None], -torch.inf)
            before, row_max = row_max, row_max.maximum(logits.amax(-1))
            weights, rescale = logits.sub_(row_max[..., None]).exp_(), (before - row_max).exp_()
            row_sum = row_sum * rescale + weights.sum(-1)
            acc = acc * rescale[..., None] + torch.einsum("bqhgk,bhkd->bqhgd", weights, v)
        lse[:, rows] = (row_sum.log() + row_max).flatten(2)
        result = (acc / row_sum.clamp(min=1)[..., None]).flatten(2, 3)
        if call.attn_sink is not None:
            result *= sink_share(lse[:, rows], call.attn_sink)[..., None]
        out[:, rows] = result


def append_to_cache(call: AppendCall) -> None:
    cache, (count, tokens, heads, dim) = call.cache, call.rows.shape
    lengths = call.cache_lengths.long().clamp(-tokens, call.capacity(cache))
    for sequences, some in grid_slices(count, tokens, heads * dim, cache.device):
        located = _locate(call, cache, sequences, lengths[sequences, None] + _arange(some, cache))
        source = live_sources(located[2].flatten())
        page, row, live = (x.flatten()[source] for x in located)
        new = call.rows.detach()[sequences, some].flatten(0, 1)[source]
        cache[page, row] = torch.where(live[:, None, None], new, cache[0, 0])
