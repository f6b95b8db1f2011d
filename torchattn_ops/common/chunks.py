"""Cut work into pieces whose temporaries have a bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch


def budget(device: torch.device) -> int:
    """Elements in one temporary: what stays in a CPU's cache, or keeps a GPU busy."""
    return 2**21 if device.type == "cpu" else 2**25


def spans(count: int, cost: int, device: torch.device, least: int = 1) -> Iterator[slice]:
    """Slices of `range(count)`, for items that take `cost` elements each."""
    step = max(least, budget(device) // max(cost, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def grid_spans(
    outer: int, inner: int, cost: int, device: torch.device
) -> Iterator[tuple[slice, slice]]:
    """The same over two dimensions, such as batch and heads."""
    return itertools.product(spans(outer, inner * cost, device), spans(inner, cost, device))


def scaled(span: slice, factor: int) -> slice:
    """The query heads that belong to a span of KV heads."""
    return slice(span.start * factor, span.stop * factor)
