"""The strides of an op's tensors. Its output's follow the memory order of its queries."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import holds


def _memory_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Sort the dimensions from outermost to innermost. In a tie, one of size 1 is the inner."""

    def is_outside(a: int, b: int) -> bool:
        tied = holds(sizes[b] == 1) and not holds(sizes[a] == 1) and holds(strides[a] == strides[b])
        return tied or holds(strides[a] > strides[b])

    # A broadcast dimension has no place in memory, so it keeps its logical place.
    places = [dim for dim, stride in enumerate(strides) if not holds(stride == 0)]
    ordered: list[int] = []
    for dim in places:
        at = 0
        while at < len(ordered) and not is_outside(dim, ordered[at]):
            at += 1
        ordered.insert(at, dim)
    return [ordered.pop(0) if dim in places else dim for dim in range(len(strides))]


def output_strides(like: Sequence[int], strides: Sequence[int], channels: int) -> tuple[int, ...]:
    """Dense strides for the shape `like` with `channels` last, in the order of `strides`."""
    if len(like) == 4 and type(sum(like) + sum(strides) + channels) is int:  # a fast path
        (_, first, second, _), (a, b, c, d) = like, strides
        if first and second and channels:
            if a > b > c > d > 0:
                return first * second * channels, second * channels, channels, 1
            if a > c > b > d > 0:
                return first * second * channels, channels, first * channels, 1
    shape = (*like[:-1], channels)
    result, stride = [0] * len(shape), 1
    for dim in reversed(_memory_order(like, strides)):
        result[dim] = stride
        stride = stride * torch.sym_max(shape[dim], 1)
    return tuple(result)


def output_like(q: Tensor, channels: int) -> Tensor:
    """An uninitialised output with q's dtype and order of dimensions in memory."""
    strides = output_strides(q.shape, q.stride(), channels)
    return q.new_empty_strided((*q.shape[:-1], channels), strides)


def strides_of(rank: int, *either: Tensor | None) -> tuple[int, ...]:
    """The strides of the tensor that is given, if any, with zeros for the dimensions it lacks."""
    strides = next((tensor.stride() for tensor in either if tensor is not None), ())
    return (0,) * (rank - len(strides)) + strides
