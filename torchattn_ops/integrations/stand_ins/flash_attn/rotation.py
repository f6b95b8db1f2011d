"""The arithmetic of rotary embedding, in torch's ops. Tables are [positions, rotated pairs]."""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError


def check_tables(
    cos: Tensor | None, sin: Tensor | None, x: Tensor, positions: int, prefix: str = ""
) -> tuple[Tensor, Tensor]:
    """Check that the tables suit x and cover so many positions, and return them as constants."""
    names = f"{prefix}cos and {prefix}sin"
    if cos is None or sin is None:
        raise ArgumentError(f"rotary embedding needs both {names}")
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ArgumentError(
            f"{names} must both be [positions, pairs], with at most half as many pairs as the "
            f"head dimension {x.shape[-1]}; got {list(cos.shape)} and {list(sin.shape)}"
        )
    if cos.shape[0] < positions:
        raise ArgumentError(f"{names} must cover {positions} positions, got {cos.shape[0]}")
    if not all(table.is_floating_point() and table.device == x.device for table in (cos, sin)):
        raise ArgumentError(
            f"{names} must be floating-point tensors on {x.device}, got {cos.dtype} on "
            f"{cos.device} and {sin.dtype} on {sin.device}"
        )
    return cos.detach(), sin.detach()


def rows_at(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Look positions up in the tables. One that is outside them gets the angle 0."""
    rows = positions.clamp(0, cos.shape[0] - 1)
    is_outside = (rows != positions)[..., None]
    return cos[rows].masked_fill(is_outside, 1), sin[rows].masked_fill(is_outside, 0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first channels of x [..., T, H, D] by cos and sin [..., T, pairs].

    A pair is two neighbours if `interleaved`, else channels i and i + pairs. The arithmetic is in
    fp32 at least, with one rounding to x's dtype.
    """
    pairs, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    shape, dim = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(dim)
    halves = (first * cos - second * sin).to(x.dtype), (first * sin + second * cos).to(x.dtype)
    rotated = torch.stack(halves, dim).flatten(-2)
    return rotated if 2 * pairs == x.shape[-1] else torch.cat([rotated, x[..., 2 * pairs :]], -1)


def write_back(x: Tensor, rotated: Tensor) -> Tensor:
    """Overwrite x with its rotation, and return the tensor that carries the gradient.

    flash-attention hides the write from autograd, so its callers pass leaves and results of
    `split`, on which autograd would refuse it.
    """
    if not x.requires_grad:
        return x.copy_(rotated)
    x.data.copy_(rotated.detach())
    return rotated if rotated.requires_grad else x
