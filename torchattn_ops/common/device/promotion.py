"""How the two launches of a quantised call share its queries. See backends/promotion.py.

The marks are a byte for each query of each head. A quantised program sets those of its queries
alike, and attends only if they are zero. A program at "full" then attends only if one is not.

On NVIDIA, a program that only looks at its marks holds a multiprocessor for nearly a microsecond.
So there the second launch is STRIDING: it has few programs, which each stand for many, and which
all end at once unless the byte before the marks says that some query is promoted.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from torchattn_ops.common.device.numbers import INTERPRETED, TINY
from torchattn_ops.common.device.rdna import uniform
from torchattn_ops.common.promotion import FIRST_MARK, PEAK_TO_RMS

_FIRST_MARK, _PEAK_TO_RMS = tl.constexpr(FIRST_MARK), tl.constexpr(PEAK_TO_RMS)
_MARKED_ALIKE = tl.constexpr(64)  # the fewest queries of a quantised program
SCALES_AT_ONCE = tl.constexpr(512)


class Marks(NamedTuple):
    ptr: tl.tensor  # from a program's first query on
    count: tl.tensor  # of the queries that exist from there on
    any_ptr: tl.tensor


@triton.jit
def marks_of(ptr: tl.tensor, place: tl.tuple, queries: tl.tensor) -> Marks:
    first = _FIRST_MARK + place.head.to(tl.int64) * queries + place.token
    return Marks(ptr=ptr + first, count=place.remaining, any_ptr=ptr)


@triton.jit
def logit_noise(steps: tl.tensor, step: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """For each query, `steps * step`: its logits' error, if the keys' INT8 scale were 1."""
    return step * tl.sqrt((tl.sum(steps * steps, 1) + dim * (127 / _PEAK_TO_RMS) ** 2) / 12)


@triton.jit
def typical_key_scale(tile_scales_ptr: tl.tensor, tiles: tl.tensor, run: tl.tensor) -> tl.tensor:
    """The mean of the tiles' scales, weighted by their squares. `run` counts those of one load."""
    scales = tl.load(tile_scales_ptr + run, run < tiles, 0.0)
    squares, cubes = scales * scales, scales * scales * scales
    for first in range(run.shape[0], tiles, run.shape[0]):
        scales = tl.load(tile_scales_ptr + first + run, first + run < tiles, 0.0)
        squares, cubes = squares + scales * scales, cubes + scales * scales * scales
    return tl.sum(cubes, 0) / (tl.sum(squares, 0) + TINY)


@triton.jit
def _for_all_threads(decision: tl.tensor) -> tl.tensor:
    """Show the compiler that threads agree. Else, past the branch, loops lose their scalar unit."""
    word = decision.to(tl.int32)
    if not INTERPRETED and is_cuda():
        of_warp: tl.constexpr = "redux.sync.max.u32 $0, $1, -1;"
        word = tl.inline_asm_elementwise(of_warp, "=r,r", [word], tl.int32, False, 1)
    return uniform(word) != 0


@triton.jit
def too_large(errors: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Whether their mean is, or is NaN. Each is its own weight, so padding does not dilute it."""
    return ~(tl.sum(errors * (errors - limit), 0) <= 0)


@triton.jit
def mark(marks: Marks, rows: tl.tensor, promoted: tl.tensor) -> tl.tensor:
    """Record the decision for a program's queries, and return it for a branch."""
    tl.static_assert(rows.shape[0] % _MARKED_ALIKE == 0)
    tl.store(marks.ptr + rows, promoted.to(tl.int8), rows < marks.count)
    tl.store(marks.any_ptr, 1, promoted)
    return _for_all_threads(promoted)


@triton.jit
def promote(marks: Marks, rows: tl.tensor, errors: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return mark(marks, rows, too_large(errors, limit))


@triton.jit
def programs_to_check(promoted_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """None, if no query is marked."""
    return tl.where(_for_all_threads(tl.load(promoted_ptr)), programs, 0)


@triton.jit
def is_promoted(marks: Marks, BLOCK_M: tl.constexpr) -> tl.tensor:
    found = tl.load(marks.ptr, marks.count > 0, 0)
    for row in tl.static_range(_MARKED_ALIKE, BLOCK_M, _MARKED_ALIKE):
        found |= tl.load(marks.ptr + row, row < marks.count, 0)
    return _for_all_threads(found)
