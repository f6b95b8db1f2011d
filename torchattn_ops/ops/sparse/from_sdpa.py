"""Fit a call in SDPA's terms to the ops, for the SDPA replacement and the schedule.

`by_strides` says whether a mask that was expanded counts as the one that it was expanded from.
In an export it must not, because the program checks no strides.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core._compat.tracing import certainly, holds

TOO_FEW_QUERIES = f"fewer than {SOL_BLOCK} queries against more keys, as in decoding"
NO_KEY_MASK = "an attn_mask that is not over keys alone"


def has_enough_queries(queries: int, keys: int) -> Any:
    """Whether Sol suits the lengths. In decoding it loses much accuracy, and gains no time."""
    return (queries == keys) | (queries >= SOL_BLOCK)


def _is_shared(mask: Tensor, dim: int, by_strides: bool) -> bool:
    """Whether the mask is broadcast along `dim`."""
    if mask.ndim < -dim or certainly(mask.shape[dim] == 1):
        return True
    return by_strides and holds(mask.stride(dim) == 0)


def has_one_row(mask: Tensor, by_strides: bool) -> bool:
    """Whether all queries share a row, which Sage serves almost as fast as no mask."""
    return _is_shared(mask, -2, by_strides)


def is_key_mask(mask: Tensor, keys: int, by_strides: bool, by_head: bool) -> bool:
    """Whether a mask that broadcasts to [..., H, Tq, Tk] has one row, or one for each head.

    A row for each head counts only with `by_head`.
    """
    if not (has_one_row(mask, by_strides) and (by_head or _is_shared(mask, -3, by_strides))):
        return False
    return (
        mask.ndim > 0 and not certainly(mask.shape[-1] != keys) and not holds(mask.shape[-1] == 1)
    )


def as_key_mask(mask: Tensor, by_strides: bool) -> Tensor:
    """View a mask that `is_key_mask`, of at most four dimensions, as [B or 1, H or 1, 1, Tk]."""
    for _ in range(4 - mask.ndim):
        mask = mask.unsqueeze(0)
    if not certainly(mask.shape[1] == 1) and _is_shared(mask, -3, by_strides):
        mask = mask[:, :1]
    return mask if certainly(mask.shape[2] == 1) else mask[:, :, :1]


def with_key_mask(
    sol: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Call `sol` with a mask from `as_key_mask`.

    If the mask has a row for each head, the heads are folded into the batch. nn.MultiheadAttention
    and diffusers' older processors repeat their padding masks in that way.
    """
    if mask is None or certainly(mask.shape[1] == 1):
        return sol(q, k, v, mask, **options)
    tokens_first = options["tensor_layout"] == "NHD"
    if tokens_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    tensors = q, k, v, mask.expand(*q.shape[:2], -1, -1)
    options["tensor_layout"] = "HND"
    out = sol(*(x.flatten(0, 1).unsqueeze(1) for x in tensors), **options)
    out = out.squeeze(1).unflatten(0, q.shape[:2])
    if holds(q.stride(0) > q.stride(2)) and holds(q.stride(2) > q.stride(1)):  # q's order in memory
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out.transpose(1, 2) if tokens_first else out
