"""Fit a `Timing` to the times of a contender."""

from __future__ import annotations

import itertools
import random
from collections.abc import Mapping

import torch
from torch import Tensor

from ...tuning.timing import Timing, terms
from .cases import Case, Size
from .scale import Scale

_SIZES = 40
_FEWEST_FITTED = 14  # twice the costs
_CLEAR_OF_THE_HOST = 1.25
_WORST_FIT = 0.06  # the root of the mean square of the relative errors


def scattered_sizes(case: Case, scale: Scale) -> list[Size]:
    """Calls of about the sizes at which the lead changes, whose last waves are variously full."""
    draw, sizes = random.Random(0), list[Size]()

    def between(low: float, high: float) -> float:
        return low * (high / low) ** draw.random()

    for index in range(_SIZES):
        shortest = max(scale.fewest_tokens, scale.most_tokens // 32)
        queries = keys = round(between(shortest, scale.most_tokens / 2))
        if case.kind != "causal" and index % 3:
            keys = round(between(2 * shortest, scale.most_tokens))
        share = between(1 / 24, 1 / 3) * (2 if case.kind == "causal" else 1)
        sizes.append(scale._replace(work=scale.work * share).full(case, queries, keys))
    return sizes


def _costs(shares: Tensor) -> tuple[Tensor, float]:
    """Costs, none negative, with which each row sums to about 1; and the error that is left."""
    sizes = shares.mean(0)
    scaled, used = shares / sizes, torch.ones_like(sizes)
    while True:
        costs = torch.linalg.pinv(scaled * used).sum(1) * used
        if costs.min() >= 0:
            return costs / sizes, (scaled @ costs - 1).square().mean().sqrt().item()
        used[costs.argmin()] = 0


def fit(times: Mapping[Size, float], units: int) -> Timing | None:
    """The least time is taken for the host's. None if the others follow no `Timing`."""
    host = min(times.values())
    fitted = {size: time for size, time in times.items() if time > _CLEAR_OF_THE_HOST * host}
    if len(fitted) < _FEWEST_FITTED:
        return None
    found = []
    for rows, sharing in itertools.product((128, 64, 256, 192, 32), (2, 3, 4)):
        waves = rows, units, sharing * units
        shares = [[x / time for x in terms(*waves, *size)] for size, time in fitted.items()]
        costs, error = _costs(torch.tensor(shares, dtype=torch.float64))
        found.append((error, Timing(host, *waves, *costs.tolist())))
    error, timing = min(found)
    return timing if error <= _WORST_FIT else None
