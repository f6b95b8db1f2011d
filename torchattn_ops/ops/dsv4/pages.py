"""How DSV4's pools lie in memory. The formats are those of FlashMLA, vLLM, SGLang and FreeToken.

The portable kernel decodes rows without FP8 instructions, so every GPU reads every format. With
bf16 queries a value is read exactly if bf16 can hold it; under an e8m0 scale byte of 3 or less,
some are finer than bf16's subnormals and are truncated. Rows at addresses that are not multiples
of four are read byte by byte.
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


class RowFormat(NamedTuple):
    """How a row is quantised. Every backend's reader and writer follow from this."""

    channels: int  # those that are quantised; the others follow them in bf16
    bits: int  # of a quantised value: 8 is e4m3, and 4 is e2m1, the even channel in the low bits
    group: int  # channels that share a scale
    scale: str  # "e8m0", which is 2^(byte - 127), or "e4m3"
    least_scale: int  # the smallest scale byte that we write
    value_bytes: int
    scale_bytes: int


ROW_BYTES = 584  # V4's
ROW_FORMATS = {  # by a row's bytes
    # V4. Its least scale keeps every value normal in bf16, and its last scale byte is unused.
    584: RowFormat(448, 8, 64, "e8m0", least_scale=11, value_bytes=576, scale_bytes=8),
    # V4.1. The least scales are those of FreeToken's and vLLM's writers.
    528: RowFormat(512, 8, 32, "e8m0", least_scale=105, value_bytes=512, scale_bytes=16),
    288: RowFormat(512, 4, 16, "e4m3", least_scale=1, value_bytes=256, scale_bytes=32),
}
E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a value's low three bits

DESCRIPTION = (
    "A quantised pool is uint8 [pages, page_size, bytes], with the bytes of each page contiguous. "
    "A row has 584 bytes (448 e4m3 values, 64 bf16 values and 8 scale bytes), 528 (512 e4m3 values "
    "and 16 scales) or 288 (512 e2m1 values and 32 scales). With 528 or 288 and interleaved=True, "
    "it may also be [rows, bytes]"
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
    """Whether the pool is quantised, in any of the `ROW_FORMATS`."""
    return pool.dtype == torch.uint8


def is_interleaved(pool: Tensor, interleaved: bool) -> bool:
    """Whether each row's scales follow its values. If not, a page's follow all its values."""
    return interleaved and pool.shape[-1] != ROW_BYTES


def slot_count(pool: Tensor) -> int:
    """The number of rows in a pool, which is [rows, d] or paged."""
    return pool.shape[0] if pool.ndim == 2 else pool.shape[0] * pool.shape[1]


class PoolForm(NamedTuple):
    """The properties of a pool that are compiled into the kernels."""

    paged: bool  # if not, its rows are evenly spaced
    # The others describe a quantised pool.
    row: RowFormat | None = None
    fp8: str | None = None  # the format of its e4m3 bytes
    interleaved: bool = False
    alignment: int = 1  # of every row's values, in bytes, up to 16


def describe_pool(
    pool: Tensor, fp8_format: str = "ocp", interleaved: bool = True
) -> tuple[PoolForm, tuple[int, int, int]]:
    """Return a pool's form and its `PoolStrides`. Strides that no kernel uses are zero."""
    *outer, row, channel = pool.stride()
    is_even = not outer or len(pool) <= 1 or outer[0] == pool.shape[1] * row
    if not is_fp8(pool):
        return PoolForm(paged=not is_even), (0 if is_even else outer[0], row, channel)
    interleaved = is_interleaved(pool, interleaved)
    paged = not (interleaved and is_even)
    page = outer[0] if paged and len(pool) > 1 else 0
    row = row if interleaved and pool.shape[-2] * (1 if paged else len(pool)) > 1 else 0
    of_rows = math.gcd(alignment(pool), page, row)
    form = PoolForm(paged, ROW_FORMATS[pool.shape[-1]], fp8_format, interleaved, of_rows)
    return form, (page, row, 0)


def is_aligned(tensor: Tensor) -> bool:
    """Whether the rows of q or of a pool are contiguous, and start at multiples of 16."""
    if is_fp8(tensor):
        return describe_pool(tensor)[0].alignment == 16
    *outer, channel = tensor.stride()
    return channel == 1 and math.gcd(alignment(tensor), *outer) == 16


def check_fp8_pages(name: str, pages: Tensor, fp8_format: str, interleaved: bool) -> None:
    """Raise an ArgumentError that describes the formats, unless `pages` has one."""
    problem, width = None, pages.shape[-1] if pages.ndim else 0
    may_be_flat = interleaved and not certainly(width == ROW_BYTES)
    if pages.dtype != torch.uint8:
        fix = "; pass its .view(torch.uint8), taken outside any compiled function"
        problem = f"has dtype {pages.dtype}{fix * (pages.dtype.itemsize == 1)}"
    elif pages.ndim not in ((2, 3) if may_be_flat else (3,)) or all(
        certainly(width != known) for known in ROW_FORMATS
    ):
        problem = f"has shape {tuple(pages.shape)}"
    elif certainly(pages.numel() > 0) and (
        certainly(pages.stride(-1) != 1)
        or (pages.ndim == 3 and certainly((pages.stride(1) != width) & (pages.shape[1] > 1)))
    ):
        problem = f"has strides {pages.stride()}; only that between pages is free"
    if problem:
        raise ArgumentError(f"{name} {problem}. {DESCRIPTION}.")
    if fp8_format != "ocp" and certainly(width == 288):
        raise ArgumentError(
            f"{name} has rows of 288 bytes, whose scales are always OCP e4m3, so its fp8_format "
            "must be 'ocp'; beside an FNUZ window, sparse_dsv4 takes 'fnuz,ocp'"
        )
