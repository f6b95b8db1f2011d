"""Promotion flags: how the two launches of a quantised call divide its queries between them.

Queries whose logits INT8 would blur are *promoted* to precision "full"; see common/promotion.py.
There is a flag byte for each query of each head. A program of the quantised launch gives all its
queries the same flag, and attends only if that is zero. A program of the second launch, at "full",
attends only if one of its flags is set.

On NVIDIA, a program that only reads its flags holds an SM for nearly a microsecond. So there the
second launch is PERSISTENT: a few programs loop over all the work tiles, and all exit at once
unless the buffer's first byte says that some query is promoted.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from torchattn_ops.common.device.numbers import INTERPRETED, TINY
from torchattn_ops.common.device.rdna import uniform
from torchattn_ops.common.promotion import FIRST_FLAG, PEAK_TO_RMS

_FIRST_FLAG, _PEAK_TO_RMS = tl.constexpr(FIRST_FLAG), tl.constexpr(PEAK_TO_RMS)
# So many consecutive queries always have equal flags: the least BLOCK_M of a quantised launch.
_FLAG_GROUP = tl.constexpr(64)
SCALES_AT_ONCE = tl.constexpr(512)


class PromotionFlags(NamedTuple):
    """One work tile's view of the flags."""

    ptr: tl.tensor  # the flag of its first query
    count: tl.tensor  # how many queries exist from that one on
    any_ptr: tl.tensor  # the byte that is set if any query of the call is promoted


@triton.jit
def flags_of(ptr: tl.tensor, work: tl.tuple, queries: tl.tensor) -> PromotionFlags:
    first = _FIRST_FLAG + work.head.to(tl.int64) * queries + work.token
    return PromotionFlags(ptr=ptr + first, count=work.remaining, any_ptr=ptr)


@triton.jit
def logit_noise(steps: tl.tensor, step: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Predict each query's logit error for a key scale of 1. The query is `steps * step`."""
    return step * tl.sqrt((tl.sum(steps * steps, 1) + dim * (127 / _PEAK_TO_RMS) ** 2) / 12)


@triton.jit
def typical_key_scale(
    tile_scales_ptr: tl.tensor, tiles: tl.tensor, offsets: tl.tensor
) -> tl.tensor:
    """Return the mean of K's tile scales, weighted by their squares.

    `offsets` is an arange, whose length is the number of scales in one load.
    """
    scales = tl.load(tile_scales_ptr + offsets, offsets < tiles, 0.0)
    squares, cubes = scales * scales, scales * scales * scales
    for first in range(offsets.shape[0], tiles, offsets.shape[0]):
        scales = tl.load(tile_scales_ptr + first + offsets, first + offsets < tiles, 0.0)
        squares, cubes = squares + scales * scales, cubes + scales * scales * scales
    return tl.sum(cubes, 0) / (tl.sum(squares, 0) + TINY)


@triton.jit
def _uniform_branch(decision: tl.tensor) -> tl.tensor:
    """Tell the compiler that all threads agree, or loops after the branch lose the scalar unit."""
    word = decision.to(tl.int32)
    if not INTERPRETED and is_cuda():
        warp_max: tl.constexpr = "redux.sync.max.u32 $0, $1, -1;"
        word = tl.inline_asm_elementwise(warp_max, "=r,r", [word], tl.int32, False, 1)
    return uniform(word) != 0


@triton.jit
def too_large(errors: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return whether the mean of `errors` is above `limit`, or NaN.

    Each error is its own weight in that mean, so rows of padding do not dilute it.
    """
    return ~(tl.sum(errors * (errors - limit), 0) <= 0)


@triton.jit
def set_flags(flags: PromotionFlags, rows: tl.tensor, promoted: tl.tensor) -> tl.tensor:
    """Store `promoted` as the flag of a work tile's queries, and return it for a branch."""
    tl.static_assert(rows.shape[0] % _FLAG_GROUP == 0)
    tl.store(flags.ptr + rows, promoted.to(tl.int8), rows < flags.count)
    tl.store(flags.any_ptr, 1, promoted)
    return _uniform_branch(promoted)


@triton.jit
def promote(
    flags: PromotionFlags, rows: tl.tensor, errors: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """Decide from the rows' predicted errors whether to promote them, and `set_flags`."""
    return set_flags(flags, rows, too_large(errors, limit))


@triton.jit
def programs_to_check(promoted_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Return the number of work tiles to scan: `programs`, or 0 if nothing was promoted."""
    return tl.where(_uniform_branch(tl.load(promoted_ptr)), programs, 0)


@triton.jit
def is_promoted(flags: PromotionFlags, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return whether any of a work tile's BLOCK_M queries is promoted."""
    found = tl.load(flags.ptr, flags.count > 0, 0)
    for row in tl.static_range(_FLAG_GROUP, BLOCK_M, _FLAG_GROUP):
        found |= tl.load(flags.ptr + row, row < flags.count, 0)
    return _uniform_branch(found)
