"""Read and write the rows of a quantised pool in PyTorch. pages.py has the formats."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from torchattn_ops.common.chunks import slices
from torchattn_ops.common.writes import live_sources
from torchattn_ops.ops.dsv4.pages import (
    DIM,
    E2M1_SIZES,
    FP8_FORMATS,
    ROW_FORMATS,
    Fp8Format,
    RowFormat,
    is_interleaved,
    slot_count,
)


def _values_and_scales(pool: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the two parts of each row, as [pages, page_size, bytes]."""
    pages = pool if pool.ndim == 3 else pool[:, None]
    count, size, width = pages.shape
    end = ROW_FORMATS[width].value_bytes
    if is_interleaved(pool, interleaved):
        return pages[..., :end], pages[..., end:]
    flat, end = pages.view(count, size * width), size * end
    return flat[:, :end].unflatten(1, (size, -1)), flat[:, end:].unflatten(1, (size, -1))


def _power_of_two(byte: Tensor) -> Tensor:
    """Decode an e8m0 byte: 2^(byte - 127), exactly."""
    return (byte.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def from_e2m1(pairs: Tensor) -> Tensor:
    """Decode each half of a byte as the middle bits of an fp16, which is the value times 2^-14."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).short()
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.half).float() * 2.0**14


def read_rows(pages: Tensor, slots: Tensor, fp8_format: str, interleaved: bool = True) -> Tensor:
    """Decode the rows at `slots`, which must all be in range, to fp32."""
    form, e4m3 = ROW_FORMATS[pages.shape[-1]], FP8_FORMATS[fp8_format].dtype
    parts = _values_and_scales(pages, interleaved)
    at = slots // parts[0].shape[1], slots % parts[0].shape[1]
    values, scales = (part[at].contiguous() for part in parts)
    end, scales = form.channels * form.bits // 8, scales[..., : form.channels // form.group, None]
    small = values[..., :end].view(e4m3).float() if form.bits == 8 else from_e2m1(values)
    scales = _power_of_two(scales) if form.scale == "e8m0" else scales.view(e4m3).float()
    scaled = (small.unflatten(-1, (-1, form.group)) * scales).flatten(-2)
    if form.channels == DIM:
        return scaled
    return torch.cat([scaled, values[..., end:].view(torch.bfloat16)], -1)


def _to_e4m3(groups: Tensor, least_scale: int, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
    """Return the groups' bytes, and their e8m0 scales, each the smallest that fits."""
    is_finite = groups.isfinite()
    size = groups.abs().masked_fill_(~is_finite, 0).amax(2)
    fraction, exponent = math.frexp(fp8.largest)
    rounds_up = 2**23 - 1 - int((2 * fraction - 1) * 2**23)  # past the largest value's mantissa
    byte = ((size.view(torch.int32) + rounds_up >> 23) - (exponent - 1)).clamp_(least_scale)
    small = (groups / _power_of_two(byte)[..., None]).masked_fill_(~is_finite, torch.nan)
    return small.flatten(1).to(fp8.dtype).view(torch.uint8), byte.to(torch.uint8)


def _to_e2m1(groups: Tensor, least_scale: int, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
    """Return the groups' bytes, and their e4m3 scales. e2m1 has no NaN, so the scale has it."""
    sizes, is_finite = groups.abs(), groups.isfinite().all(2, keepdim=True)
    scales = (sizes.amax(2, keepdim=True) * (1 / E2M1_SIZES[-1])).clamp_(max=fp8.largest)
    byte = scales.to(fp8.dtype).view(torch.uint8).clamp_(least_scale).masked_fill_(~is_finite, 0x7F)
    scales = byte.view(fp8.dtype).float()
    codes = (groups.signbit() & is_finite).to(torch.uint8) << 3
    for code, (below, above) in enumerate(itertools.pairwise(E2M1_SIZES)):
        middle = scales * ((below + above) / 2)
        codes += sizes >= middle if code % 2 else sizes > middle  # a tie goes to the even code
    return (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1), byte.flatten(1)


def _encode(rows: Tensor, form: RowFormat, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
    """Return the rows' value bytes and scale bytes."""
    groups = rows[:, : form.channels].float().unflatten(1, (-1, form.group))
    values, scales = (_to_e4m3 if form.bits == 8 else _to_e2m1)(groups, form.least_scale, fp8)
    if form.channels < DIM:
        large = rows[:, form.channels :].bfloat16().contiguous()
        values = torch.cat([values, large.view(torch.uint8)], 1)
    return values, torch.nn.functional.pad(scales, (0, form.scale_bytes - scales.shape[1]))


def write_rows(
    pages: Tensor, rows: Tensor, slots: Tensor, fp8_format: str, interleaved: bool = True
) -> None:
    """Do what `write_fp8_pages` does, without its checks, routing and call count."""
    all_rows, all_slots = rows.detach().reshape(-1, DIM), slots.reshape(-1)
    form, fp8 = ROW_FORMATS[pages.shape[-1]], FP8_FORMATS[fp8_format]
    for some in slices(len(all_slots), DIM, pages.device):
        slots, parts = all_slots[some].long(), _values_and_scales(pages, interleaved)
        live = (slots >= 0) & (slots < slot_count(pages))
        source = live_sources(live)
        slots, live = (slots * live)[source], live[source, None]
        at = slots // parts[0].shape[1], slots % parts[0].shape[1]
        for part, new in zip(parts, _encode(all_rows[some][source], form, fp8), strict=True):
            part[at] = torch.where(live, new, part[0, 0])
