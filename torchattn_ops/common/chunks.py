"""Split the `torch` backend's work into slices whose temporaries have a bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch


def budget(device: torch.device) -> int:
    """The elements in one temporary: few enough for a CPU's cache, or enough to fill a GPU."""
    return 2**21 if device.type == "cpu" else 2**25


def slices(count: int, cost: int, device: torch.device, least: int = 1) -> Iterator[slice]:
    """Split `range(count)` into slices within the budget, if an item takes `cost` elements."""
    step = max(least, budget(device) // max(cost, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def grid_slices(
    outer: int, inner: int, cost: int, device: torch.device
) -> Iterator[tuple[slice, slice]]:
    """Like `slices`, over two dimensions, such as batch and heads."""
    return itertools.product(slices(outer, inner * cost, device), slices(inner, cost, device))


def query_heads(kv_heads: slice, group: int) -> slice:
    """The query heads that share these KV heads, with `group` of them to each (GQA)."""
    return slice(kv_heads.start * group, kv_heads.stop * group)
