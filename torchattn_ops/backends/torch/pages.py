"""Read and write FP8 pages in PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...calls import WritePagesCall
from ...pages import (
    DIM,
    FP8_CHANNELS,
    FP8_FORMATS,
    GROUP,
    LEAST_SCALE_BYTE,
    ROW_BYTES,
    SCALE_BYTES,
    VALUE_BYTES,
    Fp8Format,
    slot_count,
)
from .chunks import spans

_GROUPS = FP8_CHANNELS // GROUP


def _values_and_scales(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the two parts of each page, as [pages, page_size, bytes]."""
    count, size, _ = pages.shape
    flat, end = pages.view(count, size * ROW_BYTES), size * VALUE_BYTES
    return flat[:, :end].unflatten(1, (size, -1)), flat[:, end:].unflatten(1, (size, -1))


def _power_of_two(byte: Tensor) -> Tensor:
    """2^(byte - 127), exactly."""
    return (byte.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def read_rows(pages: Tensor, slots: Tensor, fp8_format: str) -> Tensor:
    """The rows at slots that are all in range, in fp32."""
    at = slots // pages.shape[1], slots % pages.shape[1]
    values, scales = (part[at].contiguous() for part in _values_and_scales(pages))
    small = values[..., :FP8_CHANNELS].view(FP8_FORMATS[fp8_format].dtype).float()
    scaled = small.unflatten(-1, (_GROUPS, GROUP)) * _power_of_two(scales[..., :_GROUPS, None])
    return torch.cat([scaled.flatten(-2), values[..., FP8_CHANNELS:].view(torch.bfloat16)], -1)


def _encode(rows: Tensor, form: Fp8Format) -> tuple[Tensor, Tensor]:
    """The bytes of the values and of the scales. A scale is the least that fits its group."""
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


def write_fp8_pages(call: WritePagesCall) -> None:
    all_rows, all_slots = call.rows.detach().reshape(-1, DIM), call.slots.reshape(-1)
    for some in spans(len(all_slots), DIM, call.device):
        slots = all_slots[some].long()
        live = (slots >= 0) & (slots < slot_count(call.pages))
        # Leaving rows out would wait for the device. So a skipped row repeats a live row's write,
        # and if there is none, it gives slot 0 what that holds.
        source = torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())
        slots, live = (slots * live)[source], live[source, None]
        at = slots // call.pages.shape[1], slots % call.pages.shape[1]
        encoded = _encode(all_rows[some][source], FP8_FORMATS[call.fp8_format])
        for part, new in zip(_values_and_scales(call.pages), encoded, strict=True):
            part[at] = torch.where(live, new, part[0, 0])
