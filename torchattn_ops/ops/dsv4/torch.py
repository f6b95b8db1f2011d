"""DeepSeek-V4's attention in PyTorch. torch_rows.py reads and writes the quantised pools."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.chunks import grid_slices, slices
from torchattn_ops.common.writes import add_to_rows
from torchattn_ops.core.spec import Result
from torchattn_ops.ops.dsv4.pages import is_fp8, slot_count
from torchattn_ops.ops.dsv4.spec import Dsv4Call
from torchattn_ops.ops.dsv4.torch_rows import read_rows

_Queries = tuple[slice, slice]  # a slice of the batch, and one of its queries
_TILE = 64  # the columns of a ragged list that are attended to together
_LOWEST = -3e38


class _List(NamedTuple):
    """A pool, and every query's slots in it."""

    pool: Tensor
    fp8_format: str
    slots: Tensor
    counts: Tensor | None
    indptr: Tensor | None


class _Softmax(NamedTuple):
    """Some queries' attention over a part of their columns, before it is normalised."""

    peak: Tensor  # [..., h, 1], the highest logit
    row_sum: Tensor  # [..., h, 1], of exp(logit - peak)
    sums: Tensor  # [..., h, d], of those weights times the rows


def _lists(call: Dsv4Call) -> tuple[_List, _List]:
    slots, first = call.cmp_columns()
    counts = call.window_counts
    if call.cmp_idxs is None and call.cmp_counts is not None:
        # In one list, a negative count reaches back into the window.
        left = call.n_window + call.cmp_counts.long().clamp(max=0)
        counts = left if counts is None else torch.minimum(left, counts)
    window = call.topk_idxs[..., : call.n_window]
    return (
        _List(call.window_pool, call.window_format, window, counts, call.window_indptr),
        _List(call.cmp_pool, call.cmp_format, slots[..., first:], call.cmp_counts, call.cmp_indptr),
    )


def _attend(call: Dsv4Call, q: Tensor, of: _List, slots: Tensor, wanted: Tensor) -> _Softmax:
    """Attend from q [..., h, d] to the rows at `slots` [..., columns] that are wanted and exist."""
    pool, slots = of.pool, slots.long()
    live = wanted & (slots >= 0) & (slots < slot_count(pool))
    slots = slots * live
    if is_fp8(pool):
        rows = read_rows(pool, slots, of.fp8_format, call.interleaved)
    else:
        rows = pool[slots if pool.ndim == 2 else (slots // pool.shape[1], slots % pool.shape[1])]
    rows = rows.float().masked_fill_(~live[..., None], 0)
    logits = (q.float() * call.softmax_scale) @ rows.mT
    peak = logits.masked_fill_(~live[..., None, :], -torch.inf).amax(-1, True).clamp_(min=_LOWEST)
    weights = logits.sub_(peak).exp_()
    return _Softmax(peak, weights.sum(-1, True), weights @ rows)


def _attend_dense(call: Dsv4Call, of: _List, at: _Queries) -> _Softmax:
    width = of.slots.shape[2]
    counts = width if of.counts is None else of.counts[at][..., None]
    wanted = torch.arange(width, device=call.device) < counts
    return _attend(call, call.q[at], of, of.slots[at], wanted)


def _empty_softmax(q: Tensor) -> _Softmax:
    row_sum = q.new_zeros(*q.shape[:-1], 1, dtype=torch.float32)
    return _Softmax(row_sum + _LOWEST, row_sum, q.new_zeros(q.shape, dtype=torch.float32))


def _attend_ragged(call: Dsv4Call, of: _List, indptr: Tensor) -> _Softmax:
    """Attend for all queries, a tile of one query's columns at a time.

    No query's length is known without waiting for the device, but the number of tiles is bounded.
    """
    q, size = call.q, len(of.slots)
    _, length, heads, dim = q.shape
    offsets = indptr.long().clamp(0, size)
    tiles = (offsets.diff().clamp_(min=0) + _TILE - 1) // _TILE
    past = tiles.cumsum(0)
    count = int(past[-1]) if q.is_cpu else size // _TILE + len(tiles)
    result = _empty_softmax(q)
    peak, row_sum, sums = (x.flatten(0, 1) for x in result)
    for some in slices(count, max(_TILE, heads) * max(dim, heads), q.device):
        tile = torch.arange(some.start, some.stop, device=q.device)
        query = torch.searchsorted(past, tile, right=True).clamp_(max=len(tiles) - 1)
        first = offsets[query] + (tile - past[query] + tiles[query]) * _TILE
        columns = first[:, None] + torch.arange(_TILE, device=q.device)
        slots, wanted = of.slots[columns.clamp(max=size - 1)], columns < offsets[query + 1, None]
        part = _attend(call, q[query // length, query % length], of, slots, wanted)
        before = peak[query]
        peak.scatter_reduce_(0, query[:, None, None].expand_as(before), part.peak, "amax")
        old, new = (before - peak[query]).exp_(), (part.peak - peak[query]).exp_()
        for total, term in ((row_sum, part.row_sum), (sums, part.sums)):
            total[query] *= old
            add_to_rows(total, query, term * new)
    return result


def _merge(one: _Softmax, other: _Softmax) -> _Softmax:
    peak = torch.maximum(one.peak, other.peak)
    x, y = (one.peak - peak).exp_(), (other.peak - peak).exp_()
    return _Softmax(peak, one.row_sum * x + other.row_sum * y, one.sums * x + other.sums * y)


def sparse_dsv4(call: Dsv4Call) -> Result:
    out, statistics = call.new_output(), call.new_statistics()
    batch, queries, heads, dim = out.shape
    sink = call.attn_sink
    sink = (out.new_full([heads], -torch.inf) if sink is None else sink).float()[:, None]
    lists = [of for of in _lists(call) if of.pool.numel() and of.slots.numel()]
    ragged = [_attend_ragged(call, of, of.indptr) for of in lists if of.indptr is not None]
    for at in grid_slices(batch, queries, max(call.columns(), heads) * max(dim, heads), out.device):
        parts = [_attend_dense(call, of, at) for of in lists if of.indptr is None]
        parts += [_Softmax(*(x[at] for x in part)) for part in ragged]
        peak, row_sum, sums = functools.reduce(_merge, parts or [_empty_softmax(out[at])])
        is_empty = row_sum == 0
        if "lse" in statistics:
            lse = (peak + row_sum.log()).masked_fill_(is_empty, call.empty_lse())
            statistics["lse"][at] = lse[..., 0]
        if "peak" in statistics:
            statistics["peak"][at] = peak.masked_fill(is_empty, -torch.inf)[..., 0]
        out[at] = sums / (row_sum + (sink - peak).exp_()).masked_fill_(is_empty, 1)
    return (out, *statistics.values()) if statistics else out
