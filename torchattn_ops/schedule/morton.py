"""The Morton (Z-curve) order of a 3-D token grid.

In this order 64 consecutive tokens are a 4 x 4 x 4 cube of the video rather than a strip of
one row, so that a block's mean is a better summary of it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.target import is_capturing

_BITS = 21  # for each axis, so that a code fits in an int64


def morton_order(grid: Sequence[int], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The permutation that sorts row-major (frames, height, width) tokens, and its inverse."""
    if len(grid) != 3 or not all(0 < size <= 2**_BITS for size in grid):
        raise ArgumentError(
            f"grid must be (frames, height, width), each from 1 to {2**_BITS}, got {tuple(grid)}"
        )
    bit = torch.arange(_BITS, device=device)
    z, y, x = (
        (((torch.arange(size, device=device)[:, None] >> bit) & 1) << (3 * bit)).sum(1)
        for size in grid
    )
    order = (4 * z[:, None, None] + 2 * y[:, None] + x).flatten().argsort()
    position = torch.arange(order.shape[0], device=device)
    return order, torch.empty_like(order).scatter(0, order, position)


def _order_within(
    grid: Sequence[int], start: int, tokens: int, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    order, inverse = morton_order(grid, device)
    if order.shape[0] == tokens:
        return order, inverse
    others = torch.arange(order.shape[0], tokens, device=device)
    return (torch.cat([order, others]) + start) % tokens, torch.cat([inverse, others]).roll(start)


@functools.lru_cache(maxsize=16)
def _cached_order(
    grid: tuple[int, ...], start: int, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    # Built on the CPU and copied with a wait, so it is ready for every stream.
    with torch.inference_mode(False):
        order, inverse = _order_within(grid, start, tokens, "cpu")
        return order.to(device), inverse.to(device)


def morton_order_for(
    like: Tensor, grid: Sequence[int], start: int, tokens: int
) -> tuple[Tensor, Tensor]:
    """Return the order and its inverse for a sequence whose grid starts at token `start`.

    The grid comes first, so that its cubes are whole blocks; then what followed it, then what
    preceded it. The result is cached, except while a graph is traced or captured.
    """
    if torch.compiler.is_compiling() or type(like) is not Tensor or is_capturing(like.device):
        return _order_within(grid, start, tokens, like.device)
    return _cached_order(tuple(map(int, grid)), start, tokens, like.device)


def sorted_start(first: int, count: int, start: int, tokens: int) -> int:
    """Return where a range of tokens starts after `morton_order_for` has sorted them.

    The part of the range that lies within the grid is taken to count sorted tokens already.
    """
    if first >= start:
        return first - start
    return first + tokens - start if first + count <= start else tokens - count
