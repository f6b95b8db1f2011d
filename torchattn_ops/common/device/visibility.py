"""Which keys a program's queries see. VISIBILITY is a constant `common.visibility.Visibility`.

The keys that a program visits fall into *full* tiles, in which every query sees every key, and
*partial* ones, which need `visible`: at a window's left edge, the diagonal, or the last key.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class KeyRange(NamedTuple):
    """A program's keys. Tiles of BLOCK_N keys and positions count from the sequence's first key."""

    start: tl.tensor  # the index of the sequence's first key in k and v
    first_query: tl.tensor  # the position of the program's first query
    first_tile: tl.tensor  # no query of the program sees an earlier tile
    first_full_tile: tl.tensor
    end_of_full_tiles: tl.tensor
    end: tl.tensor  # no query of the program sees a key from this position on


@triton.jit
def key_end(queries: tl.tensor, keys: tl.tensor, VISIBILITY: tl.constexpr) -> tl.tensor:
    """Return the number of keys up to the last one that any of the first `queries` queries sees."""
    if VISIBILITY.right is not None:
        reach: tl.constexpr = VISIBILITY.offset + VISIBILITY.right
        keys = tl.minimum(keys, queries + reach if reach >= 0 else tl.maximum(queries + reach, 0))
    return keys


@triton.jit
def key_range(
    start: tl.tensor,
    keys: tl.tensor,
    first_query: tl.tensor,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> KeyRange:
    """Return the keys that the BLOCK_M queries from `first_query` on see, among `keys` keys."""
    first_tile, first_full, end_of_full = 0, 0, keys // BLOCK_N
    if VISIBILITY.right is not None:
        reach: tl.constexpr = VISIBILITY.offset + VISIBILITY.right
        last_shared = first_query + reach if reach >= 0 else tl.maximum(first_query + reach, 0)
        end_of_full = tl.minimum(end_of_full, last_shared // BLOCK_N)
    end = key_end(first_query + BLOCK_M, keys, VISIBILITY)
    if VISIBILITY.left is not None:
        lowest = first_query + (VISIBILITY.offset - VISIBILITY.left)
        first_tile = tl.minimum(tl.maximum(lowest, 0), end) // BLOCK_N
        end_of_full = tl.maximum(end_of_full, first_tile)
        first_full = tl.minimum(tl.cdiv(tl.maximum(lowest + BLOCK_M - 1, 0), BLOCK_N), end_of_full)
    return KeyRange(start, first_query, first_tile, first_full, end_of_full, end)


@triton.jit
def visible(
    seen: KeyRange, rows: tl.tensor, columns: tl.tensor, VISIBILITY: tl.constexpr
) -> tl.tensor:
    """Return boolean [rows, columns]: which of the keys at `columns` the program's `rows` see."""
    if VISIBILITY.right is None:
        last = seen.end - 1
    else:
        reach: tl.constexpr = VISIBILITY.offset + VISIBILITY.right
        last = tl.minimum(seen.first_query + rows + reach, seen.end - 1)[:, None]
    is_visible = columns[None, :] <= last
    if VISIBILITY.left is not None:
        lowest = seen.first_query + rows + (VISIBILITY.offset - VISIBILITY.left)
        is_visible &= columns[None, :] >= lowest[:, None]
    return is_visible
