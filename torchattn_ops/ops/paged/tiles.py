"""The tile sizes of the paged kernel. In a list, the default comes first."""

from __future__ import annotations

import torch

from torchattn_ops.common.tiles import Offer, Tiles
from torchattn_ops.core.arithmetic import power_of_two
from torchattn_ops.core.target import Target

MAX_HEAD_DIM = 512


def paged_offer(target: Target, dtype: torch.dtype, *, width: int, rows: int) -> Offer:
    """List the tiles for a call with so many `rows`, queries times group, for each KV head."""
    is_fp32 = dtype == torch.float32
    most = 16 if width > 256 else 64 if width > 128 or is_fp32 else 128
    rows = 16 if rows <= 16 else min(max(power_of_two(rows), 64), most)
    if is_fp32 or width > 256:
        choices = [Tiles(rows=rows, keys=16, warps=4)]
    elif target.vendor == "amd":
        choices = [Tiles(rows=rows, keys=32, warps=max(rows // 16, 4))]
    else:
        choices = [
            Tiles(rows=rows, keys=64 if width <= 128 else 32, warps=max(rows // 16, 4), stages=3)
        ]
    return Offer(f"paged_attention d{width} rows{rows}" + " fp32" * is_fp32, tuple(choices))
