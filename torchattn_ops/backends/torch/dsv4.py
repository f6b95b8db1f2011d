"""DeepSeek-V4 sparse attention in PyTorch: gather and attend, a few queries at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from ...calls import Dsv4Call, Result
from ...pages import DIM, is_fp8, slot_count
from .chunks import grid_spans
from .pages import read_rows

_Queries = tuple[slice, slice]


def _gather(pool: Tensor, fp8_format: str, slots: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The pool's rows in fp32, zero where a column is dead, and which columns are live."""
    live = wanted & (slots >= 0) & (slots < slot_count(pool))
    if pool.numel() == 0 or slots.numel() == 0:
        dim = DIM if is_fp8(pool) else pool.shape[-1]
        return slots.new_zeros(*slots.shape, dim, dtype=torch.float32), live
    slots = slots * live
    if is_fp8(pool):
        rows = read_rows(pool, slots, fp8_format)
    else:
        rows = pool[slots if pool.ndim == 2 else (slots // pool.shape[1], slots % pool.shape[1])]
    return rows.float().masked_fill_(~live[..., None], 0), live


def _below(counts: Tensor | None, at: _Queries, columns: Tensor) -> Tensor:
    return columns >= columns[:1] if counts is None else columns < counts[at][..., None]


def _live_rows(call: Dsv4Call, at: _Queries) -> tuple[Tensor, Tensor]:
    """As `_gather`, for the columns of both pools."""
    slots, first = call.cmp_columns()
    window_slots, cmp_slots = call.topk_idxs[at][..., : call.n_window], slots[at][..., first:]
    in_window, in_cmp = (
        torch.arange(x.shape[2], device=x.device) for x in (window_slots, cmp_slots)
    )
    wanted = _below(call.window_counts, at, in_window)
    if call.cmp_idxs is None:  # in one list, a negative count reaches back into the window
        wanted = wanted & _below(call.cmp_counts, at, in_window - call.n_window)
    window = _gather(call.window_pool, call.window_format, window_slots.long(), wanted)
    wanted = _below(call.cmp_counts, at, in_cmp)
    cmp = _gather(call.cmp_pool, call.cmp_format, cmp_slots.long(), wanted)
    return torch.cat([window[0], cmp[0]], 2), torch.cat([window[1], cmp[1]], 2)


def sparse_dsv4(call: Dsv4Call) -> Result:
    out, statistics = call.new_output(), call.new_statistics()
    batch, queries, heads, dim = out.shape
    sink = call.attn_sink
    sink = out.new_full([heads], -torch.inf) if sink is None else sink
    sink = sink.float().clamp(-3e38, 3e38)[:, None]
    for at in grid_spans(batch, queries, max(call.columns(), heads) * max(dim, heads), out.device):
        rows, live = _live_rows(call, at)
        logits = (call.q[at].float() * call.scale) @ rows.mT
        logits.masked_fill_(~live[:, :, None], -torch.inf)
        if "lse" in statistics:
            statistics["lse"][at] = logits.logsumexp(-1).where(live.any(2, True), call.empty_lse())
        if "peak" in statistics:
            statistics["peak"][at] = logits.amax(-1)
        logits = torch.cat([logits, sink.expand(*logits.shape[:3], 1)], -1)
        out[at] = logits.softmax(-1)[..., :-1] @ rows
    return (out, *statistics.values()) if statistics else out
