"""The float64 definition of DeepSeek-V4's sparse attention and of its FP8 pages."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from torchattn_ops.ops.dense.reference import softmax


def _power_of_two(exponent: Tensor) -> Tensor:
    """Build 2^exponent from its float64 bits, because `2 ** exponent` is inexact on a GPU."""
    return (exponent.long() + 1023 << 52).view(torch.float64)


def _e4m3(byte: Tensor, fp8_format: str) -> Tensor:
    exponent, mantissa = (byte >> 3 & 15).double(), (byte & 7).double()
    bias, is_nan = (7, byte & 127 == 127) if fp8_format == "ocp" else (8, byte == 128)
    size = (mantissa / 8 + (exponent > 0)) * _power_of_two(exponent.clamp(min=1) - bias)
    return torch.where(byte >= 128, -size, size).masked_fill(is_nan, torch.nan)


def _e2m1(nibble: Tensor) -> Tensor:
    exponent = nibble >> 1 & 3
    size = ((nibble & 1) / 2 + (exponent > 0)) * _power_of_two(exponent.clamp(min=1) - 1)
    return torch.where(nibble >= 8, -size, size)


def _fp4_rows(rows: Tensor) -> Tensor:
    groups = rows.double().unflatten(1, (32, 16))
    scales = groups.abs().amax(2, keepdim=True).float() * (1 / 6)
    scales = scales.clamp(2**-9, 448).to(torch.float8_e4m3fn).double()
    small = (groups / scales).clamp(-6, 6)
    step = _power_of_two(small.frexp().exponent.clamp(min=1) - 2)
    return ((small / step).round() * step * scales).flatten(1)


def fp8_rows(rows: Tensor, fp8_format: str = "ocp", row_bytes: int = 584) -> Tensor:
    """The values that finite rows [n, 512] have after `write_fp8_pages` has stored them."""
    if row_bytes == 288:
        return _fp4_rows(rows)
    channels, group, least = {584: (448, 64, -116), 528: (512, 32, -22)}[row_bytes]
    dtype = torch.float8_e4m3fn if fp8_format == "ocp" else torch.float8_e4m3fnuz
    groups = rows[:, :channels].double().unflatten(1, (-1, group))
    largest = groups.new_tensor(torch.finfo(dtype).max)
    fraction, exponent = (groups.abs().amax(2, keepdim=True) / largest).frexp()
    scales = _power_of_two((exponent - (fraction == 0.5).int()).clamp(min=least))
    small = (groups / scales).float().to(dtype).double() * scales
    return torch.cat([small.flatten(1), rows[:, channels:].bfloat16().double()], 1)


def pool_rows(
    pool: Tensor, slots: Tensor, fp8_format: str = "ocp", interleaved: bool = True
) -> Tensor:
    """Read a floating or quantised pool's rows at `slots`, skipping slots that are out of range."""
    pages = pool if pool.ndim == 3 else pool[:, None]
    _, size, width = pages.shape
    slots = slots[(slots >= 0) & (slots < len(pages) * size)].long()
    page, row = slots // max(size, 1), slots % max(size, 1)
    if pool.dtype != torch.uint8:
        return pages[page, row].double()

    def read(first: Tensor, count: int) -> Tensor:
        at = first[:, None] + torch.arange(count, device=pool.device)
        return pages[page[:, None], at // width, at % width]

    split = {584: 576, 528: 512, 288: 256}[width]
    starts = row * split, size * split + row * (width - split)
    if interleaved and width != 584:
        starts = row * width, row * width + split
    values, scales = read(starts[0], split), read(starts[1], width - split)
    if width == 288:
        small = _e2m1(torch.stack([values & 15, values >> 4], 2).flatten(1))
        return small * _e4m3(scales, "ocp").repeat_interleave(16, 1)
    powers = _power_of_two(scales.long() - 127)
    if width == 528:
        return _e4m3(values, fp8_format) * powers.repeat_interleave(32, 1)
    small = _e4m3(values[:, :448], fp8_format) * powers[:, :7].repeat_interleave(64, 1)
    large = values[:, 448:].flatten().view(torch.bfloat16).view(-1, 64)
    return torch.cat([small, large.double()], 1)


def sparse_dsv4_with_lse(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    cmp_idxs: Tensor | None = None,
    window_counts: Tensor | None = None,
    window_indptr: Tensor | None = None,
    cmp_indptr: Tensor | None = None,
    *,
    fp8_format: str = "ocp",
    interleaved: bool = True,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V4 sparse attention, one query at a time."""
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    out = torch.zeros_like(q, dtype=torch.float64)
    lse, formats = out.new_zeros(q.shape[:3]), fp8_format.split(",")
    sink = out.new_full(q.shape[2:3], -torch.inf) if attn_sink is None else attn_sink.double()

    def first(slots: Tensor, counts: Tensor | None, more: int = 0) -> Tensor:
        if counts is None:
            return slots
        return slots[: max(0, min(len(slots), more + int(counts[at])))]

    def of_query(slots: Tensor, indptr: Tensor | None) -> Tensor:
        if indptr is None:
            return slots[at]
        query = at[0] * q.shape[1] + at[1]
        start, end = indptr[query : query + 2].clamp(0, len(slots)).tolist()
        return slots[start:end]

    for at in itertools.product(range(q.shape[0]), range(q.shape[1])):
        if cmp_idxs is None:
            slots = first(of_query(topk_idxs, window_indptr), cmp_counts, n_window)
            window, cmp = slots[:n_window], slots[n_window:]
        else:
            window = of_query(topk_idxs, window_indptr)
            cmp = first(of_query(cmp_idxs, cmp_indptr), cmp_counts)
        window = pool_rows(window_pool, first(window, window_counts), formats[0], interleaved)
        rows = torch.cat([window, pool_rows(cmp_pool, cmp, formats[-1], interleaved)])
        logits = q[at].double() @ rows.T * scale
        lse[at] = logits.logsumexp(1)
        out[at] = softmax(torch.cat([logits, sink[:, None]], 1))[:, :-1] @ rows
    return out, lse


def sparse_dsv4(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    cmp_idxs: Tensor | None = None,
    window_counts: Tensor | None = None,
    window_indptr: Tensor | None = None,
    cmp_indptr: Tensor | None = None,
    *,
    fp8_format: str = "ocp",
    interleaved: bool = True,
) -> Tensor:
    """The output of `sparse_dsv4_with_lse`, without the LSE."""
    given = q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale
    return sparse_dsv4_with_lse(
        *given,
        cmp_counts=cmp_counts,
        cmp_idxs=cmp_idxs,
        window_counts=window_counts,
        window_indptr=window_indptr,
        cmp_indptr=cmp_indptr,
        fp8_format=fp8_format,
        interleaved=interleaved,
    )[0]
