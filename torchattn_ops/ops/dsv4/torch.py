"""DeepSeek-V4's ops in PyTorch: attend to gathered rows, and read and write FP8 pages."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchattn_ops.common.chunks import grid_slices, slices
from torchattn_ops.common.writes import live_sources
from torchattn_ops.core.spec import Result
from torchattn_ops.ops.dsv4.pages import (
    DIM,
    FP8_CHANNELS,
    FP8_FORMATS,
    GROUP,
    LEAST_SCALE_BYTE,
    ROW_BYTES,
    SCALE_BYTES,
    VALUE_BYTES,
    Fp8Format,
    is_fp8,
    slot_count,
)
from torchattn_ops.ops.dsv4.spec import Dsv4Call

_Queries = tuple[slice, slice]  # a slice of the batch, and one of its queries
_GROUPS = FP8_CHANNELS // GROUP  # the scales in a row


def _gather(pool: Tensor, fp8_format: str, slots: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows at `slots` in fp32, and which columns are live: wanted and in range.

    The rows of the other columns are zero.
    """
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
    """Whether each column is below its query's count. Without counts, all are."""
    return columns >= columns[:1] if counts is None else columns < counts[at][..., None]


def _live_rows(call: Dsv4Call, at: _Queries) -> tuple[Tensor, Tensor]:
    """`_gather` these queries' columns from both pools, and join them."""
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
    for at in grid_slices(batch, queries, max(call.columns(), heads) * max(dim, heads), out.device):
        rows, live = _live_rows(call, at)
        logits = (call.q[at].float() * call.softmax_scale) @ rows.mT
        logits.masked_fill_(~live[:, :, None], -torch.inf)
        if "lse" in statistics:
            statistics["lse"][at] = logits.logsumexp(-1).where(live.any(2, True), call.empty_lse())
        if "peak" in statistics:
            statistics["peak"][at] = logits.amax(-1)
        logits = torch.cat([logits, sink.expand(*logits.shape[:3], 1)], -1)
        out[at] = logits.softmax(-1)[..., :-1] @ rows
    return (out, *statistics.values()) if statistics else out


def _values_and_scales(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the two parts of each page, as [pages, page_size, bytes]."""
    count, size, _ = pages.shape
    flat, end = pages.view(count, size * ROW_BYTES), size * VALUE_BYTES
    return flat[:, :end].unflatten(1, (size, -1)), flat[:, end:].unflatten(1, (size, -1))


def _power_of_two(byte: Tensor) -> Tensor:
    """Decode a scale byte: 2^(byte - 127), exactly."""
    return (byte.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def read_rows(pages: Tensor, slots: Tensor, fp8_format: str) -> Tensor:
    """Decode the FP8 rows at `slots`, which must all be in range, to fp32."""
    at = slots // pages.shape[1], slots % pages.shape[1]
    values, scales = (part[at].contiguous() for part in _values_and_scales(pages))
    small = values[..., :FP8_CHANNELS].view(FP8_FORMATS[fp8_format].dtype).float()
    scaled = small.unflatten(-1, (_GROUPS, GROUP)) * _power_of_two(scales[..., :_GROUPS, None])
    return torch.cat([scaled.flatten(-2), values[..., FP8_CHANNELS:].view(torch.bfloat16)], -1)


def _encode(rows: Tensor, form: Fp8Format) -> tuple[Tensor, Tensor]:
    """Return the rows' value bytes and scale bytes. Each scale is the smallest that fits."""
    groups = rows[:, :FP8_CHANNELS].float().unflatten(1, (_GROUPS, GROUP))
    is_finite = groups.isfinite()
    size = groups.abs().masked_fill_(~is_finite, 0).amax(2)
    fraction, exponent = math.frexp(form.largest)
    rounds_up = 2**23 - 1 - int((2 * fraction - 1) * 2**23)  # past the largest value's mantissa
    byte = ((size.view(torch.int32) + rounds_up >> 23) - (exponent - 1)).clamp_(LEAST_SCALE_BYTE)
    small = (groups / _power_of_two(byte)[..., None]).masked_fill_(~is_finite, torch.nan)
    parts = small.flatten(1).to(form.dtype), rows[:, FP8_CHANNELS:].bfloat16().contiguous()
    scales = torch.nn.functional.pad(byte, (0, SCALE_BYTES - _GROUPS)).to(torch.uint8)
    return torch.cat([part.view(torch.uint8) for part in parts], 1), scales


def write_rows(pages: Tensor, rows: Tensor, slots: Tensor, fp8_format: str) -> None:
    """Do what `write_fp8_pages` does, without its checks, routing and call count."""
    all_rows, all_slots = rows.detach().reshape(-1, DIM), slots.reshape(-1)
    for some in slices(len(all_slots), DIM, pages.device):
        slots = all_slots[some].long()
        live = (slots >= 0) & (slots < slot_count(pages))
        source = live_sources(live)
        slots, live = (slots * live)[source], live[source, None]
        at = slots // pages.shape[1], slots % pages.shape[1]
        encoded = _encode(all_rows[some][source], FP8_FORMATS[fp8_format])
        for part, new in zip(_values_and_scales(pages), encoded, strict=True):
            part[at] = torch.where(live, new, part[0, 0])
