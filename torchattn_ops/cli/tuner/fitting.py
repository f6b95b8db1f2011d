"""Fit a `Timing` to the times of each contender."""

from __future__ import annotations

import itertools
import random
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor

from torchattn_ops.cli.tuner.cases import Case, Size
from torchattn_ops.cli.tuner.scale import Scale
from torchattn_ops.core.tuning.timing import Timing, terms

_SIZES = 48
_FEWEST_FITTED = 14  # twice the costs
_CLEAR_OF_THE_HOST = 1.4  # times the shortest call
_OUTLIER = 0.12  # a relative error
_WORST_FIT = 0.06  # the root of the mean square of the other errors

Times = Mapping[Size, float]


def scattered_sizes(case: Case, scale: Scale) -> list[Size]:
    """Calls of about the work at which the lead changes, whose last waves are variously full."""
    draw, sizes = random.Random(0), list[Size]()
    whatever_memory = scale._replace(elements=2**62)
    shortest = max(scale.fewest_tokens, scale.most_tokens // 48)

    def between(low: float, high: float) -> int:
        return round(low * (high / low) ** draw.random())

    for _ in range(100 * _SIZES):
        queries = keys = between(shortest, scale.most_tokens)
        if case.kind != "causal" and len(sizes) % 3:
            keys = between(shortest, scale.most_tokens)
        size = Size(between(2, 100), queries, keys)
        share = size.heads / whatever_memory.full(case, queries, keys).heads
        fits = size.heads <= scale.full(case, queries, keys).heads
        if 1 / 50 <= share <= 1 / 2 and fits and len(sizes) < _SIZES:
            sizes.append(size)
    return sizes


def _costs(shares: Tensor) -> Tensor:
    """Costs, none negative, with which each row sums to about 1."""
    sizes = shares.mean(0)
    scaled, used = shares / sizes, torch.ones_like(sizes)
    while True:
        costs = torch.linalg.pinv(scaled * used).sum(1) * used
        if costs.min() >= 0:
            return costs / sizes
        used[costs.argmin()] = 0


def _fit_waves(times: Times, waves: tuple[int, int, int]) -> tuple[float, Timing]:
    """An error, and the timing without the host's. A few outliers are fitted no further."""
    rows = [[x / time for x in terms(*waves, *size)] for size, time in times.items()]
    shares = torch.tensor(rows, dtype=torch.float64)
    errors = (shares @ _costs(shares) - 1).abs()
    kept = errors <= max(_OUTLIER, errors.quantile(0.9).item())
    costs = _costs(shares[kept])
    error = (shares[kept] @ costs - 1).square().mean().sqrt().item()
    return error, Timing(0, *waves, *costs.tolist())


def _fit(times: Times, units: int) -> tuple[float, Timing] | None:
    least = min(times.values())
    long = {size: time for size, time in times.items() if time > _CLEAR_OF_THE_HOST * least}
    if len(long) < _FEWEST_FITTED:
        return None
    forms = itertools.product((128, 64, 256, 192, 32), (2, 3, 4))
    error, timing = min(_fit_waves(long, (rows, units, many * units)) for rows, many in forms)
    waiting = [x for size, x in times.items() if size not in long and x > 1.1 * timing.at(*size)]
    return error, timing._replace(host=statistics.median_high(waiting or [least]))


def fit(times: Mapping[str, Times], units: int) -> dict[str, Timing]:
    """For the contenders whose times follow a `Timing`. They have run the same races.

    A card's heat moves all the times of a race alike, and by more than the contenders differ. So
    each race is first put at the pace that one contender's timing expects.
    """
    rough = {name: first for name in times if (first := _fit(times[name], units))}
    if not rough:
        return {}
    pacer = min(rough, key=lambda name: rough[name][1].host)
    pace, found = rough.pop(pacer)[1], {}
    for name, (_, timing) in rough.items():
        paced = dict(times[name])
        for size, time in paced.items():
            if time > _CLEAR_OF_THE_HOST * timing.host:
                paced[size] *= pace.at(*size) / times[pacer][size]
        if (again := _fit(paced, units)) and again[0] <= _WORST_FIT:
            found[name] = again[1]
    return found and {**found, pacer: pace}
