"""`flash_attn.ops.triton.rotary`: rotary embedding of a batch, or of packed sequences."""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.flash_attn.rotation import (
    check_tables,
    rotate,
    rows_at,
    write_back,
)

__all__ = ["apply_rotary"]


def _packed_positions(total: int, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    """Each packed token's position, or -1 if it belongs to no sequence."""
    tokens = torch.arange(total, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    owners = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    shifts = (offsets - cu_seqlens[:-1])[owners]
    return torch.where((tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1]), tokens + shifts, -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate x [B, T, H, D], or with `cu_seqlens` [total, H, D]; backwards if `conjugate`.

    A sequence's first token stands at `seqlen_offsets`, an int or [B].
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ArgumentError(
            f"x must be [B, T, H, D], or with cu_seqlens [total, H, D]; got {list(x.shape)}"
        )
    if cu_seqlens is None:
        count, longest = x.shape[:2]
    elif max_seqlen is None:
        raise ArgumentError("cu_seqlens needs max_seqlen, the length of the longest sequence")
    else:
        count, longest = cu_seqlens.shape[0] - 1, max_seqlen
    if isinstance(seqlen_offsets, Tensor):
        start, is_valid = 0, seqlen_offsets.shape == (count,)
    else:
        start, is_valid = seqlen_offsets, seqlen_offsets >= 0
    if not is_valid:
        raise ArgumentError(
            f"seqlen_offsets must be an int that is not negative, or a tensor [{count}]; got "
            f"{getattr(seqlen_offsets, 'shape', seqlen_offsets)}"
        )
    cos, sin = check_tables(cos, sin, x, start + longest)

    if cu_seqlens is not None:
        cos, sin = rows_at(cos, sin, _packed_positions(x.shape[0], cu_seqlens, seqlen_offsets))
    elif isinstance(seqlen_offsets, Tensor):
        steps = torch.arange(longest, device=x.device)
        cos, sin = rows_at(cos, sin, seqlen_offsets[:, None] + steps)
    else:
        cos, sin = cos[start : start + longest], sin[start : start + longest]
    rotated = rotate(x, cos, -sin if conjugate else sin, interleaved)
    return write_back(x, rotated) if inplace else rotated
