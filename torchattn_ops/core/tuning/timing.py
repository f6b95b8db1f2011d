"""How long a kernel takes for a call of any size.

A GPU runs a kernel's programs in waves, and a last wave that is nearly empty takes nearly as long
as a full one. Two kernels' waves hold different numbers of queries, so which of them is the faster
changes back and forth as a call grows.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

GAIN = 1.02  # times faster than the exact route, to replace that


def terms(rows: int, units: int, slots: int, heads: int, queries: int, keys: int) -> list[int]:
    """What the costs of a `Timing` are for, in their order."""
    programs = heads * -(-queries // rows)
    by_units, by_slots = -(-programs // units), -(-programs // slots)
    return [
        1,
        heads * queries,
        heads * keys,
        keys,
        programs * keys,
        by_units * keys,
        by_slots * keys,
    ]


class Timing(NamedTuple):
    """Times are in microseconds."""

    host: float  # no call takes less
    rows: int  # queries in one program
    units: int  # programs in a wave, if each has a compute unit to itself
    slots: int  # programs in a wave, if they share
    # The costs. Each of the last four is for one key.
    call: float
    query: float
    key: float
    latency: float
    program: float
    wave_of_units: float
    wave_of_slots: float

    def at(self, heads: int, queries: int, keys: int) -> float:
        amounts = terms(self.rows, self.units, self.slots, heads, queries, keys)
        return max(self.host, sum([x * cost for x, cost in zip(amounts, self[4:], strict=True)]))


@functools.lru_cache(maxsize=256)
def first_wins(timings: tuple[Sequence[Any], ...], heads: int, queries: int, keys: int) -> bool:
    """Whether the first of these timings gains on all the others."""
    ours, *theirs = (Timing(*each).at(heads, queries, keys) for each in timings)
    return GAIN * ours <= min(theirs)
