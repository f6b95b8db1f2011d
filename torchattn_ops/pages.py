"""The FP8 page of DeepSeek-V4's caches, as vLLM, SGLang and FlashMLA lay it out."""

from __future__ import annotations

from typing import NamedTuple

import torch

DIM = 512  # channels of a row
FP8_CHANNELS = 448  # the others are bf16
GROUP = 64  # FP8 channels that share a scale
VALUE_BYTES = 576  # of one row. A page has all its rows' values, and then all their scales
SCALE_BYTES = 8  # the last is unused
ROW_BYTES = VALUE_BYTES + SCALE_BYTES
LEAST_SCALE_BYTE = 11  # that we write. From here on, every value is a normal number in bf16

DESCRIPTION = (
    "FP8 pages are uint8 [pages, page_size, 584], with the bytes of each page contiguous: "
    "page_size rows of 576 bytes (448 e4m3 values, then 64 bf16 values), and then page_size rows "
    "of 8 bytes (a power-of-two scale for each 64 of the e4m3 values, and one unused byte)"
)


class Fp8Format(NamedTuple):
    dtype: torch.dtype
    bias: int  # of the exponent
    largest: float


FP8_FORMATS = {
    "ocp": Fp8Format(torch.float8_e4m3fn, bias=7, largest=448.0),
    "fnuz": Fp8Format(torch.float8_e4m3fnuz, bias=8, largest=240.0),
}


def is_fp8(pool: torch.Tensor) -> bool:
    return pool.dtype == torch.uint8


def slot_count(pool: torch.Tensor) -> int:
    """Of [rows, d] or of pages."""
    return pool.shape[0] if pool.ndim == 2 else pool.shape[0] * pool.shape[1]
