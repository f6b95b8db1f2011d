"""The tile sizes of the portable DSV4 kernel. In a tuple, the default comes first."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from torchattn_ops.common.tiles import Tiles
from torchattn_ops.core.arithmetic import padded, power_of_two
from torchattn_ops.core.target import Target


class WarpSplit(NamedTuple):
    """The size of a program whose warps split the channels; see mainloop_amd.py."""

    warps: int
    threads: int


def dsv4_warp_split(target: Target, dtype: torch.dtype, dim: int) -> WarpSplit | None:
    """Return how the warps split the channels, or None if they do not.

    A warp takes at least 32 channels, and Q must fit the registers.
    """
    if target.vendor != "amd" or dtype == torch.float32 or not 32 < dim <= 512:
        return None
    warps = min(8, padded(dim) // 32)
    return WarpSplit(warps=warps, threads=warps * (64 if target.family == "cdna" else 32))


def dsv4_has_few_queries(target: Target, queries: int) -> bool:
    """Return whether there are so few queries that only small tiles can fill the GPU."""
    return queries * 64 <= target.compute_units


@functools.lru_cache(maxsize=64)
def dsv4_tiles(
    target: Target,
    dtype: torch.dtype,
    *,
    dim: int,
    heads: int,
    few_queries: bool,
    standard: bool,
    fp8: bool,
) -> tuple[Tiles, ...]:
    """List the portable kernel's tiles.

    `standard` means rows of 512 aligned, contiguous channels.
    """
    medium = Tiles(rows=32, keys=32, warps=8)
    if dtype == torch.float32:
        choices = [Tiles(rows=16, keys=16, warps=8)]
    elif warp_split := dsv4_warp_split(target, dtype, dim):
        # RDNA3's operands take twice the registers, so 32 heads would spill.
        heights = [16] if target.family == "rdna3" else [16, 32] if few_queries else [32, 16]
        choices = [Tiles(rows=rows, keys=32, warps=warp_split.warps) for rows in heights]
    elif few_queries:
        choices = [Tiles(rows=16, keys=32, warps=8), Tiles(rows=16, keys=16, warps=8), medium]
    elif target.family == "cdna":
        choices = [Tiles(rows=64, keys=32, warps=8), Tiles(rows=64, keys=16, warps=8), medium]
    elif target.vendor == "amd":
        choices = [Tiles(rows=64, keys=32, warps=16), medium, Tiles(rows=64, keys=16, warps=8)]
    elif fp8:  # a second stage would hold the FP8 bytes beside their dequantised rows
        choices = [medium, medium._replace(rows=16)]
    elif target.family == "hopper" and standard:
        # Only pipelined tiles are safe: see `Format.values_first`.
        choices = [
            Tiles(rows=64, keys=64, warps=8, stages=2),
            Tiles(rows=64, keys=32, warps=8, stages=3),
        ]
    else:
        choices = [medium._replace(stages=2), Tiles(rows=16, keys=32, warps=4, stages=2)]
    rows = max(16, power_of_two(heads))
    return tuple(dict.fromkeys(c._replace(rows=min(c.rows, rows)) for c in choices))


def dsv4_chunk(target: Target, dtype: torch.dtype, block_d: int) -> int:
    """Return the channels in one dot of Q with the gathered rows. Fewer need fewer registers."""
    if target.family == "rdna3":
        return 32
    return min(block_d, 64 if target.vendor == "amd" or dtype == torch.float32 else 512)
