"""Select winners and thresholds from measured times."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from torchattn_ops.core.tuning.profile import Step
from torchattn_ops.measure.tune.measurement import OK, Result

GAIN = 1.02  # times faster than the exact route, to replace it
CLEAR_WIN = 1.03  # times faster than the default, to take its place
_SURE_LOSS = 0.95


def winner(results: Mapping[str, Result]) -> str | None:
    """Name the first contender, the default, unless another is clearly faster in most rounds."""
    timed = {name: result for name, result in results.items() if result.status == OK}
    if not timed:
        return None
    default, fastest = next(iter(timed)), min(timed, key=lambda name: timed[name].ms)
    rounds = list(zip(timed[fastest].rounds_ms, timed[default].rounds_ms, strict=False))
    is_steady = sum(ours >= theirs for ours, theirs in rounds) <= max(1, len(rounds) // 3)
    is_clear = timed[default].ms >= CLEAR_WIN * timed[fastest].ms
    return fastest if is_steady and is_clear else default


def _between(low: float, at_low: float, high: float, at_high: float, level: float) -> float:
    """Find where a ratio passes `level`, if it is a power of the size between these two."""
    if not (0 < at_low < level <= at_high < math.inf):
        return high
    return low * (high / low) ** (math.log(level / at_low) / math.log(at_high / at_low))


def steps(by_work: Mapping[int, Mapping[str, Result]]) -> tuple[Step, ...]:
    """Find the route for each amount of work, from measurements at some amounts."""
    winners = [(work, name) for work in sorted(by_work) if (name := winner(by_work[work]))]
    found = [Step(0, name) for _, name in winners[:1]]
    for (low, before), (high, after) in itertools.pairwise(winners):
        if after != before:
            at_low, at_high = (by_work[x][before].ms / by_work[x][after].ms for x in (low, high))
            work = low * 1.01 if 1 <= at_low < math.inf else _between(low, at_low, high, at_high, 1)
            found.append(Step(round(work), after))
    return tuple(found)


def crossing(speedup: Callable[[int], float], sizes: Sequence[int], unit: int = 1) -> float | None:
    """Find the size from which there is a gain, if any. `sizes` descend in multiples of `unit`.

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
    """List `most`, its half, and so on down to `least`."""
    found = [most]
    while found[-1] > least:
        found.append(max(least, found[-1] // 2))
    return found
