"""What a profile says about a call's route."""

from __future__ import annotations

import torch

from ..backends.triton.arithmetic import padded
from ..calls import Call, Dsv4Call, SageCall, SolCall
from ..pages import is_fp8
from ..target import Target
from ..tuning import profile_for


def kind_and_work(call: Call, target: Target) -> tuple[str, int] | None:
    """The call's name in a profile's routes, and B * H * Tq * Tk * D. None if it has no name."""
    if isinstance(call, Dsv4Call):
        fp8 = is_fp8(call.window_pool) or is_fp8(call.cmp_pool)
        return f"sparse_dsv4 d{call.q.shape[-1]}" + " fp8" * fp8, call.q.numel() * call.columns()
    if isinstance(call, SageCall) and call.cu_seqlens is None:
        op, traits = "sage", " causal" * call.is_causal
    elif isinstance(call, SolCall) and call.op == "sol":
        op, traits = "sol", " content" * call.by_content
    else:
        return None
    width = padded(max(call.q.shape[-1], call.v.shape[-1]))
    traits += " fp32" * (call.q.dtype == torch.float32)
    work = call.q.numel() * call.k.shape[2 if call.layout == "HND" else 1]
    return f"{op} {call.precision_on(target)} d{width}{traits}", work


def fastest_route(call: Call, target: Target) -> str | None:
    """The `Candidate.name` that was measured to be the fastest, if any was."""
    profile = profile_for(target)
    found = kind_and_work(call, target) if profile and profile.routes else None
    return profile.route_at(*found) if profile and found else None
