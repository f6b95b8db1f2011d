"""Which keys a query may see, by position: all of them, the causal ones, or a window.

This is the host's form. device/visibility.py has the kernels'.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

_AT_RUN_TIME = -1


class Visibility(NamedTuple):
    """The query at position p sees the keys from p - left to p + right; None is no limit.

    Query i stands at position i, or if `lower_right` at i + Tk - Tq. In packed sequences, both
    count within the sequence.
    """

    left: int | None = None
    right: int | None = None
    lower_right: bool = False

    def compiled(self) -> Visibility:
        """The kernels' constant. A side that is not 0 or None is an argument of the launch."""
        left, right = (side and _AT_RUN_TIME for side in self[:2])
        return Visibility(left, right, self.lower_right)

    def transposed(self) -> Visibility:
        """Which queries see a key: the same relation, with queries and keys exchanged."""
        return Visibility(self.right, self.left, self.lower_right)

    @property
    def stops_at_last_query(self) -> bool:
        """Whether the keys from Tq on are out of sight. They are then never read."""
        return self.right == 0 and not self.lower_right

    def key_end(self, queries: int, keys: int) -> int:
        """The number of keys that are read."""
        return min(queries, keys) if self.stops_at_last_query else keys

    def band(self, queries: int, keys: int) -> Band:
        offset = keys - queries if self.lower_right else 0
        lowest = -math.inf if self.left is None else offset - self.left
        return Band(lowest, math.inf if self.right is None else offset + self.right, keys)


class Band(NamedTuple):
    """A `Visibility` at given lengths: query i sees key j if lowest <= j - i <= highest."""

    lowest: float
    highest: float
    keys: int

    def key_range(self, queries: slice) -> slice:
        """The keys that at least one of these queries sees."""
        end = min(max(queries.stop + self.highest, 0), self.keys)
        return slice(int(min(max(queries.start + self.lowest, 0), end)), int(end))

    def hidden(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Boolean [queries, keys], given the indices of both: True where a key is out of sight."""
        rows = queries[:, None]
        return (keys > rows + self.highest) | (keys < rows + self.lowest)


ALL_KEYS = Visibility()
CAUSAL = Visibility(right=0)
