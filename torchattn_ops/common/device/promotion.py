"""Promotion on the device: which tiles of keys a work tile leaves to precision "full".

common/promotion.py gives the rule. Each stored tile has an int32 *entry*, with the leading 13
bits of its noise, and then 19 of K's scale. Each work tile derives a *cutoff* from its
queries. Positive floats sort like their bits, so a tile is promoted if `entry > cutoff`.

A quantised call has three attention launches, which share an int32 flag for each query:

1. The quantised kernel gives promoted tiles no weight, and stores each row's maximum and sum. Its
   flag is 0 if it promoted no tile, and otherwise the cutoff. If there are too many, the flag is
   ALL_TILES and the program ends before its loop.
2. The promoted-tiles kernel resumes the softmax of the rows that have a cutoff, over those tiles.
3. The promoted-queries kernel attends from scratch where the flag is ALL_TILES. Sage's Gluon
   kernel mostly does that itself.

A program that only reads its flag still holds an SM for a while. So on NVIDIA the short programs
of launch 2, and of Sol's launch 3, are persistent: a few loop over all the work tiles, and exit at
once unless a word before the flags says that there is something to do.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from torchattn_ops.common import promotion
from torchattn_ops.common.device.numbers import INTERPRETED, LOG2E, NEG_INF, TINY
from torchattn_ops.common.device.rdna import uniform
from torchattn_ops.common.device.softmax import Softmax

ALL_TILES, LEAST_CUTOFF = tl.constexpr(promotion.ALL_TILES), tl.constexpr(promotion.LEAST_CUTOFF)
ANY_TILES, ANY_QUERIES = tl.constexpr(0), tl.constexpr(1)  # the words before the flags
ENTRIES_AT_ONCE = tl.constexpr(512)
_FIRST_FLAG = tl.constexpr(promotion.FIRST_FLAG)
_PEAK_TO_RMS, _NORM_SHARE = tl.constexpr(promotion.PEAK_TO_RMS), tl.constexpr(promotion.NORM_SHARE)
_ROW_SLACK, _ONE_TILE_IN = tl.constexpr(promotion.ROW_SLACK), tl.constexpr(promotion.ONE_TILE_IN)
# So many consecutive queries always have equal flags: the least BLOCK_M of a quantised launch.
_FLAG_GROUP = tl.constexpr(64)
_UNFIT = tl.constexpr(0x7FC00000)  # the entry that is above every cutoff; its scale is 0


class PromotionFlags(NamedTuple):
    """One work tile's view of the flags."""

    ptr: tl.tensor  # the flag of its first query
    count: tl.tensor  # how many queries exist from that one on
    header_ptr: tl.tensor


@triton.jit
def flags_of(ptr: tl.tensor, work: tl.tuple, queries: tl.tensor) -> PromotionFlags:
    first = _FIRST_FLAG + work.head.to(tl.int64) * queries + work.token
    return PromotionFlags(ptr=ptr + first, count=work.remaining, header_ptr=ptr)


@triton.jit
def query_noise(steps: tl.tensor, step: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Predict each query's logit error in a tile whose noise is 1. The query is `steps * step`."""
    return step * tl.sqrt((tl.sum(steps * steps, 1) + dim * (127 / _PEAK_TO_RMS) ** 2) / 12)


@triton.jit
def tile_noise(k: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return the noise of a tile of keys: about its INT8 `step`, unless one has a large norm."""
    squares = tl.abs(tl.sum(k * k, 1)).to(tl.int32, bitcast=True)  # as integers, NaN is the largest
    by_norm = tl.max(squares, 0).to(tl.float32, bitcast=True) * (
        (_PEAK_TO_RMS / 127) ** 2 / k.shape[1]
    )
    return tl.sqrt(step * (1 - _NORM_SHARE) * step + by_norm * _NORM_SHARE)


@triton.jit
def tile_entry(scale: tl.tensor, noise: tl.tensor, fits: tl.tensor) -> tl.tensor:
    """Pack a tile's entry. All queries promote it if a key is not finite, or unless it `fits`."""
    scale_bits = (scale.to(tl.int32, bitcast=True) + 0x800) >> 12  # rounded to the nearest
    packed = noise.to(tl.int32, bitcast=True) >> 19 << 19 | scale_bits
    return tl.where(fits & (scale + noise < -NEG_INF), packed, _UNFIT)


@triton.jit
def scale_and_penalty(entry: tl.tensor, cutoff: tl.tensor) -> tl.tuple:
    """Return K's scale in a tile, and its `Scores.penalty`."""
    return tl.abs((entry << 12).to(tl.float32, bitcast=True)), tl.where(
        entry > cutoff, -NEG_INF, 0.0
    )


@triton.jit
def block_noise(noise: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Reduce the noise of a work tile's queries, of which only the first `rows` may exist."""
    mean = tl.sum(noise, 0) / tl.maximum(tl.minimum(rows, noise.shape[0]), 1)
    return tl.maximum(mean, tl.max(noise, 0) * (1 / _ROW_SLACK))


@triton.jit
def cutoff_for(noise: tl.tensor, rows: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return the bits of the largest tile noise that keeps these queries' error under `limit`."""
    cutoff = limit / (block_noise(noise, rows) + TINY)
    return _uniform_word(tl.where(cutoff > 0, cutoff.to(tl.int32, bitcast=True), LEAST_CUTOFF))


@triton.jit
def highest_entry(entries_ptr: tl.tensor, tiles: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Return the highest of `tiles` entries. `offsets` is an arange as long as one load."""
    highest = tl.load(entries_ptr + offsets, offsets < tiles, 0)
    for first in range(offsets.shape[0], tiles, offsets.shape[0]):
        more = tl.load(entries_ptr + first + offsets, first + offsets < tiles, 0)
        highest = tl.maximum(highest, more)
    return tl.max(highest, 0)


@triton.jit
def is_too_many(count: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Return whether promoting `count` of so many tiles would cost more than promoting all."""
    return ((count - 1) * _ONE_TILE_IN > tiles) | (count == tiles)


@triton.jit
def flag_for(
    cutoff: tl.tensor,
    highest: tl.tensor,
    entries_ptr: tl.tensor,
    tiles: tl.tensor,
    offsets: tl.tensor,
    merges: tl.tensor = 1,
) -> tl.tensor:
    """Return a work tile's flag. `highest` came from the three arguments after it.

    If `merges` is 0, the promoted-tiles kernel will not run, so one tile is too many.
    """
    count = 0
    for first in range(0, _uniform_word(tl.where(highest > cutoff, tiles, 0)), offsets.shape[0]):
        entries = tl.load(entries_ptr + first + offsets, first + offsets < tiles, 0)
        count += tl.sum((entries > cutoff).to(tl.int32), 0)
    is_whole = is_too_many(count, tiles) | (merges == 0)
    return tl.where(highest > cutoff, tl.where(is_whole, ALL_TILES, cutoff), 0)


@triton.jit
def _uniform_word(word: tl.tensor) -> tl.tensor:
    """Tell the compiler that all threads agree, or what depends on it loses the scalar unit."""
    if not INTERPRETED and is_cuda():
        warp_max: tl.constexpr = "redux.sync.max.s32 $0, $1, -1;"
        word = tl.inline_asm_elementwise(warp_max, "=r,r", [word], tl.int32, False, 1)
    return uniform(word)


@triton.jit
def set_flags(flags: PromotionFlags, rows: tl.tensor, flag: tl.tensor) -> tl.tensor:
    """Store the flag of a work tile's queries, and return whether it is ALL_TILES."""
    tl.static_assert(rows.shape[0] % _FLAG_GROUP == 0)
    tl.store(flags.ptr + rows, flag, rows < flags.count)
    tl.store(flags.header_ptr + tl.where(flag > 0, ANY_TILES, ANY_QUERIES), 1, flag != 0)
    return _uniform_word(flag) < 0


@triton.jit
def promote(
    flags: PromotionFlags,
    cutoff: tl.tensor,
    entries_ptr: tl.tensor,
    tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    merges: tl.tensor = 1,
) -> tl.tensor:
    """Find a portable kernel's flag from its `tiles` entries, and `set_flags`."""
    offsets = tl.arange(0, ENTRIES_AT_ONCE)
    highest = highest_entry(entries_ptr, tiles, offsets)
    flag = flag_for(cutoff, highest, entries_ptr, tiles, offsets, merges)
    return set_flags(flags, tl.arange(0, BLOCK_M), flag)


@triton.jit
def sums_of(ptr: tl.tensor, work: tl.tuple, queries: tl.tensor) -> tl.tensor:
    """Point at a work tile's rows of the sums, fp32 [query heads of the pass, queries, 2]."""
    return ptr + (work.local_head.to(tl.int64) * queries + work.token) * 2


@triton.jit
def store_sums(
    ptr: tl.tensor, rows: tl.tensor, count: tl.tensor, softmax: Softmax, FMT: tl.constexpr
) -> None:
    """Store each row's maximum, and its sum relative to that.

    One LSE would not do: under a mask of `finfo.min` throughout, the maximum would absorb the sum.
    """
    row_sum = softmax.row_sum * tl.exp2(softmax.reference - softmax.row_max - FMT.p_offset)
    tl.store(ptr + 2 * rows, softmax.row_max, rows < count)
    tl.store(ptr + 2 * rows + 1, tl.where(softmax.row_sum == 0, 0.0, row_sum), rows < count)


@triton.jit
def resume(
    ptr: tl.tensor, count: tl.tensor, out: tl.tensor, centre_logit: tl.tensor, FMT: tl.constexpr
) -> tl.tuple:
    """Rebuild the accumulator and the `Softmax` from the quantised launch's output and sums.

    That launch saw centred keys, and `centre_logit` is what the centre took from its logits.
    """
    at, exist = ptr + 2 * tl.arange(0, out.shape[0]), tl.arange(0, out.shape[0]) < count
    row_sum = tl.load(at + 1, exist, 0.0) * 2.0**FMT.p_offset
    row_max = tl.load(at, exist, 0.0) + tl.where(row_sum == 0, 0.0, centre_logit * LOG2E)
    acc = tl.where((row_sum == 0)[:, None], 0.0, out.to(tl.float32) * row_sum[:, None])
    return acc, Softmax(row_sum=row_sum, reference=row_max, row_max=row_max)


@triton.jit
def work_tiles_to_check(
    flags_ptr: tl.tensor, word: tl.constexpr, programs: tl.tensor, PERSISTENT: tl.constexpr
) -> tl.tuple:
    """Return the start, end and step of a program's loop over the work tiles.

    A PERSISTENT program has none to check if the header's `word` is clear, and any other has one.
    """
    first, end, step = tl.program_id(0), tl.program_id(0) + 1, 1
    if PERSISTENT:
        end = tl.where(_uniform_word(tl.load(flags_ptr + word)) != 0, programs, 0)
        step = tl.num_programs(0)
    return first, end, step


@triton.jit
def lowest_flag(flags: PromotionFlags, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return the flag of up to 64 queries; for more, ALL_TILES if any of them has that."""
    lowest = tl.load(flags.ptr, flags.count > 0, 0)
    for row in tl.static_range(_FLAG_GROUP, BLOCK_M, _FLAG_GROUP):
        lowest = tl.minimum(lowest, tl.load(flags.ptr + row, row < flags.count, 0))
    return _uniform_word(lowest)


@triton.jit
def promoted_among(
    entries_ptr: tl.tensor, tiles: tl.tensor, exist: tl.tensor, cutoff: tl.tensor
) -> tl.tuple:
    """Keep those of `tiles` that exist and are promoted, for `tile_after`, and count them.

    Loop over that count. LLVM turns a `while` on `tile_after` into divergent control flow on AMD.
    """
    is_promoted = tl.load(entries_ptr + tiles, exist, 0) > cutoff
    count = _uniform_word(tl.sum(is_promoted.to(tl.int32), 0))
    return tl.where(is_promoted, tiles, -1), count


@triton.jit
def tile_after(promoted: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Return the next tile that `promoted_among` kept. Start from -1."""
    return _uniform_word(tl.min(tl.where(promoted > tile, promoted, 2**30), 0))
