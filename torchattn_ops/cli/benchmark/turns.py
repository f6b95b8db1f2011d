"""Time calls in turns, so that a card's heat and a host's load fall on all of them alike."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

_Who = TypeVar("_Who", bound=Hashable)
LEAST_ROUNDS, MOST_ROUNDS = 3, 9


def take_turns(
    entrants: Sequence[_Who],
    turn: Callable[[_Who, int], float | None],
    budget_ms: float,
    pause_ms: float = 0.0,
) -> dict[_Who, list[float]]:
    """Each entrant's milliseconds a call, in each round.

    `turn` makes a number of calls, `pause_ms` apart, and gives the time of one, or None if that
    entrant is to be dropped. Each gets about `budget_ms`, but at least one call in each round.
    """
    once = {who: ms + pause_ms for who in entrants if (ms := turn(who, 1))}
    affordable = int(budget_ms / max(once.values(), default=1))
    rounds = min(max(affordable, LEAST_ROUNDS), MOST_ROUNDS)
    times: dict[_Who, list[float]] = {who: [] for who in once}
    order = random.Random(0)  # a rotation would give each entrant the same predecessor every time
    for _ in range(rounds):
        for who in order.sample(list(times), len(times)):
            if ms := turn(who, max(1, int(budget_ms / rounds / once[who]))):
                times[who].append(ms)
            else:
                del times[who]
    return times


def speed_over(own: Sequence[float], other: Sequence[float]) -> float | None:
    """The median of the rounds' ratios. None if either was not timed."""
    if not own or not other:
        return None
    return statistics.median(theirs / ours for ours, theirs in zip(own, other, strict=True))
