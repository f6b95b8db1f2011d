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


def fp8_rows(rows: Tensor, fp8_format: str = "ocp") -> Tensor:
    """The values that finite rows [n, 512] have after `write_fp8_pages` has stored them."""
    dtype = torch.float8_e4m3fn if fp8_format == "ocp" else torch.float8_e4m3fnuz
    groups = rows[:, :448].double().unflatten(1, (7, 64))
    largest = groups.new_tensor(torch.finfo(dtype).max)
    fraction, exponent = (groups.abs().amax(2, keepdim=True) / largest).frexp()
    scales = _power_of_two((exponent - (fraction == 0.5).int()).clamp(min=-116))
    small = (groups / scales).float().to(dtype).double() * scales
    return torch.cat([small.flatten(1), rows[:, 448:].bfloat16().double()], 1)


def pool_rows(pool: Tensor, slots: Tensor, fp8_format: str = "ocp") -> Tensor:
    """Read a floating or FP8 pool's rows at `slots`, skipping slots that are out of range."""
    pages = pool if pool.ndim == 3 else pool[:, None]
    size = pages.shape[1]
    slots = slots[(slots >= 0) & (slots < len(pages) * size)].long()
    page, row = slots // max(size, 1), slots % max(size, 1)
    if pool.dtype != torch.uint8:
        return pages[page, row].double()

    def read(first: Tensor, count: int) -> Tensor:
        at = first[:, None] + torch.arange(count, device=pool.device)
        return pages[page[:, None], at // 584, at % 584]

    scales = _power_of_two(read(size * 576 + row * 8, 7).long() - 127)
    small = _e4m3(read(row * 576, 448), fp8_format) * scales.repeat_interleave(64, 1)
    large = read(row * 576 + 448, 128).flatten().view(torch.bfloat16).view(-1, 64)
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
    *,
    fp8_format: str = "ocp",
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

    for at in itertools.product(range(q.shape[0]), range(q.shape[1])):
        if cmp_idxs is None:
            slots = first(topk_idxs[at], cmp_counts, n_window)
            window, cmp = slots[:n_window], slots[n_window:]
        else:
            window, cmp = topk_idxs[at], first(cmp_idxs[at], cmp_counts)
        window = pool_rows(window_pool, first(window, window_counts), formats[0])
        rows = torch.cat([window, pool_rows(cmp_pool, cmp, formats[-1])])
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
    *,
    fp8_format: str = "ocp",
) -> Tensor:
    """The output of `sparse_dsv4_with_lse`, without the LSE."""
    tensors = q, window_pool, cmp_pool, attn_sink, topk_idxs
    options = n_window, softmax_scale, cmp_counts, cmp_idxs, window_counts
    return sparse_dsv4_with_lse(*tensors, *options, fp8_format=fp8_format)[0]
