"""The tile sizes of the paged kernel.

Those for Hopper come from timing an H200, and those for AMD from the compiled code, where nothing
spills. Other NVIDIA GPUs get what fits their shared memory. Decoding takes 16 rows, the fewest
that a dot can have.
"""

from __future__ import annotations

import torch

from torchattn_ops.common.tiles import Tiles
from torchattn_ops.core.target import Target

MAX_HEAD_DIM = 512


def _amd_tiles(family: str | None, width: int, rows: int) -> Tiles:
    if width > 256:
        return Tiles(rows=16, keys=16, warps=8)
    if rows <= 16:
        return Tiles(rows=16, keys=32, warps=2 if width <= 128 else 4)
    if width > 128:
        return Tiles(rows=32 if family == "rdna3" else 64, keys=16, warps=4)
    rows = 64 if rows <= 64 else 128
    keys = 16 if family == "rdna3" and width > 64 else 32
    return Tiles(rows=rows, keys=keys, warps=4 if family == "cdna" else rows // 16)


def _nvidia_tiles(family: str | None, width: int, rows: int) -> Tiles:
    if width > 256:
        return Tiles(rows=16, keys=16, warps=4, stages=3)
    if rows <= 16:
        return Tiles(rows=16, keys=64 if width <= 128 else 16, warps=2, stages=3)
    if family != "hopper":
        return Tiles(rows=64, keys=32, warps=4, stages=3 if width <= 128 else 2)
    if rows <= 64:
        return Tiles(rows=64, keys=64 if width <= 128 else 32, warps=4, stages=3)
    return Tiles(rows=128, keys=64, warps=4 if width <= 64 else 8, stages=3 if width <= 128 else 2)


def paged_tiles(
    target: Target, dtype: torch.dtype, *, width: int, rows: int, page_size: int | None
) -> Tiles:
    """Return the tiles for a call with so many `rows`, queries times group, for each KV head."""
    if dtype == torch.float32:
        rows = 16 if rows <= 16 or width > 128 else 32
        return Tiles(rows=rows, keys=16, warps=8 if target.vendor == "amd" else 4)
    if target.vendor == "amd":
        return _amd_tiles(target.family, width, rows)
    tiles = _nvidia_tiles(target.family, width, rows)
    if page_size and page_size % tiles.keys and tiles.keys < 32 * tiles.warps:
        # Each key's page is loaded first. With threads to spare, Triton gives that half the stages.
        return tiles._replace(stages=2 * tiles.stages - 1)
    return tiles


def paged_chunk(target: Target, dtype: torch.dtype, width: int) -> int:
    """Return the channels in one dot of Q with K: all of them, if Q fits the registers."""
    if target.vendor == "amd" and dtype == torch.float32:
        return 16
    return 64 if width * dtype.itemsize > (256 if target.vendor == "amd" else 1024) else width
