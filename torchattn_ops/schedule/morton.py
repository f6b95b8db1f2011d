"""The Morton (Z-curve) order of a 3-D token grid.

In this order 64 consecutive tokens are a 4 x 4 x 4 cube of the video rather than a strip of
one row, so that a block's mean is a better summary of it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..target import is_capturing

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


@functools.lru_cache(maxsize=16)
def _cached_order(grid: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    # Built on the CPU and copied with a wait, so it is ready for every stream.
    with torch.inference_mode(False):
        order, inverse = morton_order(grid)
        return order.to(device), inverse.to(device)


def morton_order_for(tokens: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`morton_order` on the device of `tokens`; from a cache unless a graph is being recorded."""
    if torch.compiler.is_compiling() or type(tokens) is not Tensor or is_capturing(tokens.device):
        return morton_order(grid, tokens.device)
    return _cached_order(tuple(map(int, grid)), tokens.device)
