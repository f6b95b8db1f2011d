"""Sage and Sol on gfx1201, through ROCm's aiter."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.adapters import optional
from torchattn_ops.adapters.guarded import GuardedPlan, size_refusal
from torchattn_ops.adapters.guards import Options
from torchattn_ops.common.visibility import ALL_KEYS
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.target import Target, is_capturing
from torchattn_ops.ops.dense.spec import SageCall
from torchattn_ops.ops.sparse.spec import SolCall

_FUNCTIONS = {"sage": "gfx1201_sage_attention", "sol": "gfx1201_sol_attention"}
_HEAD_DIM = 128
_MAX_SOL_TOKENS = 262_144


@functools.lru_cache(maxsize=8)
def _takes_scale(function: Callable[..., Any]) -> bool:
    return "softmax_scale" in inspect.signature(function).parameters


def _has_default_scale(call: SageCall | SolCall) -> bool:
    return math.isclose(call.scale, _HEAD_DIM**-0.5, rel_tol=1e-6)


def _option_refusal(call: SageCall | SolCall) -> str | None:
    if call.precision not in ("auto", "int8_fp8"):
        return f"it computes only precision 'int8_fp8', not {call.precision!r}"
    if call.attn_mask is not None:
        return "it takes no attn_mask"
    if isinstance(call, SageCall):
        if not call.is_like_sdpa():
            return "it has no window, align, softcap or attn_sink"
        return "it has no causal mask (is_causal)" if call.visibility != ALL_KEYS else None
    if call.by_content:
        return "it has only grouping 'position', not 'content'"
    if call.keep is not None:
        return "it chooses blocks by tau, and has no keep"
    if not (call.neighbours and call.summaries):
        return "it always has neighbours and summaries"
    if call.thresh_type != "diag":
        return f"it has only thresh_type 'diag', not {call.thresh_type!r}"
    if call.exact_sink_queries and call.sink_tokens:
        return "it has no exact_sink_queries"
    if call.heads_first(call.q).shape[2] > _MAX_SOL_TOKENS:
        return f"its Sol takes at most {_MAX_SOL_TOKENS} tokens"
    if is_capturing(call.device):
        return "its Sol copies a number from the host in each call, which a graph cannot capture"
    return None


def _tensor_refusal(call: SageCall | SolCall) -> str | None:
    if call.q.dtype != torch.bfloat16:
        return f"it needs dtype torch.bfloat16, not {call.q.dtype}"
    if call.q.shape[3] != _HEAD_DIM:
        return f"it needs head dimension {_HEAD_DIM}, not {call.q.shape[3]}"
    if not call.q.shape == call.k.shape == call.v.shape:
        return "it needs q, k and v of one shape: no grouped heads, Tq != Tk or Dv != D"
    return size_refusal(call)


def refusal(call: Call, target: Target, named: bool) -> str | None:
    """Why aiter cannot serve the call, or None if it can."""
    if target.arch != "gfx1201":
        return f"its kernels are for gfx1201 only, and this is {target.arch}"
    name = _FUNCTIONS.get(call.op)
    if name is None or not isinstance(call, (SageCall, SolCall)):
        return f"it serves sage and sol, not {call.op}"
    module = optional.load("aiter", target)
    if isinstance(module, str):
        return module
    function = getattr(module, name, None)
    if function is None:
        return f"this aiter has no {name}; it must be a build of ROCm/aiter with that function"
    if not _has_default_scale(call) and not _takes_scale(function):
        return f"this build's {name} has no softmax_scale, so scale must be the default"
    return _option_refusal(call) or _tensor_refusal(call)


def plan(call: Any, target: Target) -> Callable[..., Result]:
    """Wrap aiter's function in the adapters' guards, for a call that `refusal` accepted."""
    import aiter

    name, keywords = _FUNCTIONS[call.op], {}
    if call.op == "sol":
        keywords = {"tau": call.tau, "sink_tokens": call.sink_tokens, "sink_start": call.sink_start}
    if call.op == "sol" or _takes_scale(getattr(aiter, name)):
        keywords["softmax_scale"] = call.scale

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        try:
            return getattr(aiter, name)(q, k, v, **keywords)
        except SystemExit as error:  # a failed build on first use must not end the caller's program
            raise RuntimeError(f"aiter tried to exit: {error}") from error

    options = Options(tokens_first=True, smooth_k=call.op == "sol" or call.smooth_k)
    return GuardedPlan(call, kernel, options, "int8_fp8", target)
