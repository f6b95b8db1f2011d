"""Which keys a query may see, by position: all of them, the causal ones, or a window.

This is the host's form. device/visibility.py has the kernels', which takes it as a constant.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor


class Visibility(NamedTuple):
    """Query i stands at position p = i + offset, and sees the keys from p - left to p + right.

    None is no limit on that side. In packed sequences, positions count from the sequence's start.
    """

    left: int | None = None
    right: int | None = None
    offset: int = 0

    def key_range(self, queries: slice, keys: int) -> slice:
        """The keys that at least one of these queries sees, out of `keys`."""
        first = 0 if self.left is None else queries.start + self.offset - self.left
        end = keys if self.right is None else queries.stop + self.offset + self.right
        end = min(max(end, 0), keys)
        return slice(min(max(first, 0), end), end)

    def key_end(self, queries: int, keys: int) -> int:
        """The number of keys up to the last one that any of `queries` queries sees."""
        return keys if self.right is None else self.key_range(slice(0, queries), keys).stop

    def hidden(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Boolean [queries, keys], given the indices of both: True where a key is out of sight."""
        positions = queries[:, None] + self.offset
        hidden = keys > (math.inf if self.right is None else positions + self.right)
        return hidden if self.left is None else hidden | (keys < positions - self.left)


ALL_KEYS = Visibility()
CAUSAL = Visibility(right=0)
