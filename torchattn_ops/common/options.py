"""Checks of the options that several ops have: `window`, `softcap` and `attn_sink`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.checks import FLOAT_DTYPES, MAX_TOKENS, check_tensor
from torchattn_ops.core.errors import ArgumentError


def checked_window(window: Sequence[int] | None) -> tuple[int | None, int | None]:
    """Return a window's sides, with None for no limit."""
    if window is None:
        return None, None
    if len(window) != 2 or min(window) < -1:
        raise ArgumentError(
            f"window must be (left, right), each a number of keys or -1 for no limit, got {window}"
        )
    left, right = (side if 0 <= side < MAX_TOKENS else None for side in window)
    return left, right


def check_softcap(softcap: float | None) -> None:
    if isinstance(softcap, (int, float)) and not 1e-6 <= softcap <= 1e12:
        raise ArgumentError(
            f"softcap must be between 1e-6 and 1e12, or None for no cap, got {softcap}"
        )


def check_sink(sink: Tensor | None, q: Tensor, heads: int) -> None:
    if sink is None:
        return
    check_tensor("attn_sink", sink, "[H]", 1, FLOAT_DTYPES, q)
    if certainly(sink.shape[0] != heads):
        raise ArgumentError(
            f"attn_sink must have one logit for each of q's {heads} heads, got {sink.shape[0]}"
        )
