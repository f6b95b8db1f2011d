"""Sage on NVIDIA GPUs, through the sageattention package."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.adapters import optional
from torchattn_ops.adapters.guarded import GuardedPlan, size_refusal
from torchattn_ops.adapters.guards import Options
from torchattn_ops.common.visibility import CAUSAL
from torchattn_ops.core._compat.triton import unavailable
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.target import Target, is_capturing
from torchattn_ops.ops.dense.spec import SageCall

# What version 2's `sageattn` computes on each chip that it accepts.
_PRECISIONS = {
    "sm80": "int8",
    "sm86": "int8",
    "sm89": "int8_fp8",
    "sm90": "int8_fp8",
    "sm120": "int8_fp8",
    "sm121": "int8_fp8",
}
# The CUDA kernels scale a logit after masking it with -5e6 and after taking the row's maximum,
# so they are wrong for a tiny, huge or negative scale.
_LEAST_SCALE, _GREATEST_SCALE = 1e-4, 1e4
_SM90_FUNCTION = "sageattn_qk_int8_pv_fp8_cuda_sm90"

_default_stream = functools.cache(torch.cuda.default_stream)


@functools.lru_cache(maxsize=4)
def _is_version_1(module: ModuleType) -> bool:
    """Whether the module is version 1. The installed metadata may describe another copy."""
    major = str(getattr(module, "__version__", "")).partition(".")[0]
    if major.isdecimal():
        return int(major) < 2
    return not any(name.startswith("sageattn_qk_int8") for name in dir(module))


def _precision_refusal(call: SageCall, precision: str) -> str | None:
    if call.precision in ("auto", precision):
        return None
    return f"it computes precision {precision!r} here, not {call.precision!r}"


def _causal_tile_refusal(call: SageCall) -> str | None:
    """Refuse an odd number of 64-key tiles, at which its causal Triton kernels overread."""
    if call.visibility == CAUSAL and -call.heads_first(call.k).shape[2] % 128 >= 64:
        return "its causal kernel reads out of bounds at a length of an odd number of 64-key tiles"
    return None


def _version_1_refusal(call: SageCall, target: Target, named: bool) -> str | None:
    if not named:
        return "version 1 is used only by name, with backend='sageattention'"
    if target.arch.startswith("sm12"):
        return f"version 1's kernels do not work on {target.arch}"
    if call.with_lse:
        return "version 1 returns no LSE"
    if call.q.shape[3] not in (64, 96, 128):
        return f"version 1 needs head dimension 64, 96 or 128, not {call.q.shape[3]}"
    if call.heads_first(call.k).shape[2] % 64:
        return "version 1 gives weight to its padding unless the key length is a multiple of 64"
    return _precision_refusal(call, "int8") or _causal_tile_refusal(call)


def _version_2_refusal(call: SageCall, target: Target, named: bool) -> str | None:
    if target.arch not in _PRECISIONS:
        return f"it has no kernel for {target.arch}"
    if call.q.dtype == torch.float32:
        return "it needs dtype torch.float16 or torch.bfloat16, not torch.float32"
    if call.q.shape[3] > 128:
        return f"it needs a head dimension of at most 128, not {call.q.shape[3]}"
    if not call.smooth_k:
        return "it always smooths K, so it cannot honour smooth_k=False"
    if not _LEAST_SCALE <= call.scale <= _GREATEST_SCALE:
        return f"it is right only for a scale from {_LEAST_SCALE:g} to {_GREATEST_SCALE:g}"
    if is_capturing(call.q.device):
        return "it launches on the default stream, which a CUDA graph capture would miss"
    if target.arch == "sm86" and (reason := _causal_tile_refusal(call)):
        return reason
    if call.visibility == CAUSAL and not named and not unavailable():
        return (
            "it takes causal calls only by name: it cannot leave out the tile of a language "
            "model's attention sink, so nearly every query would be computed again at 'full'"
        )
    return _precision_refusal(call, _PRECISIONS[target.arch])


def refusal(call: Call, target: Target, named: bool) -> str | None:
    """Why sageattention cannot serve the call, or None if it can."""
    if target.vendor != "nvidia" or target.family is None:
        return f"it needs an NVIDIA GPU from sm80 on, and this is {target.arch}"
    module = optional.load("sageattention", target)
    if isinstance(module, str):
        return module
    if not hasattr(module, "sageattn"):
        return "the module sageattention has no function sageattn"
    if not isinstance(call, SageCall):
        return f"it serves sage and sage_with_lse, not {call.op}"
    if call.cu_seqlens is not None:
        return "its varlen kernel takes K's mean over all sequences, so they affect one another"
    if call.attn_mask is not None:
        return "its sageattn ignores attn_mask"
    if not call.is_like_sdpa():
        return "it has no window, align, softcap or attn_sink"
    if call.v.shape[3] != call.q.shape[3]:
        return "it needs v to have the head dimension of q"
    queries, keys = call.lengths()
    if call.visibility == CAUSAL and queries != keys:
        return "its causal mask needs q and k of one length"
    if _is_version_1(module):
        return _version_1_refusal(call, target, named) or size_refusal(call)
    return _version_2_refusal(call, target, named) or size_refusal(call)


def _on_default_stream(device: torch.device, attend: Callable[[], Result]) -> Result:
    """Run `attend` on the default stream, in order with the current stream's other work."""
    if device.type != "cuda":
        return attend()
    current, default = torch.cuda.current_stream(device.index), _default_stream(device.index)
    if current == default:
        return attend()
    default.wait_stream(current)
    try:
        with torch.cuda.stream(default):
            result = attend()
    finally:
        current.wait_stream(default)
    for tensor in result if isinstance(result, tuple) else (result,):
        tensor.record_stream(current)  # its memory belongs to the default stream
    return result


def plan(call: SageCall, target: Target) -> Callable[..., Result]:
    """Wrap the package's function in the adapters' guards, for a call that `refusal` accepted."""
    import sageattention

    # If the copies follow q's memory order, the package's output can be returned without a copy.
    _, second, third, _ = call.q.stride()
    layout = "HND" if (second >= third) == (call.tensor_layout == "HND") else "NHD"
    is_causal = call.visibility == CAUSAL
    options = Options(layout == "NHD", is_causal, call.smooth_k, call.with_lse)
    keywords: dict[str, Any] = {"tensor_layout": layout, "is_causal": is_causal}
    keywords["sm_scale"], name = call.scale, "sageattn"

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Result:
        return getattr(sageattention, name)(q, k, v, **keywords)

    if _is_version_1(sageattention):
        keywords["smooth_k"] = False  # K is already centred, if that was asked for
        return GuardedPlan(call, kernel, options, "int8", target)
    keywords["return_lse"] = call.with_lse
    if target.arch == "sm90" and hasattr(sageattention, _SM90_FUNCTION):
        # `sageattn` would call this function too, but cannot be told that K is already centred.
        name = _SM90_FUNCTION
        keywords.update(pv_accum_dtype="fp32+fp32", smooth_k=False)
    guarded = GuardedPlan(call, kernel, options, _PRECISIONS[target.arch], target)
    # Its CUDA kernels ignore the current stream, while its Triton and torch steps follow it.
    return lambda *tensors: _on_default_stream(tensors[0].device, lambda: guarded(*tensors))
