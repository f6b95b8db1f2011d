"""The backward kernels' tiles on each GPU family, chosen as those of common/tiles.py are.

`Tiles.rows` is the tokens that a program holds, and `Tiles.keys` those of one iteration.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchattn_ops.common.tiles import Offer, Tiles
from torchattn_ops.core.target import Target


class BackwardOffers(NamedTuple):
    """The choices for the two kernels, and how both keep within their registers."""

    grad_q: Offer
    grad_kv: Offer
    apart: bool  # the gradients of k and of v have a launch each
    chunk: int  # see `program.Form`


def _nvidia(family: str | None, width: int, listed: bool) -> tuple[list[Tiles], list[Tiles]]:
    if width > 128:
        return [Tiles(64, 32, warps=4)], [Tiles(64, 32, warps=4)]
    small = [Tiles(64, 64, warps=4, stages=2), Tiles(64, 32, warps=4, stages=2)]
    if family != "hopper":
        return small, small[:: -1 if width > 64 else 1]
    if listed:
        return small, small
    return [Tiles(128, 64, warps=8, stages=3), *small], [Tiles(128, 64, warps=8, stages=3), *small]


def _amd(family: str | None, width: int, listed: bool) -> tuple[list[Tiles], list[Tiles]]:
    choices = [Tiles(64, 32, warps=4), Tiles(64, 16, warps=4)]
    return choices, choices


def backward_offers(
    target: Target, dtype: torch.dtype, *, width: int, listed: bool, masked: bool
) -> BackwardOffers:
    """`width` is the larger padded head dimension. `listed`: the call is sparse."""
    apart, chunk = width > 128, 0
    if dtype == torch.float32:
        for_q = for_kv = [Tiles(32, 16, warps=4)]
        chunk = 32 * (width > 128)
    elif target.vendor == "amd":
        for_q, for_kv = _amd(target.family, width, listed)
    else:
        for_q, for_kv = _nvidia(target.family, width, listed)
    traits = f"d{width}" + " fp32" * (dtype == torch.float32) + " masked" * masked
    loop = "sparse" if listed else "sage"
    return BackwardOffers(
        Offer(f"{loop} grad_q {traits}", tuple(for_q)),
        Offer(f"{loop} grad_kv {traits}", tuple(for_kv)),
        apart,
        chunk,
    )
