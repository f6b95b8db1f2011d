"""How DSV4's pools lie in memory. The FP8 page format is that of vLLM, SGLang and FlashMLA.

The portable kernel decodes pages without FP8 instructions, so every GPU reads both formats. With
bf16 queries a value is read exactly if bf16 can hold it; under a scale byte of 3 or less, some are
finer than bf16's subnormals and are truncated. Pages at addresses that are not multiples of four
are read byte by byte.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.arithmetic import alignment
from torchattn_ops.core.errors import ArgumentError

DIM = 512  # channels of a row
FP8_CHANNELS = 448  # the others are bf16
GROUP = 64  # FP8 channels that share a scale
VALUE_BYTES = 576  # for each row; a page holds all its rows' values, then all their scales
SCALE_BYTES = 8  # for each row; the last byte is unused
ROW_BYTES = VALUE_BYTES + SCALE_BYTES
LEAST_SCALE_BYTE = 11  # the smallest that we write, so that every value is normal in bf16

DESCRIPTION = (
    "FP8 pages are uint8 [pages, page_size, 584], with the bytes of each page contiguous: "
    "page_size rows of 576 bytes (448 e4m3 values, then 64 bf16 values), and then page_size rows "
    "of 8 bytes (a power-of-two scale for each 64 of the e4m3 values, and one unused byte)"
)


class Fp8Format(NamedTuple):
    dtype: torch.dtype
    bias: int  # the exponent's bias
    largest: float


FP8_FORMATS = {
    "ocp": Fp8Format(torch.float8_e4m3fn, bias=7, largest=448.0),
    "fnuz": Fp8Format(torch.float8_e4m3fnuz, bias=8, largest=240.0),
}


def is_fp8(pool: Tensor) -> bool:
    return pool.dtype == torch.uint8


def slot_count(pool: Tensor) -> int:
    """The number of rows in a pool, which is [rows, d] or paged."""
    return pool.shape[0] if pool.ndim == 2 else pool.shape[0] * pool.shape[1]


class PoolForm(NamedTuple):
    """The properties of a pool that are compiled into the kernels."""

    paged: bool  # if not, its rows are evenly spaced
    fp8: str | None = None  # the format of its FP8 values; None for a floating pool
    alignment: int = 1  # the alignment of every FP8 page, in bytes, up to 16


def describe_pool(pool: Tensor, fp8_format: str) -> tuple[PoolForm, tuple[int, int, int]]:
    """Return a pool's form and its `PoolStrides`. Strides that no kernel uses are zero."""
    *outer, row, channel = pool.stride()
    if is_fp8(pool):
        page = outer[0] if len(pool) > 1 else 0
        of_pages = math.gcd(alignment(pool), page)
        return PoolForm(paged=True, fp8=fp8_format, alignment=of_pages), (page, 0, 0)
    if not outer or len(pool) <= 1 or outer[0] == pool.shape[1] * row:
        return PoolForm(paged=False), (0, row, channel)
    return PoolForm(paged=True), (outer[0], row, channel)


def is_aligned(tensor: Tensor) -> bool:
    """Whether the rows of q or of a pool are contiguous, and start at multiples of 16."""
    if is_fp8(tensor):
        return describe_pool(tensor, "ocp")[0].alignment == 16
    *outer, channel = tensor.stride()
    return channel == 1 and math.gcd(alignment(tensor), *outer) == 16


def check_fp8_pages(name: str, pages: Tensor) -> None:
    """Raise an ArgumentError that describes the format, unless `pages` has it."""
    problem = None
    if pages.dtype != torch.uint8:
        fix = "; pass its .view(torch.uint8), taken outside any compiled function"
        problem = f"has dtype {pages.dtype}{fix * (pages.dtype.itemsize == 1)}"
    elif pages.ndim != 3 or certainly(pages.shape[2] != ROW_BYTES):
        problem = f"has shape {tuple(pages.shape)}"
    elif certainly(pages.numel() > 0) and certainly(
        (pages.stride(2) != 1) | ((pages.stride(1) != ROW_BYTES) & (pages.shape[1] > 1))
    ):
        problem = f"has strides {pages.stride()}; only that between pages is free"
    if problem:
        raise ArgumentError(f"{name} {problem}. {DESCRIPTION}.")
