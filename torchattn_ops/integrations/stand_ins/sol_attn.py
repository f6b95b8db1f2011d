"""The functions of the `sol_attn` package, with their signatures."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from torchattn_ops.core.errors import BackendError
from torchattn_ops.ops import explain, sol

__all__ = ["__getattr__", "get_sol_attn_backend", "sol_attn"]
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
    compile_bucket_size: int | None = None,
) -> Tensor:
    """`torchattn_ops.sol` on [B, T, H, D], with a contiguous result.

    `compile_bucket_size` has no effect: our kernels are not compiled for each length.
    """
    options: dict[str, Any] = {"tau": tau, "thresh_type": thresh_type, "kv_splits": kv_splits}
    options.update(sink_tokens=sink_tokens, sink_start=sink_start)
    return sol(q, k, v, scale=scale, **options).contiguous()


def get_sol_attn_backend(device: torch.device | str | int | None = None) -> str:
    """Name the backend that a typical call gets on the device: "triton", "aiter" or "torch"."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    q = torch.empty(1, 128, 1, 128, dtype=torch.bfloat16, device=device)
    route = explain("sol", q, q, q)
    if route.backend is None:
        raise BackendError(f"no backend can serve sol on {q.device}: {route.refused}")
    return route.backend


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"the sol_attn stand-in has no {name!r}, nor any of that package's private names. "
        'In LightX2V\'s sol_attn_setting, set "compile_mode": "default"'
    )
