"""How a DSV4 call's tensors lie in memory, and which layouts the fastest kernels need."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from ....calls import Dsv4Call
from ....pages import is_fp8
from ..arithmetic import alignment


class PoolForm(NamedTuple):
    """What the kernels are compiled for, about one pool."""

    paged: bool  # if not, its rows are evenly spaced
    fp8: str | None = None  # the format of its values
    alignment: int = 1  # of each FP8 page, in bytes; at most 16


class PoolStrides(NamedTuple):
    page: int
    row: int
    channel: int


def describe_pool(pool: Tensor, fp8_format: str) -> tuple[PoolForm, tuple[int, int, int]]:
    """Its form, and its PoolStrides. Strides that a kernel does not use are zero."""
    *outer, row, channel = pool.stride()
    if is_fp8(pool):
        page = outer[0] if len(pool) > 1 else 0
        of_pages = math.gcd(alignment(pool), page)
        return PoolForm(paged=True, fp8=fp8_format, alignment=of_pages), (page, 0, 0)
    if not outer or len(pool) <= 1 or outer[0] == pool.shape[1] * row:
        return PoolForm(paged=False), (0, row, channel)
    return PoolForm(paged=True), (outer[0], row, channel)


def _is_aligned(tensor: Tensor) -> bool:
    if is_fp8(tensor):
        return describe_pool(tensor, "ocp")[0].alignment == 16
    *outer, channel = tensor.stride()
    return channel == 1 and math.gcd(alignment(tensor), *outer) == 16


def has_standard_rows(call: Dsv4Call) -> bool:
    """Whether q and the pools have 512 contiguous, aligned channels."""
    tensors = (call.q, call.window_pool, call.cmp_pool)
    return call.q.shape[3] == 512 and all(map(_is_aligned, tensors))
