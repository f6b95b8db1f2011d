"""From times to decisions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from torchattn_ops.cli.tuner.races import OK, Result
from torchattn_ops.core.tuning.profile import Step
from torchattn_ops.core.tuning.timing import GAIN

CLEAR_WIN = 1.03  # times faster than the default, to take its place
_SURE_LOSS = 0.95


def winner(results: Mapping[str, Result]) -> str | None:
    """The first is the default. Another must be clearly faster, and so in most turns."""
    timed = {name: result for name, result in results.items() if result.status == OK}
    if not timed:
        return None
    default, fastest = next(iter(timed)), min(timed, key=lambda name: timed[name].time)
    turns = list(zip(timed[fastest].seconds, timed[default].seconds, strict=False))
    is_steady = sum(ours >= theirs for ours, theirs in turns) <= max(1, len(turns) // 3)
    is_clear = timed[default].time >= CLEAR_WIN * timed[fastest].time
    return fastest if is_steady and is_clear else default


def _between(low: float, at_low: float, high: float, at_high: float, level: float) -> float:
    """Where a ratio passes `level`, if it is a power of the size between these two."""
    if not (0 < at_low < level <= at_high < math.inf):
        return high
    return low * (high / low) ** (math.log(level / at_low) / math.log(at_high / at_low))


def steps(rungs: Mapping[int, Mapping[str, Result]]) -> tuple[Step, ...]:
    """The route for each amount of work, from races at some amounts."""
    winners = [(work, name) for work in sorted(rungs) if (name := winner(rungs[work]))]
    found = [Step(0, name) for _, name in winners[:1]]
    for (low, before), (high, after) in itertools.pairwise(winners):
        if after != before:
            at_low, at_high = (rungs[x][before].time / rungs[x][after].time for x in (low, high))
            work = low * 1.01 if 1 <= at_low < math.inf else _between(low, at_low, high, at_high, 1)
            found.append(Step(round(work), after))
    return tuple(found)


def crossing(speedup: Callable[[int], float], sizes: Sequence[int], unit: int = 1) -> float | None:
    """The size from which there is a gain, or None. `sizes` descend, and are multiples of `unit`.

    One narrow loss between two gains is taken for noise. No size below the last is assumed to gain.
    """
    least, seen = None, []
    for size in sizes:
        seen.append(speedup(size))
        if seen[-1] >= GAIN:
            least = size
        elif seen[-1] < _SURE_LOSS or (len(seen) > 1 and seen[-2] < GAIN):
            break
    if least is None or least == sizes[-1]:
        return least
    at = sizes.index(least)
    low, high = (sizes[at + 1], seen[at + 1]), (least, seen[at])
    middle = round(math.sqrt(low[0] * high[0]) / unit) * unit
    if low[0] < middle < high[0]:
        point = middle, speedup(middle)
        low, high = (low, point) if point[1] >= GAIN else (point, high)
    return _between(*low, *high, GAIN)


def halvings(most: int, least: int) -> list[int]:
    found = [most]
    while found[-1] > least:
        found.append(max(least, found[-1] // 2))
    return found
