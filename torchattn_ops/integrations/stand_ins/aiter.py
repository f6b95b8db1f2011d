"""aiter's two gfx1201 functions, with their signatures, for an aiter that lacks them."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.replaced import replace
from torchattn_ops.ops import sage, sol


def _refuse_fusion(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ArgumentError(
                f"the aiter stand-in cannot honour {name}; apply the norm and the rotary "
                "embedding to query and key before the call"
            )


def gfx1201_sage_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax_scale: float | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    cosine: Tensor | None = None,
    sine: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "asm",
) -> Tensor:
    """`sage` on [B, T, H, D], with a contiguous result. `backend` names one of aiter's kernels."""
    _refuse_fusion(query_weight=query_weight, key_weight=key_weight, cosine=cosine, sine=sine)
    return sage(query, key, value, scale=softmax_scale, tensor_layout="NHD").contiguous()


def gfx1201_sol_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tau: float = 1.0,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    softmax_scale: float | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    cosine: Tensor | None = None,
    sine: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "asm",
) -> Tensor:
    """`sol` on [B, T, H, D], with a contiguous result."""
    _refuse_fusion(query_weight=query_weight, key_weight=key_weight, cosine=cosine, sine=sine)
    return sol(
        query, key, value, scale=softmax_scale, tau=tau, sink_tokens=sink_tokens,
        sink_start=sink_start,
    ).contiguous()  # fmt: skip


def _no_such_name(name: str) -> Any:
    raise AttributeError(
        f"aiter is not installed, and its stand-in has no {name!r}. Install ROCm/aiter, or set "
        "TORCHATTN_OPS_NO_STAND_IN=aiter if the program can do without it"
    )


def serve() -> None:
    """Add what the module, which has been imported, lacks."""
    module = sys.modules["aiter"]
    ours = (gfx1201_sage_attention, gfx1201_sol_attention)
    lacking: dict[str, Any] = {f.__name__: f for f in ours if not hasattr(module, f.__name__)}
    if hasattr(module, "__torchattn_ops_stand_in__"):
        lacking["__getattr__"] = _no_such_name
    replace(module, lacking)
