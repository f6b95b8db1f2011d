"""Which keys a program's queries see. VISIBILITY is `common.visibility.Visibility.compiled()`.

The keys that a program visits fall into *full* tiles, in which every query sees every key, and
*partial* ones, which need `visible`: at a window's left edge, the diagonal, or the last key.
The relation is symmetric, so the backward finds the queries of a tile of keys in the same way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.sequences import Sequence


class KeyRange(NamedTuple):
    """A program's keys. Tiles of BLOCK_N keys and positions count from the sequence's first key."""

    start: tl.tensor  # the index of the sequence's first key in k and v
    lowest: tl.tensor  # the program's first query sees the keys from here to `highest`
    highest: tl.tensor  # each counts only if VISIBILITY has that side
    first_tile: tl.tensor  # no query of the program sees an earlier tile
    first_full_tile: tl.tensor
    end_of_full_tiles: tl.tensor
    end: tl.tensor  # no query of the program sees a key from this position on


@triton.jit
def key_range(
    q_seq: Sequence,
    k_seq: Sequence,
    first_query: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> KeyRange:
    """Return the keys that a sequence's BLOCK_M queries from `first_query` on see.

    Unless `end` is 0, the range has at least one tile, in which every key may be hidden.
    """
    position = first_query + k_seq.length - q_seq.length if VISIBILITY.lower_right else first_query
    lowest = position - left if VISIBILITY.left else position
    highest = position + right if VISIBILITY.right else position
    first_tile, first_full, end_of_full, end = 0, 0, k_seq.length // BLOCK_N, k_seq.length
    if VISIBILITY.right is not None:
        last_shared, after_last = highest, highest + BLOCK_M
        if VISIBILITY.lower_right:
            last_shared, after_last = tl.maximum(last_shared, 0), tl.maximum(after_last, 0)
        end_of_full = tl.minimum(end_of_full, last_shared // BLOCK_N)
        end = tl.minimum(end, after_last)
    if VISIBILITY.left is not None:
        first_tile = tl.maximum(tl.minimum(lowest, end - 1), 0) // BLOCK_N
        end_of_full = tl.maximum(end_of_full, first_tile)
        first_full = tl.minimum(tl.cdiv(tl.maximum(lowest + BLOCK_M - 1, 0), BLOCK_N), end_of_full)
    return KeyRange(k_seq.start, lowest, highest, first_tile, first_full, end_of_full, end)


@triton.jit
def stored_tiles(seen: KeyRange, BLOCK_N: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return the first of the stored tiles of TILE keys that a range reaches, and their number."""
    first = seen.first_tile * BLOCK_N // TILE
    return first, tl.cdiv(seen.end, TILE) - first


@triton.jit
def partial_tiles(seen: KeyRange, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return where one loop over all the partial tiles starts, for `partial_tile_at`.

    It ends at `seen.end`. Its offsets among the full tiles stand for a window's left edge.
    """
    return (seen.end_of_full_tiles - seen.first_full_tile + seen.first_tile) * BLOCK_N


@triton.jit
def partial_tile_at(
    seen: KeyRange, offset: tl.tensor, VISIBILITY: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the key that an offset of the loop over partial tiles stands for."""
    if VISIBILITY.left is not None:
        full_keys = (seen.end_of_full_tiles - seen.first_full_tile) * BLOCK_N
        offset -= tl.where(offset < seen.end_of_full_tiles * BLOCK_N, full_keys, 0)
    return offset


@triton.jit
def visible(
    seen: KeyRange, rows: tl.tensor, columns: tl.tensor, VISIBILITY: tl.constexpr
) -> tl.tensor:
    """Return boolean [rows, columns]: which of the keys at `columns` the program's `rows` see."""
    if VISIBILITY.right is None:
        last = seen.end - 1
    else:
        last = tl.minimum(seen.highest + rows, seen.end - 1)[:, None]
    is_visible = columns[None, :] <= last
    if VISIBILITY.left is not None:
        is_visible &= columns[None, :] >= (seen.lowest + rows)[:, None]
    return is_visible
