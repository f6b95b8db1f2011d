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
    chunk: int  # see `program.Form` for this and the next
    q_in_registers: bool
    fixes_strides: bool  # `Form.token_strides` are compiled in


class _Choices(NamedTuple):
    for_q: list[Tiles]
    for_kv: list[Tiles]
    apart: bool = False
    chunk: int = 0
    q_in_registers: bool = False
    fixes_strides: bool = False


def _hopper(width: int, listed: bool) -> _Choices:
    square, large = Tiles(64, 64, warps=4, stages=2), Tiles(128, 64, warps=8, stages=3)
    if listed:  # a list's entry takes a stage of its own, so five stages load two tiles ahead
        ahead = square._replace(stages=5)
        if width > 64:
            for_kv = [square._replace(stages=3), ahead._replace(keys=32)]
            return _Choices([ahead, square], for_kv, q_in_registers=True, fixes_strides=True)
        return _Choices([ahead._replace(registers=168), square], [ahead, square])
    if width > 64:
        return _Choices([large, square], [large, square])
    capped = square._replace(stages=3, registers=168)
    return _Choices([capped, large], [capped, square._replace(keys=128), large])


def _nvidia(family: str | None, width: int, listed: bool, masked: bool) -> _Choices:
    narrow = Tiles(64, 32, warps=4, stages=2)
    if width > 128:
        return _Choices([narrow._replace(stages=1)], [narrow._replace(stages=1)], apart=True)
    if family == "hopper" and not masked:
        return _hopper(width, listed)
    choices = [narrow, narrow._replace(keys=64)]
    if family == "hopper":
        return _Choices(choices[::-1] if width > 64 else choices, choices)
    return _Choices(choices, choices, apart=width > 64)


def _amd(family: str | None, width: int, listed: bool, masked: bool) -> _Choices:
    """On RDNA a wave has 256 registers, and RDNA3 holds each operand of a WMMA twice."""
    narrow, wide = Tiles(64, 16, warps=4), Tiles(64, 32, warps=4)
    if family == "cdna":
        return _Choices([wide, narrow], [wide, narrow], apart=width > 128)
    choices = [narrow, wide] if listed else [narrow, wide, Tiles(128, 16, warps=8)]
    if family == "rdna4" and width <= 64:
        return _Choices(choices if masked else [wide, narrow], choices)
    if family == "rdna4" and width <= 128 and not masked:
        # With eight waves, each has half as much of a visited tile to load.
        return _Choices(choices, choices if listed else choices[::-1], apart=True)
    return _Choices(choices, choices, apart=width > 64, chunk=64 if width > 32 else 0)


def backward_offers(
    target: Target, dtype: torch.dtype, *, width: int, listed: bool, masked: bool
) -> BackwardOffers:
    """Return a call's choices. `width` is the larger padded head dimension; `listed` is sparse."""
    if dtype == torch.float32:
        tiles = [Tiles(64 if target.vendor == "amd" else 32, 16, warps=4)]
        is_tight = width > 64 or target.vendor == "amd"
        choices = _Choices(tiles, tiles, apart=is_tight, chunk=32 if is_tight else 0)
    else:
        choose = _amd if target.vendor == "amd" else _nvidia
        choices = choose(target.family, width, listed, masked)
    traits = f"d{width}" + " fp32" * (dtype == torch.float32) + " masked" * masked
    loop = "sparse" if listed else "sage"
    return BackwardOffers(
        Offer(f"{loop} grad_q {traits}", tuple(choices.for_q)),
        Offer(f"{loop} grad_kv {traits}", tuple(choices.for_kv)),
        *choices[2:],
    )
