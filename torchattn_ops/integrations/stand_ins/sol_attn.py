"""The function of the `sol_attn` package, with its signature."""

from __future__ import annotations

from torch import Tensor

from ...ops import sol

__all__ = ["sol_attn"]
__torchattn_ops_stand_in__ = True


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    kv_splits: int = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
) -> Tensor:
    """`torchattn_ops.sol` on [B, T, H, D], with a contiguous result."""
    return sol(
        q, k, v, scale=scale, tau=tau, thresh_type=thresh_type, kv_splits=kv_splits,
        sink_tokens=sink_tokens, sink_start=sink_start,
    ).contiguous()  # fmt: skip
