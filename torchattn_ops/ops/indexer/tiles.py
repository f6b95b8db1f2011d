"""The tile sizes of the indexer's kernels.

Those for NVIDIA come from timing an H200, and those for AMD from the compiled code, where nothing
spills.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchattn_ops.common.tiles import Tiles
from torchattn_ops.core.arithmetic import padded, power_of_two
from torchattn_ops.core.limits import limits
from torchattn_ops.core.target import Target

MAX_HEADS, MAX_TOPK = 128, 4096


def score_tiles(
    target: Target, dtype: torch.dtype, *, heads: int, one_query: bool, is_encoded: bool
) -> Tiles:
    """Return the tiles for dots in `dtype`. Their rows are the heads of one query, or of several.

    `one_query`: no two queries share their keys. `is_encoded`: the kernel must decode the keys.
    """
    rows = max(power_of_two(heads), 16) if one_query or dtype == torch.float32 else MAX_HEADS
    if dtype == torch.float32:
        return Tiles(rows=rows, keys=32, warps=8)
    if target.vendor == "amd":
        keys = 32 if target.family == "rdna3" else 64
        return Tiles(rows=rows, keys=keys, warps=min(rows // 16 * keys // 16, 8))
    return Tiles(rows=rows, keys=64, warps=4, stages=1 if is_encoded else 2)


def score_channels(dtype: torch.dtype, dim: int) -> int:
    """Return the channels in one dot: all of them, if Q then fits the registers."""
    return 16 if dtype == torch.float32 else padded(dim) if dim <= 128 else 32


class Chunk(NamedTuple):
    """The scores that one program of `indexer_select_kernel` holds in registers."""

    size: int
    most_kept: int  # a power of two that covers `topk`
    warps: int


def select_chunk(target: Target, topk: int, width: int) -> Chunk:
    """Return a chunk that holds the whole `width`, or of which a level keeps a quarter at most."""
    most_kept = power_of_two(topk)
    size = min(max(limits.indexer_chunk, 4 * most_kept), max(power_of_two(width), 1024))
    for_each_warp = 512 if target.vendor == "amd" else 1024
    return Chunk(size=size, most_kept=most_kept, warps=min(max(size // for_each_warp, 4), 16))
