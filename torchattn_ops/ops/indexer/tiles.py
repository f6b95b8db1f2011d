"""The tile sizes of the indexer's kernels.

Those for Hopper come from timing an H100, and those for AMD from the compiled code, where nothing
spills.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchattn_ops.common.tiles import Tiles
from torchattn_ops.core.arithmetic import power_of_two
from torchattn_ops.core.limits import limits
from torchattn_ops.core.target import Target

MAX_HEADS, MAX_DIM, MAX_TOPK = 128, 256, 4096


def score_tiles(target: Target, dtype: torch.dtype, *, width: int, rows: int) -> Tiles:
    """Return the tiles for dots in `dtype`, if a sequence has so many `rows`: queries times heads."""
    rows, row_bytes = max(power_of_two(rows), 16), width * dtype.itemsize
    if target.vendor == "amd":
        return Tiles(rows=min(rows, 128 if row_bytes <= 256 else 64), keys=32, warps=8)
    if row_bytes > 256:
        return Tiles(rows=min(rows, 64), keys=32, warps=4)
    return Tiles(rows=min(rows, 128), keys=64, warps=4, stages=3)


class Chunk(NamedTuple):
    """The scores that one program of `select_kernel` holds in registers, and its warps."""

    size: int
    warps: int


def select_chunk(target: Target, topk: int) -> Chunk:
    """Return a chunk of at least four times `topk`, so that each level leaves a quarter at most."""
    size = max(limits.indexer_chunk, 4 * power_of_two(topk))
    return Chunk(size=size, warps=max(1, min(size // 512, 16)))
