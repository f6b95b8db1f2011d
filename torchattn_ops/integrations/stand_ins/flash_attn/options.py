"""Translate flash-attention's options into the ops' keywords, and the ops' LSE into its own."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core._compat.tracing import holds
from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError


def _window(window_size: Any, causal: bool, keys: int) -> tuple[Any, Any] | None:
    """Return the ops' `window`. A side that is negative, or at least `keys`, is no limit."""
    try:
        left, right = (
            side if isinstance(side, (int, torch.SymInt)) else operator.index(side)
            for side in window_size
        )
    except (TypeError, ValueError):
        raise ArgumentError(
            f"window_size must be two integers, (left, right), with -1 for no limit, got "
            f"{window_size!r}"
        ) from None
    left = -1 if left < 0 or holds(left >= keys) else left
    right = -1 if causal or right < 0 or holds(right >= keys) else right
    return None if left == right == -1 else (left, right)


def op_keywords(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    *,
    keys: int,
) -> dict[str, Any]:
    """Return `is_causal`, `scale`, `window` and `softcap`, or raise for what no op can honour.

    `keys` is the length of the longest sequence of keys. flash-attention aligns to the last key,
    so a dense op needs `align="lower_right"` as well.
    """
    if plain(dropout_p) != 0:
        raise ArgumentError(
            f"the flash_attn stand-in has no dropout, got dropout_p={dropout_p}; pass 0, or set "
            "the model's attention dropout to 0"
        )
    if alibi_slopes is not None:
        raise ArgumentError(
            "the flash_attn stand-in has no ALiBi; in place of alibi_slopes, pass the bias as "
            "attn_mask to scaled_dot_product_attention or torchattn_ops.sage"
        )
    scale, softcap = plain(softmax_scale), plain(softcap)
    for name, value in (("softmax_scale", scale), ("softcap", softcap)):
        if not (value is None or isinstance(value, (int, float, torch.SymFloat))):
            raise ArgumentError(f"{name} must be a number, got {type(value).__name__}")
    return {
        "is_causal": bool(causal),
        "scale": scale,
        "window": _window(window_size, causal, keys),
        "softcap": None if softcap is None or softcap <= 0 else softcap,
    }


def longest_length(max_seqlen: int | Tensor, bound: int) -> int:
    """Read a tensor as flash-attention does. In a graph, any upper bound serves the ops as well."""
    if not isinstance(max_seqlen, Tensor):
        return max_seqlen
    return bound if is_dynamo_compiling() else int(max_seqlen)


def flash_lse(lse: Tensor) -> Tensor:
    """Return an op's LSE as flash-attention gives it: contiguous, +inf where no key is visible."""
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()
